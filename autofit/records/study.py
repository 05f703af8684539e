"""study.log: the Optuna journal that holds all that a search has found out. A search resumes from it alone.

Each measurement is one of the study's trials, and the rest of the run is an attribute of the study. Every change is
one appended line, so a kill or a full disk can lose only the line that was being written. Optuna is slow to import,
so whatever only opens a run reads result.json, and must not import this module.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._file import BaseJournalFileLock

from autofit.errors import BadInput
from autofit.records.ranking import fold_retimings, speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.validation import checked_run, checked_trial
from autofit.spec.knobs import Choices
from autofit.spec.workload import Workload

STUDY_NAME = "autofit"


class Study:
    """A journal that is open for appending. The caller holds the lock of its folder."""

    def __init__(self, file: Path) -> None:
        self._file = file
        _drop_unfinished_line(file)
        with _refusing_damage(file):
            self._study = quiet_study(storage=_storage(file), load_if_exists=True)

    @property
    def has_run(self) -> bool:
        return "run" in self._study.user_attrs

    def measurements(self, workload: Workload) -> list[Trial]:
        with _refusing_damage(self._file):
            return _measurements(self._study, workload)

    def add(self, trial: Trial, choices: Choices, budget_bytes: int) -> None:
        """Append a measurement. Its searched knobs are the parameters, for whoever explores the study in Optuna."""
        distributions: dict[str, BaseDistribution] = {
            knob: CategoricalDistribution(values)
            for knob, values in choices.items()
            if len(values) > 1 and trial.knobs.get(knob) in values
        }
        finished = optuna.trial.create_trial(
            params={knob: trial.knobs[knob] for knob in distributions},
            distributions=distributions,
            value=speed(trial),
            constraints={"memory": memory_constraint(trial, budget_bytes)},
            user_attrs={"trial": trial.model_dump(mode="json")},
        )
        self._study.add_trial(finished)

    def save(self, run: Run) -> None:
        """Keep the run. Until it has a winner, its trials are left out, since `add` has kept each measurement."""
        # The seconds change with every trial and the rest seldom does, so they have a line of their own.
        rest = run.model_dump(mode="json", exclude={"seconds"} if run.best else {"trials", "seconds"})
        if rest != self._study.user_attrs.get("run"):
            self._study.set_user_attr("run", rest)
        self._study.set_user_attr("seconds", run.seconds)


def run_in_study(file: Path) -> Run | None:
    """Return the run that a journal holds, or None if it holds none yet. The file is not changed."""
    with _refusing_damage(file):
        storage = _storage(file)
        if STUDY_NAME not in optuna.get_all_study_names(storage):
            return None
        study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        saved = study.user_attrs
        if "run" not in saved:
            return None
        run = checked_run(saved["run"] | {"seconds": saved.get("seconds", 0.0)})
        trials = fold_retimings(_measurements(study, run.workload))
    if run.best:  # It was saved with its trials, which include those of dynamic batching.
        return run
    return run.model_copy(update={"trials": tuple(trials)})


def memory_constraint(trial: Trial | None, budget_bytes: int) -> float:
    """Return the share of the budget by which a trial is over it. Optuna takes 0 or less as feasible.

    Every failure breaks this constraint, and is not marked as failed, because Optuna's samplers ignore those.
    """
    if trial is None:
        return 1.0
    excess = trial.peak_bytes / budget_bytes - 1 if trial.peak_bytes else 1.0
    return min(excess, 0.0) if trial.fits else max(excess, 1e-9)


def quiet_study(**options: Any) -> optuna.Study:
    """Create a study that maximizes speed, without the line that Optuna logs about it."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(study_name=STUDY_NAME, direction="maximize", **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _measurements(study: optuna.Study, workload: Workload) -> list[Trial]:
    finished = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
    return [checked_trial(entry.user_attrs["trial"], workload) for entry in finished]


class _NoLock(BaseJournalFileLock):
    """The search holds its whole folder. Optuna's own lock file would outlive a kill, and stall the resume."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _storage(file: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(file), lock_obj=_NoLock()))


def _drop_unfinished_line(file: Path) -> None:
    """A kill may have cut the last line short, and the next one would be appended to it."""
    content = file.read_bytes() if file.exists() else b""
    if content and not content.endswith(b"\n"):
        with file.open("r+b") as journal:
            journal.truncate(content.rfind(b"\n") + 1)


@contextlib.contextmanager
def _refusing_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise BadInput(f"{file} is damaged ({type(error).__name__}). Name another folder with out=.") from None
