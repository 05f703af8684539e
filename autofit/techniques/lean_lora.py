"""A LoRA layer's forward that keeps and computes less than peft's. The modules and their weights stay peft's own.

The adapter runs before the frozen weight. Non-reentrant checkpointing stops at the last tensor that is saved, so it
skips the layer's last frozen product. The scale is applied at the adapter's rank, and the input is kept as it came, so
the maps that share an input share one copy.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from autofit.models.patching import is_patchable, patch
from autofit.techniques.applier import Applier, Builder, expect

_PEFTS_OWN = {
    ("peft.tuners.lora.layer", "Linear"),
    *(("peft.tuners.lora.bnb", each) for each in ("Linear4bit", "Linear8bitLt")),
}


class LoraForward(Applier):
    checks_tuning = sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for layer in plain_lora_layers(model):
            patch(layer, _lean_forward if builder.candidate.lora_forward == "lean" else None)

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        is_lean, order = builder.candidate.lora_forward == "lean", []
        with contextlib.ExitStack() as hooks:
            for layer in plain_lora_layers(model) if is_lean else ():
                for part in (layer.base_layer, *layer.lora_dropout.values()):
                    hooks.enter_context(part.register_forward_pre_hook(lambda part, _: order.append(part)))
            yield
        expect(not is_lean or (order and not hasattr(order[0], "weight")), "no adapter ran before its frozen weight")


def plain_lora_layers(model: nn.Module) -> list[Any]:
    """Not DoRA or another variant, nor one with a bias, nor a subclass with a forward of its own."""
    layers = (module for module in model.modules() if isinstance(module, lora.LoraLayer))
    stock = (layer for layer in layers if (type(layer).__module__, type(layer).__name__) in _PEFTS_OWN)
    return [
        layer for layer in stock if not (layer.lora_variant or any(layer.lora_bias.values())) and is_patchable(layer)
    ]


def _lean_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = [name for name in self.active_adapters if name in self.lora_A]
    if args or kwargs or len(names) != 1 or self.disable_adapters or self.merged or x.ndim < 2:
        return type(self).forward(self, x, *args, **kwargs)
    name, base, device = names[0], self.base_layer, x.device.type
    down, up, dropped = self.lora_A[name].weight, self.lora_B[name].weight, self.lora_dropout[name](x).flatten(0, -2)
    is_autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_autocast else down.dtype
    low = nn.functional.linear(dropped, down) if x.dtype == dtype else _CastProduct.apply(dropped, down.to(dtype))
    update = nn.functional.linear(low * self.scaling[name], up)
    if _is_bare_linear(base) and x.dtype == base.weight.dtype and (x.dtype == dtype or not is_autocast):
        result = update.to(x.dtype).addmm_(x.flatten(0, -2), base.weight.T)  # The product and the sum in one kernel.
        result = result if base.bias is None else result.add_(base.bias)
    else:
        frozen = base(x).flatten(0, -2)
        result = update.to(frozen.dtype).add_(frozen)
    return result.view(*x.shape[:-1], len(up))


def _is_bare_linear(module: nn.Module) -> bool:
    has_extras = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and not has_extras


class _CastProduct(torch.autograd.Function):
    """A linear map in its weight's dtype. It casts the input again in backward, in place of keeping the copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.dtype = x.dtype
        return nn.functional.linear(x.to(weight.dtype), weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        of_weight = None if x is None else gradient.T @ x.to(weight.dtype)
        return (gradient @ weight).to(context.dtype) if context.needs_input_grad[0] else None, of_weight
