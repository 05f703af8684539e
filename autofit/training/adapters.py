"""LoRA adapters, in the dtype that the candidate names."""

from typing import Any

import peft
import torch
from torch import nn

from autofit.space.candidate import Candidate
from autofit.training.weights import DTYPES
from autofit.workload.workload import Workload

_PEFT_TASKS = {"causal-lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}


def lora_options(workload: Workload) -> dict[str, Any]:
    targets = workload.lora_targets
    return {
        "r": workload.lora_r,
        "lora_alpha": int(workload.lora_alpha) if float(workload.lora_alpha).is_integer() else workload.lora_alpha,
        "lora_dropout": workload.lora_dropout,
        "target_modules": "all-linear" if targets == ("all-linear",) else list(targets),
        "modules_to_save": list(workload.modules_to_save) or None,
        "task_type": _PEFT_TASKS.get(workload.task or "causal-lm"),
    }


def wrap_in_lora(model: nn.Module, workload: Workload) -> nn.Module:
    return peft.get_peft_model(model, peft.LoraConfig(**lora_options(workload)), autocast_adapter_dtype=False)


def add_adapters(model: nn.Module, workload: Workload, candidate: Candidate) -> nn.Module:
    if candidate.upcast:
        # Positional, because peft is renaming it: checkpointing is the arguments' job, and this would force it on.
        model = peft.prepare_model_for_kbit_training(model, False)
    model = wrap_in_lora(model, workload)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_" in name:
            parameter.data = parameter.data.to(DTYPES[candidate.trainable_dtype])
        elif parameter.requires_grad and candidate.autocast == "fp16":  # The loss scaler refuses fp16 gradients.
            parameter.data = parameter.data.to(torch.float32)
    return model
