"""The frontier, and the questions that a finished run answers."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit import AutofitError, Result
from autofit.records.run import Run
from autofit.records.trial import Trial

MIB = 2**20
METHODS = ("full", "lora", "qlora")


def trial(mib, speed, *, outcome="fits", confirmed=False, evidence="measured", reserved=0, **knobs):
    return Trial(
        knobs={"method": "full", "micro_batch": 1, "accumulation": 8, "checkpointing": "none", **knobs},
        outcome=outcome,
        confirmed=confirmed,
        evidence=evidence,
        peak_allocated_bytes=mib * MIB,
        peak_bytes=(mib + reserved) * MIB,
        tokens_per_second=speed,
    )


def result_of(*trials):
    run = Run(
        budget_bytes=950 * MIB,
        memory_bytes=1000 * MIB,
        workload={"model": "small", "seq": 16, "effective_batch": 8, "task": "causal-lm"},
        environment={"device": "cpu"},
        layers=8,
        trials=trials,
        best=next((each for each in trials if each.confirmed), None),
    )
    return Result(run, Path("run"))


# Few distinct values, so that ties and repeated candidates are common.
TRIALS = st.builds(
    trial,
    mib=st.integers(1, 6),
    speed=st.integers(1, 6),
    reserved=st.integers(0, 3),
    outcome=st.sampled_from(["fits"] * 6 + ["oom", "over_budget"]),
    confirmed=st.sampled_from([False, False, False, True]),
    method=st.sampled_from(METHODS),
    micro_batch=st.integers(1, 5),
)


def brute_force(trials, method):
    def counts(one):
        same = [other for other in trials if other.knobs == one.knobs]
        is_superseded = not one.confirmed and any(other.confirmed for other in same)
        return all(other.outcome == "fits" for other in same) and not is_superseded

    def beats(one, other):
        gains = (other.peak_allocated_bytes - one.peak_allocated_bytes, one.tokens_per_second - other.tokens_per_second)
        return min(gains) >= 0 and max(gains) > 0

    points = [one for one in trials if counts(one) and method in (None, one.knobs["method"])]
    return [one for one in points if not any(beats(other, one) for other in points)]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(TRIALS, max_size=14))
def test_frontier_equals_brute_force_overall_and_for_each_method(trials):
    result = result_of(*trials)
    for method in (None, *METHODS):
        found = result.frontier(method)
        assert sorted(map(id, found)) == sorted(map(id, brute_force(trials, method)))
        memory = [each.peak_allocated_bytes for each in found]
        assert memory == sorted(memory)


def test_frontier_of_a_misspelled_method_is_refused():
    with pytest.raises(AutofitError, match="Did you mean method=lora"):
        result_of().frontier("lorra")


LEAN = trial(300, 60, checkpointing="reentrant", checkpoint_layers="all")
MIDDLE = trial(480, 80, checkpointing="reentrant", checkpoint_layers=4)
PLAIN = trial(800, 90)
SCREEN = trial(700, 120, method="lora", adapter_dtype="fp32")
WINNER = trial(720, 115, method="lora", adapter_dtype="fp32", confirmed=True)
FAILED = trial(990, 150, micro_batch=2, accumulation=4, outcome="over_budget")
RESULT = result_of(LEAN, MIDDLE, PLAIN, SCREEN, FAILED, WINNER)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ({}, WINNER),
        ({"memory": "600MiB"}, MIDDLE),
        ({"memory": "500MiB"}, LEAN),  # 5% of headroom leaves 475.
        ({"memory": "500MiB", "headroom": 0}, MIDDLE),
        ({"memory": "710MiB", "headroom": 0}, MIDDLE),  # The screen would fit, and its confirmation does not.
        ({"memory": "200MiB"}, None),
        ({"method": "full"}, PLAIN),
        ({"prefer": "quality"}, PLAIN),
        ({"checkpoint_layers": "all"}, LEAN),
        ({"checkpoint_layers": 8}, LEAN),
        ({"checkpoint_layers": [4, 8]}, MIDDLE),
        ({"gradient_checkpointing": True}, MIDDLE),
        ({"per_device_train_batch_size": 2}, None),
    ],
)
def test_best_for_answers_from_the_saved_trials(question, expected):
    assert RESULT.best_for(**question) == expected


def test_a_smaller_budget_is_held_against_reserved_memory():
    assert result_of(LEAN, trial(400, 90, reserved=200)).best_for(memory="500MiB") == LEAN


@pytest.mark.parametrize("question", [{"memory": "2GiB"}, {"seq": 512}])
def test_a_question_beyond_the_run_asks_for_a_new_search(question):
    with pytest.raises(AutofitError, match="needs a new search"):
        RESULT.best_for(**question)


def test_best_by_method_gives_the_confirmation_where_there_is_one():
    assert RESULT.best_by_method() == {"full": PLAIN, "lora": WINNER}


@pytest.mark.slow
def test_an_unconfirmed_trial_is_not_built_where_nothing_can_confirm_it():
    with pytest.raises(AutofitError, match="no confirmed setting with that trial's knobs"):
        RESULT.callbacks(trial=PLAIN)


@pytest.mark.slow
def test_the_screen_of_the_winner_counts_as_confirmed():
    assert RESULT.callbacks(trial=SCREEN) == []


@pytest.mark.parametrize(
    ("chosen", "message"),
    [(FAILED, "did not fit"), (trial(1, 1, evidence="predicted"), "prediction"), (0, "not a trial")],
)
def test_only_a_measured_fit_can_be_built(chosen, message):
    with pytest.raises(AutofitError, match=message):
        RESULT.callbacks(trial=chosen)


def changes(*trials):
    effects = result_of(*trials).knob_effects()
    return [tuple(row) for row in effects[["knob", "before", "after"]].itertuples(index=False)]


def test_an_effect_is_the_change_in_speed_and_memory():
    effect = result_of(trial(300, 50, dtype="bf16"), trial(400, 40, dtype="fp32")).knob_effects().iloc[0]
    assert (effect.knob, effect.before, effect.after) == ("dtype", "fp32", "bf16")
    assert (effect.speed_ratio, effect.memory_change_bytes) == (1.25, -100 * MIB)
    assert (effect.trial_before, effect.trial_after) == (2, 1)


def test_micro_batch_and_accumulation_are_one_knob_compared_between_neighbours():
    trials = [trial(size, size, micro_batch=size, accumulation=8 // size) for size in (4, 1, 2)]
    assert changes(*trials) == [("micro_batch", "1", "2"), ("micro_batch", "2", "4")]


def test_a_knob_that_another_brings_along_is_not_a_second_difference():
    assert changes(PLAIN, MIDDLE) == [("checkpointing", "none", "reentrant")]
    assert changes(PLAIN, SCREEN, WINNER) == [("method", "full", "lora")]


@pytest.mark.parametrize(
    "other",
    [
        SCREEN,
        trial(1, 1, checkpointing="non-reentrant", checkpoint_layers=2),
        trial(1, 1, checkpointing="reentrant", checkpoint_layers=2, evidence="predicted"),
        trial(1, 1, checkpointing="reentrant", checkpoint_layers=2, outcome="over_budget"),
    ],
)
def test_two_differences_a_prediction_or_a_failure_show_no_effect(other):
    assert changes(MIDDLE, other) == []
