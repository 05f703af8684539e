"""The search's loop: screen, time the finalists, confirm the leader. It is handed a way to measure."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from autofit.predict import Predictor
from autofit.records.frontier import frontier
from autofit.records.ranking import choose, confirmation_of, failures, screens_standing, speed
from autofit.records.run import Unmeasured
from autofit.records.trial import Kind, Trial
from autofit.searching.aside import Aside
from autofit.searching.baseline import Baseline, NoBaseline, OwnBaseline, StockBaseline
from autofit.searching.choosing.guided import Guided
from autofit.searching.choosing.pruning import Pruner
from autofit.searching.choosing.samplers import make_sampler
from autofit.searching.history import History
from autofit.searching.pacing import Pacing
from autofit.searching.race import LEAST_TIMINGS, next_to_time
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings
from autofit.values import counted, format_setting

Measure = Callable[[Candidate, Kind, float | None], Trial]
"""Runs one trial. The last argument is a deadline on the clock, past which it raises TimeoutError."""
_Record = Callable[[Trial], None]


class SideBySide(Protocol):
    """Devices that screen several candidates at once."""

    @property
    def width(self) -> int: ...

    def screen_all(
        self, context: SearchContext, candidates: Sequence[Candidate], deadline: float | None
    ) -> Iterable[Trial]: ...


MAX_CONFIRMATION_ERRORS = 3
"""Failures that are not about memory, such as a full disk, would strike every candidate in turn."""
_RACE_OVER_SCREENS = 3
"""The finalists may be timed for this many times as long as the screens took."""
_MOST_RACE_SECONDS = 150
_ASIDE_SECONDS = 10
"""A candidate that cannot win is timed again only until it has taken this long."""
_SAFE_SCREENS = 3
"""How many of the safest candidates are tried when `trials=` has passed with no fit."""
_MOST_LISTED = 10_000
"""How many of a grid's remaining candidates are counted, when their time is added up."""


class Ending(NamedTuple):
    best: Trial | None
    complete: bool
    note: str | None = None
    """Why it is not complete, other than for lack of time, or what optional work it left out."""
    baseline: Trial | None = None
    stock_trials: tuple[Trial, ...] = ()
    """The trials of stock arguments that the baseline is the fastest of."""
    too_large: Trial | None = None
    unmeasured: tuple[Unmeasured, ...] = ()
    """The needed work that the time limit left no room for."""


