"""Writing a file in one step, and never through a link that came with someone else's folder."""

import contextlib
import os
import secrets
import stat
from pathlib import Path

from autofit.errors import BadInput


def write_whole(file: Path, text: str, *, private: bool = False) -> None:
    """Replace the file in one step, so that a kill or a full disk never leaves half of one.

    A link of that name is replaced, and what it points to is left alone. A file that was there keeps its
    permissions. A `private` one can be read by its owner alone. Raises OSError.
    """
    partial = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        # O_EXCL opens nothing that exists, a link included.
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        with open(descriptor, "wb") as opened:
            if not private and os.path.isfile(file) and not file.is_symlink():
                partial.chmod(stat.S_IMODE(file.stat().st_mode) & 0o777)
            opened.write(text.encode())
        partial.replace(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None  # The partial file's name says nothing.
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_output(out: Path, text: str, run_folder: Path) -> None:
    """Write the file that a command makes of a saved run.

    A link outside the run's folder is the user's own, and is followed. One inside it came with the run, and is not.
    """
    link = _first_link_within(run_folder, out)
    if link is None:
        target = Path(os.path.realpath(out))
    elif link == out.absolute():
        target = out
    else:
        raise BadInput(f"{link} is a link in the run's folder, and autofit writes through none. Name another out=.")
    if os.path.exists(target) and not (target.is_symlink() or target.is_file()):
        raise BadInput(f"{out} is not a file. Name one with out=.")
    try:
        write_whole(target, text)
    except OSError as error:
        raise BadInput(f"Cannot write {out} ({error.strerror}). Name another file with out=.") from None


def _first_link_within(folder: Path, path: Path) -> Path | None:
    """Return the first link on the way to `path` that lies in `folder`, at any depth."""
    real_folder = os.path.realpath(folder)
    path = path.absolute()
    for part in (*reversed(path.parents), path):
        if os.path.islink(part) and Path(os.path.realpath(part.parent)).is_relative_to(real_folder):
            return part
    return None


def refuse_link(path: Path) -> None:
    """Guard a name in a run's folder that is appended to or entered, and so cannot be replaced in one step."""
    if os.path.islink(path):
        raise BadInput(
            f"{path} is a link, and autofit writes through none in a run's folder. "
            "Remove it, or name another folder with out=."
        )
