"""A LoRA layer's forward that keeps and computes less than peft's. The modules and their weights stay peft's own.

The adapter runs before the frozen weight. Non-reentrant checkpointing stops at the last tensor that is saved, so it
skips the layer's last frozen product. The scale is applied at the adapter's rank, and the input is kept as it came, so
the maps that share an input share one copy.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autofit.hf.peft import is_stock_lora_linear
from autofit.models.hooks import has_users_hooks, has_users_hooks_inside
from autofit.models.patching import is_patchable, patch
from autofit.techniques.applier import Applier, Builder, expect


class LoraForward(Applier):
    checks_tuning = True
    sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for layer in plain_lora_layers(model):
            patch(layer, _lean_forward if builder.candidate.lora_forward == "lean" else None)

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        if builder.candidate.lora_forward != "lean":
            yield
            return
        called: list[nn.Module] = []
        with contextlib.ExitStack() as hooks:
            for layer in plain_lora_layers(model):
                for part in (layer.base_layer, *layer.lora_dropout.values()):
                    hooks.enter_context(part.register_forward_pre_hook(lambda part, _: called.append(part)))
            yield
        dropout_ran_first = called and not hasattr(called[0], "weight")
        expect(dropout_ran_first, "no adapter ran before its frozen weight")


def plain_lora_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers that have no variant such as DoRA, no bias, no hooked part, and peft's own forward."""
    return [
        layer
        for layer in model.modules()
        if is_stock_lora_linear(layer)
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
        and is_patchable(layer)
        and not has_users_hooks_inside(layer)
    ]


def _lean_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = [name for name in self.active_adapters if name in self.lora_A]
    has_one_adapter = len(names) == 1 and not (self.disable_adapters or self.merged)
    if args or kwargs or not has_one_adapter or x.ndim < 2:
        return type(self).forward(self, x, *args, **kwargs)
    name = names[0]
    lora_a = self.lora_A[name]
    lora_b = self.lora_B[name]
    dropout = self.lora_dropout[name]
    base = self.base_layer
    if has_users_hooks((lora_a, lora_b, dropout, base)):  # They may have been added since the search.
        return type(self).forward(self, x)
    down = lora_a.weight
    up = lora_b.weight
    is_autocast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast else down.dtype

    dropped = dropout(x).flatten(0, -2)
    low_rank = nn.functional.linear(dropped, down) if x.dtype == dtype else _CastProduct.apply(dropped, down.to(dtype))
    update = nn.functional.linear(low_rank * self.scaling[name], up)

    autocast_would_cast = is_autocast and x.dtype != dtype
    if _is_bare_linear(base) and x.dtype == base.weight.dtype and not autocast_would_cast:
        result = update.to(x.dtype).addmm_(x.flatten(0, -2), base.weight.T)  # The product and the sum in one kernel.
        if base.bias is not None:
            result.add_(base.bias)
    else:
        frozen = base(x).flatten(0, -2)
        result = update.to(frozen.dtype).add_(frozen)
    return result.view(*x.shape[:-1], len(up))


def _is_bare_linear(module: nn.Module) -> bool:
    """Return whether calling the module does nothing but multiply by its weight and add its bias."""
    has_extras = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and not has_extras


class _CastProduct(torch.autograd.Function):
    """A linear map in its weight's dtype. It casts the input again in backward, in place of keeping the copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        weight_needs_gradient = context.needs_input_grad[1]
        context.save_for_backward(x if weight_needs_gradient else None, weight)
        context.dtype = x.dtype
        return nn.functional.linear(x.to(weight.dtype), weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        x_needs_gradient, weight_needs_gradient = context.needs_input_grad
        weight_gradient = gradient.T @ x.to(weight.dtype) if weight_needs_gradient else None
        x_gradient = (gradient @ weight).to(context.dtype) if x_needs_gradient else None
        return x_gradient, weight_gradient
