"""Which of the trials is best. Pure functions, shared by the search and by whoever reads a saved run."""

import statistics
from collections.abc import Iterable, Sequence

from autofit.knobs import METHODS, Candidate
from autofit.records.trial import Trial

TIE = 0.03
"""Speeds this close count as equal."""


def fold_retimings(history: Iterable[Trial]) -> list[Trial]:
    """The trials of a run, with each successful retiming merged into the screen that it repeats."""
    trials: list[Trial] = []
    screens: dict[Candidate, int] = {}
    for trial in history:
        if trial.kind == "retiming" and trial.fits:
            screen = trials[screens[trial.candidate]]
            earlier = () if screen.side_by_side else screen.timings or (speed(screen),)
            timings = (*earlier, speed(trial))
            trials[screens[trial.candidate]] = screen.model_copy(
                update={
                    "timings": timings,
                    "side_by_side": False,
                    "tokens_per_second": statistics.median(timings),
                    **{part: getattr(screen, part) + getattr(trial, part) for part in _DURATIONS},
                }
            )
            continue
        if trial.fits and not trial.confirmed:
            screens[trial.candidate] = len(trials)
        trials.append(trial)
    return trials


_DURATIONS = ("seconds", "load_seconds", "training_seconds", "compile_seconds")


def speed(trial: Trial) -> float:
    return trial.tokens_per_second or 0.0


def card_of(trial: Trial) -> str | None:
    """The card that a prediction is for. A search has one device, so its trials name none."""
    return trial.prediction.card if trial.prediction else None


def is_sure_fit(trial: Trial) -> bool:
    return trial.fits and not (trial.prediction and trial.prediction.is_uncertain)


def failures(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that count against their candidate. A lost worker does not, if the candidate fitted afterwards."""
    last_fit = {trial.candidate: index for index, trial in enumerate(trials) if trial.fits}
    return [
        trial
        for index, trial in enumerate(trials)
        if not trial.fits and not (trial.worker_lost and last_fit.get(trial.candidate, -1) > index)
    ]


def standing(trials: Sequence[Trial]) -> list[Trial]:
    """The trials that fitted, less those of a candidate that also failed on the same device."""
    failed = {(trial.candidate, card_of(trial)) for trial in failures(trials)}
    return [trial for trial in trials if trial.fits and (trial.candidate, card_of(trial)) not in failed]


def screens_standing(trials: Sequence[Trial]) -> list[Trial]:
    """What a ranking compares: a confirmation's speed is taken at another time, in another process."""
    fitted = standing(trials)
    screened = {trial.candidate for trial in fitted if not trial.confirmed}
    return [trial for trial in fitted if not (trial.confirmed and trial.candidate in screened)]


def best_index(
    speeds: Sequence[float], changes: Sequence[tuple[int, ...]], sizes: Sequence[float], prefer: str, tie: float = TIE
) -> int:
    """The fastest; a tie goes to the least change to learning, then to less memory."""
    least = min(changes)
    among = [index for index, change in enumerate(changes) if prefer != "quality" or change == least]
    slowest_tied = max(speeds[index] for index in among) * (1 - tie)
    tied = (index for index in among if speeds[index] >= slowest_tied)
    return min(tied, key=lambda index: (changes[index], sizes[index], -speeds[index]))


def choose(fitted: Sequence[Trial], prefer: str = "speed") -> Trial | None:
    changes, sizes = [trial.candidate.change_rank() for trial in fitted], [trial.needed_bytes or 0 for trial in fitted]
    return fitted[best_index(list(map(speed, fitted)), changes, sizes, prefer)] if fitted else None


def confirmation_of(trial: Trial, trials: Sequence[Trial]) -> Trial | None:
    confirmed = (other for other in standing(trials) if other.confirmed and other.knobs == trial.knobs)
    return next(confirmed, None)


def best_of_each_method(trials: Sequence[Trial], prefer: str = "speed") -> dict[str, Trial]:
    fitted = screens_standing(trials)
    best = {method: choose([t for t in fitted if t.candidate.method == method], prefer) for method in METHODS}
    return {method: trial for method, trial in best.items() if trial is not None}
