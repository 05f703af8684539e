"""NF4 weights, through bitsandbytes."""

from typing import Any

import peft
import torch
import transformers
from torch import nn

from autofit.training.knobs.applier import Applier, Builder, Call, Trainer, expect
from autofit.training.weights import DTYPES, build_skeleton


def quantization_options(builder: Builder) -> dict[str, Any]:
    workload, options = builder.workload, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    options["bnb_4bit_compute_dtype"] = str(DTYPES[builder.candidate.dtype]).removeprefix("torch.")
    options["bnb_4bit_use_double_quant"] = bool(builder.candidate.double_quant)
    if workload.modules_to_save or workload.task_type.predicts_class:
        # What trains in full cannot be quantized. transformers' own guess misses a classifier that has a bias.
        model = build_skeleton(workload)
        heads = [
            each for each in model.children() if workload.task_type.predicts_class and each is not model.base_model
        ]
        names = [name for name, each in model.named_modules() if each in (*heads, model.get_output_embeddings())]
        options["llm_int8_skip_modules"] = [*names, *workload.modules_to_save]
    return options


class Quantization(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        if builder.candidate.method != "qlora":
            return {}
        return {"quantization_config": transformers.BitsAndBytesConfig(**quantization_options(builder))}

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
        nested = [p.quant_state.nested for p in model.parameters() if getattr(p, "quant_state", None)]
        return {"upcast": False, "double_quant": any(nested)}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.method == "qlora":
            weights = [weight for weight in trainer.model.parameters() if type(weight).__name__ == "Params4bit"]
            expect(weights and all(w.dtype == torch.uint8 for w in weights), "the weights are not quantized")
            nested = {weight.quant_state.nested for weight in weights}
            expect(nested == {builder.candidate.double_quant}, "double_quant did not take effect")
