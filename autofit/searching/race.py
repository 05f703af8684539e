"""Timing the finalists in turns, until the order is clear. A slow minute on a shared machine falls on all of them."""

import math
from collections.abc import Sequence

from autofit.records.ranking import choose, contenders, screens_standing, speed, tie_width, timing_noise
from autofit.records.trial import Trial

LEAST_TIMINGS, MOST_TIMINGS = 3, 24
_CLEAR = 2.0
"""In standard errors."""


def next_to_time(trials: Sequence[Trial], prefer: str) -> Trial | None:
    """Of the leader and the rivals that may yet displace it, the one that has been timed least."""
    fits = screens_standing(trials)
    if (leader := choose(fits, prefer)) is None:
        return None
    if _can_repeat(leader) and leader.times_timed == 1:  # The first repeat shows how noisy a timing is.
        return leader
    # A few repeats may agree by luck.
    repeats = sum(trial.times_timed - 1 for trial in fits)
    noise, tie = max(timing_noise(fits) or 0, 0.005) * (1 + 3 / max(repeats, 1)), tie_width(fits)

    def errors_behind(rival: Trial) -> float:
        wins_a_tie = rival.candidate.tie_rank() < leader.candidate.tie_rank()
        gap = math.log(speed(leader) / speed(rival)) + (-tie if wins_a_tie else tie)
        return gap / (noise * math.sqrt(1 / leader.times_timed + 1 / rival.times_timed))

    rivals = [trial for trial in contenders(fits, prefer) if trial is not leader and errors_behind(trial) < _CLEAR]
    if not rivals and len(leader.timings) >= LEAST_TIMINGS:
        return None
    due = filter(_can_repeat, (*sorted(rivals, key=errors_behind), leader))
    return min(due, key=lambda trial: len(trial.timings), default=None)


def _can_repeat(trial: Trial) -> bool:
    """A long warm-up would be paid each time."""
    return trial.times_timed < MOST_TIMINGS and not trial.candidate.cost().warm_up
