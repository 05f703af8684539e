"""The predictor against real training on this CPU, published GPU runs, and arithmetic."""

import pytest
import tiny
from predictions_cpu import CANDIDATES, compare

from autofit.devices.gpus import gpu_catalogue
from autofit.predict.cards import family_of
from autofit.predict.planning.predictor import predict
from autofit.predict.replay.allocator import Allocator, OutOfMemory
from autofit.predict.replay.cost_table import graph_of
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.probe import probe_model
from autofit.spec.knobs import Candidate
from autofit.spec.source import catalogue
from autofit.spec.workload import Workload

MIB = 2**20
ALL = {"checkpointing": "non-reentrant", "checkpoint_layers": "all"}
ATTENTION_ONLY = ("q_proj", "k_proj", "v_proj", "o_proj")
HALF_LORA = Candidate(method="lora", dtype="bf16", adapter_dtype="bf16", accumulation=8)
H100 = gpu_catalogue()["h100"]


def workload(name, seq, batch=8, **others):
    config = catalogue()[name]["config"]
    return Workload(model=name, config=config, task="causal-lm", seq=seq, effective_batch=batch, **others)


@pytest.mark.parametrize(
    ("architecture", "candidate"),
    list(zip(("t5", "gemma2", "mixtral", "gpt2", "llama"), CANDIDATES, strict=True)),
    ids=lambda each: getattr(each, "method", each),
)
@pytest.mark.slow
def test_the_peak_is_that_of_the_real_trainer(architecture, candidate):
    row = compare(architecture, candidate, seq=64)
    assert row["predicted"].peak_allocated_bytes == pytest.approx(row["allocated"], rel=0.02)


