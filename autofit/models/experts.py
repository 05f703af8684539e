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
    in_layers = {module for layer in find_layers(model) for module in layer.modules()}
    return {
        f"{path}.{name}": parameter
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if module in in_layers
        and len(shape_of(parameter)) == 3
        and not isinstance(module, nn.Conv1d)
        and "expert" in f"{path}.{name}{type(module).__name__}".lower()
    }


def is_packed(parameter: object) -> bool:
    return getattr(parameter, "quant_state", None) is not None


@contextlib.contextmanager
def seeming_unquantized(model: nn.Module) -> Iterator[None]:
    """For peft to read the experts' shapes, so that the adapters are those that the checkpoint itself would get."""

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
    """After peft has wrapped the experts, since its wrapper reads their weights before it calls them."""
    owners = set(_owners(model))
    for module in model.modules():
        if (owner := _innermost(module)) in owners:
            owners.remove(owner)
            module.register_forward_pre_hook(_unpack)
            module.register_forward_hook(_put_back, always_call=True)  # Recomputation ends a call by an exception.


def _owners(model: nn.Module) -> list[nn.Module]:
    paths = (name.rpartition(".")[0] for name, parameter in fused_experts(model).items() if is_packed(parameter))
    return [model.get_submodule(path) for path in dict.fromkeys(paths)]


def _innermost(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _unpack(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    from bitsandbytes.functional import dequantize_4bit

    def unpacked(packed: Any) -> torch.Tensor:
        weight = dequantize_4bit(packed, packed.quant_state)
        return weight.to(inputs[0].dtype) if inputs and not torch.is_autocast_enabled(packed.device.type) else weight

    _replace_packed(_innermost(module), unpacked)


def _replace_packed(owner: nn.Module, stand_in: Callable[[Any], torch.Tensor]) -> None:
    packed = vars(owner)["packed"] = {name: each for name, each in owner._parameters.items() if is_packed(each)}
    owner._parameters.update({name: nn.Parameter(stand_in(each), False) for name, each in packed.items()})


def _put_back(module: nn.Module, *_: object) -> None:
    owner = _innermost(module)
    owner._parameters.update(vars(owner).pop("packed", {}))
