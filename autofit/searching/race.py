"""Timing the finalists in turns, until the order is clear. A slow minute on a shared machine falls on all of them."""

import math
from collections.abc import Sequence

from autofit.records.ranking import choose, contenders, screens_standing, speed, tie_width, timing_noise
from autofit.records.trial import Trial

LEAST_TIMINGS = 3
MOST_TIMINGS = 24
_CLEAR = 2.0
"""A rival that is so many standard errors behind the leader is out of the race."""
_LEAST_NOISE = 0.005


def next_to_time(trials: Sequence[Trial], prefer: str) -> Trial | None:
    """Return whichever has been timed least, of the leader and the rivals that may yet displace it."""
    fits = screens_standing(trials)
    leader = choose(fits, prefer)
    if leader is None:
        return None
    if _can_repeat(leader) and leader.times_timed == 1:  # The first repeat shows how noisy a timing is.
        return leader
    noise = _cautious_noise(fits)
    tie = tie_width(fits)

    def errors_behind(rival: Trial) -> float:
        wins_a_tie = rival.candidate.tie_rank() < leader.candidate.tie_rank()
        gap = math.log(speed(leader) / speed(rival)) + (-tie if wins_a_tie else tie)
        return gap / (noise * math.sqrt(1 / leader.times_timed + 1 / rival.times_timed))

    rivals = [trial for trial in contenders(fits, prefer) if trial is not leader and errors_behind(trial) < _CLEAR]
    if not rivals and len(leader.timings) >= LEAST_TIMINGS:
        return None
    due = filter(_can_repeat, (*sorted(rivals, key=errors_behind), leader))
    return min(due, key=lambda trial: len(trial.timings), default=None)


def _cautious_noise(fits: Sequence[Trial]) -> float:
    """Return the noise of one timing, raised while it rests on so few repeats that they may agree by luck."""
    repeats = sum(trial.times_timed - 1 for trial in fits)
    measured = max(timing_noise(fits) or 0, _LEAST_NOISE)
    return measured * (1 + 3 / max(repeats, 1))


def _can_repeat(trial: Trial) -> bool:
    # A long warm-up would be paid each time.
    return trial.times_timed < MOST_TIMINGS and not trial.candidate.cost().warm_up
