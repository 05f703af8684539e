"""Tuning the trainers that people write: their rows, their data sets, their evaluation and their steps."""

import copy

import datasets
import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from torch.nn.utils.rnn import pad_sequence

import autofit
from autofit.data.scan import scan_dataset
from autofit.errors import BadInput
from autofit.trainers.script import Script
from autofit.trainers.script_file import read_script, write_script
from autofit.tuning.step_rows import other_rows

pytestmark = pytest.mark.usefixtures("tuning")
ONE = {"micro_batch": 8, "checkpointing": "none"}


def arguments(**fields):
    return transformers.TrainingArguments("out", use_cpu=True, **{"max_steps": 1} | QUIET | fields)


def said(result):
    return " ".join(str(result).split())


class Head(torch.nn.Module):
    """On the hidden states of one input or two."""

    def __init__(self):
        super().__init__()
        self.bert, self.head = tiny.model("bert", "AutoModel", max_position_embeddings=1024), torch.nn.Linear(64, 2)

    def forward(self, input_ids, labels, context=None):
        inputs = [input_ids] if context is None else [input_ids, context]
        logits = self.head(sum(self.bert(ids, output_hidden_states=True).hidden_states[-2][:, 0] for ids in inputs))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("has_run", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tuple_rows_hidden_states_and_a_loss_that_reads_the_data_set(has_run):
    class Reads(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert len(self.train_dataset.tensors[1]) == 20
            return model(**inputs)["loss"]

    def collate(rows):
        return dict(zip(("input_ids", "labels"), map(torch.stack, zip(*rows, strict=True)), strict=True))

    model, rows = Head(), torch.utils.data.TensorDataset(torch.randint(5, 300, (20, 16)), torch.arange(20) % 2)
    if has_run:  # That leaves transformers' recording hooks on it.
        model(**collate([rows[0]]))
    result = autofit.tune_trainer(trainer := Reads(model, arguments(), collate, rows), micro_batch=2, trials=1)
    assert "gradient was the same" in result.best.gradient.accepted
    assert trainer.train_dataset is rows and trainer.train().global_step == 1


@pytest.mark.slow
def test_a_patch_that_does_not_reach_the_workers_is_noticed(monkeypatch):
    model = tiny.model()
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, states: 3 * states)
    with pytest.raises(BadInput, match="copy there gives other outputs"):
        autofit.tune(model, arguments(), train_dataset=tiny.token_rows([16] * 8), **ONE)


@pytest.mark.slow
def test_a_forward_that_writes_to_its_weights_leaves_the_users_own_alone():
    class Momentum(Head):
        def forward(self, input_ids, labels):
            self.bert.pooler.dense.weight.data.mul_(0.9)
            return super().forward(input_ids, labels)

    model, rows = Momentum(), [{"input_ids": [5] * 8, "labels": 1}] * 8
    before = model.bert.pooler.dense.weight.clone()
    autofit.tune_trainer(transformers.Trainer(model, arguments(), train_dataset=rows), **ONE)
    assert torch.equal(model.bert.pooler.dense.weight, before)


@pytest.mark.slow
def test_the_batches_that_trainer_holds_for_a_step_are_in_the_peak():
    class Reads(Head):
        def forward(self, input_ids, labels, features):
            return super().forward(input_ids, labels)

    rows = [{"input_ids": [5] * 8, "labels": 1, "features": torch.ones(2**17)}] * 4
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=32)
    trainer = transformers.Trainer(Reads(), args, train_dataset=rows)
    assert autofit.tune_trainer(trainer, **ONE | {"micro_batch": 1}).best.peak_bytes > 2 * 32 * 4 * 2**17


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_the_targets_of_a_model_of_no_known_task_count(kind):
    rows = [{"input_ids": [5] * 9, "labels": [6] * (700 if number == 1500 else 4)} for number in range(2000)]
    sample = scan_dataset("rows", kind(rows), None, None, False, lambda _: None)[0].finish(1)
    assert max(len(batch[0].row["labels"]) for batch in sample.worst_batches(1)) == 700


def two_inputs(rows):
    padded = {name: pad_sequence([torch.tensor(row[name]) for row in rows], True) for name in ("input_ids", "context")}
    return padded | {"labels": torch.tensor([row["labels"] for row in rows])}


def rows_with_context(longest):
    """The longest context is in a row with a short input."""
    rows = [{"input_ids": [5] * (8 + n % 9), "context": [6] * 8, "labels": n % 2} for n in range(600)]
    rows[333] |= {"input_ids": [5] * 4, "context": [6] * longest}
    return rows


@pytest.mark.parametrize("micro_batch", [1, 2, 5])
@pytest.mark.parametrize("collate", [two_inputs, None])
@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_a_worst_batch_has_the_largest_of_every_tensor(kind, collate, micro_batch):
    sample = scan_dataset("rows", kind(rows_with_context(700)), collate, None, False, lambda _: None)[0].finish(10)
    batches = [two_inputs([kept.row for kept in batch]) for batch in sample.worst_batches(micro_batch)]
    shapes = {(*batch["input_ids"].shape, batch["context"].shape[1]) for batch in batches}
    assert shapes >= ({(1, 16, 8), (1, 4, 700)} if micro_batch == 1 else {(micro_batch, 16, 700)})


