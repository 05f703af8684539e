"""The driver against invented cards, where brute force gives the right answer. The workers have their own tests."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samplers import NARROW, NO_EXTRAS
from tables import Row, SyntheticPrediction, measurer, replay, synthetic_table

from autofit.records.frontier import frontier
from autofit.records.trial import Trial
from autofit.searching.diagnosis import diagnose
from autofit.searching.history import History
from autofit.searching.loop import Search
from autofit.values import GIB

SMALL = NO_EXTRAS | NARROW | {"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "strategy": "lora", "memory": "12GiB"}

cards = st.builds(
    lambda seed, **given: synthetic_table(seed, **SMALL | given),
    st.integers(0, 10**6),
    seq=st.sampled_from([256, 2048, 16384]),
    batch=st.sampled_from([1, 7, 24]),
    memory=st.sampled_from(["4GiB", "6GiB", "12GiB", "40GiB"]),
    method=st.sampled_from(["lora", "lora,full"]),
)


def run(table, measure=None, history=None, clock=lambda: 0.0):
    space = table.space()
    history = history or History(space)
    return Search(space, table.request.settings, history, measure or measurer(table, 0.0, 0), clock=clock).run(
        0.0
    ), history


def with_sampler(table, sampler):
    return replace(table, request=replace(table.request, settings=replace(table.request.settings, sampler=sampler)))


@pytest.mark.parametrize(("sampler", "examples"), [("guided", 30), ("tpe", 4)])
def test_a_sampler_confirms_a_fit_whenever_there_is_one_and_repeats_nothing(sampler, examples):
    @settings(max_examples=examples)
    @given(cards)
    def holds(table):
        space = table.space()
        replayed = replay(with_sampler(table, sampler), space, noise=0.02, seed=0)
        screens = [trial.candidate for trial in replayed.history if trial.kind == "screen"]
        assert len(set(screens)) == len(screens) and set(screens) <= set(space.candidates())
        best = replayed.ending.best
        assert (best is None) == (table.best_speed(space) is None)
        assert best is None or (best.confirmed and best.peak_bytes <= table.context.budget_bytes)

    holds()


@settings(max_examples=30)
@given(cards)
def test_guided_comes_close_to_brute_force_and_never_retries_what_an_oom_ruled_out(table):
    ending, history = run(table)
    if ending.best:
        assert table.look_up(ending.best.candidate).tokens_per_second >= 0.92 * table.best_speed(table.space())
    for index, failed in enumerate(trial.candidate for trial in history.measurements):
        if history.measurements[index].outcome == "oom":
            for later in (trial.candidate for trial in history.measurements[index + 1 :]):
                is_larger = later.micro_batch >= failed.micro_batch and later.checkpointed(16) <= failed.checkpointed(
                    16
                )
                assert not (later.recipe == failed.recipe and is_larger and later.accumulation > 1)


@pytest.mark.parametrize("seed", range(4))
def test_with_a_prediction_six_screens_come_close_to_brute_force(seed):
    table = synthetic_table(seed, **SMALL | {"autocast": "none,bf16", "adapter_dtype": "fp32,bf16"})
    space, best, _ = table.solved
    replayed = replay(table, space, 0.0, seed, SyntheticPrediction(table, seed))
    assert replayed.screens <= 6 < replay(table, space, 0.0, seed).screens
    assert table.look_up(replayed.ending.best.candidate).tokens_per_second >= 0.95 * best


@pytest.mark.parametrize("wrong", [0.7, 1.3])
@pytest.mark.parametrize("part", ["memory", "activations", "speed"])
def test_a_prediction_that_is_30_percent_wrong_is_corrected(part, wrong):
    table = synthetic_table(5, **SMALL | {"memory": "6GiB"})
    space, best, _ = table.solved
    winner = replay(table, space, 0.0, 5, SyntheticPrediction(table, 5, **{part: wrong})).ending.best
    assert winner.confirmed and table.look_up(winner.candidate).tokens_per_second >= 0.95 * best


def test_a_method_that_is_predicted_not_to_fit_is_still_tried():
    table = synthetic_table(1, **SMALL)
    assert replay(table, table.space(), 0.0, 1, SyntheticPrediction(table, 1, memory=10)).ending.best.confirmed


def test_grid_finds_the_brute_force_best_or_its_tie():
    table = synthetic_table(1, **SMALL, sampler="grid", checkpoint_layers="0,4,8,all")
    ending, history = run(table)
    assert sum(trial.kind == "screen" for trial in history.measurements) == 4 * 7 * 2
    assert ending.best.tokens_per_second >= 0.97 * table.best_speed(table.space())


@pytest.mark.parametrize("lean_mode", ["reentrant", "non-reentrant"])
def test_either_reentrant_mode_may_be_the_only_one_that_fits(lean_mode):
    table = synthetic_table(1, **SMALL)
    table = replace(table, look_up=lambda c: Row(5 * GIB if c.checkpointing == lean_mode else 50 * GIB, 100))
    assert run(table)[0].best.knobs["checkpointing"] == lean_mode


def test_a_whole_batch_may_fit_where_accumulation_does_not():
    table = synthetic_table(
        1, **SMALL | {"method": "full", "adapter_dtype": None, "seq": 64, "batch": 2, "memory": "11GiB"}
    )
    table = replace(table, look_up=lambda c: Row(10 * GIB if c.accumulation == 1 else 12 * GIB, 100))
    assert run(table)[0].best.knobs["accumulation"] == 1


def test_when_the_leader_fails_its_confirmation_the_next_is_confirmed():
    table, fell = synthetic_table(2, **SMALL), []

    def measure(candidate, kind, deadline):
        if kind == "confirmation" and not fell:
            fell.append(candidate)
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="evaluation")
        return measurer(table, 0.0, 0)(candidate, kind, deadline)

    ending, history = run(table, measure)
    assert ending.best.confirmed and ending.best.candidate != fell[0]
    assert fell[0] not in [trial.candidate for trial in frontier(history.trials)]


def test_a_lucky_timing_does_not_win():
    table = synthetic_table(1, **SMALL, checkpointing="none", micro_batch="1,2", loss="chunked", sampler="grid")
    luck = iter([1.10])

    def measure(candidate, kind, deadline):
        speed = 100 * next(luck, 1) if candidate.micro_batch == 1 else 105
        return measurer(replace(table, look_up=lambda _: Row(GIB, speed)), 0.0, 0)(candidate, kind, deadline)

    ending, history = run(table, measure)
    assert ending.best.knobs["micro_batch"] == 2
    assert [trial.knobs["micro_batch"] for trial in history.measurements if trial.kind == "retiming"] in (
        [1, 2] * 2,
        [1, 2, 2, 1],
    )


def test_a_value_that_always_errors_is_left_and_the_search_goes_on():
    table = synthetic_table(3, **SMALL | {"attention": "sdpa,eager", "memory": "40GiB"})

    def measure(candidate, kind, deadline):
        if candidate.attention == "sdpa":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", reason="no kernel")
        return measurer(table, 0.0, 0)(candidate, kind, deadline)

    assert run(table, measure)[0].best.knobs["attention"] == "eager"


@pytest.mark.parametrize("limit", [1, 3])
def test_a_limit_on_trials_still_ends_in_a_confirmed_winner(limit):
    ending, history = run(synthetic_table(4, **SMALL, trials=limit))
    assert (ending.best.confirmed, ending.complete) == (True, False)
    assert sum(trial.kind == "screen" for trial in history.measurements) == limit


@pytest.mark.parametrize("limit", [1, 70])
def test_a_limit_on_time_keeps_room_for_the_confirmation(limit):
    table, now = synthetic_table(4, **SMALL, time=limit), [0.0]

    def measure(candidate, kind, deadline):
        now[0] += 25 if kind == "confirmation" else 10
        trial = measurer(table, 0.0, 0)(candidate, kind, deadline)
        return trial.model_copy(update={"seconds": 10, "training_seconds": 8})

    ending, history = run(table, measure, clock=lambda: now[0])
    assert (ending.best.confirmed, ending.complete) == (True, False)
    stopped_at_the_first_fit = sum(trial.fits for trial in history.measurements) == 2
    assert stopped_at_the_first_fit if limit == 1 else now[0] <= limit


@pytest.mark.parametrize("sampler", ["guided", "tpe"])
def test_a_resumed_search_repeats_no_finished_trial(sampler, tmp_path):
    table, measured = synthetic_table(5, **SMALL, sampler=sampler, trials=12), []

    def measure(candidate, kind, deadline):
        measured.append((candidate, kind))
        if len(measured) == 4:
            raise KeyboardInterrupt
        return measurer(table, 0.0, 0)(candidate, kind, deadline)

    with pytest.raises(KeyboardInterrupt):
        run(table, measure, History(table.space(), tmp_path / "study.log"))
    ending, _ = run(table, measure, History(table.space(), tmp_path / "study.log"))
    assert ending.best.confirmed and not set(measured[:3]) & set(measured[4:])


def test_extras_are_tried_last_and_compile_last_of_all():
    table = synthetic_table(6, **SMALL | dict.fromkeys(NO_EXTRAS) | {"checkpoint_layers": "all"})
    _, history = run(table)
    screens = [trial.candidate for trial in history.measurements if trial.kind == "screen"]
    first = {
        knob: next(i for i, c in enumerate(screens) if getattr(c, knob) in (True, "expandable")) for knob in NO_EXTRAS
    }
    assert min(first.values()) > 1 and first["compile"] == max(first.values())


def test_frontier_trials_add_points_below_the_budget():
    settings = SMALL | {"memory": "40GiB"}
    plain, filled = (run(synthetic_table(7, **settings, frontier_trials=count))[1] for count in (0, 5))
    fills = [trial.peak_bytes for trial in filled.trials if trial.kind == "fill"]
    assert len(fills) == 5 and max(fills) < frontier(plain.trials)[-1].peak_bytes
    assert min(fills) < frontier(plain.trials)[0].peak_bytes
    assert len(frontier(filled.trials)) > len(frontier(plain.trials))


def test_another_process_that_holds_the_card_is_named():
    table = synthetic_table(1, **SMALL | {"memory": None, "model": "mistral-7b"})
    crowded = replace(table.context.device, others_bytes=70 * GIB, other_processes="python (pid 7, 71680 MiB)")
    table = replace(table, context=replace(table.context, device=crowded, budget_bytes=9 * GIB))

    def screen(context, candidate):
        return measurer(table, 0.0, 0)(candidate, "screen", None)

    diagnosis = diagnose(table.request, table.space(), [], screen)
    assert diagnosis.other_processes == "Other processes hold 70.0 GiB of this card: python (pid 7, 71680 MiB)."
    assert diagnosis.remedies[0].settings == {"method": "qlora"}


def test_confirmations_that_failed_on_a_full_disk_are_tried_again_on_resume(tmp_path):
    table = synthetic_table(2, **SMALL)

    def with_a_full_disk(candidate, kind, deadline):
        if kind == "confirmation":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", reason="No space left on device")
        return measurer(table, 0.0, 0)(candidate, kind, deadline)

    ending, _ = run(table, with_a_full_disk, History(table.space(), tmp_path / "study.log"))
    assert (ending.best, ending.complete) == (None, False)
    ending, _ = run(table, None, History(table.space(), tmp_path / "study.log"))
    assert ending.best.tokens_per_second >= 0.97 * run(table)[0].best.tokens_per_second


def test_screening_goes_on_when_a_rival_fails_as_it_is_timed_again():
    table = synthetic_table(1, **SMALL, checkpointing="none", micro_batch="1,2", loss="chunked")
    table = replace(table, look_up=lambda _: Row(GIB, 100))
    space, proposals = table.space(), []
    history = History(space)

    def measure(candidate, kind, deadline):
        proposals.append(kind)
        if kind == "retiming":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="oom", phase="forward")
        return measurer(table, 0.0, 0)(candidate, kind, deadline)

    class ThreeInTurn:
        def propose(self, trials):
            wanted = 3 if "retiming" in proposals else 2
            candidates = [*space.candidates(), next(space.candidates())._replace(loss="standard")]
            return candidates[proposals.count("screen")] if proposals.count("screen") < wanted else None

    search = Search(space, table.request.settings, history, measure, clock=lambda: 0.0)
    search._sampler = ThreeInTurn()
    assert search.run(0.0).best.confirmed
    assert proposals[:4] == ["screen", "screen", "retiming", "screen"]
