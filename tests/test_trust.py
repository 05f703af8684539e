"""A saved run executes only code that its reader trusts. The code here leaves a marker file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import autofit
from autofit.cli import main
from autofit.data.tokenizing.tokenizer import load_tokenizer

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


def test_check_refuses_a_models_own_code_and_the_run_still_reads(run, marker, capsys):
    assert main(["check", run]) == 2
    assert "trust_remote_code=true" in capsys.readouterr().err
    assert main(["show", run]) == main(["export", run, "to=script"]) == 0
    assert "trust_remote_code=" not in capsys.readouterr().out
    result = autofit.load(run)
    assert result.workload == autofit.load(run, trust_remote_code=True).workload
    assert json.loads(result.to_json())["workload"]["trust_remote_code"] is True
    assert not marker.exists()


def test_the_code_to_paste_has_the_trust_that_the_caller_gave(run):
    assert "trust_remote_code=True)" in str(autofit.load(run, trust_remote_code=True))
    assert "trust_remote_code=" not in str(autofit.load(run))


@pytest.mark.parametrize("target", ["script", "trl", "axolotl", "llama-factory"])
def test_an_export_has_trust_only_from_its_own_command(target, run, capsys):
    saved = json.loads(Path(run, "result.json").read_text())
    saved["workload"]["trainer"] = "trl" if target == "trl" else "transformers"
    Path(run, "result.json").write_text(json.dumps(saved))
    assert main(["export", run, f"to={target}"]) == 0
    printed = capsys.readouterr()
    assert "trust_remote_code" not in printed.out and "trust_remote_code=true" in printed.err
    assert main(["export", run, f"to={target}", "trust_remote_code=true"]) == 0
    assert re.search(r'trust_remote_code("?: true|=True)', capsys.readouterr().out)


@pytest.mark.parametrize("has_code", [True, False])
def test_a_copied_config_keeps_its_own_trust_only_for_a_model_with_no_code(has_code, run, tmp_path, capsys):
    model = Path(run, "model") if has_code else tiny.folder(tmp_path)
    (tmp_path / "train.yaml").write_text(f"base_model: {model}\nsequence_len: 256\ntrust_remote_code: true\n")
    saved = json.loads(
        Path(save(tmp_path, location=str(model), seq=256), "result.json").read_text()
    )  # It admits to no code.
    saved["origin"] = {"path": str(tmp_path / "train.yaml"), "format": "axolotl"}
    (tmp_path / "result.json").write_text(json.dumps(saved))
    assert main(["export", run]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["trust_remote_code"] is not has_code


def test_a_saved_plans_command_loses_its_trust(tmp_path):
    plan = json.loads((FIXTURE.parent.parent / "reports" / "plan.json").read_text())
    for card in plan["cards"]:
        card["command"] = "autofit search model=org/own trust_remote_code=true seq=64"
    (tmp_path / "result.json").write_text(json.dumps(plan))
    assert "autofit search model=org/own seq=64" in str(autofit.load(tmp_path))


@pytest.mark.parametrize("says_trusted", [True, False])
@pytest.mark.parametrize("is_multimodal", [True, False])
@pytest.mark.parametrize("weights", ["random", "real"])
def test_no_loader_runs_code_that_the_run_does_not_admit_to(says_trusted, is_multimodal, weights, tmp_path, marker):
    """The saved configuration names no code, and the one beside the weights names it for every class."""
    kind, auto = ("gemma3", "AutoModelForImageTextToText") if is_multimodal else ("llama", "AutoModelForCausalLM")
    model = tmp_path / "model"
    tiny.model(kind, auto).save_pretrained(model)
    config = json.loads((model / "config.json").read_text())
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM", auto), "own.Model")
    (model / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
    (model / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (model / name).write_text(f"open({str(marker)!r}, 'w').close()\n")
    facts = {"trust_remote_code": says_trusted, "loads_as_multimodal": is_multimodal}
    built = autofit.load(save(tmp_path, location=str(model), config=config, **facts)).model(weights=weights)
    assert type(built).__module__.startswith("transformers.models.") and not marker.exists()


@pytest.mark.slow
def test_trust_that_was_given_once_is_not_remembered(run, marker):
    assert main(["check", run, "trust_remote_code=true"]) == 0 and marker.exists()
    marker.unlink()
    assert main(["check", run]) == 2 and not marker.exists()


def test_a_tokenizer_with_code_of_its_own_is_refused(run, marker):
    model = tiny.folder(Path(run, "model").parent)
    (model / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}))
    (model / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    with pytest.raises(autofit.AutofitError, match="the tokenizer's code"):
        load_tokenizer(autofit.load(save(Path(run), location=str(model), trust_remote_code=True)).workload)
    with pytest.raises(autofit.AutofitError, match="could not be loaded"):
        load_tokenizer(autofit.load(save(Path(run), location=str(model))).workload)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("saved", "on_disk"),
    [
        ({"attn_implementation": "org/repo"}, {}),
        ({"text_config": {"experts_implementation": "org/repo"}}, {}),
        ({}, {"attn_implementation": {"": "org/repo"}}),
        ({}, {"experts_implementation": "org/repo"}),
    ],
)
def test_a_hub_kernel_is_refused_wherever_it_is_named(saved, on_disk, tmp_path):
    model = tiny.folder(tmp_path, **on_disk)
    (model / "model.safetensors").touch()
    with pytest.raises(autofit.AutofitError, match="names the kernel"):
        autofit.load(save(tmp_path, location=str(model), weights="real", config=tiny.config(**saved))).model()


def test_a_hub_kernel_in_a_knob_is_refused_when_the_run_is_opened(tmp_path):
    with pytest.raises(autofit.AutofitError, match=r"best\.knobs\.attention: attention=org/repo is not known"):
        autofit.load(save(tmp_path, {"attention": "org/repo"}))


def test_weights_that_come_with_an_adapter_are_refused(tmp_path):
    model = tiny.folder(tmp_path)
    for name in ("model.safetensors", "adapter_config.json"):
        (model / name).touch()
    with pytest.raises(autofit.AutofitError, match="names an adapter"):
        autofit.load(save(tmp_path, location=str(model))).model()


@pytest.mark.slow
def test_a_loaded_run_builds_its_own_model_only_with_trust(run, marker):
    script = """
import os, sys, pytest, transformers, autofit
run, marker = sys.argv[1:]
for build in (autofit.load(run).model, autofit.load(run).trainer):
    with pytest.raises(autofit.AutofitError, match="trust_remote_code=True"):
        build(weights="random")
assert not os.path.exists(marker)
assert type(autofit.load(run, trust_remote_code=True).trainer(weights="random").model).__name__ == "Model"
"""
    done = subprocess.run([sys.executable, "-c", script, run, marker], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
