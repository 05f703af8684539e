"""Giving one module another forward, and taking it back. Its class, its weights and what it saves stay as they are."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn


def is_patchable(module: nn.Module) -> bool:
    """Return whether the module's forward is its class's or one of `patch`, and not the user's or a library's."""
    return getattr(module.forward, "__func__", None) is type(module).forward or _is_patched(module)


def _is_patched(module: nn.Module) -> bool:
    function = getattr(module.forward, "__func__", None)
    # The mark is the function itself, since `functools.wraps` copies it to any wrapper.
    return function is not None and getattr(function, "marked", None) is function


def patch(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Give the module this forward, if it is patchable. None gives it back its own."""
    if forward is not None and is_patchable(module):
        vars(forward)["marked"] = forward
        forward.__name__ = "forward"  # A method is pickled by its name, so a saved model loads with the stock one.
        module.forward = MethodType(forward, module)
    elif _is_patched(module):
        del module.forward


@contextlib.contextmanager
def unpatched(model: nn.Module) -> Iterator[None]:
    """Give every patched module of the model its own forward back, inside this block."""
    forwards = {module: vars(module).pop("forward") for module in model.modules() if _is_patched(module)}
    try:
        yield
    finally:
        for module, forward in forwards.items():
            module.forward = forward
