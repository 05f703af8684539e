"""The moments at which a knob can act, and those at which a trial checks it. Override what the knob needs.

A knob that silently did nothing looks cheap and fast. So a check judges by what the model did, not by its flags.
"""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from transformers import Trainer as Trainer
from transformers import TrainerCallback

from autofit.errors import KnobHadNoEffect

if TYPE_CHECKING:
    from autofit.trainers.builder import Builder as Builder
else:
    Builder = Any  # It calls the appliers, so it cannot be imported before them.


class Call(NamedTuple):
    """One call of a module that has weights and lies inside a layer."""

    module: nn.Module
    layer: int
    is_in_backward: bool
    has_gradients: bool
    autocast: torch.dtype | None


class Applier:
    checks_tuning = False
    """Whether a user's own model is checked too. Set it only for a knob that tuning changes."""
    sets_up_tuning = False
    """Whether `set_up` also acts on the model of a trainer that is tuned."""

    def usable_packages(self) -> list[str]:
        """Name the packages that its options need, and that are installed and work here."""
        return []

    def before_loading(self, builder: Builder) -> dict[str, Any]:
        """Return keywords for `from_pretrained`."""
        return {}

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        """Change a model that has just been loaded, once, and return it or its wrapper."""
        return model

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        """Apply or undo the knob on a loaded model, which may be the user's own, or have been in earlier trials."""

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        return []

    def read(self, model: nn.Module) -> dict[str, Any]:
        """Return the values of its knobs that a model was loaded with."""
        return {}

    def watch(self, builder: Builder, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """Return a context to run a trial's first micro-batch in, for a check that needs hooks of its own."""
        return contextlib.nullcontext()

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        """Check the knob after the first micro-batch's backward pass, given the calls that the layers made."""

    def verify_strictly(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        """Check, after `verify`, what holds only where none of the model or the step is the user's."""

    def verify_step(self, builder: Builder, trainer: Trainer) -> None:
        """Check the knob after the first whole step that runs as the later ones will."""


def expect(condition: object, otherwise: str) -> None:
    """Fail the trial, with `otherwise` as the reason, unless the condition holds."""
    if not condition:
        raise KnobHadNoEffect(otherwise)
