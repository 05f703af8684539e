"""Memory and time with no device: one interface, with a formula and a trace behind it.

formula/    Rough figures from the model's dimensions. They order a search's trials.
tracing/    Runs one step of a few layers on tensors with no data, and records a `Trace` (trace.py).
replay/     Repeats a trace for every layer, and works out bytes and seconds on a card: for one candidate, or for
            every size at once in a cost table. A search reads that table through `TracedPredictor`.
planning/   `plan`: picks candidates from the cost table, and predicts each from a trace of its own.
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
