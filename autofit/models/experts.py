"""Fused experts: a layer's experts stored as one tensor, which is no linear module and so needs its own 4-bit route.

A quantized one is unpacked for the length of its module's call. bitsandbytes would use a parametrization, but peft
matches those by other names, nests their adapters in another order, and never takes its own off them again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autofit.models.layers import find_layers, shape_of


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return, by name, the weights that hold a matrix for each of a layer's experts."""
    in_layers = {module for layer in find_layers(model) for module in layer.modules()}
    experts = {}
    for path, module in model.named_modules():
        if module not in in_layers or isinstance(module, nn.Conv1d):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            is_named_so = "expert" in f"{path}.{name}{type(module).__name__}".lower()
            if is_named_so and len(shape_of(parameter)) == 3:
                experts[f"{path}.{name}"] = parameter
    return experts


def is_packed(parameter: object) -> bool:
    """Return whether a weight is stored in 4 bits."""
    return getattr(parameter, "quant_state", None) is not None


@contextlib.contextmanager
def seeming_unquantized(model: nn.Module) -> Iterator[None]:
    """Show peft the experts' true shapes inside this block, so that they get the same adapters as unquantized ones."""

    def without_data(packed: Any) -> torch.Tensor:
        return torch.empty((), dtype=packed.quant_state.dtype, device=packed.device).expand(shape_of(packed))

    owners = _owners(model)
    for owner in owners:
        _replace_packed(owner, without_data)
    try:
        yield
    finally:
        for owner in owners:
            _put_back(owner)


def unpack_during_calls(model: nn.Module) -> None:
    """Have each module of 4-bit experts unpack them while it runs.

    Call it after peft has wrapped them: its wrapper reads their weights before it calls them, so the hooks go on that.
    """
    owners = set(_owners(model))
    for module in model.modules():  # The outermost wrapper comes first.
        owner = _innermost(module)
        if owner in owners:
            owners.remove(owner)
            module.register_forward_pre_hook(_unpack)
            module.register_forward_hook(_put_back, always_call=True)  # Recomputation ends a call by an exception.


def _owners(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold 4-bit experts."""
    paths = (name.rpartition(".")[0] for name, parameter in fused_experts(model).items() if is_packed(parameter))
    return [model.get_submodule(path) for path in dict.fromkeys(paths)]


def _innermost(module: Any) -> Any:
    """Return the module inside peft's wrappers, or the module itself."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _unpack(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    from bitsandbytes.functional import dequantize_4bit

    def unpacked(packed: Any) -> torch.Tensor:
        weight = dequantize_4bit(packed, packed.quant_state)
        if inputs and not torch.is_autocast_enabled(packed.device.type):
            return weight.to(inputs[0].dtype)
        return weight

    _replace_packed(_innermost(module), unpacked)


def _replace_packed(owner: nn.Module, stand_in: Callable[[Any], torch.Tensor]) -> None:
    """Put a stand-in in the place of each 4-bit weight, until `_put_back`."""
    packed = {name: weight for name, weight in owner._parameters.items() if is_packed(weight)}
    vars(owner)["packed"] = packed
    stand_ins = {name: nn.Parameter(stand_in(weight), requires_grad=False) for name, weight in packed.items()}
    owner._parameters.update(stand_ins)


def _put_back(module: nn.Module, *_: object) -> None:
    owner = _innermost(module)
    owner._parameters.update(vars(owner).pop("packed", {}))
