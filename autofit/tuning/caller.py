"""The process that calls `tune`: what it holds, what it may still take, and keeping it as it was.

Its CUDA context stays on the card during the trials, beside each worker's own. So the free memory that a worker sees is
short by one context, which errs on the safe side. On a CPU, the modules that tuning imports stay in the process, and
come out of a cap that it has set.
"""

import contextlib
import gc
import importlib
import random
import resource
import signal
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from autofit.devices.own_process import allocated_bytes, describe_device, free_bytes, room_here, trim_heap
from autofit.devices.types import DeviceFacts, type_of
from autofit.trainers.script import Script


class DeviceNow(NamedTuple):
    """A rank's device, as far as its own process can tell without a worker."""

    description: str
    room_bytes: int
    """What the process could take as tuning began. It is comparable only with the same figure of another start."""


class Terminated(BaseException):
    """SIGTERM, as a scheduler sends it, or a launcher that has lost another rank."""


class Caller:
    def __init__(self, script: Script) -> None:
        """Create it before tuning takes any memory."""
        self._script = script
        self._device = script.args.device
        self._free_bytes = free_bytes(self._device)
        self._allocated_bytes = allocated_bytes(self._device)
        self._limits = resource.getrlimit(resource.RLIMIT_DATA)

    @property
    def device_setting(self) -> str:
        """The `device=` that gives a worker this process's own device."""
        return type_of(self._device.type).torch_device(self._device.index or 0)

    def device_now(self, memory: int | None) -> DeviceNow:
        room = self._free_bytes
        if memory is not None:
            room = min(room, memory - self._allocated_bytes)
        return DeviceNow(describe_device(self._device), room)

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Keep this process's random state, and free its garbage afterwards.

        Its cap on host memory is lifted meanwhile, because workers would inherit it.
        """
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        _, hard = self._limits
        resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
        try:
            with torch.random.fork_rng(devices=[]):  # Reading a data set may draw random numbers.
                yield
        finally:
            _free_garbage()
            resource.setrlimit(resource.RLIMIT_DATA, self._limits)
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def tensors(self) -> list[torch.Tensor]:
        """Return the models' weights, and the gradients and the optimizer state that earlier training has left."""
        script = self._script
        weights = list(torch.nn.ModuleList([script.model, *script.other_models]).parameters())
        gradients = [parameter.grad for parameter in script.model.parameters()]
        return [held for held in (*weights, *gradients, *script.optimizer_state()) if torch.is_tensor(held)]

    def room(self, device: DeviceFacts, memory: int | None) -> int | None:
        """Return `memory`, within any cap that this process has set on itself. Call it with the model off the card."""
        self._take_lasting_memory()
        soft, _ = self._limits
        if soft == resource.RLIM_INFINITY:
            return room_here(device, memory, host_cap_bytes=None, model_bytes=0)
        _free_garbage()
        return room_here(device, memory, host_cap_bytes=soft, model_bytes=sum(each.nbytes for each in self.tensors()))

    def _take_lasting_memory(self) -> None:
        """Take now what the search or the training would take for good, so that it is not counted as room."""
        args = self._script.args
        importlib.import_module("autofit.searching.loop")  # And with it optuna.
        if not args.disable_tqdm or args.save_strategy != "no":  # Saving shows a progress bar too.
            tqdm(disable=True)  # The first bar starts a thread, and a CPU's cap counts its 8 MiB of stack.


@contextlib.contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Unwind this block before SIGTERM ends the process. A handler of the user's stays as it is."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminated = False

    def unwind(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler and a launcher may each send one.
        raise Terminated("stopped by SIGTERM")

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)


def _free_garbage() -> None:
    gc.collect()
    trim_heap()
