"""A link that came with a run's folder is never written through."""

import os
import shutil
from pathlib import Path

import pytest
import tiny
from config_files import SAVED

import autofit
from autofit.cli import main
from autofit.files import write_whole
from autofit.records.file import read_run, save_plan, save_run
from autofit.records.folder import claim_folder


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """A file of the user's, beside a copy of a run in `run`. It must be as it was when the test ends."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAVED, "run")
    (tmp_path / "home").mkdir()
    file = tmp_path / "home" / "notes.txt"
    file.write_text("mine")
    yield file
    assert list(file.parent.iterdir()) == [file] and file.read_text() == "mine"


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("report.html", ["show", "run"]),
        ("other.html", ["show", "run", "out=run/other.html"]),
        ("train.py", ["export", "run", "out=run/train.py", "overwrite=true"]),
    ],
)
def test_a_command_replaces_a_link_in_the_runs_folder(link, name, words, mine):
    link(mine, Path("run", name))
    assert main(words) == 0
    assert "autofit" in Path("run", name).read_text(encoding="utf-8")


def test_a_link_to_nothing_creates_nothing(mine):
    Path("run/report.html").symlink_to(mine.with_name("new.html"))
    assert main(["show", "run"]) == 0


def test_a_linked_folder_within_the_run_is_refused(mine, capsys):
    Path("run/exports").symlink_to(mine.parent)
    assert main(["export", "run", "out=run/exports/train.py"]) == 2
    assert "run/exports is a link" in capsys.readouterr().err


def test_the_users_own_links_are_followed(mine):
    Path("linked-run").symlink_to("run")
    Path("kept.py").touch(0o640)
    Path("train.py").symlink_to("kept.py")
    assert main(["show", "linked-run"]) == main(["export", "linked-run", "out=train.py", "overwrite=true"]) == 0
    assert "trainer.train()" in Path("kept.py").read_text() and Path("kept.py").stat().st_mode & 0o777 == 0o640


def test_saving_a_run_writes_through_no_link(mine):
    run = read_run("run")
    Path("run/result.json").unlink()
    for name in ("result.json", "result.json.partial"):
        Path("run", name).symlink_to(mine)
    save_run(run, Path("run"))
    assert read_run("run") == run


@pytest.mark.parametrize("name", [".lock", "study.log", "workers.log", ".scratch", ".scratch1"])
def test_a_search_and_a_plan_refuse_a_folder_with_a_link_that_they_would_open(name, mine):
    run = read_run("run")
    Path("out").mkdir()
    Path("out", name).symlink_to(mine.parent if "scratch" in name else mine)
    with pytest.raises(autofit.AutofitError, match=f"{name} is a link"), claim_folder("out", run, False):
        pass
    with pytest.raises(autofit.AutofitError, match=f"{name} is a link"):
        save_plan(run, "out")


@pytest.mark.slow
def test_a_search_of_several_lengths_refuses_a_link_for_one_of_them(mine, search, tmp_path):
    Path("run/16").symlink_to(mine.parent)
    with pytest.raises(autofit.AutofitError, match="16 is a link"):
        search(tiny.folder(tmp_path), seq="16,32", out="run")


def test_a_pipe_in_place_of_the_result_is_refused(mine):
    Path("run/result.json").unlink()
    os.mkfifo("run/result.json")
    with pytest.raises(autofit.AutofitError, match="it is not a file"):
        autofit.load("run")


def test_a_write_that_fails_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError, match="taken"):
        write_whole(tmp_path / "taken", "text")
    assert os.listdir(tmp_path) == ["taken"]
