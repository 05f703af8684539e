"""Running each layer's MLP on a part of the sequence at a time, so that one tile's activations exist at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autofit.models.hooks import has_users_hooks_inside
from autofit.models.layers import find_mlps
from autofit.models.patching import is_patchable, patch
from autofit.spec.knobs.mlp import TILES
from autofit.techniques.applier import Applier, Builder, expect


class Mlp(Applier):
    checks_tuning = True
    sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for mlp in find_mlps(model):
            patch(mlp, _tiled_forward if builder.candidate.mlp == "tiled" else None)

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        mlps = tileable_mlps(model) if builder.candidate.mlp == "tiled" else []
        if not mlps:
            yield
            return
        lengths: list[int] = []

        def see(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            lengths.append(inputs[0].shape[-2])

        with contextlib.ExitStack() as hooks:
            for module in (mlps[0], *mlps[0].children()):
                hooks.enter_context(module.register_forward_pre_hook(see))
            yield
        longest = max(lengths, default=1)
        if longest != 1:  # The MLP itself sees whole rows, and its parts should see less.
            expect(min(lengths) < longest, "the MLP ran on whole rows")


def tileable_mlps(model: nn.Module) -> list[nn.Module]:
    """Return the dense MLPs that have their own forward, and no hook of the user's that would see tiles."""
    return [mlp for mlp in find_mlps(model) if is_patchable(mlp) and not has_users_hooks_inside(mlp)]


def _tiled_forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    def own_forward(tokens: Tensor) -> Any:
        return type(self).forward(self, tokens.contiguous(), *args, **kwargs)

    if args or kwargs or has_users_hooks_inside(self):  # Other arguments may be tensors of the whole row.
        return own_forward(x)
    outputs = [checkpoint(own_forward, tile, use_reentrant=False) for tile in x.chunk(TILES, dim=-2)]
    return torch.cat(outputs, dim=-2)
