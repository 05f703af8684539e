"""NEFTune scales its noise by the batch's width, which regrouping changes: a flat pass would get a fraction of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autofit.hf.trainer import neftune_paused


@contextlib.contextmanager
def noise_as_at(widths: Tensor, embeddings: nn.Module) -> Iterator[None]:
    """`widths` has, for each token of the pass, the width of the batch that its row came in."""

    def add_noise(_: nn.Module, __: object, output: Tensor) -> Tensor:
        own = widths.to(output.device)[..., None] if widths.shape == output.shape[:2] else output.shape[1]
        scale = torch.as_tensor(alpha / (own * output.shape[2]) ** 0.5, dtype=output.dtype)
        return output + torch.empty_like(output).uniform_(-1, 1).mul_(scale)

    with neftune_paused(embeddings) as alpha, embeddings.register_forward_hook(add_noise):
        yield
