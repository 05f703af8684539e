"""A password or a token in a URL is neither saved nor printed. Every secret here is made up, and no host exists."""

import json
from pathlib import Path

import pytest
import tiny
import yaml
from config_files import AXOLOTL, LLAMA_FACTORY, SAVED, TRL, export, request_for

import autofit
from autofit.cli import main
from autofit.safe_text import without_secrets
from autofit.spec.source import find_model

URL = "https://reader:MADEUP1@data.invalid/train.jsonl?token=MADEUP2"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    tiny.folder(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (URL, "https://***@data.invalid/train.jsonl?***"),
        (f"Cannot read {URL}, sorry.", "Cannot read https://***@data.invalid/train.jsonl?***, sorry."),
        ("https://MADEUP@data.invalid/a", "https://***@data.invalid/a"),
        ("https://me@work.invalid:MADE@UP@data.invalid:8080/a", "https://***@data.invalid:8080/a"),
        ("s3://KEY:MADE/U?P@bucket/a", "s3://***@bucket/a"),
        ("https://data.invalid:8080/a?user=a@b.invalid&X-Amz-Signature=MADEUP", "https://data.invalid:8080/a?***"),
        ("https://data.invalid/a#access_token=MADEUP", "https://data.invalid/a#***"),
        ("zip://a.jsonl::https://me:MADEUP@data.invalid/a.zip", "zip://a.jsonl::https://***@data.invalid/a.zip"),
        ("/home/me/https:/me:MADEUP@data.invalid/a", "/home/me/https:/***@data.invalid/a"),
        ("hf://datasets/org/set@main/train.jsonl", "hf://datasets/org/set@main/train.jsonl"),
        ("Is it at ray://head.invalid:10001?", "Is it at ray://head.invalid:10001?"),
        ("/data/what?/me@home#1", "/data/what?/me@home#1"),
    ],
)
def test_the_login_and_the_query_of_a_url_are_hidden_and_the_rest_stays(text, shown):
    assert without_secrets(text) == without_secrets(shown) == shown


@pytest.mark.parametrize(
    "words",
    [
        ["search", "model=tiny-llama", "seq=8", f"data={URL}"],
        ["search", "model=tiny-llama", "seq=8", f"eval_data=https://reader:MADEUP{'x' * 300}@data.invalid/a"],
        ["search", "model=tiny-llama", "seq=8", f"tokenizer={URL}"],
        ["search", f"model={URL}", "seq=8"],
        ["search", f"from_config={URL}"],
        ["search", "model=tiny-llama", "seq=8", URL],
        ["search", f"https://reader:MADEUP{'x' * 300}@data.invalid/a"],
        ["show", URL],
        [URL],
    ],
)
def test_an_error_does_not_echo_a_secret(words, capsys):
    assert main(words) == 2
    said = capsys.readouterr().err
    assert "data.invalid" in said and "MADEUP" not in said


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.yaml", f"{AXOLOTL}sequence_len: 32\ndatasets:\n  - path: {URL}\n    type: alpaca\n"),
        ("train.yaml", f"{LLAMA_FACTORY}dataset: {URL}\n"),
        ("train.yaml", f"{TRL}max_length: 32\ndataset_name: {URL}\n"),
        ("train.json", json.dumps({"model_name_or_path": "tiny-llama", "max_length": 32, "dataset_name": URL})),
    ],
    ids=["axolotl", "llama-factory", "trl", "one-line-of-json"],
)
def test_a_configs_url_is_in_its_export_and_nowhere_else(name, text, capsys):
    request = request_for(text, name)
    printed = "".join(capsys.readouterr())
    written, said = export(capsys, request, micro_batch=1)
    assert URL in written and yaml.safe_load(written)
    assert main(["show", "run"]) == 0
    printed += said + "".join(capsys.readouterr())
    saved = "".join(file.read_text(encoding="utf-8") for file in Path("run").iterdir())
    assert "data.invalid" in saved and "MADEUP" not in printed + saved


def test_a_url_in_a_models_config_is_saved_without_its_secrets(tmp_path):
    config = find_model(str(tiny.folder(tmp_path, _name_or_path=URL)), None).config
    assert config["_name_or_path"] == "https://***@data.invalid/train.jsonl?***"


def test_a_secret_that_an_earlier_release_saved_is_not_shown(tmp_path):
    saved = json.loads((SAVED / "result.json").read_text()) | {"notes": [f"Full-length rows stand in for {URL}."]}
    (tmp_path / "result.json").write_text(json.dumps(saved))
    result = autofit.load(tmp_path)
    assert "data.invalid" in str(result) and "MADEUP" not in str(result) + result.to_json()
