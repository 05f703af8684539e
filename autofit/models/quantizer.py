"""transformers' bitsandbytes quantizers, taught fused experts and checkpoints in MXFP4 or FP8.

Each tensor is quantized as it loads, so the unquantized model never exists.
"""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from autofit.models.experts import fused_experts

EXPERT_COPIES = 2
"""While a checkpoint's separate experts are stacked and joined into one tensor."""


def quantizing(experts: bool, stored: dict[str, Any] | None, is_random: bool) -> contextlib.AbstractContextManager[Any]:
    """Around `from_pretrained`. `stored` is the checkpoint's own quantization, which is undone first."""
    options = {"stored": stored}
    return mock.patch.dict(
        AUTO_QUANTIZER_MAPPING,
        bitsandbytes_4bit=functools.partial(_FourBit, experts=experts, is_random=is_random, **options),
        bitsandbytes_8bit=functools.partial(_EightBit, **options),
    )


class _Requantizing:
    def __init__(self, config: Any, stored: dict[str, Any] | None, **options: Any) -> None:
        super().__init__(config, **options)  # type: ignore[call-arg]
        self._stored = stored

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> Any:
        reader: Any = AutoHfQuantizer.from_config(self._stored | {"dequantize": True}) if self._stored else super()
        return reader.update_weight_conversions(*args, **kwargs)


class _EightBit(_Requantizing, Bnb8BitHfQuantizer):
    pass


class _FourBit(_Requantizing, Bnb4BitHfQuantizer):
    def __init__(self, config: Any, experts: bool, is_random: bool, **options: Any) -> None:
        super().__init__(config, **options)
        self._quantizes_experts, self._is_random = experts, is_random
        self._experts: set[str] = set()

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        if self._quantizes_experts:
            self._experts = _mark_experts(model, self.quantization_config, self.modules_to_not_convert)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._experts or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> Any:
        operation = super().get_quantize_ops()
        quantize = operation.convert

        def convert(tensors: dict[str, Any], **options: Any) -> Any:
            # Random experts come fused, and would load in less memory than real ones.
            experts = [each[0] for name, each in tensors.items() if name in self._experts and self._is_random]
            _copies = [torch.ones_like(each) for each in experts for _ in range(EXPERT_COPIES - 1)]
            return quantize(tensors, **options)

        operation.convert = convert
        return operation


def _mark_experts(model: nn.Module, config: Any, skipped: list[str]) -> set[str]:
    """On the meta device. It gives them what transformers looks for in a linear module that it is to quantize."""
    from bitsandbytes.nn import Params4bit

    experts = fused_experts(model)
    names = {name for name in experts if should_convert_module(name.rpartition(".")[0], skipped)}
    kind = {"quant_type": config.bnb_4bit_quant_type, "compress_statistics": config.bnb_4bit_use_double_quant}
    for name in names:
        path, _, own_name = name.rpartition(".")
        owner = model.get_submodule(path)
        owner._parameters[own_name], owner.source_cls = Params4bit(experts[name].data, **kind), nn.Linear
    return names
