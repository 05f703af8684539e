"""Temporary folders that a killed process does not leave behind for good. One may hold a copy of the model."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "autofit-"
_LOCK_FILE = ".lock"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a new folder, and first delete those whose processes have died on this machine."""
    mark = f".held-on-{socket.gethostname()}"  # On a shared disk, another machine's lock may not show here.
    for marked in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{mark}"):
        # A lock that is held times out, which is an OSError too.
        with contextlib.suppress(OSError), FileLock(marked.with_name(_LOCK_FILE), timeout=0):
            shutil.rmtree(marked.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, FileLock(Path(folder, _LOCK_FILE)):
        Path(folder, mark).touch()
        yield Path(folder)
