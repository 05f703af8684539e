"""seq=max, and lists of lengths."""

import capped
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from invented_card import decoder_facts
from tables import invented_table

import autofit
from autofit.api.requests import request_from
from autofit.cli import main
from autofit.devices.gpus import gpu_catalogue
from autofit.predict.cards import device_like
from autofit.records.file import read_run
from autofit.records.trial import Trial
from autofit.searching.longest import LengthSearch, Longest, lengths_from, longest_fit
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

MIB = 2**20
WIDE = {"vocab_size": 32_000, "max_position_embeddings": 8192}
PINNED = {"batch": 1, **tiny.ONE_CANDIDATE}


@settings(max_examples=40)
@given(st.integers(2, 40_000), st.integers(1, 50_000), st.floats(0.1, 10), st.booleans())
def test_the_longest_fit_is_brute_forces_however_wrong_the_estimate(limit, longest, error, has_peaks):
    facts = decoder_facts(tiny.config(**WIDE))
    workload, device = Workload(model="m", seq=8, task="causal-lm"), device_like(gpu_catalogue()["t4"])
    context = SearchContext(workload=workload, model=facts, device=device, budget_bytes=2048 * MIB)
    lengths, tried = lengths_from(8, max(limit, 8)), []

    def attempt(seq):
        tried.append(seq)
        peak = int(error * context.budget_bytes * seq / longest) if has_peaks else None
        return Trial(knobs=Candidate().knobs(), outcome="fits" if seq <= longest else "oom", peak_bytes=peak)

    found = longest_fit(lengths, context, Candidate(), attempt)
    fitting = [seq for seq in lengths if seq <= longest]
    assert (found.seq, bool(found.fit)) == (max(fitting, default=8), bool(fitting))
    assert found.too_long == next((seq for seq in lengths if seq > longest), None)
    assert len(tried) == len(set(tried)) <= 20


@pytest.mark.parametrize("confirms_up_to", [512, 496, 440, 8, 0])
def test_a_length_whose_confirmation_fails_gives_way_to_the_longest_that_passes(confirms_up_to):
    table = invented_table(0, model="smollm2-135m", seq=8, **PINNED)
    search, lengths = LengthSearch(table.request, table.context), lengths_from(8, 1024)

    def up_to(limit):
        return lambda space, candidate: Trial(
            knobs=candidate.knobs(), outcome="fits" if space.context.workload.seq <= limit else "oom"
        )

    screened = search.find(lengths, table.context.budget_bytes, up_to(512))
    confirmed = search.confirm(lengths, screened, up_to(confirms_up_to))
    assert (confirmed.seq, bool(confirmed.fit)) == (max(confirms_up_to, 8), confirms_up_to > 0)
    assert confirmed.too_long == lengths[sum(seq <= confirms_up_to for seq in lengths)]


@pytest.mark.slow
def test_a_plans_longest_fits_and_a_tenth_more_does_not(tmp_path):
    keys = PINNED | {"model": tiny.folder(tmp_path, **WIDE), "out": tmp_path / "plan"}
    result = autofit.plan(seq="max", gpu="small:memory=1200MiB:bandwidth=300:tflops=60", **keys)
    seq = result.workload.seq
    assert 256 < seq < 8192 and result.best.fits
    assert f"card full small {seq:,}" in " ".join(str(result).split())
    with pytest.raises(autofit.NothingFits):
        autofit.plan(seq=int(1.15 * seq), gpu="small:memory=1200MiB:bandwidth=300:tflops=60", **keys)


def test_the_longest_context_stops_at_the_models_own_limit(tmp_path):
    result = autofit.plan(tiny.folder(tmp_path, "gpt2", n_positions=100), seq="max", gpu="t4", out=tmp_path, **PINNED)
    assert result.workload.seq == 100 and "the model's own limit" in " ".join(str(result).split())


