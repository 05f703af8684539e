"""The gradient check itself: it passes a right step and fails a wrong one, in every precision and at 32 layers."""

import copy
import dataclasses

import pytest
import tiny
import torch
import transformers
from capped import QUIET
from tiny import LORA, QLORA

from autofit.api.context import search_context
from autofit.devices.types import DeviceFacts
from autofit.probing.probe import probe_model
from autofit.runner.messages import Job
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import Settings, resolve_workload
from autofit.techniques import lean_lora as lora
from autofit.trainers.builder import TrialModel
from autofit.trainers.supervised import SupervisedBuilder
from autofit.worker.check.comparison import Comparer
from autofit.worker.check.fp32 import computing_in_fp32
from autofit.worker.trial.loaded import Loaded

SPLIT = {"micro_batch": 2, "accumulation": 2}
BF16 = {"dtype": "bf16"}
AS_IF_WIDE = 0.16
"""At a width of 64, such weights amplify rounding as the usual 0.02 does at 4096."""
DEVICE = DeviceFacts(kind="cpu", name="a CPU", available_bytes=2**32, fp32_flops=1, half_flops=1)


class NoMeter:
    peak = release = staticmethod(lambda: 0)


class Bench:
    """A worker's comparer on one loaded model, in this process. `fault` changes the loss of a step that is split."""

    def __init__(self, folder, knobs, model_type="llama", layers=32, **settings):
        path = tiny.folder(folder, model_type, num_hidden_layers=layers, initializer_range=AS_IF_WIDE)
        workload, facts, _ = probe_model(
            resolve_workload(Settings(model=str(path), seq=64, effective_batch=4, **settings))
        )
        self.context = SearchContext(workload=workload, model=facts, device=DEVICE, budget_bytes=2**32)
        self.candidate, self.folder = Candidate(**knobs), folder
        self.builder = SupervisedBuilder(workload=workload, candidate=self.candidate, device="cpu", layers=layers)
        torch.manual_seed(0)
        self.model = self.builder.load("random")
        self.loaded = Loaded(None, TrialModel(self.builder, self.model), NoMeter)
        self.comparer, self.fault = Comparer(self.trainer_for), None
        self.phases, self.phases_of_trainers = [], []

    def trainer_for(self, job, candidate, kept_split):
        self.phases_of_trainers.append(self.phases[-1])
        self.loaded.restore()
        builder = dataclasses.replace(self.builder, candidate=candidate, kept_split=kept_split)
        builder.set_up(self.model)
        trainer = builder.trial_trainer(
            self.model, builder.arguments(output_dir=self.folder, **QUIET), builder.callbacks(), False
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if self.fault and candidate.accumulation > 1:
            right, passes = trainer.compute_loss, iter(range(candidate.accumulation))
            trainer.compute_loss = lambda model, inputs, **more: self.fault(
                lambda inputs: right(model, inputs, **more), inputs, next(passes)
            )
        return trainer

    def check(self, fault=None, context=None, **knobs):
        self.fault = fault
        context = dataclasses.replace(self.context, **context or {})
        job = Job(
            context=context,
            candidate=self.candidate.with_knobs(**SPLIT | knobs),
            kind="comparison",
            scratch=self.folder,
        )
        return self.comparer.compare(job, self.phases.append)


def five_percent_too_large(loss_of, inputs, number):
    return 1.05 * loss_of(inputs)


def a_dropped_row(loss_of, inputs, number):
    return loss_of({name: values[number:] for name, values in inputs.items()})


def a_wrongly_weighed_group(loss_of, inputs, number):
    return (1.1, 0.9)[number] * loss_of(inputs)


FAULTS = (five_percent_too_large, a_dropped_row, a_wrongly_weighed_group)
PRECISIONS = {
    "fp32": ({}, {}),
    "fp32-autocast": ({"autocast": "bf16"}, {}),
    "bf16": (BF16, {}),
    "bf16-lisa": (BF16 | {"method": "lisa", "lisa_layers": 2}, {}),
    "bf16-lora": (BF16 | LORA | {"autocast": "bf16"}, {}),
    "bf16-adapters": (BF16 | LORA | {"adapter_dtype": "bf16"}, {}),
    "fp16-lora": (LORA | {"dtype": "fp16"}, {}),
    "4-bit": (BF16 | QLORA | {"autocast": "bf16", "double_quant": True}, {}),
    "8-bit": (BF16 | QLORA, {"load_in_8bit": True}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "bf16" else pytest.mark.slow) for name in PRECISIONS]
)
def test_at_32_layers_a_right_step_passes_and_a_wrong_one_fails(name, tmp_path):
    knobs, settings = PRECISIONS[name]
    bench = Bench(tmp_path, knobs, **settings)
    before = {name: tensor.clone() for name, tensor in bench.model.named_parameters()}
    right = bench.check()
    wrong = {fault.__name__: bench.check(fault) for fault in FAULTS}
    assert right.is_exact
    assert {name: check.is_exact for name, check in wrong.items()} == dict.fromkeys(wrong, False)
    assert wrong["five_percent_too_large"].difference == pytest.approx(0.05, abs=1e-4)
    torch.testing.assert_close(dict(bench.model.named_parameters()), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "knobs",
    [
        {"checkpointing": "reentrant", "checkpoint_layers": "all", "loss": "chunked"},
        {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "recompute": "pointwise"},
        {"checkpointing": "non-reentrant", "checkpoint_layers": 1, "recompute": "except-attention", "mlp": "tiled"},
    ],
    ids=["chunked", "pointwise", "tiled"],
)
@pytest.mark.parametrize("method", [{}, LORA | {"lora_forward": "lean", "autocast": "bf16"}], ids=["full", "lora"])
def test_every_saving_is_compared_in_fp32_on_bf16_weights(method, knobs, tmp_path):
    check = Bench(tmp_path, BF16 | method, layers=2).check(**knobs)
    assert check.is_exact and check.difference < 1e-5


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_half_weights_give_the_output_of_an_fp32_copy_and_no_copy_is_kept(model_type):
    model, ids = tiny.model(model_type).bfloat16(), torch.arange(7, 14)[None]
    wanted, kept = copy.deepcopy(model).float()(ids).logits, []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same)
    with computing_in_fp32(model), torch.autocast("cpu", torch.bfloat16), keeping:
        logits = model(ids).logits
    torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-6)
    matrices = [tensor for tensor in kept if tensor.ndim > 1 and min(tensor.shape[-2:]) >= 32]  # No activation is one.
    assert matrices and all(tensor.stored.dtype == torch.bfloat16 for tensor in matrices)
    assert model(ids).logits.dtype == torch.bfloat16


