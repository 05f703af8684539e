"""A winner is called exact only if its gradient is. The truth here is the user's own, untuned run."""

import sys
from dataclasses import replace

import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from tables import Devices, invented_table, replay
from torch.nn import functional

import autofit
from autofit.api.context import search_context
from autofit.errors import BadInput, NoWinner
from autofit.records.gradient import GradientCheck
from autofit.searching.exactness import Exactness, inexact_trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

pytestmark = pytest.mark.usefixtures("tuning")
PINNED = tiny.PLAIN | {"method": "full", "seq": 96, "batch": 4}


def arguments(**fields):
    return transformers.TrainingArguments("out", use_cpu=True, max_steps=1, max_grad_norm=0, **QUIET | fields)


def gradient(trainer):
    taken, callback = [], transformers.TrainerCallback()
    trained = [tensor for tensor in trainer.model.parameters() if tensor.requires_grad]
    callback.on_pre_optimizer_step = lambda *_, **__: taken.extend(
        t.grad.flatten() for t in trained if t.grad is not None
    )
    trainer.add_callback(callback)
    torch.manual_seed(0)
    trainer.train()
    return torch.cat(taken)


def distance(one, other):
    return float((gradient(one) - (wanted := gradient(other))).norm() / wanted.norm())


def said(result):
    return " ".join(str(result).split())


def classes(labels, length=24):
    return [row | {"labels": label} for row, label in zip(tiny.token_rows([length] * len(labels)), labels, strict=True)]


def with_loss(loss, rows, model=None, labels=3):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs | {"step": self.state.global_step})

    model = model or tiny.model("bert", "AutoModelForSequenceClassification", num_labels=labels)
    return Own(model, arguments(remove_unused_columns=False), train_dataset=rows)


def weighted(model, inputs):
    logits = model(inputs["input_ids"]).logits
    return functional.cross_entropy(logits.flatten(0, -2), inputs["labels"].flatten(), torch.tensor([1.0, 1.0, 20.0]))


def rare_tags():
    """Early in long rows, and in one row of many."""
    rows = classes([[0, 1] * 100 for _ in range(24)], 200)
    rows[17]["labels"][6:9] = [2] * 3
    return with_loss(weighted, rows, tiny.model("bert", "AutoModelForTokenClassification", num_labels=3))


def class_too_rare_for_the_sample():
    return with_loss(weighted, classes([2 if number == 1500 else number % 2 for number in range(3000)], 4))


def weights_of_rows():
    def loss(model, inputs):
        each = functional.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], reduction="none")
        return (each * inputs["weight"]).sum() / inputs["weight"].sum()

    return with_loss(loss, [row | {"weight": 1.0 + 4 * (n == 5)} for n, row in enumerate(classes([0, 1] * 8))])


def pull_within_a_class():
    def loss(model, inputs):
        logits, labels = model(inputs["input_ids"]).logits, inputs["labels"]
        apart = (logits[:, None] - logits).square().sum(-1)
        return functional.cross_entropy(logits, labels) + 50 * (apart * (labels[:, None] == labels)).mean()

    return with_loss(loss, [row | {"id": number} for number, row in enumerate(classes(list(range(12)) * 2))], labels=12)


def one_weighted_class_of_six():
    def loss(model, inputs):
        weights = torch.tensor([1.0, 1, 1, 10, 1, 1])
        return functional.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], weights)

    return with_loss(loss, classes(list(range(6)) * 4), labels=6)


def hardest_rows():
    def loss(model, inputs):
        each = functional.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], reduction="none")
        return each.topk(min(len(each), 5)).values.mean()

    return with_loss(loss, classes([0, 1, 2] * 8))


def term_that_starts_late():
    def loss(model, inputs):
        logits = model(inputs["input_ids"]).logits
        return (
            functional.cross_entropy(logits, inputs["labels"]) + (inputs["step"] > 500) * logits.sum(0).square().sum()
        )

    return with_loss(loss, classes([0, 1, 2] * 8))


