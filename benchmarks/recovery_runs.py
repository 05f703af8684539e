"""One run of recovery.py: tuning its workload, measuring what it needs, training it, and comparing the outcome."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import harness
import numpy as np
import recovery_scripts
import torch
from harness import Report
from recovery_cases import BATCH, WORKLOADS, Run
from recovery_memory import Caps, ooms_noted

import autofit
from autofit.runner.local import LocalRunner
from autofit.step.recovery.evaluation import RecoveringEvaluation

ROUNDING = 1e-4
"""The greatest relative difference from the untuned run that passes, in the weights, the logs or the predictions."""
_SMALLEST_LOGGED = 0.1
"""A logged figure near zero, such as a margin between rewards, has the rounding of the larger ones it comes from."""
_NOT_COMPARED = re.compile("runtime|per_second|preparation_time|^oom_")
_HUNG_SECONDS = 120
_PINS = {"checkpointing": "none", "compile": False, "mlp": "whole", "loss": "standard", "trials": 1}
_TUNING_MEMORY = {"cpu": "1GiB", "cuda": "12GiB"}


class Needs(NamedTuple):
    """Measured peaks, in bytes over what the process held as training began."""

    usual: int
    """The winner's, before the surprise."""
    winner: int
    safest: int
    """With the heap that the winner leaves, since a run comes to its safest setting only after trying the others."""

    def cap_for(self, run: Run) -> int:
        """Where the surprise raises the winner's peak, the steps before it fit under the cap."""
        least = self.safest
        if not run.takes_memory and self.usual < 0.8 * self.winner:
            least = max(least, self.usual)
        return round(least + run.room * (self.winner - least))


