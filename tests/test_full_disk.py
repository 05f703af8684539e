"""Writes that really fail, under a limit on the size of files or into /dev/full, and resuming afterwards."""

import contextlib
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import autofit

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
SETTINGS = tiny.ONE_CANDIDATE | {"seq": 16, "batch": 4, "micro_batch": "1,2,4", "sampler": "grid", "memory": "200MiB"}


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("arguments", [["export", FIXTURE], ["show", FIXTURE, "--json"], ["--version"]])
def test_output_to_a_full_disk_is_one_line_of_error(arguments):
    command, buffered = [sys.executable, "-m", "autofit", *arguments], os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No space left" in done.stderr


def test_no_room_for_a_temporary_file_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)
    model = tiny.folder(tmp_path)
    with pytest.raises(autofit.AutofitError, match="TMPDIR"), files_up_to(0):
        autofit.search(model, seq=16, device="cpu", out=tmp_path / "run")


@pytest.mark.slow
def test_a_search_that_fills_the_disk_says_so_and_goes_on_later(search, tmp_path, capsys):
    model, out = tiny.folder(tmp_path), tmp_path / "run"
    first = search(model, out=out, trials=1, **SETTINGS)
    limit = files_up_to((out / "study.log").stat().st_size + 50)
    with pytest.raises(autofit.AutofitError, match=r"Cannot write to .*run \(File too large"), limit:
        search(model, out=out, **SETTINGS)
    resumed = search(model, out=out, **SETTINGS)
    assert resumed.complete and resumed.trials[0].peak_bytes == first.trials[0].peak_bytes


@pytest.mark.slow
def test_a_truncated_result_is_rebuilt_for_its_own_search_alone(search, tmp_path):
    model, out = tiny.folder(tmp_path), tmp_path / "run"
    settings = SETTINGS | {"out": out, "micro_batch": 1}
    first = search(model, **settings)
    whole = (out / "result.json").read_text()
    for remains in ("", whole[: len(whole) // 2]):
        (out / "result.json").write_text(remains)
        with pytest.raises(autofit.AutofitError, match=r"different search \(seq: 16 then"):
            search(model, **settings | {"seq": 32})
        assert search(model, **settings).trials == autofit.load(out).trials == first.trials
        # The gradient checks are not repeated either, or their seconds would differ.
        assert json.loads((out / "result.json").read_text())["gradient_checks"] == json.loads(whole)["gradient_checks"]

    # Nothing is resumed from a study that does not name its search, unless result.json does.
    lines = (out / "study.log").read_text().splitlines(keepends=True)
    (out / "study.log").write_text("".join(x for x in lines if "run" not in json.loads(x).get("user_attr", {})))
    (out / "result.json").write_text("")
    with pytest.raises(autofit.AutofitError, match="says which search"):
        search(model, **settings)
    (out / "result.json").write_text(whole)
    assert search(model, **settings).trials == first.trials
