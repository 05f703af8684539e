"""Compiling layer by layer. Trainer itself applies Liger and whole-model compiling, so those are only checked."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.utils import is_liger_kernel_available

from autofit.models.layers import find_layers
from autofit.models.patching import is_patchable, patch
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect

_MOST_GRAPHS = 64


class Kernels(Applier):
    def usable_packages(self) -> list[str]:
        return ["liger-kernel"] if is_liger_kernel_available() else []

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.kernels == "liger":
            patched = any("liger" in getattr(module.forward, "__module__", "") for module in trainer.model.modules())
            expect(patched, f"Liger has no kernels for {trainer.model.config.model_type}")


def _compiled_in_training(forward: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Return a layer's forward that is compiled only in train mode.

    Past its limit of graphs, torch runs a layer eagerly, in more memory. Generating would use them all up.
    """
    compiled = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(torch.compile(forward, dynamic=dynamic))

    def by_mode(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if layer.training:
            return compiled(layer, *args, **kwargs)
        return forward(layer, *args, **kwargs)

    vars(by_mode)["eager"] = forward
    return by_mode


def _compile_parts(layer: nn.Module, is_wanted: bool) -> None:
    """Compile a layer's attention, MLP and norms for any number of tokens, or undo that.

    Packed attention breaks the graph. Under a checkpoint, torch would then give up on all of a layer that it compiles.
    """
    for part in filter(is_patchable, layer.children()):
        forward = part.forward.__func__
        eager = getattr(forward, "eager", forward)  # It may be a patch too, such as the tiled MLP.
        if is_wanted and next(part.parameters(), None) is not None:
            patch(part, _compiled_in_training(eager, dynamic=True))
        elif eager is not forward:
            patch(part, None if eager is type(part).forward else eager)


class Compile(Applier):
    checks_tuning = True
    sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        """Layers of one class share their code, so they share its compiled graphs."""
        wanted = builder.candidate.compile
        # The chunked loss keeps the model's own forward from being compiled, so there the layers are.
        is_regional = wanted == "regional" or (wanted and builder.candidate.loss == "chunked")
        is_flat = builder.candidate.batching == "flat"
        for layer in find_layers(model):
            patch(layer, _compiled_in_training(type(layer).forward) if is_regional and not is_flat else None)
            _compile_parts(layer, is_wanted=is_regional and is_flat)

    def watch(self, builder: Builder, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """Run eagerly, since compiled code would trace through the checks' hooks."""
        return torch.compiler.set_stance("force_eager") if builder.candidate.compile else contextlib.nullcontext()

    def verify_step(self, builder: Builder, trainer: Trainer) -> None:
        if builder.candidate.compile:
            expect(torch._dynamo.utils.counters["stats"]["unique_graphs"], "torch.compile compiled nothing")
