"""One script with the one line, under each launcher, and then killed and started again. It runs on CPUs.

    python benchmarks/restarts.py [short=true] [out=FILE.json]

The script is tests/script_in_a_job.py, and every search is a default one under memory=100MiB. Weights are compared with
those of the same script without the line. srun is included if a Slurm cluster answers.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import Report, command_line, working_folder

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from jobs import Job

BUDGET = {"memory": "100MiB"}


def launchers(short: bool) -> list[str]:
    if short:
        return ["torchrun"]
    has_slurm = shutil.which("sinfo") and subprocess.run(["sinfo"], capture_output=True, check=False).returncode == 0
    return ["python", "torchrun", "accelerate launch", "two nodes", *(["srun"] if has_slurm else [])]


def difference(job: Job, untuned: Job) -> float:
    expected = untuned.reports()[0]["weights"]
    return max(float((rank["weights"] - expected).abs().max()) for rank in job.reports())


def started_twice(folder: Path, launcher: str, *words: str) -> Report:
    """Search and train, with little memory on the last rank alone in one step. Then start again."""
    folder.mkdir()
    jobs = {}
    for name, more in (("untuned", ["untuned"]), ("first", ["squeezed"]), ("second", [])):
        jobs[name] = Job(folder, launcher, name, *words, *more, **BUDGET)
        jobs[name].reports()
    first, second = (jobs[name].reports()[0] for name in ("first", "second"))
    return {
        "launcher": launcher,
        "loss": "its own" if "own_loss" in words else "stock",
        "search_seconds": first["tuning_seconds"],
        "restart_seconds": second["tuning_seconds"],
        "recoveries": first["logs"][-1].get("oom_recoveries", 0),
        "difference": max(difference(jobs[name], jobs["untuned"]) for name in ("first", "second")),
    }


def killed_twice(folder: Path) -> Report:
    """Kill the job after its second trial, and again in its fourth step."""
    folder.mkdir()
    untuned = Job(folder, "torchrun", "untuned", "untuned")
    untuned.reports()
    seconds = []

    job = Job(folder, "torchrun", "tuned", **BUDGET)
    job.wait_for("Tuning begins")
    began = time.monotonic()
    job.kill_at("  2 full")
    seconds.append(time.monotonic() - began)
    for words in (["killed"], []):
        job = Job(folder, "torchrun", "tuned", *words, **BUDGET)
        job.statuses()
        seconds.append(float(job.printed.partition("Tuning took ")[2].split()[0]))
    return {"seconds": seconds, "difference": difference(job, untuned)}


def run(device: str, short: bool) -> Report:
    if device != "cpu":
        sys.exit("This benchmark runs on CPUs. Leave device out.")
    with working_folder("restarts") as folder:
        cases = [(launcher,) for launcher in launchers(short)]
        cases += [("torchrun", "own_loss")] if short else [("python", "own_loss"), ("torchrun", "own_loss")]
        rows = [started_twice(Path(folder, str(number)), *case) for number, case in enumerate(cases)]
        return {"rows": rows, "killed": killed_twice(Path(folder, "killed"))}


def markdown(report: Report) -> str:
    lines = [
        "| started by | loss | first start | restart | share | OOMs recovered | weights differ by |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in report["rows"]:
        first, again = row["search_seconds"], row["restart_seconds"]
        times = f"{first:.0f} s | {again:.1f} s | {again / first:.0%}"
        lines.append(f"| {row['launcher']} | {row['loss']} | {times} | {row['recoveries']} | {row['difference']:.0e} |")
    killed = report["killed"]
    starts = ", ".join(f"{seconds:.1f} s" for seconds in killed["seconds"])
    lines += [
        "",
        f"Killed in the search, and then in training: {starts}. Weights differ by {killed['difference']:.0e}.",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    command_line(run, markdown)