def summed_over_two_dropouts():
    def loss(model, inputs):
        one, other = (model(inputs["input_ids"]).logits for _ in range(2))
        return functional.cross_entropy(one, inputs["labels"]) + (one - other).square().sum()

    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3, hidden_dropout_prob=0.1)
    return with_loss(loss, classes([0, 1, 2] * 8), model)


def batch_norm():
    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3)
    model.classifier = torch.nn.Sequential(torch.nn.BatchNorm1d(64), model.classifier)
    return transformers.Trainer(model, arguments(), train_dataset=classes([0, 1, 2] * 8))


def router_loss():
    model = tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=0.001)
    return transformers.Trainer(model, arguments(), train_dataset=tiny.token_rows([24] * 16))


@pytest.mark.parametrize(
    "build",
    [
        rare_tags,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                *(class_too_rare_for_the_sample, one_weighted_class_of_six, weights_of_rows, hardest_rows),
                *(pull_within_a_class, term_that_starts_late, summed_over_two_dropouts),
            )
        ),
    ],
)
def test_the_check_finds_a_loss_that_mixes_its_rows(build):
    result = autofit.tune_trainer(build(), micro_batch=4, checkpointing="none")
    assert result.best.gradient.is_exact is None and "as you asked: another split of the batch" in said(result)


@pytest.mark.slow
@pytest.mark.parametrize("build", [term_that_starts_late, batch_norm, router_loss])
def test_a_step_that_mixes_its_rows_keeps_its_split(build):
    result = autofit.tune_trainer(trainer := build(), checkpointing="none")
    assert {trial.knobs["micro_batch"] for trial in result.trials} == {8} and "the split stays 8 x 1" in said(result)
    assert distance(trainer, build()) < 1e-5


@pytest.mark.slow
def test_a_split_that_is_asked_for_by_name_is_made_and_is_not_called_exact():
    result = autofit.tune_trainer(trainer := pull_within_a_class(), micro_batch=2, trials=1)
    assert trainer.args.gradient_accumulation_steps == 1 and distance(trainer, pull_within_a_class()) > 0.01
    assert "Not exact, as you asked" in said(result) and "Exact" not in said(autofit.load(result.folder))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "adapters",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.3),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["lora", "prompt"],
)
def test_dropout_noise_and_rounding_are_not_taken_for_a_change(adapters, dtype):
    model = peft.get_peft_model(tiny.model(attention_dropout=0.3).to(dtype), adapters)
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + 0.01 * torch.randn_like(output))
    collator, rows = transformers.DataCollatorForSeq2Seq(tiny.tokenizer()), tiny.token_rows(range(9, 200, 8))
    trainer = transformers.Trainer(model, arguments(neftune_noise_alpha=5), collator, rows)
    result = autofit.tune_trainer(trainer, micro_batch=2, checkpointing="non-reentrant", checkpoint_layers=2)
    check = result.best.gradient
    assert "One step's gradient was the same" in check.accepted and 0 < check.difference < 10 * torch.finfo(dtype).eps
    assert check.changes.items() >= {"micro_batch": 2, "checkpointing": "non-reentrant", "checkpoint_layers": 2}.items()
    assert "changes this model's gradient" not in said(result)


@pytest.mark.slow
def test_a_collator_that_masks_at_random_does_not_make_a_split_inexact():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "<unk>"
    rows = [{"input_ids": row["input_ids"]} for row in tiny.token_rows(range(40, 120, 5))]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = transformers.Trainer(tiny.model("bert", "AutoModelForMaskedLM"), arguments(), collator, rows)
    best = autofit.tune_trainer(trainer, micro_batch=2, checkpointing="none").best
    assert best.corrects_accumulation and best.gradient.is_exact and not best.gradient.accepted


