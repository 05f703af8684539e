"""What an attempt at a step changes, kept from before it, so that the next attempt begins as the first did."""

import copy
import random
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autofit.devices.own_process import random_state_of, set_random_state_of
from autofit.hf.embedding import remember_loss_parts
from autofit.hf.trl import MetricsSoFar
from autofit.models.freezing import remember_what_trains
from autofit.step.cutting.flat import is_flat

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


class Buffers:
    """The buffers that a pass may change, such as running statistics or a queue of negatives."""

    def __init__(self, model: nn.Module | None) -> None:
        self._places = [
            (module, name)
            for module in (model.modules() if model is not None else ())
            if not _holds_quantized_weights(module)
            for name in module._buffers
            if name not in module._non_persistent_buffers_set  # Those are computed anew.
        ]

    def current(self) -> list[Tensor]:
        return [buffer for module, name in self._places if (buffer := module._buffers[name]) is not None]

    def remembered(self) -> Callable[[], None]:
        """Return a function that puts them back as they are now, whether a pass wrote to one or replaced it."""
        originals = [module._buffers[name] for module, name in self._places]
        values = [(buffer, buffer.detach().clone()) for buffer in self.current()]

        def restore() -> None:
            for (module, name), original in zip(self._places, originals, strict=True):
                module._buffers[name] = original
            for buffer, before in values:
                buffer.data.copy_(before)  # Through `data`, as an earlier pass's graph may hold the buffer.

        return restore


class StepStart:
    def __init__(self, trainer: Any, buffers: Buffers, weights: Sequence[Tensor], *, may_change_weights: bool) -> None:
        """`may_change_weights` is for a step whose own code could, as adversarial training does."""
        self.random_state = RandomState(trainer.args.device)
        self._trainer = trainer
        self._metrics = MetricsSoFar(trainer, "train")
        self._restore_loss_parts = remember_loss_parts(trainer)
        self._restore_buffers = buffers.remembered()
        self._restore_what_trains = remember_what_trains(weights)
        self._weights = [weight for weight in weights if weight.requires_grad] if may_change_weights else []
        self._norms = _norms_of(self._weights)

    def restore(self, models: Sequence[nn.Module]) -> None:
        """A backward pass that broke off leaves partial sums, so all the step's gradients go."""
        for model in models:
            model.zero_grad()
        self.random_state.restore()
        self._metrics.restore()
        self._restore_loss_parts()
        self._restore_what_trains()
        self._restore_buffers()

    def has_same_weights(self) -> bool:
        return all(map(torch.equal, self._norms, _norms_of(self._weights)))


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


def width_of(batch: Any, rows: int = 1) -> int:
    """Return the length of a batch's rows of tokens, or 0 if it has none. Where `rows` lie end to end, their mean."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim < 2:
        return 0
    if len(ids) == 1 and is_flat(batch):
        return ids.shape[-1] // rows
    return ids.shape[-1]


def _holds_quantized_weights(module: nn.Module) -> bool:
    """GPTQ and AWQ keep a layer's weights as matrices of integers among its buffers. A copy would double the model."""
    return any(buffer.ndim > 1 and not buffer.is_floating_point() for buffer in module.buffers(recurse=False))


def _norms_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """A write through `.data` leaves no mark but the values. Half precision would round a small one away."""
    with torch.no_grad():
        return list(torch._foreach_norm(list(weights), 2, torch.float32)) if weights else []
