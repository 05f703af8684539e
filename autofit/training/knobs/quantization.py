"""NF4 weights, through bitsandbytes."""

from typing import Any

import peft
import torch
import transformers
from torch import nn

from autofit.knobs import Candidate
from autofit.training.knobs.applier import Applier, Builder, Call, Trainer, expect
from autofit.training.weights import DTYPES


def quantization_options(candidate: Candidate) -> dict[str, Any]:
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": str(DTYPES[candidate.dtype]).removeprefix("torch."),
        "bnb_4bit_use_double_quant": bool(candidate.double_quant),
    }


class Quantization(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        if builder.candidate.method != "qlora":
            return {}
        return {"quantization_config": transformers.BitsAndBytesConfig(**quantization_options(builder.candidate))}

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        # Positional, because peft is renaming it: checkpointing is the arguments' job, and this would force it on.
        return peft.prepare_model_for_kbit_training(model, False) if builder.candidate.upcast else model

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for module in model.modules():
            # On some CPUs, one evaluation repacks 4-bit weights for inference and every later gradient is wrong.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False

    def read(self, model: nn.Module) -> dict[str, Any]:
        if not getattr(model, "is_quantized", False):
            return {"upcast": None, "double_quant": None}
        nested = [p.quant_state.nested for p in model.parameters() if getattr(p, "quant_state", None)]
        return {"upcast": False, "double_quant": any(nested)}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.method == "qlora":
            weights = [weight for weight in trainer.model.parameters() if type(weight).__name__ == "Params4bit"]
            expect(weights and all(w.dtype == torch.uint8 for w in weights), "the weights are not quantized")
            nested = {weight.quant_state.nested for weight in weights}
            expect(nested == {builder.candidate.double_quant}, "double_quant did not take effect")
