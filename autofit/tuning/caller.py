"""The process that calls `tune`: what it holds, what it may still take, and keeping it as it was."""

import contextlib
import random
import resource
from collections.abc import Iterator

import numpy as np
import psutil
import torch

from autofit.devices.types import DeviceFacts
from autofit.techniques.lisa import unwrap_optimizer
from autofit.tuning.script import Script


@contextlib.contextmanager
def left_alone() -> Iterator[int | None]:
    """Yields the cap on this process's host memory, if it has one. It is lifted meanwhile: workers would inherit it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    try:
        with torch.random.fork_rng(devices=[]):  # Reading a data set may draw random numbers.
            yield None if soft == resource.RLIM_INFINITY else soft
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def held_tensors(script: Script) -> list[torch.Tensor]:
    """What earlier training has left, beside the weights."""
    optimizer = unwrap_optimizer(script.built.optimizer) if script.built is not None else None
    states = optimizer.state.values() if optimizer is not None else ()
    gradients = [parameter.grad for parameter in script.model.parameters()]
    return [held for held in (*gradients, *(v for state in states for v in state.values())) if torch.is_tensor(held)]


def room_in_this_process(script: Script, device: DeviceFacts, memory: int | None, cap_bytes: int | None) -> int | None:
    """`memory`, within any cap that the caller has set on itself. Call it while the model is off the card."""
    room = None
    if device.type.is_gpu and torch.cuda.is_initialized():
        others = torch.cuda.memory_reserved()  # The user's other tensors will be there in the real run too.
        memory = memory and memory - others
        if (fraction := torch.cuda.get_per_process_memory_fraction()) < 1:
            room = int(fraction * torch.cuda.mem_get_info()[1]) - others + device.context_bytes
    elif not device.type.is_gpu and cap_bytes is not None:
        weights = torch.nn.ModuleList([script.model, *script.other_models]).parameters()
        held = sum(tensor.nbytes for tensor in (*weights, *held_tensors(script)))
        room = cap_bytes - psutil.Process().memory_info().data + held
    return memory if room is None else min(room, memory or device.available_bytes)
