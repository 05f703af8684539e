"""Has every knob check that it took effect, by what the model does in a trial's first micro-batch."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn
from transformers import Trainer

from autofit.models.layers import find_layers, weights_of
from autofit.techniques.applier import Call
from autofit.techniques.gradient_caching import is_replaying_group
from autofit.trainers.builder import Builder


@contextlib.contextmanager
def auditing(builder: Builder, trainer: Trainer) -> Iterator[None]:
    """Record the calls of every module with weights inside a layer, and have the builder verify them on exit."""
    calls: list[Call] = []

    def record(layer: int, module: nn.Module, _: object) -> None:
        if is_replaying_group():  # It would look as if every layer were checkpointed.
            return
        autocast = torch.get_autocast_dtype(builder.device) if torch.is_autocast_enabled(builder.device) else None
        call = Call(
            module=module,
            layer=layer,
            is_in_backward=torch._C._current_graph_task_id() != -1,
            has_gradients=torch.is_grad_enabled(),
            autocast=autocast,
        )
        calls.append(call)

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(find_layers(trainer.model)):
            for module in layer.modules():
                if module is not layer and weights_of(module):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, index)))
        for applier in builder.audited_appliers():
            hooks.enter_context(applier.watch(builder, trainer.model))
        yield
        builder.verify(trainer, calls)
