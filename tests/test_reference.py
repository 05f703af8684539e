"""The reference tables and the keywords follow the declarations."""

import inspect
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
