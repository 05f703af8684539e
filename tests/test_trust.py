"""A saved run executes only code that its reader trusts, or has run before. The code here leaves a marker file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import autofit
from autofit.cli import main
from autofit.data.tokenizer import load_tokenizer

FIXTURE = Path(__file__).parent / "fixtures" / "format-1" / "result.json"
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from .marking import MARKED

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config

class Tokenizer(PreTrainedTokenizerFast):
    pass
"""


def save(folder, knobs=(), **workload):
    saved = json.loads(FIXTURE.read_text(encoding="utf-8"))
    saved["workload"] |= {"seq": 16, "effective_batch": 1, "config": tiny.config()} | workload
    saved["best"]["knobs"] = tiny.ONE_CANDIDATE | dict(knobs)
    (folder / "result.json").write_text(json.dumps(saved))
    return str(folder)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    # Workers inherit sys.path, where transformers may have put its usual cache during an earlier test.
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not Path(each, "transformers_modules").is_dir()])
    return tmp_path / "marker"


@pytest.fixture
def run(tmp_path, marker):
    model = tmp_path / "model"
    tiny.tokenizer().save_pretrained(model)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoModelForMaskedLM": "unused.Model"}
    config = tiny.config() | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(CODE)
    (model / "marking.py").write_text(f"MARKED = open({str(marker)!r}, 'w').close()\n")
    return save(tmp_path, location=str(model), trust_remote_code=True, config=config)


def test_check_refuses_code_that_has_not_run_here_and_the_run_still_reads(run, marker, capsys):
    assert main(["check", run]) == 2
    assert "own.py" in (said := capsys.readouterr().err) and "trust_remote_code=true" in said
    assert main(["show", run]) == main(["export", run, "to=script"]) == 0
    result = autofit.load(run)
    assert result.plot().data and result.workload == autofit.load(run, trust_remote_code=True).workload
    with pytest.raises(autofit.AutofitError, match="has not run on this machine"):
        load_tokenizer(result.workload)
    assert not marker.exists()


@pytest.mark.slow
def test_code_that_check_was_told_to_trust_needs_no_trust_again_until_it_changes(run, marker, capsys):
    assert main(["check", run, "trust_remote_code=true"]) == 0 and marker.exists()
    marker.unlink()
    assert main(["check", run]) == 0 and marker.exists()
    marker.unlink()
    with Path(run, "model", "marking.py").open("a") as imported:
        imported.write("CHANGED = True\n")
    assert main(["check", run]) == 2 and not marker.exists()
    assert "marking.py" in capsys.readouterr().err


def test_a_tokenizer_with_code_of_its_own_is_refused(run, marker):
    model = tiny.folder(Path(run, "model").parent)
    (model / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}))
    (model / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    with pytest.raises(autofit.AutofitError, match="has not run on this machine"):
        load_tokenizer(autofit.load(save(Path(run), location=str(model), trust_remote_code=True)).workload)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("knobs", "saved", "on_disk"),
    [
        ({"attention": "org/repo"}, {}, {}),
        ({}, {"attn_implementation": "org/repo"}, {}),
        ({}, {"text_config": {"experts_implementation": "org/repo"}}, {}),
        ({}, {}, {"attn_implementation": {"": "org/repo"}}),
    ],
)
def test_a_hub_kernel_is_refused_wherever_it_is_named(knobs, saved, on_disk, tmp_path, capsys):
    model = tiny.folder(tmp_path, **on_disk)
    assert main(["check", save(tmp_path, knobs, location=str(model), weights="real", config=tiny.config(**saved))]) == 2
    assert "names the kernel" in capsys.readouterr().err


@pytest.mark.slow
def test_a_loaded_run_builds_its_model_only_from_code_that_has_run_here(run, marker):
    script = """
import os, sys, pytest, transformers, autofit
run, marker = sys.argv[1:]
for build in (autofit.load(run).model, autofit.load(run).trainer):
    with pytest.raises(autofit.AutofitError, match="trust_remote_code=True"):
        build(weights="random")
assert not os.path.exists(marker)
assert type(autofit.load(run, trust_remote_code=True).model(weights="random")).__name__ == "Model"
assert type(autofit.load(run).trainer(weights="random").model).__name__ == "Model"
"""
    done = subprocess.run([sys.executable, "-c", script, run, marker], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
