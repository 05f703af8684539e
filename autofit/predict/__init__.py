"""Memory and time with no device: one interface, with a formula and a trace behind it.

`tracer` runs a `step` of a `reduced_model`, cut from a `skeleton`, on `weightless` tensors, and `timeline` extends
it to the whole model. From that, `predictor` predicts one candidate exactly, and `cost_table` every size at once.
A plan reads the table through `planner`, and a search through `traced`. `formula` needs no trace.
"""

from typing import NamedTuple, Protocol

from autofit.spec.knobs import Candidate


class Expectation(NamedTuple):
    needed_bytes: float
    """On full-length rows with no padding, in tensors and context."""
    step_seconds: float
    is_traced: bool = False


class Predictor(Protocol):
    def expect(self, candidate: Candidate) -> Expectation: ...
