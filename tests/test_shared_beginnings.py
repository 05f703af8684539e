"""Tuned trainers that drop padding and share beginnings end at the weights of the untuned ones."""

import random
import time
import warnings

import datasets
import peft
import pytest
import tiny
import torch
import transformers
import trl
from capped import QUIET
from counting import Operations, counted

import autofit
from autofit.errors import BadInput

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tuning")]

SHAPE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
FIELDS = QUIET | {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.02, "max_steps": 10}
FIELDS |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "logging_strategy": "steps"}
FIELDS |= {"logging_steps": 5}
ONE_RECIPE = {"checkpointing": "none", "trials": 2}


def questions(documents=2, length=90):
    """Each row is one of a few documents, and then a question with its answer."""
    draw, rows = random.Random(0), []
    for number in range(48):
        ids = [7 + (number % documents * 50 + place) % 290 for place in range(length)]
        answer = draw.choices(range(7, 300), k=draw.randint(3, 30))
        rows.append({"input_ids": ids + answer, "labels": [-100] * length + answer})
    return rows


class WeighsClasses(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels = inputs.pop("labels")
        self.shapes = [*getattr(self, "shapes", ()), labels.shape]
        logits = model(**inputs).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], 1.0 + torch.arange(320) % 4)


def supervised(kind=transformers.Trainer, rows=None, dropout=0.0, **fields):
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(tiny.model(**SHAPE), adapters)
    args = transformers.TrainingArguments("out", **FIELDS | fields)
    return kind(model, args, transformers.DataCollatorForSeq2Seq(tiny.tokenizer()), rows or questions())


def preferences(objective):
    rows = []
    for number in range(48):
        answers = {
            "chosen": tiny.words(3 + number % 17, number),
            "rejected": tiny.words(4 + number % 9, 5 * number + 1),
        }
        rows.append({"prompt": f"{tiny.words(40)} {tiny.words(5 + 7 * number % 30, number)} "} | answers)
    if objective == "kto":
        rows = [{"prompt": r["prompt"], "completion": r["chosen"], "label": n % 2 == 0} for n, r in enumerate(rows)]
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
    fields = FIELDS | {"output_dir": "out", "gradient_checkpointing": False}
    if objective == "reward":
        model = tiny.model("llama", "AutoModelForSequenceClassification", num_labels=1, **SHAPE)
        return trl.RewardTrainer(model, trl.RewardConfig(**fields), **data)
    name = objective.upper()
    args = getattr(trl, f"{name}Config")(**fields)
    return getattr(trl, f"{name}Trainer")(tiny.model(**SHAPE), tiny.model(**SHAPE), args, **data)


def tuned_and_untuned(build, **settings):
    """Returns the result, the tuned trainer, and its matrix work in one step over the untuned one's."""
    plain = build()
    start = [weight.detach().clone() for weight in plain.model.parameters()]
    plain_work = counted(plain, Operations()).multiplications
    tuned = build()
    result = autofit.tune_trainer(tuned, **ONE_RECIPE | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tuned_work = counted(tuned, Operations()).multiplications

    moved, apart = (
        torch.cat([(one - other).flatten() for one, other in zip(plain.model.parameters(), others, strict=True)]).norm()
        for others in (start, tuned.model.parameters())
    )
    assert apart < 1e-3 * moved
    losses = [[entry["loss"] for entry in each.state.log_history[:-1]] for each in (plain, tuned)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert result.best.gradient.is_exact
    return result, tuned, tuned_work / plain_work


def said(result):
    return " ".join(str(result).split())


def test_questions_on_a_document_compute_it_once_by_default():
    result, _, work = tuned_and_untuned(supervised)
    assert result.best.knobs["share_prefixes"] and work < 0.4
    before, after = result.best.plan.before, result.best.plan.after
    assert before.shared == pytest.approx(6 * 90 / (8 * 113), abs=0.06) and after.shared < 0.1
    assert "shared prefixes" in said(result) and "from sharing" in said(result)


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_preferences_compute_their_prompts_once(objective):
    result, _, work = tuned_and_untuned(lambda: preferences(objective), share_prefixes=True)
    assert result.best.knobs["share_prefixes"] and work < (0.75 if objective == "kto" else 0.5)


def test_a_users_own_loss_gets_its_own_batches_and_the_savings():
    result, tuned, work = tuned_and_untuned(lambda: supervised(WeighsClasses))
    assert result.best.knobs["share_prefixes"] and not result.best.candidate.regroups and work < 0.7
    assert len(tuned.shapes) == 20 and {rows for rows, _ in tuned.shapes} == {4}
    assert "Each micro-batch stays whole" in said(result)


def test_gradient_caching_drops_the_padding_of_each_group():
    rows = tiny.token_rows([8 + number**3 * 7 % 60 for number in range(46)] + [150, 140])
    settings = {"gradient_caching": 2, "batching": "flat"}
    result, tuned, _ = tuned_and_untuned(lambda: supervised(WeighsClasses, rows), **settings)
    assert result.best.knobs["gradient_caching"] == 2
    assert tuned.splitter.distinct.computed.total < 0.7 * tuned.splitter.distinct.seen.total


def test_a_loss_that_may_compare_noisy_rows_does_not_share_their_dropout():
    with pytest.raises(BadInput, match="would share their dropout"):
        autofit.tune_trainer(supervised(WeighsClasses, dropout=0.1), share_prefixes=True, **ONE_RECIPE)


def test_a_loss_that_reads_padding_keeps_it():
    class ReadsPadding(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    result, _, work = tuned_and_untuned(lambda: supervised(ReadsPadding, max_steps=5))
    assert result.best.knobs["batching"] == "fixed" and work == pytest.approx(1, abs=0.05)
    assert "batching=flat fails (the loss reads padded positions), so it is ruled out" in said(result)


def test_a_logged_value_that_reads_padding_keeps_it():
    class LogsTheMean(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            self.log({"seconds": time.process_time(), "spread": output.logits[:, -1].amax(-1).mean().item()})
            return output.loss

    with pytest.raises(BadInput, match="your logged spread reads padded positions"):
        autofit.tune_trainer(supervised(LogsTheMean), batching="flat", **ONE_RECIPE)


def test_compiled_layers_serve_every_step_without_compiling_again():
    class CountsGraphs(transformers.TrainerCallback):
        counts = []

        def on_step_end(self, *_, **__):
            self.counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    from test_dynamic_batching import BUDGETS

    from autofit.spec.knobs import Candidate
    from autofit.spec.workload import Workload
    from autofit.trainers.supervised import SupervisedBuilder

    plain, tuned = (supervised(rows=questions(length=20), max_steps=8) for _ in range(2))
    candidate = Candidate(batching="flat", micro_tokens=110, share_prefixes=True, compile="regional", micro_batch=4)
    where = {"workload": Workload(model="tiny", seq=60), "device": "cpu", "layers": 3}
    builder = SupervisedBuilder(candidate=candidate, dynamic_batching=BUDGETS, **where)
    builder.set_up(tuned.model)
    builder.equip(tuned)
    tuned.add_callback(CountsGraphs)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    plain.train(), tuned.train()
    assert before < CountsGraphs.counts[1] == CountsGraphs.counts[-1], CountsGraphs.counts
    torch.testing.assert_close(list(tuned.model.parameters()), list(plain.model.parameters()), atol=2e-5, rtol=1e-4)
