"""The reference tables and the keywords follow the declarations, and the docs' links lead somewhere."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import autofit
from autofit.api.keywords import takes

ROOT = Path(__file__).resolve().parent.parent
FILES = runpy.run_path(str(ROOT / "scripts/reference"))["FILES"]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_what_is_generated_is_up_to_date(file):
    assert file.read_text() == FILES[file](), "Run scripts/reference."


def test_listed_keywords_show_in_the_signature_and_leave_calls_as_they_were():
    @takes(["seq"])
    def search(model, **settings):
        return settings

    assert str(inspect.signature(search)) == "(model, *, seq=None, **settings: object)"
    assert search("tiny", batch=4) == {"batch": 4}


def test_the_public_functions_show_the_keywords_that_they_take():
    def keywords(function):
        return set(inspect.signature(function).parameters)

    assert {"seq", "memory", "lora_r", "attention"} <= keywords(autofit.search) & keywords(autofit.plan)
    assert {"train_dataset", "memory", "optim"} <= keywords(autofit.tune)
    assert keywords(autofit.tune_trainer) & {"train_dataset", "lora_r", "memory"} == {"memory"}


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
