"""What the ranks of a group must agree on. With one process, each of these changes nothing."""

import torch
from torch import distributed


def rank_count() -> int:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return 1


def largest_of_all_ranks(value: float, device: str) -> float:
    """Return the largest value that any rank has.

    Ranks that decided by their own times or peaks would take different steps, and wait for each other forever.
    """
    if rank_count() == 1:
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return float(shared)


def local_bytes(tensor: torch.Tensor) -> int:
    """Return the bytes that this rank holds of a tensor, which may be sharded."""
    return int(getattr(tensor, "_local_tensor", tensor).nbytes)
