"""What can be tried. Each family of knobs has a module here, and one in `techniques/` that applies it."""

from autofit.spec.knobs.candidate import Candidate
from autofit.spec.knobs.declared import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, SIZE_KNOBS
from autofit.spec.knobs.knob import ANY, Choices, Value
from autofit.spec.knobs.method import METHODS

__all__ = ["ANY", "EXTRA_KNOBS", "KNOBS", "METHODS", "RECIPE_KNOBS", "SIZE_KNOBS", "Candidate", "Choices", "Value"]
