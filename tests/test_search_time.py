"""A search ends in an answer: within the time that it announces, or within the limit that the user names."""

import json
from dataclasses import replace

import pytest
import tiny
from headline_replays import CARDS, ends_well, headline
from samplers import NARROW, NO_EXTRAS
from tables import H100, NOISE, T4, WHOLE_LAYERS, Devices, invented_table, replay

import autofit
from autofit.api.context import search_context
from autofit.errors import NothingFits, NoWinner
from autofit.records.run import Unmeasured
from autofit.report.wording.time_limit import unmeasured_note
from autofit.searching.schedule import Step, with_short_passes
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings, resolve_workload

SMALL = NO_EXTRAS | NARROW | {"model": "llama-3.2-1b", "seq": 2048, "batch": 8, "strategy": "lora", "memory": "12GiB"}
ON_A_T4 = NO_EXTRAS | {"model": "mistral-7b", "seq": 8192, "strategy": "qlora", "attention": "sdpa", "upcast": False}
ON_A_T4 |= {"optim": "adamw_torch_fused", "double_quant": True, "adapter_dtype": "fp32"}


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_headline_ends_complete_in_the_time_that_it_announces(card):
    for seed in (0, 1):
        _, replayed = headline(card, seed)
        assert ends_well(replayed)
        assert (replayed.announced == 300) == (card is H100)


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS[:2], ids=lambda card: card.name)
def test_looking_for_stock_arguments_at_a_large_micro_batch_does_not_break_the_announced_time(card):
    _, replayed = headline(card, 5)
    assert ends_well(replayed) and replayed.ending.baseline.fits


def test_a_slow_card_is_given_the_time_that_it_needs():
    replayed = replay(invented_table(0, T4, **ON_A_T4))
    assert ends_well(replayed) and replayed.seconds > 300 and replayed.ending.baseline


@pytest.mark.parametrize("limit", [30, 100, 200, 300])
def test_a_named_limit_is_kept_and_what_it_left_out_is_named(limit):
    replayed = replay(invented_table(0, T4, **ON_A_T4, time=limit))
    ending = replayed.ending
    assert replayed.seconds <= max(limit, 60)  # The start and the first checks take the simulator 50 s.
    assert not ending.complete and all(each.seconds > 0 for each in ending.unmeasured)
    assert ("the leader's confirmation" in [each.what for each in ending.unmeasured]) == (ending.best is None)


@pytest.mark.parametrize(("seed", "limit"), [(0, 70), (1, 80), (2, 90), (2, 105), (4, 180)])
def test_a_limit_that_can_hold_a_confirmation_ends_in_one(seed, limit):
    """Noise keeps the finalists' race open, and the simulator's confirmations take longer than their estimates."""
    table = invented_table(seed, **SMALL, time=limit)
    replayed = replay(table, Devices(table, noise=0.03, seed=seed))
    assert replayed.ending.best.confirmed and replayed.seconds <= limit


def test_a_limit_that_skips_settings_that_may_be_faster_says_so():
    table = invented_table(3, **SMALL, time=80)
    ending = replay(table, Devices(table, noise=0.03, seed=3)).ending
    unhurried = replay(invented_table(3, **SMALL, time="none")).ending
    assert ending.best.tokens_per_second < 0.8 * unhurried.best.tokens_per_second and unhurried.note is None
    assert "A higher time= tries them" in ending.note


def test_a_grid_that_a_limit_cuts_short_still_has_a_baseline():
    table = invented_table(0, **SMALL, time=120).with_sampler("grid")
    ending = replay(table).ending
    assert ending.best.confirmed and not ending.complete and ending.baseline.fits


def test_the_time_that_is_advised_is_enough_to_finish(tmp_path):
    study = tmp_path / "study.log"
    cut_short = replay(invented_table(0, T4, **ON_A_T4, time=120), study=study).ending
    note = unmeasured_note(cut_short.unmeasured, needs_new_limit=False)
    advised = note.partition("with time=")[2].split()[0]
    assert replay(invented_table(0, T4, **ON_A_T4, time=advised), study=study).ending.complete


def test_each_resumed_search_measures_something_new_however_short_its_limit(tmp_path):
    table, study = invented_table(0, T4, **ON_A_T4, time=10), tmp_path / "study.log"
    assert replay(table, study=study).history == []
    for measured in range(1, 8):
        replayed = replay(table, study=study)
        assert len(replayed.history) == measured
        if replayed.ending.best:
            break
    assert replayed.ending.best.confirmed


