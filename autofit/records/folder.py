"""A run's folder: choosing it, holding it against other searches, and deciding whether it can be resumed."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import Timeout

from autofit.errors import BadInput, explaining_a_full_disk
from autofit.records.file import RESULT_FILE, Incomplete, folder_lock, read_run, save_run
from autofit.records.ranking import fold_retimings
from autofit.records.run import Run
from autofit.records.validation import checked_run, checked_trial

RUNS_FOLDER = "autofit-runs"
STUDY_FILE = "study.log"


@contextlib.contextmanager
def claim_folder(out: str | None, fresh: Run, memory_was_given: bool) -> Iterator[tuple[Path, Run | None]]:
    """Yields the folder, and the earlier run in it if this search continues one.

    A folder that the user named must be usable. A default one is numbered until it is.
    """
    for folder in [Path(out).expanduser()] if out else default_folders(fresh):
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
                earlier = _earlier_run(folder, fresh, memory_was_given, was_named=bool(out))
            except BadInput:
                if out:
                    raise
                continue
            with explaining_a_full_disk(folder):
                if earlier is not None:
                    save_run(earlier, folder)  # It may have been rebuilt.
                yield folder, earlier
            return


def default_folders(run: Run) -> Iterator[Path]:
    model = Path(run.workload.model)
    name = model.absolute().parent.name if model.name in ("config.json", "") else model.name
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-").lower()[:80] or "model"
    for number in itertools.count(1):
        yield Path(RUNS_FOLDER) / (f"{stem}-{run.workload.seq}" + (f"-{number}" if number > 1 else ""))


def _earlier_run(folder: Path, fresh: Run, memory_was_given: bool, was_named: bool) -> Run | None:
    has_result, has_study = ((folder / name).exists() for name in (RESULT_FILE, STUDY_FILE))
    if not has_result and not has_study:
        return None
    try:
        earlier = read_run(folder)
    except Incomplete:
        earlier = _run_in_study(folder)
    if not fresh.workload.owner.can_be_rebuilt:
        # Nothing says whether the user's code is still what was measured, so tuning starts afresh.
        if earlier.workload.owner.can_be_rebuilt or not was_named:
            raise BadInput(f"{folder} holds a search. Name another folder with out=.")
        for name in (STUDY_FILE, RESULT_FILE):
            (folder / name).unlink(missing_ok=True)
        return None
    if earlier.trials and not has_study:
        raise BadInput(f"{folder} holds a result but no {STUDY_FILE} to resume from. Name another folder with out=.")
    changed = differences(_identity(earlier), _identity(fresh))
    if earlier.budget_bytes != fresh.budget_bytes and (memory_was_given or not _verdicts_hold(earlier, fresh)):
        changed.append(f"budget_bytes: {earlier.budget_bytes} then, {fresh.budget_bytes} now")
    if changed:
        raise BadInput(f"{folder} holds a different search ({'; '.join(changed[:4])}). Name another folder with out=.")
    return earlier


def _run_in_study(folder: Path) -> Run:
    """Each line of Optuna's journal is JSON, and the history keeps the run and its trials in user attributes."""
    try:
        *lines, _unfinished = (folder / STUDY_FILE).read_bytes().split(b"\n")
        kept = [json.loads(line).get("user_attr", {}) for line in lines]
        run = checked_run([entry["run"] for entry in kept if "run" in entry][-1])
        trials = [checked_trial(entry["trial"], run.workload) for entry in kept if "trial" in entry]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise BadInput(
            f"{folder / RESULT_FILE} is truncated or missing, and no {STUDY_FILE} says which search it was. "
            "Name another folder with out=."
        ) from None
    return run.model_copy(update={"trials": tuple(fold_retimings(trials)), "seconds": sum(t.seconds for t in trials)})


def _verdicts_hold(earlier: Run, fresh: Run) -> bool:
    """Free memory moves between runs. That does no harm while what fitted still fits, and what did not still won't."""
    peaks = [trial.worst_peak_bytes for trial in earlier.trials if trial.fits]
    has_grown = fresh.budget_bytes > 1.02 * earlier.budget_bytes
    return max(peaks, default=0) <= fresh.budget_bytes and not (has_grown and any(t.ran_out for t in earlier.trials))


def _identity(run: Run) -> dict[str, object]:
    # These change no trial, and old runs lack them.
    remarks = {"files", "unread_files", "unread_columns", "split_read", "columns", "unchosen_rows"}
    ignored: Any = {"model": True, "rows": True, "epochs": True, "data": remarks, "eval_data": remarks}
    workload, environment = run.workload.model_dump(exclude=ignored), run.environment
    if run.workload.trainer_kind.has_reference:  # Precomputing it counts in the speed.
        workload["epochs"] = run.workload.passes_over_data
    config = {f"config.{key}": value for key, value in workload.pop("config").items()}
    device = {"device": environment.device_name, "allow_spill": run.allow_spill}
    return workload | config | device | environment.versions | environment.settings | run.choices


def differences(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [
        f"{key}: {then.get(key, 'unset')} then, {now.get(key, 'unset')} now"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]
