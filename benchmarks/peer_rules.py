"""How other tuners choose a micro-batch, re-implemented from their source, and how their picks are scored.

A rule is given the effective batch and two questions about a micro-batch: whether it fits, and how long a whole
optimizer step takes with it. It returns its pick, or None if it finds nothing that runs.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence

Fits = Callable[[int], bool]
StepSeconds = Callable[[int], float]
Rule = Callable[[int, Fits, StepSeconds], int | None]


def divisor_at_most(size: int, batch: int) -> int:
    """Rounds a pick down, so that the effective batch stays exact."""
    return max(divisor for divisor in range(1, min(size, batch) + 1) if batch % divisor == 0)


def _powers_of_two(batch: int) -> list[int]:
    return list(dict.fromkeys(divisor_at_most(2**power, batch) for power in range(batch.bit_length())))


def ludwig(batch: int, fits: Fits, step_seconds: StepSeconds) -> int | None:
    """Doubles from 1, and stops at the first size that runs out or is slower than the one before."""
    best = None
    for size in _powers_of_two(batch):
        if not fits(size) or (best is not None and step_seconds(size) > step_seconds(best)):
            break
        best = size
    return best


def composer(batch: int, fits: Fits, step_seconds: StepSeconds) -> int | None:
    """Starts at the whole batch, and halves until it runs."""
    halved = (divisor_at_most(batch >> times, batch) for times in range(batch.bit_length()))
    return next(filter(fits, halved), None)


def academic_pretraining(batch: int, fits: Fits, step_seconds: StepSeconds) -> int | None:
    """The largest power of two that runs, found by doubling. Its choice of checkpointing is made for every peer."""
    largest = None
    for size in _powers_of_two(batch):
        if not fits(size):
            break
        largest = size
    return largest


RULES: dict[str, Rule] = {"Ludwig": ludwig, "Composer": composer, "academic-pretraining": academic_pretraining}


def worst_ratio(ratios_by_workload: Iterable[Sequence[float]]) -> float | None:
    """A ratio is autofit's speed over a peer's. Peers whose pick does not train have none."""
    return min((ratio for ratios in ratios_by_workload for ratio in ratios), default=None)


def mean_against_best(ratios_by_workload: Iterable[Sequence[float]]) -> float | None:
    """The geometric mean against each workload's best peer. A workload that no peer can train is left out."""
    against_best = [min(ratios) for ratios in ratios_by_workload if ratios]
    if not against_best:
        return None
    return statistics.geometric_mean(against_best) if all(against_best) else 0.0