def with_liger(seconds):
    card = replace(H100, packages=frozenset(["liger-kernel"]))
    pins = NARROW | WHOLE_LAYERS | {"offload": False, "allocator": "default"}
    table = invented_table(0, card, model="mistral-7b", seq=8192, strategy="lora", time=seconds, **pins)
    return replay(table, Devices(table, NOISE))


def test_a_leader_that_takes_too_long_to_confirm_gives_way_to_one_that_does_not():
    replayed = with_liger(240)
    fastest = max(replayed.history, key=lambda trial: trial.tokens_per_second or 0)
    assert fastest.knobs["micro_batch"] == 8 and not fastest.confirmed
    assert replayed.ending.best.confirmed and replayed.seconds <= 240
    assert "a better setting's confirmation" in [each.what for each in replayed.ending.unmeasured]


def test_time_that_a_confirmation_did_not_need_goes_to_the_baseline():
    replayed = with_liger(180)
    assert replayed.ending.complete and replayed.ending.baseline.fits and replayed.seconds <= 180


@pytest.mark.parametrize(("seconds", "compiles"), [("none", True), (200, False)])
def test_compiling_is_tried_only_where_there_is_room_and_is_named_if_not(seconds, compiles):
    replayed = with_liger(seconds)
    assert any(trial.candidate.compile for trial in replayed.history) == compiles
    assert compiles or "compile=regional was not tried" in replayed.ending.note


def test_a_download_does_not_count_against_the_limit():
    now = [0.0]
    timekeeper = Timekeeper(0, 60, clock=lambda: now[0])
    with timekeeper.paused():
        now[0] += 500
    now[0] += 10
    assert (timekeeper.left(), timekeeper.deadline()) == (50, 560)


def test_tuning_is_told_a_limit_for_what_is_left():
    note = unmeasured_note([Unmeasured(what="the baseline", seconds=40)], needs_new_limit=True)
    assert "Not measured: the baseline." in note and 'time="2m"' in note


def test_a_real_search_that_is_cut_off_says_so_and_resumes_without_repeating_a_check(
    search, runner, tmp_path, monkeypatch
):
    kinds, measure = [], runner.measure

    def counted(context, candidate, kind, deadline=None):
        trial = measure(context, candidate, kind, deadline)
        kinds.append(kind)
        return trial

    monkeypatch.setattr(runner, "measure", counted)
    settings = tiny.ONE_CANDIDATE | {"seq": 32, "batch": 2, "out": tmp_path / "run", "time": 0.001}
    model = tiny.folder(tmp_path)
    for expected in ("the gradient checks and the trials", "the leader's confirmation"):
        with pytest.raises(NoWinner, match="Time ran out") as failure:
            search(model, **settings)
        assert not isinstance(failure.value, NothingFits) and expected in " ".join(str(failure.value).split())
    checks = kinds.count("comparison")
    assert checks and kinds[checks:] == ["screen"]
    assert search(model, **settings | {"time": "none"}).complete
    assert kinds.count("screen") == 2  # The baseline's is the other.
    saved = json.loads((tmp_path / "run" / "result.json").read_text())
    assert kinds.count("comparison") == len(saved["gradient_checks"]) and autofit.load(tmp_path / "run").best.confirmed


@pytest.mark.parametrize(
    ("accumulation", "speed_counts", "full_passes"), [(4, True, 2), (4, False, 1), (1, True, 2), (1, False, 1)]
)
def test_a_slow_screen_runs_one_full_pass_and_another_to_warm_up_if_it_is_timed(
    accumulation, speed_counts, full_passes
):
    steps = [Step(), Step(accumulates=True, is_timed=True)]
    steps = with_short_passes(steps, Candidate(accumulation=accumulation), speed_counts=speed_counts)
    assert 1 + min(accumulation, 2) - sum(step.short_passes for step in steps) == full_passes


@pytest.mark.slow
@pytest.mark.parametrize("knobs", [{"method": "full"}, tiny.LORA | {"loss": "chunked", "mlp": "tiled"}])
def test_short_passes_leave_the_peak_as_it_is(knobs, runner, tmp_path):
    """The workers of a device that is said to be slow take the short cut."""
    workload = resolve_workload(Settings(model=str(tiny.folder(tmp_path, **tiny.DEEP)), seq=512, effective_batch=4))
    context = search_context(runner.probe(workload), 400 * tiny.MIB, False)
    candidate = Candidate(micro_batch=2, accumulation=2, **knobs)
    peaks = []
    for flops in (1e15, 1e8):
        device = replace(context.device, fp32_flops=flops)
        trial = runner.measure(replace(context, device=device), candidate, "screen")
        assert trial.fits, trial.reason
        peaks.append(trial.peak_bytes)
    assert peaks[1] == pytest.approx(peaks[0], abs=3 * tiny.MIB)
