"""The measuring behind screens.py: screens beside whole steps, and where a search's time goes."""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from harness import Report, in_child, say
from whole_steps import Training, budgeted_context, capped, open_context, search_settings, warmed_device
from workloads import CASES, CPU_SEQ, Case

import autofit
import autofit.searching.loop  # A search imports it as it starts, and imports are not counted.
from autofit.devices.protocol import Device
from autofit.records.trial import Trial
from autofit.runner.local import LocalRunner
from autofit.runner.messages import Job
from autofit.runner.processes import Server, Worker
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.worker.trial.runner import TrialRunner

ROUNDS, SHORT_ROUNDS = 3, 2
TIMED_STEPS = 2
SCREENED = {
    "cpu": Case(model="small-llama", method="full", tightness="loose", seq=CPU_SEQ, batch=8),
    "cuda": Case(model="smollm2-135m", method="full", tightness="loose", seq=2048, batch=8),
}
SEARCHED = {"cpu": Case(model="wider-llama", method="lora", tightness="medium", seq=256), "cuda": CASES["cuda"][1]}


def _candidates(case: Case, device: str) -> dict[str, Candidate]:
    lora = dataclasses.replace(case, method="lora")
    return {
        "full": case.candidate(device, 1, False),
        "LoRA, checkpointed": lora.candidate(device, 2, True),
        "full, checkpointed": case.candidate(device, case.batch, True),
        "LoRA": lora.candidate(device, 1, False),
        "LISA, 2 layers": case.candidate(device, 2, False).with_knobs(method="lisa", lisa_layers=2),
    }


def _screen(device: Device, context: SearchContext, candidate: Candidate) -> tuple[float, int]:
    device.start_counting()
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(context=context, candidate=candidate, kind="screen", scratch=Path(scratch))
        trial = TrialRunner(device, lambda _: None, str).run(job).trial
    if not trial.fits:
        raise RuntimeError(f"The screen ended as {trial.outcome}: {trial.reason}")
    return context.workload.tokens_per_step / trial.tokens_per_second, trial.peak_bytes


def _whole_steps(device: Device, context: SearchContext, candidate: Candidate) -> tuple[list[float], int]:
    with capped(device, context.budget_bytes):
        _warming_up, *seconds = Training(context, candidate).take_steps(1 + TIMED_STEPS)
    return seconds, device.peak().total


def _side_by_side(context: SearchContext, candidate: Candidate, rounds: int) -> dict[str, Any]:
    device, screens, wholes = warmed_device(context), [], []
    for seed in range(rounds):  # Each seed gives LISA's whole steps another draw.
        seeded = dataclasses.replace(context, workload=context.workload.model_copy(update={"seed": seed}))
        screens.append(_screen(device, seeded, candidate))
        wholes.append(_whole_steps(device, seeded, candidate))
    screen_seconds = statistics.median(seconds for seconds, _ in screens)
    whole_seconds = statistics.median(step for steps, _ in wholes for step in steps)
    screen_peak, whole_peak = (statistics.median(peak for _, peak in each) for each in (screens, wholes))
    return {
        "knobs": candidate.knobs(),
        "screen_seconds": screen_seconds,
        "whole_seconds": whole_seconds,
        "time_ratio": screen_seconds / whole_seconds,
        "screen_peak_bytes": screen_peak,
        "whole_peak_bytes": whole_peak,
        "peak_ratio": screen_peak / whole_peak,
        "screens": screens,
        "whole_steps": wholes,
    }


def _timed_search(settings: dict[str, Any]) -> tuple[dict[str, Any], autofit.Result]:
    """Listens in, because a result keeps neither the wait for imports nor each retiming as a trial of its own."""
    fork, measure_trial = Server.fork, LocalRunner.measure
    waits: dict[Server, float] = {}
    trials: list[Trial] = []

    def timed_fork(server: Server) -> Worker:
        began = time.monotonic()
        worker = fork(server)
        waits.setdefault(server, time.monotonic() - began)  # A server's first fork waits for its imports.
        return worker

    def kept_trial(*arguments: Any, **keywords: Any) -> Trial:
        trials.append(measure_trial(*arguments, **keywords))
        return trials[-1]

    with mock.patch.object(Server, "fork", timed_fork), mock.patch.object(LocalRunner, "measure", kept_trial):
        began = time.monotonic()
        result = autofit.search(**settings)
        wall = time.monotonic() - began

    imports, loads = sum(waits.values()), sum(trial.load_seconds for trial in trials)
    training = sum(trial.training_seconds for trial in trials)
    outside = dict.fromkeys(("screens that fit", "screens that failed", "confirmations"), 0.0)
    for trial in trials:
        screens = "screens that fit" if trial.fits else "screens that failed"
        part = "confirmations" if trial.kind == "confirmation" else screens
        outside[part] += trial.seconds - trial.load_seconds - trial.training_seconds
    outside["between trials"] = wall - imports - sum(trial.seconds for trial in trials)
    return {
        "trials": len(trials),
        "wall_seconds": wall,
        "import_seconds": imports,
        "load_seconds": loads,
        "training_seconds": training,
        "outside_seconds": outside,
        "outside_share": 1 - training / (wall - imports - loads),
    }, result


def measure(device: str, short: bool, folder: Path) -> Report:
    case, rounds = SCREENED[device], SHORT_ROUNDS if short else ROUNDS
    context, rows = open_context(case, device, folder), []
    for name, candidate in list(_candidates(case, device).items())[: 2 if short else None]:
        say(f"{name}: screens and whole steps, in turns")
        rows.append({"name": name} | in_child(device, _side_by_side, context, candidate, rounds))

    searched = CASES[device][0] if short else SEARCHED[device]
    say(f"{searched.name}: timing a search")
    search, result = _timed_search(search_settings(searched, budgeted_context(searched, device, folder), folder))
    return {
        "environment": result.environment.model_dump(mode="json"),
        "workload": f"{case.model}, {case.batch} x {case.seq}",
        "rounds": rounds,
        "candidates": rows,
        "search": {"workload": searched.name} | search,
        "time_error": max(abs(row["time_ratio"] - 1) for row in rows),
        "peak_error": max(abs(row["peak_ratio"] - 1) for row in rows),
        "outside_share": search["outside_share"],
    }
