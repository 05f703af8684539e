"""The samplers against brute force, in replays. It measures nothing.

    python benchmarks/samplers.py [short=true] [first_seed=0] [published=CSV]

Invented cards (invented_card.py) have a launch floor, and each timing is off by 6%. A search on one has its default
time, on a simulated clock. Recorded grids (record_grid.py) are replayed from their own timings, whose
median stands for the truth. An invented trace is the card's own arithmetic, with errors.
`published` names micro-batch sweeps on an A100, in a CSV with the columns that the function of that name reads.

A pick scores its noise-free speed over the best that fits, so whatever a tie gives away counts against it.
"""

import csv
import random
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from harness import table as as_table
from invented_card import InventedTrace
from tables import H100, NOISE, WHOLE_LAYERS, Devices, Row, Table, context_for, invented_table, recorded_tables, replay

from autofit.spec.knobs.request import read_request
from autofit.values import MIB, boolean

NO_EXTRAS = {"compile": False, "offload": False, "allocator": "default"}
NARROW = {
    "dtype": "bf16",
    "autocast": "none",
    "attention": "sdpa",
    "optim": "adamw_torch_fused",
    "adapter_dtype": "fp32",
}
MODELS = ("mistral-7b", "llama-3.2-1b", "llama-3.2-3b", "qwen2.5-1.5b", "tinyllama-1.1b", "llama-3.1-8b")
HEADS = ("tables", "sampler", "replays", "within 5%", "median", "worst", "mean screens", "most screens")


def score(name: str, tables: Iterable[tuple[int, Table]], sampler: str = "guided", **how: float) -> tuple:
    """`how` has the `noise` and `bursts` of the timings, and with `traced` the errors of a trace's memory."""
    ratios, screens, noise = [], [], {"noise": how.pop("noise", NOISE), "bursts": how.pop("bursts", 0)}
    is_traced = how.pop("traced", False)
    for seed, table in tables:
        if table.best_speed is not None:
            options = {"predictor": InventedTrace(table.context, seed, **how)} if is_traced else {}
            replayed = replay(table.with_sampler(sampler), Devices(table, seed=seed, **noise), **options)
            pick = replayed.ending.best
            ratios.append(table.row(pick.candidate).tokens_per_second / table.best_speed if pick else 0.0)
            screens.append(replayed.screens)
    within = f"{sum(ratio >= 0.95 for ratio in ratios) / len(ratios):.0%}"
    figures = f"{statistics.median(ratios):.3f}", f"{min(ratios):.3f}", f"{statistics.mean(screens):.1f}", max(screens)
    return name, sampler, len(ratios), within, *figures


def invented(seeds: range, **pins: object) -> Iterator[tuple[int, Table]]:
    for seed in seeds:
        draw = random.Random(seed).choice
        settings = {"model": draw(MODELS), "seq": draw((256, 512, 2048, 4096, 8192))}
        settings |= {"memory": draw(("16GiB", "24GiB", "40GiB", "80GiB")), "strategy": draw(("lora", "full", "qlora"))}
        yield seed, invented_table(seed, **settings | NO_EXTRAS | pins)


def published(file: Path) -> Iterator[Table]:
    """Each sweep has only the micro-batch to choose. Its caps lie just above each row's memory."""
    sweeps: dict[tuple[str, ...], dict[int, Row]] = defaultdict(dict)
    for row in csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()):
        memory = row["device_peak_mib"]
        if "A100" in row["gpu"] and row["config"].startswith("mistral") and row["tokens_per_s"] and memory:
            key = tuple(row[name] for name in ("config", "seq_len", "method", "source", "quantization", "transformers"))
            sweeps[key][int(row["micro_batch"])] = Row(float(memory) * MIB, float(row["tokens_per_s"]))
    pins = (
        NO_EXTRAS
        | NARROW
        | WHOLE_LAYERS
        | {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "loss": "standard"}
    )
    for (model, seq, method, *_), rows in sweeps.items():
        sizes = {"seq": seq, "batch": 4 * max(rows), "micro_batch": list(rows)}
        request = read_request({"model": model, "method": method, **sizes, **pins})
        for cap in sorted({row.peak_bytes for row in rows.values()}) if len(rows) >= 3 else ():
            context = replace(context_for(request), budget_bytes=int(1.01 * cap))
            yield Table(request, context, lambda c, rows=rows: rows.get(c.micro_batch, Row(2**60, 0)))


def same_winner(tables: list[tuple[int, Table]], **how: float) -> str:
    """Of ten searches of one table, how many agree on the commonest winner."""
    counts = []
    for _, table in (each for each in tables if each[1].best_speed):
        picks = (replay(table, Devices(table, seed=seed, **how)).ending.best for seed in range(10))
        counts.append(Counter(pick and pick.candidate for pick in picks).most_common(1)[0][1])
    return f"{statistics.median(counts):g} at the median, and 9 or 10 on {sum(n >= 9 for n in counts)} of {len(counts)}"


def reach(seeds: range) -> str:
    """A default search, of every method and knob, on a machine that has Liger."""
    card, reached, overruns = replace(H100, packages=frozenset(["liger-kernel"])), Counter(), []
    for seed in seeds:
        draw = random.Random(seed).choice
        table = invented_table(seed, card, model=draw(MODELS), seq=draw((512, 2048, 8192)))
        replayed = replay(table, Devices(table, NOISE, seed), predictor=InventedTrace(table.context, seed))
        tried = [trial.candidate for trial in replayed.history]
        reached.update(liger=any(c.kernels == "liger" for c in tried), compile=any(c.compile for c in tried))
        overruns += [replayed.seconds - replayed.announced] if replayed.seconds > replayed.announced else []
    return (
        f"Of {len(seeds)} default searches, {reached['liger']} tried Liger and {reached['compile']} torch.compile. "
        f"{len(overruns)} overran, by {max(overruns, default=0):.0f} s at most."
    )


def main(given: dict[str, str]) -> None:
    first, count = int(given.get("first_seed", 0)), 20 if boolean("short", given.get("short", False)) else 100
    cards, narrow = (
        list(invented(range(first, first + count), **pins)) for pins in ({}, NARROW | {"strategy": "lora"})
    )
    grids = [
        each for file in sorted(Path(__file__).parent.glob("measured/grid-*.json")) for each in recorded_tables(file)
    ]
    rows = [
        score("invented", cards),
        score("invented, with a trace", cards, traced=True),
        score("invented, with a trace 30% low on activations", cards[: count // 2], traced=True, activations=0.7),
        score("invented, with a trace, beside bursts", cards[: count // 2], traced=True, bursts=0.3),
        score("invented, precision pinned", narrow),
        score("invented", cards[: count // 5], "tpe"),
    ]
    rows.append(score("recorded on a CPU", enumerate(grids * 3), noise=0))
    if "published" in given:
        rows.append(score("published A100 sweeps", enumerate(list(published(Path(given["published"]))) * 4)))
    print(as_table(HEADS, rows), end="\n\n")
    print(f"The same winner in ten searches of an invented card: {same_winner(cards[: count // 5], noise=NOISE)}.")
    print(f"The same, of a recorded grid: {same_winner(list(enumerate(grids[::3])))}.")
    print(reach(range(first, first + count // 5)))


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
