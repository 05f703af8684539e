"""Keeps what libraries log and warn of out of autofit's own output."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

_LOCK = threading.Lock()
_RESTORE = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Turn off warnings and logging. Both belong to the whole process, so the last thread to leave puts them back."""
    global _users
    with _LOCK:
        if not _users:
            _RESTORE.enter_context(warnings.catch_warnings(action="ignore"))
            _RESTORE.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
        _users += 1
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _RESTORE.close()
