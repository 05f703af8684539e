"""Checking the lean LoRA forward in the precision that it will train in, where it takes other paths than in fp32.

A single layer rounds by a fraction of a percent, so a mistake shows there that a whole model's rounding would hide.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from autofit.models.weights import DTYPES
from autofit.records.gradient import share_text
from autofit.spec.knobs import Candidate
from autofit.techniques.lean_lora import plain_lora_layers
from autofit.worker.check.judging import MOST_TOLERANCE
from autofit.worker.check.repeatable import repeatable

_TOKENS = 16


def check_lean_layers(trainer: Trainer, candidate: Candidate) -> None:
    """Try one layer of each kind, and raise FloatingPointError if it differs from peft's own forward."""
    if candidate.lora_forward != "lean" or candidate.computes_in_fp32:
        return
    layer_of_kind = {_kind_of(layer): layer for layer in plain_lora_layers(trainer.model)}
    autocast_dtype = DTYPES.get(candidate.autocast)
    autocast = torch.autocast(trainer.args.device.type, autocast_dtype, enabled=autocast_dtype is not None)
    with repeatable(trainer, keeps_noise=False):
        for layer in layer_of_kind.values():
            for dtype in _input_dtypes(layer, candidate):
                _compare_with_peft(layer, dtype, autocast)


def _compare_with_peft(layer: Any, dtype: torch.dtype, autocast: torch.autocast) -> None:
    pefts_forward = types.MethodType(type(layer).forward, layer)
    lean = _results(layer, layer.forward, dtype, autocast)
    stock = _results(layer, pefts_forward, dtype, autocast)
    for ours, theirs in zip(lean, stock, strict=True):
        apart = float((ours - theirs).norm())
        norm = float(theirs.norm())
        if apart > MOST_TOLERANCE * norm:
            raise FloatingPointError(f"on {dtype} inputs, a layer is {share_text(apart / norm)} off peft's")


def _kind_of(layer: Any) -> tuple[object, ...]:
    dtypes = tuple((name, weight.dtype) for name, weight in layer.named_parameters())
    return type(layer.base_layer), dtypes


def _input_dtypes(layer: Any, candidate: Candidate) -> list[torch.dtype]:
    if candidate.autocast != "none":
        return [torch.float32, DTYPES[candidate.autocast]]
    weight = layer.base_layer.weight
    is_quantized = type(weight) is not torch.nn.Parameter
    return [DTYPES[candidate.dtype] if is_quantized else weight.dtype]


def _results(layer: Any, forward: Callable[..., Tensor], dtype: torch.dtype, autocast: torch.autocast) -> list[Tensor]:
    """Return the output on random tokens, and the gradients of the input and of the adapter."""
    generator = torch.Generator().manual_seed(0)
    device = layer.base_layer.weight.device
    tokens = torch.randn(1, _TOKENS, layer.in_features, generator=generator).to(device, dtype).requires_grad_()
    with autocast:
        output = forward(tokens)
    upstream = torch.randn(output.shape, generator=generator).to(output)
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output, [tokens, *trained], upstream, materialize_grads=True)
    return [each.detach().float() for each in (output, *gradients)]
