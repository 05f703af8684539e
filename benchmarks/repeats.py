"""Does the same search give the same winner?

    python benchmarks/repeats.py [device=cpu|cuda] [short=true] [out=FILE.json]

One real search runs ten times on an idle machine, and ten times beside a neighbour that takes every core in bursts.
Nothing else may run meanwhile.
"""

import contextlib
import io
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import harness
from workloads import Case

from autofit.api.search import search_in
from autofit.records.ranking import timing_noise
from autofit.report.wording.settings import describe
from autofit.runner.local import LocalRunner
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

CASES = {
    "cpu": (Case(model="tiny-llama", method="full", tightness="medium", seq=208), "54MiB"),
    "cuda": (Case(model="llama-3.2-1b", method="lora", tightness="medium", seq=2048, batch=8), "16GiB"),
}


def _compute_in_bursts() -> None:
    """About a third of the time. Every copy draws the same bursts."""
    draw = random.Random(0)
    while True:
        end = time.monotonic() + draw.uniform(0.5, 3)
        while time.monotonic() < end:
            pass
        time.sleep(draw.uniform(1, 6))


@contextlib.contextmanager
def _neighbour(cores: int) -> Iterator[None]:
    processes = [multiprocessing.Process(target=_compute_in_bursts, daemon=True) for _ in range(cores)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()


def run(device: str, short: bool) -> harness.Report:
    os.environ["OMP_NUM_THREADS"] = "1"
    (case, memory), started, rows = CASES[device], time.monotonic(), []
    with harness.working_folder("repeats") as folder, LocalRunner(device) as runner:
        settings = case.settings(device, Path(folder)) | case.pinned(device) | {"memory": memory}
        for machine, cores in (("idle", 0), ("beside bursts", len(os.sched_getaffinity(0)))):
            results = []
            with _neighbour(cores):
                for _ in range(1 if short else 10):
                    request = read_request(settings | {"out": tempfile.mkdtemp(dir=folder)})
                    with contextlib.redirect_stderr(io.StringIO()):
                        results.append(search_in(runner, request, resolve_workload(request.settings), time.monotonic()))
                    harness.say(" | ".join(str(results[-1]).split("\n\n")[:2]))
            winners = Counter(describe(result.best.candidate) for result in results)
            noise = statistics.median(timing_noise(result.trials) or 0 for result in results)
            seconds = statistics.median(json.loads(result.to_json())["seconds"] for result in results)
            rows.append(
                {"machine": machine, "winners": dict(winners.most_common()), "noise": noise, "seconds": seconds}
            )
    environment = results[0].environment.model_dump()
    return {"workload": case.name, "rows": rows, "environment": environment, "seconds": time.monotonic() - started}


def markdown(report: harness.Report) -> str:
    heads = ("machine", "winners", "noise of one timing", "seconds a search")
    rows = (
        (
            row["machine"],
            "; ".join(f"{count} times {winner}" for winner, count in row["winners"].items()),
            f"{row['noise']:.1%}",
            f"{row['seconds']:.0f}",
        )
        for row in report["rows"]
    )
    return f"{report['workload']}\n\n{harness.table(heads, rows)}\n\n{harness.machine_line(report)}"


if __name__ == "__main__":
    harness.command_line(run, markdown)
