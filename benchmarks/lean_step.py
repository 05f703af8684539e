"""What does each saving inside a step gain over stock, and over Liger?

    python benchmarks/lean_step.py [device=cpu|cuda] [short=true] [out=FILE.json]

Each row trains whole steps in the real Trainer. Its speed is over that of the stock row above it, which checkpoints
the same layers: a median of ratios, from steps taken in turns in one process. Its peak is from a process of its own.
Liger and compiling change their whole process, so each is timed in another, against stock before it.
"""

import statistics
from functools import partial
from pathlib import Path

from harness import RanOut, Report, command_line, in_child, in_children, machine_line, measure_apart, say, table
from workloads import Case

from autofit.values import format_bytes

ROUNDS, SHORT_ROUNDS = 11, 2
LEAN, CHUNKED = {"lora_forward": "lean"}, {"loss": "chunked"}
SAVINGS = {
    False: {"loss=chunked": CHUNKED, "lora_forward=lean": LEAN},
    True: {
        "lora_forward=lean": LEAN,
        "recompute=except-attention": {"recompute": "except-attention"},
        "recompute=pointwise": {"recompute": "pointwise"},
        "mlp=tiled": {"mlp": "tiled"},
        "lean, pointwise and chunked": LEAN | CHUNKED | {"recompute": "pointwise"},
    },
}
"""By whether every layer is checkpointed."""
APART = {"compile=regional": {"compile": "regional"}, "kernels=liger": {"kernels": "liger"}}
CASES = {
    "cpu": (
        Case(model="wide-llama", method="lora", tightness="", seq=2048, batch=1),
        Case(model="large-vocabulary-qwen2", method="lora", tightness="", seq=208, prompt=156),
    ),
    "cuda": (Case(model="llama-3.2-1b", method="lora", tightness="", seq=8192, batch=1),),
}
TOY = Case(model="tiny-llama", method="lora", tightness="", seq=64, batch=1)


def _against_stock_before_it(context, stock, changed, rounds: int) -> float:
    from whole_steps import Training

    before = statistics.median(Training(context, stock).take_steps(rounds + 1)[1:])
    return before / statistics.median(Training(context, changed).take_steps(rounds + 1)[1:])


def _rows(case: Case, device: str, rounds: int, folder: Path, short: bool) -> list[dict]:
    from whole_steps import open_context, peak_of, probed, time_in_rounds

    context, named, rows = open_context(case, device, folder), {}, []
    for is_on, savings in SAVINGS.items():
        stock = case.candidate(device, case.batch, is_on)
        named |= {
            (is_on, name): (stock, stock.with_knobs(**knobs)) for name, knobs in ({"stock": {}} | savings).items()
        }
    say(f"{case.name}: {len(named)} settings")
    seconds = in_child(device, time_in_rounds, context, [changed for _, changed in named.values()], rounds)
    speeds = {
        key: statistics.median(a / b for a, b in zip(seconds[stock], seconds[changed], strict=True))
        for key, (stock, changed) in named.items()
    }
    stock = case.candidate(device, case.batch, True)
    packages = in_child(device, probed, context).device.packages
    can_run = {"compile=regional": device == "cuda" or not short, "kernels=liger": "liger-kernel" in packages}
    for name in (name for name in APART if can_run[name]):
        named[True, name] = stock, stock.with_knobs(**APART[name])
        speeds[True, name] = in_child(device, _against_stock_before_it, context, *named[True, name], rounds)
    for (is_on, name), (_, changed) in named.items():
        # On a CPU, the compiler's own memory would count.
        peak = (
            None
            if changed.compile and device == "cpu"
            else in_children(device, [partial(peak_of, context, changed)])[0]
        )
        figures = {"speed": speeds[is_on, name], "peak_bytes": None if isinstance(peak, RanOut | None) else peak.total}
        rows.append({"workload": case.name, "checkpointed": is_on, "saving": name, **figures})
    return rows


def measure(device: str, short: bool, folder: Path) -> Report:
    from whole_steps import open_context, probed

    cases = (TOY,) if short and device == "cpu" else CASES[device]
    rounds = SHORT_ROUNDS if short and device == "cpu" else ROUNDS
    rows = [row for case in cases for row in _rows(case, device, rounds, folder, short)]
    environment = in_child(device, probed, open_context(cases[0], device, folder)).environment
    return {"rows": rows, "rounds": rounds, "environment": environment.model_dump(mode="json")}


def run(device: str, short: bool) -> Report:
    return measure_apart("lean_step", device, short)


def markdown(report: Report) -> str:
    rows = (
        (
            *(row["workload"], "all" if row["checkpointed"] else "none", row["saving"], f"{row['speed']:.2f}"),
            format_bytes(row["peak_bytes"]) if row["peak_bytes"] else "-",
        )
        for row in report["rows"]
    )
    has_liger = any(row["saving"] == "kernels=liger" for row in report["rows"])
    notes = f"Medians of {report['rounds']} steps." + " Liger is not installed, or needs a GPU." * (not has_liger)
    return "\n\n".join(
        [table(("workload", "checkpointed", "saving", "speed", "peak"), rows), notes, machine_line(report)]
    )


if __name__ == "__main__":
    command_line(run, markdown)
