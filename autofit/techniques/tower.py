"""Checkpointing any number of a tower's layers, whatever the language model's do."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from autofit.hf.checkpointing import set_checkpoint_function
from autofit.models.layers import find_tower_layers, weights_of
from autofit.techniques.applier import Applier, Builder, expect
from autofit.techniques.gradient_caching import is_replaying_group
from autofit.techniques.recompute import NON_REENTRANT


class CheckpointTowerLayers(TrainerCallback):
    """Checkpoints the first `count` layers of the towers, and none of the others."""

    def __init__(self, count: int) -> None:
        self.count = count

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Pixels need no gradient, so the reentrant mode could leave the first layers without theirs.
        for index, layer in enumerate(find_tower_layers(parts["model"])):
            layer.gradient_checkpointing = index < self.count
            set_checkpoint_function(layer, NON_REENTRANT)


class Tower(Applier):
    checks_tuning = True

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        count = builder.candidate.checkpoint_tower_layers
        return [] if count is None else [CheckpointTowerLayers(count)]

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        count = builder.candidate.checkpoint_tower_layers
        if count is None:
            yield
            return
        layers = find_tower_layers(model)
        recomputed: set[int] = set()

        def see(index: int, module: nn.Module, inputs: object) -> None:
            is_in_backward = torch._C._current_graph_task_id() != -1
            if is_in_backward and not is_replaying_group():
                recomputed.add(index)

        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(layers):
                for module in filter(weights_of, layer.modules()):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(see, index)))
            yield
        # A layer without a gradient is frozen, or saw no image, so it need not have run again.
        trained = {
            index for index, layer in enumerate(layers) if any(each.grad is not None for each in layer.parameters())
        }
        checkpointed = set(range(count))
        is_as_asked = (trained & checkpointed) <= recomputed <= checkpointed
        expect(is_as_asked, f"{len(recomputed)} of the tower's layers were recomputed, not {count}")
