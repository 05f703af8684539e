"""The README's and the docs' commands and Python blocks run at toy size, and their links and names are real."""

import contextlib
import functools
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import docs_reader
import pytest
import tiny
from docs_pages import PAGES, ROOT, anchors_in, examples_in, links_in

import autofit
from autofit import cli
from autofit.api import leading

KNOB_PAGE = ROOT / "docs/development.md"
"""Its examples add a knob, so they run in a copy of the package."""
ONLY_PARSED = {
    "cluster=": "needs a Ray cluster",
    "calibration=": "needs a search that ran on a GPU",
}
"""A command with one of these cannot run here, for the reason given. The real parser still reads it."""


def files_with_links():
    yield from (*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("scripts/*"))
    for folder in ("autofit", "benchmarks", "strategies"):
        yield from (file for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".yaml", ".html", ".js"))


def test_every_link_leads_to_a_file_and_a_heading():
    broken = set()
    for file in filter(Path.is_file, files_with_links()):
        for target, anchor in links_in(file):
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.add(f"{file.relative_to(ROOT)}: {os.path.relpath(target, ROOT)}#{anchor}")
    assert not broken, "\n".join(sorted(broken))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_scripts_and_extras_that_a_page_names_exist(page):
    text = page.read_text()
    scripts = re.findall(r"\b(?:benchmarks|tests)/\w+\.py|\bscripts/[\w-]+|\.ci/\w+", text)
    assert not [script for script in scripts if not (ROOT / script).is_file()]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r'pip install "\.\[(\w+)\]"', text)) <= set(extras)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_on_a_page_escapes_being_run(page):
    command = r"\bautofit\s+(?:search|plan|show|export|check)\s+[\w./-]+[=/]"
    found = [each for example in examples_in(page) for each in re.findall(command, example.text)]
    assert len(found) == len(re.findall(command, page.read_text()))


def test_the_api_page_has_every_public_call_and_no_other():
    written = set(re.findall(r"(?m)(?:^\| |`, )`(\w+)\(", (ROOT / "docs/api.md").read_text())) - {"str"}
    methods = {name for name, _ in inspect.getmembers(autofit.Result, inspect.isfunction) if name[0] != "_"}
    assert written == methods | set(autofit.__all__) - {"Result", "AutofitError", "NothingFits"}


@pytest.fixture(scope="module")
def saved_run(module_search, tmp_path_factory):
    """Returns the folder of the one search that all pages share. It runs when a page first needs it."""

    @functools.cache
    def search():
        model = tmp_path_factory.mktemp("model")
        tiny.model().save_pretrained(model)
        knobs = tiny.PLAIN | {"method": "lora", "checkpointing": "none"}
        return module_search(model, seq=docs_reader.SEQ, batch=2, trials=2, **knobs).folder

    return search


@pytest.fixture
def follow(runner, saved_run, tuning, tmp_path, monkeypatch):
    """Returns a function that runs a page's examples in order, at toy size and in the suite's workers."""
    read_command, read_tuning_keys = cli._request, leading.read_tuning_keys
    toys = {"search": docs_reader.toy_search, "plan": docs_reader.toy_plan}

    def read_toy_command(command, description, arguments):
        _, options = read_command(command, description, arguments)
        return toys[command](cli._pairs(options.settings, first_key="model")), options

    for module in ("search", "saved", "alternative_search"):
        monkeypatch.setattr(f"autofit.api.{module}.open_runners", lambda _: contextlib.nullcontext(runner))
    monkeypatch.setattr(cli, "_request", read_toy_command)
    for command, toy in toys.items():
        monkeypatch.setattr(f"autofit.api.{command}.request_from", toy)
    monkeypatch.setattr(leading, "read_tuning_keys", lambda given, on: read_tuning_keys({**given, "trials": 1}, on))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def follow_page(page):
        docs_reader.lay_out(tmp_path)
        session = docs_reader.Session()
        for example in examples_in(page):
            try:
                if not example.is_python and any(key in example.text for key in ONLY_PARSED):
                    command, *arguments = example.arguments
                    read_command(command, "", arguments)
                else:
                    docs_reader.run(example, session, saved_run)
            except Exception as error:
                error.add_note(f"In the example at {example.place}:\n{example.text}")
                raise

    return follow_page


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != KNOB_PAGE], ids=lambda page: page.name)
def test_a_pages_examples_run(page, follow):
    follow(page)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```\nautofit search model=mistral-7b sequence=8192\n```", "sequence is not a setting"),
        ("```\nautofit search model=mistral-7b seq=long\n```", "seq=long"),
        ("```\nautofit search model=mistral-7c seq=8192\n```", "not in the catalogue"),
        ("```\n$ autofit search model=mistral-7b seq=8k data=absent.jsonl\n```", "absent.jsonl"),
        ("```\nautofit search model=mistral-7b seq=8k \\\n  cluster=auto worker=2\n```", "worker is not a setting"),
        ("\n\n    autofit plan model=mistral-7b seq=8k gpu=h1000\n\nNext.", "h1000"),
        ("Run `autofit report` next.", "report is not a command"),
        ("```python\nautofit.tune_trainer(trainer, memry='1GiB')\n```", "memry is not a setting"),
        ("```\nautofit.optimize(trainer)\n```", "no attribute 'optimize'"),
        ("```python\nautofit.tune(network, args)\n```", "'network' is not defined"),
    ],
    ids=["key", "value", "model", "file", "only-parsed", "indented", "command", "keyword", "function", "variable"],
)
def test_a_wrong_example_fails(text, error, follow, tmp_path, capsys):
    page = tmp_path / "wrong.md"
    page.write_text(f"{text}\n")
    with pytest.raises(Exception, match=r"In the example at wrong\.md:\d") as raised:
        follow(page)
    assert error in f"{raised.value} {capsys.readouterr().err}"


@pytest.mark.slow
def test_the_example_knob_is_searched_once_it_is_added_as_the_page_says(tmp_path):
    shutil.copytree(ROOT / "autofit", tmp_path / "autofit")
    docs_reader.lay_out(tmp_path)
    lists = {"knobs": "declared.py", "techniques": "__init__.py"}
    for example in examples_in(KNOB_PAGE):
        if example.is_python:
            file = tmp_path / example.text.splitlines()[0].removeprefix("# ")
            file.write_text(example.text)
            listing = file.with_name(lists[file.parent.name])
            added = rf"from . import {file.stem}\n\1    {file.stem},\n)"
            listing.write_text(re.sub(r"(?s)(_FAMILIES = \(.*?)\)", added, listing.read_text(), count=1))
        else:
            command = [sys.executable, "-m", "autofit", *example.arguments, "device=cpu", "trials=1"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, done.stderr
    assert "frozen embeddings" in " ".join(done.stdout.split())
