"""What an attempt at a step changes, kept from before it, so that the next attempt begins as the first did."""

import copy
import random
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autofit.devices.own_process import random_state_of, set_random_state_of
from autofit.hf.trl import MetricsSoFar

_MOST_COPIED_BYTES = 2**20
"""Ids, masks and labels are smaller, and a user's loss may write to those. Pixels are not copied."""


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = random.getstate(), np.random.get_state(), random_state_of(device)

    def restore(self) -> None:
        of_python, of_numpy, of_torch = self._states
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        set_random_state_of(self._device, of_torch)


class StepStart:
    def __init__(self, trainer: Any, buffers: Sequence[Tensor], watched_weights: Sequence[Tensor]) -> None:
        """`watched_weights` are those that the step's own code could change, as adversarial training does."""
        self.random_state = RandomState(trainer.args.device)
        self._trainer = trainer
        self._metrics = MetricsSoFar(trainer, "train")
        self._buffers = [(buffer, buffer.clone()) for buffer in buffers]
        self._weights = watched_weights
        self._norms = _norms_of(watched_weights)

    def restore(self, models: Sequence[nn.Module]) -> None:
        """A backward pass that broke off leaves partial sums, so all the step's gradients go."""
        for model in models:
            model.zero_grad()
        self.random_state.restore()
        self._metrics.restore()
        with torch.no_grad():
            for buffer, before in self._buffers:
                buffer.copy_(before)

    def has_same_weights(self) -> bool:
        return all(map(torch.equal, self._norms, _norms_of(self._weights)))


def saved_buffers(model: nn.Module) -> list[Tensor]:
    """Return the buffers that a checkpoint holds, such as running statistics. The others are computed anew."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


def copy_of(batch: Any) -> Any:
    """Copy as much of a batch as the code that runs it may change."""
    if isinstance(batch, Tensor):
        return batch.clone() if batch.nbytes <= _MOST_COPIED_BYTES and not batch.requires_grad else batch
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch)
        copied.update({name: copy_of(value) for name, value in batch.items()})
        return copied
    if type(batch) in (list, tuple):
        return type(batch)(map(copy_of, batch))
    return batch


def width_of(batch: Any) -> int:
    """Return the length of a batch's rows of tokens, or 0 if it has none."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return ids.shape[-1] if isinstance(ids, Tensor) and ids.ndim > 1 else 0


def _norms_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """A write through `.data` leaves no mark but the values."""
    with torch.no_grad():
        return list(torch._foreach_norm(list(weights))) if weights else []
