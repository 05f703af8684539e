"""Why a trial failed: by the error's class, or else by one table of signs. Nothing else counts as out of memory."""

import errno
import signal
import sys
import traceback
from typing import NamedTuple

from autofit.devices.types import DEVICE_TYPES
from autofit.errors import KnobHadNoEffect
from autofit.records.trial import Outcome
from autofit.safe_text import without_secrets

HOST_RAN_OUT = "the host, not the card, ran out of memory"
"""The start of such a trial's reason. Its outcome is a crash, so that nothing learns from it what the card holds."""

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
"""torch's, for offloaded checkpoints and for a DataLoader's batches."""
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
_AMBIGUOUS = ("CUBLAS_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_NOT_SUPPORTED")
_STICKY = (
    *("illegal memory access", "device-side assert", "unspecified launch failure", "launch timed out"),
    *("hardware stack error", "illegal instruction", "misaligned address", "invalid program counter"),
    *("operation not supported on global/shared address space", "uncorrectable ECC error"),
)
_CONVERSION = "automatic conversion of the weights"
"""A quantizing load reports every error this way, and logs the real one."""


class EvaluationDoesNotFit(Exception):
    """At any evaluation batch."""


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    spoils_worker: bool = True


def read_error(error: BaseException, device: str, log: str = "") -> Verdict:
    """`log` is what the worker printed during the trial."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    for cause in chain:
        verdict = _read_memory_class(cause, device) or _read_memory_signs(_in_words(cause), device)
        if verdict is None:
            continue
        # Only torch's own allocator leaves the worker usable, and it says for certain that the card is full.
        if verdict.outcome is Outcome.OOM and verdict.spoils_worker and _was_pinning(cause):
            return _could_not_pin(verdict.reason, device)
        return verdict
    if _CONVERSION in str(error) and (verdict := _read_memory_signs(log, device)):
        return verdict._replace(spoils_worker=True)
    if isinstance(error, EvaluationDoesNotFit):
        return Verdict(Outcome.OOM, without_secrets(str(error)), spoils_worker=False)
    if isinstance(error, KnobHadNoEffect):
        return Verdict(Outcome.UNSUPPORTED, without_secrets(str(error)), spoils_worker=False)
    reason = _shorten(_in_words(error))
    if any(sign in reason for sign in _AMBIGUOUS):
        reason += " (a full card can cause this, and so can a bug; it is not counted as out of memory)"
    is_refusal = isinstance(error, NotImplementedError | ImportError) and not any(sign in reason for sign in _STICKY)
    return Verdict(Outcome.UNSUPPORTED if is_refusal else Outcome.CRASHED, reason)


def read_death(status: int | None, device: str, log: str) -> Verdict:
    """A worker ended without an answer. `status` is its exit status, or minus the signal."""
    last_words = "\n".join(log.strip().splitlines()[-3:])
    # An uncaught C++ error, such as one in NCCL's watchdog, is followed by a long stack.
    _, aborted, cause = log.rpartition("terminate called after throwing")
    signs = cause if aborted else last_words
    if status != -signal.SIGKILL and (verdict := _read_memory_signs(signs, device)):
        return verdict._replace(spoils_worker=True)
    if status == -signal.SIGKILL:
        return Verdict(Outcome.CRASHED, "the worker was killed, by someone or by the host running out of memory")
    if status is not None and status < 0:
        return Verdict(Outcome.CRASHED, f"the worker died: {signal.strsignal(-status)}")
    ending = "the worker was lost" if status is None else f"the worker exited with status {status}"
    return Verdict(Outcome.CRASHED, f"{ending}: {_shorten(last_words.splitlines()[-1])}" if last_words else ending)


def _read_memory_class(error: BaseException, device: str) -> Verdict | None:
    line = _in_words(error).splitlines()[0]
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return _host_ran_out(line, device, spoils_worker=True)
    if (torch := sys.modules.get("torch")) is None:  # Then it raised nothing.
        return None
    if isinstance(error, torch.OutOfMemoryError) and not any(sign in line for sign in _HOST_ALLOCATOR):
        return Verdict(Outcome.OOM, _shorten(line), spoils_worker=False)
    if isinstance(error, torch.AcceleratorError) and getattr(error, "error_code", 0) == _CUDA_ERROR_MEMORY_ALLOCATION:
        return Verdict(Outcome.OOM, _shorten(line))
    return None


def _read_memory_signs(text: str, device: str) -> Verdict | None:
    """For logs, and for the libraries that have no class of their own for it."""
    if any(sign in text for sign in _STICKY):
        return None
    for line in text.splitlines():  # First, because NCCL says this after its words for a full card.
        if _NCCL_PINNING in line:
            return _could_not_pin(line, device)
    for line in text.splitlines():
        # On MIG, the allocator trips over NVML while it composes its out-of-memory message.
        on_mig = "NVML_SUCCESS == r INTERNAL ASSERT FAILED" in line and "CUDACachingAllocator" in line
        if any(sign in line for sign in _CUDA_ALLOCATOR):
            return Verdict(Outcome.OOM, _shorten(line), spoils_worker=False)
        if on_mig or any(sign in line for sign in _CUDA_OUTSIDE_ALLOCATOR):
            return Verdict(Outcome.OOM, _shorten(line))
        in_allocator = any(sign in line for sign in _HOST_ALLOCATOR)
        if in_allocator or any(sign in line for sign in _HOST_OUTSIDE_ALLOCATOR):
            return _host_ran_out(line, device, spoils_worker=not in_allocator)
    return None


def _was_pinning(error: BaseException) -> bool:
    """CUDA has one error for a full card and for a host that can pin no more. Only its origin tells them apart."""
    if "in pin memory thread" in str(error):  # A DataLoader raises that thread's error again.
        return True
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name in _PINNING_FUNCTIONS for frame in frames):
        return True
    last_line = frames[-1].line if frames else None
    return any(call in (last_line or "") for call in _PINNING_CALLS)


def _could_not_pin(line: str, device: str) -> Verdict:
    return _host_ran_out(f"no more of it could be pinned ({line})", device, spoils_worker=True)


def _host_ran_out(line: str, device: str, *, spoils_worker: bool) -> Verdict:
    if DEVICE_TYPES[device].is_gpu:
        return Verdict(Outcome.CRASHED, f"{HOST_RAN_OUT}: {_shorten(line)}")
    return Verdict(Outcome.OOM, _shorten(line[max(line.find("DefaultCPU"), 0) :]), spoils_worker)


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _shorten(text: str) -> str:
    line = without_secrets(" ".join(text.split()))  # Before the cut, which could hide that it is one.
    return line if len(line) <= 400 else f"{line[:397]}..."
