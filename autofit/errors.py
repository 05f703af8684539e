"""The errors that autofit raises on purpose, each with the exit status of the command."""

from __future__ import annotations

import contextlib
import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from autofit.safe_text import UNICODE_LINE_BREAKS, printable, without_secrets

if TYPE_CHECKING:
    from autofit.result import Result


class AutofitError(Exception):
    """The base of every error that autofit raises."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        # A message quotes what was typed or saved, and ends up in terminals, logs and bug reports.
        # Line breaks stay, so that a quoted path in a command to paste is still that path.
        super().__init__(printable(without_secrets(message), but=UNICODE_LINE_BREAKS))


class BadInput(AutofitError, ValueError):
    """A setting or file cannot be used. The message says what to type instead."""

    exit_status = 2


class TooSlowToMeasure(BadInput):
    """There is no GPU, and the workload is too large for the CPU. The command prints a plan instead."""


class NoWinner(AutofitError):
    """The search ended with no winner, for a reason other than memory. `result` holds its trials."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type, tuple[str, Result]]:
        return type(self), (str(self), self.result)


class NothingFits(NoWinner):
    """No candidate fits the budget. `result` holds the trials and the diagnosis."""

    exit_status = 3


@contextlib.contextmanager
def explaining_a_full_disk(place: object = None) -> Iterator[None]:
    """Turn an error that a full disk caused into one that says what to do. It also works as a decorator.

    `place` is what is being written, since the error of a failed write names no file.
    """
    try:
        yield
    except Exception as error:
        cause = _lack_of_room(error)
        if cause is None:
            raise
        if isinstance(error, AutofitError) and str(cause.strerror) in str(error):  # It is explained already.
            raise
        place = cause.filename or place or "the output, a temporary file or a download"
        raise BadInput(
            f"Cannot write to {place} ({cause.strerror}). Free some space, or use another disk with out=, TMPDIR or "
            "HF_HOME. A search goes on from its saved trials when you run it again."
        ) from None


def _lack_of_room(error: BaseException | None) -> OSError | None:
    """Find a full disk among an error's causes. Libraries wrap it, and those written in Rust keep only its words."""
    while error is not None:
        if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
            return error
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if isinstance(error, OSError) and error.errno == number:
                return error
            if f"(os error {number})" in str(error) and not isinstance(error, AutofitError):
                return OSError(number, os.strerror(number))
        error = error.__context__
    return None


class KnobHadNoEffect(Exception):
    """A trial ran, but not as its candidate says, so its figures would describe something else."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known spelling that `word` is most likely a typo of."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None
