"""Keeping one rank's OOM from the others: no gradient is reduced until every rank has finished its passes.

Ranks meet in the job's key-value store, which takes no memory of the device, and can also tell of a rank's failure.
The price is that reducing never overlaps with backward, even in a step with no OOM. A user's own `training_step` gets
the average wherever DDP would have given it, and from then on that step cannot run again.
"""

import collections
import contextlib
import datetime
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from autofit.devices.ranks import RoomToReduce, new_job_store
from autofit.step.recovery.rewind import Buffers

_BUCKET_ELEMENTS = 2**20
_ENDED = b"ended"


class AnotherRankFailed(Exception):
    """Its error is in the store."""


class Ending(NamedTuple):
    """What the rank that failed leaves for the others."""

    error: str
    finished_steps: int
    checkpoint: str | None


class Meeting:
    """One for each `train()`, on every rank."""

    def __init__(self, timeout_seconds: float) -> None:
        self._store = new_job_store()
        self._timeout = datetime.timedelta(seconds=timeout_seconds)
        self._round = 0

    def exchange(self, numbers: np.ndarray) -> np.ndarray:
        """Wait for all the ranks, and return a line of numbers from each."""
        store = self._store
        store.append(f"numbers/{self._round}", numbers.tobytes())
        if store.add(f"arrived/{self._round}", 1) == distributed.get_world_size():
            store.set(f"over/{self._round}", b"met")
            for name in ("numbers", "arrived", "over"):  # Every rank has read the last round's.
                store.delete_key(f"{name}/{self._round - 1}")
        store.wait([f"over/{self._round}"], self._timeout)
        if store.get(f"over/{self._round}") == _ENDED:
            raise AnotherRankFailed
        lines = np.frombuffer(store.get(f"numbers/{self._round}"), numbers.dtype).reshape(-1, len(numbers))
        self._round += 1
        return lines

    def is_first_to_fail(self) -> bool:
        return self._store.add("failed", 1) == 1

    def end(self, ending: Ending) -> None:
        """Tell the others, and release those that wait for this rank."""
        self._store.set("ending", json.dumps(ending))
        self._store.set(f"over/{self._round}", _ENDED)

    def ending(self, *, waits: bool = False) -> Ending | None:
        try:
            if waits:
                self._store.wait(["ending"], self._timeout)
            return Ending(*json.loads(self._store.get("ending"))) if self._store.check(["ending"]) else None
        except distributed.DistError:  # The store has gone with the rank that held it.
            return None


def deferrable_ddp(model: nn.Module) -> DistributedDataParallel | None:
    """Return the model's DDP wrapper, if all that it does with gradients is to average them."""
    ddp: Any = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel):
        return None
    is_plain = not (ddp._comm_hooks or ddp.static_graph or ddp.gradient_as_bucket_view)
    return ddp if is_plain and ddp.process_group.size() == distributed.get_world_size() else None


class DeferredReduction:
    """Does DDP's work after a step's passes, which all run under its `no_sync`."""

    def __init__(self, ddp: DistributedDataParallel, meeting: Meeting, buffers: Buffers) -> None:
        self.ddp = ddp
        self._meeting = meeting
        self._buffers = buffers
        named = ddp.module.named_parameters()
        self._weights = [weight for name, weight in named if name not in ddp.parameters_to_ignore]
        elements: collections.Counter[tuple[torch.dtype, torch.device]] = collections.Counter()
        for weight in self._weights:
            if weight.requires_grad and weight.numel() <= _BUCKET_ELEMENTS // 4:
                elements[weight.dtype, weight.device] += weight.numel()
        # Taken now, since no rank may run out of memory once the others have begun to reduce.
        self._buckets = {
            (dtype, device): torch.empty(min(count, _BUCKET_ELEMENTS), dtype=dtype, device=device)
            for (dtype, device), count in elements.items()
        }
        self._room_to_reduce = RoomToReduce(self._weights[0].device)

    def begin_step(self) -> None:
        """Send the first rank's buffers now. DDP would in the first forward pass, again in each attempt at that."""
        self._room_to_reduce.take()
        self.ddp.require_forward_param_sync = False
        for buffer in self._buffers.current() if self.ddp.broadcast_buffers else ():
            distributed.broadcast(buffer, src=0)

    @contextlib.contextmanager
    def wherever_ddp_would(self, reduce: Callable[[], None]) -> Iterator[None]:
        """Call `reduce` after each backward pass in which DDP would have reduced, for code that reads the gradient."""
        own_forward = self.ddp.forward
        own_backward = torch.autograd.backward
        is_owed = False

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_owed
            is_owed |= self.ddp.require_backward_grad_sync and torch.is_grad_enabled()
            with self.ddp.no_sync():
                return own_forward(*args, **kwargs)

        def backward(*args: Any, **kwargs: Any) -> None:
            nonlocal is_owed
            reduces, is_owed = is_owed, False  # First, since reentrant checkpointing calls this from inside.
            own_backward(*args, **kwargs)
            if reduces:
                reduce()

        with mock.patch.object(self.ddp, "forward", forward), mock.patch.object(torch.autograd, "backward", backward):
            yield

    def reduce(self, recoveries: int) -> int:
        """Wait for every rank, and average the gradients. Return all the ranks' recoveries together."""
        has_gradient = [weight.grad is not None for weight in self._weights]
        lines = self._meeting.exchange(np.array([recoveries, *has_gradient], np.int32))
        self._room_to_reduce.give_up()
        small: dict[tuple[torch.dtype, torch.device], list[Tensor]] = collections.defaultdict(list)
        for weight in itertools.compress(self._weights, lines[:, 1:].sum(axis=0)):
            if weight.grad is None:  # Only other ranks have used it.
                weight.grad = torch.zeros_like(weight)
            kind = (weight.dtype, weight.device)
            if kind in self._buckets and weight.numel() <= len(self._buckets[kind]) and not weight.grad.is_sparse:
                small[kind].append(weight.grad)
            else:
                _average(weight.grad)
        for kind, gradients in small.items():
            _average_in_bucket(gradients, self._buckets[kind])
        return int(lines[:, 0].sum())


def _average(tensor: Tensor) -> None:
    tensor.div_(distributed.get_world_size())  # First, as DDP does, so that half precision does not overflow.
    distributed.distributed_c10d.all_reduce(tensor)  # By this name, a step's record of collectives keeps no copy.


def _average_in_bucket(gradients: list[Tensor], bucket: Tensor) -> None:
    """Average many small tensors, as many at once as the bucket holds."""
    while gradients:
        count = int(np.searchsorted(np.cumsum([each.numel() for each in gradients]), len(bucket), "right"))
        together, gradients = gradients[:count], gradients[count:]
        sizes = [each.numel() for each in together]
        filled = bucket[: sum(sizes)]
        places = [place.view_as(each) for place, each in zip(filled.split(sizes), together, strict=True)]
        torch._foreach_copy_(places, together)
        _average(filled)
        torch._foreach_copy_(together, places)
