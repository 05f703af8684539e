"""Cutting a step's rows into the micro-batches that cost least, each with the least checkpointing that it can have.

A group has rows x width *positions*. Under flat batching the layers compute only its *tokens*, and the other positions
are *spare*: they take a small share of a token's time and memory, above the layers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autofit.spec.dynamic_batching import DynamicBatching, MicroBatch, StepWork
from autofit.step.row_sizes import RowSizes


class Group(NamedTuple):
    rows: list[int]
    """The rows' places in the step, the longest first."""
    tokens: float
    """The positions that the layers compute."""
    depth: int
    """How many layers are checkpointed."""
    spare: float = 0
    padding: float = 0
    """How many of its `tokens` are padding."""


class Grouper:
    def __init__(self, batching: DynamicBatching, is_flat: bool, micro_tokens: int) -> None:
        self._batching = batching
        self._is_flat = is_flat
        self._budgets = np.array([tokens for _, tokens in batching.budgets])
        self._spare_sizes = np.array([batching.spare_size(index) for index in range(len(self._budgets))])
        self._depths = np.array([*(depth for depth, _ in batching.budgets), batching.safest_depth])
        self._most_tokens = min(micro_tokens, self._budgets[-1])

    def groups(self, sizes: RowSizes) -> list[Group]:
        """Return the cheapest groups for these rows. The largest comes first, which suits an allocator."""
        longest_first = sorted(range(len(sizes)), key=lambda row: -sizes.lengths[row])
        too_long = [[row] for row in longest_first if sizes.lengths[row] > self._batching.longest]
        others = longest_first[len(too_long) :]
        ways = [self._cut_in_order(others, sizes)]
        if self._is_flat:  # With little to fear from padding, short rows can fill the gaps that long ones leave.
            ways += [self._first_fit(others, sizes, index) for index in range(len(self._budgets))]
        if self._is_flat and sizes.shares_prefixes:
            ways.append(self._cut_in_order(sizes.by_beginning(others), sizes))
        groupings = [[self.group(rows, sizes) for rows in (*too_long, *way)] for way in ways]
        return sorted(min(groupings, key=self.cost), key=lambda group: -group.tokens)

    def group(self, rows: list[int], sizes: RowSizes) -> Group:
        """Make one group of these rows, with the least checkpointing at which it fits."""
        rows = sorted(rows, key=lambda row: -sizes.lengths[row])
        width = int(sizes.lengths[rows[0]])
        positions = len(rows) * width
        tokens = sizes.distinct(rows) if self._is_flat else positions
        depth = self._batching.safest_depth
        if width <= self._batching.longest:
            depth = int(self._depths[self._first_budgets(np.array([tokens]), np.array([positions - tokens]))[0]])
        padding = 0 if self._is_flat else positions - sizes.real[rows].sum()
        return Group(rows, tokens, depth, spare=positions - tokens, padding=padding)

    def cost(self, groups: Sequence[Group]) -> float:
        """Estimate the groups' time, in units of the time that one token takes."""
        tokens, spare, depths = np.array([(group.tokens, group.spare, group.depth) for group in groups]).T
        return float(self._costs(tokens, spare, depths).sum())

    def row_costs(self, sizes: RowSizes, order: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Estimate what each of these rows costs by itself, and after the one before it, without a pass's floor."""
        lengths = sizes.lengths[list(order)]
        alone = sizes.alone[list(order)] if self._is_flat else lengths
        added = sizes.added(order) if self._is_flat else lengths
        depths = self._depths[self._first_budgets(alone, lengths - alone)]
        per_token = 1 + self._batching.layer_cost * depths
        return alone * per_token, added * per_token

    def _costs(self, tokens: np.ndarray, spare: np.ndarray, depths: np.ndarray) -> np.ndarray:
        batching = self._batching
        work = tokens + batching.spare_cost * spare
        with_floor = (batching.floor_tokens**batching.overlap + work**batching.overlap) ** (1 / batching.overlap)
        return with_floor * (1 + batching.layer_cost * depths)

    def _first_budgets(self, tokens: np.ndarray, spare: np.ndarray) -> np.ndarray:
        """Return the index of the first budget that holds each of these groups, or one past the last."""
        fits = tokens + self._spare_sizes[:, None] * spare <= self._budgets[:, None]
        return np.where(fits.any(axis=0), fits.argmax(axis=0), len(self._budgets))

    def _cut_in_order(self, order: list[int], sizes: RowSizes) -> list[list[int]]:
        """Find the cheapest cuts of rows that stay in this order, by dynamic programming."""
        count = len(order)
        lengths = sizes.lengths[order]
        added_so_far = sizes.added(order).cumsum()
        row_counts = np.arange(1, count + 1)
        least_cost = np.zeros(count + 1)  # The least that all the rows from this one on can cost.
        best_end = [0] * count  # Where the group that starts at this row then ends.
        for start in reversed(range(count)):
            # A group that starts here, with each number of rows that it may have.
            positions = np.maximum.accumulate(lengths[start:]) * row_counts[: count - start]
            tokens = positions
            if self._is_flat:
                tokens = sizes.alone[order[start]] + added_so_far[start:] - added_so_far[start]
            tokens = tokens[: max(int(tokens.searchsorted(self._most_tokens, "right")), 1)]
            spare = positions[: len(tokens)] - tokens
            budgets = self._first_budgets(tokens, spare)
            costs = self._costs(tokens, spare, self._depths[budgets]) + least_cost[start + 1 : start + 1 + len(tokens)]
            costs[1:][budgets[1:] == len(self._budgets)] = math.inf  # Only a lone row may be over every budget.
            least_cost[start] = costs.min()
            best_end[start] = start + 1 + int(costs.argmin())

        groups = []
        start = 0
        while start < count:
            groups.append(order[start : best_end[start]])
            start = best_end[start]
        return groups

    def _first_fit(self, longest_first: list[int], sizes: RowSizes, index: int) -> list[list[int]]:
        """Put each row in the first group that has room for it, under the budget at this index."""
        spare_size = self._spare_sizes[index]
        groups: list[list[int]] = []
        room = np.full(len(longest_first), min(self._budgets[index], self._most_tokens), dtype=float)
        widths = np.zeros(len(longest_first))
        for row in longest_first:
            widths[len(groups)] = sizes.lengths[row]
            needed = sizes.alone[row] + spare_size * (widths[: len(groups) + 1] - sizes.alone[row])
            has_room = needed <= room[: len(groups) + 1]
            place = int(has_room.argmax()) if has_room.any() else len(groups)
            if place == len(groups):
                groups.append([])
            groups[place].append(row)
            room[place] -= needed[place]
        return groups


def fixed_groups(sizes: RowSizes, micro_batch: int, depth: int, widths: Sequence[int] = ()) -> list[Group]:
    """Return the groups of a fixed split: so many rows at a time, in the sampler's order.

    `widths` are the rows' lengths as they were collated, if the collator's padding stays.
    """
    padded = np.array(widths) if widths else sizes.lengths
    groups = []
    for start in range(0, len(sizes), micro_batch):
        rows = list(range(start, min(start + micro_batch, len(sizes))))
        positions = len(rows) * int(padded[rows].max())
        groups.append(Group(rows, positions, depth, padding=positions - sizes.real[rows].sum()))
    return groups


def work_of(steps: Sequence[Sequence[Group]], sizes: Sequence[RowSizes], layers: int) -> StepWork:
    """Sum up where these steps' time goes. `sizes` has each step's rows."""
    groups = [group for step in steps for group in step]
    tokens = sum(group.tokens for group in groups)
    padding = sum(group.padding for group in groups)
    distinct = sum(each.distinct(range(len(each))) for each in sizes)
    example = tuple(
        MicroBatch(
            lengths=tuple(math.ceil(sizes[0].real[row]) for row in group.rows),
            tokens=math.ceil(group.tokens),
            depth=group.depth,
        )
        for group in steps[0]
    )
    return StepWork(
        padding=padding / tokens,
        shared=max(tokens - padding - distinct, 0) / tokens,
        micro_batches=len(groups) / len(steps),
        recomputed=sum(group.tokens * group.depth for group in groups) / (tokens * max(layers, 1)),
        example=example,
    )
