"""The search's loop: screen, time the close rivals again, confirm the leader. It is handed a way to measure."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from autofit.knobs import Candidate
from autofit.records.frontier import frontier
from autofit.records.ranking import TIE, choose, confirmation_of, failures, screens_standing, speed
from autofit.records.trial import Kind, Trial
from autofit.searching.guided import Guided
from autofit.searching.history import History
from autofit.searching.pruning import Pruner
from autofit.searching.samplers import make_sampler
from autofit.searching.space import Space
from autofit.searching.surrogate import TIMING_NOISE, Prior
from autofit.workload.facts import SearchContext
from autofit.workload.settings import Settings

Measure = Callable[[Candidate, Kind, float | None], Trial]
"""Runs one trial. The last argument is a deadline on the clock, past which it raises TimeoutError."""


class SideBySide(Protocol):
    """Devices that screen several candidates at once."""

    @property
    def width(self) -> int: ...

    def screen_all(
        self, context: SearchContext, candidates: Sequence[Candidate], deadline: float | None
    ) -> Iterable[Trial]: ...


RIVALS = 3
TIMINGS_EACH = 3
MAX_RETIMINGS = 6
MAX_RETIMING_SECONDS = 40
MAX_CONFIRMATION_ERRORS = 3
"""Failures that are not about memory, such as a full disk, would strike every candidate in turn."""
_WORKER_START_SECONDS = 6.0
_SAVE_BYTES_PER_SECOND = 1e9
_COMPILE_SECONDS_PER_LAYER = 3.0


class Ending(NamedTuple):
    best: Trial | None
    complete: bool
    note: str | None = None
    """Which limit ended the search, if one did."""


class Search:
    def __init__(
        self,
        space: Space,
        settings: Settings,
        history: History,
        measure: Measure,
        on_trial: Callable[[Trial], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
        prior: Prior | None = None,
        side_by_side: SideBySide | None = None,
    ) -> None:
        self._space, self._settings, self._history = space, settings, history
        self._measure, self._on_trial, self._clock = measure, on_trial, clock
        self._side_by_side = side_by_side
        self._guided = Guided(space, settings.prefer, prior)
        self._sampler = make_sampler(settings.sampler, space, self._guided, settings.seed)
        self._stopped_by: str | None = None

    def run(self, started: float) -> Ending:
        """`started` is when the user's wait began, on the clock."""
        self._end = started + (self._settings.time or self._space.context.device.type.time_limit)
        while self._confirmation_errors() < MAX_CONFIRMATION_ERRORS:
            self._screen()
            self._fill_frontier()
            failed_before = len(failures(self._history.trials))
            self._retime_rivals()
            if len(failures(self._history.trials)) > failed_before:
                continue  # A rival at the edge of the budget fell, so there may be more to screen.
            if (leader := self._leader()) is None:
                return Ending(None, self._stopped_by is None, self._stopped_by)
            if best := confirmation_of(leader, self._history.trials):
                return Ending(best, self._stopped_by is None, self._stopped_by)
            if (confirmation := self._run_trial(leader.candidate, "confirmation")) and confirmation.fits:
                return Ending(confirmation, self._stopped_by is None, self._stopped_by)
        return Ending(None, False, "Confirmations kept failing. Mend the cause, and run the same command again.")

    def _leader(self) -> Trial | None:
        return choose(screens_standing(self._history.trials), self._settings.prefer)

    def _count(self, *kinds: Kind) -> int:
        return sum(trial.kind in kinds for trial in self._history.measurements)

    def _confirmation_errors(self) -> int:
        return len({t.candidate for t in failures(self._history.trials) if t.kind == "confirmation" and not t.ran_out})

    def _screen(self) -> None:
        while self._stopped_by is None and (candidate := self._sampler.propose(self._history.trials)):
            is_last = self._count("screen", "fill") + 1 == self._settings.trials
            if is_last and self._leader() is None:
                candidate = Pruner(self._space, self._history.trials).safest() or candidate
            if self._may_screen(candidate):
                self._screen_round(candidate)
        # A limit still ends in a winner, if the safest candidates fit.
        for _ in range(3 if self._stopped_by else 0):
            if self._leader() is None and (safest := Pruner(self._space, self._history.trials).safest()):
                self._run_trial(safest, "screen")

    def _screen_round(self, first: Candidate) -> None:
        """With a device each, as many as the sampler can choose before it knows how the first one ends."""
        devices = self._side_by_side
        left = (self._settings.trials or math.inf) - self._count("screen", "fill")
        # Under a limit, the last screen is kept for a safe candidate while nothing has fitted.
        room = int(min(devices.width if devices else 1, left - (self._leader() is None))) - 1
        others = self._sampler.propose_beside(self._history.trials, first, room) if room > 0 else []
        if devices is None or not others:
            self._run_trial(first, "screen")
            return
        unanswered = [first, *others]
        for trial in devices.screen_all(self._space.context, unanswered.copy(), self._deadline_for("screen")):
            self._record(trial)
            if not trial.worker_lost:
                unanswered.remove(trial.candidate)
        for candidate in unanswered:
            if self._may_screen(candidate):
                self._run_trial(candidate, "screen")

    def _may_screen(self, candidate: Candidate) -> bool:
        if self._count("screen", "fill") >= (self._settings.trials or math.inf):
            self._stopped_by = f"trials={self._settings.trials} ended the search. Raise it to go on from here."
        elif not self._has_time_for(candidate):
            self._stop_for_time(candidate)
        return self._stopped_by is None

    def _stop_for_time(self, candidate: Candidate) -> None:
        left = "torch.compile was not tried" if candidate.compile else "the search was cut short"
        self._stopped_by = self._stopped_by or f"Time ran out, so {left}. The same command goes on from here."

    def _has_time_for(self, candidate: Candidate) -> bool:
        recent = [trial.seconds for trial in self._history.measurements[-3:] if trial.kind != "confirmation"]
        compiling = _COMPILE_SECONDS_PER_LAYER * self._space.layers if candidate.compile else 0
        return self._clock() + min(recent, default=0) + 2 * compiling < self._screening_deadline()

    def _screening_deadline(self) -> float:
        """The limit, less room for the leader's confirmation."""
        if (leader := self._leader()) is None:
            return self._end
        timings = max(len(leader.timings), 1)
        load = max(trial.load_seconds for trial in self._history.measurements)
        saved = leader.breakdown.gradients_bytes + leader.breakdown.optimizer_bytes if leader.breakdown else 0
        training = (3 * leader.training_seconds + leader.compile_seconds) / timings
        return self._end - (_WORKER_START_SECONDS + load + training + saved / _SAVE_BYTES_PER_SECOND)

    def _fill_frontier(self) -> None:
        while self._stopped_by is None and self._count("fill") < self._settings.frontier_trials:
            candidate = self._guided.propose_below(self._history.trials, self._gaps_in_frontier())
            if candidate is None or not self._may_screen(candidate):
                return
            self._run_trial(candidate, "fill")

    def _gaps_in_frontier(self) -> list[float]:
        """The middle of each stretch of memory with no measured point, the widest first."""
        needs = [trial.needed_bytes or 0 for trial in frontier(self._history.trials)]
        if not needs:
            return []
        needs += [trial.needed_bytes for trial in self._history.trials if trial.kind == "fill" and trial.needed_bytes]
        least = min(self._space.formula.memory(self._space.leanest(recipe)).total for recipe in self._space.recipes)
        gaps = itertools.pairwise(sorted([0.9 * min(least, *needs), *needs]))
        return [(low + high) / 2 for low, high in sorted(gaps, key=lambda gap: gap[0] - gap[1])]

    def _retime_rivals(self) -> None:
        """In turns, so that a slow minute on a shared machine falls on all of them."""
        # Side by side, they were timed on different devices, or slowed each other.
        rivals = self._close_rivals()
        for rival in rivals if len(rivals) > 1 else ():
            if rival.side_by_side and self._has_time_for(rival.candidate):
                self._run_trial(rival.candidate, "retiming")
        while self._count("retiming") < MAX_RETIMINGS and len(rivals := self._close_rivals()) > 1:
            due = min(rivals, key=lambda trial: len(trial.timings))
            spent = sum(trial.seconds for trial in self._history.measurements if trial.kind == "retiming")
            if len(due.timings) >= TIMINGS_EACH or due.confirmed or spent > MAX_RETIMING_SECONDS:
                return
            if not self._has_time_for(due.candidate) or self._run_trial(due.candidate, "retiming") is None:
                self._stop_for_time(due.candidate)
                return

    def _close_rivals(self) -> list[Trial]:
        if (leader := self._leader()) is None:
            return []
        # A compiled candidate would compile again each time.
        fitted = [trial for trial in screens_standing(self._history.trials) if not trial.candidate.compile]
        if self._settings.prefer == "quality":
            fitted = [trial for trial in fitted if trial.candidate.change_rank() == leader.candidate.change_rank()]
        margin = TIE + 2 * TIMING_NOISE[self._space.context.device.kind]
        close = [trial for trial in fitted if speed(trial) >= speed(leader) * (1 - margin)]
        return sorted(close, key=lambda trial: (trial is not leader, -speed(trial)))[:RIVALS]

    def _run_trial(self, candidate: Candidate, kind: Kind) -> Trial | None:
        """None if the time limit cut it off. A lost worker may be no fault of the candidate, so it gets a second go."""
        for _ in range(2):
            try:
                trial = self._measure(candidate, kind, self._deadline_for(kind))
            except TimeoutError:
                self._stop_for_time(candidate)
                return None
            self._record(trial)
            if not trial.worker_lost:
                break
        return trial

    def _deadline_for(self, kind: Kind) -> float | None:
        can_be_cut = kind != "confirmation" and self._leader() is not None and math.isfinite(self._end)
        return self._screening_deadline() if can_be_cut else None

    def _record(self, trial: Trial) -> None:
        self._history.record(trial)
        self._on_trial(trial)
