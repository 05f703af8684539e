"""Which of the trials is best. Pure functions, shared by the search and by whoever reads a saved run."""

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from autofit.records.trial import Trial
from autofit.spec.knobs import METHODS, Candidate
from autofit.spec.source import MAX_LAYERS

LEAST_TIE = 0.02
"""Speeds this close are a tie however steady the machine: the next process would differ by as much."""
TIE = 0.03
"""The width of a tie where the noise is unknown: between predictions, or trials that were timed once."""
_DURATIONS = ("seconds", "load_seconds", "training_seconds")
_ASSUMED_DRIFT = 0.15
"""Until the reference has really drifted by about this share, speeds are taken to follow it in full."""


def fold_retimings(history: Sequence[Trial], beside: Sequence[Trial] = ()) -> list[Trial]:
    """Return the trials with each successful retiming merged into the screen that it repeats.

    If another history is given as `beside`, the speeds are made comparable with that one's.
    """
    trials: list[Trial] = []
    steady_speed = _at_the_usual_pace(beside or history)
    for trial in history:
        if not (trial.kind == "retiming" and trial.fits):
            trials.append(trial)
            continue
        # A worker that was lost on the way says nothing against a candidate that has run since.
        trials = [t for t in trials if not (t.kind == "retiming" and t.worker_lost and t.knobs == trial.knobs)]
        index = max(i for i, t in enumerate(trials) if t.fits and not t.confirmed and t.knobs == trial.knobs)
        trials[index] = _with_retiming(trials[index], trial, steady_speed(trial))
    return trials


def _with_retiming(screen: Trial, retiming: Trial, new_speed: float) -> Trial:
    if screen.side_by_side or screen.provisional:  # Such a speed does not compare, and is replaced.
        timings: tuple[float, ...] = (new_speed,)
    else:
        earlier = screen.timings or (speed(screen),)
        timings = (*earlier, new_speed)
    durations = {part: getattr(screen, part) + getattr(retiming, part) for part in _DURATIONS}
    speeds = {"timings": timings, "tokens_per_second": _middle_mean(timings)}
    return screen.model_copy(update={**durations, **speeds, "side_by_side": False, "provisional": False})


def _at_the_usual_pace(history: Sequence[Trial]) -> Callable[[Trial], float]:
    """Return a function that corrects a trial's speed for how busy the machine was.

    A CPU times a fixed reference beside each retiming. That is a control variate: a speed is corrected by as much of
    the reference's drift as speeds were seen to follow.
    """
    repeats = defaultdict(list)
    for trial in history:
        if trial.fits and trial.reference_seconds:
            repeats[trial.candidate].append((trial.reference_seconds, speed(trial)))
    if not repeats:
        return speed

    changes = []
    for timings in repeats.values():
        for (earlier_reference, earlier_speed), (reference, later_speed) in itertools.pairwise(timings):
            changes.append((math.log(reference / earlier_reference), math.log(earlier_speed / later_speed)))
    changes.append((_ASSUMED_DRIFT, _ASSUMED_DRIFT))
    slope = sum(drift * slowing for drift, slowing in changes) / sum(drift**2 for drift, _ in changes)
    follows = min(max(slope, 0), 1)
    usual = statistics.median(trial.reference_seconds for trial in history if trial.reference_seconds)
    return lambda trial: speed(trial) * ((trial.reference_seconds or usual) / usual) ** follows


def _middle_mean(values: Sequence[float]) -> float:
    """Return the interquartile mean."""
    cut = (len(values) + 1) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def timing_noise(trials: Iterable[Trial]) -> float | None:
    """Return the relative spread of one timing, pooled over the candidates that were timed more than once."""
    squares = 0.0
    degrees_of_freedom = 0
    for trial in trials:
        if len(trial.timings) > 1 and not trial.confirmed:
            logs = [math.log(timing) for timing in trial.timings]
            mean = statistics.fmean(logs)
            squares += sum((each - mean) ** 2 for each in logs)
            degrees_of_freedom += len(logs) - 1
    return math.sqrt(squares / degrees_of_freedom) if degrees_of_freedom else None


