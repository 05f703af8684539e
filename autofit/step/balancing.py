"""Dealing a step's rows out to DDP's ranks anew, so that none waits for the one that drew the long rows.

DDP averages the ranks' gradients. So a row may run on any rank, if the micro-batches of all of them form one pool.
The exchange comes before the step's first pass, and a rank that repeats the step after an OOM keeps what it got.
Every rank receives all of the step's tokens, so the exchange costs more as the ranks grow in number. It gains most
where a rank has few rows in a step, and their lengths have a long tail.
"""

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

from autofit.step.grouping import Grouper
from autofit.step.modalities import media_in
from autofit.step.regrouping import Row, is_constant, on_host
from autofit.step.row_sizes import RowSizes
from autofit.step.splitting import Share, Splitter

_DEALS = 3
"""How many `deals` returns."""
_HALVINGS = 20


class RankBalancer:
    def __init__(self, most_rows: int, device: torch.device) -> None:
        """`most_rows` is the most that a rank may get, which is the most in any pass that was confirmed to fit."""
        self._most_rows = most_rows
        self._device = device
        self.has_moved_rows = False

    def share_of(self, batches: Sequence[Any], splitter: Splitter | None, weight: Hashable | None) -> Share | None:
        """Return the rows that this rank runs in place of its micro-batches, or None if every rank keeps its own.

        Every rank must call this in every step. `weight` is equal on two ranks only if their losses weigh a row alike,
        and is None if this rank's rows must stay.
        """
        offer = None
        if weight is not None and batches and all(map(_can_travel, batches)):
            offer = weight, [_for_sending(batch) for batch in on_host(batches)]
        offers: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(offers, offer)
        if any(each is None for each in offers) or len({weight for weight, _ in offers}) > 1:
            return None

        assert splitter is not None and splitter.batcher is not None
        batcher = splitter.batcher
        batch_type = type(batches[0])
        rows = batcher.rows_of([batch_type(_received(batch)) for _, theirs in offers for batch in theirs])
        if not rows:
            self._agree(None, [])
            return None
        counts = [sum(len(batch["input_ids"]) for batch in theirs) // splitter.sequences for _, theirs in offers]
        drawn_by = np.repeat(np.arange(len(offers)), counts)
        sizes = batcher.sizes(rows, shares_prefixes=splitter.shares_prefixes)
        grouper = batcher.grouper
        possible = self.deals(sizes, drawn_by, grouper)

        rank = distributed.get_rank()
        shares = [[rows[place] for place in np.flatnonzero(deal == rank)] for deal in possible]
        own_sizes = [batcher.sizes(share, shares_prefixes=splitter.shares_prefixes) for share in shares]
        best = self._agree(possible, [grouper.cost(grouper.groups(each)) for each in own_sizes])
        if best is None:
            return None
        self.has_moved_rows |= bool((possible[best] != drawn_by).any())
        return Share([_from_own_step(row, len(batches)) for row in shares[best]], drawn=counts[rank])

    def deals(self, sizes: RowSizes, drawn_by: np.ndarray, grouper: Grouper) -> list[np.ndarray]:
        """Return some ways to deal the rows, each as a rank for every row. The first leaves them where they were drawn.

        Each rank gets at least one row, since it must take part in DDP's backward pass.
        """
        drawn = np.bincount(drawn_by)
        limits = {"ranks": len(drawn), "most_rows": max(self._most_rows, int(drawn.max()))}
        order = sorted(range(len(sizes)), key=lambda row: -sizes.lengths[row])
        if sizes.shares_prefixes:
            order = sizes.by_beginning(order)
        alone, added = grouper.row_costs(sizes, order)
        in_order = np.empty((2, len(order)), int)
        in_order[:, order] = _each_to_the_least_loaded(alone, **limits), _cut_in_order(alone, added, **limits)
        return [drawn_by, *in_order]

    def _agree(self, possible: list[np.ndarray] | None, own_costs: list[float]) -> int | None:
        """Return which deal the slowest rank finishes soonest, or None unless all ranks have found the same deals."""
        costs = np.full(_DEALS, math.inf)
        costs[: len(own_costs)] = own_costs
        checksum = zlib.crc32(np.stack(possible).tobytes()) if possible else -1
        shared = torch.tensor([*costs, checksum, -checksum], dtype=torch.float64, device=self._device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        *slowest, highest, negated_lowest = shared.tolist()
        if highest != -negated_lowest or math.isinf(min(slowest)):
            return None
        return slowest.index(min(slowest))


def _each_to_the_least_loaded(costs: np.ndarray, *, ranks: int, most_rows: int) -> np.ndarray:
    """Give each row, the costliest first, to the rank that has the least work so far."""
    deal = np.zeros(len(costs), int)
    loads = np.zeros(ranks)
    counts = np.zeros(ranks, int)
    for number, row in enumerate(np.argsort(-costs, kind="stable")):
        rank = number if number < ranks else int(np.where(counts < most_rows, loads, math.inf).argmin())
        deal[row] = rank
        loads[rank] += costs[row]
        counts[rank] += 1
    return deal


def _cut_in_order(alone: np.ndarray, added: np.ndarray, *, ranks: int, most_rows: int) -> np.ndarray:
    """Keep neighbours on one rank, where they need little padding or share a beginning. Bisect for the least load.

    A rank's first row costs what it does `alone`, and each later one what it has `added`.
    """
    count = len(alone)
    added_so_far = added.cumsum()

    def counts_under(load: float) -> list[int]:
        counts = []
        start = 0
        for ranks_after in reversed(range(ranks)):
            end = int(added_so_far.searchsorted(load - alone[start] + added_so_far[start], "right"))
            end = min(max(end, start + 1), start + most_rows, count - ranks_after)
            counts.append(end - start)
            start = end
        return counts

    too_little = 0.0
    enough = 2 * float(alone.sum()) + 1
    for _ in range(_HALVINGS):
        load = (too_little + enough) / 2
        if sum(counts_under(load)) == count:
            enough = load
        else:
            too_little = load
    return np.repeat(np.arange(ranks), counts_under(enough))


def _can_travel(batch: Any) -> bool:
    """Whether the batch is tokens with plain values beside them. A tensor in a list would stay on its own device."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")) or media_in(batch):
        return False
    return all(torch.is_tensor(value) or all(map(is_constant, tree_leaves(value))) for value in batch.values())


def _for_sending(batch: dict[str, Any]) -> dict[str, Any]:
    """An array is pickled many times faster than a tensor, and without the memory that it is a view of."""
    sent = dict(batch)
    for name, value in batch.items():
        if torch.is_tensor(value):
            sent[name] = value.clone() if value.is_floating_point() else value.numpy()  # numpy has no bf16.
    return sent


def _received(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


def _from_own_step(row: Row, batch_count: int) -> Row:
    """Number a row's micro-batch within its own rank's step. TRL logs one value for all ranks' of each number."""
    return row if row.source is None else row._replace(source=row.source % batch_count)
