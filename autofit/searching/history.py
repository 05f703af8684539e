"""The Optuna study that holds every finished trial. It is what a search resumes from."""

from pathlib import Path

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._file import BaseJournalFileLock

from autofit.errors import BadInput
from autofit.records.file import read_run, result_file
from autofit.records.ranking import failures, fold_retimings, speed
from autofit.records.trial import Trial
from autofit.records.validation import checked_trial
from autofit.searching.space import Space
from autofit.spec.knobs import Value

STUDY_NAME = "autofit"


class _FolderIsHeld(BaseJournalFileLock):
    """The search holds its whole folder. Optuna's own lock file would outlive a kill, and stall the resume."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _Decided(optuna.samplers.RandomSampler):
    """Answers `ask` with a candidate that is already chosen. An enqueued one would be left waiting by a kill."""

    def __init__(self, knobs: dict[str, Value]) -> None:
        super().__init__()
        self._knobs = knobs

    def sample_independent(self, study: object, trial: object, param_name: str, param_distribution: object) -> Value:
        return self._knobs[param_name]


class History:
    def __init__(self, space: Space, file: Path | None = None) -> None:
        self._space = space
        self._distributions = {
            knob: CategoricalDistribution(values) for knob, values in space.choices.items() if len(values) > 1
        }
        try:
            self._study = quiet_study(storage=_storage(file) if file else None, load_if_exists=True)
            finished = self._study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
            self.measurements = [checked_trial(entry.user_attrs["trial"], space.context.workload) for entry in finished]
            """Every measurement in order, retimings too."""
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise BadInput(f"{file} is damaged ({type(error).__name__}). Name another folder with out=.") from None
        if file and "run" not in self._study.user_attrs and result_file(file.parent).exists():
            # Which search this is, so that a result.json that is later cut short can be rebuilt.
            run = read_run(file.parent).model_copy(update={"trials": (), "best": None, "complete": False})
            self._study.set_user_attr("run", run.model_dump(mode="json", exclude={"launch", "diagnosis", "gave_up"}))
        # A full disk, a lost worker or a crowded card may be over by now, so a resumed search tries those again.
        accidents = [
            t
            for t in failures(self.measurements)
            if t.worker_lost or (t.kind == "confirmation" and t.outcome == "crashed")
        ]
        self.measurements = [trial for trial in self.measurements if trial not in accidents]
        self.trials = fold_retimings(self.measurements)

    def record(self, trial: Trial) -> None:
        chosen = {knob: trial.knobs[knob] for knob in self._distributions if knob in trial.knobs}
        self._study.sampler = _Decided(chosen)
        asked = self._study.ask({knob: self._distributions[knob] for knob in chosen})
        asked.set_user_attr("trial", trial.model_dump(mode="json"))
        tell(self._study, asked, trial, self._space)
        self.measurements.append(trial)
        self.trials = fold_retimings(self.measurements)


def quiet_study(**options: object) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(study_name=STUDY_NAME, direction="maximize", **options)  # type: ignore[arg-type]
    finally:
        optuna.logging.set_verbosity(verbosity)


def tell(study: optuna.Study, asked: optuna.Trial, trial: Trial | None, space: Space) -> None:
    """A failure is a finished trial that breaks the memory constraint: Optuna's samplers ignore failed ones."""
    excess = trial.peak_bytes / space.context.budget_bytes - 1 if trial and trial.peak_bytes else 1.0
    asked.set_constraint("memory", min(excess, 0.0) if trial and trial.fits else max(excess, 1e-9))
    study.tell(asked, speed(trial) if trial else 0.0)


def _storage(file: Path) -> JournalStorage:
    lines = file.read_bytes() if file.exists() else b""
    if lines and not lines.endswith(b"\n"):  # A kill cut the last line short, and the next would be appended to it.
        with file.open("r+b") as journal:
            journal.truncate(lines.rfind(b"\n") + 1)
    return JournalStorage(JournalFileBackend(str(file), lock_obj=_FolderIsHeld()))