@pytest.mark.slow
@pytest.mark.parametrize("casts_its_input", [False, True])
def test_an_error_smaller_than_half_precisions_rounding_is_found_in_fp32(casts_its_input):
    def loss(model, inputs):
        if casts_its_input:  # Then it runs in no other precision, and is checked as it is.
            model.classifier(torch.ones(64, dtype=torch.bfloat16))
        scale = 1 + len(inputs["labels"]) / 2000
        return scale * functional.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"])

    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3).bfloat16()
    result = autofit.tune_trainer(with_loss(loss, classes([0, 1, 2] * 8), model), micro_batch=2, checkpointing="none")
    assert ("Not exact, as you asked" in said(result)) != casts_its_input
    assert not result.best.gradient.is_refused and next(model.parameters()).dtype == torch.bfloat16


def weighted_4bit_classifier(folder):
    """Its large weights amplify rounding as a wide model's do."""
    sizes = {"num_labels": 3, "num_hidden_layers": 32, "initializer_range": 0.16}
    tiny.model(auto="AutoModelForSequenceClassification", **sizes).save_pretrained(folder)
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, llm_int8_skip_modules=["score"]
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, quantization_config=bits, dtype=torch.bfloat16, device_map={"": "cpu"}
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

    def loss(model, inputs):
        logits = model(inputs["input_ids"]).logits.float()
        return functional.cross_entropy(logits, inputs["labels"], torch.tensor([1.0, 1.0, 1.5]))

    return with_loss(loss, classes([0, 1, 2] * 8, 12), model)


@pytest.mark.slow
def test_a_split_of_a_deep_4bit_classifier_with_class_weights_is_found_to_be_inexact(tmp_path):
    result = autofit.tune_trainer(weighted_4bit_classifier(tmp_path / "model"), checkpointing="none", micro_batch=4)
    assert "Not exact, as you asked: another split of the batch changes this model's gradient" in said(result)


def test_one_worker_passes_a_right_bf16_winner_after_its_probes(runner, tmp_path):
    request = read_request({"model": tiny.folder(tmp_path), "seq": 64, "batch": 4, "method": "full", "dtype": "bf16"})
    probed, workers = runner.probe(resolve_workload(request.settings)), set()
    context = search_context(probed, probed.device.available_bytes, allow_spill=False)

    def compare(context, candidate):
        trial = runner.measure(context, candidate, "comparison")
        workers.add(runner.worker_pid)
        return trial

    exactness = Exactness(compare, None)
    exactness.narrow(request, Space(request, context))
    check = exactness.of_winner(context, Candidate(dtype="bf16", micro_batch=2, accumulation=2))
    assert all(probe.is_exact for probe in exactness.probes) and len(workers) == 1
    assert check.is_exact and check.difference < 1e-5


def passes_a_tensor_on_the_side():
    """The second layer reads what the first one left in a list, as layers that share keys do."""

    class Leaves(torch.nn.Module):
        def __init__(self, inner, shared, is_first):
            super().__init__()
            self.inner, self.shared, self.is_first = inner, shared, is_first

        def forward(self, states):
            output = self.inner(states)
            if self.is_first and torch._C._current_graph_task_id() == -1:
                self.shared[:] = [output]
            return output if self.is_first else output + 9 * self.shared[0]

    model, shared = tiny.model(), []
    for number, layer in enumerate(model.model.layers[:2]):
        layer.mlp = Leaves(layer.mlp, shared, number == 0)
    return transformers.Trainer(model, arguments(), train_dataset=tiny.token_rows([24] * 8))


@pytest.mark.slow
def test_a_mode_of_checkpointing_that_loses_gradient_is_ruled_out_even_by_name():
    with pytest.raises(BadInput, match="checkpointing=reentrant changes this model's gradient by"):
        autofit.tune_trainer(passes_a_tensor_on_the_side(), checkpointing="reentrant")
    result = autofit.tune_trainer(trainer := passes_a_tensor_on_the_side(), checkpoint_layers="all", micro_batch=8)
    assert {trial.knobs["checkpointing"] for trial in result.trials} == {"non-reentrant"}
    assert distance(trainer, passes_a_tensor_on_the_side()) < 1e-5


