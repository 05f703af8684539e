"""Each sampler against brute force.

    python benchmarks/samplers.py [device=cpu|cuda] [parts=synthetic,predicted,published,live]
                                  [published=CSV] [out=JSON]

synthetic  Invented cards (see tables.py), on spaces of 500 candidates or more. It measures nothing.
predicted  The same cards, with and without an invented prediction to start from, and with one that is 30% wrong.
published  Micro-batch sweeps that others measured on an A100, from a CSV with the columns that `published` reads.
live       A grid search on this device is the brute force. Each sampler then searches for real under a cap, and the
           recorded grid is also replayed under other caps.

A replay adds fresh noise to every timing. A pick scores its noise-free speed over the best that fits.
"""

import csv
import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tables import Row, SyntheticPrediction, Table, replay, situation_for, synthetic_table

from autofit.api.search import search_in
from autofit.knobs.request import read_request
from autofit.runner.local import LocalRunner
from autofit.values import MIB, boolean
from autofit.workload.facts import SearchContext
from autofit.workload.settings import resolve_workload

NOISE = 0.02
NO_EXTRAS = {"compile": False, "offload": False, "allocator": "default"}
"""The extras get trials of their own, after the dozen."""
NARROW = {
    "dtype": "bf16",
    "autocast": "none",
    "attention": "sdpa",
    "optim": "adamw_torch_fused",
    "adapter_dtype": "fp32",
}
MODELS = ("mistral-7b", "llama-3.2-1b", "llama-3.2-3b", "qwen2.5-1.5b", "tinyllama-1.1b", "llama-3.1-8b")
LIVE_CONFIG = {
    "model_type": "llama",
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "vocab_size": 4096,
}


def score(name: str, sampler: str, tables: Iterable[Table], noise: float = NOISE, errors: dict | None = None) -> dict:
    """With `errors`, each search starts from a `SyntheticPrediction` that has those besides its usual ones."""
    ratios, screens, sizes = [], [], []
    for seed, table in enumerate(tables):
        space, best, size = table.solved
        if best is None:
            continue
        table = replace(
            table, request=replace(table.request, settings=replace(table.request.settings, sampler=sampler))
        )
        replayed = replay(
            table, space, noise, seed, None if errors is None else SyntheticPrediction(table, seed, **errors)
        )
        pick = replayed.ending.best
        ratios.append(table.look_up(pick.candidate).tokens_per_second / best if pick else 0.0)
        screens.append(replayed.screens)
        sizes.append(size)
    return {
        "tables": name,
        "sampler": sampler,
        "replays": len(ratios),
        "candidates": f"{min(sizes)} to {max(sizes)}",
        "within 5%": f"{sum(ratio >= 0.95 for ratio in ratios) / len(ratios):.0%}",
        "median": round(statistics.median(ratios), 3),
        "worst": round(min(ratios), 3),
        "mean screens": round(statistics.mean(screens), 1),
        "most screens": max(screens),
    }


def synthetic(count: int, strategy: str | None = None, **pins: object) -> Iterator[Table]:
    for seed in range(count):
        draw = random.Random(seed).choice
        yield synthetic_table(
            seed,
            model=draw(MODELS),
            seq=draw((256, 512, 2048, 4096, 8192)),
            memory=draw(("16GiB", "24GiB", "40GiB", "80GiB")),
            strategy=strategy or draw(("lora", "full", "qlora")),
            **NO_EXTRAS,
            **pins,
        )


