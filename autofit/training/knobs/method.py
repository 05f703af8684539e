"""LoRA's adapters and LISA's callback, and the check that what should train got a gradient."""

from typing import Any

import peft
from torch import nn
from transformers import TrainerCallback

from autofit.training.knobs.applier import Applier, Builder, Call, Trainer, expect
from autofit.training.layers import find_layers, weights_of
from autofit.training.lisa import LisaCallback
from autofit.workload.workload import Workload


def lora_options(workload: Workload) -> dict[str, Any]:
    targets = workload.lora_targets
    return {
        "r": workload.lora_r,
        "lora_alpha": int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha,
        "lora_dropout": workload.lora_dropout,
        "target_modules": "all-linear" if targets == ("all-linear",) else list(targets),
        "modules_to_save": list(workload.modules_to_save) or None,
        "task_type": workload.task_type.peft_task,
    }


def wrap_in_lora(model: nn.Module, workload: Workload) -> nn.Module:
    return peft.get_peft_model(model, peft.LoraConfig(**lora_options(workload)), autocast_adapter_dtype=False)


class Method(Applier):
    checks_tuning = True

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        return wrap_in_lora(model, builder.workload) if builder.candidate.has_adapters else model

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        layers = builder.candidate.lisa_layers
        return [LisaCallback(layers, builder.workload.lisa_interval)] if layers else []

    def read(self, model: nn.Module) -> dict[str, Any]:
        has_adapters = getattr(model, "peft_config", None)
        return {"method": "qlora" if getattr(model, "is_quantized", False) else "lora" if has_adapters else "full"}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        model, candidate, is_own = trainer.model, builder.candidate, builder.workload.script is not None
        ends = () if is_own else (model.get_input_embeddings(), model.get_output_embeddings())
        used = {p for call in calls for p in weights_of(call.module) if p.requires_grad}
        used |= {p for end in ends if end is not None for p in end.parameters() if p.requires_grad}
        missing = [name for name, p in model.named_parameters() if p in used and p.grad is None]
        if missing and (not is_own or candidate.checkpointing == "reentrant"):
            expect(False, f"{len(missing)} of {len(used)} trainable tensors got no gradient, such as {missing[0]}")
        training = sum(any(p.requires_grad for p in layer.parameters()) for layer in find_layers(model))
        expect(
            candidate.lisa_layers in (None, training), f"LISA trained {training} layers, not {candidate.lisa_layers}"
        )
        expect(any(p.grad is not None for p in model.parameters()), "no parameter got a gradient")
