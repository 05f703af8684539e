"""The GPU check's report: one JSON file that every call adds to, and an archive of each call's run folders."""

import json
import shutil
import zipfile
from pathlib import Path

REPORT_FILE = "report.json"
_EVIDENCE = (".json", ".log", ".yaml", ".html")
"""What a run folder holds. Weights and compiled kernels are left behind."""


def read_calls(folder: Path) -> dict[str, dict]:
    """Return the calls in a folder's report, by name."""
    file = folder / REPORT_FILE
    return json.loads(file.read_text())["calls"] if file.exists() else {}


def _write_calls(folder: Path, calls: dict[str, dict]) -> None:
    """Replace the report in one step, so that a call that is cut off leaves a whole one."""
    partial = folder / f"{REPORT_FILE}.partial"
    partial.write_text(json.dumps({"calls": calls}, indent=1))
    partial.replace(folder / REPORT_FILE)


class Call:
    """One command's entry in the report. Each change is on the disk at once."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name

    @property
    def checks(self) -> dict[str, dict]:
        return read_calls(self.folder)[self.name]["checks"]

    def add(self, **facts: object) -> None:
        calls = read_calls(self.folder)
        calls.setdefault(self.name, {"checks": {}}).update(facts)
        _write_calls(self.folder, calls)

    def add_to_check(self, check: str, **figures: object) -> None:
        checks = self.checks
        checks.setdefault(check, {}).update(figures)
        self.add(checks=checks)

    def keep_evidence(self, work: Path) -> None:
        """Archive the records and logs under `work`. One file is easier to bring back than a tree of them."""
        with zipfile.ZipFile(self.folder / f"{self.name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(work.rglob("*")):
                if file.suffix in _EVIDENCE and file.is_file():
                    archive.write(file, Path(self.name, file.relative_to(work)))


def merge(sources: list[Path], folder: Path) -> None:
    """Add the calls of other folders, with their logs and archives, to this folder's report."""
    calls = read_calls(folder)
    for source in sources:
        for name, call in read_calls(source).items():
            if name in calls:
                continue
            calls[name] = call
            for file in source.glob(f"{name}.*"):
                shutil.copyfile(file, folder / file.name)
    _write_calls(folder, calls)


def summary(folder: Path) -> str:
    """Return a line for each check of each call."""
    lines = []
    for name, call in read_calls(folder).items():
        lines.append(f"{name}, on {call['device']}:")
        for check, found in call["checks"].items():
            took = f" ({found['seconds']} s)" if "seconds" in found else ""
            lines.append(f"  {check}: {found['status']}{took}")
    return "\n".join([*lines, f"Figures: {folder / REPORT_FILE}"])