def test_a_row_is_as_large_as_its_collator_makes_it():
    def with_negatives(rows):
        return {"input_ids": torch.tensor([row["input_ids"] for row in rows for _ in range(row["negatives"])])}

    rows = [{"input_ids": [5] * 30, "negatives": 1}, {"input_ids": [5] * 10, "negatives": 7}]
    sample = scan_dataset("rows", rows, with_negatives, None, False, lambda _: None)[0].finish(1)
    assert sample.facts.inputs.longest == 70 and sample.longest[0].row == rows[1]


@pytest.mark.slow
def test_a_second_input_is_in_the_peak_and_a_dropped_column_is_not():
    def peak(longest, **dropped):
        rows = [row | dropped for row in rows_with_context(longest)]
        return autofit.tune_trainer(transformers.Trainer(Head(), arguments(), two_inputs, rows), **ONE).best.peak_bytes

    # One layer's two widest activations alone, for 8 rows of 700 tokens in fp32.
    least = 3 * 2 * 8 * 700 * 128 * 4
    assert peak(700) - least > peak(8, images=[1], spare_input_ids=[7] * 700)


@pytest.mark.slow
def test_evaluation_sets_pile_up_one_at_a_time_and_with_their_hidden_states():
    def predictions_bytes(sets, **config):
        data = {"train_dataset": tiny.token_rows([16] * 8), "eval_dataset": sets, "compute_metrics": lambda _: {}}
        trainer = transformers.Trainer(tiny.model(**config), arguments(eval_strategy="epoch"), **data)
        return autofit.tune_trainer(trainer, **ONE).best.evaluation.predictions_bytes

    many_short, few_long = tiny.token_rows([16] * 80), tiny.token_rows([64] * 8)
    logits_and_labels = 80 * 16 * (320 * 4 + 8)
    assert predictions_bytes({"a": many_short, "b": few_long, "c": many_short}) == logits_and_labels
    assert predictions_bytes(many_short, output_hidden_states=True) == logits_and_labels + 80 * 16 * 4 * 64 * 4


@pytest.mark.slow
def test_drop_last_keeps_its_steps_in_a_trainer_and_holds_the_micro_batch_of_bare_arguments():
    args = arguments(max_steps=-1, num_train_epochs=1, dataloader_drop_last=True)
    rows = tiny.token_rows([8] * 22)

    def build():
        return transformers.Trainer(tiny.model(), copy.copy(args), train_dataset=rows)

    result = autofit.tune_trainer(trainer := build(), micro_batch=2, checkpointing="none")
    assert trainer.train().global_step == result.apply(build()).train().global_step == 22 // 8

    tuned = autofit.tune(tiny.model(), args, train_dataset=rows, checkpointing="none", trials=3)
    assert tuned.per_device_train_batch_size == 8


@pytest.mark.slow
def test_tuning_says_which_kernels_to_install():
    trainer = transformers.Trainer(tiny.model("qwen3_5_text"), arguments(), train_dataset=tiny.token_rows([8] * 8))
    assert "flash-linear-attention" in said(autofit.tune_trainer(trainer, **ONE))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("count", "drops"), [(16, True), (22, True), (22, False)])
def test_other_rows_in_a_step_are_named_exactly_when_the_loader_gives_them(count, drops, is_stream, workers):
    rows = datasets.Dataset.from_list([{"input_ids": [number]} for number in range(count)])
    rows, fields = rows.to_iterable_dataset(2) if is_stream else rows, {"dataloader_drop_last": drops}

    def steps(micro_batch):
        args = arguments(per_device_train_batch_size=micro_batch, dataloader_num_workers=workers, **fields)
        loader = transformers.Trainer(tiny.model(), args, train_dataset=rows).get_train_dataloader()
        batches, size = [batch["input_ids"].flatten().tolist() for batch in loader], 8 // micro_batch
        return [{row for each in batches[n : n + size] for row in each} for n in range(0, len(batches), size)]

    named = other_rows(arguments(dataloader_num_workers=workers, **fields), rows, 2)
    assert bool(named) == (steps(2) != steps(8))


@pytest.mark.slow
def test_when_the_users_own_settings_ran_out_the_answer_blames_memory():
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(tiny.model(**tiny.DEEP), prefix)
    trainer = transformers.Trainer(model, arguments(per_device_train_batch_size=1), None, tiny.token_rows([900] * 2))
    with pytest.raises(autofit.NothingFits, match="Your own settings ran out of memory") as caught:
        autofit.tune_trainer(trainer, memory="40MiB")
    assert "checkpointing=non-reentrant fails" in said(caught.value)


def test_a_worker_takes_over_the_users_tf32(tmp_path, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = True
    script = Script(model=tiny.model(), args=arguments(), trainer_class=transformers.Trainer, parts={})
    write_script(script, tmp_path / "s.pt", None)
    matmul.allow_tf32 = False  # As in a new process.
    read_script(tmp_path / "s.pt", "cpu")
    assert matmul.allow_tf32


def test_a_hook_that_a_trial_adds_does_not_replace_one_of_the_users(tmp_path, monkeypatch):
    model = tiny.model()
    number = model.lm_head.register_forward_hook(lambda *_: None).id
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    write_script(Script(model=model, args=args, trainer_class=transformers.Trainer, parts={}), tmp_path / "s.pt", None)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", number)  # As it may be in a new process.
    head = read_script(tmp_path / "s.pt", "cpu").model.lm_head
    head.register_forward_hook(lambda *_: None)
    assert len(head._forward_hooks) == 2
