"""transformers' bitsandbytes quantizers, taught fused experts and checkpoints in MXFP4 or FP8.

Each tensor is quantized as it loads, so the unquantized model never exists.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

EXPERT_COPIES = 2
"""How many copies of a layer's experts exist while a checkpoint's separate ones are stacked and joined."""

FindExperts = Callable[[nn.Module], dict[str, nn.Parameter]]


def quantizing(
    *, find_experts: FindExperts | None, stored: dict[str, Any] | None, is_random: bool
) -> contextlib.AbstractContextManager[Any]:
    """Have `from_pretrained` use these quantizers inside this block.

    `find_experts` returns a model's fused experts, if they are to be in 4 bits too. `stored` is the checkpoint's own
    quantization, which is undone first.
    """
    return mock.patch.dict(
        AUTO_QUANTIZER_MAPPING,
        bitsandbytes_4bit=functools.partial(_FourBit, stored=stored, find_experts=find_experts, is_random=is_random),
        bitsandbytes_8bit=functools.partial(_EightBit, stored=stored),
    )


class _Requantizing:
    """Reads each weight through the quantizer that stored it, which unpacks it."""

    def __init__(self, config: Any, stored: dict[str, Any] | None, **options: Any) -> None:
        super().__init__(config, **options)  # type: ignore[call-arg]
        self._stored = stored

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> Any:
        reader: Any = super()
        if self._stored:
            reader = AutoHfQuantizer.from_config(self._stored | {"dequantize": True})
        return reader.update_weight_conversions(*args, **kwargs)


class _EightBit(_Requantizing, Bnb8BitHfQuantizer):
    pass


class _FourBit(_Requantizing, Bnb4BitHfQuantizer):
    def __init__(self, config: Any, find_experts: FindExperts | None, is_random: bool, **options: Any) -> None:
        super().__init__(config, **options)
        self._find_experts = find_experts
        self._is_random = is_random
        self._experts: set[str] = set()

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        if self._find_experts is None:
            return
        self._experts = set()
        for name, weight in self._find_experts(model).items():
            path, _, own_name = name.rpartition(".")
            if should_convert_module(path, self.modules_to_not_convert):
                self._mark_for_quantizing(model.get_submodule(path), own_name, weight)
                self._experts.add(name)

    def _mark_for_quantizing(self, owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        """Give a module on the meta device what transformers looks for in a linear one that it is to quantize."""
        from bitsandbytes.nn import Params4bit

        owner.source_cls = nn.Linear
        owner._parameters[name] = Params4bit(
            weight.data,
            quant_type=self.quantization_config.bnb_4bit_quant_type,
            compress_statistics=self.quantization_config.bnb_4bit_use_double_quant,
        )

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._experts or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> Any:
        operation = super().get_quantize_ops()
        quantize = operation.convert

        def convert(tensors: dict[str, Any], **options: Any) -> Any:
            held_copies: list[torch.Tensor] = []  # Random experts come fused, and would load in less than real ones.
            for name in tensors:
                if self._is_random and name in self._experts:
                    held_copies += [torch.ones_like(tensors[name][0]) for _ in range(EXPERT_COPIES - 1)]
            return quantize(tensors, **options)

        operation.convert = convert
        return operation
