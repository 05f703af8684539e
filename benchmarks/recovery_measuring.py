"""The order of recovery.py's work, in the interpreter that its runs are forked from."""

import contextlib
import functools
import gc
import importlib
import io
import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import recovery_costs
import recovery_scripts
import torch
from harness import Report, in_child, in_children_at_once, say
from recovery_cases import WORKLOADS, Run
from recovery_memory import make_caps_sharp
from recovery_runs import Bench

import autofit.api.tuning  # noqa: F401  Imported once for every fork.

_COSTED = ("stock", "own-loss", "own-step")
"""Overhead is timed for these workloads, since a user's own code needs more bookkeeping."""
_SQUEEZED = Run(workload="stock", surprise="memory taken", room=0.5)
"""The run whose cap is used to measure the speed after memory returns, and the memory after many recoveries."""


def _warm_up(bench: Bench, names: list[str]) -> None:
    """Import what training imports, so that no fork does so under its cap. One thread of a CPU survives a fork."""
    with contextlib.redirect_stderr(io.StringIO()):
        for name in names:
            if WORKLOADS[name].processes == 1:
                bench.tuned_trainer(Run(workload=name, surprise="memory taken", steps=1)).train()
    gc.collect()
    gc.freeze()


def _costs(bench: Bench, names: list[str], short: bool) -> Report:
    """These take times, so each has the machine to itself."""
    rounds, timed_steps, recoveries = (1, 3, 3) if short else (5, 10, 100)
    apart = functools.partial(in_child, bench.device)
    workload = _SQUEEZED.workload
    cap = bench.needs(_SQUEEZED).cap_for(_SQUEEZED)
    costed = [name for name in _COSTED if name in names]
    return {
        "speeds": [apart(recovery_costs.speed_after_return, bench, workload, cap, timed_steps) for _ in range(rounds)],
        "overheads": {name: apart(recovery_costs.overhead, bench, name, 2 * timed_steps) for name in costed},
        "memory": apart(recovery_costs.memory_after_recoveries, bench, workload, cap, recoveries),
    }


def measure(device: str, short: bool, folder: Path, job_file: str) -> Report:
    job = json.loads(Path(job_file).read_text())
    runs, jobs = [Run(**fields) for fields in job["runs"]], job["jobs"]
    names = list(dict.fromkeys(run.workload for run in runs))
    bench = Bench(device, folder)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    warnings.simplefilter("ignore")
    torch.backends.mkldnn.enabled = False  # Recovery turns it off at the first OOM, which would blur the speeds.
    if any(WORKLOADS[name].trainer in ("sft", "dpo", "reward") for name in names):
        for kind in ("sft", "dpo", "reward"):
            importlib.import_module(f"trl.trainer.{kind}_trainer")

    say(f"tuning {', '.join(names)}")
    in_child(device, recovery_scripts.save_base_model, folder)
    shares = [functools.partial(bench.tune, names[first::jobs]) for first in range(min(jobs, len(names)))]
    winners = {name: winner for share in in_children_at_once(device, shares) for name, winner in share.items()}
    environments = [winners[name].pop("environment") for name in names]
    if device == "cpu":
        make_caps_sharp()
        _warm_up(bench, names)

    outcomes = []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for outcome in pool.map(bench.outcome, runs):
            outcomes.append(outcome)
            found = "; ".join(outcome["problems"]) or "the same"
            ooms = ", ".join(outcome["ooms"]) or "none"
            say(f"run {outcome['number']}, {outcome['workload']}, {outcome['surprise']}. OOMs: {ooms}. {found}")

    report = {"environment": environments[0], "winners": winners, "outcomes": outcomes}
    if any(run.pair == _SQUEEZED.pair for run in runs):
        say("timing")
        report["costs"] = _costs(bench, names, short)
    return report
