"""What the process that trains can ask of its device, without opening or capping it as a worker does."""

import ctypes
import gc
import os
import resource
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from autofit.devices.host import processor_name
from autofit.devices.types import CPU, CUDA, DeviceFacts, DeviceType

_CUDA_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "CUDA_MODULE_LOADING")


def is_present(device: DeviceType) -> bool:
    return device is CPU or torch.cuda.is_available()


def cuda_settings() -> dict[str, str]:
    """Return CUDA's version, and the environment variables that a card's figures hold for."""
    variables = {name: os.environ[name] for name in _CUDA_VARIABLES if name in os.environ}
    return {"cuda": str(torch.version.cuda)} | variables


def describe_device(device: torch.device) -> str:
    """Return the device's model and settings, which tell whether another's figures hold for it."""
    if device.type != CUDA.kind:
        return f"{processor_name()}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name(device)}, {cuda_settings()}, TF32 {multiplies_in_tf32(device)}"


def allocated_bytes(device: torch.device) -> int:
    """Return what this process's tensors take of a card. A CPU's budget counts only what training adds."""
    return torch.cuda.memory_allocated(device) if device.type == CUDA.kind else 0


def room_here(device: DeviceFacts, memory: int | None, *, host_cap_bytes: int | None, model_bytes: int) -> int | None:
    """Return `memory`, within any cap that this process has set on itself. Call it while the model is off the card.

    `model_bytes` is what the model and its training state hold. Trials count that too, so it is part of the room.
    """
    room = None
    if device.type is CUDA and torch.cuda.is_initialized():
        others = torch.cuda.memory_reserved()  # The user's other tensors will be there in the real run too.
        if memory:
            memory -= others
        fraction = torch.cuda.get_per_process_memory_fraction()
        if fraction < 1:
            _, total = torch.cuda.mem_get_info()
            room = int(fraction * total) - others + device.context_bytes
    elif device.type is CPU and host_cap_bytes is not None:
        room = host_cap_bytes - psutil.Process().memory_info().data + model_bytes
    if room is None:
        return memory
    return min(room, memory or device.available_bytes)


def keeping_random_state(device: torch.device) -> AbstractContextManager[object]:
    """On leaving, put back the random state of the host and of this device."""
    cards = [device] if device.type == CUDA.kind else []
    return torch.random.fork_rng(devices=cards)


def random_state_of(device: torch.device) -> tuple[Any, Any]:
    """Return the state of torch's generators, for the host and for this device."""
    return torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == CUDA.kind else None


def set_random_state_of(device: torch.device, state: tuple[Any, Any]) -> None:
    of_host, of_card = state
    torch.set_rng_state(of_host)
    if of_card is not None:
        torch.cuda.set_rng_state(of_card, device)


def free_bytes(device: torch.device) -> int:
    """Return how much more this process could allocate on the device, within any cap that it has set."""
    if device.type == CUDA.kind:
        free, total = torch.cuda.mem_get_info(device)
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, allocated = (statistics[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "allocated"))
        most = min(free + reserved, int(torch.cuda.get_per_process_memory_fraction(device) * total))
        return max(most - allocated, 0)
    cap, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if cap == resource.RLIM_INFINITY:
        return psutil.virtual_memory().available
    try:
        return max(cap - psutil.Process().memory_info().data, 0)
    except MemoryError:  # Asking takes a buffer, and a step that has just run out may have left no room for one.
        return 0


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == CUDA.kind else psutil.virtual_memory().total


def give_back_memory(device: torch.device) -> None:
    """After an OOM, free what only reference cycles hold, and return what the allocator has cached in pieces."""
    gc.collect()
    if device.type == CUDA.kind:
        torch.cuda.empty_cache()
        return
    torch.backends.mkldnn.enabled = False  # After one failed allocation, oneDNN keeps failing.
    trim_heap()


def trim_heap() -> None:
    """Return the host's freed memory to the system, where the C library can."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def making_tensors_on_host() -> AbstractContextManager[object]:
    """Undo a default device that the user has set, for a while."""
    if torch.get_default_device().type == CPU.kind:
        return nullcontext()  # A device's context would slow every call of torch.
    return torch.device(CPU.kind)


def wait_for(device: torch.device) -> None:
    """Wait until the kernels that were launched on the device have finished."""
    if device.type == CUDA.kind:
        torch.cuda.synchronize(device)


def multiplies_in_tf32(device: torch.device) -> bool:
    """Return whether the device rounds the operands of fp32 matrix products to TF32."""
    return device.type == CUDA.kind and torch.backends.cuda.matmul.fp32_precision == "tf32"
