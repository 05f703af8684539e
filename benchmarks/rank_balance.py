"""What balancing two ranks gains over dynamic batching alone.

    python benchmarks/rank_balance.py [device=cpu|cuda] [short=true] [out=FILE.json]

It searches once, and trains the winner under torchrun. Each step's rows run twice in a row, with the ranks balanced
and not, and which comes first alternates. Rows of one length show what the exchange costs.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import Report, command_line, table, working_folder

import autofit
from autofit.devices.ranks import largest_of_all_ranks

RANKS = 2
BATCH = 8
LONGEST = 512
ROUNDS = 3
STEPS_IN_A_ROUND = 12
MODEL = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 128, "intermediate_size": 512}
MODEL |= {"num_hidden_layers": 4, "num_attention_heads": 4, "pad_token_id": 0}
WINNER = {"method": "full", "dtype": "fp32", "autocast": "none", "attention": "sdpa", "optim": "adamw_torch_fused"}
WINNER |= {"loss": "standard", "checkpointing": "none", "compile": False, "micro_batch": 1, "parallel": "ddp"}
WINNER |= {"batching": "flat", "balance_ranks": True}
LENGTHS: dict[str, Callable[[random.Random], int]] = {
    "a long tail": lambda draw: min(int(draw.lognormvariate(4.3, 1)) + 8, LONGEST),
    "even, 16 to 256": lambda draw: draw.randint(16, 256),
    "all 128": lambda draw: 128,
}


def rows_of(kind: str, count: int) -> list[dict[str, list[int]]]:
    draw = random.Random(0)
    sequences = [draw.choices(range(3, MODEL["vocab_size"]), k=LENGTHS[kind](draw)) for _ in range(count)]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in sequences]


class InTurns(transformers.TrainerCallback):
    """Turns the balancing on and off between steps, and times each from the end of the one before."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._balancer = trainer.balancer
        self._began = time.perf_counter()
        self.seconds: dict[bool, list[float]] = {True: [], False: []}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds = largest_of_all_ranks(time.perf_counter() - self._began, str(args.device))
        self.seconds[self._trainer.balancer is not None].append(seconds)
        self._trainer.balancer = self._balancer if state.global_step % 4 in (0, 3) else None
        self._began = time.perf_counter()

    def on_optimizer_step(self, args: Any, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def time_on_a_rank(folder: str, steps_in_a_round: int) -> None:
    result = autofit.load(folder)
    figures = {}
    for kind in LENGTHS:
        rows = rows_of(kind, BATCH * (1 + ROUNDS * steps_in_a_round))  # The first step warms up.
        steps = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
        trainer = result.trainer(
            weights="random",
            train_dataset=[row for step in steps for row in step * 2],
            data_collator=transformers.default_data_collator,  # One row needs no padding.
            output_dir=f"{folder}/out",
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        turns = InTurns(trainer)
        trainer.add_callback(turns)
        trainer.train()
        rounds = [slice(start, start + steps_in_a_round) for start in range(1, len(steps), steps_in_a_round)]
        figures[kind] = {
            "busiest": busiest_over_mean(steps[1:]),
            "step_seconds": statistics.mean(turns.seconds[False][1:]),
            "gains": [sum(turns.seconds[False][each]) / sum(turns.seconds[True][each]) for each in rounds],
        }
    if trainer.is_world_process_zero():
        Path(folder, "figures.json").write_text(json.dumps(figures))


def busiest_over_mean(steps: list[list[dict[str, list[int]]]]) -> float:
    """Return the tokens that each step's busiest rank drew, over the mean rank's. That bounds the gain."""
    by_rank = [[sum(len(row["labels"]) for row in step[rank::RANKS]) for rank in range(RANKS)] for step in steps]
    return sum(map(max, by_rank)) / sum(map(statistics.mean, by_rank))


def run(device: str, short: bool) -> Report:
    with working_folder("rank-balance") as folder:
        Path(folder, "model").mkdir()
        Path(folder, "model", "config.json").write_text(json.dumps(MODEL))
        work = {"seq": LONGEST, "batch": BATCH, "processes": RANKS, "data": rows_of("a long tail", 256)}
        result = autofit.search(f"{folder}/model", device=device, out=f"{folder}/run", **work, **WINNER)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(RANKS)]
        steps = 2 if short else STEPS_IN_A_ROUND
        subprocess.run([*command, __file__, "rank", f"{folder}/run", str(steps)], stdout=sys.stderr, check=True)
        figures = json.loads(Path(folder, "run", "figures.json").read_text())
    return {"figures": figures, "searched": statistics.median(result.best.plan.balancing_gains)}


def markdown(report: Report) -> str:
    rows = []
    for kind, found in report["figures"].items():
        gains = found["gains"]
        speed = f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
        rows.append((kind, f"{found['busiest']:.2f}", f"{1000 * found['step_seconds']:.0f}", speed))
    heads = ("rows' lengths", "busiest rank's tokens over the mean", "ms a step, unbalanced", "speed, balanced")
    return f"{table(heads, rows)}\n\nThe search measured {report['searched']:.2f} on the long tail."


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        time_on_a_rank(sys.argv[2], int(sys.argv[3]))
    else:
        command_line(run, markdown)
