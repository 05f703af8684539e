"""What the training benchmarks share: their command line, and an interpreter that imports once and then forks.

Importing takes many seconds and a fork a few milliseconds. Threads and CUDA do not survive a fork, so the
interpreter that forks runs no torch operation. It is a new one, because the caller may already have run some.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

from autofit import values
from autofit.errors import BadInput
from autofit.records.trial import Outcome
from autofit.runner.failures import read_death, read_error

Report = dict[str, Any]
Answer = TypeVar("Answer")
_DEVICE = values.one_of("cpu", "cuda")


class RanOut(Exception):
    """A child ran out of memory."""


def command_line(run: Callable[[str, bool], Report], markdown: Callable[[Report], str]) -> Report:
    """Reads `[device=cpu|cuda] [short=true] [out=FILE.json]`, and prints the report."""
    given = {key: value for key, _, value in (word.partition("=") for word in sys.argv[1:])}
    if given.keys() - {"device", "short", "out"}:
        sys.exit(f"usage: python {sys.argv[0]} [device=cpu|cuda] [short=true] [out=FILE.json]")
    try:
        device, short = _DEVICE("device", given.get("device", "cpu")), values.boolean("short", given.get("short", "no"))
    except BadInput as error:
        sys.exit(str(error))
    report = run(device, short)
    print(markdown(report))
    if "out" in given:
        Path(given["out"]).write_text(json.dumps(report, indent=1) + "\n")
    return report


@contextlib.contextmanager
def working_folder(name: str) -> Iterator[str]:
    """Make a folder for a benchmark's runs. It is then deleted, unless BENCHMARK_FOLDERS says where to keep it."""
    if parent := os.environ.get("BENCHMARK_FOLDERS"):
        yield tempfile.mkdtemp(prefix=f"{name}-", dir=parent)
    else:
        with tempfile.TemporaryDirectory(prefix="autofit-benchmark-") as folder:
            yield folder


def measure_apart(module: str, device: str, short: bool, *more: str) -> Report:
    """Calls `measure(device, short, folder, *more)` of a module beside this one, in a new interpreter."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": card if _DEVICE("device", device) == "cuda" else "",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Lets imports ask about CUDA without starting it.
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if device == "cpu":  # Small models gain little from more threads, and their times repeat less well.
        environment["OMP_NUM_THREADS"] = "1"
    environment.pop("MALLOC_MMAP_THRESHOLD_", None)  # The children that need it fix it for themselves.
    started = time.monotonic()
    with working_folder(module) as folder:
        command = [sys.executable, __file__, module, device, str(short), folder, *more]
        subprocess.run(command, env=environment, stdout=sys.__stderr__, check=True)
        report = json.loads((Path(folder) / "report.json").read_text())
    return report | {"short": short, "seconds": time.monotonic() - started}


def in_child(device: str, function: Callable[..., Answer], *arguments: object) -> Answer:
    """Calls the function in a fork, with the machine to itself."""
    return _Child(device, partial(function, *arguments)).wait()


def in_children(device: str, calls: Sequence[Callable[[], Answer]]) -> list[Answer | RanOut]:
    """A fork for each call. They share a CPU's cores, so none may take times. A card holds one at once."""
    width = len(os.sched_getaffinity(0)) if device == "cpu" else 1
    answers: list[Answer | RanOut] = []
    for first in range(0, len(calls), width):
        for child in [_Child(device, call) for call in calls[first : first + width]]:
            try:
                answers.append(child.wait())
            except RanOut as failure:
                answers.append(failure)
    return answers


def in_children_at_once(device: str, calls: Sequence[Callable[[], Answer]]) -> list[Answer]:
    """Run a fork for each call, all at once, as ranks must. A failure is raised only when every one has ended."""
    answers, failures = [], []
    for child in [_Child(device, call) for call in calls]:
        try:
            answers.append(child.wait())
        except (RanOut, RuntimeError) as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
    return answers


class _Child:
    def __init__(self, device: str, call: Callable[[], object]) -> None:
        context = multiprocessing.get_context("fork")
        self._device, self._log = device, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._pipe, theirs = context.Pipe(duplex=False)
        with theirs:
            self._process = context.Process(target=_answer, args=(theirs, self._log, device, call), daemon=True)
            self._process.start()

    def wait(self) -> Any:
        """Returns its answer. What it printed is shown only if it failed for a reason other than memory."""
        with self._pipe, self._log:
            try:
                message = self._pipe.recv()
            except EOFError:
                message = None
            self._process.join()
            self._log.seek(0)
            log = self._log.read()
        answer, verdict = message or (None, read_death(self._process.exitcode, self._device, log))
        if verdict is None:
            return answer
        raise RanOut(verdict.reason) if verdict.outcome is Outcome.OOM else RuntimeError(f"{verdict.reason}\n{log}")


def _answer(pipe: Connection, log: IO[str], device: str, call: Callable[[], object]) -> None:
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        pipe.send((call(), None))
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, read_error(error, device)))


def say(text: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {text}", file=sys.stderr, flush=True)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (heads, ["---"] * len(heads), *rows))


def target_line(what: str, value: float | None, style: str, target: str, is_met: bool | None) -> str:
    figure = "not measured" if value is None else f"{value:{style}}"
    return f"- {what}: {figure} (target: {target}{'' if value is None else '; met' if is_met else '; missed'})."


def machine_line(report: Report) -> str:
    environment = report["environment"]
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    settings = ", ".join(f"{name}={value}" for name, value in environment["settings"].items())
    return f"{environment['device_name']} ({settings}); {versions}. The run took {report['seconds']:.0f} s."


def _main(module: str, device: str, short: str, folder: str, *more: str) -> None:
    gc.disable()
    measure = importlib.import_module(module).measure
    gc.freeze()  # Spares every later collection a walk over the imported modules.
    gc.enable()
    report = measure(device, short == "True", Path(folder), *more)
    (Path(folder) / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    _main(*sys.argv[1:])
