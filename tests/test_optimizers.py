"""Optimizers by name: what autofit learns of each, against what Trainer's own holds, and those that it refuses."""

import dataclasses
import functools
import importlib.util
import math
import subprocess
import sys
import types

import config_files
import pytest
import tiny
import torch
from bitsandbytes.optim import GlobalOptimManager
from capped import QUIET
from predictions_cpu import compare
from tables import H100, context_for
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

import autofit
from autofit.devices.types import CPU, CUDA
from autofit.errors import BadInput
from autofit.models.weight_shapes import shapes_of
from autofit.predict.formula import Formula
from autofit.predict.optimizer import TrainedWeight, optimizer_costs
from autofit.predict.planning.predictor import predict
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.optimizers import learn_optimizer
from autofit.probing.probe import probe_model
from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.report.wording.trials import change_text
from autofit.searching.space import Space
from autofit.spec import optimizers
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.optimizer_facts import WeightKind, WeightShape
from autofit.spec.optimizers import OPTIMIZERS, optimizer_named
from autofit.spec.workload import ScriptFacts, Workload
from autofit.techniques.optimizer import OptimizerCheck, state_bytes

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
TRAINERS_NAMES = [each.value for each in OptimizerNames]
USABLE = [name for name in TRAINERS_NAMES if not optimizer_named(name).obstacle()]
MISTRAL = {"model": "mistral-7b", "seq": 512}


@pytest.fixture(autouse=True)
def no_overrides_left():
    yield
    GlobalOptimManager.get_instance().initialize()


@functools.cache
def with_gradients(dtype):
    """It has biases, fused experts, and matrices both above and below the size from which state is quantized."""
    model = tiny.model("qwen2_moe", num_hidden_layers=1).to(dtype)
    ids = torch.arange(7, 39)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    return model


def storage_of(value):
    """Return the tensors that hold a value of the state, less counters and tables of codes."""
    parts = [value.codes, value.scale] if hasattr(value, "codes") else [value]  # torchao wraps these.
    return [part for part in parts if torch.is_tensor(part) and part.ndim]


def costs_of(name, weights, device):
    return optimizer_costs(weights, optimizer_named(name), learn_optimizer(name), device)


def test_every_name_of_trainers_is_declared_and_is_found_in_its_source():
    assert optimizers.names_in_trainer() == TRAINERS_NAMES
    declared = {name for name, optimizer in OPTIMIZERS.items() if not optimizer.factory}
    assert declared | {"adamw_8bit"} == set(TRAINERS_NAMES)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", USABLE)
def test_the_learned_state_is_a_real_models_and_a_trial_leaves_the_weights_alone(name, dtype, tmp_path):
    model = with_gradients(dtype)
    before = [weight.detach().clone() for weight in model.parameters()]
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, optim=name, learning_rate=0.0))
    real = trainer.create_optimizer()
    getattr(real, "train", lambda: None)()
    with torch.compiler.set_stance("force_eager"):
        real.step()
    OptimizerCheck().verify_step(types.SimpleNamespace(candidate=Candidate(optim=name)), trainer)
    values = [value for state in real.state.values() for key, value in state.items() if not key.startswith("qmap")]
    held = sorted(tensor.nbytes for value in values for tensor in storage_of(value))

    weights = [TrainedWeight(shape, dtype.itemsize) for shape in shapes_of(model).values()]
    assert sorted(costs_of(name, weights, CPU).state) == held
    assert all(map(torch.equal, model.parameters(), before))
    assert optimizer_named(name).is_bitsandbytes == type(real).__module__.startswith("bitsandbytes")
    assert optimizer_named(name).is_paged == getattr(real, "is_paged", False)


def test_factored_state_grows_with_the_sides_of_a_large_matrix():
    head = TrainedWeight(WeightShape(WeightKind.OTHER_MATRIX, (1, 4096, 128_256)), entry_bytes=2)
    assert sorted(costs_of("adafactor", [head], CUDA).state) == [4 * 4096, 4 * 128_256]


def test_unfused_adamw_takes_every_root_at_once_on_a_card_and_one_after_another_on_a_cpu():
    weights = [TrainedWeight(WeightShape(WeightKind.LAYER_MATRIX, (1, 100, side)), 4) for side in (100, 300, 250, 100)]
    assert costs_of("adamw_torch", weights, CUDA).temporaries == [40_000, 120_000, 100_000, 40_000]
    assert costs_of("adamw_torch", weights, CPU).temporaries == [120_000, 100_000, 100_000]
    assert costs_of("adamw_torch_fused", weights, CUDA).temporaries == []


@pytest.mark.slow
def test_the_peak_in_adafactors_step_is_the_real_trainers():
    row = compare("llama", Candidate(optim="adafactor", dtype="bf16", micro_batch=1, accumulation=4), seq=8)
    phases = row["predicted"].prediction.phases
    assert max(phases, key=lambda phase: sum(phases[phase].values())) == "optimizer"
    assert row["predicted"].peak_allocated_bytes == pytest.approx(row["allocated"], rel=0.02)


def test_learning_leaves_the_users_training_alone(tmp_path):
    model = with_gradients(torch.float32)
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, optim="adamw_bnb_8bit"))
    trainer.create_optimizer()
    random_state = torch.get_rng_state()
    assert learn_optimizer.__wrapped__("lion_8bit").smallest_large == 4096
    assert [each[0] for each in GlobalOptimManager.get_instance().module_weight_config_triple] == [
        model.get_input_embeddings()
    ]
    assert torch.equal(torch.get_rng_state(), random_state) and trainer.accelerator.state.distributed_type


