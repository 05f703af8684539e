"""How much time does the gradient check add to a search?

    python benchmarks/gradient_check.py [device=cpu|cuda] [short=true] [out=FILE.json]

Real searches, each from its call to its end. The check's time is that of every probe and of the winner's comparison,
with the workers and the loads that they cause. Nothing else may run meanwhile.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import harness
import tiny
from workloads import Case

import autofit

TARGET = 0.15
CASES = {
    "cpu": (Case(model="tiny-llama", method="full", tightness="medium", seq=208), "54MiB", "80MiB"),
    "cuda": (Case(model="llama-3.2-1b", method="lora", tightness="medium", seq=2048, batch=8), "16GiB", "1GiB"),
}


def _tuned(device: str, memory: str, folder: Path) -> autofit.Result:
    """A classifier, whose split takes a second probe: it is exact only once it is corrected."""
    import transformers

    model = tiny.model("bert", "AutoModelForSequenceClassification", hidden_size=128, intermediate_size=512)
    rows = [row | {"labels": number % 2} for number, row in enumerate(tiny.token_rows(range(40, 400, 3)))]
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=16, use_cpu=device == "cpu")
    trainer = transformers.Trainer(model, args, transformers.DataCollatorWithPadding(tiny.tokenizer()), rows)
    return autofit.tune_trainer(trainer, memory=memory, out=folder / "tuned")


def _searches(device: str, folder: Path) -> Iterator[tuple[str, Callable[[], autofit.Result]]]:
    case, memory, tuning_memory = CASES[device]
    settings = case.settings(device, folder) | {"memory": memory}
    yield f"{case.name}, precision pinned", lambda: autofit.search(**settings | case.pinned(device), out=folder / "a")
    yield (
        "tune_trainer on a BERT classifier, 16 rows of 40 to 400 tokens",
        lambda: _tuned(device, tuning_memory, folder),
    )
    yield f"{case.model}, every method and knob", lambda: autofit.search(**settings, out=folder / "b")


def run(device: str, short: bool) -> harness.Report:
    os.environ["OMP_NUM_THREADS"] = "1"
    started, rows = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, search in list(_searches(device, Path(folder)))[: 1 if short else None]:
            with contextlib.redirect_stderr(io.StringIO()):
                saved = json.loads((result := search()).to_json())
            checks = saved["gradient_checks"]
            seconds = sum(check["seconds"] for check in checks)
            figures = {"checks": len(checks), "check_seconds": seconds, "seconds": saved["seconds"]}
            rows.append({"search": name, "added": seconds / (saved["seconds"] - seconds), **figures})
    return {"rows": rows, "environment": result.environment.model_dump(), "seconds": time.monotonic() - started}


def markdown(report: harness.Report) -> str:
    rows = (
        (row["search"], row["checks"], f"{row['check_seconds']:.1f}", f"{row['seconds']:.0f}", f"{row['added']:.1%}")
        for row in report["rows"]
    )
    worst = max(row["added"] for row in report["rows"])
    table = harness.table(("search", "checks", "their seconds", "the search's", "added"), rows)
    target = harness.target_line("Most time added", worst, ".1%", f"under {TARGET:.0%}", worst < TARGET)
    return f"{table}\n\n{target}\n\n{harness.machine_line(report)}"


if __name__ == "__main__":
    harness.command_line(run, markdown)
