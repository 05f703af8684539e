"""LISA (Pan et al., arXiv 2403.17919): train a few layers at a time, and draw them again every so many steps."""

import random
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from autofit.devices.own_process import wait_for
from autofit.errors import AutofitError, BadInput
from autofit.models.layers import find_layers, find_tower_layers


class LisaCallback(TrainerCallback):
    """Keeps `layers` of the model's blocks trainable, drawn again every `interval` optimizer steps.

    Whatever is trainable outside the blocks always trains. On a PeftModel, the blocks' adapters are drawn.
    A layer's optimizer state is dropped when it retires, so memory stays flat and its moments start afresh.
    A draw depends only on the seed (the arguments' own by default) and the step, so a resumed run repeats it.
    """

    def __init__(self, layers: int = 2, interval: int = 20, seed: int | None = None) -> None:
        if layers < 1 or interval < 1:
            raise BadInput(f"LisaCallback needs layers and interval of 1 or more, not {layers} and {interval}.")
        self.layers, self.interval, self.seed = layers, interval, seed
        self.active: list[int] = []
        self._parameters: list[list[nn.Parameter]] = []
        self._spare_buffers: dict[tuple[torch.Size, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def draw(self, step: int, seed: int, total: int) -> list[int]:
        """The layers that train at this step, out of `total`."""
        return sorted(random.Random(f"{seed}:{step // self.interval}").sample(range(total), self.layers))

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._thaw()  # A run that raised left its layers frozen, and the next optimizer would leave them out.

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not sooner: the optimizer takes only what is trainable when it is built.
        self._thaw()
        layers = *find_layers(parts["model"]), *find_tower_layers(parts["model"])  # If you have left a tower to train.
        blocks = [[p for p in layer.parameters() if p.requires_grad] for layer in layers]
        self._parameters = [block for block in blocks if block]
        if len(self._parameters) <= self.layers:
            raise AutofitError(
                f"LISA draws {self.layers} layers, but the model has only {len(self._parameters)} trainable ones. "
                "Draw fewer, and freeze none before training starts."
            )
        self._recycle_paged_state(parts["optimizer"])
        self.on_step_begin(args, state, control, **parts)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        drawn = self.draw(state.global_step, args.seed if self.seed is None else self.seed, len(self._parameters))
        if drawn == self.active:
            return
        self.active = drawn
        optimizer = unwrap_optimizer(parts["optimizer"])
        for index, block in enumerate(self._parameters):
            for parameter in block:
                parameter.requires_grad_(index in drawn)
                if index not in drawn:
                    self._retire(parameter, optimizer)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._thaw()

    def _thaw(self) -> None:
        for block in self._parameters:
            for parameter in block:
                parameter.requires_grad_(True)
        self._parameters, self.active = [], []

    def _retire(self, parameter: nn.Parameter, optimizer: Any) -> None:
        parameter.grad = None
        retired = optimizer.state.pop(parameter, {})
        if getattr(optimizer, "is_paged", False):
            for buffer in (retired[key] for key in ("state1", "state2") if key in retired):
                self._spare_buffers[buffer.shape, buffer.dtype].append(buffer)

    def _recycle_paged_state(self, wrapped: Any) -> None:
        """bitsandbytes never frees paged memory, so an incoming layer gets a retired one's buffers, zeroed."""
        optimizer = unwrap_optimizer(wrapped)
        if not getattr(optimizer, "is_paged", False):
            return
        allocate, spare_buffers = optimizer.get_state_buffer, self._spare_buffers

        def get_state_buffer(parameter: nn.Parameter, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            spare = spare_buffers[parameter.shape, dtype]
            if not spare:
                return allocate(parameter, dtype=dtype)
            buffer = spare.pop()
            wait_for(parameter.device)  # torch takes paged memory for host memory, so it would not wait by itself.
            return buffer.zero_()

        optimizer.get_state_buffer = get_state_buffer


def unwrap_optimizer(optimizer: Any) -> Any:
    """accelerate wraps the optimizer, and hides bitsandbytes' own attributes."""
    return getattr(optimizer, "optimizer", optimizer)
