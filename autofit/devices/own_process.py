"""What the process that trains can ask of its device, without opening or capping it as a worker does."""

from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from autofit.devices.types import CPU, CUDA, DeviceFacts, DeviceType


def is_present(device: DeviceType) -> bool:
    return device is CPU or torch.cuda.is_available()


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
