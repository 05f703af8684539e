"""A step that runs in passes of another size than its micro-batches is still the same step."""

import copy
import random

import pytest
import tiny
import torch
import transformers
from capped import QUIET

from autofit.data.scan import scan_dataset
from autofit.errors import BadInput
from autofit.models.backbones import has_users_code_inside
from autofit.records.trial import Trial
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.techniques.attention import WithoutCudnnAttention
from autofit.trainers.builder import KeptSplit
from autofit.trainers.supervised import SupervisedBuilder
from autofit.trainers.user_run import users_trainer
from autofit.worker.check.rows import unlike_rows

WIDTH = 128


def padded_rows(side):
    """Rows that were padded to one width when they were tokenized."""
    draw = random.Random(0)
    rows = []
    for row in tiny.token_rows([draw.randint(70, 120) for _ in range(16)]):
        ids = row["input_ids"]
        columns = {"input_ids": (ids, 0), "attention_mask": ([1] * len(ids), 0), "labels": (ids, -100)}
        rows.append({})
        for name, (values, fill) in columns.items():
            padding = [fill] * (WIDTH - len(ids))
            rows[-1][name] = padding + values if side == "left" else values + padding
    return rows


def builder_of(micro_batch, split=None, task="causal-lm", **knobs):
    workload = Workload(model="tiny", seq=WIDTH, effective_batch=8, task=task)
    candidate = Candidate(micro_batch=micro_batch, accumulation=8 // micro_batch, **knobs)
    kept_split = KeptSplit(*split) if split else None
    return SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=3, kept_split=kept_split)


def trainer_of(model, rows, split, folder, **parts):
    sizes = {"per_device_train_batch_size": split[0], "gradient_accumulation_steps": split[1]}
    args = transformers.TrainingArguments(
        folder, use_cpu=True, optim="sgd", learning_rate=0.05, max_steps=2, **QUIET | sizes
    )
    return transformers.Trainer(copy.deepcopy(model), args, train_dataset=rows, **parts)


def passes_of_the_same_run(model, rows, folder, *, split, micro_batch, task="causal-lm", **parts):
    """Train with a splitter and without, hold the weights equal, and return the shape of each pass."""
    plain, tuned = (trainer_of(model, rows, split, folder, **parts) for _ in range(2))
    builder_of(micro_batch, split, task).equip(tuned)
    shapes = []
    tuned.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    plain.train(), tuned.train()
    start, wanted, found = (
        torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, plain.model, tuned.model)
    )
    assert (found - wanted).norm() < 1e-3 * (wanted - start).norm()
    return shapes


@pytest.mark.parametrize(("split", "micro_batch"), [((8, 1), 2), ((2, 4), 8)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_trimmed_only_where_no_position_moves(side, split, micro_batch, tmp_path):
    shapes = passes_of_the_same_run(
        tiny.model("gpt2"), padded_rows(side), tmp_path, split=split, micro_batch=micro_batch
    )
    assert {rows for rows, _ in shapes} == {micro_batch}
    assert {width == WIDTH for _, width in shapes} == {side == "left"}


def test_a_softmax_over_positions_keeps_its_padding(tmp_path):
    rows = padded_rows("right")
    for number, row in enumerate(rows):
        del row["labels"]
        row.update(start_positions=number, end_positions=number + 2)
    model = tiny.model("bert", "AutoModelForQuestionAnswering")
    shapes = passes_of_the_same_run(model, rows, tmp_path, split=(8, 1), micro_batch=2, task="classification")
    assert set(shapes) == {(2, WIDTH)}


def test_micro_batches_stay_apart_for_a_callback_that_runs_after_each(tmp_path):
    has_gradient = []

    class Reading(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            has_gradient.append(model.lm_head.weight.grad is not None)

    rows = padded_rows("right")
    shapes = passes_of_the_same_run(tiny.model(), rows, tmp_path, split=(2, 4), micro_batch=8, callbacks=[Reading()])
    assert {rows for rows, _ in shapes} == {2} and has_gradient == [True] * 12


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_gradient_checks_short_rows_keep_some_of_their_own_padding(side):
    sample = scan_dataset("rows", padded_rows(side), None, None, False, lambda _: None)[0].finish(8)
    for row in unlike_rows(sample.drawn, count=8, tokens=16, classes=None):
        mask = row["attention_mask"]
        assert len(mask) == 16 and 8 <= sum(mask) < 16 and mask == sorted(mask, reverse=side == "right")


def test_a_module_of_the_users_inside_the_backbone_is_found():
    class Mixup(torch.nn.Module):
        def forward(self, states):
            return (states + states.roll(1, 0)) / 2

    backbone = tiny.model().model
    assert not has_users_code_inside(backbone)
    backbone.norm = torch.nn.Sequential(backbone.norm, Mixup())
    assert has_users_code_inside(backbone)


def test_a_winner_that_accumulates_takes_a_loss_function_only_if_its_split_is_named(tmp_path):
    builder, _ = tiny.builder(tiny.folder(tmp_path), {"micro_batch": 2, "accumulation": 4}, effective_batch=8)
    given = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.mean(), "output_dir": tmp_path}
    given["train_dataset"] = padded_rows("right")
    with pytest.raises(BadInput, match="accept the split with gradient_accumulation_steps=4"):
        users_trainer(builder, "random", False, given)
    with pytest.warns(UserWarning, match="holds in logits"):
        trainer = users_trainer(builder, "random", False, given | {"gradient_accumulation_steps": 4})
    assert trainer.args.per_device_train_batch_size == 2


def test_a_second_winner_takes_the_first_ones_callbacks_away(tmp_path):
    trainer = trainer_of(tiny.model().bfloat16(), padded_rows("right"), (8, 1), tmp_path)
    counts = []
    for uses_cudnn in (False, False, True):
        builder = builder_of(8, dtype="bf16", cudnn_attention=uses_cudnn)
        builder.give_settings(trainer, Trial(knobs=builder.candidate.knobs(), outcome="fits"))
        counts.append(sum(isinstance(each, WithoutCudnnAttention) for each in trainer.callback_handler.callbacks))
    assert counts == [1, 1, 0]
