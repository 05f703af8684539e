"""4-bit and 8-bit weights, through bitsandbytes."""

from typing import Any

import peft
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from autofit.models.experts import fused_experts, is_packed
from autofit.models.mixers import uncalled_linears
from autofit.models.weights import DTYPES, build_skeleton
from autofit.spec.workload import Workload
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect


def quantization_options(builder: Builder) -> dict[str, Any]:
    workload, options = builder.workload, dict[str, Any](load_in_8bit=True)
    if not workload.load_in_8bit:
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": workload.stored_bits.get("bnb_4bit_quant_type", "nf4")}
        options["bnb_4bit_compute_dtype"] = str(DTYPES[builder.candidate.dtype]).removeprefix("torch.")
        options["bnb_4bit_use_double_quant"] = bool(builder.candidate.double_quant)
    return options


def skipped_modules(skeleton: nn.Module, workload: Workload) -> list[str] | None:
    """Those that stay unquantized, or None where transformers' own guess is right."""
    if workload.stored_bits:
        return workload.stored_bits.get("llm_int8_skip_modules")
    # What trains in full cannot be quantized. transformers' own guess misses a classifier that has a bias.
    heads = [
        each for each in skeleton.children() if workload.task_type.predicts_class and each is not skeleton.base_model
    ]
    names = [name for name, each in skeleton.named_modules() if each in (*heads, skeleton.get_output_embeddings())]
    others = [*workload.modules_to_save, *uncalled_linears(skeleton)]
    return [*names, *others] if heads or others else None


def quantizable_weights(skeleton: nn.Module, workload: Workload) -> dict[str, nn.Parameter]:
    skipped = skipped_modules(skeleton, workload) or get_keys_to_not_convert(skeleton)
    skipped = [*skipped, *(getattr(skeleton, "_keep_in_fp32_modules", None) or ())]
    linears = ((n, m) for n, m in skeleton.named_modules() if type(m) is nn.Linear or isinstance(m, Conv1D))
    weights = {f"{name}.weight": module.weight for name, module in linears}
    weights |= fused_experts(skeleton) if workload.has_4bit_experts else {}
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
        self.set_up(builder, model)  # Now, since a worker runs the model before a trial sets it up.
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
        return {"upcast": False, "double_quant": any(p.quant_state.nested for p in model.parameters() if is_packed(p))}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.method != "qlora":
            return
        weights = [each for each in trainer.model.parameters() if type(each).__name__ in ("Params4bit", "Int8Params")]
        expect(weights and len(weights) == len(quantized_weights(trainer.model)), "the weights are not quantized")
        expect(self.read(trainer.model)["double_quant"] == builder.candidate.double_quant, "double_quant had no effect")
        if builder.workload.has_4bit_experts and not builder.workload.modules_to_save:
            expect(all(map(is_packed, fused_experts(trainer.model).values())), "the experts are not quantized")
