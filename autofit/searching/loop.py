"""The search's loop: screen, time the finalists, confirm the leader. It is handed a way to measure."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from autofit.knobs import Candidate
from autofit.predict import Predictor
from autofit.records.frontier import frontier
from autofit.records.ranking import choose, confirmation_of, failures, fold_retimings, screens_standing, speed
from autofit.records.trial import Kind, Trial
from autofit.searching.guided import WARM_UPS, Guided
from autofit.searching.history import History
from autofit.searching.pruning import Pruner
from autofit.searching.race import LEAST_TIMINGS, next_to_time
from autofit.searching.samplers import make_sampler
from autofit.searching.space import Space
from autofit.values import format_setting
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


MAX_CONFIRMATION_ERRORS = 3
"""Failures that are not about memory, such as a full disk, would strike every candidate in turn."""
_WORKER_START_SECONDS = 8.0
_SAVE_BYTES_PER_SECOND = 1e9
_RACE_OVER_SCREENS, _RACE_SECONDS = 3, 150
"""The finalists may be timed for this many times as long as the screens took, and for this long at most."""
_ASIDE_SECONDS = 10
"""A candidate that cannot win is timed again only until it has taken this long."""
_RACE_SHARE = 0.15
"""Of a time limit, kept for them."""
_OUT_OF_TIME = "Time ran out, so the search was cut short. The same command goes on from here."


class Ending(NamedTuple):
    best: Trial | None
    complete: bool
    note: str | None = None
    """Which limit ended the search, if one did."""
    baseline: Trial | None = None
    too_large: Trial | None = None


class Search:
    def __init__(
        self,
        space: Space,
        settings: Settings,
        history: History,
        measure: Measure,
        on_trial: Callable[[Trial], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
        predictor: Predictor | None = None,
        side_by_side: SideBySide | None = None,
    ) -> None:
        self._space, self._settings, self._history = space, settings, history
        self._measure, self._on_trial, self._clock = measure, on_trial, clock
        self._side_by_side, self._aside = side_by_side, list[Trial]()
        self._guided = Guided(space, settings.prefer, predictor or space.formula, self._seconds_left)
        self._sampler = make_sampler(settings.sampler, space, self._guided, settings.seed)
        self._stopped_by: str | None = None

    def run(
        self, started: float, own: Trial | None = None, earlier_baseline: Trial | None = None, share: float = 1
    ) -> Ending:
        """`started` is when the user's wait began, on the clock. `own` is the screen of their own settings.

        It may use `share` of the time limit, and all of it if it has no winner by then.
        """
        whole, resumed_at = self._settings.time or self._space.context.device.type.time_limit, -1
        self._limit = share * whole
        self._end, self._aside = started + self._limit, list(filter(None, (own, earlier_baseline)))
        while self._confirmation_errors() < MAX_CONFIRMATION_ERRORS:
            self._screen()
            self._fill_frontier()
            if (leader := self._leader()) is None:
                # Time that was kept for a leader is free again once its confirmation has failed.
                self._limit, self._end, done = whole, started + whole, len(self._history.measurements)
                if self._stopped_by == _OUT_OF_TIME and self._seconds_left() > 0 and done > resumed_at:
                    self._stopped_by, resumed_at = None, done
                    continue
                return Ending(None, self._stopped_by is None, self._stopped_by, own)
            # Screened now and timed later, so that a CPU's two kinds of worker each start once.
            self.measure_aside(own.candidate if own else self._space.baseline(leader.candidate), timings=0)
            before = len(self._history.measurements)
            self._race()
            is_news = len(self._history.measurements) > before  # Better timings may point to another candidate.
            if (leader := self._leader()) is None or (is_news and self._has_more_to_screen()):
                continue
            baseline = self.measure_aside(own.candidate if own else self._space.baseline(leader.candidate))
            if (still := self._leader()) is None or still.knobs != leader.knobs:  # The baseline was a rival too.
                continue
            best = confirmation_of(leader, self._history.trials) or self._run_trial(leader.candidate, "confirmation")
            if best and best.fits:
                too_large = self._guided.too_large(self._history.trials, best.candidate)
                note = self._stopped_by or self._skipped()
                return Ending(self._with_raced_speed(best), self._stopped_by is None, note, baseline, too_large)
        return Ending(None, False, "The finalists kept failing. Mend the cause, and run the same command again.", own)

    def measure_aside(self, candidate: Candidate, timings: int = LEAST_TIMINGS) -> Trial:
        """A candidate that takes no part in the ranking, unless it is in the search already."""
        is_in_search = any(trial.candidate == candidate for trial in self._history.trials)
        while True:
            known = self._history.trials if is_in_search else fold_retimings(self._aside, self._history.measurements)
            trial = next((t for t in reversed(known) if t.candidate == candidate and t.kind != "confirmation"), None)
            if trial is None:
                trial = self._measure(candidate, "screen", None)
                self._aside.append(self._measure(candidate, "screen", None) if trial.worker_lost else trial)
                continue
            has_time = trial.seconds < _ASIDE_SECONDS and self._seconds_left("retiming") > 0
            if not (trial.fits and len(trial.timings) < timings and (trial.provisional or has_time)):
                return trial
            (self._record if is_in_search else self._aside.append)(self._measure(candidate, "retiming", None))

    def _has_more_to_screen(self) -> bool:
        return self._stopped_by is None and self._sampler.propose(self._history.trials) is not None

    def _skipped(self) -> str | None:
        tried = {pair for trial in self._history.trials for pair in trial.knobs.items()}
        slow = {
            (k.name, getattr(c, k.name))
            for c in self._guided.skipped_for_time
            for k in c.declarations()
            if k.cost(c).warm_up
        }
        untried = ", ".join(sorted(itertools.starmap(format_setting, slow - tried)))
        return f"There was no time for {untried}, which warms up slowly. A higher time= tries it." if untried else None

    def _leader(self) -> Trial | None:
        return choose(screens_standing(self._history.trials), self._settings.prefer)

    def _count(self, *kinds: Kind) -> int:
        return sum(trial.kind in kinds for trial in self._history.measurements)

    def _has_racing_left(self) -> bool:
        """A candidate's first retiming is not counted, since on a CPU it only replaces a provisional speed."""
        retimings = [trial for trial in self._history.measurements if trial.kind == "retiming"]
        firsts = {trial.candidate: trial.seconds for trial in reversed(retimings)}
        screening = sum(trial.seconds for trial in self._history.measurements if trial.kind == "screen")
        spent = sum(trial.seconds for trial in retimings) - sum(firsts.values())
        return spent <= min(_RACE_OVER_SCREENS * screening, _RACE_SECONDS)

    def _confirmation_errors(self) -> int:
        """Past a limit, a retiming's count too: each would send the search on to the next safest candidate."""
        kinds = ("confirmation", "retiming") if self._stopped_by and self._leader() is None else ("confirmation",)
        return len({t.candidate for t in failures(self._history.trials) if t.kind in kinds and not t.ran_out})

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
            self._stopped_by = f"trials={self._settings.trials} ended the search, perhaps too early. Raise it to go on."
        elif self._seconds_left() < WARM_UPS * candidate.cost().warm_up_seconds(self._space.layers):
            self._stop_for_time()
        return self._stopped_by is None

    def _stop_for_time(self) -> None:
        self._stopped_by = self._stopped_by or _OUT_OF_TIME

    def _seconds_left(self, kind: Kind = "screen") -> float:
        """Once one more trial of this kind has run."""
        recent = [trial.seconds for trial in self._history.measurements[-3:] if trial.kind != "confirmation"]
        return self._last_moment_for(kind) - self._clock() - min(recent, default=0)

    def _last_moment_for(self, kind: Kind) -> float:
        """The limit, less room for what must follow: the finalists' timings, the baseline and the confirmation."""
        if not math.isfinite(self._end) or (leader := self._leader()) is None:
            return self._end
        screen = next(trial for trial in self._history.measurements if trial.knobs == leader.knobs and trial.fits)
        saved = screen.breakdown.gradients_bytes + screen.breakdown.optimizer_bytes if screen.breakdown else 0
        # A rival that compiles may yet win. The gradient check may need a worker, a load and a compile of its own.
        starting = _WORKER_START_SECONDS + max(trial.load_seconds for trial in self._history.measurements)
        starting += max(trial.compile_seconds for trial in self._history.measurements)
        confirming = 2 * starting + 5 * screen.training_seconds + saved / _SAVE_BYTES_PER_SECOND
        racing = screen.seconds - screen.compile_seconds + _RACE_SHARE * self._limit  # With the baseline's screen.
        return self._end - confirming - _WORKER_START_SECONDS - racing * (kind != "retiming")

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

    def _race(self) -> None:
        """A provisional speed cannot rank, so a limit leaves only the leader's to be replaced."""
        while (leader := self._leader()) is not None:
            fits, has_time = screens_standing(self._history.trials), self._seconds_left("retiming") > 0
            due = max((t for t in fits if t.provisional and (has_time or t is leader)), key=speed, default=None)
            if due is None and has_time and self._has_racing_left():
                due = next_to_time(self._history.trials, self._settings.prefer)
            if due is None or self._run_trial(due.candidate, "retiming") is None:
                return

    def _run_trial(self, candidate: Candidate, kind: Kind) -> Trial | None:
        """None if the time limit cut it off. A lost worker may be no fault of the candidate, so it gets a second go."""
        for _ in range(2):
            try:
                trial = self._measure(candidate, kind, self._deadline_for(kind))
            except TimeoutError:
                self._stop_for_time()
                return None
            self._record(trial := self._with_raced_speed(trial))
            if not trial.worker_lost:
                break
        return trial

    def _with_raced_speed(self, trial: Trial) -> Trial:
        """A winner has one speed. A confirmation's is taken once, at another time, in another process."""
        screens = (each for each in screens_standing(self._history.trials) if each.knobs == trial.knobs)
        if not (trial.confirmed and (screen := next(screens, None))):
            return trial
        return trial.model_copy(update={k: getattr(screen, k) for k in ("tokens_per_second", "timings", "provisional")})

    def _deadline_for(self, kind: Kind) -> float | None:
        leader = self._leader() if kind != "confirmation" and math.isfinite(self._end) else None
        return self._last_moment_for(kind) if leader and not (leader.provisional and kind == "retiming") else None

    def _record(self, trial: Trial) -> None:
        self._history.record(trial)
        self._on_trial(trial)
