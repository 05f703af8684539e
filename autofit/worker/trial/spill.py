"""Measuring a paged optimizer whose state is allowed to leave the card, without ever making it leave.

Asking for more managed memory than the card has free can hang it. So in such a trial all tensors of one shape
share one pair of paged buffers. The kernels and torch's own memory are those of the real run; paging is not.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from autofit.spec.knobs import Candidate
from autofit.spec.optimizers import SMALLEST_PAGED
from autofit.techniques.lisa import unwrap_optimizer


class SharedPagedState(TrainerCallback):
    def __init__(self, model: nn.Module, candidate: Candidate) -> None:
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        distinct: set[tuple[torch.Size, int]] = set()
        for weight in model.parameters():
            if weight.requires_grad and weight.numel() >= SMALLEST_PAGED:
                # Trainer keeps the embeddings' state in 32 bits.
                is_8bit = candidate.optimizer.bits == 8 and weight not in embeddings
                distinct.add((weight.shape, 1 if is_8bit else 4))
        # Each shape has two buffers, for the first moment and the second.
        self.paged_bytes = sum(2 * shape.numel() * entry_bytes for shape, entry_bytes in distinct)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        optimizer = unwrap_optimizer(parts["optimizer"])
        allocate = optimizer.get_state_buffer
        pairs: dict[tuple[torch.Size, torch.dtype], Iterator[torch.Tensor]] = {}

        def get_state_buffer(parameter: nn.Parameter, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            if parameter.numel() < SMALLEST_PAGED:
                return allocate(parameter, dtype=dtype)
            key = parameter.shape, dtype
            if key not in pairs:  # Each tensor asks twice: for the first moment, then the second.
                pairs[key] = itertools.cycle([allocate(parameter, dtype=dtype) for _ in range(2)])
            return next(pairs[key])

        optimizer.get_state_buffer = get_state_buffer
