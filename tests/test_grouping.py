"""Cutting a step's rows into groups."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofit.spec.dynamic_batching import DynamicBatching
from autofit.step.grouping import Grouper, fixed_groups, work_of


@st.composite
def batchings(draw):
    tokens = sorted(draw(st.sets(st.integers(4, 600), min_size=1, max_size=4)))
    constants = {"floor_tokens": draw(st.floats(0, 500)), "overlap": draw(st.sampled_from([1, 4])), "layer_cost": 0.05}
    return DynamicBatching(
        budgets=list(zip((0, 2, 4, 6), tokens, strict=False)), safest_depth=8, longest=200, **constants
    )


def size(rows, lengths, is_flat):
    own = [lengths[row] for row in rows]
    return sum(own) if is_flat else len(own) * max(own)


@given(batchings(), st.lists(st.integers(1, 240), min_size=1, max_size=40), st.booleans(), st.integers(2, 700))
def test_every_row_is_used_once_and_no_group_is_over_its_budget(batching, lengths, is_flat, micro_tokens):
    grouper = Grouper(batching, is_flat, micro_tokens)
    groups = grouper.groups(lengths)
    assert sorted(row for group in groups for row in group.rows) == list(range(len(lengths)))
    for rows, _, depth in groups:
        tokens, is_measured = size(rows, lengths, is_flat), max(lengths[row] for row in rows) <= 200
        enough = [each for each, most in batching.budgets if tokens <= most and is_measured]
        assert depth == min(enough, default=8)
        assert len(rows) == 1 or (enough and tokens <= micro_tokens)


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
    groups = Grouper(batching, False, 10**6).groups(lengths)
    assert sum(cost([lengths[row] for row in group.rows]) for group in groups) == pytest.approx(least)


def test_flat_groups_fill_the_gaps_that_long_rows_leave():
    batching = DynamicBatching(budgets=[(0, 100)], safest_depth=0, longest=100, floor_tokens=50)
    assert [group.tokens for group in Grouper(batching, True, 100).groups([70, 60, 40, 30])] == [100, 100]


def test_the_work_of_a_fixed_split():
    work = work_of([fixed_groups([10, 30, 20, 20], 2, depth=1)], [[10, 30, 20, 20]], layers=4)
    assert (work.padding, work.micro_batches, work.recomputed) == pytest.approx((0.2, 2, 0.25))
    assert [(each.lengths, each.tokens) for each in work.example] == [((10, 30), 60), ((20, 20), 40)]
