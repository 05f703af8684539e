"""What a plan answers: each method's cards, ranges of time and cost, and where a misfit would fit."""

import re
from pathlib import Path

import pytest
import tiny
from measured_search import h100_check_rows
from predictions import measured_rows

import autofit
from autofit.records.cost import time_range
from autofit.records.file import read_run, save_plan
from autofit.records.prediction import Prediction
from autofit.records.queries import best_of_plan
from autofit.records.trial import Trial
from autofit.report.terminal.answer import answer_text
from autofit.report.won_or_lost import _why_another_card
from autofit.report.wording.time_and_cost import cost_range_text, time_range_text
from autofit.spec.knobs import Candidate

SAVED_PLAN = Path(__file__).parent / "fixtures" / "reports" / "plan.json"
BF16 = {"dtype": "bf16", "autocast": "none", "optim": "adamw_torch_fused", "attention": "sdpa"}


def predicted(speed, *, is_estimated=False, is_near=False, **knobs):
    prediction = Prediction(card="h100", budget_bytes=1, is_uncertain=is_estimated or is_near, is_near_budget=is_near)
    knobs = Candidate(**knobs).knobs()
    return Trial(knobs=knobs, evidence="predicted", outcome="fits", tokens_per_second=speed, prediction=prediction)


def answer_of(result):
    return answer_text(read_run(result.folder), Path("run"))


@pytest.mark.parametrize(
    ("seconds", "cost", "expected"),
    [
        (18_000, 12.5, ("3.9-6.1 h", "$9-16")),
        (3000, 0.3, ("39-61 min", "$0-1")),
        (2_592_000, 2000, ("23-37 days", "$1,500-2,500")),
    ],
)
def test_a_range_is_22_percent_either_way_and_rounded_outwards(seconds, cost, expected):
    trial = predicted(100).model_copy(update={"run_seconds": seconds, "run_cost": cost})
    assert (time_range_text(trial), cost_range_text(trial)) == expected


@pytest.mark.slow
def test_the_time_of_each_held_out_screen_on_an_h100_is_within_its_range():
    rows = [row for row in measured_rows("held-out", h100_check_rows(), host=None) if row["speed"]]
    assert len(rows) == 12
    for row in rows:
        trial = row["predicted"]
        low, high = time_range(
            trial.model_copy(update={"run_seconds": 1 / trial.tokens_per_second, "speed_range": None})
        )
        assert low < 1 / row["speed"] < high


@pytest.mark.parametrize("prefer", ["speed", "quality"])
def test_an_estimated_fit_with_room_competes_and_one_near_its_budget_does_not(prefer):
    ddp = predicted(100, parallel="ddp", optim="adamw_bnb_8bit")
    fsdp = predicted(130, parallel="fsdp", is_estimated=True)
    assert best_of_plan([ddp, fsdp], prefer) == fsdp
    assert best_of_plan([ddp, predicted(130, parallel="fsdp", is_near=True)], prefer) == ddp
    plain_ddp = predicted(129, parallel="ddp", checkpointing="non-reentrant", checkpoint_layers=2)
    assert best_of_plan([plain_ddp, fsdp], prefer) == plain_ddp


def test_where_every_fit_is_an_estimate_one_with_room_still_beats_one_near_its_budget():
    roomy = predicted(100, is_estimated=True)
    assert best_of_plan([predicted(150, is_near=True, loss="chunked"), roomy], "speed") == roomy


def test_a_plan_of_many_cards_answers_for_each_method_in_one_screen():
    lines = answer_text(read_run(SAVED_PLAN), Path("run")).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and lines[0].startswith("PREDICTED")
    table = lines[2 : lines.index("")]
    assert [line.split()[0] for line in table if re.match(r"  \w", line)] == ["LoRA", "QLoRA", "full", "LISA"]
    assert "leave out loading, evaluating and saving" in " ".join(lines)


def test_another_plan_gets_another_folder_and_the_same_plan_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = read_run(SAVED_PLAN)
    second = first.model_copy(update={"prefer": "quality"})
    folders = [save_plan(run, None) for run in (first, second, first, second)]
    assert [folder.name for folder in folders] == ["llama-3.1-8b-1024-plan", "llama-3.1-8b-1024-2-plan"] * 2
    assert [read_run(folder).prefer for folder in folders[:2]] == ["speed", "quality"]


@pytest.mark.slow
def test_a_method_that_does_not_fit_is_offered_a_larger_card_and_more_cards(tmp_path):
    """7.2 billion weights with gradients and AdamW's state, all in bf16, are 54 GiB: on two cards, 27 GiB each."""
    keys = BF16 | {"seq": 256, "method": "full,lora", "micro_batch": 1, "rows": 10**6, "out": tmp_path}
    result = autofit.plan("mistral-7b", gpu="l40s", price=1.5, **keys)
    larger, more = read_run(result.folder).elsewhere
    assert [(row.card, row.processes, row.price) for row in (larger, more)] == [("a100-80gb", 1, None), ("l40s", 2, 3)]
    assert more.best.run_cost == pytest.approx(3 * 256e6 / more.best.tokens_per_second / 3600)
    assert re.search("full l40s no a100-80gb yes .* 2 x l40s FSDP maybe .3.00", " ".join(answer_of(result).split()))


@pytest.mark.slow
def test_on_four_cards_quality_takes_fsdp_with_plain_adamw_over_ddp_with_8_bits(tmp_path):
    """Under DDP, 8 billion weights in bf16 with two copies of the gradient and AdamW's state are 75 GiB."""
    keys = {"method": "full", "dtype": "bf16", "autocast": "none", "prefer": "quality", "out": tmp_path}
    best = autofit.plan("llama-3.1-8b", seq=4096, gpu="h100", processes=4, **keys).best
    assert (best.knobs["parallel"], best.knobs["optim"]) == ("fsdp", "adamw_torch_fused")


@pytest.mark.slow
def test_the_longest_context_has_a_column_for_each_method_with_its_host_memory(tmp_path):
    """Each of the 3 layers offloads its input, in a block of the next power of two."""
    model = tiny.folder(tmp_path, hidden_size=2048, intermediate_size=8192, max_position_embeddings=2**17)
    keys = BF16 | {
        "method": "full,lora",
        "offload": True,
        "lora_forward": "stock",
        "batch": 1,
        "out": tmp_path / "plan",
    }
    result = autofit.plan(model, seq="max", gpu="h100", memory="4GiB", **keys)
    full, lora = read_run(result.folder).longest_by_method
    assert (full.method, lora.method) == ("full", "lora") and full.seq < lora.seq == result.workload.seq
    block = next(2**power for power in range(40) if 2**power >= lora.seq * 2048 * 2)
    assert lora.best.prediction.pinned_bytes == 3 * block
    cells = rf"card LoRA full h100 {lora.seq:,} \[{6 * block / 2**30:.0f}\] {full.seq:,} \["
    assert re.search(cells, " ".join(answer_of(result).split()))


@pytest.mark.parametrize(("other_cost", "overlaps"), [(130, True), (190, False)])
def test_a_card_that_costs_more_says_so_if_the_ranges_overlap(other_cost, overlaps):
    """At 22% either way, $100 reaches $122, and $130 goes down to $101 but $190 only to $148."""
    best, other = (predicted(100).model_copy(update={"run_cost": cost}) for cost in (100, other_cost))
    assert ("ranges of cost overlap" in _why_another_card(other, best)) == overlaps
