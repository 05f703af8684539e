"""The tunings that earlier starts of a script have saved. Each key has a folder of its own, which no other touches."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autofit.errors import BadInput
from autofit.records.file import RESULT_FILE, read_run, save_run
from autofit.records.folder import RUNS_FOLDER, default_folders, folder_stem
from autofit.records.run import Run, TuningKey

_SUBFOLDER = "tuning"
_MEMORY = "the free memory"


class SavedTuning(NamedTuple):
    folder: Path
    run: Run
    key: TuningKey

    def answers(self, key: TuningKey) -> bool:
        """Return whether its search ended with a winner, and would be the same search now."""
        return self.run.best is not None and not self.changes_to(key) and self.key.search == key.search

    def changes_to(self, key: TuningKey) -> list[str]:
        """Name what has changed since, of all that its trials depend on."""
        then, now = self.key.parts, key.parts
        changes = [name for name in {**now, **then} if then.get(name) != now.get(name)]
        if not changes and not self._holds_with(key.room_bytes - self.key.room_bytes):
            changes.append(_MEMORY)
        return changes

    def _holds_with(self, more_bytes: int) -> bool:
        """Return whether what fitted still fits, and nothing faster may. Free memory moves a little by itself."""
        run = self.run
        headroom = (run.memory_bytes or run.budget_bytes) - run.budget_bytes
        fitted = [run.best] if run.best else [trial for trial in run.trials if trial.fits]
        if any(trial.worst_peak_bytes > run.budget_bytes + more_bytes + headroom / 2 for trial in fitted):
            return False
        return not run.may_gain_from(more_bytes)


def saved_tunings(out: str | None, model: str) -> list[SavedTuning]:
    """Return the tunings in `out`, or else this model's in the default place, the newest first."""
    if out:
        _refuse_a_search(Path(out).expanduser())
        files = Path(out).expanduser().glob(f"{_SUBFOLDER}-*/{RESULT_FILE}")
    else:
        files = Path(RUNS_FOLDER).glob(f"{folder_stem(model)}-*/{RESULT_FILE}")
    dated = []
    for file in files:
        with contextlib.suppress(OSError):
            if saved := _tuning_in(file.parent):
                dated.append((file.stat().st_mtime_ns, saved))
    return [saved for _, saved in sorted(dated, key=lambda pair: -pair[0])]


def tuning_folders(out: str | None, fresh: Run) -> Iterator[Path]:
    """Yield the folders that a search with this key may take: those of one that was cut off, and then new ones."""
    key = fresh.key
    assert key is not None
    for saved in saved_tunings(out, fresh.workload.model):
        if not (saved.changes_to(key) or saved.answers(key)):
            yield saved.folder
    numbered = default_folders(fresh)
    if out:
        numbered = (Path(out).expanduser() / f"{_SUBFOLDER}-{number}" for number in itertools.count(1))
    yield from (folder for folder in numbered if not (folder / RESULT_FILE).exists())


def keep_as_latest(out: str | None, run: Run) -> None:
    """Copy the answer to the top of `out`, where `autofit.load(out)` finds it."""
    if out:
        with contextlib.suppress(OSError):  # A saved tuning may be reused from a disk that is read-only.
            save_run(run, Path(out).expanduser())


def _tuning_in(folder: Path) -> SavedTuning | None:
    try:
        run = read_run(folder)
    except BadInput:  # A damaged one costs a search, and nothing else.
        return None
    return SavedTuning(folder, run, run.key) if run.key else None


def _refuse_a_search(folder: Path) -> None:
    try:
        holds_a_search = read_run(folder).workload.owner.can_be_rebuilt
    except BadInput:
        return
    if holds_a_search:
        raise BadInput(f"{folder} holds a search. Name another folder with out=.")