@dataclasses.dataclass(frozen=True)
class Bench:
    device: str
    folder: Path

    def tune(self, names: list[str]) -> dict[str, Report]:
        """Tune each workload on rows with no surprise, and save its run. They share their workers' imports."""
        winners = {}
        with (
            LocalRunner(self.device) as runner,
            mock.patch("autofit.api.leading.LocalRunner", lambda _: contextlib.nullcontext(runner)),
        ):
            for name in names:
                began = time.monotonic()
                result = self._tuned(name)
                winners[name] = {
                    "knobs": result.best.knobs,
                    "fallbacks": result.best.fallbacks,
                    "seconds": time.monotonic() - began,
                    "environment": result.environment.model_dump(mode="json"),
                }
        return winners

    def _tuned(self, name: str) -> autofit.Result:
        workload = WORKLOADS[name]
        run = Run(workload=name, surprise="memory taken")
        settings = _PINS | workload.knobs | {"memory": _TUNING_MEMORY[self.device], "out": self.folder / name}
        if workload.processes == 1:
            return autofit.tune_trainer(recovery_scripts.build(run, self.device, self.folder), **settings)
        # Nothing tunes inside a distributed job. It applies a search's winner.
        rows = recovery_scripts.texts_of(run, self.device, run.steps * workload.processes)
        data = self.folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps({"text": row["prompt"] + row["completion"]}) + "\n" for row in rows))
        settings |= {"model": self.folder / "base", "data": data, "seq": recovery_scripts.LONGEST[self.device]}
        settings |= {"device": self.device, "processes": workload.processes, "batch": BATCH * workload.processes}
        settings |= {"method": workload.method, "lora_r": 8, "optim": "adamw_torch", "parallel": "ddp"}
        return autofit.search(**settings, dtype="fp32", autocast="none", attention="sdpa")

    def tuned_trainer(self, run: Run, **fields: object) -> Any:
        trainer = recovery_scripts.build(run, self.device, self.folder, **fields)
        return autofit.load(self.folder / run.workload).apply(trainer)

    def needs(self, run: Run) -> Needs:
        """Take the run with no cap, once as the winner and once at its safest setting."""
        winner, heap_growth = self._on_each_rank(run, self._peaks, False)[run.rank]
        safest, _ = self._on_each_rank(run, self._peaks, True)[run.rank]
        return Needs(usual=winner[run.step - 2], winner=winner[-1], safest=safest[-1] + heap_growth)

    def _peaks(self, run: Run, at_safest: bool) -> tuple[list[int], int]:
        trainer = self.tuned_trainer(run)
        caps = Caps(self.device, lambda step: None)
        trainer.add_callback(caps)
        with _at_safest(trainer) if at_safest else contextlib.nullcontext():
            trainer.train()
        return caps.peaks, caps.heap_growth

    def outcome(self, run: Run) -> Report:
        """Train the run under its cap, and compare each rank with the same script untuned and uncapped."""
        needs = self.needs(run)
        cap = needs.cap_for(run)
        report = dataclasses.asdict(run) | {"needs": needs._asdict(), "cap_bytes": cap}
        report |= {"ooms": [], "recoveries": 0, "problems": []}
        try:
            expected = self._on_each_rank(run, self._untuned)
            found = self._on_each_rank(run, self._capped, cap)
        except (RuntimeError, harness.RanOut) as error:
            return report | {"finished": False, "problems": [str(error)]}
        report["ooms"] = [phase for rank in found for phase in rank["ooms"]]
        if errors := [rank["error"] for rank in found if "error" in rank]:
            return report | {"finished": False, "problems": errors}

        report |= {"finished": True, "recoveries": found[0]["logs"][-1].get("oom_recoveries", 0)}
        for ours, theirs in zip(found, expected, strict=True):
            for (kind, what), difference in _differences(ours, theirs).items():
                report[kind] = max(report.get(kind, 0), difference)
                if not difference <= ROUNDING:
                    report["problems"].append(f"{what}: a relative difference of {difference:.1e}")
        return report

    def _untuned(self, run: Run) -> Report:
        trainer = recovery_scripts.build(run, self.device, self.folder)
        first_weights = _weights_of(trainer)
        trainer.train()
        return _what_was_learned(trainer) | {"first_weights": first_weights}

    def _capped(self, run: Run, cap: int) -> Report:
        def cap_at(step: int) -> int | None:
            if not run.takes_memory:
                return cap
            is_taken = run.step <= step < run.step + run.lasts and trainer.args.process_index == run.rank
            return cap if is_taken else None

        trainer = self.tuned_trainer(run)
        caps = Caps(self.device, cap_at)
        trainer.add_callback(caps)
        with ooms_noted() as ooms:
            try:
                trainer.train()
            except Exception:
                caps.change_to(None)
                return {"ooms": ooms, "error": traceback.format_exc()}
        return _what_was_learned(trainer) | {"ooms": ooms}

    def _on_each_rank(self, run: Run, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Call the function in a fork for each of the run's processes, and return their answers."""
        processes = WORKLOADS[run.workload].processes
        call = functools.partial(function, run, *arguments)
        port = _free_port() if processes > 1 else None
        ranks = [functools.partial(_as_rank, call, rank, processes, port) for rank in range(processes)]
        return harness.in_children_at_once(self.device, ranks)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _as_rank(call: Callable[[], Any], rank: int, processes: int, port: int | None) -> Any:
    signal.alarm(_HUNG_SECONDS)
    if processes == 1:
        return call()
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    answer = call()
    with contextlib.suppress(RuntimeError):  # The first rank holds the store, and must outlive the other's use of it.
        torch.distributed.barrier()
    return answer


@contextlib.contextmanager
def _at_safest(trainer: Any) -> Iterator[None]:
    """Start every step on the last rung, and every evaluation at one row. Only the measuring of needs does this."""
    trainer.recovery.widest = [0] * len(trainer.recovery.rungs)
    predict = RecoveringEvaluation.predict

    def at_one_row(evaluation: RecoveringEvaluation, *arguments: Any) -> Any:
        evaluation._rows = 1
        return predict(evaluation, *arguments)

    with mock.patch.object(RecoveringEvaluation, "predict", at_one_row):
        yield


def _weights_of(trainer: Any) -> np.ndarray:
    weights = [weight.detach().flatten() for weight in trainer.model.parameters() if weight.is_floating_point()]
    return torch.cat(weights).cpu().numpy()


def _what_was_learned(trainer: Any) -> Report:
    predictions = trainer.compute_metrics.arrays if trainer.compute_metrics else []
    return {"weights": _weights_of(trainer), "logs": trainer.state.log_history, "predictions": predictions}


def _differences(found: Report, expected: Report) -> dict[tuple[str, str], float]:
    """Return each relative difference, by its kind and its name. What is missing or of another shape is infinite."""
    moved = np.linalg.norm(expected["weights"] - expected["first_weights"])
    differences = {("weights", "the weights"): float(np.linalg.norm(found["weights"] - expected["weights"]) / moved)}

    ours, theirs = _logged(found), _logged(expected)
    for place, name in ours.keys() | theirs.keys():
        difference = math.inf
        if (place, name) in ours and (place, name) in theirs:
            wanted = theirs[place, name]
            difference = abs(ours[place, name] - wanted) / max(abs(wanted), _SMALLEST_LOGGED)
        differences["logs", f"{name} in log {place + 1}"] = difference

    if len(found["predictions"]) != len(expected["predictions"]):
        return differences | {("predictions", "the number of the evaluation's outputs"): math.inf}
    for place, (array, wanted) in enumerate(zip(found["predictions"], expected["predictions"], strict=True)):
        difference = math.inf
        if array.shape == wanted.shape:
            size = np.abs(wanted[wanted != -100]).max() or 1
            difference = float(np.abs(array - wanted).max() / size)
        differences["predictions", f"the evaluation's output {place + 1}"] = difference
    return differences


def _logged(report: Report) -> dict[tuple[int, str], float]:
    return {
        (place, name): value
        for place, entry in enumerate(report["logs"])
        for name, value in entry.items()
        if not _NOT_COMPARED.search(name)
    }
