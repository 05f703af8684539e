"""The time and memory of a scan: of many rows, of the same file again, and of one very long row.

    python benchmarks/scanning.py [tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct] [rows=1000000]

Each scan runs in a fork of its own. The memory is what the scan adds to the peak of the process that reads.
"""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import table

from autofit.data.scan import scan_source
from autofit.data.tokenizing.tokenizer import load_tokenizer
from autofit.spec.workload import Workload

WORDS = ["the", "train", "was", "late", "and", "nobody", "knew", "why", "it", "rained", "all", "afternoon"]
LONG_ROW_BYTES = 50 * 10**6


def kibibytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def scanned(file: Path, workload: Workload) -> tuple[int, float, float, float]:
    Path("/proc/self/clear_refs").write_text("5")
    resident, started = kibibytes("VmRSS"), time.monotonic()
    rows = scan_source("data", str(file), workload, lambda _: None, TOKENIZER).facts.rows
    seconds = time.monotonic() - started
    working = sum(resource.getrusage(who).ru_utime for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return rows, seconds, working, (kibibytes("VmHWM") - resident) / 1024


def measured(title: str, file: Path, workload: Workload) -> tuple[str, ...]:
    # Not the harness's child, which as a daemon could start no processes of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        rows, *figures = child.submit(scanned, file, workload).result()
    return title, f"{rows:,}", str(workload.seq), *(f"{figure:.1f}" for figure in figures)


def written(file: Path, rows: Iterable[dict]) -> Path:
    with file.open("w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)
    return file


if __name__ == "__main__":
    given = dict(word.split("=", 1) for word in sys.argv[1:])
    name, count = given.get("tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"), int(given.get("rows", 10**6))
    workload, draw = Workload(model=name, location=name, seq=512, task="causal-lm"), random.Random(0)
    TOKENIZER = load_tokenizer(workload)

    def sentence() -> str:
        return " ".join(draw.choices(WORDS, k=draw.randint(5, 50)))

    def chat() -> list[dict]:
        return [{"role": role, "content": sentence()} for role in ("user", "assistant")]

    with tempfile.TemporaryDirectory() as scratch:
        texts = written(Path(scratch, "texts.jsonl"), ({"text": sentence()} for _ in range(count)))
        chats = written(Path(scratch, "chats.jsonl"), ({"messages": chat()} for _ in range(count // 10)))
        piece = " ".join(sentence() for _ in range(100)) + " "
        long = written(Path(scratch, "long.jsonl"), [{"text": piece * (LONG_ROW_BYTES // len(piece))}])
        rows = [
            measured("text", texts, workload),
            measured("the same file again", texts, workload),
            measured("conversations", chats, workload),
            measured("conversations, assistant_only", chats, workload.model_copy(update={"assistant_only": True})),
            measured("one row of 50 MB", long, workload.model_copy(update={"seq": 128})),
        ]
    print(table(("data", "rows", "seq", "seconds", "CPU seconds", "added MiB"), rows))
    print(f"\n{len(os.sched_getaffinity(0))} cores, the tokenizer of {name}.")
