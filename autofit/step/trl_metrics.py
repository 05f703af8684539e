"""TRL gives each pass's metrics the same weight. With sorted rows, that would favour the short ones."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from autofit.step.weighting import count_labels, trainer_shifts_labels


@contextlib.contextmanager
def metrics_weighed_by_labels(trainer: Any, mode: str) -> Iterator[Callable[[Any], None]]:
    """Log the passes inside this block as one batch. Yields a function to call with each pass's batch."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        yield lambda batch: None
        return
    logged: dict[str, list[float]] = trainer._metrics[mode]
    earlier = {name: len(values) for name, values in logged.items()}
    shifts_labels = trainer_shifts_labels(trainer)
    weights: list[int] = []

    yield lambda batch: weights.append(int(count_labels(batch, shifts_labels)))

    if sum(weights) == 0:
        return
    for name, values in logged.items():
        start = earlier.get(name, 0)
        if name != "num_tokens" and len(values) - start == len(weights):
            values[start:] = [statistics.fmean(values[start:], weights)]