@pytest.mark.parametrize(
    "knobs",
    [
        {"recompute": "pointwise", "loss": "chunked"},
        {"recompute": "except-attention", "mlp": "tiled"},
        {"checkpoint_layers": 2, "autocast": "bf16"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_savings_inside_a_step_are_traced(knobs):
    lean = {"method": "lora", "adapter_dtype": "fp32", "lora_forward": "lean", "micro_batch": 2, "accumulation": 2}
    row = compare("llama", Candidate(**lean | ALL | knobs), seq=64)
    # Each tile's checkpoint holds a copy of the host's random state, which a trace does not count.
    assert row["predicted"].peak_allocated_bytes == pytest.approx(row["allocated"], rel=0.02 + 0.01 * ("mlp" in knobs))


@pytest.mark.parametrize(
    ("name", "rows", "seq", "knobs", "allocated_mib", "reserved_mib"),
    [
        ("tinyllama-1.1b", 2, 2048, {"method": "lora"}, 6616.1, 7662),
        ("smollm2-135m", 1, 4096, {"method": "qlora", "upcast": True, "double_quant": False}, 3679.3, 5224),
    ],
)
@pytest.mark.slow
def test_cuda_rules_give_what_a_t4_measured(name, rows, seq, knobs, allocated_mib, reserved_mib):
    """The figures are from fitcheck-llm 0.3.1, whose loop keeps the logits."""
    tracer = Tracer(workload(name, seq, rows, lora_r=32, lora_targets=ATTENTION_ONLY), keeps_outputs=True)
    usual = {"dtype": "fp16", "adapter_dtype": "fp32", "optim": "adamw_torch", "attention": "eager", **ALL}
    trial = predict(tracer, Candidate(micro_batch=rows, **usual, **knobs), gpu_catalogue()["t4"], 14912 * MIB)
    assert trial.peak_allocated_bytes / MIB == pytest.approx(allocated_mib, rel=0.015)
    assert trial.peak_reserved_bytes / MIB == pytest.approx(reserved_mib, rel=0.05)


@pytest.mark.parametrize(("rows", "seq", "measured"), [(1, 512, 2823.6), (32, 512, 3750.8), (1, 8192, 3290.5)])
def test_speed_is_what_an_a100_measured(rows, seq, measured):
    """The figures are from IBM's LLMFineTuningBench."""
    mistral = workload("mistral-7b-v0.1", seq, 4 * rows, lora_r=4, lora_targets=("q_proj", "v_proj"))
    knobs = {"dtype": "fp16", "adapter_dtype": "fp32", "optim": "adamw_torch", "attention": "flash_attention_2"}
    knobs |= {"checkpointing": "reentrant", "checkpoint_layers": "all"}
    candidate = Candidate(method="lora", micro_batch=rows, accumulation=4, **knobs)
    trial = predict(Tracer(mistral), candidate, gpu_catalogue()["a100-80gb"], 2**40)
    assert trial.tokens_per_second == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_weights_gradients_and_state_are_told_apart_and_paged_state_is_outside_the_allocator():
    parameters, embeddings = 134_515_008, 49152 * 576
    small, full = Tracer(workload("smollm2-135m", 16)), Candidate(accumulation=8)
    held = predict(small, full, H100, 2**40).prediction.phases["optimizer"]
    assert [held[kind] / parameters for kind in ("weights", "gradients", "optimizer")] == pytest.approx([4, 4, 8], 1e-3)

    paged = full.with_knobs(optim="paged_adamw_8bit")
    counted, spilling = (predict(small, paged, H100, 2**40, allow_spill=spill) for spill in (False, True))
    assert counted.paged_bytes == spilling.spilled_bytes == pytest.approx(2 * parameters + 6 * embeddings, rel=1e-3)
    assert counted.peak_bytes - spilling.peak_bytes == counted.paged_bytes


@pytest.mark.parametrize(("optim", "bytes_each"), [("sgd", 0), ("rmsprop", 4), ("lion_32bit", 4), ("adamw_torch", 8)])
def test_each_optimizer_holds_as_many_states_as_it_has(optim, bytes_each):
    small = Workload(model="m", config=tiny.config("llama"), task="causal-lm", seq=16, effective_batch=8)
    held = predict(Tracer(small), Candidate(accumulation=8, optim=optim), H100, 2**40).prediction.phases["backward"]
    assert held["optimizer"] == pytest.approx(held["weights"] / 4 * bytes_each, rel=0.02)


@pytest.mark.slow
def test_offload_takes_the_checkpoints_off_the_card():
    tracer, checkpointed = Tracer(workload("tinyllama-1.1b", 2048)), HALF_LORA.with_knobs(**ALL)
    kept, moved = (predict(tracer, checkpointed.with_knobs(offload=on), H100, 2**40) for on in (False, True))
    assert kept.peak_allocated_bytes - moved.peak_allocated_bytes == pytest.approx(22 * 2048 * 2048 * 2, rel=0.06)
    assert moved.tokens_per_second < kept.tokens_per_second


@pytest.mark.slow
def test_a_fit_near_the_budget_is_uncertain_and_a_miss_keeps_its_figures():
    tracer = Tracer(workload("tinyllama-1.1b", 2048))
    roomy = predict(tracer, HALF_LORA, H100, 2**40)
    budgets = (1.2 * roomy.peak_bytes, 1.045 * roomy.needed_bytes, 0.98 * roomy.needed_bytes, 0.8 * roomy.needed_bytes)
    trials = [predict(tracer, HALF_LORA, H100, int(budget)) for budget in budgets]
    assert [trial.prediction.is_uncertain for trial in trials] == [False, True, True, False]
    assert [trials[0].fits, trials[2].fits, trials[3].fits] == [True, False, False]
    assert (trials[3].peak_bytes, trials[3].evidence) == (roomy.peak_bytes, "predicted")


@pytest.mark.slow
def test_a_batch_of_several_rows_must_also_fit_when_it_is_padded():
    tracer, pair = Tracer(workload("tinyllama-1.1b", 2048)), HALF_LORA.with_knobs(micro_batch=2, accumulation=4)
    roomy = predict(tracer, pair, H100, 2**40)
    masks = 22 * 2 * 2048**2 * 2
    assert roomy.padded_peak_bytes - roomy.peak_bytes > 0.9 * masks
    assert not predict(tracer, pair, H100, roomy.peak_bytes + masks // 2).fits


@pytest.mark.parametrize("model_type", ["llama", "bart"])
@pytest.mark.slow
def test_a_cost_table_agrees_with_exact_predictions_at_other_sizes(model_type):
    deeper = tiny.DEEP if model_type == "llama" else {"encoder_layers": 5, "decoder_layers": 4}
    probed, facts, _ = probe_model(
        Workload(model="m", config=tiny.config(model_type, **deeper), seq=1024, effective_batch=64)
    )
    tracer, recipe = Tracer(probed, pads=False), HALF_LORA.with_knobs(checkpointing="non-reentrant")
    grid = tracer.cost_table(facts, {graph_of(recipe): False}, family_of(H100), (8, 32)).grid(recipe, H100, False)
    for index, rows, count in ((0, 8, len(facts.layers)), (1, 32, len(facts.layers) - 1)):
        sized = recipe.with_knobs(micro_batch=rows, accumulation=64 // rows, checkpoint_layers=count)
        exact = predict(tracer, sized, H100, 2**40)
        assert grid.needed_bytes[index, count] == pytest.approx(exact.needed_bytes, rel=0.15)
        assert probed.tokens_per_step / grid.step_seconds[index, count] == pytest.approx(exact.tokens_per_second, 0.05)


def test_the_allocator_splits_merges_and_takes_the_best_fit():
    allocator = Allocator()
    first, second = allocator.allocate(8 * MIB), allocator.allocate(8 * MIB)
    assert allocator.reserved == 20 * MIB
    large = allocator.allocate(31 * MIB)
    assert allocator.reserved == 52 * MIB
    for address in (first, large, second):
        allocator.free(address)
    assert allocator.allocate(19 * MIB) == first
    assert allocator.reserved == 52 * MIB


def test_under_a_cap_only_segments_that_are_wholly_free_are_given_back():
    allocator = Allocator(cap=100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    allocator.free(allocator.allocate(70 * MIB))
    assert (allocator.reserved, allocator.retries) == (70 * MIB, 1)
    allocator.allocate(2 * MIB)
    with pytest.raises(OutOfMemory):
        allocator.allocate(80 * MIB)


@pytest.mark.slow
def test_qlora_leaves_a_classifiers_head_whole():
    """4,096 labels make the head most of the model: once frozen and once training, in fp32."""
    given = {"model": "m", "config": tiny.config("bert"), "task": "classification", "seq": 16, "effective_batch": 8}
    qlora = Candidate(method="qlora", adapter_dtype="fp32", upcast=False, double_quant=False, accumulation=8)
    probed, facts, _ = probe_model(Workload(num_labels=4096, **given))
    held = predict(Tracer(probed), qlora, H100, 2**40).prediction.phases["optimizer"]
    assert held["weights"] > 2 * 4 * 4096 * facts.hidden and held["gradients"] > 4 * 4096 * facts.hidden
