"""Checkpointing any number of layers. TrainingArguments can only say every n-th."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from autofit.errors import AutofitError
from autofit.models.layers import find_layers, layers_as_counted
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect
from autofit.techniques.recompute import COUNTS, checkpoint_for


class CheckpointLayers(TrainerCallback):
    def __init__(self, indices: Collection[int], recompute: str | None = None, layers: int = 0) -> None:
        self.indices, self.recompute, self._layers = frozenset(indices), recompute, layers

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not sooner: Trainer sets every layer's flag as it starts.
        for index, layer in enumerate(layers_as_counted(parts["model"], self._layers)):
            if not hasattr(layer, "_gradient_checkpointing_func"):
                raise AutofitError("Checkpointing is off in these arguments. Use result.training_arguments().")
            layer.gradient_checkpointing = index in self.indices
            layer._gradient_checkpointing_func = checkpoint_for(self.recompute, layer._gradient_checkpointing_func)


class Checkpointing(Applier):
    checks_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for module in model.modules():  # Trainer turns it on where the arguments ask, and never off.
            if vars(module).get("gradient_checkpointing"):
                module.gradient_checkpointing = False

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        candidate = builder.candidate
        is_partial = isinstance(candidate.checkpoint_layers, int) or candidate.recompute not in (None, "layer")
        return (
            [CheckpointLayers(builder.checkpointed_layers(), candidate.recompute, builder.layers)] if is_partial else []
        )

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        recompute = builder.candidate.recompute
        before = COUNTS[recompute]
        yield
        is_asked = recompute not in (None, "layer") and builder.checkpointed_layers()
        expect(not is_asked or COUNTS[recompute] > before, f"recompute={recompute} finds nothing to act on")

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        # LayerDrop skips layers, and those prove nothing.
        wanted = {call.layer for call in calls}.intersection(builder.checkpointed_layers())
        recomputed, mode = {call.layer for call in calls if call.is_in_backward}, builder.candidate.checkpointing
        wanted = set() if builder.candidate.recompute == "pointwise" else wanted
        counts = f"{len(recomputed)} layers were recomputed, not {len(wanted)}"
        is_tiled = builder.candidate.mlp == "tiled"  # Then part of every layer runs again.
        expect(
            recomputed >= wanted if is_tiled else recomputed == wanted, f"checkpointing did not take effect: {counts}"
        )
        # Only the reentrant mode runs its first pass with gradients off. A user's loss may run such a pass too.
        is_reentrant = wanted <= {call.layer for call in calls if not (call.has_gradients or call.is_in_backward)}
        has_other_passes = builder.workload.script or builder.workload.objective_type.has_reference
        ran_as_asked = is_reentrant == (mode == "reentrant") or (has_other_passes and is_reentrant)
        expect(not wanted or ran_as_asked, f"checkpointing ran, but not as {mode}")
        if builder.candidate.offload and not builder.workload.script:  # It wraps torch's function in another.
            functions = {find_layers(trainer.model)[index]._gradient_checkpointing_func.func for index in wanted}
            expect(torch.utils.checkpoint.checkpoint not in functions, "offload did not take effect")
