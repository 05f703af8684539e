"""Knobs that are marked exact leave the gradients as they are. The reference is one plain forward and backward."""

import pytest
import tiny
import torch
from capped import QUIET
from transformers import TrainerCallback

from autofit.models.layers import find_layers
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.workload import Workload
from autofit.trainers.label_count import ignores_label_count
from autofit.trainers.supervised import SupervisedBuilder

SEQ = 48
TASKS = [
    ("llama", "causal-lm"),
    ("bart", "causal-lm"),
    ("t5", "seq2seq"),
    ("led", "seq2seq"),
    ("bert", "masked-lm"),
    ("bert", "classification"),
    ("llama", "classification"),
]


def build(model_type, task, candidate=Candidate(), **changes):  # noqa: B008
    config = tiny.config(model_type, **changes)
    workload = Workload(model="tiny", seq=SEQ, target_seq=SEQ if task == "seq2seq" else None, task=task, config=config)
    torch.manual_seed(0)
    model = SupervisedBuilder(workload=workload, candidate=candidate, device="cpu", layers=0).model("random")
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero, they would leave the other half of each adapter with no gradient to compare.
            torch.nn.init.normal_(parameter, std=0.02)
    return SupervisedBuilder(
        workload=workload, candidate=candidate, device="cpu", layers=len(find_layers(model))
    ), model


def uneven_batch(task):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(5, 300, (4, SEQ), generator=generator)
    if task == "classification":
        return {"input_ids": ids, "labels": torch.tensor([0, 1, 1, 0])}
    kept = torch.tensor([3, SEQ, 11, 30])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(SEQ) >= kept[:, None], -100)}


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def plain_gradients(model_type, task, candidate):
    _, model = build(model_type, task, Candidate(method=candidate.method, adapter_dtype=candidate.adapter_dtype))
    model.train()(**uneven_batch(task)).loss.backward()
    return gradients(model)


def trainer_gradients(model_type, task, candidate, tmp_path, *, corrected=True):
    builder, model = build(model_type, task, candidate)
    taken = []

    class Take(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            taken.append(gradients(model))

    batch = uneven_batch(task)
    builder.trainer(
        model,
        builder.arguments(output_dir=tmp_path, max_steps=1, max_grad_norm=0, **QUIET),
        [*builder.callbacks(), Take()],
        weigh_labels=corrected and ignores_label_count(model, builder.workload),
        train_dataset=[{key: column[row] for key, column in batch.items()} for row in range(4)],
    ).train()
    return taken[0]


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("method", [{}, {"method": "lora", "adapter_dtype": "fp32"}], ids=["full", "lora"])
@pytest.mark.parametrize(
    "knobs",
    [
        {"micro_batch": 4},
        {"micro_batch": 1, "accumulation": 4, "optim": "adamw_torch"},
        {"micro_batch": 2, "accumulation": 2, "attention": "eager"},
        {"micro_batch": 2, "accumulation": 2, "checkpointing": "reentrant", "checkpoint_layers": "all"},
        {"micro_batch": 1, "accumulation": 4, "checkpointing": "reentrant", "checkpoint_layers": 1},
        {"micro_batch": 4, "checkpointing": "non-reentrant", "checkpoint_layers": 2, "loss": "chunked"},
        {"micro_batch": 2, "accumulation": 2, "loss": "chunked", "optim": "paged_adamw_32bit"},
    ],
    ids=lambda knobs: "-".join(map(str, knobs.values())),
)
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_exact_knobs_leave_the_gradients_as_they_are(method, knobs, tmp_path):
    candidate = Candidate(**method, **knobs)
    got = trainer_gradients("llama", "causal-lm", candidate, tmp_path)
    assert error(got, plain_gradients("llama", "causal-lm", candidate)) < 1e-5


@pytest.mark.parametrize(("model_type", "task"), TASKS)
@pytest.mark.parametrize("micro_batch", [1, 2])
def test_every_task_gets_the_whole_batchs_gradient_under_accumulation(model_type, task, micro_batch, tmp_path):
    mode = "reentrant" if micro_batch == 1 else "non-reentrant"
    candidate = Candidate(
        micro_batch=micro_batch, accumulation=4 // micro_batch, checkpointing=mode, checkpoint_layers=1
    )
    candidate = candidate.with_knobs(attention="eager")
    got = trainer_gradients(model_type, task, candidate, tmp_path)
    _, model = build(model_type, task, Candidate(attention="eager"))
    model.train()(**uneven_batch(task)).loss.backward()
    assert error(got, gradients(model)) < 1e-4


def test_the_stock_trainer_does_need_that_correction(tmp_path):
    candidate = Candidate(micro_batch=1, accumulation=4)
    got = trainer_gradients("bert", "classification", candidate, tmp_path, corrected=False)
    assert got.norm() / plain_gradients("bert", "classification", candidate).norm() == pytest.approx(4, rel=1e-3)
