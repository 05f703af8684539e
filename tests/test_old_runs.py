"""Runs that earlier releases really saved. Never regenerate a fixture: every later release must open it.

saved-by-0.1.0 is of commit 186d625, and saved-by-0.3.0 of cc0baaa. Each searched LoRA of rank 4 on a Llama of 4 layers,
at 2 x 2 rows of 16 tokens, with 3 layers checkpointed and the chunked loss.
"""

import json
import math
from pathlib import Path

import pytest
import tiny
from test_saved_runs import holds

import autofit
from autofit.cli import main
from autofit.records.file import read_run, save_run

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ["0.1.0", "0.3.0"]


def saved_by(release):
    return json.loads((FIXTURES / f"saved-by-{release}" / "result.json").read_text())


def written(saved, folder):
    (folder / "result.json").write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_an_old_run_opens_whole_and_shows(release, tmp_path, capsys):
    saved = saved_by(release)
    assert saved["environment"]["versions"]["autofit-train"] == release
    assert holds(json.loads(autofit.load(written(saved, tmp_path)).to_json()), saved)
    assert main(["show", str(tmp_path)]) == 0
    assert f"{saved['best']['tokens_per_second']:,.0f}" in capsys.readouterr().out
    assert (tmp_path / "report.html").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_an_old_run_builds_the_trainer_that_it_measured(release, tmp_path):
    saved = saved_by(release)
    rows = [{"input_ids": [5] * 16, "labels": [5] * 16}] * 4
    quiet = {"output_dir": tmp_path, "max_steps": 1, "save_strategy": "no", "report_to": "none"}
    trainer = autofit.load(written(saved, tmp_path)).trainer(weights="random", train_dataset=rows, **quiet)
    assert math.isfinite(trainer.train().training_loss)

    args, model, measured = trainer.args, trainer.model, saved["best"]["breakdown"]
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.optim) == (2, 2, "adamw_torch")
    assert sum(layer.gradient_checkpointing for layer in model.base_model.model.model.layers) == 3
    assert sum(weight.nbytes for weight in model.parameters()) == measured["weights_bytes"]
    assert sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) == measured["gradients_bytes"]


def test_experts_stay_whole_in_a_run_from_before_they_were_quantized():
    old, newer = (read_run(FIXTURES / f"saved-by-{release}").workload for release in RELEASES)
    assert (old.has_4bit_experts, newer.has_4bit_experts) == (False, True)


def test_knobs_that_came_later_count_as_pinned():
    assert not {"recompute", "mlp"} & saved_by("0.1.0")["choices"].keys()
    choices = read_run(FIXTURES / "saved-by-0.1.0").choices
    assert (choices["recompute"], choices["mlp"], choices["loss"]) == (("layer",), ("whole",), ("chunked",))


def test_the_users_own_settings_are_an_old_runs_baseline(tmp_path):
    saved = saved_by("0.1.0")
    saved["before"] = saved["trials"][0]
    assert read_run(written(saved, tmp_path)).baseline.peak_bytes == saved["before"]["peak_bytes"]


def test_a_config_whose_keys_were_not_recorded_is_exported_and_not_rebuilt(tmp_path):
    saved = saved_by("0.1.0") | {"origin": {"path": "/configs/train.yaml", "format": "trl"}}
    shown = str(autofit.load(written(saved, tmp_path)))
    assert "autofit export" in shown and "result.trainer(" not in shown


# Of 2 + 3 layers, three were every second one, and another count was the first ones.
@pytest.mark.parametrize(("counted", "of_the_language_model"), [(3, 2), (4, 2), (5, "all"), ("all", "all")])
def test_a_run_that_counted_a_towers_layers_keeps_the_depth_that_it_measured(counted, of_the_language_model, tmp_path):
    saved = saved_by("0.1.0") | {"layers": 2 + 3}
    saved["workload"]["config"] = tiny.config("gemma3")
    for trial in (saved["best"], *saved["trials"]):
        trial["knobs"]["checkpoint_layers"] = counted
    run = read_run(written(saved, tmp_path))
    assert (run.layers, run.best.knobs["checkpoint_layers"]) == (3, of_the_language_model)
    assert run.best in run.trials
    save_run(run, tmp_path)
    assert read_run(tmp_path) == run
