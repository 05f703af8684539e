"""TRL turns checkpointing off for a reference model's pass, and then on again for every layer."""

import contextlib
from collections.abc import Iterator

from torch import nn

from autofit.models.layers import base_model


@contextlib.contextmanager
def checkpointing_kept(model: nn.Module) -> Iterator[None]:
    """Inside this block, turning checkpointing on again restores it for just the layers that had it."""
    model = base_model(model)
    were_on: list[nn.Module] = []

    def disable(*_: object, **__: object) -> None:
        were_on[:] = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
        for module in were_on:
            module.gradient_checkpointing = False

    def enable(*_: object, **__: object) -> None:
        for module in were_on:
            module.gradient_checkpointing = True

    switches = {
        "activation_checkpointing_disable": disable,
        "activation_checkpointing_enable": enable,
        "gradient_checkpointing_disable": disable,
        "gradient_checkpointing_enable": enable,
    }
    vars(model).update(switches)
    try:
        yield
    finally:
        for name in switches:
            del vars(model)[name]
