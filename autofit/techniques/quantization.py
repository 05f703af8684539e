"""4-bit and 8-bit weights, through bitsandbytes."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from autofit.hf.bitsandbytes import forbid_repacking
from autofit.hf.models import modules_never_in_fp16
from autofit.hf.peft import upcast_for_kbit_training
from autofit.models.experts import fused_experts, is_packed
from autofit.models.layers import classifier_heads
from autofit.models.mixers import uncalled_linears
from autofit.models.weights import DTYPES, build_skeleton
from autofit.spec.workload import Workload
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect


def quantization_options(builder: Builder) -> dict[str, Any]:
    """Return the keywords of BitsAndBytesConfig, less the modules to skip."""
    if builder.workload.load_in_8bit:
        return {"load_in_8bit": True}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": builder.workload.stored_bits.get("bnb_4bit_quant_type", "nf4"),
        "bnb_4bit_compute_dtype": str(DTYPES[builder.candidate.dtype]).removeprefix("torch."),
        "bnb_4bit_use_double_quant": bool(builder.candidate.double_quant),
    }


def skipped_modules(skeleton: nn.Module, workload: Workload) -> list[str] | None:
    """Name the modules that stay unquantized, or return None where transformers' own guess is right."""
    if workload.stored_bits:
        return workload.stored_bits.get("llm_int8_skip_modules")
    # What trains in full cannot be quantized. transformers' own guess misses a classifier that has a bias.
    classifiers = classifier_heads(skeleton) if workload.task_type.predicts_class else []
    others = [*workload.modules_to_save, *uncalled_linears(skeleton)]
    if not (classifiers or others):
        return None
    heads = [*classifiers, skeleton.get_output_embeddings()]
    head_names = [name for name, module in skeleton.named_modules() if module in heads]
    return head_names + others


def quantizable_weights(skeleton: nn.Module, workload: Workload) -> dict[str, nn.Parameter]:
    """Return, by name, the weights that loading for QLoRA would quantize."""
    skipped = skipped_modules(skeleton, workload) or get_keys_to_not_convert(skeleton)
    skipped = [*skipped, *modules_never_in_fp16(skeleton)]
    weights = {
        f"{name}.weight": module.weight
        for name, module in skeleton.named_modules()
        if type(module) is nn.Linear or isinstance(module, Conv1D)
    }
    if workload.has_4bit_experts:
        weights |= fused_experts(skeleton)
    return {name: each for name, each in weights.items() if should_convert_module(name.rpartition(".")[0], skipped)}


def quantized_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if is_packed(weight) or weight.dtype == torch.int8]


class Quantization(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        if builder.candidate.method != "qlora":
            return {}
        skipped = skipped_modules(build_skeleton(builder.workload), builder.workload)
        config = transformers.BitsAndBytesConfig(**quantization_options(builder), llm_int8_skip_modules=skipped)
        return {"quantization_config": config}

    def after_loading(self, builder: Builder, model: nn.Module) -> nn.Module:
        forbid_repacking(model)  # Now, since a worker runs the model before a trial sets it up.
        return upcast_for_kbit_training(model) if builder.candidate.upcast else model

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        forbid_repacking(model)

    def read(self, model: nn.Module) -> dict[str, Any]:
        if not getattr(model, "is_quantized", False):
            return {"upcast": None, "double_quant": None}
        is_nested = any(weight.quant_state.nested for weight in model.parameters() if is_packed(weight))
        return {"upcast": False, "double_quant": is_nested}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.method != "qlora":
            return
        model = trainer.model
        # A weight that was never loaded has bitsandbytes' class, and is not quantized.
        marked = [weight for weight in model.parameters() if type(weight).__name__ in ("Params4bit", "Int8Params")]
        expect(marked and len(marked) == len(quantized_weights(model)), "the weights are not quantized")
        expect(self.read(model)["double_quant"] == builder.candidate.double_quant, "double_quant had no effect")
        if builder.workload.has_4bit_experts and not builder.workload.modules_to_save:
            expect(all(map(is_packed, fused_experts(model).values())), "the experts are not quantized")