@pytest.mark.slow
def test_a_search_keeps_the_batch_whole_for_a_router_loss_unless_asked(search, tmp_path):
    model = tiny.folder(tmp_path, "mixtral", output_router_logits=True)
    result = search(model, **PINNED, checkpointing="none")
    assert {trial.knobs["micro_batch"] for trial in result.trials} == {4} and "mlp.gate.weight" in said(result)
    assert "Not exact, as you asked" in said(search(model, **PINNED, checkpointing="none", micro_batch=1))


@pytest.fixture
def wrong_knobs(tmp_path, monkeypatch):
    """In every process started from now on, the chunked loss and sdpa-repeat are each wrong by 1%."""
    (folder := tmp_path / "broken").mkdir()
    (folder / "sitecustomize.py").write_text(
        "from autofit.techniques.chunked_loss import _SummedLoss\n"
        "from autofit.techniques import attention\n"
        "backward, repeated = _SummedLoss.backward, attention._sdpa_repeat\n"
        "_SummedLoss.backward = staticmethod(lambda context, scale: backward(context, 1.01 * scale))\n"
        "attention._sdpa_repeat = lambda module, query, *rest, **more: repeated(module, 1.01 * query, *rest, **more)\n"
    )
    monkeypatch.setattr(sys, "path", [sys.path[0], str(folder), *sys.path[1:]])


@pytest.mark.slow
def test_knobs_that_are_wrong_by_one_percent_are_caught_before_the_trials_or_at_the_confirmation(wrong_knobs, tmp_path):
    settings = PINNED | {"micro_batch": 4, "checkpointing": "none", "device": "cpu"}
    with pytest.raises(NoWinner) as caught:
        autofit.search(tiny.folder(tmp_path), **settings | {"loss": "standard,chunked", "attention": "sdpa-repeat"})
    result = caught.value.result
    assert "loss=chunked changes this model's gradient by 1.0%" in said(result)
    assert [(trial.kind, trial.fits) for trial in result.trials] == [("screen", True), ("confirmation", False)]
    assert result.trials[-1].inexact == {"attention": "sdpa-repeat"} and not result.frontier()


def test_after_an_inexact_confirmation_no_candidate_with_that_value_wins():
    table = invented_table(3, model="llama-3.2-1b", seq=512, strategy="lora", compile=False, attention="sdpa,eager")
    right = replay(table).ending.best.knobs["attention"]

    class Wrong(Devices):
        def measure(self, candidate, kind, deadline=None):
            if kind == "confirmation" and candidate.attention == right:
                check = GradientCheck(changes={"attention": right, "micro_batch": 2}, is_exact=False, difference=0.3)
                return inexact_trial(candidate, check, [])
            return super().measure(candidate, kind, deadline)

    replayed = replay(table, Wrong(table))
    assert replayed.ending.best.knobs["attention"] != right
    assert sum(trial.kind == "confirmation" for trial in replayed.history) == 2


def test_the_difference_is_that_of_the_whole_gradients(runner, tmp_path):
    """A router's loss over one row is not that over four, and here it is nearly all of the loss."""
    folder = tiny.folder(
        tmp_path, "mixtral", output_router_logits=True, router_aux_loss_coef=1e4, num_experts_per_tok=1
    )
    probed = runner.probe(resolve_workload(read_request({"model": folder, "seq": 64, "batch": 4}).settings))
    context = search_context(probed, probed.device.available_bytes, allow_spill=False)
    split = Candidate(micro_batch=1, accumulation=4)
    assert runner.measure(context, split, "comparison").gradient.difference > 0.5
    assert runner.measure(replace(context, keeps_split=True), split, "comparison").gradient.difference == 0


def test_a_winner_that_was_never_compared_is_not_called_exact():
    assert "xact" not in str(autofit.load(f"{__file__.rpartition('/')[0]}/fixtures/format-1"))
