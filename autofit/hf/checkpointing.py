"""Checkpointing as transformers keeps it: each layer has a flag, and a function that stands for torch's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from autofit.hf.origin import library_of
from autofit.hf.versions import CHECKPOINTING_NAMES

Checkpoint = Callable[..., Any]


def supports_checkpointing(model: nn.Module) -> bool:
    """Whether Trainer can turn it on. A model of sentence-transformers passes that on to the transformer inside."""
    return getattr(getattr(model, "transformers_model", model), "supports_gradient_checkpointing", False)


def checkpoint_function(layer: nn.Module) -> Checkpoint | None:
    """Return what the layer calls when its flag is on, or None if the model's checkpointing was never turned on."""
    return getattr(layer, "_gradient_checkpointing_func", None)


def set_checkpoint_function(layer: nn.Module, function: Checkpoint) -> None:
    layer._gradient_checkpointing_func = function


@contextlib.contextmanager
def layer_checkpointed(layer: nn.Module, function: Checkpoint) -> Iterator[None]:
    """Checkpoint one layer with this function inside the block, whatever it does outside."""
    settings = {"gradient_checkpointing": True, "_gradient_checkpointing_func": function}
    before = {name: vars(layer)[name] for name in settings if name in vars(layer)}
    vars(layer).update(settings)
    try:
        yield
    finally:
        for name in settings:
            vars(layer).pop(name, None)
        vars(layer).update(before)


def is_offloaded(layer: nn.Module) -> bool:
    """To offload, transformers gives its options to a wrapper of its own, in place of torch's function."""
    return layer._gradient_checkpointing_func.func is not checkpoint


def may_be_reentrant(function: Checkpoint) -> bool:
    """Return False only for a function that is known not to be. torch's is reentrant unless it is told otherwise."""
    if library_of(function) == "autofit":
        return False
    return getattr(function, "keywords", {}).get("use_reentrant") is not False


def input_gradient_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the hooks that `enable_input_require_grads` has put on a module, one for each call, by their ids."""
    return {
        key: hook
        for key, hook in module._forward_hooks.items()
        if getattr(hook, "__name__", "") == "make_inputs_require_grads" and library_of(hook) == "transformers"
    }


@contextlib.contextmanager
def input_gradients_paused(embeddings: nn.Module) -> Iterator[None]:
    """Inside this block, the embeddings' output requires a gradient only if they train."""
    hooks = embeddings._forward_hooks
    paused = input_gradient_hooks(embeddings)
    hooks.update(dict.fromkeys(paused, _do_nothing))  # Replaced and not removed, so that the hooks keep their order.
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in paused.items() if key in hooks})


def _do_nothing(*_: object) -> None:
    pass


def checkpointed_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get("gradient_checkpointing")]


def turn_checkpointing_off(model: nn.Module) -> list[nn.Module]:
    """Clear the flags and leave all else, such as each layer's function. Return the modules that were on."""
    modules = checkpointed_modules(model)
    for module in modules:
        module.gradient_checkpointing = False
    return modules


def own_checkpointing_options(model: nn.Module) -> dict[str, Any] | None:
    """Return the options with which checkpointing was turned on in the model itself, or None if it is off."""
    modules = checkpointed_modules(model)
    function = checkpoint_function(modules[0]) if modules else None
    if function is None:
        return None
    return dict(getattr(function, "keywords", {}))


@contextlib.contextmanager
def checkpointing_on(model: nn.Module, *, use_reentrant: bool) -> Iterator[None]:
    """Checkpoint every layer of a transformers model inside this block, as Trainer would."""
    with contextlib.ExitStack() as undo:
        undo.callback(model.disable_input_require_grads)
        undo.callback(model._set_gradient_checkpointing, enable=False)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        yield


@contextlib.contextmanager
def checkpointing_kept(model: nn.Module) -> Iterator[None]:
    """Inside this block, turning a transformers model's checkpointing on again restores just the layers that had it.

    TRL turns it off for a reference model's pass, and then on again for every layer.
    """
    were_on: list[nn.Module] = []

    def disable(*_: object, **__: object) -> None:
        were_on[:] = turn_checkpointing_off(model)

    def enable(*_: object, **__: object) -> None:
        for module in were_on:
            module.gradient_checkpointing = True

    switches = {}
    for name in CHECKPOINTING_NAMES:
        switches[f"{name}_disable"] = disable
        switches[f"{name}_enable"] = enable
    vars(model).update(switches)
    try:
        yield
    finally:
        for name in switches:
            del vars(model)[name]
