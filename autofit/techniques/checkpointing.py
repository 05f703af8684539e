"""Checkpointing any number of layers. TrainingArguments can only say every n-th."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers import TrainerCallback

from autofit.errors import AutofitError
from autofit.hf.checkpointing import checkpoint_function, is_offloaded, set_checkpoint_function, turn_checkpointing_off
from autofit.models.layers import find_layers
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect
from autofit.techniques.backward import layers_below_backward
from autofit.techniques.recompute import COUNTS, checkpoint_for


class CheckpointLayers(TrainerCallback):
    """Checkpoints the layers at these indices, and recomputes the part of each that `recompute` names."""

    def __init__(self, indices: Collection[int], recompute: str | None = None) -> None:
        self.indices = frozenset(indices)
        self.recompute = recompute

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not sooner: Trainer sets every layer's flag as it starts.
        for index, layer in enumerate(find_layers(parts["model"])):
            whole_layer = checkpoint_function(layer)
            if whole_layer is None:
                raise AutofitError("Checkpointing is off in these arguments. Use result.training_arguments().")
            layer.gradient_checkpointing = index in self.indices
            set_checkpoint_function(layer, checkpoint_for(self.recompute, whole_layer))


class Checkpointing(Applier):
    checks_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        turn_checkpointing_off(model)  # Trainer turns it on where the arguments ask, and never off.

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        candidate = builder.candidate
        if not (isinstance(candidate.checkpoint_layers, int) or _recomputes_part_of_a_layer(builder)):
            return []
        return [CheckpointLayers(builder.checkpointed_layers(), candidate.recompute)]

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        recompute = builder.candidate.recompute
        before = COUNTS[recompute]
        yield
        reached = set(builder.checkpointed_layers()) - layers_below_backward(builder, model)
        if _recomputes_part_of_a_layer(builder) and reached:
            expect(COUNTS[recompute] > before, f"recompute={recompute} finds nothing to act on")

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        candidate = builder.candidate
        allowed = _layers_to_run_again(builder, calls)
        wanted = allowed - layers_below_backward(builder, trainer.model)
        recomputed = {call.layer for call in calls if call.is_in_backward}
        is_tiled = candidate.mlp == "tiled"  # Then part of every layer runs again, checkpointed or not.
        recomputed_as_asked = wanted <= recomputed and (is_tiled or recomputed <= allowed)
        counts = f"{len(recomputed)} layers were recomputed, not {len(wanted)}"
        expect(recomputed_as_asked, f"checkpointing did not take effect: {counts}")
        if wanted and candidate.checkpointing == "reentrant":
            expect(_seems_reentrant(wanted, calls), "checkpointing ran, but not as reentrant")

    def verify_strictly(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        mode = builder.candidate.checkpointing
        wanted = _layers_to_run_again(builder, calls)
        if not wanted:
            return
        # A reference's pass has gradients off too, and so has the scoring of completions.
        kind = builder.workload.trainer_kind
        if mode != "reentrant" and not (kind.has_reference or kind.generates):
            expect(not _seems_reentrant(wanted, calls), f"checkpointing ran, but not as {mode}")
        if builder.candidate.offload:
            layers = find_layers(trainer.model)
            expect(all(is_offloaded(layers[index]) for index in wanted), "offload did not take effect")


def _recomputes_part_of_a_layer(builder: Builder) -> bool:
    return builder.candidate.recompute not in (None, "layer")


def _layers_to_run_again(builder: Builder, calls: list[Call]) -> set[int]:
    if builder.candidate.recompute == "pointwise":  # It never runs a layer again.
        return set()
    ran = {call.layer for call in calls}  # LayerDrop skips layers, and those prove nothing.
    return ran.intersection(builder.checkpointed_layers())


def _seems_reentrant(layers: set[int], calls: list[Call]) -> bool:
    """Only the reentrant mode runs a layer's first pass with gradients off."""
    ran_without_gradients = {call.layer for call in calls if not (call.has_gradients or call.is_in_backward)}
    return layers <= ran_without_gradients
