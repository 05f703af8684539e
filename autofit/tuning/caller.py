"""The process that calls `tune`: what it holds, what it may still take, and keeping it as it was."""

import contextlib
import gc
import importlib
import random
import resource
from collections.abc import Iterator

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import TrainingArguments

from autofit.devices.own_process import room_here, trim_heap
from autofit.devices.types import DeviceFacts
from autofit.trainers.script import Script


@contextlib.contextmanager
def left_alone() -> Iterator[int | None]:
    """Keep this process's random state, free its garbage afterwards, and yield its cap on host memory, if any.

    The cap is lifted meanwhile, because workers would inherit it.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    try:
        with torch.random.fork_rng(devices=[]):  # Reading a data set may draw random numbers.
            yield None if soft == resource.RLIM_INFINITY else soft
    finally:
        _free_garbage()
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def held_tensors(script: Script) -> list[torch.Tensor]:
    """Return the gradients and the optimizer state that earlier training has left."""
    gradients = [parameter.grad for parameter in script.model.parameters()]
    return [held for held in (*gradients, *script.optimizer_state()) if torch.is_tensor(held)]


def room_in_this_process(script: Script, device: DeviceFacts, memory: int | None, cap_bytes: int | None) -> int | None:
    """Return `memory`, within any cap that the caller has set on itself. Call it while the model is off the card."""
    _take_lasting_memory(script.args)
    held = 0
    if cap_bytes is not None:
        _free_garbage()
        weights = torch.nn.ModuleList([script.model, *script.other_models]).parameters()
        held = sum(tensor.nbytes for tensor in (*weights, *held_tensors(script)))
    return room_here(device, memory, host_cap_bytes=cap_bytes, model_bytes=held)


def _take_lasting_memory(args: TrainingArguments) -> None:
    """Take now what the search or the training would take for good, so that it is not counted as room."""
    importlib.import_module("autofit.searching.loop")  # And with it optuna.
    if not args.disable_tqdm or args.save_strategy != "no":  # Saving shows a progress bar too.
        tqdm(disable=True)  # The first bar starts a thread, and a CPU's cap counts its 8 MiB of stack.


def _free_garbage() -> None:
    gc.collect()
    trim_heap()
