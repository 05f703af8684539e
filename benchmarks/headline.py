"""The GPU check's headline: the README's search through the real command, and then its winner in another process.

Run as a script, this file is that other process, and prints a line of JSON after each training step.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import capped
import tiny

from autofit.records.file import read_run, result_file
from autofit.records.run import Run

STEPS = 3
"""The second is the first with the optimizer's state in place."""
TOY_KNOBS = tiny.PLAIN | {"method": "full", "micro_batch": 2, "checkpointing": "non-reentrant"}
TOY_KNOBS |= {"checkpoint_layers": "all"}
"""With these pinned, a CPU's search ends complete in seconds."""


def run(device: str, scratch: Path, save: Callable[..., None]) -> dict:
    """`save` takes figures as keywords, as soon as they are known."""
    words = ["model=mistral-7b", "seq=8192"]
    if device == "cpu":
        words = [f"model={tiny.folder(scratch, **tiny.DEEP)}", "seq=256", "batch=8", "memory=80MiB", "device=cpu"]
        words += [f"{knob}={value}" for knob, value in TOY_KNOBS.items()]
    found = _search(words, scratch / "headline", save)
    assert found.evidence == "measured" and found.environment.device == device, f"nothing was measured on {device}"
    assert found.best is not None and found.best.confirmed, "there is no confirmed winner"
    trained = _train_elsewhere(found, scratch / "headline", save)
    assert not trained["ran_out"] and trained["rows"] == [found.workload.effective_batch] * STEPS, trained
    # Last, so that the winner of a search that stopped early is still trained.
    assert found.complete, f"the search did not end complete: {found.unmeasured or found.notes}"
    return {}


def _python(*arguments: object, **options: object) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options)


def _search(words: list[str], folder: Path, save: Callable[..., None]) -> Run:
    started, status, seen = time.monotonic(), None, None
    save(command=" ".join(["autofit search", *words]))
    with _python("-P", "-m", "autofit", "search", *words, f"out={folder}") as process:
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.5)
            if result_file(folder).exists() and (now := read_run(folder)) != seen:  # It is rewritten after each trial.
                seen = now
                figures = now.model_dump(mode="json", exclude_defaults=True, exclude={"workload", "environment"})
                save(search=figures, environment=now.environment.model_dump())
    save(search_seconds=round(time.monotonic() - started, 1), exit_status=status)
    assert status == 0 and seen is not None, f"the search exited with status {status}"
    return seen


def _train_elsewhere(found: Run, folder: Path, save: Callable[..., None]) -> dict:
    # What the result tells a user to set.
    variables = dict(re.findall(r"\b(CUDA_VISIBLE_DEVICES|MALLOC_MMAP_THRESHOLD_)=([\w,-]+)", " ".join(found.notes)))
    steps, trained = [], None
    with _python(__file__, folder, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        for said in (json.loads(line) for line in process.stdout if line.startswith('{"')):
            if "step" in said:
                steps.append(said)
                speed = found.workload.tokens_per_step / said["seconds"]
                save(steps=steps, tokens_per_second={"reported": found.best.tokens_per_second, "last_step": speed})
            else:
                save(training=(trained := said))
        assert process.wait() == 0 and trained, f"the training exited with status {process.returncode}"
    return trained


def _train(folder: str) -> None:
    # Before the cap: on a CPU, imports are not part of the budget. peft imports bitsandbytes when it adds adapters.
    import bitsandbytes  # noqa: F401
    import torch
    from transformers import TrainerCallback

    import autofit.trainers.user_run

    result = autofit.load(folder)
    workload, best, device = result.workload, result.best, result.environment.device
    cap = capped.Cap(read_run(folder).memory_bytes, device, best.context_bytes + best.paged_bytes)

    class Says(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            self.began = time.monotonic()

        def on_step_end(self, args: object, state: object, *_: object, **__: object) -> None:
            if device == "cuda":
                torch.cuda.synchronize()
            seconds = round(time.monotonic() - self.began, 3)
            print(json.dumps({"step": state.global_step, "peak_bytes": cap.peak(), "seconds": seconds}), flush=True)

    rows = capped.rows(workload.effective_batch * STEPS, workload.seq)
    fields = {"output_dir": folder, "max_steps": STEPS, **capped.QUIET}
    report = cap.train(lambda: result.trainer(weights="random", train_dataset=rows, callbacks=[Says()], **fields))
    print(json.dumps({key: report.get(key) for key in ("ran_out", "rows", "loss")}), flush=True)


if __name__ == "__main__":
    _train(sys.argv[1])
