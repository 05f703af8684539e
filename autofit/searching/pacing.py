"""What a search has time for.

Work is of two kinds. A complete answer *needs* a fit for every method, each change that is expected to gain much, a
baseline and a confirmation. Only a limit that the user named cuts that short, though a gain is given up where it would
break the time that was announced. The rest is *optional*: long shots, compiling, and timing the finalists again. It
runs while the search's allowance has room for it and for all that is still needed.
"""

import math
from collections.abc import Callable

from autofit.records.ranking import choose, confirmation_of, screens_standing, speed
from autofit.records.trial import Trial
from autofit.searching.durations import Durations
from autofit.searching.history import History
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.knobs import Candidate

LONG_SEARCH_SECONDS = 300
"""The allowance on a GPU, unless the needed work takes longer."""
_SECONDS_FOR_A_METHOD = 45
"""With no time announced, the allowance is at least so many seconds for each method."""
_STEPS_IN_A_SEARCH = 28
"""It is also at least as long as so many training steps, up to `LONG_SEARCH_SECONDS`."""
_RACE_SHARE = 0.15
"""The share of the allowance that optional screens leave for timing the finalists."""
_MAY_YET_LEAD = 0.9
"""A fit with this share of the leader's speed may pass it when both are timed again."""
_HOPELESS = 0.5
"""A confirmation is not started with less than this share of its estimated time left."""
_MARGIN = 1.2
"""Other work leaves this multiple of the confirmation's estimate for it."""
_SLACK_SECONDS = 10
"""A named limit adds up to this much, for fixed costs. A confirmation that it cuts off leaves no winner."""


