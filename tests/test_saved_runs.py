"""Opening result.json. The fixture is a real run in format 1: never regenerate it, later releases must open it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import autofit

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
TEXT = (FIXTURE / "result.json").read_text(encoding="utf-8")


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part and isinstance(whole, bool) == isinstance(part, bool)


def load_bytes(folder, content):
    (folder / "result.json").write_bytes(content)
    return autofit.load(folder)


def test_a_format_1_run_opens_whole():
    assert holds(json.loads(autofit.load(FIXTURE).to_json()), json.loads(TEXT))


def test_a_format_1_run_still_answers_questions():
    result = autofit.load(FIXTURE / "result.json")
    trials = result.to_pandas()
    assert list(trials.index[trials.winner]) == [35]
    assert list(trials.index[trials.on_frontier]) == [19, 26, 27, 28, 29, 32, 33, 34, 35]
    assert result.best_for() == result.best
    assert result.best_for(memory="90MiB") == result.trials[33]
    assert "809 tokens/s" in str(result)


def test_fields_of_a_later_release_pass_through(tmp_path):
    saved = json.loads(TEXT) | {"energy": {"joules": 3}}
    saved["trials"][0] |= {"watts": 70}
    saved["trials"][0]["knobs"] |= {"parallel": "ddp"}
    result = load_bytes(tmp_path, json.dumps(saved).encode())
    assert holds(json.loads(result.to_json()), saved)
    assert result.to_pandas().parallel[1] == "ddp"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_a_run_copied_through_windows_is_the_same_run(tmp_path, encoding, newline):
    copied = load_bytes(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert copied.to_json() == autofit.load(FIXTURE).to_json()


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_missing_run_is_named(tmp_path, name):
    with pytest.raises(autofit.AutofitError, match="No saved run at") as error:
        autofit.load(tmp_path / name)
    assert str(tmp_path) in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("", "truncated", id="empty"),
        pytest.param(TEXT[: len(TEXT) // 2], "truncated", id="half"),
        pytest.param("[]", "not a saved run", id="other-json"),
        pytest.param('{"format": 2}', "format 2.*Upgrade", id="newer"),
        pytest.param(TEXT.replace('"fits"', '"maybe"'), "damaged at best.outcome", id="damaged"),
    ],
)
def test_an_unreadable_run_says_why(tmp_path, content, message):
    with pytest.raises(autofit.AutofitError, match=message):
        load_bytes(tmp_path, content.encode())


def test_opening_and_showing_a_run_imports_nothing_slow():
    script = """
import pathlib, sys
import rich.console
import autofit
from autofit.records.file import read_run
from autofit.report.html.page import render_page
from autofit.report.terminal.saved_run import print_run

folder = pathlib.Path(sys.argv[1])
autofit.load(folder).frontier()
print_run(read_run(folder), folder, rich.console.Console())
render_page(read_run(folder), folder)
assert not (slow := {"torch", "transformers", "pandas", "optuna"} & set(sys.modules)), slow
"""
    done = subprocess.run([sys.executable, "-c", script, FIXTURE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
