"""`optim=muon`: against torch's two optimizers stepped by hand, and where only a Trainer can have it."""

import copy

import config_files
import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from config_files import AXOLOTL

import autofit
from autofit.cli import main
from autofit.devices.types import CUDA
from autofit.errors import BadInput
from autofit.predict.optimizer import TrainedWeight, optimizer_costs
from autofit.probing.optimizers import learn_optimizer
from autofit.records.bare_arguments import arguments_target
from autofit.records.file import read_run
from autofit.spec.optimizer_facts import WeightKind, WeightShape
from autofit.spec.optimizers import optimizer_named
from autofit.techniques.lisa import LisaCallback
from autofit.techniques.optimizer import install_optimizer, state_bytes

MUON = optimizer_named("muon")
ROWS = tiny.token_rows([12] * 8)
STEPS, RATE, DECAY = 4, 0.01, 0.1


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock_trainer(model, callbacks=None, **fields):
    usual = {"max_steps": STEPS, "learning_rate": RATE, "weight_decay": DECAY, "adam_beta2": 0.95, "max_grad_norm": 0}
    usual |= {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    args = transformers.TrainingArguments("out", use_cpu=True, **QUIET | usual | fields)
    return transformers.Trainer(model, args, train_dataset=ROWS, callbacks=callbacks)


def muon_trainer(model, callbacks=None, **fields):
    trainer = stock_trainer(model, callbacks, **fields)
    install_optimizer(trainer, MUON)
    return trainer


def step_by_hand(model):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices = [trained.pop(name) for name in list(trained) if ".layers." in name and trained[name].ndim == 2]
    groups = [
        {"params": [weight for weight in trained.values() if weight.ndim == 2], "weight_decay": DECAY},
        {"params": [weight for weight in trained.values() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    muon = torch.optim.Muon(matrices, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    for step in range(STEPS):
        ids = torch.tensor([row["input_ids"] for row in ROWS[2 * step : 2 * step + 2]])
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, num_items_in_batch=22).loss.backward()
        for optimizer in (muon, adamw):
            for group in optimizer.param_groups:
                group["lr"] = RATE * (1 - step / STEPS)  # Trainer's linear schedule.
            optimizer.step()
        model.zero_grad()


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.named_parameters()), dict(other.named_parameters()), atol=1e-6, rtol=0)


@pytest.mark.parametrize("has_adapters", [False, True], ids=["full", "lora"])
def test_it_trains_as_torchs_muon_and_adamw_do_by_hand(has_adapters):
    model = tiny.model("qwen2", num_hidden_layers=1)
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]))
    by_hand = copy.deepcopy(model)
    muon_trainer(model).train()
    step_by_hand(by_hand)
    assert_same_weights(model, by_hand)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights():
    whole = tiny.model(num_hidden_layers=1)
    resumed = copy.deepcopy(whole)
    muon_trainer(whole, save_strategy="steps", save_steps=2).train()
    muon_trainer(resumed).train(resume_from_checkpoint="out/checkpoint-2")
    assert_same_weights(resumed, whole)


def test_under_lisa_only_the_drawn_layer_has_state():
    model = tiny.model()
    trainer = muon_trainer(model, [LisaCallback(layers=1, interval=1)])
    trainer.train()
    layer = model.model.layers[0]
    outside = [weight for name, weight in model.named_parameters() if ".layers." not in name]
    moments = sum(weight.nbytes * (1 if weight.ndim == 2 else 2) for weight in layer.parameters())
    moments += 2 * sum(weight.nbytes for weight in outside)
    assert state_bytes(trainer.optimizer) == pytest.approx(moments, abs=4 * 5)  # AdamW counts steps for five weights.


def test_its_learned_costs_are_those_of_five_newton_schulz_iterations():
    short, long = 4096, 14336
    weights = [TrainedWeight(WeightShape(WeightKind.LAYER_MATRIX, (1, short, long)), entry_bytes=4)]
    costs = optimizer_costs(weights, MUON, learn_optimizer("muon"), CUDA)
    assert costs.state == [4 * short * long]
    assert costs.flops == 5 * (4 * short**2 * long + 2 * short**3)
    assert costs.temporaries.count(2 * short**2) >= 2  # The Gram matrix and its square, in bf16.


def test_what_cannot_say_it_is_refused_with_what_can(tmp_path, capsys):
    run = config_files.saved_run(optim="muon")
    with pytest.raises(BadInput, match=r"cannot say optim=muon.*result\.trainer\(\)"):
        arguments_target(read_run(run), read_run(run).best)
    for target in ("axolotl", "json"):
        assert main(["export", run, f"to={target}"]) == 2
        assert "optim=muon" in capsys.readouterr().err
    assert main(["export", run, "to=script"]) == 0

    tiny.folder(tmp_path)
    with pytest.raises(BadInput, match="cannot say optim=muon"):
        config_files.request_for(AXOLOTL, optim="muon")
    with pytest.raises(BadInput, match=r"cannot say optim=muon\. Use autofit\.tune_trainer"):
        autofit.tune(tiny.model(), stock_trainer(tiny.model()).args, seq=8, optim="muon")


def test_arguments_and_files_get_the_other_optimizer_that_was_searched():
    run = config_files.saved_run(optim="muon", searched={"optim": ("muon", "adamw_torch")})
    assert arguments_target(read_run(run), read_run(run).best).choices["optim"] == ("adamw_torch",)
    assert config_files.narrowed(run, "json")[1].choices["optim"] == ("adamw_torch",)


@pytest.mark.slow
@pytest.mark.usefixtures("tuning")
def test_tune_trainer_measures_it_and_gives_it_to_the_trainer():
    model = tiny.model(num_hidden_layers=1)
    by_hand = copy.deepcopy(model)
    trainer = stock_trainer(model)
    pins = {"micro_batch": 2, "checkpointing": "none", "loss": "standard", "batching": "fixed", "trials": 2}
    result = autofit.tune_trainer(trainer, optim="muon", **pins)
    assert "Muon in place of AdamW" in str(result)
    assert result.best.breakdown.optimizer_bytes < result.baseline.breakdown.optimizer_bytes
    trainer.train()
    step_by_hand(by_hand)
    assert_same_weights(model, by_hand)
