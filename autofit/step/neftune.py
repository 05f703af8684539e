"""NEFTune scales its noise by the batch's width, which regrouping changes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autofit.hf.trainer import neftune_paused
from autofit.step.regrouping import Row


@contextlib.contextmanager
def noise_as_in_own_batches(rows: Sequence[Row], batch: Any, model: nn.Module) -> Iterator[None]:
    """Scale the noise of each token in a batch of these rows by the width of the batch that its row came in."""
    embeddings = model.get_input_embeddings()
    if not getattr(embeddings, "neftune_noise_alpha", None) or "input_ids" not in batch:
        yield
        return
    shape = batch["input_ids"].shape
    row_widths = torch.tensor([row.width for row in rows])
    widths = row_widths.repeat(shape[0] // len(rows))[:, None].expand(shape[:2])  # A pair is two sequences.

    def add_noise(_: nn.Module, __: object, output: Tensor) -> Tensor:
        is_the_input = widths.shape == output.shape[:2]  # A decoder may share the embeddings.
        width = widths.to(output.device)[..., None] if is_the_input else output.shape[1]
        scale = torch.as_tensor(alpha / (width * output.shape[2]) ** 0.5, dtype=output.dtype)
        return output + torch.empty_like(output).uniform_(-1, 1).mul_(scale)

    with neftune_paused(embeddings) as alpha, embeddings.register_forward_hook(add_noise):
        yield
