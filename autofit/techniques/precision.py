"""The dtypes of the weights and of the adapters. Autocast is the arguments' job, and is only checked."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from autofit.models.weights import DTYPES
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Dtypes(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        return {"dtype": DTYPES[builder.candidate.dtype]}

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        candidate = builder.candidate
        upcasts = candidate.autocast != "none" and builder.workload.upcasts_trained
        for name, parameter in model.named_parameters() if candidate.has_adapters else ():
            if parameter.requires_grad and "lora_" in name:
                parameter.data = parameter.data.to(DTYPES[candidate.trainable_dtype])
            elif parameter.requires_grad and (upcasts or candidate.autocast == "fp16"):  # The scaler refuses fp16.
                parameter.data = parameter.data.to(torch.float32)
        return model

    def read(self, model: nn.Module) -> dict[str, Any]:
        if not getattr(model, "peft_config", None):
            return {"dtype": _commonest(list(model.parameters())), "adapter_dtype": None}
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        adapters = [p for name, p in trainable.items() if "lora_" in name] or list(trainable.values())
        frozen = [p for p in model.parameters() if not p.requires_grad]
        return {"dtype": _commonest(frozen), "adapter_dtype": _commonest(adapters)}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        candidate, weights = builder.candidate, dict(trainer.model.named_parameters())
        loaded = "fp32" if candidate.upcast else candidate.dtype
        own = {p.dtype for name, p in weights.items() if "lora_" not in name and "modules_to_save" not in name}
        expect(DTYPES[loaded] in own, f"the weights are not {loaded}")
        adapters = {_NAMES.get(p.dtype) for name, p in weights.items() if "lora_" in name} or {None}
        expect(adapters == {candidate.adapter_dtype}, f"the adapters are not {candidate.adapter_dtype}")


class Autocast(Applier):
    checks_tuning = True

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        seen, wanted = {c.autocast for c in calls if not c.is_in_backward}, DTYPES.get(builder.candidate.autocast)
        # A user's own model may autocast by itself.
        ran_as_asked = wanted in seen if wanted else seen == {None} or builder.workload.script
        expect(not seen or ran_as_asked, f"autocast={builder.candidate.autocast} did not take effect")


def _commonest(parameters: list[nn.Parameter]) -> str:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return next((_NAMES[dtype] for dtype, _ in sizes.most_common() if dtype in _NAMES), "fp32")
