"""What counts as running out of memory: an error's class, or else one table of signs. Nothing else does."""

import errno
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from autofit.devices.types import DeviceType

_T = TypeVar("_T")

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_CUDA_ALLOCATOR = ("CUDA out of memory",)
_CUDA_OUTSIDE_ALLOCATOR = (
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "cudaErrorMemoryAllocation",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "Error out of memory at line",  # bitsandbytes, which then exits.
    "Triton Error [CUDA]: out of memory",
    # NCCL's. Its older releases leave out the number.
    "Cuda failure 2 'out of memory'",
    "Cuda failure 'out of memory'",
    "Failed to CUDA calloc",
    "Failed to CUDA malloc",
)
_NCCL_PINNING = "Failed to CUDA host alloc"
_PINNING_FUNCTIONS = ("pack_to_cpu", "pin_memory")
"""torch's functions that pin offloaded checkpoints and a DataLoader's batches."""
_PINNING_CALLS = ("pin_memory(", "pin_memory=True")
_HOST_ALLOCATOR = ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory")
_HOST_OUTSIDE_ALLOCATOR = (
    "unable to mmap",
    "Cannot allocate memory",
    "can't start new thread",
    "std::bad_alloc",
    "libgomp: Thread creation failed",
    "libgomp: Out of memory",
    "cannot allocate memory for thread-local data",
    "memory allocation of ",  # Rust, in safetensors.
)
_STICKY = (
    "illegal memory access",
    "device-side assert",
    "unspecified launch failure",
    "launch timed out",
    "hardware stack error",
    "illegal instruction",
    "misaligned address",
    "invalid program counter",
    "operation not supported on global/shared address space",
    "uncorrectable ECC error",
)
_AMBIGUOUS = ("CUBLAS_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_NOT_SUPPORTED")
_ONEDNN = "could not create a primitive"
"""With more words after it, oneDNN means that it has no such kernel."""
_ASKED = re.compile(r"[Tt]ried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")


class OutOfMemory(NamedTuple):
    message: str
    is_on_host: bool
    """The host's memory ran out, and not a card's."""
    spoils_process: bool
    """It happened outside torch's own allocator, so the process cannot be trusted to go on."""

    def counts_against(self, device: DeviceType) -> bool:
        """Return whether the memory that ran out is the memory of this device's budget."""
        return not (self.is_on_host and device.has_own_memory)


def unless_out_of_memory(attempt: Callable[[], _T], device: DeviceType, *, can_retry: bool = True) -> _T | None:
    """Return what `attempt` returns, or None if it ran out of the device's memory and something smaller may be tried.

    An error's traceback holds the attempt's tensors. By the time this returns, the error is gone.
    """
    try:
        return attempt()
    except Exception as error:
        found = find_in_error(error)
        is_recoverable = found is not None and found.counts_against(device) and not found.spoils_process
        if not (is_recoverable and can_retry):
            raise
    return None


def ran_out(error: BaseException, device: DeviceType, *, since: BaseException | None = None) -> bool:
    """Return whether the error says that the device's memory ran out."""
    found = find_in_error(error, since=since)
    return found is not None and found.counts_against(device)


def asked_bytes(error: BaseException) -> int | None:
    """Return the size of the allocation that failed, if torch's error says it."""
    found = find_in_error(error)
    size = _ASKED.search(found.message) if found else None
    if size is None:
        return None
    return int(float(size[1]) * 1024 ** ("bytes", "KiB", "MiB", "GiB").index(size[2]))


def find_in_error(error: BaseException, *, since: BaseException | None = None) -> OutOfMemory | None:
    """Look for a lack of memory in the error, and in those that caused it.

    `since` is one that was being handled before the work began. Python chains it to every later error.
    """
    for cause in _chain_of(error):
        if cause is since:
            break
        found = _find_by_class(cause) or find_in_text(in_words(cause))
        if found is None:
            continue
        # Only torch's own allocator says for certain that it is the card that is full.
        if found.spoils_process and not found.is_on_host and _was_pinning(cause):
            return _could_not_pin(found.message)
        return found
    return None


def find_in_text(text: str) -> OutOfMemory | None:
    """Look for a lack of memory in a log, or in the message of a library that has no class of error for it."""
    if is_sticky(text):
        return None
    lines = text.splitlines()
    for line in lines:  # First, because NCCL says this after its words for a full card.
        if _NCCL_PINNING in line:
            return _could_not_pin(line)
    for line in lines:
        # On MIG, the allocator trips over NVML while it composes its out-of-memory message.
        is_on_mig = "NVML_SUCCESS == r INTERNAL ASSERT FAILED" in line and "CUDACachingAllocator" in line
        if _has_any(line, _CUDA_ALLOCATOR):
            return OutOfMemory(line, is_on_host=False, spoils_process=False)
        if is_on_mig or _has_any(line, _CUDA_OUTSIDE_ALLOCATOR):
            return OutOfMemory(line, is_on_host=False, spoils_process=True)
        if _has_any(line, _HOST_ALLOCATOR):
            return OutOfMemory(line, is_on_host=True, spoils_process=False)
        if _has_any(line, _HOST_OUTSIDE_ALLOCATOR) or line.endswith(_ONEDNN):
            return OutOfMemory(line, is_on_host=True, spoils_process=True)
    return None


def is_sticky(text: str) -> bool:
    """Return whether it names a CUDA error after which every call fails, whatever those calls then report."""
    return _has_any(text, _STICKY)


def is_ambiguous(text: str) -> bool:
    """Return whether it names an error that a full card can cause, and a bug too."""
    return _has_any(text, _AMBIGUOUS)


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _has_any(text: str, signs: tuple[str, ...]) -> bool:
    return any(sign in text for sign in signs)


def _chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and then its causes, as a traceback would show them."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        yield link
        seen.append(link)
        context = None if link.__suppress_context__ else link.__context__
        link = link.__cause__ or context


def _find_by_class(error: BaseException) -> OutOfMemory | None:
    line = in_words(error).splitlines()[0]
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return OutOfMemory(line, is_on_host=True, spoils_process=True)
    torch = sys.modules.get("torch")
    if torch is None:  # Then it raised nothing.
        return None
    if isinstance(error, torch.OutOfMemoryError) and not _has_any(line, _HOST_ALLOCATOR):
        return OutOfMemory(line, is_on_host=False, spoils_process=False)
    if isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", 0) == _CUDA_ERROR_MEMORY_ALLOCATION:
        return OutOfMemory(line, is_on_host=False, spoils_process=True)
    return None


def _was_pinning(error: BaseException) -> bool:
    """CUDA has one error for a full card and for a host that can pin no more. Only its origin tells them apart."""
    if "in pin memory thread" in str(error):  # A DataLoader raises that thread's error again.
        return True
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name in _PINNING_FUNCTIONS for frame in frames):
        return True
    return bool(frames) and _has_any(frames[-1].line or "", _PINNING_CALLS)


def _could_not_pin(line: str) -> OutOfMemory:
    message = f"no more of it could be pinned ({line.strip()})"
    return OutOfMemory(message, is_on_host=True, spoils_process=True)
