"""Putting a rung on a trainer's models, for the length of one pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import nn

from autofit.hf.checkpointing import layer_checkpointed
from autofit.models.backbones import find_backbones
from autofit.models.layers import find_layers, find_tower_layers
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.step.recovery.ladder import Rung
from autofit.techniques.gradient_caching import run_in_groups
from autofit.techniques.recompute import NON_REENTRANT, offloading_checkpoint

Around = Callable[[Callable[[Rung], Any]], Any]
"""Is given a function that runs a backbone's call at any rung, and returns what that returned."""


class RungSetter:
    def __init__(self, models: Sequence[nn.Module], trained: nn.Module, *, offloads: bool) -> None:
        """`models` has the one that is `trained`, and any reference or teacher. `offloads` is the winner's knob."""
        self._models = models
        self._trained = trained
        self._offloads = offloads

    @contextlib.contextmanager
    def checkpointing(self, rung: Rung) -> Iterator[None]:
        """Checkpoint the rung's layers, and leave the others as they are."""
        with contextlib.ExitStack() as stack:
            function = offloading_checkpoint if rung.offload or self._offloads else NON_REENTRANT
            for layer in self._layers_at(rung.depth) if rung.depth else ():
                stack.enter_context(layer_checkpointed(layer, function))
            yield

    @contextlib.contextmanager
    def backbones_run_by(self, around: Around) -> Iterator[None]:
        """Hand each call of a backbone to `around`, which chooses its rung, and may try another."""
        before = {backbone: vars(backbone).get("forward") for backbone in self._backbones}
        for backbone, patched in before.items():
            vars(backbone)["forward"] = MethodType(self._forward_of(backbone, patched, around), backbone)
        try:
            yield
        finally:
            for backbone, patched in before.items():
                del vars(backbone)["forward"]
                if patched is not None:
                    vars(backbone)["forward"] = patched

    def _forward_of(self, backbone: nn.Module, patched: Any, around: Around) -> Callable[..., Any]:
        @functools.wraps(type(backbone).forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module is not backbone:  # The step has made a copy of the model.
                return type(module).forward(module, *args, **kwargs)

            def run(rung: Rung) -> Any:
                with self.checkpointing(rung):
                    if rung.caching and not kwargs.get("use_cache"):
                        return run_in_groups(module, args, kwargs, rung.caching)
                    return patched(*args, **kwargs) if patched else type(module).forward(module, *args, **kwargs)

            return around(run)

        return forward

    def _layers_at(self, depth: int) -> list[nn.Module]:
        layers, tower_layers = self._layers
        if depth >= len(layers):
            return layers + tower_layers
        already = [layer for layer in layers if layer.gradient_checkpointing]
        others = [layer for layer in layers if not layer.gradient_checkpointing]
        count = max(depth - len(already), 0)
        return [others[index] for index in checkpointed_layers(count, len(others), False)] if count else []

    @functools.cached_property
    def _layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return find_layers(self._trained), find_tower_layers(self._trained)

    @functools.cached_property
    def _backbones(self) -> list[nn.Module]:
        return list(dict.fromkeys(backbone for model in self._models for backbone in find_backbones(model)))
