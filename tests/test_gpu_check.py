"""The GPU check's command: what a call leaves behind, whether or not it finishes. CI runs the checks themselves."""

import json
import zipfile

import gpu_check
import gpu_report
import psutil
import pytest

from autofit.errors import BadInput

HANGS_IN_A_SEARCH = """
import os, pathlib, subprocess, sys, tempfile, time
folder, name, _, work = sys.argv[1:]
report = pathlib.Path(folder, "report.json")
report.write_text(report.read_text().replace("not started", "passed", 1).replace("not started", "not finished", 1))
pathlib.Path(tempfile.mkdtemp(), "workers.log").write_text("a worker's last words")
pathlib.Path(work, "model.safetensors").write_text("weights")
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def calls_in(folder):
    return json.loads((folder / "report.json").read_text())["calls"]


def test_a_call_that_runs_out_of_time_ends_its_processes_and_keeps_their_logs(tmp_path, monkeypatch):
    (tmp_path / "card_checks.py").write_text(HANGS_IN_A_SEARCH)
    monkeypatch.setattr(gpu_check, "__file__", str(tmp_path / "gpu_check.py"))
    out = tmp_path / "out"

    def clock():
        """Jump past the limit once the checks have printed a line."""
        return 1000 if any("\n" in log.read_text() for log in out.glob("*.log")) else 0

    monkeypatch.setattr(gpu_check.time, "monotonic", clock)
    assert gpu_check.main(["cheap", "only=contract,ooms,qlora", f"out={out}"]) == 1
    monkeypatch.undo()
    [(name, call)] = calls_in(out).items()
    statuses = [check["status"] for check in call["checks"].values()]
    assert statuses == ["passed", "not finished: out of time", "not started: out of time"]
    with zipfile.ZipFile(out / f"{name}.zip") as archive:
        assert [archive.read(each) for each in archive.namelist()] == [b"a worker's last words"]
    grandchild = int((out / f"{name}.log").read_text())
    for process in psutil.process_iter():
        if process.pid == grandchild:
            _, alive = psutil.wait_procs([process], timeout=1)
            assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_calls_add_to_one_report_in_one_folder_or_through_merge(tmp_path):
    first, second, both = (tmp_path / name for name in ("first", "second", "both"))
    for part, folder in (("cheap", first), ("cheap", first), ("headline", second)):
        gpu_check.main([part, "time=0.001s", f"out={folder}"])
    for _ in range(2):
        assert gpu_check.main(["merge", str(first), str(second), f"out={both}"]) == 0
    assert calls_in(both) == calls_in(first) | calls_in(second)
    assert [name.partition("-")[0] for name in calls_in(both)] == ["cheap", "cheap", "headline"]
    kept = {f"{name}.{suffix}" for name in calls_in(both) for suffix in ("log", "zip")}
    assert {file.name for file in both.iterdir()} == {*kept, gpu_report.REPORT_FILE}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["headline", "only=ooms"], "Name any of headline"), (["merge", "nowhere"], "no report.json")],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        gpu_check.main([*arguments, f"out={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()
