"""Checkpointing any number of a tower's layers, whatever the language model's do."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from autofit.models.layers import find_tower_layers, weights_of
from autofit.techniques.applier import Applier, Builder, expect
from autofit.techniques.recompute import NON_REENTRANT


class CheckpointTowerLayers(TrainerCallback):
    def __init__(self, count: int) -> None:
        self.count = count

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Pixels need no gradient, so the reentrant mode could leave the first layers without theirs.
        for index, layer in enumerate(find_tower_layers(parts["model"])):
            layer.gradient_checkpointing, layer._gradient_checkpointing_func = index < self.count, NON_REENTRANT


class Tower(Applier):
    checks_tuning = True

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        count = builder.candidate.checkpoint_tower_layers
        return [] if count is None else [CheckpointTowerLayers(count)]

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        count, ran, recomputed = builder.candidate.checkpoint_tower_layers, set[int](), set[int]()

        def see(layer: int, module: nn.Module, _: object) -> None:
            if torch._C._current_graph_task_id() != -1:
                recomputed.add(layer)

        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(find_tower_layers(model) if count is not None else ()):
                for module in filter(weights_of, layer.modules()):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(see, index)))
            yield
            layers = enumerate(find_tower_layers(model) if count else ())
            ran = {index for index, layer in layers if any(p.grad is not None for p in layer.parameters())}
        is_as_asked = {index for index in ran if index < count} <= recomputed <= set(range(count or 0))
        expect(is_as_asked, f"{len(recomputed)} of the tower's layers were recomputed, not {count}")
