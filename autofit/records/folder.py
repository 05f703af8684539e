"""A run's folder: choosing it, holding it against other searches, and deciding whether it can be resumed."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import Timeout

from autofit.errors import BadInput, explaining_a_full_disk
from autofit.records.cost import with_time_and_cost
from autofit.records.file import RESULT_FILE, Incomplete, folder_lock, read_run
from autofit.records.ranking import accidents
from autofit.records.run import Run

RUNS_FOLDER = "autofit-runs"
STUDY_FILE = "study.log"
_REMARKS_ON_DATA = {"files", "unread_files", "unread_columns", "split_read", "columns", "unchosen_rows"}
"""What a scan says of the data that changes no trial."""


@contextlib.contextmanager
def claim_folder(
    out: str | None, fresh: Run, memory_was_given: bool, unnamed: Iterable[Path] | None = None
) -> Iterator[tuple[Path, Run | None]]:
    """Hold a folder, and yield it with the earlier run in it if this search continues one.

    A folder that the user named must be usable. Otherwise it is the first usable one of the `unnamed`, which by
    default are numbered.
    """
    for folder in [Path(out).expanduser()] if out else unnamed or default_folders(fresh):
        try:
            held = folder_lock(folder).acquire()
        except Timeout:
            if out:
                raise BadInput(f"Another search is using out={out}. Wait for it, or name another folder.") from None
            continue
        except BadInput:
            if out:
                raise
            continue
        except OSError as error:
            raise BadInput(f"Cannot write to {folder} ({error.strerror}). Name another folder with out=.") from None
        with held:
            try:
                earlier = _earlier_run(folder, fresh, memory_was_given)
            except BadInput:
                if out:
                    raise
                continue
            with explaining_a_full_disk(folder):
                yield folder, earlier
            return


def finished_answer(earlier: Run, fresh: Run) -> Run | None:
    """Return the earlier run at today's budget and price, if the same command has already ended with a winner.

    Running the search loop again could change the winner: each start times the device anew, and the noise in that
    timing makes the predictor ask for other trials.
    """
    if earlier.best is None or earlier.unmeasured:
        return None
    if (earlier.steering, earlier.origin) != (fresh.steering, fresh.origin):
        return None
    if earlier.may_gain_from(fresh.budget_bytes - earlier.budget_bytes):
        return None
    if accidents((*earlier.trials, *earlier.stock_trials, *earlier.plan_trials)):
        return None
    todays = {name: getattr(fresh, name) for name in ("budget_bytes", "memory_bytes", "left_out", "price", "key")}
    workload = fresh.workload.with_splitting(earlier.workload.owner.splitting)
    return with_time_and_cost(earlier.model_copy(update={**todays, "workload": workload}))


def set_aside(folder: Path, name: str) -> None:
    """Move a run into a new subfolder, so that its folder can hold another."""
    subfolder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=folder))
    for file in (RESULT_FILE, STUDY_FILE):
        if (folder / file).exists():
            (folder / file).rename(subfolder / file)


def default_folders(run: Run) -> Iterator[Path]:
    """Yield autofit-runs/MODEL-SEQ, and then the same with 2, 3 and so on."""
    stem = folder_stem(run.workload.model)
    yield Path(RUNS_FOLDER, f"{stem}-{run.workload.seq}")
    for number in itertools.count(2):
        yield Path(RUNS_FOLDER, f"{stem}-{run.workload.seq}-{number}")


def folder_stem(model: str) -> str:
    path = Path(model)
    name = path.absolute().parent.name if path.name in ("config.json", "") else path.name
    return re.sub(r"[^\w.-]+", "-", name).strip(".-").lower()[:80] or "model"


def _earlier_run(folder: Path, fresh: Run, memory_was_given: bool) -> Run | None:
    """Return the run that this search continues, or None to start afresh. Refuse a folder that holds another."""
    has_study = (folder / STUDY_FILE).exists()
    if not has_study and not (folder / RESULT_FILE).exists():
        return None
    earlier = _saved_run(folder)
    if earlier.trials and not has_study:
        raise BadInput(f"{folder} holds a result but no {STUDY_FILE} to resume from. Name another folder with out=.")
    if fresh.key and earlier.best and earlier.key and earlier.key.search == fresh.key.search:
        raise BadInput(f"{folder} holds a finished tuning.")  # Another job's, which ended a moment ago.
    changed = differences(_identity(earlier), _identity(fresh))
    if earlier.budget_bytes != fresh.budget_bytes and (memory_was_given or not _verdicts_hold(earlier, fresh)):
        changed.append(f"budget_bytes: {earlier.budget_bytes} then, {fresh.budget_bytes} now")
    if changed:
        raise BadInput(f"{folder} holds a different search ({'; '.join(changed[:4])}). Name another folder with out=.")
    return earlier


def _saved_run(folder: Path) -> Run:
    """Return the run in the study. Only a folder with none, such as a plan's, is known by its result.json."""
    from autofit.records.study import run_in_study  # Not sooner: optuna is slow to import.

    if (folder / STUDY_FILE).exists() and (run := run_in_study(folder / STUDY_FILE)):
        return run
    try:
        return read_run(folder)
    except Incomplete:
        raise BadInput(
            f"{folder / RESULT_FILE} is truncated or missing, and no {STUDY_FILE} says which search it was. "
            "Name another folder with out=."
        ) from None


def _verdicts_hold(earlier: Run, fresh: Run) -> bool:
    """Return whether what fitted still fits, and what ran out still would. Free memory moves between runs."""
    with_dynamic_batching = [trial for trial in earlier.plan_trials if trial.confirmed]
    trials = (*earlier.trials, *earlier.stock_trials)
    fits = [trial for trial in (*trials, *with_dynamic_batching) if trial.fits]
    if any(trial.worst_peak_bytes > fresh.budget_bytes for trial in fits):
        return False
    has_grown = earlier.has_grown_by(fresh.budget_bytes - earlier.budget_bytes)
    return not (has_grown and any(trial.ran_out for trial in trials))


def _identity(run: Run) -> dict[str, object]:
    """Return all that a trial's figures depend on, but for the budget."""
    ignored: Any = {"model": True, "rows": True, "epochs": True}
    ignored |= {"data": _REMARKS_ON_DATA, "eval_data": _REMARKS_ON_DATA, "script": {"splitting"}}
    workload = run.workload.model_dump(exclude=ignored)
    if run.workload.trainer_kind.has_reference:  # Precomputing it counts in the speed.
        workload["epochs"] = run.workload.passes_over_data
    config = {f"config.{key}": value for key, value in workload.pop("config").items()}
    environment = run.environment
    device = {"device": environment.device_name, "allow_spill": run.allow_spill}
    script = run.key.parts if run.key else {}
    return workload | config | device | environment.versions | environment.settings | run.choices | script


def differences(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{key}: {then.get(key, 'unset')} then, {now.get(key, 'unset')} now"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]
