"""Choosing the attention backend on real steps. A stand-in plays cuDNN, so nothing here is evidence about a GPU."""

import contextlib
import json
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tables
import tiny
import torch

from autofit.api.requests import request_from
from autofit.api.search import search_in
from autofit.records.real_steps import with_dynamic_batching
from autofit.records.trial import Trial
from autofit.runner.local import LocalRunner
from autofit.searching.refining.backend import with_faster_backend
from autofit.searching.remedies import other_knobs
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.settings import resolve_workload

WITHOUT = {"method": "full", "dtype": "bf16", "cudnn_attention": False}
WINNER = Trial(knobs=WITHOUT, outcome="fits", confirmed=True, tokens_per_second=9_000)
PAUSE = 0.4


def chosen(own, other, confirmation="fits", allowed=(True, False)):
    def measure(candidate, kind):
        if kind == "backends":
            return Trial(knobs=WITHOUT, kind=kind, outcome="fits", timings=own, other_backend_timings=other)
        return Trial(knobs=candidate.knobs(), kind=kind, outcome=confirmation, confirmed=confirmation == "fits")

    best = with_faster_backend(SimpleNamespace(choices={"cudnn_attention": allowed}), WINNER, measure)
    return best.knobs["cudnn_attention"], best.tokens_per_second


def test_the_faster_backend_wins_once_it_is_confirmed_and_has_the_speed_of_its_real_steps():
    assert chosen((100, 100), (120, 120)) == (True, 120)
    assert chosen((100, 100), (120, 120), confirmation="oom") == (False, 100)
    assert chosen((100, 100), (120, 120), allowed=(False,)) == (False, 100)
    # 300 tokens take 1 s and then 3 s, which is 600 in 4.
    assert chosen((300, 100), (30, 30)) == (False, 150)


def test_dynamic_batching_has_the_speed_that_was_measured_and_not_a_product():
    plan = DynamicBatching(budgets=[(0, 40)], safest_depth=0, longest=50, floor_tokens=20, gains=(15.0, 15.0))
    timed = Trial(knobs=WITHOUT, kind="retiming", outcome="fits", plan=plan, timings=(6_000, 12_000))
    assert with_dynamic_batching(WINNER, WINNER, timed).tokens_per_second == pytest.approx(8_000)


def test_a_search_that_compares_the_backends_can_still_say_what_would_fit():
    table = tables.invented_table(0, model="mistral-7b", seq=8192, method="lora", checkpointing="none")
    request = replace(table.request, choices=table.request.choices | {"cudnn_attention": (True, False)})
    assert any("checkpointing" in change.settings for change in other_knobs(request, table.context))


@pytest.fixture
def runner_with_a_slow_cudnn(tmp_path, monkeypatch):
    """While cuDNN is allowed, its workers pause at each new shape of half-precision attention."""
    folder = tmp_path / "stand-in"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import time, torch\n"
        "sdpa, seen = torch.nn.functional.scaled_dot_product_attention, set()\n"
        "def pausing(query, *args, **options):\n"
        "    is_cudnn = torch.backends.cuda.cudnn_sdp_enabled() and query.dtype != torch.float32\n"
        "    if is_cudnn and query.shape not in seen:\n"
        "        seen.add(query.shape)\n"
        f"        time.sleep({PAUSE})\n"
        "    return sdpa(query, *args, **options)\n"
        "torch.nn.functional.scaled_dot_product_attention = pausing\n"
    )
    monkeypatch.setattr(sys, "path", [sys.path[0], str(folder), *sys.path[1:]])
    with LocalRunner("cpu") as runner:
        probe = runner.probe

        def with_cudnn(*arguments):
            found = probe(*arguments)
            return replace(found, device=replace(found.device, has_cudnn_attention=True))

        runner.probe = with_cudnn
        yield runner


@pytest.mark.slow
def test_a_backend_that_pauses_at_each_new_shape_is_left_out_and_the_winner_trains_without_it(
    runner_with_a_slow_cudnn, tmp_path, monkeypatch
):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.token_rows(range(8, 128))))
    settings = tiny.ONE_CANDIDATE | {
        "dtype": "bf16",
        "seq": 128,
        "batch": 4,
        "batching": "fixed,sorted",
        "device": "cpu",
    }
    request = request_from(settings | {"model": tiny.folder(tmp_path), "data": data, "out": tmp_path / "run"})
    result = search_in(runner_with_a_slow_cudnn, request, resolve_workload(request.settings), time.monotonic())
    assert result.complete and all(trial.knobs["cudnn_attention"] is False for trial in result.trials)
    timed = next(trial for trial in result._run.plan_trials if trial.kind == "backends")
    # A step has at most 4 rows of 128 tokens, and the first meets a new shape.
    assert timed.other_backend_timings[0] < 4 * 128 / PAUSE

    trainer, states = result.trainer(weights="random", output_dir=tmp_path / "out", max_steps=2, report_to="none"), []
    trainer.model.register_forward_hook(lambda *_: states.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.train()
    assert set(states) == {False} and torch.backends.cuda.cudnn_sdp_enabled()

    # Arguments cannot turn cuDNN off, so their speed must include its pauses.
    same_runner = contextlib.nullcontext(runner_with_a_slow_cudnn)
    monkeypatch.setattr("autofit.api.alternative_search.open_runners", lambda _: same_runner)
    bare = result._for_arguments(result.best)
    assert bare.knobs["cudnn_attention"] and min(bare.timings) < 4 * 128 / PAUSE