def synthetic_rows(count: int) -> list[dict]:
    return [
        score("synthetic", "guided", synthetic(count)),
        score("synthetic", "tpe", synthetic(count // 5)),
        score("synthetic, LoRA, narrow", "guided", synthetic(count // 2, "lora", **NARROW)),
        score("synthetic, LoRA, wide", "guided", synthetic(count // 2, "lora")),
    ]


def predicted_rows(count: int) -> list[dict]:
    wrong = {
        "": {},
        ", 30% too hopeful": {"memory": 0.7, "speed": 1.3},
        ", 30% too gloomy": {"memory": 1.3, "speed": 0.7},
        ", activations 30% low": {"activations": 0.7},
        ", activations 30% high": {"activations": 1.3},
    }
    tables = list(synthetic(count))
    rows = [score("synthetic, no prediction", "guided", tables)]
    return rows + [
        score(f"synthetic, predicted{how}", "guided", tables, errors=errors) for how, errors in wrong.items()
    ]


def published(file: Path, repeats: int) -> Iterator[Table]:
    """Each sweep has only the micro-batch to choose. Its caps lie just above each row's memory."""
    sweeps: dict[tuple[str, ...], dict[int, Row]] = defaultdict(dict)
    for row in csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()):
        memory = row["device_peak_mib"]
        if "A100" in row["gpu"] and row["config"].startswith("mistral") and row["tokens_per_s"] and memory:
            key = (
                row["source"],
                row["config"],
                row["seq_len"],
                row["method"],
                row["quantization"],
                row["transformers"],
            )
            sweeps[key][int(row["micro_batch"])] = Row(float(memory) * MIB, float(row["tokens_per_s"]))
    for (_, model, seq, method, _, _), rows in sweeps.items():
        if len(rows) < 3:
            continue
        pins = NO_EXTRAS | NARROW | {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "loss": "standard"}
        request = read_request(
            {"model": model, "seq": seq, "batch": 4 * max(rows), "method": method, "micro_batch": list(rows), **pins}
        )
        for cap in sorted({row.peak_bytes for row in rows.values()}) * repeats:
            context = replace(situation_for(request), budget_bytes=int(1.01 * cap))
            yield Table(request, context, lambda candidate, rows=rows: rows[candidate.micro_batch])


def live_rows(runner: LocalRunner, device: str, short: bool) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(LIVE_CONFIG))
        on_cpu = {"model": scratch, "seq": 128, "dtype": "fp32", "checkpoint_layers": "all,4,3,2,1"}
        on_cuda = {"model": "llama-3.2-1b", "seq": 1024, "checkpoint_layers": "all,12,8,4,2", "weights": "random"}
        settings = NO_EXTRAS | NARROW | {"device": device, "batch": 4, "strategy": "lora", "time": "none"}
        settings |= on_cpu if device == "cpu" else on_cuda
        settings |= (
            {"checkpointing": "none,non-reentrant", "checkpoint_layers": "all,2", "micro_batch": "1,4"} if short else {}
        )

        def search(**more: object):
            request = read_request(settings | more | {"out": tempfile.mkdtemp(dir=scratch)})
            return request, search_in(runner, request, resolve_workload(request.settings), time.monotonic())

        request, grid = search(sampler="grid")
        screens = [trial for trial in grid.trials if trial.kind == "screen" and trial.fits]
        rows = {trial.candidate: Row(trial.needed_bytes, trial.tokens_per_second) for trial in screens}
        probed = runner.probe(resolve_workload(request.settings))

        def table(budget_bytes: float) -> Table:
            facts = {"workload": probed.workload, "model": probed.model, "device": probed.device}
            return Table(request, SearchContext(**facts, budget_bytes=int(budget_bytes)), rows.__getitem__)

        peaks = sorted(row.peak_bytes for row in rows.values())
        results = []
        for sampler in ("guided",) if short else ("guided", "tpe"):
            cap = statistics.median(peaks) * 1.02
            _, found = search(sampler=sampler, memory=int(cap), headroom=0, trials=12)
            best = max(row.tokens_per_second for row in rows.values() if row.peak_bytes <= cap)
            ratio = round(rows[found.best.candidate].tokens_per_second / best, 3)
            count = sum(trial.kind == "screen" for trial in found.trials)
            figures = {"median": ratio, "worst": ratio, "mean screens": count, "most screens": count}
            results.append({"tables": f"live on {probed.device.name}", "sampler": sampler, "replays": 1} | figures)
            results[-1] |= {"candidates": str(len(rows)), "within 5%": f"{ratio >= 0.95:.0%}"}
            caps = [1.02 * peak for peak in peaks[:: 1 if sampler == "guided" else 3]]
            results.append(score("that grid, replayed", sampler, map(table, caps)))
        return results


def run(device: str, short: bool, parts: str = "synthetic,live", published_file: str | None = None) -> dict:
    rows = synthetic_rows(10 if short else 150) if "synthetic" in parts else []
    rows += predicted_rows(10 if short else 40) if "predicted" in parts else []
    if published_file and "published" in parts:
        rows += [score("published A100 sweeps", name, published(Path(published_file), 4)) for name in ("guided", "tpe")]
    if "live" in parts:
        with LocalRunner(device) as runner:
            rows += live_rows(runner, device, short)
    return {"noise": NOISE, "rows": rows}


def main(arguments: list[str]) -> None:
    given = dict(argument.split("=", 1) for argument in arguments)
    parts = given.get("parts", "synthetic,predicted,published,live")
    report = run(given.get("device", "cpu"), boolean("short", given.get("short", False)), parts, given.get("published"))
    columns = [
        "tables",
        "sampler",
        "replays",
        "candidates",
        "within 5%",
        "median",
        "worst",
        "mean screens",
        "most screens",
    ]
    for cells in (columns, ["---"] * len(columns), *([row[column] for column in columns] for row in report["rows"])):
        print("|", " | ".join(map(str, cells)), "|")
    if "out" in given:
        Path(given["out"]).write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
