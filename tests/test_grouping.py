"""Cutting a step's rows into groups."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofit.spec.dynamic_batching import DynamicBatching
from autofit.step.grouping import Grouper, fixed_groups, work_of
from autofit.step.row_sizes import RowSizes


@st.composite
def batchings(draw):
    tokens = sorted(draw(st.sets(st.integers(4, 600), min_size=1, max_size=4)))
    constants = {"floor_tokens": draw(st.floats(0, 500)), "overlap": draw(st.sampled_from([1, 4])), "layer_cost": 0.05}
    constants["spare_sizes"] = [draw(st.sampled_from([0.0625, 0.25, 1])) for _ in tokens]
    return DynamicBatching(
        budgets=list(zip((0, 2, 4, 6), tokens, strict=False)), safest_depth=8, longest=200, **constants
    )


sequences = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 80)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@given(
    batchings(),
    st.integers(1, 2).flatmap(lambda n: st.lists(st.lists(sequences, min_size=n, max_size=n), min_size=1, max_size=20)),
    st.sampled_from(["sorted", "flat", "shared"]),
    st.integers(2, 700),
)
def test_every_row_is_used_once_and_no_group_is_over_its_budget(batching, rows, kind, micro_tokens):
    lengths = [max(map(len, row)) for row in rows]
    sizes = RowSizes(lengths, [list(map(np.array, row)) for row in rows], shares_prefixes=kind == "shared")
    groups = Grouper(batching, kind != "sorted", micro_tokens).groups(sizes)
    assert sorted(place for group in groups for place in group.rows) == list(range(len(rows)))
    for group in groups:
        own = [sequence for place in group.rows for sequence in rows[place]]
        width, sides = max(map(len, own)), len(rows[0])
        trie = {bytes(sequence[:length]) for sequence in own for length in range(1, len(sequence) + 1)}
        tokens = {"sorted": len(own) * width, "flat": sum(map(len, own)), "shared": len(trie)}[kind] / sides
        # Two pairs may have more in common than their beginnings, and then take less than was counted.
        assert tokens == group.tokens or (kind == "shared" and sides == 2 and tokens < group.tokens)
        spare = len(group.rows) * width - group.tokens
        budgets = zip(batching.budgets, batching.spare_sizes, strict=True)
        enough = [depth for (depth, most), size in budgets if group.tokens + size * spare <= most and width <= 200]
        assert group.depth == min(enough, default=8)
        assert len(group.rows) == 1 or (enough and tokens <= micro_tokens)


@given(batchings(), st.lists(st.integers(1, 200), min_size=1, max_size=7))
def test_no_other_cut_of_the_sorted_rows_is_cheaper(batching, lengths):
    def cost(own):
        tokens = len(own) * max(own)
        depth = min((each for each, most in batching.budgets if tokens <= most), default=None)
        if depth is None and len(own) > 1:
            return float("inf")
        joined = (batching.floor_tokens**batching.overlap + tokens**batching.overlap) ** (1 / batching.overlap)
        return joined * (1 + 0.05 * (8 if depth is None else depth))

    ordered, places = sorted(lengths), range(1, len(lengths))
    cuts = ((0, *each, len(lengths)) for n in range(len(lengths)) for each in itertools.combinations(places, n))
    least = min(sum(cost(ordered[a:b]) for a, b in itertools.pairwise(cut)) for cut in cuts)
    groups = Grouper(batching, False, 10**6).groups(RowSizes(lengths))
    assert sum(cost([lengths[row] for row in group.rows]) for group in groups) == pytest.approx(least)


def test_flat_groups_fill_the_gaps_that_long_rows_leave():
    batching = DynamicBatching(budgets=[(0, 104)], spare_sizes=[0.1], safest_depth=0, longest=100, floor_tokens=50)
    groups = Grouper(batching, True, 104).groups(RowSizes([70, 60, 40, 30]))
    assert [group.tokens for group in groups] == [100, 100]


def test_rows_that_begin_alike_meet_wherever_they_are_in_the_step():
    batching = DynamicBatching(budgets=[(0, 170)], spare_sizes=[0.1], safest_depth=0, longest=120, floor_tokens=5)
    rows = [[np.array([number % 3] * 100 + [10 + number] * (4 + number))] for number in range(9)]
    groups = Grouper(batching, True, 170).groups(RowSizes([len(row[0]) for row in rows], rows, shares_prefixes=True))
    assert sorted(sorted(group.rows) for group in groups) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]


def test_the_work_of_a_fixed_split():
    sizes = RowSizes([10, 30, 20, 20])
    work = work_of([fixed_groups(sizes, 2, depth=1)], [sizes], layers=4)
    assert (work.padding, work.micro_batches, work.recomputed) == pytest.approx((0.2, 2, 0.25))
    assert [(each.lengths, each.tokens) for each in work.example] == [((10, 30), 60), ((20, 20), 40)]
