"""What trials side by side gain.

    python benchmarks/workers.py [device=cpu|cuda] [parts=live,replay]

live    The same search with one worker and with two, each from a new process, imports included. On a CPU, the single
        worker gets both cores, unless OMP_NUM_THREADS=1.
replay  Searches of every method on invented cards (see tables.py), with 1, 2 and 8 workers. It measures nothing.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import table
from samplers import invented
from tables import NOISE, Devices, replay
from workloads import SMALL_MODELS

REPLAYS = 12


def live(device: str) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(SMALL_MODELS["wider-llama"]))
        work = [f"model={scratch}", "seq=256", "batch=4", "memory=170MiB", "dtype=fp32", "autocast=none"]
        work = work if device == "cpu" else ["model=llama-3.2-1b", "seq=2048", "memory=16GiB", "compile=false"]
        for workers in (1, 2):
            command = ["search", *work, f"device={device}", f"workers={workers}", f"out={scratch}/{workers}", "--json"]
            started = time.monotonic()
            done = subprocess.run([sys.executable, "-m", "autofit", *command], stdout=subprocess.PIPE, check=True)
            seconds, run = time.monotonic() - started, json.loads(done.stdout)
            screens = sum(trial["kind"] == "screen" for trial in run["trials"])
            winner = {knob: run["best"]["knobs"].get(knob) for knob in ("method", "micro_batch", "checkpoint_layers")}
            rows.append((workers, f"{seconds:.0f}", screens, f"{seconds / screens:.1f}", winner))
    return table(("workers", "seconds", "screens", "seconds a screen", "winner"), rows)


def replayed() -> str:
    tables = [each for _, each in invented(range(REPLAYS), strategy="auto", time="none") if each.best_speed]
    rows, alone = [], []
    for workers in (1, 2, 8):
        runs = [replay(each, Devices(each, NOISE, seed, [1] * workers)) for seed, each in enumerate(tables)]
        seconds = [run.seconds for run in runs]
        alone = alone or seconds
        picks = zip(tables, (run.ending.best for run in runs), strict=True)
        ratios = [each.row(pick.candidate).tokens_per_second / each.best_speed for each, pick in picks]
        gain = statistics.median(before / after for before, after in zip(alone, seconds, strict=True))
        screens = statistics.mean(run.screens for run in runs)
        within = f"{sum(ratio >= 0.95 for ratio in ratios)} of {len(ratios)}"
        rows.append((workers, f"{statistics.median(seconds):.0f}", f"{gain:.2f}", f"{screens:.0f}", within))
    return table(("workers", "median seconds", "median gain", "mean screens", "within 5% of the best"), rows)


if __name__ == "__main__":
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    parts = given.get("parts", "live,replay")
    if "live" in parts:
        print(live(given.get("device", "cpu")), end="\n\n")
    if "replay" in parts:
        print(replayed())
