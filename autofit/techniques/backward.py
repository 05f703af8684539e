"""Ending the backward pass at the lowest weight that trains.

Whoever turns checkpointing on, transformers then makes the embeddings' output require a gradient, for good. Every
frozen layer above them so keeps activations, runs again and runs backward, for a gradient that nothing reads.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autofit.hf.checkpointing import (
    Checkpoint,
    checkpoint_function,
    input_gradient_hooks,
    input_gradients_paused,
    may_be_reentrant,
    set_checkpoint_function,
)
from autofit.models.hooks import has_users_hooks
from autofit.models.layers import find_layers, trains
from autofit.techniques.applier import Applier, Builder, expect
from autofit.techniques.recompute import NON_REENTRANT

_HOOK_WARNING = (
    "The model has a hook of yours, which may want a frozen layer's gradient. So backward passes go down to the "
    "embeddings, and may take more memory than was measured. Add hooks before tuning, or tune with backward=whole."
)


class Backward(Applier):
    checks_tuning = True

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        if builder.candidate.backward != "trimmed":
            yield
            return
        needless: list[nn.Module] = []

        def see(embeddings: nn.Module, inputs: object, output: Tensor) -> None:
            if output.requires_grad and output.is_leaf:  # It comes from nothing that trains.
                needless.append(embeddings)

        with contextlib.ExitStack() as hooks:
            for embeddings in filter(input_gradient_hooks, model.modules()):
                hooks.enter_context(embeddings.register_forward_hook(see))
            yield
        expect(not needless, "backward=trimmed had no effect: frozen embeddings' output still got a gradient")


def layers_below_backward(builder: Builder, model: nn.Module) -> set[int]:
    """Return the indices of the layers that the candidate's backward pass need not reach."""
    if builder.candidate.backward != "trimmed":
        return set()
    layers = find_layers(model)
    lowest = next((index for index, layer in enumerate(layers) if trains(layer)), len(layers))
    return set(range(lowest))


@contextlib.contextmanager
def backward_trimmed(modules: Sequence[nn.Module], *, is_needed: bool) -> Iterator[None]:
    """Inside this block, only what depends on a weight that trains requires a gradient.

    It is for one pass, so that it follows whatever is frozen or thawed between two. `modules` are all of a model's.
    If it `is_needed` to fit, it warns where it has to leave the pass whole.
    """
    embeddings = [module for module in modules if module._forward_hooks and input_gradient_hooks(module)]
    if not embeddings:
        yield
        return
    if has_users_hooks(modules):
        if is_needed:
            warnings.warn(_HOOK_WARNING, stacklevel=1)
        yield
        return
    functions = {
        module: checkpoint_function(module) for module in modules if vars(module).get("gradient_checkpointing")
    }
    if None in functions.values():  # The model checkpoints in a way of its own, which may rely on the embeddings' hook.
        yield
        return

    with contextlib.ExitStack() as undo:
        for module in embeddings:
            undo.enter_context(input_gradients_paused(module))
        for module, function in functions.items():
            if function is not None and may_be_reentrant(function):
                undo.callback(set_checkpoint_function, module, function)
                set_checkpoint_function(module, functools.partial(_keeping_gradients, module, function))
        yield


def _keeping_gradients(
    layer: nn.Module, reentrant: Checkpoint, forward: Callable[..., Any], *inputs: Any, **options: Any
) -> Any:
    """Checkpoint a layer. Left alone, the reentrant mode drops every gradient in it unless an input requires one."""
    if any(torch.is_tensor(each) and each.requires_grad for each in inputs):
        return reentrant(forward, *inputs, **options)
    if inputs and torch.is_tensor(inputs[0]) and inputs[0].is_floating_point() and trains(layer):
        return reentrant(forward, inputs[0].detach().requires_grad_(), *inputs[1:], **options)
    # This keeps nothing for a frozen layer, and is still right if something that trains reaches it by keyword.
    return NON_REENTRANT(forward, *inputs, **options)


def with_a_backward_pass(loss: Any) -> Any:
    """Let Trainer call backward on a loss that reached nothing that trains, as a tower's does in a batch of text."""
    if torch.is_tensor(loss) and not loss.requires_grad:
        return loss.detach().requires_grad_()
    return loss
