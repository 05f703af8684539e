"""Returned arguments train by themselves, or are refused. What that takes is measured when first asked for."""

import math
import os

import capped
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from tiny import MIB, PLAIN

import autofit
from autofit.api.alternatives import Alternatives
from autofit.errors import AutofitError
from autofit.records.bare_arguments import arguments_target, for_callbacks
from autofit.records.run import Run
from autofit.records.target import Target
from autofit.records.trial import Trial
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request

LORA_WINNER = {"method": "lora", "dtype": "bf16", "adapter_dtype": "bf16", "loss": "chunked", "lora_forward": "lean"}
LORA_WINNER |= {"checkpointing": "non-reentrant", "checkpoint_layers": 5, "recompute": "pointwise", "offload": False}


def run_that_searched(config=None, depths=("all", 7, 6, 5, 4, 3, 2, 1), **pins):
    choices = read_request({"model": "tiny", "seq": 16, "batch": 2, **pins}).choices | {"checkpoint_layers": depths}
    best = Trial(knobs=Candidate(**LORA_WINNER).knobs(), outcome="fits", confirmed=True)
    workload = {"model": "tiny", "seq": 16, "effective_batch": 2, "config": config or {}}
    return Run(budget_bytes=MIB, workload=workload, choices=choices, layers=8, best=best, trials=(best,))


def choices_for_arguments(**searched):
    run = run_that_searched(**searched)
    return arguments_target(run, run.best).choices


def test_what_was_not_pinned_is_as_a_stock_model_has_it():
    stock = {"method": "full", "dtype": "fp32", "adapter_dtype": "fp32", "loss": "standard", "lora_forward": "stock"}
    choices = choices_for_arguments()
    assert {name: choices[name] for name in stock} == {name: (value,) for name, value in stock.items()}
    assert choices["recompute"] == ("layer",)
    assert set(choices["checkpoint_layers"]) == {"all", *(math.ceil(8 / every) for every in range(2, 9))}
    assert choices_for_arguments(config={"dtype": "bfloat16"})["dtype"] == ("bf16",)
    on_an_h100 = run_that_searched()
    on_an_h100.choices["cudnn_attention"] = (True, False)
    assert arguments_target(on_an_h100, on_an_h100.best).choices["cudnn_attention"] == (True,)


def test_the_advice_names_only_the_knobs_that_the_winner_has():
    run = run_that_searched()
    advice = arguments_target(run, run.best).instead
    assert advice.endswith("by searching with method=lora dtype=bf16 adapter_dtype=bf16.")


def test_what_was_pinned_is_the_users_to_supply():
    pins = {"method": "lora", "dtype": "bf16", "loss": "chunked", "checkpointing": "non-reentrant"}
    choices = choices_for_arguments(depths=(5,), **pins)
    assert (choices["method"], choices["dtype"], choices["loss"]) == (("lora",), ("bf16",), ("chunked",))
    run = run_that_searched(depths=(5,), **pins)
    assert for_callbacks(run, run.best.candidate).checkpointed(8) == 5
    # The winner's own depth would undo the deeper checkpointing of the arguments.
    assert for_callbacks(run_that_searched(), run.best.candidate).checkpoint_layers is None


def forbid_measuring(monkeypatch):
    monkeypatch.setattr("autofit.api.alternative_search.open_runners", lambda _: pytest.fail("It measured again."))


