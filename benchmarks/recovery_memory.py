"""Real caps for recovery.py, the peaks that they are set from, and where each OOM fell."""

import contextlib
import ctypes
import gc
import re
import resource
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from autofit.devices import out_of_memory
from autofit.step.recovery import training

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_SMALLEST_MAPPED_BYTES = 32 * 1024


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def make_caps_sharp() -> None:
    """Have glibc map all but the smallest tensors, and reserve nothing for other threads. Forks inherit both."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED_BYTES)
    libc.mallopt(_M_ARENA_MAX, 1)


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class HostMemory:
    """Counts from when it is made. A cap is on address space, touched or not, so the peak is of that too."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _HeapStatistics
        gc.collect()
        self._libc.malloc_trim(0)
        self._idle_data, self._idle_size = _status("VmData"), _status("VmSize")
        self._idle_heap = self._libc.mallinfo2().arena

    def cap(self, size: int | None) -> None:
        limit = resource.RLIM_INFINITY if size is None else self._idle_data + size
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

    def peak(self) -> int:
        """The kernel's mark starts afresh only in a fork."""
        return _status("VmPeak") - self._idle_size

    def heap_growth(self) -> int:
        """A heap with a live block at its top cannot shrink, and a cap goes on counting it."""
        return max(self._libc.mallinfo2().arena - self._idle_heap, 0)

    def held(self) -> dict[str, int]:
        gc.collect()
        heap = self._libc.mallinfo2()
        return {"in_use_bytes": heap.uordblks + heap.hblkhd, "reserved_bytes": _status("VmData")}


class CardMemory:
    def __init__(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._idle = torch.cuda.memory_reserved()

    def cap(self, size: int | None) -> None:
        torch.cuda.empty_cache()  # The fraction holds only for what is reserved from now on.
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(1.0 if size is None else (self._idle + size) / total)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved() - self._idle

    def heap_growth(self) -> int:
        return 0

    def held(self) -> dict[str, int]:
        gc.collect()
        return {"in_use_bytes": torch.cuda.memory_allocated(), "reserved_bytes": torch.cuda.memory_reserved()}


class Caps(transformers.TrainerCallback):
    """Sets each step's cap, on what training has added since it began."""

    def __init__(self, device: str, cap_at: Callable[[int], int | None]) -> None:
        """`cap_at` is given a step, counted from 1, and returns bytes, or None for no cap."""
        self._open = HostMemory if device == "cpu" else CardMemory
        self._cap_at = cap_at
        self._cap: int | None = None
        self.peaks: list[int] = []
        """The peak so far, as each step ended, and then as training did."""
        self.heap_growth = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.memory = self._open()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.change_to(self._cap_at(state.global_step + 1))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.peaks.append(self.memory.peak())
        self.heap_growth = max(self.heap_growth, self.memory.heap_growth())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.change_to(None)
        self.peaks.append(self.memory.peak())

    def change_to(self, cap: int | None) -> None:
        if cap != self._cap:
            self._cap = cap
            self.memory.cap(cap)


def phase_of(error: BaseException) -> str:
    """Read from its traceback where an error fell. The loss begins where the backbone ends, so it has the logits."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = {code.co_name for code in codes}
    if names & {"prediction_step", "evaluation_loop", "_predict_pieces"}:
        return "evaluation"
    if "_engine_run_backward" in names:
        return "backward"
    in_backbone = any(code.co_qualname in ("LlamaModel.forward", "BertModel.forward") for code in codes)
    if in_backbone or names & {"_run_backbone", "run_in_groups"}:
        return "forward"
    return "loss" if "compute_loss" in names else "elsewhere"


@contextlib.contextmanager
def ooms_noted() -> Iterator[list[str]]:
    """Yield a list that gets the phase of each OOM that recovery catches."""
    phases: list[str] = []
    find = out_of_memory.find_in_error

    def noting(error: BaseException, **options: Any) -> Any:
        found = find(error, **options)
        if found and not hasattr(error, "is_noted"):
            error.is_noted = True
            phases.append(phase_of(error))
        return found

    with (
        mock.patch.object(out_of_memory, "find_in_error", noting),
        mock.patch.object(training, "find_in_error", noting),
    ):
        yield phases
