"""The dtypes of the weights and of the adapters. Autocast is the arguments' job, and is only checked."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from autofit.hf.accelerator import fsdp_computes_in
from autofit.models.weights import DTYPES
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Dtypes(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        return {"dtype": DTYPES[builder.candidate.dtype]}

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        candidate = builder.candidate
        if not candidate.has_adapters:
            return model
        upcasts = candidate.autocast != "none" and builder.workload.upcasts_trained
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            if "lora_" in name:
                parameter.data = parameter.data.to(DTYPES[candidate.trainable_dtype])
            elif upcasts or candidate.autocast == "fp16":  # The gradient scaler refuses fp16 weights.
                parameter.data = parameter.data.to(torch.float32)
        return model

    def read(self, model: nn.Module) -> dict[str, Any]:
        if not getattr(model, "peft_config", None):
            return {"dtype": _commonest_dtype(model.parameters()), "adapter_dtype": None}
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        lora = [weight for name, weight in trainable.items() if "lora_" in name]
        adapters = lora or trainable.values()  # peft's other methods name theirs otherwise.
        return {"dtype": _commonest_dtype(frozen), "adapter_dtype": _commonest_dtype(adapters)}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        candidate = builder.candidate
        base_dtypes = set()
        adapter_dtypes = set()
        for name, weight in trainer.model.named_parameters():
            if "lora_" in name:
                adapter_dtypes.add(_NAMES.get(weight.dtype))
            elif "modules_to_save" not in name:
                base_dtypes.add(_NAMES.get(weight.dtype))
        loaded = "fp32" if candidate.upcast else candidate.dtype
        expect(loaded in base_dtypes, f"the weights are not {loaded}")
        if adapter_dtypes or candidate.adapter_dtype:
            expect(adapter_dtypes == {candidate.adapter_dtype}, f"the adapters are not {candidate.adapter_dtype}")


class Autocast(Applier):
    checks_tuning = True

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        wanted = builder.candidate.autocast
        seen = _autocasts_in_forward(calls)
        if seen and wanted != "none":
            seen.add(fsdp_computes_in(trainer))
            expect(DTYPES[wanted] in seen, f"autocast={wanted} did not take effect")

    def verify_strictly(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        """A user's own model may autocast by itself."""
        if builder.candidate.autocast == "none":
            expect(_autocasts_in_forward(calls) <= {None}, "autocast=none did not take effect")


def _autocasts_in_forward(calls: list[Call]) -> set[torch.dtype | None]:
    return {call.autocast for call in calls if not call.is_in_backward}


def _commonest_dtype(parameters: Iterable[nn.Parameter]) -> str:
    """Name the floating-point dtype that most of the entries have."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return next((_NAMES[dtype] for dtype, _ in sizes.most_common() if dtype in _NAMES), "fp32")
