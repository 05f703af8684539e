"""What the ranks of a group must agree on. With one process, each of these changes nothing."""

import contextlib
import mmap
import secrets
from typing import Any

import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

from autofit.devices.types import type_of

_GLOO_BUFFER_BYTES = 5 * 2**19
"""Its ring takes two segments of 1 MiB for each reduction, and a thread's heap grows by a little more."""


class RoomToReduce:
    """Holds back the memory that gloo takes in the middle of a reduction. NCCL keeps its buffers."""

    def __init__(self, device: torch.device) -> None:
        self._is_needed = not type_of(device.type).has_own_memory
        self._held: mmap.mmap | None = None

    def take(self) -> None:
        if self._is_needed and self._held is None:
            with contextlib.suppress(OSError):  # Not a tensor, which would leave only a hole in this thread's heap.
                self._held = mmap.mmap(-1, _GLOO_BUFFER_BYTES, access=mmap.ACCESS_COPY)

    def give_up(self) -> None:
        self._held = None


class _RefusingCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise RuntimeError(f"{operator} needs the other ranks")
        return operator(*args, **kwargs or {})


def without_collectives() -> contextlib.AbstractContextManager[object]:
    """Make a collective raise, in code that only this rank runs. It would wait for the others until its timeout."""
    return _RefusingCollectives() if is_in_a_group() else contextlib.nullcontext()


def is_in_a_group() -> bool:
    """Return whether this process has joined a process group, even one of its own alone."""
    return distributed.is_available() and distributed.is_initialized()


def rank_count() -> int:
    return distributed.get_world_size() if is_in_a_group() else 1


def job_store(name: str) -> "distributed.Store":
    """Return a part of the job's key-value store. torchrun keeps what is in it when it restarts the ranks."""
    return distributed.PrefixStore(f"autofit/{name}", distributed.distributed_c10d._get_default_store())


def new_job_store() -> "distributed.Store":
    """Return a part of the job's store that nothing has used. This is a collective.

    torchrun's count of restarts cannot name it, since each node counts only its own failures.
    """
    name = [secrets.token_hex(8)]
    distributed.broadcast_object_list(name, src=0)
    return job_store(name[0])


def backend_for_trials() -> str:
    """Return this job's backend. Only MPI's own launcher can start a group of MPI's."""
    backend = str(distributed.get_backend())
    return {"mpi": "gloo", "undefined": distributed.get_backend_config()}.get(backend, backend)


def largest_of_all_ranks(value: float, device: str) -> float:
    """Return the largest value that any rank has.

    Ranks that decided by their own times or peaks would take different steps, and wait for each other forever.
    """
    if rank_count() == 1:
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return float(shared)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_bytes(tensor: torch.Tensor) -> int:
    """Return the bytes that this rank holds of a tensor, which may be sharded."""
    return int(getattr(tensor, "_local_tensor", tensor).nbytes)
