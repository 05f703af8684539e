"""Reaching into peft: which modules it refuses, which layers are its own, and its preparation for 4-bit training."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import peft
from torch import Tensor, nn

_ANY_LORA = peft.LoraConfig()
_STOCK_LORA_LINEARS = {
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.lora.bnb.Linear8bitLt",
}
"""By name, since importing the last two would import bitsandbytes."""


def refuses_adapter(model: nn.Module, module_name: str) -> bool:
    """Return whether peft refuses LoRA on this model's modules of that name, as it does for some of Mamba's."""
    try:
        peft.LoraModel._check_target_module_compatiblity(None, _ANY_LORA, model, module_name)
    except (ValueError, AttributeError):
        return True
    return False


def is_stock_lora_linear(module: nn.Module) -> bool:
    """Return whether the module is one of peft's own LoRA layers around a linear map, and no subclass."""
    kind = type(module)
    return f"{kind.__module__}.{kind.__name__}" in _STOCK_LORA_LINEARS


def upcast_for_kbit_training(model: nn.Module) -> nn.Module:
    """Freeze a quantized model and cast its other weights to fp32, without turning checkpointing on."""
    return peft.prepare_model_for_kbit_training(model, False)  # Positional, because peft is renaming the keyword.


def dora_reading_weights_with(read: Callable[[Any], Tensor]) -> contextlib.AbstractContextManager[object]:
    """Inside this block, DoRA calls `read` for a module's unquantized weight."""
    return mock.patch("peft.tuners.lora.dora.dequantize_module_weight", read)
