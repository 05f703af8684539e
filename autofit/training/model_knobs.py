"""Between a loaded model and the knobs that only loading can set."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from autofit.space.candidate import Candidate
from autofit.training.adapters import lora_options
from autofit.training.weights import AUTO_CLASSES, DTYPES
from autofit.workload.workload import Workload

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def knobs_of(model: nn.Module) -> dict[str, Any]:
    has_adapters, is_quantized = bool(getattr(model, "peft_config", None)), getattr(model, "is_quantized", False)
    method = "qlora" if is_quantized else "lora" if has_adapters else "full"
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    adapters = [p for name, p in trainable.items() if "lora_" in name] or list(trainable.values())
    weights = [p for p in model.parameters() if not (has_adapters and p.requires_grad)]
    nested = [p.quant_state.nested for p in model.parameters() if getattr(p, "quant_state", None)]
    return {
        "method": method,
        "dtype": _commonest_dtype(weights),
        "adapter_dtype": _commonest_dtype(adapters) if method != "full" else None,
        "upcast": False if is_quantized else None,
        "double_quant": any(nested) if is_quantized else None,
        "attention": getattr(getattr(model, "config", None), "_attn_implementation", None) or "sdpa",
    }


def _commonest_dtype(parameters: list[nn.Parameter]) -> str:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return next((_DTYPE_NAMES[dtype] for dtype, _ in sizes.most_common() if dtype in _DTYPE_NAMES), "fp32")


def loading_code(workload: Workload, candidate: Candidate) -> str:
    dtype = repr(str(DTYPES[candidate.dtype]).removeprefix("torch."))
    options = [repr(workload.location), f"dtype={dtype}"]
    if candidate.method == "qlora":
        options.append(
            'quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
            f"bnb_4bit_compute_dtype={dtype}, bnb_4bit_use_double_quant={candidate.double_quant})"
        )
    lines = [f"model = transformers.{AUTO_CLASSES[workload.task or 'causal-lm']}.from_pretrained({', '.join(options)})"]
    if candidate.upcast:
        lines.append("model = peft.prepare_model_for_kbit_training(model, False)")
    if candidate.has_adapters:
        config = ", ".join(f"{key}={value!r}" for key, value in lora_options(workload).items() if value)
        lines.append(f"model = peft.get_peft_model(model, peft.LoraConfig({config}))")
    if candidate.adapter_dtype not in (None, "fp32"):
        lines.append("for p in filter(lambda p: p.requires_grad, model.parameters()):")
        lines.append(f"    p.data = p.data.to({DTYPES[candidate.trainable_dtype]})")
    return "\n".join(f"  {line}" for line in lines)
