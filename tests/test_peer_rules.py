"""The re-implemented tuners pick what their published rules pick, and the benchmark scores them fairly."""

from collections import Counter

import pytest
from peer_rules import RULES, academic_pretraining, composer, divisor_at_most, ludwig, mean_against_best, worst_ratio
from workloads import CASES, budget_between


def faster_when_larger(size: int) -> float:
    return 1 + 1 / size


@pytest.mark.parametrize(("size", "batch", "expected"), [(7, 32, 4), (8, 24, 8), (11, 24, 8), (6, 7, 1), (64, 4, 4)])
def test_a_pick_is_rounded_down_to_a_divisor(size, batch, expected):
    assert divisor_at_most(size, batch) == expected


def test_ludwig_stops_at_the_first_drop_though_a_larger_size_is_faster():
    assert ludwig(16, lambda _: True, {1: 4.0, 2: 3.0, 4: 3.5, 8: 1.0, 16: 1.0}.__getitem__) == 2


def test_ludwig_stops_before_running_out():
    assert ludwig(32, lambda size: size <= 5, faster_when_larger) == 4


def test_composer_halves_from_the_whole_batch():
    assert composer(24, lambda size: size <= 11, faster_when_larger) == 6


def test_academic_pretraining_takes_the_largest_power_of_two_even_if_slower():
    assert academic_pretraining(32, lambda size: size <= 11, float) == 8


@pytest.mark.parametrize("rule", RULES.values())
def test_a_rule_finds_nothing_where_nothing_fits(rule):
    assert rule(8, lambda _: False, faster_when_larger) is None


@pytest.mark.parametrize("rule", RULES.values())
@pytest.mark.parametrize("batch", [1, 4, 7, 24])
def test_a_rule_keeps_the_effective_batch_and_the_limit(rule, batch):
    for limit in range(1, batch + 1):
        pick = rule(batch, limit.__ge__, faster_when_larger)
        assert pick <= limit
        assert batch % pick == 0


def test_scores_are_against_the_best_peer_and_skip_workloads_that_no_peer_trains():
    ratios = [[2.0, 3.0], [9.0, 0.5], [8.0], []]
    assert worst_ratio(ratios) == 0.5
    assert mean_against_best(ratios) == pytest.approx(2.0)
    assert worst_ratio([[]]) is None
    assert mean_against_best([[]]) is None


def test_a_winner_that_does_not_train_is_not_averaged_away():
    assert mean_against_best([[0.0], [4.0]]) == 0


def test_only_a_loose_budget_holds_micro_batch_1_without_checkpointing():
    assert [budget_between(100, 160, tightness) for tightness in ("tight", "medium", "loose")] == [120, 140, 250]


@pytest.mark.parametrize("device", CASES)
def test_each_device_has_two_workloads_of_each_tightness_and_one_with_prompts(device):
    kinds = Counter("prompts" if case.prompt else case.tightness for case in CASES[device])
    assert kinds == {"tight": 2, "medium": 2, "loose": 2, "prompts": 1}
