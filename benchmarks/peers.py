"""autofit's winner against the picks of other tuners.

    python benchmarks/peers.py [device=cpu|cuda] [short=true] [out=FILE.json]

Budget. Micro-batch 1 is measured with every layer checkpointed and with none. A tight budget lies 1/3 of the way
from the first peak to the second, a medium one 2/3, and a loose one 5/2. Every tuner gets that cap.

Tuners. All share the method, the precision, the optimizer and the attention. autofit searches the micro-batch,
the checkpointing and the savings inside a step; Liger, torch.compile and expandable segments are off, as they change
a whole process. accelerate's and Lightning's own finders run under the cap. The rules of Ludwig, Composer and
academic-pretraining are re-implemented, and read fit and speed from this benchmark's own measurements, so they never
pick what does not train. Each peer runs with checkpointing off and on, is rounded down to a divisor of the batch, and
is credited with the faster of its picks that train.

Fit. Every pick, autofit's too, loads and trains two whole steps at the effective batch, under the cap, in a new
process. On a CPU that process fixes glibc's mmap threshold, without which peaks do not repeat, as does the search.
A CPU runs everything on one thread. Every tuner chooses under the cap itself; autofit's choice, made in other processes
than this one, may then use its default headroom of 5%, which exists because peaks move a little between processes.

Speed. The picks that fit take whole steps in the real Trainer, one each in turn, in one more process, which has no
cap and the allocator's defaults. A ratio is a peer's median step time over autofit's: above 1, autofit is faster.
"""

from typing import Any

from harness import Report, command_line, machine_line, measure_apart, table, target_line

from autofit.records.ranking import TIE
from autofit.spec.knobs import KNOBS
from autofit.values import format_bytes

TARGETS = {"worst_ratio": 0.97, "mean_ratio": 1.3, "prompt_ratio": 1.5}


def run(device: str, short: bool) -> Report:
    report = measure_apart("peer_contest", device, short)
    met = {key: None if report[key] is None else report[key] >= least for key, least in TARGETS.items()}
    return report | {"targets_met": met}


def _pick_text(knobs: dict[str, Any] | None) -> str:
    if knobs is None:
        return "none"
    parts = [f"{knobs['micro_batch']} x {knobs['accumulation']}"]
    parts.append(f"{knobs.get('checkpoint_layers', 'none')} checkpointed")
    parts += ["reentrant"] * (knobs["checkpointing"] == "reentrant") + ["offloaded"] * knobs.get("offload", False)
    parts += [
        knobs[name]
        for name in ("recompute", "lora_forward", "mlp")
        if knobs.get(name, KNOBS[name].stock) != KNOBS[name].stock
    ]
    return ", ".join(parts + ["chunked loss"] * (knobs["loss"] == "chunked"))


def _cells(entry: dict[str, Any]) -> list[str]:
    pick, peak = _pick_text(entry["knobs"]), format_bytes(entry["peak_bytes"]) if entry["peak_bytes"] else ""
    if not entry["fits"]:
        return [pick, peak, "", entry["problem"]]
    standing = ""
    if (ratio := entry.get("ratio")) is not None:
        standing = f"{ratio:.2f}, {'tie' if abs(ratio - 1) <= TIE else 'win' if ratio > 1 else 'loss'}"
    return [pick, peak, f"{entry['step_seconds']:.3f}", standing]


def markdown(report: Report) -> str:
    rows = []
    for workload in report["workloads"]:
        name = f"{workload['name']} ({workload['parameters'] / 1e6:.1f}M, {workload['layers']} layers)"
        budget = f"{format_bytes(workload['budget_bytes'])}, {workload['tightness']}"
        rows.append([name, budget, "**autofit**", *_cells(workload["autofit"])])
        rows += [["", "", f"{peer['tuner']} ({peer['source']})", *_cells(peer)] for peer in workload["peers"]]
    heads = ("workload", "budget", "tuner", "pick", "peak", "step, s", "autofit's speed over it")
    needing = sum(each["needs_checkpointing"] and not each["has_prompts"] for each in report["workloads"])
    mean = f"Geometric mean against the best peer, where micro-batch 1 needs checkpointing ({needing} of the workloads)"
    targets = (
        ("Worst ratio against any peer", "worst_ratio"),
        (mean, "mean_ratio"),
        ("Against the best peer, with long prompts and a large vocabulary", "prompt_ratio"),
    )
    lines = [
        target_line(what, report[key], ".2f", f"at least {TARGETS[key]}", report["targets_met"][key])
        for what, key in targets
    ]
    notes = [f"Medians of {report['rounds']} interleaved steps. Ratios within {TIE:.0%} of 1 tie.", *report["skipped"]]
    return "\n\n".join([table(heads, rows), "\n".join(lines), " ".join(notes), machine_line(report)])


if __name__ == "__main__":
    command_line(run, markdown)
