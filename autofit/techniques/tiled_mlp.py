"""Running each layer's MLP on a part of the sequence at a time, so that one tile's activations exist at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autofit.models.layers import find_mlps
from autofit.models.patching import patch
from autofit.spec.knobs.mlp import TILES
from autofit.techniques.applier import Applier, Builder, expect


class Mlp(Applier):
    checks_tuning = sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        for mlp in find_mlps(model):
            patch(mlp, _tiled_forward if builder.candidate.mlp == "tiled" else None)

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        mlps, lengths = find_mlps(model) if builder.candidate.mlp == "tiled" else [], []
        with contextlib.ExitStack() as hooks:
            for part in (part for mlp in mlps[:1] for part in (mlp, *mlp.children())):
                hooks.enter_context(part.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[-2])))
            yield
        expect(not lengths or min(lengths) < max(lengths) or max(lengths) == 1, "the MLP ran on whole rows")


def _tiled_forward(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    def whole(part: Tensor) -> Any:
        return type(self).forward(self, part.contiguous(), *args, **kwargs)

    if args or kwargs:  # They may be tensors of the whole row.
        return whole(x)
    return torch.cat([checkpoint(whole, tile, use_reentrant=False) for tile in x.chunk(TILES, -2)], -2)