def test_a_default_search_tries_only_adamws():
    expected = ("adamw_torch_fused", "adamw_torch", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
    assert read_request(MISTRAL).choices["optim"] == expected


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("adafacter", "Did you mean optim=adafactor"),
        ("adamw_torch,lomo", "optim=lomo updates each weight during backward.*use optim=adafactor"),
        ("galore_adamw_layerwise", "cannot accumulate"),
        ("galore_adamw", "needs optim_target_modules.*autofit.tune"),
        ("adamw_torch_xla", "is for XLA.*Use optim=adamw_torch_fused"),
        ("schedule_free_adamw", "`pip install schedulefree`"),
        ("stable_adamw", "`pip install torch-optimi`"),
        ("adamw_torch_4bit", "`pip install torchao`"),
    ],
)
def test_one_that_cannot_be_measured_is_refused_with_what_to_do(name, complaint, monkeypatch):
    find_spec = importlib.util.find_spec
    missing = ("schedulefree", "optimi", "torchao")
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None if module in missing else find_spec(module))
    with pytest.raises(BadInput, match=complaint):
        read_request(MISTRAL | {"optim": name})


def test_a_name_that_a_newer_trainer_has_is_taken_and_is_not_called_adamw(monkeypatch):
    monkeypatch.setattr("autofit.spec.knobs.optimizer.names_in_trainer", lambda: ["dion"])
    assert read_request(MISTRAL | {"optim": "dion"}).choices["optim"] == ("dion",)
    assert "dion in place of AdamW" in Candidate(optim="dion").describe_change()


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"optim": "adagrad", "method": "lisa"}, "LISA drops the state"),
        ({"optim": "paged_ademamix_8bit", "method": "lisa"}, "LISA drops the state"),
        ({"optim": "paged_ademamix_8bit", "allow_spill": True}, "Leave allow_spill out"),
        ({"optim": "adafactor", "processes": 2, "parallel": "fsdp"}, "cannot update sharded weights"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(given, complaint):
    request = read_request(MISTRAL | {"method": "full", "dtype": "bf16", "checkpointing": "none"} | given)
    context = context_for(request, H100)
    with pytest.raises(BadInput, match=complaint):
        Space(request, dataclasses.replace(context, allow_spill=request.settings.allow_spill))


def test_another_optimizer_is_a_larger_change_than_8_bit_state_and_a_smaller_one_than_lora():
    candidates = [Candidate(), Candidate(optim="adamw_bnb_8bit"), Candidate(optim="sgd"), Candidate(**tiny.LORA)]
    ranks = [candidate.change_rank() for candidate in candidates]
    assert ranks == sorted(set(ranks))


@pytest.mark.parametrize(
    ("users_own", "winner", "start"),
    [
        (None, "adafactor", "Optimizer: Adafactor in place of AdamW, which changes learning"),
        (None, "adamw_torch", "Exact"),
        ("adafactor", "adafactor", "Exact"),
        ("adafactor", "adamw_torch", "Optimizer: AdamW in place of Adafactor"),
        ("adamw_8bit", "adamw_bnb_8bit", "Exact"),
        ("adamw_8bit", "adamw_torch", "Numerics: optimizer state that is not quantized"),
        ("lion_32bit", "lion_8bit", "Numerics: 8-bit optimizer state"),
    ],
)
def test_a_winner_is_exact_only_with_the_optimizer_that_would_have_run_anyway(users_own, winner, start):
    script = users_own and ScriptFacts(trainer_class="Trainer", optim=users_own)
    trial = Trial(knobs=Candidate(optim=winner).knobs(), outcome=Outcome.FITS, gradient=GradientCheck(is_exact=True))
    assert change_text(trial, Workload(model="m", seq=8, script=script)).startswith(start)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_a_search_measures_the_state_that_a_plan_predicts_and_its_winner_trains(name, search, tmp_path):
    folder = tiny.folder(tmp_path, num_hidden_layers=1)
    given = tiny.ONE_CANDIDATE | {"seq": 16, "batch": 1, "optim": name}
    result = search(folder, **given)
    assert f"Optimizer: {optimizer_named(name).label} in place of AdamW" in " ".join(str(result).split())
    with pytest.raises(BadInput, match="momentum in optim_args"):
        result.trainer(weights="random", optim_args="momentum=0.9", output_dir=tmp_path / "out")

    fields = {"output_dir": tmp_path / "out", "max_steps": 4, "learning_rate": 0.01} | QUIET
    trainer = result.trainer(weights="random", train_dataset=tiny.token_rows([16]), **fields)
    assert trainer.train().training_loss < 0.9 * math.log(320)
    measured = result.best.breakdown.optimizer_bytes
    assert measured == state_bytes(trainer.optimizer)

    counters = 4 * len(list(trainer.model.parameters()))  # A prediction leaves out one number for each weight.
    probed = probe_model(result.workload, optimizers=[name])[1]
    traced = predict(Tracer(result.workload), result.best.candidate, None, 2**40).prediction.phases["backward"]
    context = SearchContext(workload=result.workload, model=probed, device=config_files.CPU, budget_bytes=2**30)
    assert traced["optimizer"] == Formula(context).memory(result.best.candidate).optimizer
    assert traced["optimizer"] == pytest.approx(measured, abs=counters)
    assert autofit.plan(folder, gpu="t4", out=tmp_path / "plan", **given).best.knobs["optim"] == name


@pytest.mark.slow
def test_a_run_whose_optimizer_is_not_installed_opens_without_torch(tmp_path):
    run = config_files.saved_run(name=tmp_path, optim="adamw_anyprecision")
    code = f"import autofit, sys; print(autofit.load({str(run)!r})); assert 'torch' not in sys.modules"
    assert "AnyPrecision AdamW" in subprocess.check_output([sys.executable, "-c", code], text=True)
