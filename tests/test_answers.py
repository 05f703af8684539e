"""A run's time and cost, what a plan says when nothing fits, and the pace of the user's own machine."""

import json
import subprocess
import sys

import pytest
import tiny
from measured_search import h100_search
from transformers import Trainer, TrainingArguments

import autofit
from autofit.api.requests import request_from
from autofit.cli import main
from autofit.records.file import save_run
from autofit.report.wording.time_and_cost import time_text

SMALL = {"seq": 32, "batch": 2, **tiny.ONE_CANDIDATE}
BF16 = {"dtype": "bf16", "autocast": "none", "optim": "adamw_torch_fused", "attention": "sdpa"}


@pytest.fixture
def plan(tmp_path):
    model = tiny.folder(tmp_path)
    return lambda **given: autofit.plan(model, **SMALL | {"out": tmp_path / "plan"} | given)


def said(result):
    return " ".join(str(result).split())


def test_the_cheapest_run_is_the_least_of_hours_times_price(plan):
    prices = {"T4": 0.5, "a100": 0.001, "h100": 4}
    result = plan(rows="50k", epochs=2, price=prices)
    by_card = {trial.prediction.card: trial for trial in result.trials}
    assert list(by_card) == ["t4", "a100-80gb", "h100"]
    for trial, price in zip(by_card.values(), prices.values(), strict=True):
        assert trial.run_seconds == pytest.approx(50_000 * 2 * 32 / trial.tokens_per_second)
        assert trial.run_cost == pytest.approx(trial.run_seconds / 3600 * price)
    assert result.best == by_card["a100-80gb"] == autofit.load(result.folder).best
    assert "2 epochs of 50,000 rows" in said(result)
    assert "rows=50000 epochs=2 price=0.001" in said(result).replace("\\ ", "")


def test_a_card_that_may_not_fit_is_not_counted_and_one_price_is_not_the_cheapest(plan):
    needs = plan(gpu="t4").best.peak_bytes + 64 * 2**20
    result = plan(gpu=[f"t4:memory={int(1.02 * needs / 0.95)}", "h200", "h100"], rows=9, price="h200:3")
    assert "t4 maybe" in said(result) and "h100 yes" in said(result) and "cheapest" not in said(result)
    assert "No price was given for t4, h100" in said(result)


def test_a_configs_epochs_count_in_its_time(tmp_path):
    (file := tmp_path / "train.yaml").write_text(f"base_model: {tiny.folder(tmp_path)}\nnum_epochs: 4\n")
    assert request_from({"from_config": file}).settings.epochs == 4
    assert request_from({"from_config": file, "epochs": 2}).settings.epochs == 2


def test_a_plan_that_is_asked_again_needs_no_torch_and_takes_new_prices(plan, tmp_path):
    keys = [f"{key}={value}" for key, value in (SMALL | {"model": tiny.folder(tmp_path), "gpu": "t4"}).items()]
    script = "import sys; from autofit.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    first = plan(gpu="t4")
    command = [sys.executable, "-c", script, "plan", *keys, "rows=100", "price=3", f"out={tmp_path / 'again'}"]
    assert subprocess.check_output(command, text=True).split()[-1] == "False"
    again = autofit.load(tmp_path / "again").best
    assert again.tokens_per_second == first.best.tokens_per_second and again.run_cost and not first.best.run_cost

    tiny.folder(tmp_path, hidden_size=256)
    assert plan(gpu="t4").best.breakdown.weights_bytes > 2 * first.best.breakdown.weights_bytes


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("plan gpu=t4 price=2", "price needs the run's size. Add rows="),
        ("search epochs=2", "epochs needs the run's size"),
        ("plan rows=9 gpu=t4,h100 price=2", "1 price for 2 named cards. Name them, as in price=t4:2,h100:2"),
        ("plan rows=9 price=2", "1 price for 0 named cards"),
        ("plan rows=9 gpu=t4 price=0,40", "is not a number above 0"),
        ("plan rows=9 gpu=t4 price=h100:2", "price names h100, which is not among gpu=t4"),
        ("plan rows=9 price=t4:1,2", "must name each card once"),
        ("plan rows=9 price=t5:1", "price names t5, which is not in the catalogue"),
        ("search rows=9 price=t4:1,h100:2", "takes one price"),
        ("plan rows=1.5", "is not a whole number"),
        ("plan rows=9 epochs=0", "is not a number above 0"),
        ("search calibration=run", "calibration is for `plan`"),
        ("plan calibration=tests/fixtures/format-1", "ran on a CPU"),
    ],
)
def test_a_size_or_a_price_that_cannot_be_used_is_refused(keys, cause, capsys):
    assert main([*keys.split(), "model=mistral-7b", "seq=128"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "rows"), [("50k", 50_000), ("1,200,000", 1_200_000), ("1.1M", 1_100_000), (7, 7)])
def test_rows_are_read_as_people_type_them(typed, rows):
    settings = request_from({"model": "m", "seq": 8, "rows": typed, "price": "$2.50/h"}).settings
    assert (settings.rows, settings.price) == (rows, (("", 2.5),))


def test_times_are_given_in_the_nearest_unit():
    seconds = (45, 600, 3599, 7800, 90_000, 864_000)
    assert list(map(time_text, seconds)) == ["45 s", "10 min", "1 h", "2 h 10 min", "25 h", "10.0 days"]


