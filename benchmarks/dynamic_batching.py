"""Dynamic batching against the best fixed settings, on real lengths of rows.

    python benchmarks/dynamic_batching.py [lengths=FILE.csv] [device=cpu|cuda] [short=true] [out=FILE.json]

Rows. The file has the columns set, prompt_tokens and answer_tokens; pairs, which have rejected_tokens too, are left
out. With no file, the lengths are a seeded log-normal draw. They are cut at 2,048 tokens. On a CPU, each set is then
scaled down until its longest row has the case's length. The tokens are random, and only answers have labels.

Budget. As in peers.py, from the peaks of the longest row alone, with every layer checkpointed and with none.

Peers. Each kind runs at every power of two as its micro-batch, with checkpointing off and on, and is credited with the
fastest that fits its worst batch. All share LoRA, the precision, the optimizer and sdpa.
- Tuners: random micro-batches. No tuner of peers.py can pick anything faster than the best of these.
- group_by_length: transformers' sampler over the whole set. It changes which rows form a step.
- batch_rebalance: transformers' sampler, on each step's rows. Its worst batch is the largest of one epoch.
- padding_free: DataCollatorWithFlattening, which makes the batches of TRL's padding_free.

Speed. Every setting that fits takes one step. The two fastest of each kind, at each budget, and autofit's winners then
take the same steps in turn, in one process with no cap. A ratio is of real tokens a second over all those steps.
Collating is timed for nobody, and grouping is timed. Each of a CPU's cores takes its own workloads.

Fit. autofit searches with the budget and no headroom. Its winner then trains real steps and the step of the longest
rows in a new process, within the budget and the default headroom of 5%.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import harness
from harness import Report

from autofit.values import format_bytes

KINDS = ("tuners", "group_by_length", "batch_rebalance", "padding_free")
TIGHT_TARGET = {"cpu": 1.5, "cuda": 2.0}
WORST_TARGET, GROUPING_TARGETS = 0.97, {"32": 0.01, "1024": 0.05}


def run(device: str, short: bool, lengths: str = "") -> Report:
    started = time.monotonic()
    sets = ["log-normal"] if short or not lengths else ["chat", "instructions", "tools"]
    jobs = [("short", sets[0])] if short else [("smollm2-135m", sets[0])]
    jobs += [(model, name) for name in sets for model in ("dispatch", "compute") if not short]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if device == "cpu" else 1) as pool:
        parts = list(pool.map(lambda job: harness.measure_apart("dynamic_contest", device, short, *job, lengths), jobs))
    rows = [row for part in parts for row in part["rows"]]
    figures = {"grouping": {size: max(part["grouping"][size] for part in parts) for size in GROUPING_TARGETS}}
    figures |= {"device": device, "environment": parts[-1]["environment"], "seconds": time.monotonic() - started}
    return {"rows": rows, "no_winner": [each for part in parts for each in part["no_winner"]], **figures}


def markdown(report: Report) -> str:
    def cells(row: dict) -> list[str]:
        ratios = [f"{ratio:.2f}" if (ratio := row["ratios"].get(kind)) else "-" for kind in (*KINDS, "fixed split")]
        pick = row["knobs"]["batching"] + " (did not train)" * (not row["trained"])
        return [row["model"], row["set"], f"{format_bytes(row['budget_bytes'])}, {row['tightness']}", pick, *ratios]

    def mean(tightness: str) -> float | None:
        ratios = [row["ratios"]["tuners"] for row in rows if row["tightness"] == tightness]
        return statistics.geometric_mean(ratios) if ratios else None

    rows, target = report["rows"], TIGHT_TARGET[report["device"]]
    tight, worst = mean("tight"), min(row["ratios"][kind] for row in rows for kind in KINDS if kind in row["ratios"])
    lines = [
        harness.target_line("Over the tuners, tight", tight, ".2f", f"at least {target}", tight >= target),
        harness.target_line("Over the tuners, loose", mean("loose"), ".2f", "none", True),
        harness.target_line("Worst against any peer", worst, ".2f", f"at least {WORST_TARGET}", worst >= WORST_TARGET),
    ]
    for size, most in GROUPING_TARGETS.items():
        share = report["grouping"][size]
        lines.append(harness.target_line(f"Grouping {size} rows", share, ".2%", f"under {most:.0%}", share < most))
    lines += [f"autofit found no winner for {each}." for each in report["no_winner"]]
    table = harness.table(("model", "set", "budget", "batching", *KINDS, "its own fixed split"), map(cells, rows))
    return "\n\n".join([table, "\n".join(lines), harness.machine_line(report)])


if __name__ == "__main__":
    file = next((word for word in sys.argv if word.startswith("lengths=")), "")
    sys.argv = [word for word in sys.argv if word != file]
    harness.command_line(lambda device, short: run(device, short, file.removeprefix("lengths=")), markdown)