def test_the_check_repeats_grouped_keys_which_cudas_fused_fp32_kernel_needs():
    heads = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                heads.append((args[0].shape[1], args[1].shape[1]))
            return function(*args, **kwargs or {})

    model = tiny.model(num_attention_heads=4, num_key_value_heads=2)
    with computing_in_fp32(model), Watching():
        model(torch.arange(7, 14)[None])
    assert set(heads) == {(4, 4)}


def test_tf32_is_off_in_the_check_and_on_again_after_it():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    matmul.allow_tf32 = True
    try:
        with computing_in_fp32(torch.nn.Identity()):
            assert not (matmul.allow_tf32 or cudnn.allow_tf32)
        assert matmul.allow_tf32 and cudnn.allow_tf32
    finally:
        matmul.allow_tf32 = False


def test_eager_attention_stands_in_for_a_flash_kernel_that_both_steps_share(monkeypatch):
    def half_only(module, query, *args, **kwargs):
        assert query.dtype == torch.bfloat16
        return query.transpose(1, 2), None

    model, ids = tiny.model().bfloat16(), torch.arange(7, 14)[None]
    wanted = copy.deepcopy(model).float()(ids).logits
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_double", half_only)
    model.config._attn_implementation = "flash_double"
    with computing_in_fp32(model):
        torch.testing.assert_close(model(ids).logits, wanted)
    assert model.config._attn_implementation == "flash_double"


def test_a_right_step_takes_no_rounding_step_and_every_load_has_a_loads_time(tmp_path):
    bench = Bench(tmp_path, BF16, layers=1)
    assert bench.check().is_exact and bench.phases[0] == "load"
    built = len(bench.phases_of_trainers)
    assert bench.check(micro_batch=1, accumulation=4, autocast="bf16").rounding is None
    assert len(bench.phases_of_trainers) == built + 1 and set(bench.phases_of_trainers) == {"load"}


@pytest.mark.slow
def test_a_step_that_stays_in_half_precision_is_not_checked_where_rounding_could_hide_a_fault(tmp_path):
    bench, own_precision = Bench(tmp_path, BF16 | LORA), {"own_precision": True}
    hidden = bench.check(five_percent_too_large, own_precision)
    assert hidden.is_exact is None and "could hide a mistake" in hidden.finding()
    assert bench.check(lambda loss_of, inputs, _: 10 * loss_of(inputs), own_precision).is_exact is False
    assert bench.check(five_percent_too_large).is_exact is False  # The two kinds of plain step are kept apart.


def test_a_lean_path_that_only_half_precision_takes_is_checked_on_one_layer(tmp_path, monkeypatch):
    bench, backward = Bench(tmp_path, BF16 | LORA, layers=1), lora._CastProduct.backward
    assert bench.check(lora_forward="lean").is_exact
    monkeypatch.setattr(lora._CastProduct, "backward", lambda context, gradient: backward(context, 1.05 * gradient))
    with pytest.raises(FloatingPointError, match="off peft's"):
        bench.check(lora_forward="lean")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "knobs"),
    [
        ({"processes": 2}, LORA | {"parallel": "ddp", "autocast": "bf16"}),
        ({"processes": 2}, {"parallel": "fsdp"}),
        ({"trainer": "trl"}, QLORA | {"autocast": "bf16", "adapter_dtype": "bf16"}),
        ({"objective": "dpo"}, {"precompute_ref_log_probs": True}),
    ],
    ids=["ddp", "fsdp", "sft", "dpo"],
)
def test_ranks_and_trls_trainers_compute_in_fp32_too(settings, knobs, runner, tmp_path):
    given = {"model": tiny.folder(tmp_path, initializer_range=AS_IF_WIDE), "seq": 32, "batch": 4} | settings
    probed = runner.probe(resolve_workload(read_request(given).settings))
    context = search_context(probed, probed.device.available_bytes, allow_spill=False)
    split = Candidate(**BF16, **knobs, micro_batch=1, accumulation=context.workload.process_batch)
    trial = runner.measure(context, split, "comparison")
    assert trial.gradient and trial.gradient.is_exact, trial.reason
    assert trial.gradient.difference < (0.005 if split.parallel == "fsdp" else 1e-4)  # FSDP sums gradients in bf16.
