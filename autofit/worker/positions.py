"""How many positions a row of images or audio comes to inside a model. Only running it shows that."""

import contextlib
import math
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autofit.hf.trainer import prepared_batch
from autofit.models.layers import find_layers, find_tower_layers


class _Seen(Exception):
    """Ends the pass at the first of the model's own layers."""


def positions_in(trainer: Trainer, row: Any) -> dict[nn.Module, int]:
    """Count the row's positions in the first of the model's own layers, and in each tower layer that runs before it."""
    first_layer = find_layers(trainer.model)[:1]  # Empty if the model has none.
    positions: dict[nn.Module, int] = {}

    def count(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = next(each for each in (*args, *kwargs.values()) if torch.is_tensor(each)).shape
        # A convolution has its channels before the places, and a transformer after them.
        places = shape[2:] if len(shape) == 4 else shape[:-1]
        positions[layer] = positions.get(layer, 0) + math.prod(places)
        if layer in first_layer:
            raise _Seen

    with contextlib.ExitStack() as hooks, torch.no_grad(), contextlib.suppress(_Seen):
        for layer in (*first_layer, *find_tower_layers(trainer.model)):
            hooks.enter_context(layer.register_forward_pre_hook(count, with_kwargs=True))
        batch = prepared_batch(trainer, [row])
        model = trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
        trainer.compute_loss(model, batch)
    return positions
