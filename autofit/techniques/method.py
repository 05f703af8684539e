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
    """Text gives a tower no gradient, and DDP would wait for one."""
    for tower in find_towers(model).values():
        tower.requires_grad_(False)
    if patterns := workload.unfrozen_parameters:
        names = model.named_parameters(remove_duplicate=False)  # A tied head is known by either name.
        trained = {parameter for name, parameter in names if any(re.search(each, name) for each in patterns)}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter in trained)
    return model


class Method(Applier):
    checks_tuning = True

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        model = wrap_in_lora(model, builder.workload) if builder.candidate.has_adapters else model
        freeze(model, builder.workload)
        unpack_during_calls(model)
        return model

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        layers = builder.candidate.lisa_layers
        return [LisaCallback(layers, builder.workload.lisa_interval)] if layers else []

    def read(self, model: nn.Module) -> dict[str, Any]:
        has_adapters = getattr(model, "peft_config", None)
        return {"method": "qlora" if getattr(model, "is_quantized", False) else "lora" if has_adapters else "full"}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        model, candidate, is_own = trainer.model, builder.candidate, builder.workload.script is not None
        ends = () if is_own else (model.get_input_embeddings(), model.get_output_embeddings())
        # A part may take no gradient by design, as sparse attention's indexer does. A whole layer may not.
        reached = {call.layer for call in calls if any(p.grad is not None for p in weights_of(call.module))}
        used = {p for call in calls for p in weights_of(call.module) if p.requires_grad and call.layer not in reached}
        used |= {p for end in ends if end is not None for p in end.parameters() if p.requires_grad}
        missing = [name for name, p in model.named_parameters() if p in used and p.grad is None]
        if missing and (not is_own or candidate.checkpointing == "reentrant"):
            expect(False, f"{len(missing)} of {len(used)} trainable tensors got no gradient, such as {missing[0]}")
        training = sum(any(p.requires_grad for p in layer.parameters()) for layer in find_layers(model))
        expect(
            candidate.lisa_layers in (None, training), f"LISA trained {training} layers, not {candidate.lisa_layers}"
        )
        expect(any(p.grad is not None for p in model.parameters()), "no parameter got a gradient")
