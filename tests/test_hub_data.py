"""Data and tokenizers that are named by hub id, against a stand-in for the hub."""

import json
import os
import subprocess
import sys

import pytest
import stand_in_hub
import tiny

from autofit.spec.lengths import DataFacts, Lengths
from autofit.spec.settings import Settings, resolve_workload


def rows(*lengths):
    return "".join(json.dumps({"input_ids": [9] * length}) + "\n" for length in lengths).encode()


def subset(name, *splits):
    return {"config_name": name, "data_files": [{"split": each, "path": f"{name}/{each}.jsonl"} for each in splits]}


CARD = json.dumps([subset("en", "train", "test", "validation"), subset("fr", "train")])
REPOSITORIES = {
    "org/languages": {"README.md": f"---\nconfigs: {CARD}\n---\n".encode(), "fr/train.jsonl": rows(7)}
    | {"en/train.jsonl": rows(3, 4), "en/validation.jsonl": rows(5), "en/test.jsonl": rows(6)},
    "org/plain": {"train.jsonl": rows(8, 9, 10)},
    "org/broken": {"train.jsonl": rows(8) + b'{"input_ids": [9,\n'},
}
ONLY_THE_STAND_IN = """
import json, sys

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"{arguments[0]} is not the stand-in")

sys.addaudithook(only_loopback)
given = json.loads(sys.argv[1])
"""
NO_VIEWER = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # The data set viewer has a host of its own.
"""


@pytest.fixture
def hub():
    with stand_in_hub.serving(REPOSITORIES) as server:
        yield server


def answer(hub, tmp_path, script, given):
    """In a new process, since the libraries read HF_ENDPOINT as they are imported."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, "-c", ONLY_THE_STAND_IN + script, json.dumps(given)]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_subsets_splits_and_missing_sets(hub, tmp_path):
    script = """
from autofit.api.scanning import with_data
from autofit.errors import BadInput
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload

def longest(keys):
    try:
        workload, _ = with_data(Workload(model="tiny", seq=32, task="causal-lm"), Settings(**keys))
    except BadInput as error:
        return str(error)
    return str([facts.inputs.longest for facts in (workload.data, workload.eval_data) if facts])

print(json.dumps(list(map(longest, given))))
"""
    languages = {"data": "org/languages"}
    cases = [
        (languages | {"subset": "en", "eval_data": "org/languages"}, "[4, 5]"),
        (languages | {"subset": "en", "split": "test"}, "[6]"),
        (languages | {"subset": "fr", "eval_data": "org/plain"}, "[7, 10]"),
        (languages | {"subset": "fr", "eval_data": "org/languages"}, "which data= trains on"),
        (languages, "['en', 'fr']). Choose one with subset="),
        (languages | {"subset": "de"}, "['en', 'fr']). Choose one with subset="),
        (languages | {"subset": "fr", "split": "test"}, "has no split test. Use split=train."),
        ({"data": "org/absent"}, "doesn't exist on the Hub"),
        ({"data": "org/broken"}, "org/broken"),
    ]
    found = answer(hub, tmp_path, NO_VIEWER + script, [keys for keys, _ in cases])
    assert [(wanted, got) for (_, wanted), got in zip(cases, found, strict=True) if wanted not in got] == []


def test_a_catalogue_model_with_no_tokenizer_fails_before_any_slow_import_or_retry(hub, tmp_path):
    (tmp_path / "rows.txt").write_text("w1 w2\n")
    script = """
import contextlib, io
from autofit.cli import main

with contextlib.redirect_stderr(said := io.StringIO()):
    statuses = [main([command, *given]) for command in ("plan", "search")]
print(json.dumps([statuses, said.getvalue(), sorted({"torch", "transformers"} & set(sys.modules))]))
"""
    statuses, said, imported = answer(hub, tmp_path, script, ["model=mistral-7b", "seq=32", "data=rows.txt"])
    assert (statuses, imported, sum("/resolve/" in path for path in hub.requests)) == ([2, 2], [], 2)
    assert said.count("could not be loaded") == said.count("tokenizer=") == 2


@pytest.mark.slow
def test_a_worker_weighs_a_hub_set_although_it_is_offline(runner, tmp_path):
    workload = runner.probe(resolve_workload(Settings(model=str(tiny.folder(tmp_path)), seq=1024))).workload
    lengths = Lengths(median=1000, p95=1000, longest=1000)
    facts = DataFacts(source="org/plain", rows=2000, inputs=lengths, tokens_per_row=1000)
    held = runner.call("autofit.worker.data_memory:data_bytes", workload.model_copy(update={"data": facts}))
    assert held > 2000 * 1000 * (4 + 4)  # The ids and the labels.