def test_a_plan_of_several_lengths_is_that_of_the_longest_that_fits(tmp_path):
    keys = PINNED | {"gpu": "t4", "memory": "1GiB", "rows": 10, "out": tmp_path / "plan"}
    result = autofit.plan(tiny.folder(tmp_path, **WIDE), seq=["8k", 64, 256], **keys)
    short, middle, long = read_run(result.folder).lengths
    assert (short.seq, middle.seq, long.seq, long.best, result.workload.seq) == (64, 256, 8192, None, 256)
    assert short.best.run_seconds == pytest.approx(10 * 64 / short.best.tokens_per_second)
    assert "8,192 t4 no" in " ".join(str(result).split())


def test_each_length_counts_the_tokens_that_it_keeps_of_the_data(tmp_path):
    rows = tiny.token_rows([600] * 4)
    result = autofit.plan(tiny.folder(tmp_path), seq=[64, 512], data=rows, gpu="t4", out=tmp_path / "plan", **PINNED)
    for length in read_run(result.folder).lengths:
        assert length.best.run_seconds == pytest.approx(4 * length.seq / length.best.tokens_per_second)


@pytest.mark.slow
def test_the_longest_that_a_search_measures_trains_under_its_cap_and_a_longer_does_not(search, elsewhere, tmp_path):
    keys = PINNED | {"memory": "120MiB", "out": tmp_path / "run"}
    result = search(model := tiny.folder(tmp_path, **WIDE), seq="max", **keys)
    seq = result.workload.seq
    assert 32 < seq < 8192 and result.best.confirmed
    assert not elsewhere(capped.train_winner, 120 * MIB, result.folder, steps=3)["ran_out"]
    assert search(model, seq="max", **keys).trials == result.trials

    compared = search(model, seq=[16, int(1.3 * seq)], **keys | {"out": tmp_path / "both"})
    assert [bool(length.best) for length in read_run(compared.folder).lengths] == [True, False]
    assert compared.folder == tmp_path / "both" / "16" and "nothing fits" in str(compared)


@pytest.mark.slow
def test_a_longest_context_that_does_not_fit_a_second_time_gives_way_to_the_next_and_resumes_there(
    search, runner, tmp_path, monkeypatch
):
    once_fitted = Longest(seq=2048, fit=Trial(knobs=Candidate().knobs(), outcome="fits"), too_long=4096)
    monkeypatch.setattr("autofit.api.lengths._measure_longest", lambda *_: once_fitted)
    monkeypatch.setattr("autofit.api.lengths.lengths_from", lambda *_: [16, 2048])
    model, keys = tiny.folder(tmp_path, **WIDE), PINNED | {"seq": "max", "memory": "120MiB", "out": tmp_path / "run"}
    measure = runner.measure

    def interrupt_at_the_shorter_length(context, candidate, kind, deadline=None):
        if context.workload.seq == 16 and kind == "confirmation":
            raise KeyboardInterrupt
        return measure(context, candidate, kind, deadline)

    with monkeypatch.context() as first_start, pytest.raises(KeyboardInterrupt):
        first_start.setattr(runner, "measure", interrupt_at_the_shorter_length)
        search(model, **keys)
    result = search(model, **keys)
    (length,) = read_run(result.folder).lengths
    assert (length.seq, length.too_long) == (16, 2048) and result.best.confirmed
    (failed,) = result.folder.glob("too-long-2048-*")
    assert read_run(failed).diagnosis


@pytest.mark.parametrize(
    ("seq", "cause"),
    [
        ("8,192", "For one, write seq=8192"),
        ("32,768", "For one, write seq=32768"),
        ("4,000", "For one, write seq=4000"),
        ("2k,max", "seq=max is not a whole number"),
        ("2,3,4,5,6,7,8,9,10", "Give up to 8"),
    ],
)
def test_lengths_that_could_be_misread_are_refused(seq, cause, capsys):
    assert main(["plan", "model=mistral-7b", f"seq={seq}"]) == 2
    assert cause in capsys.readouterr().err


def test_two_short_lengths_are_a_list():
    request = request_from({"model": "m", "max_length": "256,128"})
    assert [each.settings.seq for each in (request, *request.longer)] == [128, 256]
