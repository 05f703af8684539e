"""A tuned script is the untuned one: the same calls of the user's code, the same logs, and the same weights."""

import functools
import random
from typing import NamedTuple

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from capped import QUIET, Cap
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import autofit
from autofit.step.users_code import users_code_in
from autofit.trainers.isolation import isolated

pytestmark = pytest.mark.usefixtures("tuning")
SWITCH_STEP = 3
"""From this step on, some of the user's code behaves in another way."""
CALLS = []
"""Every call of the user's code in this process, with its arguments."""


def record(name, *arguments):
    leaves = tree_leaves([dict(each) if hasattr(each, "keys") else each for each in arguments])
    CALLS.append((name, [leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves]))


class Collator:
    """It has state: later batches are padded further."""

    def __init__(self, task, side):
        tokenizer = tiny.tokenizer()
        tokenizer.padding_side = side
        kind = transformers.DataCollatorWithPadding if task == "classes" else transformers.DataCollatorForSeq2Seq
        self.pad = kind(tokenizer)
        self.calls = 0

    def __call__(self, rows):
        record("collator", [row["input_ids"] for row in rows])
        self.calls += 1
        self.pad.pad_to_multiple_of = 8 if self.calls > SWITCH_STEP else None
        return self.pad(rows)


class Watching(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        record("on_step_begin", state.global_step, state.epoch)
        model.config.late_weight = float(state.global_step >= SWITCH_STEP)


class WatchingEachBatch(Watching):
    def on_substep_end(self, args, state, control, model, **_):
        record("on_substep_end", state.global_step, any(weight.grad is not None for weight in model.parameters()))


class LateTerm(transformers.Trainer):
    """From some step on, its loss pulls the rows of a micro-batch together."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        record("compute_loss", inputs, num_items_in_batch)
        outputs = model(**inputs, output_hidden_states=True)
        rows = outputs.hidden_states[-1][:, -1]
        return outputs.loss + model.config.late_weight * (rows - rows.mean(0)).square().mean()


class CountingSteps(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        record("training_step", inputs, self.accelerator.sync_gradients)
        return super().training_step(model, inputs, num_items_in_batch)


def loss_function(outputs, labels, num_items_in_batch=None):
    record("compute_loss_func", labels, outputs.logits.shape)
    return outputs.logits.logsumexp(-1).var()


def hook_on_a_weight(gradient):
    record("gradient hook", gradient.shape)
    return gradient / gradient.norm()


def hook_on_the_model(model, args, keywords):
    record("forward hook", keywords)


class Script(NamedTuple):
    task: str
    code: str | None
    split: tuple[int, int]
    loader: str
    side: str
    knobs: dict

    def build(self):
        rows = tiny.token_rows([6 + (number * number * 5) % 23 for number in range(27)])
        if self.task == "classes":
            model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3)
            rows = [row | {"labels": number % 3} for number, row in enumerate(rows)]
        elif self.task == "tags":
            model = tiny.model("bert", "AutoModelForTokenClassification", num_labels=5)
            rows = [row | {"labels": [token % 5 for token in row["input_ids"]]} for row in rows]
        else:
            model = tiny.model()
            rows = [row | {"labels": [-100] * 3 + row["labels"][3:]} for row in rows]
            rows[5]["labels"] = [-100] * len(rows[5]["labels"])
        model.config.late_weight = 0.0
        if self.code == "gradient hook":
            model.get_input_embeddings().weight.register_hook(hook_on_a_weight)
        if self.code == "forward hook":
            model.register_forward_pre_hook(hook_on_the_model, with_kwargs=True)

        fields = QUIET | {"optim": "sgd", "learning_rate": 0.02, "logging_strategy": "steps", "logging_steps": 1}
        fields |= {"per_device_train_batch_size": self.split[0], "gradient_accumulation_steps": self.split[1]}
        fields |= {"max_steps": 7, "dataloader_drop_last": self.loader == "drop_last", "use_cpu": True}
        if self.loader == "by length":
            fields["train_sampling_strategy"] = "group_by_length"
        if self.loader == "stream":
            rows = datasets.Dataset.from_list(rows).to_iterable_dataset()
        joins_batches = self.knobs.get("micro_batch", 0) > self.split[0] or self.task == "sft"
        callback = Watching() if joins_batches else WatchingEachBatch()
        parts = {"train_dataset": rows, "data_collator": Collator(self.task, self.side), "callbacks": [callback]}
        if self.task == "sft":
            args = trl.SFTConfig("out", bf16=False, gradient_checkpointing=False, **fields)
            args.dataset_kwargs = {"skip_prepare_dataset": True}
            if self.loader != "stream":
                parts["train_dataset"] = datasets.Dataset.from_list(rows)
            return trl.SFTTrainer(model, args, processing_class=tiny.tokenizer(), **parts)
        if self.code == "compute_loss_func":
            parts["compute_loss_func"] = loss_function
        kind = {"compute_loss": LateTerm, "training_step": CountingSteps}.get(self.code, transformers.Trainer)
        return kind(model, transformers.TrainingArguments("out", **fields), **parts)


CODE = (None, "compute_loss", None, "training_step", None, "compute_loss_func", None, "gradient hook", None)
CODE += ("forward hook",)


def drawn_script(seed):
    """Every other script has a stock step, whose passes are pinned to differ from its micro-batches."""
    draw = random.Random(seed)
    code = CODE[seed % len(CODE)]
    tasks = ("causal", "classes", "tags") if code else ("causal", "classes", "tags", "sft", "causal")
    task = tasks[seed // 2 % len(tasks)]
    split = draw.choice([(8, 1), (4, 2)] if code else [(8, 1), (4, 2), (2, 4)])
    if code:
        knobs = draw.choice([{"gradient_caching": 2}, {"gradient_caching": 1, "checkpoint_layers": "all"}])
    else:
        smaller = {"micro_batch": split[0] // 2, "checkpointing": "none"}
        others = [{"micro_batch": 8, "checkpointing": "none"}] if task in ("causal", "sft") and split[1] > 1 else []
        knobs = draw.choice([smaller, smaller | {"batching": "sorted"}, *others])
    loader = draw.choice(["shuffled", "drop_last", "stream", "by length"])
    side = draw.choice(["left", "right"]) if task == "causal" and knobs.get("micro_batch") != 8 else "right"
    return Script(task, code, split, loader, side, knobs)


def run_of(trainer):
    CALLS.clear()
    trainer.train()
    logs = [
        {name: value for name, value in entry.items() if "second" not in name} for entry in trainer.state.log_history
    ]
    return list(CALLS), logs[:-1], torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_tuned_script_makes_the_same_calls_and_ends_with_the_same_logs_and_weights(seed):
    script = drawn_script(seed)
    start = torch.nn.utils.parameters_to_vector(script.build().model.parameters()).detach()
    calls, logs, weights = run_of(script.build())

    trainer = script.build()
    best = autofit.tune_trainer(trainer, trials=1, **script.knobs).best
    assert best.knobs.items() >= script.knobs.items() and best.gradient.is_exact
    tuned_calls, tuned_logs, tuned_weights = run_of(trainer)

    assert tuned_calls == calls and {"collator", "on_step_begin", script.code or "collator"} <= dict(calls).keys()
    for tuned, untuned in zip(tuned_logs, logs, strict=True):
        assert tuned == pytest.approx(untuned, rel=1e-3)
    assert (tuned_weights - weights).norm() < 1e-3 * (weights - start).norm()


@pytest.mark.parametrize("model_type", ["llama", "bert", "gpt2", "mixtral", "qwen3_5_text", "gpt_oss"])
def test_a_stock_model_with_adapters_is_not_taken_for_the_users_code(model_type):
    model = peft.get_peft_model(tiny.model(model_type), peft.LoraConfig(target_modules="all-linear"))
    model.gradient_checkpointing_enable()

    class Logging(transformers.Trainer):
        def log(self, *arguments): ...

        def _get_train_sampler(self, *arguments): ...

    assert users_code_in(Logging(model, transformers.TrainingArguments("out", use_cpu=True))) is None


def test_the_users_code_is_found_wherever_it_is():
    def found_after(change, kind=transformers.Trainer, **attributes):
        trainer = kind(tiny.model(), transformers.TrainingArguments("out", use_cpu=True))
        vars(trainer).update(attributes)
        change(trainer.model)
        return users_code_in(trainer)

    def wrap_forward(model):
        own = model.lm_head.forward
        model.lm_head.forward = functools.wraps(own)(lambda states: own(states) / len(states))

    class Preparing(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            return inputs

    assert found_after(wrap_forward) == "Linear.forward"
    assert found_after(lambda model: setattr(model, "loss_function", loss_function)) == "LlamaForCausalLM.loss_function"
    assert found_after(lambda model: model.lm_head.weight.register_hook(abs)) == "a hook on lm_head.weight"
    assert found_after(id, Preparing) == "Preparing._prepare_inputs"
    assert found_after(id, label_smoother=loss_function) == "label_smoother"
    assert found_after(id, label_smoother=transformers.trainer_pt_utils.LabelSmoother()) is None


def test_a_copy_that_tuning_reads_has_its_own_state_and_shares_the_data():
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.table = torch.zeros(5000)
            self.draw = random.Random(0)

        def __getitem__(self, index):
            return self.draw.random()

    seen = []
    rows = Noisy()
    copied, collect = isolated(rows), isolated(lambda value: seen.append(value))
    collect(copied[0])
    assert copied.table is rows.table and not seen and rows[0] == random.Random(0).random()


class ClassWeights(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return functional.cross_entropy(model(**inputs).logits, labels, torch.tensor([1.0, 9.0, 3.0]))


class Contrastive(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        halves = torch.cat(inputs["input_ids"].chunk(2, dim=1))
        first, second = functional.normalize(model.bert(halves).last_hidden_state.mean(1), dim=-1).chunk(2)
        return functional.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


def whole_batch_trainer(kind):
    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3, intermediate_size=1024)
    rows = [row | {"labels": number % 3} for number, row in enumerate(tiny.token_rows([128] * 96))]
    fields = QUIET | {"optim": "sgd", "learning_rate": 0.02, "max_steps": 20, "per_device_train_batch_size": 32}
    return kind(model, transformers.TrainingArguments("out", use_cpu=True, **fields), train_dataset=rows)


def train_under(memory_bytes, kind, folder=None):
    """Return the peak of 20 steps in this process, and how they changed the weights."""
    built = []

    def build():
        built.append(whole_batch_trainer(kind))
        return autofit.load(folder).apply(built[0]) if folder else built[0]

    report = Cap(memory_bytes, "cpu").train(build)
    assert not report["ran_out"] and len(report["peaks"]) == 20
    start, end = (
        torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        for trainer in (whole_batch_trainer(kind), built[0])
    )
    return max(report["peaks"]), (end - start).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ClassWeights, Contrastive])
def test_a_batch_that_must_stay_whole_trains_in_a_third_of_its_memory(kind, elsewhere):
    peak, untuned = elsewhere(train_under, 2**32, kind)
    result = autofit.tune_trainer(whole_batch_trainer(kind), memory=peak // 3, trials=2)
    assert result.best.knobs["gradient_caching"] and result.best.knobs["micro_batch"] == 32
    assert result.best.gradient.is_exact

    _, tuned = elsewhere(train_under, peak // 3, kind, result.folder.absolute())
    assert torch.tensor(tuned - untuned).norm() < 1e-3 * torch.tensor(untuned).norm()
