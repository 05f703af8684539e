"""What the driver says of each NVIDIA card. Asking starts no CUDA context, so any process may."""

import contextlib
from typing import Any, NamedTuple

import pynvml

from autofit.values import format_bytes


class Card(NamedTuple):
    name: str
    free_bytes: int
    used_bytes: int
    processes: str
    """The processes that hold memory on it, in words."""


def read_cards() -> dict[str, Card]:
    """Return the cards by UUID, less any whose memory cannot be read, as under MIG. With no driver there are none."""
    cards = {}
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                # Version 1 counts the driver's own reserve as used, and CUDA leaves that out of the card's total.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
                card = Card(
                    name=pynvml.nvmlDeviceGetName(handle),
                    free_bytes=memory.free,
                    used_bytes=memory.used,
                    processes=_processes_on(handle),
                )
                cards[pynvml.nvmlDeviceGetUUID(handle)] = card
    return cards


def has_cards() -> bool:
    """Return whether there is any card, even one that `read_cards` leaves out."""
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        return bool(pynvml.nvmlDeviceGetCount())
    return False


def _processes_on(handle: Any) -> str:
    with contextlib.suppress(pynvml.NVMLError):
        return ", ".join(map(_in_words, pynvml.nvmlDeviceGetComputeRunningProcesses(handle)))
    return ""


def _in_words(process: Any) -> str:
    name = "a process"
    with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):  # One outside our container has no name.
        name = pynvml.nvmlSystemGetProcessName(process.pid)
    held = f", {format_bytes(process.usedGpuMemory)}" if process.usedGpuMemory else ""  # WSL2 does not say.
    return f"{name} (pid {process.pid}{held})"
