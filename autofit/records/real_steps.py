"""What timings of real, changing steps say of a winner."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from autofit.records.ranking import LEAST_TIE
from autofit.records.trial import Trial

_PEAKS = ("peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes")


def with_dynamic_batching(fixed: Trial, confirmed: Trial, timed: Trial) -> Trial:
    """Join the trials of a winner with dynamic batching. It must fit with that and without."""
    evaluations = filter(None, (fixed.evaluation, confirmed.evaluation))
    figures = {name: max(getattr(fixed, name) or 0, getattr(confirmed, name) or 0) for name in _PEAKS}
    figures |= {name: getattr(fixed, name) for name in ("padding_fits", "padded_peak_bytes", "fallbacks")}
    evaluation = min(evaluations, key=lambda each: (each.batch, not each.accumulation_steps), default=None)
    joined = confirmed.model_copy(update={**figures, "plan": timed.plan, "evaluation": evaluation})
    return at_speed_of_steps(joined, timed.timings)


def without_sharing(trial: Trial) -> Trial:
    """Return a trial with dynamic batching as it was timed with no beginning shared. Its confirmation covers that."""
    assert trial.plan
    changes = {"sharing_gains": (), "after": trial.plan.after_unshared}
    return _without(trial, "share_prefixes", trial.plan.sharing_gains, changes)


def without_balancing(trial: Trial) -> Trial:
    """Return a trial with dynamic batching as it was timed with each rank keeping its rows."""
    assert trial.plan
    return _without(trial, "balance_ranks", trial.plan.balancing_gains, {"balancing_gains": ()})


def _without(trial: Trial, knob: str, factors: Sequence[float], changes: dict[str, Any]) -> Trial:
    """Turn off the last saving that was timed, which gained these factors. `changes` are for the dynamic batching."""
    assert trial.plan
    gains = tuple(gain / factor for gain, factor in zip(trial.plan.gains, factors, strict=True))
    timings = tuple(speed / factor for speed, factor in zip(trial.timings, factors, strict=True))
    plan = trial.plan.model_copy(update={"gains": gains, **changes})
    knobs = trial.knobs | {knob: False}
    return at_speed_of_steps(trial.model_copy(update={"knobs": knobs, "plan": plan}), timings)


def at_speed_of_steps(trial: Trial, timings: tuple[float, ...]) -> Trial:
    """Give a trial the speed of steps that hold about as many tokens each. A slow one counts for all its time."""
    speed = statistics.harmonic_mean(timings)
    return trial.model_copy(update={"tokens_per_second": speed, "timings": timings, "provisional": False})


def is_clear_gain(gains: Sequence[float]) -> bool:
    """Whether the steps' ratios of speed are above 1 by more than their noise."""
    logs = [math.log(gain) for gain in gains]
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0
    return statistics.median(logs) > max(LEAST_TIE, error)
