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
    """Their places in the step, the longest first."""
    tokens: int
    """With padding."""
    depth: int


class Grouper:
    def __init__(self, plan: DynamicBatching, is_flat: bool, micro_tokens: int) -> None:
        self._plan, self._is_flat = plan, is_flat
        self._budgets = [tokens for _, tokens in plan.budgets]
        self._depths = [*(depth for depth, _ in plan.budgets), plan.safest_depth]
        self._most_tokens = min(micro_tokens, self._budgets[-1])

    def groups(self, lengths: Sequence[int]) -> list[Group]:
        """The largest first, which suits an allocator."""
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        alone = [[row] for row in order if lengths[row] > self._plan.longest]
        order = order[len(alone) :]
        ways = [self._cut_in_order(order, lengths)]
        if self._is_flat:  # With no padding to fear, short rows can fill the gaps that long ones leave.
            sizes = sorted({min(budget, self._most_tokens) for budget in self._budgets})
            ways += [_first_fit(order, lengths, size) for size in sizes]
        cheapest = min(([self.group(rows, lengths) for rows in (*alone, *way)] for way in ways), key=self.cost)
        return sorted(cheapest, key=lambda group: -group.tokens)

    def split_into(self, count: int, groups: list[Group], lengths: Sequence[int]) -> list[Group]:
        """At least `count` of them. There must be as many rows."""
        while len(groups) < count:
            largest = max((group for group in groups if len(group.rows) > 1), key=lambda group: group.tokens)
            halves = largest.rows[: len(largest.rows) // 2], largest.rows[len(largest.rows) // 2 :]
            groups = [*(each for each in groups if each is not largest), *(self.group(h, lengths) for h in halves)]
        return groups

    def group(self, rows: list[int], lengths: Sequence[int]) -> Group:
        own = [lengths[row] for row in rows]
        tokens = sum(own) if self._is_flat else len(own) * max(own)
        rung = -1 if max(own) > self._plan.longest else bisect.bisect_left(self._budgets, tokens)
        return Group(rows, tokens, self._depths[rung])

    def cost(self, groups: Sequence[Group]) -> float:
        """In the time that one token takes."""
        return float(self._costs(np.array([g.tokens for g in groups]), np.array([g.depth for g in groups])).sum())

    def _costs(self, tokens: np.ndarray, depths: np.ndarray) -> np.ndarray:
        plan = self._plan
        joined = (plan.floor_tokens**plan.overlap + tokens**plan.overlap) ** (1 / plan.overlap)
        return joined * (1 + plan.layer_cost * depths)

    def _cut_in_order(self, order: list[int], lengths: Sequence[int]) -> list[list[int]]:
        """A dynamic programme: `least[i]` is the cost of the rows from the i-th on."""
        own, depths, budgets = np.array([lengths[row] for row in order]), np.array(self._depths), self._budgets
        totals, counts = np.cumsum([0, *own]), np.arange(1, len(order) + 1)
        least, ends = np.zeros(len(order) + 1), [0] * len(order)
        for start in reversed(range(len(order))):
            tokens = totals[start + 1 :] - totals[start] if self._is_flat else own[start] * counts[: len(own) - start]
            tokens = tokens[: max(int(tokens.searchsorted(self._most_tokens, "right")), 1)]
            costs = self._costs(tokens, depths[np.searchsorted(budgets, tokens)])
            costs += least[start + 1 : start + 1 + len(tokens)]
            least[start], ends[start] = costs.min(), start + 1 + int(costs.argmin())
        start, cuts = 0, []
        while start < len(order):
            cuts.append(order[start : ends[start]])
            start = ends[start]
        return cuts


def _first_fit(order: list[int], lengths: Sequence[int], size: int) -> list[list[int]]:
    bins: dict[int, list[int]] = {}
    room = np.full(len(order), size)
    for row in order:
        place = int((room >= lengths[row]).argmax()) if lengths[row] <= size else len(bins)
        bins.setdefault(place, []).append(row)
        room[place] -= lengths[row]
    return list(bins.values())


def fixed_groups(lengths: Sequence[int], micro_batch: int, depth: int) -> list[Group]:
    """What an unplanned step runs."""
    batches = (list(range(len(lengths))[start : start + micro_batch]) for start in range(0, len(lengths), micro_batch))
    return [Group(rows, len(rows) * max(lengths[row] for row in rows), depth) for rows in batches]


def work_of(steps: Sequence[Sequence[Group]], lengths: Sequence[Sequence[int]], layers: int) -> StepWork:
    """`lengths` are those of each step's rows, without padding."""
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
    """Random steps, as places in `lengths`. First come those nearest to the mean in tokens and in padding."""
    draw = random.Random(0)
    steps = [draw.choices(range(len(lengths)), k=batch) for _ in range(_STEPS_TO_CHOOSE_FROM)]
    own = np.array(lengths)[np.array(steps)].reshape(len(steps), -1, micro_batch)
    sizes = np.stack([own.sum((1, 2)), own.max(2).sum(1), (own**2).sum((1, 2))], 1)
    return [steps[index] for index in np.abs(sizes / sizes.mean(0) - 1).sum(1).argsort(kind="stable")]
