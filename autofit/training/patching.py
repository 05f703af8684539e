"""Giving one module another forward, and taking it back. Its class, its weights and what it saves stay as they are."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def is_patchable(module: nn.Module) -> bool:
    """Not if the user or a library has replaced its forward."""
    function = getattr(module.forward, "__func__", None)
    return function is type(module).forward or is_patched(module)


def is_patched(module: nn.Module) -> bool:
    return hasattr(module.forward, "is_autofits")


def patch(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """None takes it back."""
    if forward is not None and is_patchable(module):
        vars(forward)["is_autofits"] = True
        module.forward = MethodType(forward, module)
    elif is_patched(module):
        del module.forward
