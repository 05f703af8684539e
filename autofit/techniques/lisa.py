"""LISA (Pan et al., arXiv 2403.17919): train a few layers at a time, and draw them again every so many steps."""

import random
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import TrainerCallback

from autofit.errors import AutofitError, BadInput
from autofit.hf.bitsandbytes import SparePagedBuffers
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
        self.layers = layers
        self.interval = interval
        self.seed = seed
        self.active: list[int] = []
        self._parameters: list[list[nn.Parameter]] = []
        self._spare_buffers = SparePagedBuffers()

    def draw(self, step: int, seed: int, total: int) -> list[int]:
        """Return the layers that train at this step, out of `total`."""
        generator = random.Random(f"{seed}:{step // self.interval}")
        return sorted(generator.sample(range(total), self.layers))

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self._thaw()  # A run that raised left its layers frozen, and the next optimizer would leave them out.

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not sooner: the optimizer takes only what is trainable when it is built.
        self._thaw()
        layers = find_layers(parts["model"]) + find_tower_layers(parts["model"])  # The user may train a tower.
        blocks = [[weight for weight in layer.parameters() if weight.requires_grad] for layer in layers]
        self._parameters = [block for block in blocks if block]
        if len(self._parameters) <= self.layers:
            raise AutofitError(
                f"LISA draws {self.layers} layers, but the model has only {len(self._parameters)} trainable ones. "
                "Draw fewer, and freeze none before training starts."
            )
        self._spare_buffers.serve(unwrap_optimizer(parts["optimizer"]))
        self.on_step_begin(args, state, control, **parts)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        seed = args.seed if self.seed is None else self.seed
        drawn = self.draw(state.global_step, seed, len(self._parameters))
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
        self._parameters = []
        self.active = []

    def _retire(self, parameter: nn.Parameter, optimizer: Any) -> None:
        parameter.grad = None
        self._spare_buffers.keep(optimizer, optimizer.state.pop(parameter, {}))


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's wrapper, which hides bitsandbytes' own attributes."""
    return getattr(optimizer, "optimizer", optimizer)


def lisa_layers_in(callbacks: Iterable[object]) -> int | None:
    """Return how many layers a LisaCallback among these draws."""
    return next((callback.layers for callback in callbacks if isinstance(callback, LisaCallback)), None)