class Pacing:
    def __init__(
        self,
        space: Space,
        history: History,
        timekeeper: Timekeeper,
        prefer: str,
        baseline_seconds: Callable[[Candidate], float],
        *,
        with_dynamic_batching: bool,
    ) -> None:
        """`baseline_seconds` estimates what is left to measure of a leader's baseline."""
        self._space = space
        self._history = history
        self._timekeeper = timekeeper
        self._prefer = prefer
        self._baseline_seconds = baseline_seconds
        self._with_dynamic_batching = with_dynamic_batching
        self.durations = Durations(space, history.measurements)

    def allowance(self) -> float:
        """Return the seconds, from the command's start, within which optional work must leave the search complete."""
        if self._timekeeper.limit is not None:
            return self._timekeeper.limit
        if self._timekeeper.announced is not None:
            return self._timekeeper.announced
        timed = [speed(trial) for trial in self._fits() if not trial.provisional]
        step_seconds = self._space.context.workload.tokens_per_step / max(timed, default=math.inf)
        by_steps = min(_STEPS_IN_A_SEARCH * step_seconds, LONG_SEARCH_SECONDS)
        return max(_SECONDS_FOR_A_METHOD * len(self._space.methods), by_steps)

    def spare_after_screen(self, candidate: Candidate) -> float:
        """Return the seconds of the allowance that an optional screen would leave unused. Negative means no room."""
        return self._last_moment(candidate) - self._timekeeper.elapsed() - self._screen_and_timing(candidate)

    def keeps_announced_time(self, candidate: Candidate) -> bool:
        """Return whether a screen, and then its confirmation, would end in the time that was announced, if any was."""
        return self._timekeeper.announced is None or self.spare_after_screen(candidate) + self._racing() >= 0

    def baseline_keeps_announced_time(self, candidate: Candidate) -> bool:
        """Return whether one more trial of stock arguments keeps the time that was announced, even if they win."""
        announced = self._timekeeper.announced
        if announced is None:
            return True
        leader = choose(self._fits(), self._prefer)
        finalists = [candidate, leader.candidate] if leader else [candidate]
        seconds = self._screen_and_timing(candidate) + max(map(self._kept_for_confirmation, finalists))
        if self._with_dynamic_batching:
            seconds += self.durations.dynamic_batching(finalists[-1])
        return self._timekeeper.elapsed() + seconds < announced

    def has_room_for_retiming(self, candidate: Candidate) -> bool:
        return self._timekeeper.elapsed() + self.durations.retiming(candidate) < self._last_moment()

    def optional_deadline(self, screened: Candidate | None = None) -> float | None:
        """Return when to cut off an optional retiming, or the optional screen of a candidate."""
        last_moment = self._last_moment(screened)
        return self._timekeeper.deadline(last_moment + self._racing() if screened else last_moment)

    def has_time_for_needed(self, candidate: Candidate) -> bool:
        """Return whether a needed screen or retiming leaves the leader's confirmation within a named limit."""
        if self._timekeeper.owes_progress and not self._confirming_leader():
            return True
        if not self._fits():
            return self._timekeeper.has_time_for(0)
        return self._timekeeper.left() > self.durations.screen(candidate) + self._confirming_leader()

    def needed_deadline(self) -> float | None:
        return self._timekeeper.deadline((self._timekeeper.limit or math.inf) - self._confirming_leader())

    def has_time_to_confirm(self, candidate: Candidate) -> bool:
        return self._timekeeper.has_time_for(self.durations.confirmation(candidate))

    def may_start_confirmation(self, candidate: Candidate) -> bool:
        return self._timekeeper.has_time_for(_HOPELESS * self.durations.confirmation(candidate))

    def _fits(self) -> list[Trial]:
        return screens_standing(self._history.trials)

    def _confirming_leader(self) -> float:
        """Return the seconds to keep for confirming the leader."""
        leader = choose(self._fits(), self._prefer)
        if leader is None or confirmation_of(leader, self._history.trials):
            return 0
        timing = self.durations.screen(leader.candidate) if leader.provisional else 0
        return timing + self._kept_for_confirmation(leader.candidate)

    def _kept_for_confirmation(self, candidate: Candidate) -> float:
        estimate = self.durations.confirmation(candidate)
        if self._timekeeper.limit is None:
            return _MARGIN * estimate
        return _MARGIN * estimate + min(estimate, _SLACK_SECONDS)

    def _screen_and_timing(self, candidate: Candidate) -> float:
        """Estimate the seconds until it has a speed to rank by. On a CPU, a retiming must follow the screen."""
        trials = self._space.context.device.type.trials_per_candidate
        return trials * self.durations.screen(candidate)

    def _racing(self) -> float:
        """Return the seconds that are kept for timing the finalists."""
        return 0 if math.isinf(self.allowance()) else _RACE_SHARE * self.allowance()

    def _last_moment(self, screened: Candidate | None = None) -> float:
        """Return the allowance less all that must follow. A candidate that is `screened` now may become the leader."""
        allowance = self.allowance()
        fits = self._fits()
        leader = choose(fits, self._prefer)
        if leader is None or math.isinf(allowance):
            return allowance
        finalists = [trial.candidate for trial in fits if speed(trial) >= _MAY_YET_LEAD * speed(leader)]
        following = sum(self.durations.screen(trial.candidate) for trial in fits if trial.provisional)
        if screened:
            finalists.append(screened)
            following += self._racing()
        following += self._baseline_seconds(leader.candidate) + max(map(self._kept_for_confirmation, finalists))
        if self._with_dynamic_batching:
            following += self.durations.dynamic_batching(leader.candidate)
        return allowance - following


def seconds_to_announce(space: Space, elapsed: float, *, with_dynamic_batching: bool) -> float | None:
    """Predict how long the whole command takes, in whole minutes. A search that is soon over needs no such promise."""
    if not space.recipes:
        return None
    needed = elapsed + Durations(space).whole_search(with_dynamic_batching=with_dynamic_batching)
    if needed > LONG_SEARCH_SECONDS:
        return 60 * math.ceil(needed / 60)
    return None if space.context.device.type.is_fallback else LONG_SEARCH_SECONDS
