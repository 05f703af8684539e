"""Checkpointing any number of layers. TrainingArguments can only say every n-th."""

from collections.abc import Collection
from typing import Any

from transformers import TrainerCallback

from autofit.errors import AutofitError
from autofit.training.layers import find_layers


class CheckpointLayers(TrainerCallback):
    def __init__(self, indices: Collection[int]) -> None:
        self.indices = frozenset(indices)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Not sooner: Trainer sets every layer's flag as it starts.
        for index, layer in enumerate(find_layers(parts["model"])):
            if not hasattr(layer, "_gradient_checkpointing_func"):
                raise AutofitError("Checkpointing is off in these arguments. Use result.training_arguments().")
            layer.gradient_checkpointing = index in self.indices
