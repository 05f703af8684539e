"""A user's distributed job: `torchrun --nproc-per-node 2 job_on_two_ranks.py TASK RUN...`. Each rank reports."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import capped
import tiny
import torch
import transformers
from leaving import leave_the_job

import autofit

RANK = int(os.environ.get("RANK", 0))
LENGTHS = [5, 30, 7, 3, 28, 4, 6, 29]
"""Three rows that each fill a group, so that two ranks cannot have as many groups."""


def train_under_the_cap(run):
    """With a Trainer of the user's own."""
    result = autofit.load(run)
    cap, workload = capped.Cap(result._run.memory_bytes, "cpu"), result.workload
    args = transformers.TrainingArguments("out", use_cpu=True, max_steps=3, **capped.QUIET)
    data = capped.rows(3 * workload.effective_batch, workload.seq)
    report = cap.train(lambda: transformers.Trainer(tiny.model(**tiny.DEEP), result.apply(args), train_dataset=data))
    return {name: report[name] for name in ("ran_out", "rows", "peaks")}


def rows_for(task):
    rows = tiny.token_rows(LENGTHS)
    return rows if task == "causal-lm" else [row | {"labels": [-100, *row["labels"][1:]]} for row in rows]


def gradients(trainer):
    """Of the first step, whole, whatever the sharding."""
    found = {}

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            for name, parameter in model.named_parameters():
                gradient = parameter.grad
                found[name] = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.clone()

    trainer.add_callback(Watch())
    trainer.train()
    return found


def save_gradients(run):
    result = autofit.load(run)
    data = {"train_dataset": rows_for(result.workload.task), "data_collator": collator()}
    trainer = result.trainer(**data, output_dir="out", max_steps=1, max_grad_norm=0, **capped.QUIET)
    trainer.accelerator.backward = backward = mock.Mock(wraps=trainer.accelerator.backward)
    torch.save(gradients(trainer), Path(run, f"gradients-{RANK}.pt"))
    held = (getattr(parameter, "_local_tensor", parameter).numel() for parameter in trainer.model.parameters())
    return {"share": sum(held) / trainer.model.num_parameters(), "passes": backward.call_count}


def collator():
    return transformers.DataCollatorForSeq2Seq(tiny.tokenizer())


if __name__ == "__main__":
    for run in sys.argv[2:]:
        Path(run, f"rank-{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]](run)))
    leave_the_job()