def tie_width(trials: Sequence[Trial]) -> float:
    """Return the share by which two finalists' speeds may differ through noise alone."""
    noise = timing_noise(trials)
    if noise is None:
        return TIE
    return max(LEAST_TIE, noise * math.sqrt(2 / max(trial.times_timed for trial in trials)))


def speed(trial: Trial) -> float:
    return trial.tokens_per_second or 0.0


def card_of(trial: Trial) -> str | None:
    """Return the card that a prediction is for. A search has one device, so its trials name none."""
    return trial.prediction.card if trial.prediction else None


def is_sure_fit(trial: Trial) -> bool:
    return trial.fits and not (trial.prediction and trial.prediction.is_uncertain)


def failures(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that count against a candidate. A lost worker does not, if the candidate fitted later."""
    last_fit = {trial.candidate: index for index, trial in enumerate(trials) if trial.fits}
    return [
        trial
        for index, trial in enumerate(trials)
        if not trial.fits and not (trial.worker_lost and last_fit.get(trial.candidate, -1) > index)
    ]


def accidents(trials: Sequence[Trial]) -> list[Trial]:
    """Return the failures that are worth repeating. A full disk or a lost worker may be over by the next start."""
    return [
        trial
        for trial in failures(trials)
        if trial.worker_lost or (trial.kind == "confirmation" and trial.outcome == "crashed")
    ]


def without_accidents(trials: Sequence[Trial]) -> list[Trial]:
    """Return the measurements that a resumed search keeps."""
    to_repeat = accidents(trials)
    return [trial for trial in trials if trial not in to_repeat]


def standing(trials: Sequence[Trial]) -> list[Trial]:
    """Return the fits, less those of a candidate that also failed on the same device or is not exact."""
    failed = {(trial.candidate, card_of(trial)) for trial in failures(trials)}
    fitted = (trial for trial in trials if trial.fits and (trial.candidate, card_of(trial)) not in failed)
    is_inexact = inexact_in(trials)
    return [trial for trial in fitted if not is_inexact(trial.knobs)]


def inexact_in(trials: Sequence[Trial]) -> Callable[[Mapping[str, object]], Trial | None]:
    """Return a function that finds, for some knobs, a trial whose gradient was wrong because of values they have."""
    # By the names that are blamed, of which there are few sets, and then by their values.
    blamed: dict[tuple[str, ...], dict[tuple[object, ...], Trial]] = defaultdict(dict)
    for trial in trials:
        if trial.inexact:
            blamed[tuple(trial.inexact)].setdefault(tuple(trial.inexact.values()), trial)

    def find(knobs: Mapping[str, object]) -> Trial | None:
        for names, by_values in blamed.items():
            if trial := by_values.get(tuple(map(knobs.get, names))):
                return trial
        return None

    return find


def screens_standing(trials: Sequence[Trial]) -> list[Trial]:
    """Return the fits that a ranking compares. A confirmation is timed apart, so its screen stands for it."""
    fitted = standing(trials)
    screened = {trial.candidate for trial in fitted if not trial.confirmed}
    return [trial for trial in fitted if not (trial.confirmed and trial.candidate in screened)]


def best_index(
    speeds: Sequence[float], changes: Sequence[Any], costs: Sequence[Any], prefer: str, tie: float = TIE
) -> int:
    """Return the index of the fastest. A tie goes to the least change to learning, then to the least cost."""
    least = min(changes)
    among = [index for index, change in enumerate(changes) if prefer != "quality" or change == least]
    slowest_tied = _slowest_tied((speeds[index] for index in among), tie)
    tied = (index for index in among if speeds[index] >= slowest_tied)
    return min(tied, key=lambda index: (changes[index], costs[index], -speeds[index]))


def _slowest_tied(speeds: Iterable[float], tie: float) -> float:
    return max(speeds, default=0) * (1 - tie)


def contenders(fitted: Sequence[Trial], prefer: str) -> list[Trial]:
    """Return the trials that can win. Strictly more work than another fit never does, whatever the timings say."""
    less_work_than = least_work_among(trial.candidate for trial in fitted)
    if prefer == "quality" and fitted:
        least_change = min(trial.candidate.change_rank() for trial in fitted)
        fitted = [trial for trial in fitted if trial.candidate.change_rank() == least_change]
    return [trial for trial in fitted if not less_work_than(trial.candidate)]


def least_work_among(candidates: Iterable[Candidate]) -> Callable[[Candidate], Candidate | None]:
    """Return a function that finds one of these that is the given candidate with fewer layers recomputed.

    Only candidates that differ in checkpointing alone compare, and of each way to checkpoint only the shallowest
    can matter. So a question takes a few comparisons, however many candidates there are.
    """
    shallowest: dict[Candidate, dict[Candidate, Candidate]] = defaultdict(dict)
    for candidate in sorted(candidates, key=lambda each: each.checkpointed(MAX_LAYERS)):
        way = candidate.with_knobs(checkpoint_layers=None)
        shallowest[_without_checkpointing(candidate)].setdefault(way, candidate)

    def find(candidate: Candidate) -> Candidate | None:
        alike = shallowest.get(_without_checkpointing(candidate), {})
        return next((other for other in alike.values() if other.is_less_work_than(candidate)), None)

    return find


@functools.lru_cache(maxsize=2**16)  # A search ranks the same candidates after every trial.
def _without_checkpointing(candidate: Candidate) -> Candidate:
    return candidate.changed(checkpointing="none")


class Loss(Enum):
    """The rule by which a trial lost to the winner."""

    SLOWER = auto()
    UNCONFIRMED = auto()
    CHANGES_LEARNING = auto()
    EXTRA_WORK = auto()
    COMPILING = auto()
    BEHIND_THE_FASTEST = auto()
    """It is near the winner's speed, but a tie is with the fastest trial, and the winner is nearer to that."""
    TIE_ON_LEARNING = auto()
    TIE_ON_RECOMPUTING = auto()
    TIE_ON_MICRO_BATCHES = auto()
    TIE_ON_DEFAULTS = auto()
    TIE_ON_ORDER = auto()


_TIE_BREAKS = (
    Loss.TIE_ON_LEARNING,
    Loss.TIE_ON_RECOMPUTING,
    Loss.TIE_ON_MICRO_BATCHES,
    Loss.TIE_ON_DEFAULTS,
    Loss.TIE_ON_ORDER,
)
"""One for each part of `Candidate.tie_rank`."""


class Ranking:
    """Chooses the winner among some fits, and tells from the same figures why each of the others lost."""

    def __init__(self, fitted: Sequence[Trial], prefer: str = "speed") -> None:
        self._fitted = fitted
        self._prefer = prefer
        self._contenders = among = contenders(fitted, prefer)
        self._compiles_anyway = all(trial.compile_seconds for trial in among)
        self._speeds = list(map(self.speed_of, among))
        self.tie = tie_width(fitted)
        self.winner: Trial | None = None
        if among:
            ranks = [trial.candidate.tie_rank() for trial in among]
            changes = [trial.candidate.change_rank() for trial in among]
            self.winner = among[best_index(self._speeds, changes, costs=ranks, prefer=prefer, tie=self.tie)]

    def speed_of(self, trial: Trial) -> float:
        """Return the speed that is compared. It counts the time to compile, unless every contender pays that."""
        return speed(trial) if self._compiles_anyway else _speed_over_the_run(trial)

    def loss_of(self, trial: Trial) -> Loss:
        """Return the rule that puts this trial behind the winner."""
        winner = self.winner
        assert winner is not None
        if speed(trial) < speed(winner) * (1 - self.tie) and self.speed_of(trial) < self.speed_of(winner):
            return Loss.SLOWER
        if id(trial) not in self._ranked:
            return Loss.UNCONFIRMED
        if self._prefer == "quality" and trial.candidate.change_rank() > winner.candidate.change_rank():
            return Loss.CHANGES_LEARNING
        if id(trial) not in self._contending:
            return Loss.EXTRA_WORK
        if self.speed_of(trial) < self._slowest_tied:
            is_only_for_compiling = speed(trial) >= self._slowest_tied
            return Loss.COMPILING if is_only_for_compiling else Loss.BEHIND_THE_FASTEST
        for loss, ours, theirs in zip(
            _TIE_BREAKS, winner.candidate.tie_rank(), trial.candidate.tie_rank(), strict=True
        ):
            if ours != theirs:
                return loss
        return Loss.SLOWER

    # A report asks about every trial. They are kept by identity, since one holds a dict and has no hash.
    @functools.cached_property
    def _ranked(self) -> set[int]:
        return set(map(id, self._fitted))

    @functools.cached_property
    def _contending(self) -> set[int]:
        return set(map(id, self._contenders))

    @functools.cached_property
    def _slowest_tied(self) -> float:
        return _slowest_tied(self._speeds, self.tie)


def choose(fitted: Sequence[Trial], prefer: str = "speed") -> Trial | None:
    """Return the winner among these fits."""
    return Ranking(fitted, prefer).winner


def ranking_behind(trials: Sequence[Trial], best: Trial, prefer: str) -> tuple[Ranking, Trial]:
    """Return the ranking that a search's winner came from, and the trial that stood for the winner in it.

    Dynamic batching and the attention kernel are settled afterwards, on real steps, so those trials are in no ranking.
    """
    screens = [trial for trial in screens_standing(trials) if not trial.plan]
    confirmed_knobs = [trial.knobs for trial in standing(trials) if trial.confirmed]
    confirmed = [trial for trial in screens if trial.knobs in confirmed_knobs]
    own = next((trial for trial in screens if trial.candidate == best.fixed_split), best)
    if own.confirmed and (earlier := [trial for trial in confirmed if not trial.confirmed]):
        screens = [trial for trial in screens if trial is not own]  # It has no screen: its kernel was changed later.
        own = earlier[-1]
    ranking = Ranking(screens, prefer)
    if ranking.winner is not own:  # Time ran out, and the search fell back on what it had confirmed.
        ranking = Ranking(confirmed, prefer)
    return ranking, own


def _speed_over_the_run(trial: Trial) -> float:
    """Return the speed with the time of compiling spread over the whole training run."""
    return speed(trial) / (1 + speed(trial) * trial.compile_seconds / (trial.run_tokens or math.inf))


def runner_up(trials: Sequence[Trial], best: Trial, prefer: str) -> Trial | None:
    """Return the fastest of the other fits. With prefer=quality, it must change learning as little as the winner."""
    others = [trial for trial in screens_standing(trials) if trial.knobs != best.knobs]
    others = [trial for trial in others if trial.provisional == best.provisional]
    if prefer == "quality":
        others = [trial for trial in others if trial.candidate.change_rank() == best.candidate.change_rank()]
    return max(others, key=speed, default=None)


def confirmation_of(trial: Trial, trials: Sequence[Trial]) -> Trial | None:
    confirmed = (other for other in standing(trials) if other.confirmed and other.knobs == trial.knobs)
    return next(confirmed, None)


def best_of_each_method(trials: Sequence[Trial], prefer: str = "speed") -> dict[str, Trial]:
    fitted = screens_standing(trials)
    best = {method: choose([t for t in fitted if t.candidate.method == method], prefer) for method in METHODS}
    return {method: trial for method, trial in best.items() if trial is not None}
