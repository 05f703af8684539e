"""DPO, a reward model and a vision-language model: does one added line rescue each, and how fast is it then?

    python benchmarks/pairs_and_images.py [device=cpu|cuda] [short=true] [out=FILE.json]

Each script of tests/own_trainers.py runs in three new processes: with no cap, under the cap, and under the cap with
`autofit.tune_trainer(trainer)` added. A fourth then trains the tuned script and one at micro-batch 1 with every layer
checkpointed, in turns. Each turn is a whole run, with any precomputing, and the speed is the median of their ratios.
"""

import contextlib
import functools
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import harness
import numpy as np
import own_trainers

from autofit.values import MIB

CAP_BYTES = {"cpu": 150 * MIB, "cuda": 160 * MIB}
"""On a card, it is for tensors alone."""
ROUNDS = 3
_SAME_GRADIENT = 1e-4
_BASELINE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": own_trainers.BATCH}
_BASELINE |= {"gradient_checkpointing": True}


def _tune(folder: str, trials: int | None, trainer: object) -> dict:
    import autofit

    with contextlib.redirect_stderr(io.StringIO()):
        result = autofit.tune_trainer(trainer, out=folder, trials=trials)
    return {"knobs": result.best.knobs, "environment": result.environment.model_dump()}


def rescue(case: str, device: str, elsewhere: capped.Elsewhere, folder: str, trials: int | None, **fields) -> dict:
    train = functools.partial(elsewhere, own_trainers.train, case, device=device, **fields)
    original, as_it_is = train(4096 * MIB), train(CAP_BYTES[device])
    tuned = train(CAP_BYTES[device], functools.partial(_tune, folder, trials))
    apart = np.linalg.norm(tuned["gradient"] - original["gradient"]) / np.linalg.norm(original["gradient"])
    trained = not tuned["ran_out"] and tuned["rows"] == original["rows"]
    return tuned["result"] | {
        "case": case,
        "uncapped_mib": round(max(original["peaks"]) / MIB),
        "trained_mib": round(max(tuned["peaks"], default=0) / MIB),
        "steps": len(tuned["peaks"]),
        "gradient_difference": float(apart),
        "rescued": bool(as_it_is["ran_out"] and trained and apart < _SAME_GRADIENT),
    }


def _gains(case: str, device: str, folder: str) -> list[float]:
    import torch

    import autofit

    def seconds(is_tuned: bool) -> float:
        trainer = own_trainers.build(case, device, **{} if is_tuned else _BASELINE)
        began = time.perf_counter()
        if is_tuned:
            autofit.load(folder).apply(trainer)
        trainer.train()
        torch.cuda.synchronize() if device == "cuda" else None
        return time.perf_counter() - began

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        turns = [(seconds(False), seconds(True)) for _ in range(1 + ROUNDS)][1:]
    return [baseline / tuned for baseline, tuned in turns]


def measure(device: str, short: bool, _: Path, case: str, folder: str) -> harness.Report:
    return {"gains": _gains(case, device, folder)}


def run(device: str, short: bool) -> harness.Report:
    os.environ["OMP_NUM_THREADS"] = "1"
    started, elsewhere, rows = time.monotonic(), capped.Elsewhere(device), []
    for case in own_trainers.CASES[: 1 if short else None]:
        with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder:
            rows.append(rescue(case, device, elsewhere, folder, 2 if short else None))
            rows[-1]["gains"] = harness.measure_apart("pairs_and_images", device, short, case, folder)["gains"]
            harness.say(str(rows[-1]))
    environment = [row.pop("environment") for row in rows][-1]
    return {"rows": rows, "environment": environment, "seconds": time.monotonic() - started}


def markdown(report: harness.Report) -> str:
    def winner(knobs: dict) -> str:
        shown = ("micro_batch", "checkpoint_layers", "checkpoint_tower_layers", "precompute_ref_log_probs", "batching")
        return " ".join(f"{name}={str(knobs[name]).lower()}" for name in shown if name in knobs)

    heads = ("script", "peak with no cap, MiB", "tuned", "rescued", "gradient differs by", "speed", "winner")
    rows = (
        (
            *(row[cell] for cell in ("case", "uncapped_mib", "trained_mib", "rescued")),
            f"{row['gradient_difference']:.0e}",
            f"{statistics.median(row['gains']):.2f} ({min(row['gains']):.2f} to {max(row['gains']):.2f})",
            winner(row["knobs"]),
        )
        for row in report["rows"]
    )
    return f"{harness.table(heads, rows)}\n\n{harness.machine_line(report)}"


if __name__ == "__main__":
    sys.exit(not all(row["rescued"] for row in harness.command_line(run, markdown)["rows"]))
