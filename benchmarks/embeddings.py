"""An embedding model with in-batch negatives, on texts of mixed length: the one line against the library at its best.

    python benchmarks/embeddings.py [device=cpu|cuda] [short=true] [out=FILE.json]

The script trains a random BERT with MultipleNegativesRankingLoss, and does not fit the cap. Its rivals are the same
loss with checkpointing, and the library's cached loss at each mini-batch, in rows and in tokens. A rival fits if it
trains the timed steps under the cap, which asks less of it than autofit's worst batch does. All that fit are timed
once, and the fastest few then take turns with the tuned script, on the same steps, in one process with no cap.
"""

import contextlib
import functools
import io
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import harness

from autofit.values import GIB, MIB

TARGET = 1.3
_FINALISTS = 3
_UNTUNED = "the script as it is"
_TUNED = "autofit"


class Case(NamedTuple):
    layers: int
    hidden: int
    vocabulary: int
    batch: int
    median_words: int
    longest_words: int
    cap_bytes: int
    steps: int
    rounds: int


CASES = {
    ("cpu", False): Case(4, 192, 8192, 32, 36, 160, 200 * MIB, steps=3, rounds=5),
    ("cpu", True): Case(2, 128, 2048, 16, 36, 160, 70 * MIB, steps=2, rounds=2),
    ("cuda", False): Case(12, 768, 30522, 256, 80, 510, 10 * GIB, steps=3, rounds=5),
    ("cuda", True): Case(6, 384, 30522, 128, 80, 510, 3 * GIB, steps=2, rounds=2),
}
"""The lengths of passages are log-normal, and a query has a fifth as many words."""


def rivals_of(case: Case) -> dict[str, dict[str, Any]]:
    """Return the keywords of `build` for each of the library's settings, by its name."""
    rivals: dict[str, dict[str, Any]] = {_UNTUNED: {}, "checkpointing": {"gradient_checkpointing": True}}
    sizes = [case.batch >> halvings for halvings in range(6) if case.batch >> halvings]
    for rows in sizes:
        rivals[f"cached, mini_batch_size={rows}"] = {"caching": {"mini_batch_size": rows}}
    for tokens in (rows * case.median_words for rows in sizes[:4]):
        rivals[f"cached, mini_batch_num_tokens={tokens}"] = {"caching": {"mini_batch_num_tokens": tokens}}
    return rivals