@pytest.mark.slow
def test_a_search_counts_the_datas_own_tokens_and_its_trainer_runs_those_epochs(search, tmp_path):
    lengths = [5, 9, 30, 12, 20, 8]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.token_rows(lengths))))
    given = SMALL | {"data": data, "batching": "fixed", "memory": "200MiB", "out": tmp_path / "run"}
    result = search(tiny.folder(tmp_path), epochs=2, price=3600, **given)
    assert result.best.run_seconds == pytest.approx(2 * sum(lengths) / result.best.tokens_per_second)
    assert result.best.run_cost == pytest.approx(result.best.run_seconds)
    assert result.trainer(weights="random", output_dir=tmp_path).args.num_train_epochs == 2

    again = search(tiny.folder(tmp_path), rows=600, **given)
    assert len(again.trials) == len(result.trials) and again.best.run_cost is None
    assert again.best.run_seconds == pytest.approx(100 * sum(lengths) / again.best.tokens_per_second)


@pytest.mark.slow
def test_tuning_takes_the_runs_size_from_the_trainer(tuning):
    args = TrainingArguments("out", per_device_train_batch_size=2, max_steps=50, report_to=[], use_cpu=True)
    trainer = Trainer(tiny.model(), args, train_dataset=tiny.token_rows([16] * 8))
    result = autofit.tune_trainer(trainer, price=1, trials=1, memory="200MiB")
    assert result.best.run_seconds == pytest.approx(50 * 2 * 16 / result.best.tokens_per_second)
    assert "Training 50 steps would take" in said(result)


def test_short_rows_wait_for_the_host_and_have_a_range_until_it_is_known(plan):
    usual, fast = plan(gpu="h100").best, plan(gpu="h100:host=1").best
    slowest, fastest = usual.speed_range
    assert slowest < usual.tokens_per_second < fastest == pytest.approx(fast.tokens_per_second)
    assert fast.speed_range is None


def test_a_plan_on_short_rows_still_pays_each_micro_batchs_floor(plan, tmp_path):
    """A tiny model's time is all launches, so a row costs the same however long it is."""
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.token_rows([32, *[4] * 27]))))
    full, short = plan(gpu="h100", rows=28).best, plan(gpu="h100", data=data).best
    assert short.run_seconds == pytest.approx(full.run_seconds, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("pace", [0.5, 1.5])
def test_a_calibrated_plan_follows_the_machine_that_was_measured(pace, tmp_path):
    """On the H100 that ran that search, this other model made 2,074 tokens/s."""
    run = h100_search()
    trials = [trial.model_copy(update={"tokens_per_second": pace * trial.tokens_per_second}) for trial in run.trials]
    save_run(run.model_copy(update={"trials": tuple(trials[2:4])}), tmp_path)
    knobs = BF16 | {"method": "full", "micro_batch": 1, "checkpointing": "none", "autocast": "bf16", "loss": "standard"}
    result = autofit.plan("smollm2-135m", seq=256, batch=8, calibration=tmp_path, out=tmp_path / "plan", **knobs)
    assert result.best.prediction.card == "h100" and result.best.speed_range is None
    assert result.best.tokens_per_second == pytest.approx(pace * 2074, rel=0.15)


def test_when_nothing_fits_the_change_that_is_named_does(tmp_path, capsys):
    """The logits of 4,096 tokens over 200,000 words are 3 GiB, and the rest of this model is next to nothing."""
    keys = {"model": tiny.folder(tmp_path, vocab_size=200_000), "gpu": "h100", "memory": "4GiB", "out": tmp_path / "p"}
    keys = SMALL | BF16 | keys | {"seq": 4096, "loss": "standard"}
    with pytest.raises(autofit.NothingFits) as error:
        autofit.plan(**keys)
    assert "The change that helps most is loss=chunked (low-memory loss): that fits" in said(error.value)
    remedies = [remedy.settings for remedy in error.value.result.diagnosis.remedies]
    assert [list(each) for each in remedies] == [["loss"], ["seq"]]
    for remedy in remedies:
        assert autofit.plan(**keys | remedy).best.fits


@pytest.mark.slow
def test_a_smaller_card_that_fits_where_a_larger_does_not_is_explained(tmp_path):
    """With no flash kernel, grouped-query attention keeps 4 heads x 16,384 x 16,384 scores in fp32: 4 GiB a layer."""
    knobs = {"method": "lora", "attention": "sdpa", "checkpointing": "none", "optim": "adamw_torch"}
    result = autofit.plan(tiny.folder(tmp_path), seq=16384, batch=1, gpu="rtx-3060,t4", out=tmp_path / "plan", **knobs)
    explanation = "LoRA fits on rtx-3060 and not on t4, which has more memory. It has no bf16 and no flash attention."
    assert f"{explanation} Its activations take" in said(result)


@pytest.mark.slow
def test_the_time_at_the_longest_context_counts_both_sequences_of_a_pair(plan):
    result = plan(seq="max", objective="reward", rows=1000, gpu="h100")
    [length] = json.loads(result.to_json())["lengths"]
    tokens = length["best"]["run_seconds"] * length["best"]["tokens_per_second"]
    assert tokens == pytest.approx(1000 * 2 * length["seq"])


def test_a_plans_commands_stay_whole_in_a_narrow_terminal(plan, monkeypatch, capsys):
    result = plan(gpu="h100")
    monkeypatch.setenv("COLUMNS", "50")
    assert main(["show", str(result.folder)]) == 0
    shown = capsys.readouterr().out
    assert f"autofit show {result.folder}\n" in shown
    assert str(result).partition("run this on h100:\n")[2].partition("\n\n")[0] in shown
