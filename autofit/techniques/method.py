"""LoRA's adapters and LISA's callback, and the check that what should train got a gradient."""

import re
from typing import Any

from torch import nn
from transformers import TrainerCallback

from autofit.models.adapters import wrap_in_lora
from autofit.models.experts import unpack_during_calls
from autofit.models.layers import find_layers, find_towers, weights_of
from autofit.spec.workload import Workload
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect
from autofit.techniques.lisa import LisaCallback


def freeze(model: nn.Module, workload: Workload) -> nn.Module:
    """Freeze the towers, and whatever `unfrozen_parameters` leaves out. Return the model."""
    for tower in find_towers(model).values():
        tower.requires_grad_(False)  # Text gives it no gradient, and DDP would wait for one.
    if patterns := workload.unfrozen_parameters:
        names = model.named_parameters(remove_duplicate=False)  # A tied head is known by either name.
        trained = {parameter for name, parameter in names if any(re.search(each, name) for each in patterns)}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter in trained)
    return model


class Method(Applier):
    checks_tuning = True

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        if builder.candidate.has_adapters:
            model = wrap_in_lora(model, builder.workload)
        freeze(model, builder.workload)
        unpack_during_calls(model)
        return model

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        layers = builder.candidate.lisa_layers
        return [LisaCallback(layers, builder.workload.lisa_interval)] if layers else []

    def read(self, model: nn.Module) -> dict[str, Any]:
        if getattr(model, "is_quantized", False):
            return {"method": "qlora"}
        if getattr(model, "peft_config", None):
            return {"method": "lora"}
        return {"method": "full"}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        model = trainer.model
        candidate = builder.candidate
        if candidate.checkpointing == "reentrant":  # After frozen inputs, it silently leaves layers without gradients.
            _expect_gradients(model, _weights_of_unreached_layers(calls))
        if candidate.lisa_layers is not None:
            training = sum(any(weight.requires_grad for weight in layer.parameters()) for layer in find_layers(model))
            expect(training == candidate.lisa_layers, f"LISA trained {training} layers, not {candidate.lisa_layers}")
        expect(any(weight.grad is not None for weight in model.parameters()), "no parameter got a gradient")

    def verify_strictly(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        _expect_gradients(trainer.model, _weights_of_unreached_layers(calls) | _embeddings_and_head(trainer.model))


def _weights_of_unreached_layers(calls: list[Call]) -> set[nn.Parameter]:
    """Return the weights that ran in layers where nothing got a gradient.

    Part of a layer may take none by design, as sparse attention's indexer does. A whole layer may not.
    """
    reached = {call.layer for call in calls if any(weight.grad is not None for weight in weights_of(call.module))}
    return {weight for call in calls if call.layer not in reached for weight in weights_of(call.module)}


def _embeddings_and_head(model: nn.Module) -> set[nn.Parameter]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {weight for end in ends if end is not None for weight in end.parameters()}


def _expect_gradients(model: nn.Module, weights: set[nn.Parameter]) -> None:
    trainable = {weight for weight in weights if weight.requires_grad}
    missing = [name for name, weight in model.named_parameters() if weight in trainable and weight.grad is None]
    if missing:
        expect(False, f"{len(missing)} of {len(trainable)} trainable tensors got no gradient, such as {missing[0]}")
