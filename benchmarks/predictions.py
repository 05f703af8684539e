"""The predictor against measurements, row by row.

    python benchmarks/predictions.py [parts=cpu,published,measured,held-out,cost] [published=CSV] [measured=JSON,...]

cpu        Real training of small models on this CPU: twelve architectures, with every method.
published  GPU runs that others published. The CSV has its models' configurations beside it, in models/NAME/.
measured   Screens on a GPU, as benchmarks/sweep.py writes them (benchmarks/measured/sweep*.json).
           host=1 predicts them for a fast host, and host=calibrated with the constants of the H100's own search.
held-out   Screens of the GPU check on an H100. No rule or constant was set with them.
cost       The time and host memory of the `plan` command, and the time when it is asked again.

An error is the prediction over the measurement, less 1.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from measured_search import h100_check_rows, h100_search
from predictions_cpu import cpu_rows
from predictions_published import published_rows

from autofit.devices.types import DeviceFacts
from autofit.predict.cards import catalogued_as, gpu_like
from autofit.predict.planning.calibration import calibrate, usable
from autofit.predict.planning.predictor import predict
from autofit.predict.trace import Untraceable
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.probe import probe_model
from autofit.records.trial import Trial
from autofit.report.wording.settings import describe, settings_text
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload
from autofit.values import MIB

FIGURES = {"allocated": "peak_allocated_bytes", "reserved": "peak_reserved_bytes", "speed": "tokens_per_second"}
PARTS = {"cpu", "published", "measured", "held-out", "cost"}
PLANS = (
    {"model": "llama-3.1-8b", "seq": 8192, "gpu": "rtx-4090"},
    {"model": "llama-3.1-8b", "seq": "max", "gpu": "rtx-4090"},
    {"model": "mistral-7b", "seq": 8192},
)


def measured_rows(name: str, saved: list[dict], host: str | None) -> Iterator[dict]:
    if host == "calibrated":
        run = h100_search()
        print(found := calibrate(run.workload, usable(run.trials), catalogued_as(run.environment.device_name)))
    for number, row in enumerate(saved, start=1):
        trial = Trial.model_validate(row["trial"])
        if not (trial.fits or trial.ran_out):
            continue
        workload, _, _ = probe_model(resolve_workload(read_request(row["settings"]).settings))
        device = {key: value for key, value in row["device"].items() if key in DeviceFacts.__dataclass_fields__}
        card = gpu_like(DeviceFacts(**device))
        if host:
            card = found.applied_to(card, True) if host == "calibrated" else replace(card, host_slowness=float(host))
        try:
            predicted = predict(Tracer(workload), trial.candidate, card, row["budget_bytes"])
        except Untraceable as refusal:  # Such as a knob that this release of transformers no longer allows.
            print(f"Row {number} is from transformers {row['versions']['transformers']}, and is left out: {refusal}")
            continue
        yield {
            "name": f"{name} {number}",
            "what": f"{workload.model} {workload.seq} {describe(trial.candidate)}",
            "ran_out": trial.ran_out,
            "predicted": predicted,
            **{name: getattr(trial, field) for name, field in FIGURES.items()},
        }


def error(row: dict, figure: str) -> float | None:
    predicted = getattr(row["predicted"], FIGURES[figure])
    return predicted / row[figure] - 1 if row.get(figure) and predicted else None


def print_rows(title: str, rows: Iterable[dict]) -> list[dict]:
    print(f"\n## {title}\n")
    print("| row | what | allocated MiB | error | reserved MiB | error | tokens/s | error | ran out | predicted |")
    print("|---" * 10 + "|")
    printed = []
    for row in rows:
        cells = [row["name"], row["what"]]
        for figure in FIGURES:
            size = (row.get(figure) or 0) / (1 if figure == "speed" else MIB)
            cells += ["", ""] if (off := error(row, figure)) is None else [f"{size:,.1f}", f"{off:+.1%}"]
        predicted = row["predicted"]
        cells += [
            "yes" * bool(row.get("ran_out")),
            predicted.outcome + " (uncertain)" * predicted.prediction.is_uncertain,
        ]
        print("|", " | ".join(cells), "|", flush=True)
        printed.append(row)
    print()
    return printed


def print_errors(label: str, rows: list[dict], figure: str) -> None:
    if errors := [off for row in rows if (off := error(row, figure)) is not None]:
        median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
        print(f"{label}, {figure}: {len(errors)} rows, median {median:.2%}, worst {worst:+.2%}")


def print_verdicts(rows: list[dict]) -> None:
    ooms = [row for row in rows if row["ran_out"]]
    missed = [row["name"] for row in ooms if row["predicted"].fits]
    refused = [row["name"] for row in rows if not row["ran_out"] and not row["predicted"].fits]
    print(f"OOMs called a fit: {len(missed)} of {len(ooms)} {missed or ''}")
    print(f"Fits called too large: {len(refused)} of {len(rows) - len(ooms)} {refused or ''}")


def print_screens(name: str, saved: list[dict], host: str | None) -> None:
    rows = print_rows(f"Screens: {name}", measured_rows(name, saved, host))
    for figure in FIGURES:
        print_errors(name, rows, figure)
    ranges = [(row["speed"], *ends) for row in rows if row["speed"] and (ends := row["predicted"].speed_range)]
    print(f"Speeds inside their range: {sum(low <= speed <= high for speed, low, high in ranges)} of {len(ranges)}")
    print_verdicts(rows)


def print_costs() -> None:
    print("\n## The cost of a plan\n\n| plan | seconds | host MiB | asked again |\n|---|---|---|---|")
    for settings in PLANS:
        with tempfile.TemporaryDirectory() as folder:
            (first, kibibytes), (again, _) = (timed_plan(settings, folder) for _ in range(2))
        print(f"| {settings_text(settings)} | {first:.1f} | {kibibytes / 1024:.0f} | {again:.1f} |", flush=True)


def timed_plan(settings: dict, folder: str) -> tuple[float, int]:
    command = [sys.executable, "-m", "autofit", "plan", *settings_text(settings).split()]
    started = time.perf_counter()
    plan = subprocess.Popen(
        command, cwd=folder, env=os.environ | {"HF_ASSETS_CACHE": f"{folder}/assets"}, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(plan.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss


def main(arguments: list[str]) -> None:
    given = {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    parts = set(given["parts"].split(",")) if "parts" in given else PARTS
    if given.keys() - {"parts", "published", "measured", "host"} or parts - PARTS:
        sys.exit(__doc__)
    if "cpu" in parts:
        print_errors("CPU", print_rows("Real training on this CPU", cpu_rows()), "allocated")
    if "published" in parts and "published" in given:
        rows = print_rows("Published GPU runs", published_rows(Path(given["published"])))
        for_memory, for_speed = ([row for row in rows if row["scored"] == kind] for kind in ("memory", "speed"))
        print_errors("Scored for memory", for_memory, "allocated")
        print_errors("Scored for memory", for_memory, "reserved")
        print_errors("Scored for speed", for_speed, "speed")
        print_errors("Not scored for speed", for_memory, "speed")
        print_verdicts(rows)
    if "measured" in parts:
        files = sorted(Path(__file__).with_name("measured").glob("sweep*.json"))
        if "measured" in given:
            files = [Path(name) for name in given["measured"].split(",")]
        for file in files:
            print_screens(file.stem, json.loads(file.read_bytes()), given.get("host"))
    if "held-out" in parts:
        print_screens("held-out", h100_check_rows(), host=None)
    if "cost" in parts:
        print_costs()


if __name__ == "__main__":
    main(sys.argv[1:])
