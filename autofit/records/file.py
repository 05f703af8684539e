"""Reading and writing result.json, and holding the folder that it is in."""

import json
import os
import stat
from pathlib import Path

from filelock import FileLock, Timeout

from autofit.errors import BadInput
from autofit.files import refuse_link, write_whole
from autofit.json_text import MAX_DEPTH, Unusable, read_document
from autofit.records.migration import migrated
from autofit.records.run import FORMAT, Run
from autofit.records.trust import run_as_opened
from autofit.records.validation import Damaged, checked_run

RESULT_FILE = "result.json"
MAX_RESULT_BYTES = 64 * 2**20
_LOCK_FILE = ".lock"
_CHANGED_IN_PLACE = (_LOCK_FILE, "study.log", "workers.log")
"""The files of a run's folder that are opened as they are. The others are replaced in one step."""


class Incomplete(BadInput):
    """The file is missing or cut short."""


def save_run(run: Run, folder: Path) -> None:
    write_run(run, folder / RESULT_FILE)


def write_run(run: Run, file: Path) -> None:
    write_whole(file, run.model_dump_json(indent=1) + "\n")


def folder_lock(folder: Path) -> FileLock:
    """Make the folder, refuse one in which a write would land elsewhere, and return its lock, not yet held.

    Whoever adds to a run takes this lock first. Taking it raises `filelock.Timeout` if another process has it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        is_log_or_lock = path.name in _CHANGED_IN_PLACE
        if is_log_or_lock or path.name.startswith(".scratch"):
            refuse_link(path)
        if is_log_or_lock and not path.is_file():
            raise BadInput(f"{path} is not a file. Remove it, or name another folder with out=.")
    return FileLock(folder / _LOCK_FILE, timeout=0)


def save_plan(run: Run, out: str | None) -> Path:
    """Save a plan, and return its folder. It never replaces a search, and another plan only in a folder named `out`."""
    from autofit.records.folder import default_folders

    defaults = (usual.with_name(f"{usual.name}-plan") for usual in default_folders(run))
    for folder in [Path(out).expanduser()] if out else defaults:
        try:
            with folder_lock(folder):
                if _is_free_for_a_plan(folder) and (out or not _holds_another(run, folder)):
                    save_run(run, folder)
                    return folder
        except Timeout:
            continue
        except OSError as error:
            raise BadInput(f"Cannot write to {folder} ({error.strerror}). Name another folder with out=.") from None
    raise BadInput(f"A search is using out={out}. Name another folder with out=.")


def check_plan_folder(out: str | None) -> None:
    if out and not _is_free_for_a_plan(Path(out).expanduser()):
        raise BadInput(f"out={out} holds a result that is not a plan. Name another folder with out=.")


def _is_free_for_a_plan(folder: Path) -> bool:
    # A search writes its result.json before anything else, so no other file need be looked for.
    try:
        return not os.path.exists(folder / RESULT_FILE) or read_run(folder).evidence == "predicted"
    except BadInput:
        return False


def _holds_another(run: Run, folder: Path) -> bool:
    file = folder / RESULT_FILE
    return os.path.exists(file) and _read_json(file) != json.loads(run.model_dump_json())


def result_file(where: str | os.PathLike[str]) -> Path:
    """Return the file of a run that is named by its folder, or by that file itself."""
    path = Path(where).expanduser()
    return path / RESULT_FILE if os.path.isdir(path) else path


def read_run(where: str | os.PathLike[str], trust_remote_code: bool = False) -> Run:
    """Open a saved run. `trust_remote_code` is the caller's own word: see records/trust.py."""
    path = result_file(where)
    content = _read_json(path)
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise BadInput(f'{path} is not a saved run: it has no "format" number.')
    if version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this autofit reads up to {FORMAT}. Upgrade autofit.")
    try:
        run = checked_run(content)
    except Damaged as error:
        advice = "If a later autofit wrote it, upgrade. Otherwise rerun its search."
        raise BadInput(f"{path} is damaged {error}. {advice}") from None
    return run_as_opened(migrated(run), trust_remote_code)


def _read_json(path: Path) -> object:
    advice = "Name the folder that a search printed, such as autofit-runs/mistral-7b-8192."
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe or a device might never end.
            raise Unusable("it is not a file")
        if path.stat().st_size > MAX_RESULT_BYTES:
            raise Unusable(f"it is too large, at over {MAX_RESULT_BYTES // 2**20} MiB")
        return read_document(path.read_bytes(), 2 * MAX_DEPTH)  # It holds a config.json.
    except FileNotFoundError as error:
        raise Incomplete(f"No saved run at {path} ({error.strerror}). {advice}") from None
    except OSError as error:
        raise BadInput(f"No saved run at {path} ({error.strerror}). {advice}") from None
    except Unusable as error:
        raise BadInput(f"{path} is not a saved run: {error}. Name the result.json that a search wrote.") from None
    except ValueError as error:
        raise Incomplete(f"{path} is truncated or not JSON ({error}). Copy it again, or rerun its search.") from None