def build(case: Case, device: str, caching: dict[str, int] | None = None, **fields: Any) -> Any:
    import datasets
    import embedders
    import tiny
    from sentence_transformers.sentence_transformer import losses

    draw = random.Random(0)

    def text(share: float) -> str:
        words = min(draw.lognormvariate(0, 0.7) * case.median_words, case.longest_words)
        return tiny.words(max(round(share * words), 1), draw.randrange(300))

    rows = [{"query": text(0.2), "passage": text(1)} for _ in range(20 * case.batch)]
    shape = {"num_hidden_layers": case.layers, "hidden_size": case.hidden, "intermediate_size": 4 * case.hidden}
    shape |= {"num_attention_heads": case.hidden // 64, "vocab_size": case.vocabulary}
    model = embedders.encoder(device=device, **shape, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    loss = losses.MultipleNegativesRankingLoss(model)
    if caching:
        loss = losses.CachedMultipleNegativesRankingLoss(model, **caching)
    fields |= {"optim": "adamw_torch_fused", "learning_rate": 2e-5, "bf16": device == "cuda", "logging_strategy": "no"}
    data = datasets.Dataset.from_list(rows)
    return embedders.build(model, loss, data, per_device_train_batch_size=case.batch, max_steps=case.steps, **fields)


def _train_under_cap(case: Case, device: str, keywords: dict[str, Any], run_folder: Path | None = None) -> int:
    """Return the peak. An OOM ends the process, which the harness reports."""
    import autofit
    from autofit.devices.heap import make_peaks_repeat

    make_peaks_repeat()
    build(CASES["cpu", True]._replace(batch=2, steps=1), device).train()  # Imports are not training's memory.
    cap = capped.Cap(case.cap_bytes, device)
    trainer = build(case, device, **keywords)
    if run_folder:
        autofit.load(run_folder).apply(trainer)
    trainer.train()
    assert not capped.has_recovered(trainer), "the tuned script ran out of memory"
    return cap.peak()


def _tune(case: Case, device: str, folder: Path, short: bool) -> dict[str, Any]:
    import autofit

    began = time.monotonic()
    with contextlib.redirect_stderr(io.StringIO()):
        result = autofit.tune_trainer(build(case, device), memory=case.cap_bytes, out=folder, trials=2 if short else 4)
    found = {"knobs": result.best.knobs, "environment": result.environment.model_dump()}
    return found | {"search_seconds": time.monotonic() - began}


def _seconds_of_a_step(trainer: Any, device: str) -> float:
    """Train from the start, and return the mean time of a step. Every call draws the same batches."""
    import torch
    import transformers

    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(device).synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    trainer.add_callback(Clock)
    trainer.train()
    trainer.remove_callback(Clock)
    return statistics.fmean(end - begin for begin, end in zip(marks[::2], marks[1::2], strict=True))


def _contest(case: Case, device: str, fitting: dict[str, dict[str, Any]], run_folder: Path) -> dict[str, dict]:
    import op_counts

    import autofit

    def fresh(name: str) -> Any:
        """Building a trainer breaks the one before it, so each turn has a new one."""
        if name != _TUNED:
            return build(case, device, **fitting[name])
        return autofit.load(run_folder).apply(build(case, device))

    _seconds_of_a_step(fresh(_TUNED), device)  # Warms the process up.
    screened = {name: _seconds_of_a_step(fresh(name), device) for name in fitting}
    finalists = [_TUNED, *sorted(screened, key=screened.__getitem__)[:_FINALISTS]]
    found: dict[str, dict] = {name: {"screen_seconds": seconds} for name, seconds in screened.items()}
    for name in finalists:
        trainer, counter = fresh(name), op_counts.OpCounter(device)
        with counter.running():
            trainer.train()
        found[name] = found.get(name, {}) | {"seconds": [], **counter.counts}
    for number in range(case.rounds):
        for name in reversed(finalists) if number % 2 else finalists:
            found[name]["seconds"].append(_seconds_of_a_step(fresh(name), device))
    return found


def measure(device: str, short: bool, folder: Path) -> harness.Report:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import sentence_transformers.sentence_transformer.losses  # noqa: F401  Once, for all the forks.

    case, run_folder = CASES[device, short], folder / "run"
    tuning = harness.in_child(device, _tune, case, device, run_folder, short)
    harness.say(f"tuned in {tuning['search_seconds']:.0f} s: {tuning['knobs']}")

    rivals = rivals_of(case)
    calls = [functools.partial(_train_under_cap, case, device, keywords) for keywords in rivals.values()]
    calls.append(functools.partial(_train_under_cap, case, device, {}, run_folder))
    answers = dict(zip([*rivals, _TUNED], harness.in_children(device, calls), strict=True))
    peaks = {name: None if isinstance(answer, harness.RanOut) else answer for name, answer in answers.items()}
    fitting = {name: keywords for name, keywords in rivals.items() if peaks[name]}
    harness.say(f"{len(fitting)} of the library's {len(rivals)} settings fit")

    timed = harness.in_child(device, _contest, case, device, fitting, run_folder)
    rows = {name: {"peak_bytes": peak, **timed.get(name, {})} for name, peak in peaks.items()}
    return tuning | {"case": case._asdict(), "rows": rows}


def run(device: str, short: bool) -> harness.Report:
    return harness.measure_apart("embeddings", device, short)


def markdown(report: harness.Report) -> str:
    rows, case = report["rows"], Case(**report["case"])
    tuned = rows[_TUNED]
    gains = {}
    lines = []
    for name, row in rows.items():
        cells = [f"{row['peak_bytes'] / MIB:,.0f}" if row["peak_bytes"] else "out of memory", "", "", "", ""]
        if "screen_seconds" in row:
            cells[1] = f"{row['screen_seconds']:.3f} (once)"
        if "seconds" in row:
            gain = statistics.median(own / ours for own, ours in zip(row["seconds"], tuned["seconds"], strict=True))
            counts = (f"{row[count] / tuned[count]:.2f}" for count in ("matrix_work", "kernel_calls"))
            cells[1:] = [f"{statistics.median(row['seconds']):.3f}", f"{gain:.2f}", *counts]
            if name != _TUNED:
                gains[name] = gain
        lines.append((name, *cells))

    heads = ("setting", "peak, MiB", "seconds a step", "time over autofit's", "matrix work", "kernel calls")
    least = min(gains.values(), default=None)
    is_fair = tuned["peak_bytes"] and not rows[_UNTUNED]["peak_bytes"]
    shown = ("gradient_caching", "checkpointing", "checkpoint_layers", "batching")
    winner = " ".join(f"{name}={str(report['knobs'][name]).lower()}" for name in shown if name in report["knobs"])
    parts = [
        f"A BERT of {case.layers} layers and {case.hidden} channels, on batches of {case.batch} pairs, under a cap of "
        f"{case.cap_bytes // MIB:,} MiB. autofit chose `{winner}` in {report['search_seconds']:.0f} s.",
        harness.table(heads, lines),
        harness.target_line(
            "Speed over the library at its best", least, ".2f", str(TARGET), bool(is_fair and least and least >= TARGET)
        ),
        harness.machine_line(report),
    ]
    if not is_fair:
        parts.insert(3, "The comparison does not count: the untuned script must exceed the cap, and the tuned one fit.")
    return "\n\n".join(parts)


if __name__ == "__main__":
    harness.command_line(run, markdown)
