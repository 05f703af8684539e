"""NEFTune scales its noise by the batch's width, which regrouping changes: a flat pass would get a fraction of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autofit.hf.trainer import neftune_paused


@contextlib.contextmanager
def noise_as_at(widths: Tensor, embeddings: nn.Module) -> Iterator[None]:
    """Scale each token's noise by its entry in `widths`: the width of the batch that its row came in."""

    def add_noise(_: nn.Module, __: object, output: Tensor) -> Tensor:
        is_the_input = widths.shape == output.shape[:2]  # A decoder may share the embeddings.
        width = widths.to(output.device)[..., None] if is_the_input else output.shape[1]
        scale = torch.as_tensor(alpha / (width * output.shape[2]) ** 0.5, dtype=output.dtype)
        return output + torch.empty_like(output).uniform_(-1, 1).mul_(scale)

    with neftune_paused(embeddings) as alpha, embeddings.register_forward_hook(add_noise):
        yield
