"""Cutting a step's rows into the micro-batches that cost least, each with the least checkpointing that it can have."""

import bisect
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autofit.spec.dynamic_batching import DynamicBatching, MicroBatch, StepWork

_STEPS_TO_CHOOSE_FROM = 60


class Group(NamedTuple):
    rows: list[int]
    """The rows' places in the step, the longest first."""
    tokens: int
    """The positions that are computed, padding included."""
    depth: int
    """How many layers are checkpointed."""


class Grouper:
    def __init__(self, batching: DynamicBatching, is_flat: bool, micro_tokens: int) -> None:
        self._batching = batching
        self._is_flat = is_flat
        self._budgets = [tokens for _, tokens in batching.budgets]
        self._depths = [*(depth for depth, _ in batching.budgets), batching.safest_depth]
        self._most_tokens = min(micro_tokens, self._budgets[-1])

    def groups(self, lengths: Sequence[int]) -> list[Group]:
        """Return the cheapest groups for rows of these lengths. The largest comes first, which suits an allocator."""
        longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        too_long = [[row] for row in longest_first if lengths[row] > self._batching.longest]
        others = longest_first[len(too_long) :]
        ways = [self._cut_in_order(others, lengths)]
        if self._is_flat:  # With no padding to fear, short rows can fill the gaps that long ones leave.
            sizes = sorted({min(budget, self._most_tokens) for budget in self._budgets})
            ways += [_first_fit(others, lengths, size) for size in sizes]
        groupings = [[self.group(rows, lengths) for rows in (*too_long, *way)] for way in ways]
        return sorted(min(groupings, key=self.cost), key=lambda group: -group.tokens)

    def group(self, rows: list[int], lengths: Sequence[int]) -> Group:
        """Make one group of these rows, with the least checkpointing at which it fits."""
        own = [lengths[row] for row in rows]
        tokens = sum(own) if self._is_flat else len(own) * max(own)
        if max(own) > self._batching.longest:
            return Group(rows, tokens, self._batching.safest_depth)
        return Group(rows, tokens, self._depths[bisect.bisect_left(self._budgets, tokens)])

    def cost(self, groups: Sequence[Group]) -> float:
        """Estimate the groups' time, in units of the time that one token takes."""
        tokens = np.array([group.tokens for group in groups])
        depths = np.array([group.depth for group in groups])
        return float(self._costs(tokens, depths).sum())

    def _costs(self, tokens: np.ndarray, depths: np.ndarray) -> np.ndarray:
        norm = self._batching.overlap
        with_floor = (self._batching.floor_tokens**norm + tokens**norm) ** (1 / norm)
        return with_floor * (1 + self._batching.layer_cost * depths)

    def _cut_in_order(self, order: list[int], lengths: Sequence[int]) -> list[list[int]]:
        """Find the cheapest cuts of rows that are sorted longest first, by dynamic programming."""
        count = len(order)
        sorted_lengths = np.array([lengths[row] for row in order])
        tokens_before = np.cumsum([0, *sorted_lengths])
        sizes = np.arange(1, count + 1)
        depths = np.array(self._depths)
        least_cost = np.zeros(count + 1)  # The least that all the rows from this one on can cost.
        best_end = [0] * count  # Where the group that starts at this row then ends.
        for start in reversed(range(count)):
            # The tokens of a group that starts here, for each number of rows that it may have.
            if self._is_flat:
                tokens = tokens_before[start + 1 :] - tokens_before[start]
            else:
                tokens = sorted_lengths[start] * sizes[: count - start]
            most_rows = max(int(tokens.searchsorted(self._most_tokens, "right")), 1)
            tokens = tokens[:most_rows]
            costs = self._costs(tokens, depths[np.searchsorted(self._budgets, tokens)])
            costs += least_cost[start + 1 : start + 1 + most_rows]
            least_cost[start] = costs.min()
            best_end[start] = start + 1 + int(costs.argmin())

        groups = []
        start = 0
        while start < count:
            groups.append(order[start : best_end[start]])
            start = best_end[start]
        return groups


def _first_fit(order: list[int], lengths: Sequence[int], size: int) -> list[list[int]]:
    """Put each row in the first group that has room for it, of `size` tokens."""
    groups: dict[int, list[int]] = {}
    room = np.full(len(order), size)
    for row in order:
        place = int((room >= lengths[row]).argmax()) if lengths[row] <= size else len(groups)
        groups.setdefault(place, []).append(row)
        room[place] -= lengths[row]
    return list(groups.values())


def fixed_groups(lengths: Sequence[int], micro_batch: int, depth: int) -> list[Group]:
    """Return the groups of a fixed split: so many rows at a time, in the sampler's order."""
    groups = []
    for start in range(0, len(lengths), micro_batch):
        rows = list(range(start, min(start + micro_batch, len(lengths))))
        groups.append(Group(rows, len(rows) * max(lengths[row] for row in rows), depth))
    return groups


def work_of(steps: Sequence[Sequence[Group]], lengths: Sequence[Sequence[int]], layers: int) -> StepWork:
    """Sum up where these steps' time goes. `lengths` has each step's rows, without padding."""
    groups = [group for step in steps for group in step]
    tokens = sum(group.tokens for group in groups)
    recomputed = sum(group.tokens * group.depth for group in groups) / (tokens * max(layers, 1))
    example = tuple(
        MicroBatch(lengths=tuple(lengths[0][row] for row in group.rows), tokens=group.tokens, depth=group.depth)
        for group in steps[0]
    )
    padding = 1 - sum(map(sum, lengths)) / tokens
    return StepWork(padding=padding, micro_batches=len(groups) / len(steps), recomputed=recomputed, example=example)


def typical_steps(lengths: Sequence[int], batch: int, micro_batch: int) -> list[list[int]]:
    """Draw random steps, as places in `lengths`. First come those nearest to the mean in tokens and in padding."""
    draw = random.Random(0)
    steps = [draw.choices(range(len(lengths)), k=batch) for _ in range(_STEPS_TO_CHOOSE_FROM)]
    drawn = np.array(lengths)[np.array(steps)].reshape(len(steps), -1, micro_batch)
    tokens = drawn.sum((1, 2))
    padded_widths = drawn.max(2).sum(1)
    attention = (drawn**2).sum((1, 2))
    sizes = np.stack([tokens, padded_widths, attention], 1)
    distances = np.abs(sizes / sizes.mean(0) - 1).sum(1)
    return [steps[index] for index in distances.argsort(kind="stable")]
