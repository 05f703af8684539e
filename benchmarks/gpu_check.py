"""Everything that only a GPU can prove, offline, in three commands that each end within nine minutes.

    python benchmarks/gpu_check.py cheap|headline|benchmarks [out=FOLDER] [only=NAME,...] [time=500s] [device=cuda|cpu]
    python benchmarks/gpu_check.py merge FOLDER... [out=FOLDER]

A call adds its figures to FOLDER/report.json as it goes, and leaves beside that its log and an archive of its run
folders. It goes on after a failure, and exits 1 unless each of its checks passed. `merge` joins calls that wrote to
different folders. With device=cpu it runs at toy size, so that CI keeps it working. That says nothing about a GPU.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gpu_report

from autofit import values
from autofit.errors import BadInput


class Part(NamedTuple):
    checks: tuple[str, ...]
    """The quickest come first."""
    longer: tuple[str, ...] = ()
    """These would not end in time on a card after the others. They run when `only` names them, and at toy size."""


PARTS = {
    "cheap": Part(
        checks=(
            *("contract", "pinned_memory", "ooms", "qlora", "extras", "predictions"),
            *("lisa_stays_flat", "paged_state", "search_and_train", "tune"),
        ),
        longer=("tune_sft", "tune_dpo", "tune_grpo", "tune_embedding", "compile"),
    ),
    "headline": Part(checks=("headline",)),
    "benchmarks": Part(checks=("recovery", "lean_step", "distinct_tokens"), longer=("repeats", "peers")),
}
NOT_AT_TOY_SIZE = ("pinned_memory", "compile")
"""A CPU has no pinned memory, and compiles for minutes."""
SECONDS = {"cuda": 500, "cpu": 1800}
"""Whatever is running then is stopped. On a card, that leaves time within nine minutes to install the wheels first."""
NOT_STARTED, RUNNING = "not started", "not finished"


def run_part(part: str, given: dict[str, str], folder: Path) -> int:
    device = values.one_of(*SECONDS)("device", given.get("device", "cuda"))
    seconds = values.duration("time", given.get("time", SECONDS[device]))
    names = _checks_of(part, device, given.get("only"))

    folder.mkdir(parents=True, exist_ok=True)
    # Calls on different machines must not share a name, since their reports may be merged.
    call = gpu_report.Call(folder, f"{part}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}")
    call.add(device=device, checks={name: {"status": NOT_STARTED} for name in names})
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as work:
        try:
            ending = _supervise(call, device, Path(work), seconds)
        finally:
            call.keep_evidence(Path(work))
    for name, found in call.checks.items():
        if found["status"] in (NOT_STARTED, RUNNING):
            call.add_to_check(name, status=f"{found['status']}: {ending}")
    call.add(seconds=round(time.monotonic() - started, 1))
    print(gpu_report.summary(folder))
    return int(any(found["status"] != "passed" for found in call.checks.values()))


def _checks_of(part: str, device: str, only: str | None) -> list[str]:
    known = [*PARTS[part].checks, *PARTS[part].longer]
    if only is not None:
        if set(only.split(",")) - set(known):
            raise BadInput(f"only={only} is not among the checks of `{part}`. Name any of {','.join(known)}.")
        return only.split(",")
    if device == "cpu":
        return [name for name in known if name not in NOT_AT_TOY_SIZE]
    return list(PARTS[part].checks)


def _supervise(call: gpu_report.Call, device: str, work: Path, seconds: float) -> str:
    """Run the checks in a process group that can be ended whatever it is doing. Return why it ended."""
    # A runner's log lies in a temporary folder until its search ends. Here it outlives a search that is stopped.
    temporary = work / "tmp"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "BENCHMARK_FOLDERS": str(work), "HF_HUB_OFFLINE": "1"}
    script = Path(__file__).with_name("card_checks.py")
    command = [sys.executable, "-u", script, call.folder, call.name, device, work]
    log_file, deadline = call.folder / f"{call.name}.log", time.monotonic() + seconds
    with log_file.open("w") as log, log_file.open(errors="replace") as echo:
        child = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
        try:
            while child.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                print(echo.read(), end="", flush=True)
            status = child.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        print(echo.read(), flush=True)
    return "out of time" if status is None else f"the checks' process exited with status {status}"


def merge(sources: list[Path], folder: Path) -> int:
    for source in sources:
        if not gpu_report.read_calls(source):
            raise BadInput(f"There is no {gpu_report.REPORT_FILE} in {source}. Name the out= folder of a call.")
    folder.mkdir(parents=True, exist_ok=True)
    gpu_report.merge(sources, folder)
    print(gpu_report.summary(folder))
    return 0


def main(arguments: list[str]) -> int:
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    words = [argument for argument in arguments if "=" not in argument]
    folder = Path(given.pop("out", "gpu-check")).absolute()
    if len(words) > 1 and words[0] == "merge" and not given:
        return merge([Path(word) for word in words[1:]], folder)
    if len(words) == 1 and words[0] in PARTS and given.keys() <= {"device", "only", "time"}:
        return run_part(words[0], given, folder)
    raise BadInput("usage:\n" + __doc__.split("\n\n")[1])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the checks are ended, and their evidence is kept.
    try:
        sys.exit(main(sys.argv[1:]))
    except (BadInput, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
