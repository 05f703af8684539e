"""Under FSDP every pass is a collective, so a step is split only if all the ranks would split it alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from autofit.step.splitting import Splitter


def ranks_split_alike(splitter: Splitter, pools: Sequence[list[Any]], device: torch.device) -> bool:
    """They differ where one has a batch that cannot be cut, or rows with no label. Call it on every rank."""
    passes = tuple(len(splitter.passes(pool)) if pool else 0 for pool in pools)
    pattern = hash(passes) % 2**62
    extremes = torch.tensor([pattern, -pattern], device=device)
    distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
    largest, smallest_negated = extremes.tolist()
    return bool(largest == -smallest_negated)
