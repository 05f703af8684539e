"""Work on rows that needs no graph: it runs in pieces, and in smaller ones after an OOM."""

import collections
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from autofit.devices.out_of_memory import ran_out
from autofit.devices.own_process import give_back_memory
from autofit.devices.types import DEVICE_TYPES
from autofit.step.recovery.rewind import RandomState
from autofit.step.recovery.training import Recovery
from autofit.values import counted

Result = TypeVar("Result")
Rows = list[int]

_FIRST_WAIT = 4
_LONGEST_WAIT = 1024
"""Pieces that failed are tried again after so many runs. The wait doubles with each failure."""


def even_pieces(rows: Sequence[int], most: float) -> list[Rows]:
    """Cut the rows into the fewest pieces of at most so many, and make those about equal."""
    count = max(math.ceil(len(rows) / most), 1)
    size = max(math.ceil(len(rows) / count), 1)
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


class Pieces:
    def __init__(self, work: str, device: torch.device) -> None:
        """`work` names it for the user."""
        self._work = work
        self._device = device
        self._most_rows = math.inf
        self._wait = _FIRST_WAIT // 2
        self._runs_to_wait = 0

    def run(
        self, pieces: Sequence[Rows], work: Callable[[Rows], Result], recovery: Recovery | None
    ) -> list[tuple[Rows, Result]]:
        """Return each piece that ran, with its result. One that has finished never runs again."""
        self._runs_to_wait -= 1
        if self._runs_to_wait < 0:
            self._most_rows = math.inf
        earlier_error = sys.exc_info()[1]
        waiting = collections.deque(pieces)
        finished = []
        has_failed = False
        while waiting:
            rows, *later = even_pieces(waiting.popleft(), self._most_rows)
            waiting.extendleft(reversed(later))
            random_state = RandomState(self._device)
            try:
                finished.append((rows, work(rows)))
                continue
            except Exception as error:
                can_retry = recovery is not None and len(rows) > 1
                if not (can_retry and ran_out(error, DEVICE_TYPES[self._device.type], since=earlier_error)):
                    raise
                traceback.clear_frames(error.__traceback__)
            # Only now has the error gone, and with it the tensors in its frames.
            give_back_memory(self._device)
            random_state.restore()
            self._most_rows = math.ceil(len(rows) / 2)
            waiting.appendleft(rows)
            has_failed = True
        if has_failed and recovery:
            self._wait = self._runs_to_wait = min(2 * self._wait, _LONGEST_WAIT)
            recovery.note_recovery(self._work, f"{counted(int(self._most_rows), 'completion')} at a time")
        return finished
