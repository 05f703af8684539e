"""The search against invented cards, where brute force gives the right answer. The workers have their own tests."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from invented_card import InventedTrace
from samplers import NARROW, NO_EXTRAS
from tables import NOISE, WHOLE_LAYERS, Devices, Row, invented_table, replay

from autofit.records.frontier import frontier
from autofit.records.ranking import choose, fold_retimings, tie_width, timing_noise
from autofit.records.study import Study
from autofit.records.trial import Trial
from autofit.searching.choosing.matrices import inverse, product
from autofit.searching.diagnosis import diagnose
from autofit.searching.history import History
from autofit.searching.loop import Search
from autofit.searching.timekeeper import Timekeeper
from autofit.values import GIB

SMALL = NO_EXTRAS | NARROW | {"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "strategy": "lora", "memory": "12GiB"}

cards = st.builds(
    lambda seed, **given: invented_table(seed, **SMALL | given),
    st.integers(0, 10**6),
    seq=st.sampled_from([256, 2048, 16384]),
    batch=st.sampled_from([1, 7, 24]),
    memory=st.sampled_from(["4GiB", "6GiB", "12GiB", "40GiB"]),
    method=st.sampled_from(["lora", "lora,full"]),
)


def run(table, measure=None, history=None):
    """The clock stands still, so no time limit plays a part."""
    space, timekeeper = table.space(), Timekeeper(0, math.inf, clock=lambda: 0.0)
    history = history or History(space)
    return Search(space, table.request.settings, history, measure or Devices(table).measure, timekeeper).run(), history


@pytest.mark.parametrize(("sampler", "examples"), [("guided", 15), ("tpe", 2)])
def test_a_sampler_confirms_a_fit_whenever_there_is_one_and_repeats_nothing(sampler, examples):
    @settings(max_examples=examples)
    @given(cards)
    def holds(table):
        space = table.space()
        replayed = replay(table.with_sampler(sampler), Devices(table, 0.02))
        screens = [trial.candidate for trial in replayed.history if trial.kind == "screen"]
        assert len(set(screens)) == len(screens) and set(screens) <= set(space.candidates())
        best = replayed.ending.best
        assert (best is None) == (table.best_speed is None)
        assert best is None or (best.confirmed and best.peak_bytes <= table.context.budget_bytes)

    holds()


FEW_FITS = NO_EXTRAS | {"model": "llama-3.2-1b", "seq": 8192, "strategy": "full", "memory": "16GiB", "sampler": "tpe"}
FEW_FITS |= {"mlp": "whole", "recompute": "layer"}


def test_tpe_finds_a_fit_where_few_candidates_have_one_and_stops_after_its_draws():
    table = invented_table(1, **FEW_FITS, time="1h")
    replayed = replay(table, Devices(table, NOISE, 1))
    assert replayed.ending.best.confirmed and table.row(replayed.ending.best.candidate).peak_bytes < 16 * GIB
    assert replayed.screens <= 40


def test_a_limit_holds_when_every_retiming_fails():
    table = invented_table(0, **SMALL | {"strategy": "auto", "memory": "40GiB"}, trials=1)
    devices = Devices(table)

    def measure(candidate, kind, deadline):
        if kind == "retiming":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", phase="backward", reason="nan")
        return devices.measure(candidate, kind, deadline).model_copy(update={"provisional": True})

    ending, history = run(table, measure)
    assert ending.best is None and sum(trial.kind == "screen" for trial in history.trials) <= 3


def test_the_smallest_candidate_runs_when_every_fit_so_far_has_failed_its_confirmation():
    table = invented_table(3, **FEW_FITS | {"memory": "15GiB"})
    devices, least = Devices(table), min(table.row(each).peak_bytes for each in table.space().candidates())

    def measure(candidate, kind, deadline):
        if kind == "confirmation" and table.row(candidate).peak_bytes > 1.01 * least:
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="backward")
        return devices.measure(candidate, kind, deadline)

    assert run(table, measure)[0].best.confirmed


@settings(max_examples=20)
@given(cards)
def test_guided_comes_close_to_brute_force_and_never_retries_what_an_oom_ruled_out(table):
    ending, history = run(table)
    found = table.row(ending.best.candidate).tokens_per_second if ending.best else 0
    assert found >= 0.93 * (table.best_speed or 0)
    assert max(Counter(t.knobs["method"] for t in history.measurements if t.kind == "screen").values(), default=0) <= 12
    for index, failed in enumerate(trial.candidate for trial in history.measurements):
        if history.measurements[index].outcome == "oom":
            for later in (trial.candidate for trial in history.measurements[index + 1 :]):
                is_larger = later.micro_batch >= failed.micro_batch and later.checkpointed(16) <= failed.checkpointed(
                    16
                )
                assert not (later.recipe == failed.recipe and is_larger and later.accumulation > 1)


@pytest.mark.parametrize("wrong", [0.7, 1.3])
@pytest.mark.parametrize("part", ["memory", "activations"])
def test_a_prediction_that_is_30_percent_wrong_is_corrected(part, wrong):
    table = invented_table(5, **SMALL | {"memory": "6GiB"})
    winner = replay(table, predictor=InventedTrace(table.context, 5, **{part: wrong})).ending.best
    assert winner.confirmed and table.row(winner.candidate).tokens_per_second >= 0.95 * table.best_speed


def test_a_method_that_is_predicted_not_to_fit_is_still_tried():
    table = invented_table(1, **SMALL)
    assert replay(table, predictor=InventedTrace(table.context, 1, memory=10)).ending.best.confirmed


def flat(speed_of, **pins):
    """A card on which everything fits."""
    return replace(
        invented_table(1, **SMALL | WHOLE_LAYERS | pins), look_up=lambda candidate: Row(GIB, speed_of(candidate))
    )


def test_more_recomputation_never_wins_on_timing_alone():
    table = flat(lambda c: 100 + 5 * c.checkpointed(16), micro_batch=1, checkpoint_layers="0,1,2", sampler="grid")
    assert replay(table).ending.best.knobs["checkpointing"] == "none"


def test_equal_speeds_give_one_winner_whatever_the_noise():
    table = flat(lambda _: 10_000, checkpointing="none", micro_batch="4,8", sampler="grid")
    winners = Counter(replay(table, Devices(table, 0.02, seed)).ending.best.candidate for seed in range(10))
    ((winner, count),) = winners.most_common(1)
    assert count >= 9 and (winner.micro_batch, winner.loss) == (8, "standard")


def test_noise_is_measured_and_widens_a_tie():
    table = flat(lambda _: 10_000, checkpointing="none", micro_batch="4,8", sampler="grid")
    steady, busy = (fold_retimings(replay(table, Devices(table, noise)).history) for noise in (0.001, 0.3))
    assert timing_noise(busy) == pytest.approx(0.3, rel=0.3) and tie_width(steady) == 0.02 < 0.05 < tie_width(busy)


def test_the_ending_has_what_was_too_large():
    table = invented_table(2, **SMALL | {"memory": "6GiB", "loss": "chunked"})
    ending = replay(table).ending
    too_large = table.row(ending.too_large.candidate)
    assert too_large.peak_bytes > 0.97 * table.context.budget_bytes
    assert too_large.tokens_per_second > ending.best.tokens_per_second


@pytest.mark.parametrize(("run_tokens", "compiles"), [(None, True), (2_000_000, True), (200_000, False)])
def test_compiling_wins_only_if_the_run_repays_it(run_tokens, compiles):
    """It saves 17 s in a million tokens, and takes 20."""
    plain = Trial(knobs={"method": "full"}, outcome="fits", tokens_per_second=10_000)
    figures = {"tokens_per_second": 12_000, "compile_seconds": 20, "run_tokens": run_tokens}
    compiled = Trial(knobs={"method": "full", "compile": "regional"}, outcome="fits", **figures)
    assert (choose([plain, compiled]) is compiled) == compiles


def test_grid_finds_the_brute_force_best_or_its_tie():
    table = invented_table(1, **SMALL | WHOLE_LAYERS, sampler="grid", checkpoint_layers="0,4,8,all")
    ending, history = run(table)
    assert sum(trial.kind == "screen" for trial in history.measurements) == 4 * 7 * 2
    assert ending.best.tokens_per_second >= 0.97 * table.best_speed


@pytest.mark.parametrize("lean_mode", ["reentrant", "non-reentrant"])
def test_either_reentrant_mode_may_be_the_only_one_that_fits(lean_mode):
    table = invented_table(1, **SMALL)
    table = replace(table, look_up=lambda c: Row(5 * GIB if c.checkpointing == lean_mode else 50 * GIB, 100))
    assert run(table)[0].best.knobs["checkpointing"] == lean_mode


def test_a_whole_batch_may_fit_where_accumulation_does_not():
    table = invented_table(
        1, **SMALL | {"method": "full", "adapter_dtype": None, "seq": 64, "batch": 2, "memory": "11GiB"}
    )
    table = replace(table, look_up=lambda c: Row(10 * GIB if c.accumulation == 1 else 12 * GIB, 100))
    assert run(table)[0].best.knobs["accumulation"] == 1


def test_when_the_leader_fails_its_confirmation_the_next_is_confirmed():
    table, fell = invented_table(2, **SMALL), []

    def measure(candidate, kind, deadline):
        if kind == "confirmation" and not fell:
            fell.append(candidate)
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="evaluation")
        return Devices(table).measure(candidate, kind, deadline)

    ending, history = run(table, measure)
    assert ending.best.confirmed and ending.best.candidate != fell[0]
    assert fell[0] not in [trial.candidate for trial in frontier(history.trials)]


def test_a_lucky_timing_does_not_win():
    table = invented_table(1, **SMALL, checkpointing="none", micro_batch="1,2", loss="chunked", sampler="grid")
    luck = iter([1.10])

    def measure(candidate, kind, deadline):
        speed = 10_000 * next(luck, 1) if candidate.micro_batch == 1 else 10_500
        return Devices(replace(table, look_up=lambda _: Row(GIB, speed))).measure(candidate, kind, deadline)

    assert run(table, measure)[0].best.knobs["micro_batch"] == 2


def test_a_value_that_always_errors_is_left_and_the_search_goes_on():
    table = invented_table(3, **SMALL | {"attention": "sdpa,eager", "memory": "40GiB"})

    def measure(candidate, kind, deadline):
        if candidate.attention == "sdpa":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", reason="no kernel")
        return Devices(table).measure(candidate, kind, deadline)

    assert run(table, measure)[0].best.knobs["attention"] == "eager"


@pytest.mark.parametrize("limit", [1, 3])
def test_a_limit_on_trials_still_ends_in_a_confirmed_winner(limit):
    ending, history = run(invented_table(4, **SMALL, trials=limit))
    assert (ending.best.confirmed, ending.complete) == (True, False)
    assert sum(trial.kind == "screen" for trial in history.measurements) == limit


@pytest.mark.parametrize("sampler", ["guided", "tpe"])
def test_a_resumed_search_repeats_no_finished_trial(sampler, tmp_path):
    table, measured = invented_table(5, **SMALL, sampler=sampler, trials=12), []

    def measure(candidate, kind, deadline):
        measured.append((candidate, kind))
        if len(measured) == 4:
            raise KeyboardInterrupt
        return Devices(table).measure(candidate, kind, deadline)

    with pytest.raises(KeyboardInterrupt):
        run(table, measure, History(table.space(), Study(tmp_path / "study.log")))
    ending, _ = run(table, measure, History(table.space(), Study(tmp_path / "study.log")))
    assert ending.best.confirmed and not set(measured[:3]) & set(measured[4:])


def test_frontier_trials_add_points_below_the_budget():
    settings = SMALL | {"memory": "40GiB"}
    plain, filled = (run(invented_table(7, **settings, frontier_trials=count))[1] for count in (0, 5))
    fills = [trial.peak_bytes for trial in filled.trials if trial.kind == "fill"]
    assert len(fills) == 5 and max(fills) < frontier(plain.trials)[-1].peak_bytes
    assert min(fills) < frontier(plain.trials)[0].peak_bytes
    assert len(frontier(filled.trials)) > len(frontier(plain.trials))


def test_another_process_that_holds_the_card_is_named():
    table = invented_table(1, **SMALL | {"memory": None, "model": "mistral-7b"})
    crowded = replace(table.context.device, others_bytes=70 * GIB, other_processes="python (pid 7, 71680 MiB)")
    table = replace(table, context=replace(table.context, device=crowded, budget_bytes=9 * GIB))

    def screen(context, candidate):
        return Devices(table).measure(candidate, "screen", None)

    diagnosis = diagnose(table.request, table.space(), [], screen)
    assert diagnosis.other_processes == "Other processes hold 70.0 GiB of this card: python (pid 7, 71680 MiB)."
    assert diagnosis.remedies[0].settings == {"method": "qlora"}


def test_confirmations_that_failed_on_a_full_disk_are_tried_again_on_resume(tmp_path):
    table = invented_table(2, **SMALL)

    def with_a_full_disk(candidate, kind, deadline):
        if kind == "confirmation":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", reason="No space left on device")
        return Devices(table).measure(candidate, kind, deadline)

    ending, _ = run(table, with_a_full_disk, History(table.space(), Study(tmp_path / "study.log")))
    assert (ending.best, ending.complete) == (None, False)
    ending, _ = run(table, None, History(table.space(), Study(tmp_path / "study.log")))
    assert ending.best.tokens_per_second >= 0.97 * run(table)[0].best.tokens_per_second


def test_screening_goes_on_when_the_leader_fails_as_it_is_timed_again():
    table, fell = invented_table(1, **SMALL), []

    def measure(candidate, kind, deadline):
        if kind == "retiming" and not fell:
            fell.append(candidate)
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="forward")
        return Devices(table).measure(candidate, kind, deadline)

    ending, history = run(table, measure)
    kinds = [trial.kind for trial in history.measurements]
    assert ending.best.candidate != fell[0] and "screen" in kinds[kinds.index("retiming") :]


def test_a_worker_lost_while_timing_does_not_cost_the_leader_its_place():
    table, lost = invented_table(1, **SMALL), []

    def measure(candidate, kind, deadline):
        if kind == "retiming" and not lost:
            lost.append(candidate)
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", worker_lost=True)
        return Devices(table).measure(candidate, kind, deadline)

    assert run(table, measure)[0].best.candidate == lost[0] == run(table)[0].best.candidate


def test_a_cpu_is_ranked_by_its_timings_and_not_by_its_screens():
    table = invented_table(1, **SMALL, checkpointing="none", loss="chunked", micro_batch="1,2", sampler="grid")
    speeds = {1: Row(GIB, 10_000, screen_speed=9_000), 2: Row(GIB, 12_000, screen_speed=6_000)}
    best = replay(replace(table, look_up=lambda each: speeds.get(each.micro_batch, Row(math.inf, 0)))).ending.best
    assert (best.knobs["micro_batch"], best.tokens_per_second, best.provisional) == (2, 12_000, False)


def test_the_calibrations_own_arithmetic_agrees_with_lapack():
    features = np.random.default_rng(0).normal(size=(30, 12))
    matrix = features @ features.T + 0.02**2 * np.eye(30)
    np.testing.assert_allclose(product(features, features.T), features @ features.T, atol=1e-12)
    np.testing.assert_allclose(product(features, features[0]), features @ features[0], atol=1e-12)
    np.testing.assert_allclose(inverse(matrix), np.linalg.inv(matrix), atol=1e-6)
    assert inverse(np.zeros((0, 0))).shape == (0, 0)