@pytest.mark.slow
def test_arguments_fit_in_a_stock_trainer_where_the_winners_own_do_not(search, elsewhere, tmp_path, monkeypatch):
    sizes, cap = {"vocab_size": 8192}, 75 * MIB
    pins = PLAIN | {"loss": None, "method": "full", "checkpointing": "none", "micro_batch": "1,4"}
    model = tiny.folder(tmp_path, **sizes)
    found = search(model, seq=256, batch=4, memory=cap, **pins)
    # Speed decides among the fits, so the winner is the one here that needs the chunked loss to fit.
    chunked = found._confirmed(found.best_for(micro_batch=4))
    run = found._run.model_copy(update={"best": chunked})
    result, saved = autofit.Result(run, found.folder, Alternatives(run, found.folder)), found.to_json()
    assert chunked.knobs["loss"] == "chunked"

    args = result.training_arguments(output_dir=tmp_path)
    for micro_batch, runs_out in ((args.per_device_train_batch_size, False), (4, True)):
        fields = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 4 // micro_batch}
        trained = elsewhere(capped.train_plain, cap, tiny.config(**sizes), fields | {"use_cpu": True}, 256, steps=2)
        assert trained["ran_out"] == runs_out

    forbid_measuring(monkeypatch)
    applied = result.apply(transformers.TrainingArguments(tmp_path, use_cpu=True))
    assert applied.per_device_train_batch_size == args.per_device_train_batch_size == 1
    assert autofit.load(found.folder).to_json() == saved


@pytest.mark.slow
def test_a_lean_winner_is_measured_again_with_pefts_own_forward_even_in_a_read_only_folder(
    search, tmp_path, monkeypatch, capsys
):
    folder = search(tiny.folder(tmp_path), seq=16, batch=2, **tiny.ONE_CANDIDATE | tiny.LORA).folder
    result, files = autofit.load(folder), sorted(folder.iterdir())
    assert result.best.knobs["lora_forward"] == "lean"
    access = os.access  # Permissions do not bind root.
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != folder and access(path, *rest, **more))
    result.training_arguments(output_dir=tmp_path)
    assert "no low-memory LoRA" in " ".join(capsys.readouterr().err.split()) and sorted(folder.iterdir()) == files

    forbid_measuring(monkeypatch)
    setting = autofit.load(folder)._for_arguments(result.best)
    assert setting.knobs["lora_forward"] == "stock" and setting.confirmed and setting.gradient.is_exact


@pytest.mark.slow
def test_a_classifiers_arguments_give_the_whole_batchs_gradient_or_are_refused(search, tmp_path):
    def gradient_norm(args):
        rows = [row | {"labels": number % 2} for number, row in enumerate(tiny.token_rows([16] * 4))]
        trainer = transformers.Trainer(tiny.model("bert", "AutoModelForSequenceClassification"), args, None, rows)
        trainer.train()
        return torch.tensor(trainer.state.log_history[0]["grad_norm"])

    fields = QUIET | {"output_dir": tmp_path, "max_steps": 1, "logging_strategy": "steps", "logging_steps": 1}
    found = search(tiny.folder(tmp_path, "bert"), seq=16, batch=4, task="classification", **tiny.ONE_CANDIDATE)
    with pytest.raises(AutofitError, match=r"scales this model's gradient wrongly.*result\.apply\(trainer\)"):
        found.training_arguments(**fields)

    unpinned = found._run.model_copy(update={"choices": found._run.choices | {"micro_batch": (1, 2, 4)}})
    args = autofit.Result(unpinned, found.folder, Alternatives(unpinned, found.folder)).training_arguments(**fields)
    given = gradient_norm(args)
    whole = gradient_norm(transformers.TrainingArguments(use_cpu=True, per_device_train_batch_size=4, **fields))
    torch.testing.assert_close(given, whole, rtol=1e-3, atol=0)


@pytest.mark.slow
def test_a_setting_that_cannot_fit_or_be_measured_here_is_an_error_that_says_why(search, tmp_path, monkeypatch):
    pins = tiny.ONE_CANDIDATE | {"loss": "chunked"}
    found = search(tiny.folder(tmp_path, vocab_size=8192), seq=1024, batch=1, memory=70 * MIB, **pins)
    target = Target(name="this file", instead="Use another.", choices={"loss": ("standard",)})
    on_a_gpu = found._run.model_copy(update={"environment": found.environment.model_copy(update={"device": "cuda"})})
    with pytest.raises(AutofitError, match=r"cannot be measured here. This run was measured on a GPU.*Use another"):
        Alternatives(on_a_gpu, found.folder).best_for(target)
    for _ in range(2):
        with pytest.raises(AutofitError, match=r"No setting that this file can express was found to fit in 66"):
            Alternatives(found._run, found.folder).best_for(target)
        forbid_measuring(monkeypatch)
