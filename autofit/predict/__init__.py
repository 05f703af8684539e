"""Memory and time with no device: one interface, with a formula and a trace behind it."""

from typing import NamedTuple, Protocol

from autofit.knobs import Candidate


class Expectation(NamedTuple):
    needed_bytes: float
    """On full-length rows with no padding, in tensors and context."""
    step_seconds: float
    is_traced: bool = False


class Predictor(Protocol):
    def expect(self, candidate: Candidate) -> Expectation: ...