class Search:
    def __init__(
        self,
        space: Space,
        settings: Settings,
        history: History,
        measure: Measure,
        timekeeper: Timekeeper,
        *,
        on_trial: Callable[[Trial], None] = lambda _: None,
        predictor: Predictor | None = None,
        side_by_side: SideBySide | None = None,
        with_dynamic_batching: bool = False,
        with_baseline: bool = True,
    ) -> None:
        """`with_dynamic_batching` leaves time for measuring dynamic batching, which follows the search."""
        self._space = space
        self._settings = settings
        self._history = history
        self._measure = measure
        self._timekeeper = timekeeper
        self._on_trial = on_trial
        self._side_by_side = side_by_side
        self._pacing = Pacing(
            space,
            history,
            timekeeper,
            prefer=settings.prefer,
            baseline_seconds=self._baseline_seconds,
            with_dynamic_batching=with_dynamic_batching,
        )
        self._guided = Guided(
            space,
            settings.prefer,
            predictor or space.formula,
            spare_seconds=self._pacing.spare_after_screen,
            keeps_announced_time=self._pacing.keeps_announced_time,
        )
        self._sampler = make_sampler(settings.sampler, space, self._guided, settings.seed)
        self._aside = Aside(history)
        self._baseline: Baseline = NoBaseline()
        if with_baseline:
            self._baseline = StockBaseline(
                space, predictor or space.formula, history, self._aside, self._pacing.baseline_keeps_announced_time
            )
        self._is_out_of_time = False
        self._is_out_of_trials = False

    def run(self, own: Trial | None = None, stock_trials: Sequence[Trial] = ()) -> Ending:
        """Search until a leader is confirmed. If a limit put needed work off, do what there is then time for.

        `own` is the screen of the user's settings, which are then the baseline. `stock_trials` are an earlier ending's.
        """
        answered = [trial for trial in stock_trials if not trial.worker_lost]  # The others get another try.
        self._aside.begin_with([own] if own else answered)
        if own:
            self._baseline = OwnBaseline(own.candidate, self._aside)
        while self._confirmation_errors() < MAX_CONFIRMATION_ERRORS:
            self._screen()
            self._fill_frontier()
            leader = self._leader()
            if leader is None:
                return self._ending(None)

            # Screened now and timed later, so that a CPU's two kinds of worker each start once.
            self._measure_baseline(leader.candidate, timings=0)
            measured_before = len(self._history.measurements)
            self._race()
            has_new_timings = len(self._history.measurements) > measured_before
            leader = self._leader()
            # Better timings may point to a candidate that has not been screened.
            if leader is None or (has_new_timings and self._has_more_to_screen()):
                self._is_out_of_time = False
                continue

            self._measure_baseline(leader.candidate)
            self._enter_baseline_if_it_wins(leader.candidate)
            leader_now = self._leader()
            if leader_now is None or leader_now.knobs != leader.knobs:  # The baseline was a rival too.
                continue

            was_confirmed = confirmation_of(leader, self._history.trials) is not None
            confirmation = self._confirm(self._to_confirm(leader))
            if confirmation is None:
                return self._ending(self._best_confirmed())
            if confirmation.fits:
                if was_confirmed or not self._unmeasured():  # Another round could add nothing.
                    return self._ending(confirmation)
                self._measure_baseline(confirmation.candidate)
            self._is_out_of_time = False  # What is left of the time that was kept for it is free again.
        if best := self._best_confirmed():
            return self._ending(best)
        note = "The finalists kept failing. Mend the cause, and run the same command again."
        return Ending(best=None, complete=False, note=note, baseline=own)

    def measure_aside(self, candidate: Candidate, timings: int = LEAST_TIMINGS) -> Trial | None:
        """Measure a candidate that takes no part in the ranking. Return None if there was no time to."""
        record = self._record if self._history.has(candidate) else self._record_aside
        while True:
            known = self._aside.known(candidate)
            if known is None:
                done = self._run_needed(candidate, "screen", record)
            elif not known.fits or len(known.timings) >= timings:
                return known
            elif known.provisional:
                done = self._run_needed(candidate, "retiming", record)
            elif known.seconds < _ASIDE_SECONDS:
                done = self._run_optional_retiming(candidate, record)
            else:
                return known
            if done is None:
                return known

    def _measure_baseline(self, leader: Candidate, timings: int = LEAST_TIMINGS) -> None:
        """Measure the likeliest baseline, and the next if that trial changes which one is."""
        measured = set()
        while (candidate := self._baseline.candidate(leader)) not in measured:
            measured.add(candidate)
            self.measure_aside(candidate, timings)

    def _enter_baseline_if_it_wins(self, leader: Candidate) -> None:
        """Make the baseline one of the search's trials, if it is allowed to win and would."""
        baseline = self._baseline.trial(leader)
        if baseline is None or not baseline.fits or baseline.provisional:
            return
        candidate = baseline.candidate
        if self._history.has(candidate) or not self._space.holds(candidate):
            return
        if choose([*screens_standing(self._history.trials), baseline], self._settings.prefer) is baseline:
            for trial in self._aside.withdraw(candidate):
                self._record(trial)

    def _baseline_seconds(self, leader: Candidate) -> float:
        """Estimate what is left to measure of the baseline."""
        baseline = self._baseline.candidate(leader)
        known = self._aside.known(baseline)
        if known is None:
            trials = self._space.context.device.type.trials_per_candidate
        elif known.fits and known.provisional:
            trials = 1
        else:
            return 0
        return trials * self._pacing.durations.screen(baseline)

    def _to_confirm(self, leader: Trial) -> Trial:
        """Return the leader or, where a limit would cut its confirmation off and leave no winner, the next best."""
        if self._best_confirmed() or self._pacing.has_time_to_confirm(leader.candidate):
            return leader
        timed = [trial for trial in screens_standing(self._history.trials) if not trial.provisional]
        in_time = [trial for trial in timed if self._pacing.has_time_to_confirm(trial.candidate)]
        return choose(in_time, self._settings.prefer) or leader

    def _confirm(self, leader: Trial) -> Trial | None:
        """Return the leader's confirmation, whether or not it fits, or None if there was no time for one."""
        if earlier := confirmation_of(leader, self._history.trials):
            return earlier
        if leader.provisional or not self._pacing.may_start_confirmation(leader.candidate):
            return None
        return self._run_trial(leader.candidate, "confirmation", self._timekeeper.deadline, self._record)

    def _best_confirmed(self) -> Trial | None:
        """Return the best confirmation so far. Before a resume, the leader may have been another candidate."""
        trials = self._history.trials
        confirmed = [trial for trial in screens_standing(trials) if confirmation_of(trial, trials)]
        best = choose(confirmed, self._settings.prefer)
        return confirmation_of(best, trials) if best else None

    def _ending(self, best: Trial | None) -> Ending:
        unmeasured = self._unmeasured()
        is_complete = not (unmeasured or self._is_out_of_trials)
        note = None
        if self._is_out_of_trials:
            note = f"trials={self._settings.trials} ended the search, perhaps too early. Raise it to go on."
        elif is_complete and best:
            note = self._note_on_what_was_skipped()
        leader = best or self._leader()
        leading = leader.candidate if leader else None
        ending = Ending(
            best=None,
            complete=is_complete,
            note=note,
            baseline=self._baseline.trial(leading),
            stock_trials=tuple(self._baseline.stock_trials(leading)),
            unmeasured=unmeasured,
        )
        if best is None:
            return ending
        too_large = self._guided.too_large(self._history.trials, best.candidate)
        return ending._replace(best=self._with_raced_speed(best), too_large=too_large)

    def _unmeasured(self) -> tuple[Unmeasured, ...]:
        """Return the needed work that has not been done, with the time that each part would take."""
        durations = self._pacing.durations
        fits = screens_standing(self._history.trials)
        fitted_methods = {trial.candidate.method for trial in fits}
        unscreened = self._screens_still_needed() if self._is_out_of_time else []

        seconds = {}
        rivals = []
        for candidate in unscreened:
            if candidate.method in fitted_methods:
                rivals.append(candidate)
            else:
                seconds[format_setting("method", candidate.method)] = durations.screen(candidate)
        rivals += [trial.candidate for trial in fits if trial.provisional]
        if rivals:
            seconds[counted(len(rivals), "setting") + " that may be faster"] = sum(map(durations.screen, rivals))

        leader = self._leader()
        likeliest_winner = leader.candidate if leader else next(iter(unscreened), None)
        if likeliest_winner:
            if baseline_seconds := self._baseline_seconds(likeliest_winner):
                seconds["the baseline"] = baseline_seconds
            if leader is None or not confirmation_of(leader, self._history.trials):
                whose = "a better setting's" if self._best_confirmed() else "the leader's"
                seconds[f"{whose} confirmation"] = durations.confirmation(likeliest_winner)
        return tuple(Unmeasured(what=what, seconds=each) for what, each in seconds.items())

    def _screens_still_needed(self) -> list[Candidate]:
        trials = self._history.trials
        if self._sampler is self._guided:
            return self._guided.still_needed(trials) or self._fills_still_needed()
        first = self._sampler.propose(trials)
        return [first, *self._sampler.propose_beside(trials, first, _MOST_LISTED)] if first else []

    def _fills_still_needed(self) -> list[Candidate]:
        left = self._settings.frontier_trials - self._count("fill")
        if left <= 0:
            return []
        candidate = self._guided.propose_below(self._history.trials, self._gaps_in_frontier())
        return [candidate] * left if candidate else []

    @property
    def _has_stopped(self) -> bool:
        return self._is_out_of_time or self._is_out_of_trials

    def _has_more_to_screen(self) -> bool:
        return not self._has_stopped and self._sampler.propose(self._history.trials) is not None

    def _note_on_what_was_skipped(self) -> str | None:
        if self._guided.gave_up_a_gain:
            return "A setting that is predicted to be faster did not fit in the time announced. time=none tries it."
        tried = {pair for trial in self._history.trials for pair in trial.knobs.items()}
        slow = set()
        for candidate in self._guided.skipped_for_time:
            for knob in candidate.declarations():
                if knob.cost(candidate).warm_up:
                    slow.add((knob.name, getattr(candidate, knob.name)))
        untried = sorted(format_setting(knob, value) for knob, value in slow - tried)
        if untried:
            return f"{', '.join(untried)} was not tried, as it warms up slowly. Add time=none to try it."
        if self._timekeeper.limit and not all(map(self._history.has, self._guided.skipped_for_time)):
            return "The time limit left no room for some settings that may be faster. A higher time= tries them."
        return None

    def _leader(self) -> Trial | None:
        return choose(screens_standing(self._history.trials), self._settings.prefer)

    def _count(self, *kinds: Kind) -> int:
        return sum(trial.kind in kinds for trial in self._history.measurements)

    def _has_racing_left(self) -> bool:
        retimings = [trial for trial in self._history.measurements if trial.kind == "retiming"]
        # A candidate's first retiming is not counted, since on a CPU it only replaces a provisional speed.
        firsts = {trial.candidate: trial.seconds for trial in reversed(retimings)}
        screening = sum(trial.seconds for trial in self._history.measurements if trial.kind == "screen")
        spent = sum(trial.seconds for trial in retimings) - sum(firsts.values())
        return spent <= min(_RACE_OVER_SCREENS * screening, _MOST_RACE_SECONDS)

    def _confirmation_errors(self) -> int:
        """Count the candidates whose confirmation failed for another reason than memory."""
        kinds = ["confirmation"]
        if self._has_stopped and self._leader() is None:
            kinds.append("retiming")  # Past a limit, each such failure sends the search on to one more safe candidate.
        errors = [trial for trial in failures(self._history.trials) if not trial.ran_out]
        return len({trial.candidate for trial in errors if trial.kind in kinds})

    def _screen(self) -> None:
        while not self._has_stopped and (candidate := self._sampler.propose(self._history.trials)):
            if self._screens_left() == 1 and self._leader() is None:
                candidate = self._safest() or candidate
            if self._may_screen():
                self._screen_round(candidate)
        if self._is_out_of_trials:  # That limit still ends in a winner, if the safest candidates fit.
            for _ in range(_SAFE_SCREENS):
                if self._leader() is None and (safest := self._safest()):
                    self._run_needed(safest, "screen", self._record)

    def _screens_left(self) -> float:
        """Return how many more screens `trials=` allows."""
        return (self._settings.trials or math.inf) - self._count("screen", "fill")

    def _safest(self) -> Candidate | None:
        return Pruner(self._space, self._history.trials).safest()

    def _screen_round(self, first: Candidate) -> None:
        """Screen this candidate and, on the other devices, as many as the sampler can choose before it ends."""
        devices = self._side_by_side
        screens_left = self._screens_left()
        if self._leader() is None:
            screens_left -= 1  # The last one is kept for a safe candidate.
        width = devices.width if devices else 1
        room = int(min(width, screens_left)) - 1
        others = self._sampler.propose_beside(self._history.trials, first, room) if room > 0 else []
        if devices is None or not others or not self._pacing.has_time_for_needed(first):
            self._screen_one(first)
            return
        unanswered = [first, *others]
        for trial in devices.screen_all(self._space.context, unanswered.copy(), self._pacing.needed_deadline()):
            self._record(trial)
            if not trial.worker_lost:
                unanswered.remove(trial.candidate)
        for candidate in unanswered:
            if self._may_screen():
                self._screen_one(candidate)

    def _screen_one(self, candidate: Candidate) -> None:
        if self._guided.is_optional(candidate):
            # If it is cut off, its time is spent, and so the sampler does not propose it again.
            self._run_trial(candidate, "screen", lambda: self._pacing.optional_deadline(candidate), self._record)
        elif self._run_needed(candidate, "screen", self._record) is None:
            self._is_out_of_time = True

    def _may_screen(self) -> bool:
        """Return whether another screen may start, and note the limit that forbids it."""
        if self._screens_left() <= 0:
            self._is_out_of_trials = True
        # A grid may have no end in sight, so it leaves room for the rest within the time announced or named.
        is_open_ended = self._sampler is not self._guided and (self._timekeeper.announced or self._timekeeper.limit)
        if is_open_ended and (leader := self._leader()) and self._pacing.spare_after_screen(leader.candidate) < 0:
            self._is_out_of_time = not self._timekeeper.owes_progress
        return not self._has_stopped

    def _fill_frontier(self) -> None:
        while not self._has_stopped and (fills := self._fills_still_needed()) and self._may_screen():
            if self._run_needed(fills[0], "fill", self._record) is None:
                self._is_out_of_time = True

    def _gaps_in_frontier(self) -> list[float]:
        """Return the middle of each stretch of memory with no measured point, the widest first."""
        needs = [trial.needed_bytes or 0 for trial in frontier(self._history.trials)]
        if not needs:
            return []
        needs += [trial.needed_bytes for trial in self._history.trials if trial.kind == "fill" and trial.needed_bytes]
        least = min(self._space.formula.memory(self._space.leanest(recipe)).total for recipe in self._space.recipes)
        bottom = 0.9 * min(least, *needs)
        gaps = itertools.pairwise(sorted([bottom, *needs]))
        widest_first = sorted(gaps, key=lambda gap: gap[1] - gap[0], reverse=True)
        return [(low + high) / 2 for low, high in widest_first]

    def _race(self) -> None:
        """Replace each provisional speed, which cannot rank, and then time the finalists while there is room."""
        while (leader := self._leader()) is not None:
            untimed = [trial for trial in screens_standing(self._history.trials) if trial.provisional]
            if leader.provisional:  # Nothing can be confirmed before this, so no time is kept back from it.
                done = self._run_trial(leader.candidate, "retiming", self._timekeeper.deadline, self._record)
            elif untimed:
                done = self._run_needed(max(untimed, key=speed).candidate, "retiming", self._record)
            elif self._has_racing_left() and (due := next_to_time(self._history.trials, self._settings.prefer)):
                done = self._run_optional_retiming(due.candidate, self._record)
            else:
                return
            if done is None:
                return

    def _run_needed(self, candidate: Candidate, kind: Kind, record: _Record) -> Trial | None:
        if not self._pacing.has_time_for_needed(candidate):
            return None
        return self._run_trial(candidate, kind, self._pacing.needed_deadline, record)

    def _run_optional_retiming(self, candidate: Candidate, record: _Record) -> Trial | None:
        if not self._pacing.has_room_for_retiming(candidate):
            return None
        return self._run_trial(candidate, "retiming", self._pacing.optional_deadline, record)

    def _run_trial(
        self, candidate: Candidate, kind: Kind, deadline: Callable[[], float | None], record: _Record
    ) -> Trial | None:
        """Measure and record one trial. Return None if the deadline cut it off."""
        for _ in range(2):  # A lost worker may be no fault of the candidate, so it gets a second try.
            if not self._timekeeper.has_time_for(0):
                return None
            try:
                trial = self._with_raced_speed(self._measure(candidate, kind, deadline()))
            except TimeoutError:
                return None
            record(trial)
            if not trial.worker_lost:
                break
        return trial

    def _with_raced_speed(self, trial: Trial) -> Trial:
        """Give a confirmation its screen's speed. Its own is taken once, at another time, in another process."""
        if trial.confirmed:
            for screen in screens_standing(self._history.trials):
                if screen.knobs == trial.knobs:
                    return trial.at_speed_of(screen)
        return trial

    def _record(self, trial: Trial) -> None:
        self._history.record(trial)
        self._timekeeper.note_progress()
        self._on_trial(trial)

    def _record_aside(self, trial: Trial) -> None:
        self._aside.measurements.append(trial)
        self._timekeeper.note_progress()
