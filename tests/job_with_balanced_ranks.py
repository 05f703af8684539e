"""Run by torchrun on two ranks. Each case trains untuned and with balanced ranks, and compares the two."""

import json
import os
import sys
from pathlib import Path

import datasets
import numpy as np
import own_trainers
import tiny
import torch
import transformers
import trl
from capped import QUIET
from leaving import leave_the_job
from squeezed import Squeeze, build, outcome, recovering

import autofit

RANK = int(os.environ["RANK"])
BALANCED = {"batching": "flat", "micro_tokens": 1024, "parallel": "ddp", "balance_ranks": True}
IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4, "max_steps": 3}
IN_ORDER |= {"ddp_timeout": 60}
FOR_TRL = IN_ORDER | {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.02, "max_steps": 2}
FOR_TRL |= {"logging_strategy": "steps", "logging_steps": 1, "gradient_checkpointing": False, "bf16": False}


def lopsided_lengths(count, longest=128, micro_batch=4):
    """Taken in order, rank 1 draws every long row."""
    return [longest - 3 * (place % 11) if place // micro_batch % 2 else 6 + place % 7 for place in range(count)]


def watch_tokens(trainer):
    """Return a list that gets the tokens of each step's passes on this rank."""
    steps = []
    prepare = trainer._prepare_inputs

    def counting(batch):
        steps.extend([0] * (trainer.state.global_step + 1 - len(steps)))
        steps[-1] += int(batch["attention_mask"].sum())
        return prepare(batch)

    trainer._prepare_inputs = counting
    return steps


def assert_same_run(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-5, rtol=1e-4)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        for name in theirs.keys() - {"train_runtime", "min_reward", "max_reward"}:
            if not name.endswith("_per_second"):
                np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-4, atol=2e-5, err_msg=name)


def compare(make, after=lambda trainer: None, tune=None, **knobs):
    """Return this rank's tokens in each step, untuned and balanced."""
    untuned = make()
    drawn = watch_tokens(untuned)
    expected = outcome(untuned)
    trainer = tune(make()) if tune else recovering(make(), **BALANCED | knobs)
    run = watch_tokens(trainer)
    after(trainer)
    found = outcome(trainer)
    assert_same_run(found, expected)
    return {"drawn": drawn, "run": run, "recoveries": found[1][-1].get("oom_recoveries", 0)}


def small(rows, model=None, **fields):
    return build(data=rows, model=model or tiny.model(), **IN_ORDER | fields)


def one_rank_runs_out():
    """It is the rank that drew the short rows, and the last step has one micro-batch."""
    rows = tiny.token_rows(lopsided_lengths(56))
    fields = IN_ORDER | {"max_steps": 4, "include_num_input_tokens_seen": "all"}
    squeeze = Squeeze({} if RANK else {2: 14, 3: None})
    return compare(lambda: build(data=rows, **fields), after=lambda trainer: trainer.add_callback(squeeze))


def resumed():
    rows = tiny.token_rows(lopsided_lengths(48, 40))
    expected, _ = outcome(small(rows))
    saving = {"output_dir": sys.argv[2], "save_strategy": "steps", "save_steps": 2}
    outcome(recovering(small(rows, **saving), **BALANCED))
    torch.distributed.barrier()
    found, _ = outcome(recovering(small(rows), **BALANCED), resume_from_checkpoint=f"{sys.argv[2]}/checkpoint-2")
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


def a_rank_gets_no_label():
    rows = tiny.token_rows([128, *[5 + place % 3 for place in range(15)]])
    rows[0]["labels"] = [-100] * 128
    return compare(lambda: small(rows, max_steps=1), batching="sorted")


def shared_beginnings():
    """Each rank draws some questions on each of two documents."""
    rows = tiny.token_rows([70] * 16)
    for place, row in enumerate(rows):
        row["input_ids"][:60] = [10 + place % 2] * 60
    computed = []

    def watch(trainer):
        computed.append(trainer.splitter.distinct.computed)

    compare(lambda: small(rows, max_steps=1), after=watch, share_prefixes=True, micro_tokens=1024)
    return computed[0].total


def one_batch_cannot_be_taken_apart():
    """Only rank 1's second step has it."""
    rows = tiny.token_rows(lopsided_lengths(48, 40))

    def make():
        trainer = small(rows)
        collate = trainer.data_collator

        def with_one_odd_batch(batch_rows):
            batch = collate(batch_rows)
            if batch_rows[0]["input_ids"] == rows[20]["input_ids"]:
                batch["position_ids"] = torch.arange(batch["input_ids"].shape[1])[None]
            return batch

        trainer.data_collator = with_one_odd_batch
        return trainer

    return compare(make)


def a_hook_comes_after_the_exchange():
    class Hooks(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if RANK and state.global_step == 1:
                model.model.layers[0].register_forward_hook(lambda *_: None)

    rows = tiny.token_rows(lopsided_lengths(48, 40))
    return compare(lambda: small(rows), after=lambda trainer: trainer.add_callback(Hooks))


def each_rank_divides_by_its_own_labels():
    rows = tiny.token_rows(lopsided_lengths(48, 40))
    return compare(lambda: small(rows, average_tokens_across_devices=False))


def sft():
    rows = datasets.Dataset.from_list(tiny.token_rows(lopsided_lengths(32, 60)))

    def make():
        args = trl.SFTConfig(sys.argv[2], use_cpu=True, **QUIET | FOR_TRL)
        return trl.SFTTrainer(tiny.model(), args, train_dataset=rows, processing_class=tiny.tokenizer())

    return compare(make)


def lopsided_pairs():
    """The ranks get unlike numbers of these, and the loss and most logs are means over them."""
    lengths = [100, *[4 + place % 3 for place in range(15)]] * 2
    return [
        {"prompt": "w1 ", "chosen": tiny.words(length, place), "rejected": tiny.words(length - 1, 3 * place + 1)}
        for place, length in enumerate(lengths)
    ]


def reward():
    return compare(lambda: own_trainers.build("reward", rows=lopsided_pairs(), **FOR_TRL), objective="reward")


def dpo():
    """With one micro-batch, since dynamic batching logs a mean over the tokens of pairs for the whole step."""
    fields = FOR_TRL | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    return compare(lambda: own_trainers.build("dpo-lora", rows=lopsided_pairs(), **fields), objective="dpo")


def searched(micro_batch=4, has_hook=False):
    """The winner of the run in the folder, which has a micro-batch of 2, given to a trainer that keeps its own."""
    fields = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 8 // micro_batch}
    fields |= {"optim": "adamw_torch_fused", "learning_rate": 1e-4}

    def make():
        trainer = small(tiny.token_rows(lopsided_lengths(48, 40, micro_batch)), **fields)
        if has_hook:
            trainer.model.lm_head.register_forward_hook(lambda *_: None)
        return trainer

    return compare(make, tune=autofit.load(sys.argv[2]).apply)


def searched_with_a_hook_on_one_rank():
    return searched(micro_batch=2, has_hook=RANK == 1)


reports = {name: globals()[name]() for name in sys.argv[1].split(",")}
Path(sys.argv[2], f"rank-{RANK}.json").write_text(json.dumps(reports))
leave_the_job()
