"""Finding the hooks that a user has put on a model. A saving must not skip them, or show them a part of a batch."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from autofit.hf.origin import library_of

_TORCHS_OWN = ("torch.distributed.", "torch.utils.")
"""Sharding and profiling use hooks too, and change no result."""


def has_users_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether calling any of these modules runs a forward or backward hook of the user's."""
    tables = _hook_tables(modules)
    if not any(tables):  # The usual case, which must be quick: every LoRA layer asks in every pass.
        return False
    return any(_is_users(hook) for table in tables for hook in table.values())


def users_hooks(model: nn.Module) -> list[object]:
    """Return the user's hooks on the model's modules and on its weights."""
    tables = _hook_tables(model.modules())
    for weight in model.parameters():
        tables += [weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {}]
    return [hook for table in tables for hook in table.values() if _is_users(hook)]


def _hook_tables(modules: Iterable[nn.Module]) -> list[Mapping[int, object]]:
    tables: list[Mapping[int, object]] = [
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_backward_pre_hooks,
        torch.nn.modules.module._global_backward_hooks,
    ]
    for module in modules:
        tables += [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    return tables


def has_users_hooks_inside(module: nn.Module) -> bool:
    """Return whether a part of the module has a hook of the user's. Its own hooks run outside its forward."""
    return has_users_hooks(part for part in module.modules() if part is not module)


def has_users_hooks_on_output(module: nn.Module) -> bool:
    return any(map(_is_users, module._forward_hooks.values()))


def has_users_gradient_hooks(weights: Iterable[Tensor]) -> bool:
    """Return whether a hook of the user's runs when one of these weights gets its gradient."""
    for weight in weights:
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks):
            if hooks and any(_is_users(hook) for hook in hooks.values()):
                return True
    return False


@contextlib.contextmanager
def gradient_hooks_paused(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inside this block, `torch.autograd.grad` does not run the hooks of these weights, as it otherwise would."""
    paused = [(weight._backward_hooks, dict(weight._backward_hooks)) for weight in weights if weight._backward_hooks]
    for hooks, _ in paused:
        hooks.clear()  # In place, because autograd holds this very dict.
    try:
        yield
    finally:
        for hooks, saved in paused:
            hooks.update(saved)


def _is_users(hook: object) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return library_of(hook) is None and not str(getattr(hook, "__module__", "")).startswith(_TORCHS_OWN)
