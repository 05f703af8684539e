"""An export trains on what was searched. TRL itself reads each file, and its labels are compared with ones by hand."""

import importlib
import json
from pathlib import Path
from unittest import mock

import config_files
import pytest
import tiny
import yaml
from config_files import AXOLOTL, CPU, LLAMA_FACTORY, TRL, request_for, saved_run

from autofit.api.requests import request_from
from autofit.api.scanning import with_data
from autofit.cli import main
from autofit.spec.settings import resolve_workload

pytestmark = pytest.mark.slow

TRL_ON_CPU = TRL + "bf16: false\nuse_cpu: true\nmax_length: 32\noutput_dir: out\nmax_steps: 1\n"
OWN_DATA = "datasets:\n  - path: json\n    data_files: rows.jsonl\n"
MARKED = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s> "
    "{% endgeneration %}{% else %}{{ m.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = {"messages": [turn("user", "w1"), turn("assistant", "w2")]}
WEIGHED = {"messages": [turn("user", "w1"), turn("assistant", "w2", weight=0), *CHAT["messages"]]}


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    tiny.model(num_hidden_layers=1).save_pretrained("tiny-llama")
    tiny.tokenizer().save_pretrained("tiny-llama")


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def scanned(request):
    workload = resolve_workload(request.settings)
    workload = workload.model_copy(update={"task": workload.trainer_kind.task or "causal-lm"})
    return dict(with_data(workload, request.settings)[0])


def run_on(rows, **given):
    """A run that began from no file, and read these rows."""
    request = request_from({"model": "tiny-llama", "seq": 64, "batch": 8, "data": write_rows(rows)} | given)
    knobs = {"precompute_ref_log_probs": False} if given.get("objective") == "dpo" else {}
    return saved_run(scanned(request), **knobs)


def run_from(text, **given):
    request = request_for(text, device=CPU, **given)
    return config_files.run_of(request, workload=scanned(request), on_a_gpu=False)


def exported(run, *words):
    assert main(["export", run, "out=tuned.yaml", *words]) == 0
    return yaml.safe_load(Path("tuned.yaml").read_text())


def learned(row):
    """The row's words, with a dash for each that is not learned."""
    words = tiny.tokenizer().convert_ids_to_tokens(row["input_ids"])
    return " ".join("-" if label == -100 else word for word, label in zip(words, row["labels"], strict=True))


def trained_by_trl():
    """Run the script of `trl sft` on the export, and return the rows that it trained on."""
    import trl

    script, trainers, train = importlib.import_module("trl.scripts.sft"), [], trl.SFTTrainer.train

    def noting(trainer, **options):
        trainers.append(trainer)
        return train(trainer, **options)

    parsed = script.make_parser().parse_args_and_config(["--config", "tuned.yaml", "--max_steps", "1"])
    with mock.patch.object(trl.SFTTrainer, "train", noting):
        script.main(*parsed)
    assert trainers[0].state.global_step == 1
    return trainers[0].train_dataset


@pytest.mark.parametrize(
    ("last_row", "given", "expected", "is_named"),
    [
        (CHAT, {}, "user w1 </s> assistant w2 </s>", True),
        (CHAT, {"assistant_only": True}, "- - - - w2 </s>", False),
        (CHAT | {"system": "w9"}, {}, "system w9 </s> user w1 </s> assistant w2 </s>", False),
        (WEIGHED, {}, "user w1 </s> assistant - - user w1 </s> assistant w2 </s>", False),
    ],
)
def test_trl_learns_what_the_search_did_even_of_a_last_row(last_row, given, expected, is_named):
    written = exported(run_on([CHAT] * 30 + [last_row], trainer="trl", **given), "to=trl")
    rows = trained_by_trl()
    assert len(rows) == 31 and learned(rows[30]) == expected
    assert written["datasets"][0]["data_files"][0].endswith("rows.jsonl") == is_named


def test_a_template_that_marks_turns_lets_trl_mask_the_data_itself():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = MARKED
    tokenizer.save_pretrained("tiny-llama")
    written = exported(run_on([CHAT] * 8, trainer="trl", assistant_only=True), "to=trl")
    assert written["assistant_only_loss"] is True and not Path("tuned-rows").exists()
    assert learned(trained_by_trl()[0]) == "- - - - w2 </s>"


def test_columns_reach_trl_from_a_files_own_data():
    write_rows([{"ask": "w1 ", "say": "w2 "}] * 8)
    exported(run_from(TRL_ON_CPU + OWN_DATA, columns="prompt:ask,completion:say"))
    assert learned(trained_by_trl()[0]) == "- w2 </s>"


def test_a_file_whose_text_column_trl_would_learn_keeps_it():
    write_rows([{"text": "w5 ", "instruction": "w1 ", "output": "w2 "}] * 8)
    assert exported(run_from(TRL_ON_CPU + OWN_DATA))["datasets"] == yaml.safe_load(OWN_DATA)["datasets"]


@pytest.mark.parametrize(
    "text",
    [
        TRL_ON_CPU + "datasets:\n  - path: org/one\n  - path: org/two\n",
        TRL_ON_CPU + "dataset_name: org/one\ndataset_train_split: train_sft\n",
        AXOLOTL + "bf16: false\ndatasets:\n  - {path: org/one, type: chat_template}\n",
        LLAMA_FACTORY + "dataset: one,two\n",
    ],
)
def test_a_sample_never_replaces_a_files_data_sets(text):
    written = exported(run_from(text, data=write_rows([CHAT] * 4, "sample.jsonl")))
    assert yaml.safe_load(text).items() <= written.items() and "sample" not in json.dumps(written)


def test_axolotl_and_llama_factory_get_the_labels_or_the_key_that_makes_them(capsys):
    import datasets

    plain = exported(run_on([CHAT] * 4), "to=axolotl")
    assert plain["datasets"][0]["type"] == "chat_template" and plain["train_on_inputs"] is True
    run = run_on([WEIGHED] * 4, assistant_only=True)
    axolotl, factory = (exported(run, f"to={name}", "overwrite=true") for name in ("axolotl", "llama-factory"))
    assert axolotl["datasets"] == [{"path": factory["tokenized_path"]}]
    rows = datasets.load_from_disk(factory["tokenized_path"])  # As both of them do.
    assert learned(rows[3]) == "- - - - - - - - - - w2 </s>" and rows[3]["attention_mask"] == [1] * 12


def test_what_cannot_be_carried_is_refused_with_what_to_type(capsys):
    def refusal(run, *words):
        capsys.readouterr()
        assert main(["export", run, *words]) == 2
        error = " ".join(capsys.readouterr().err.split())
        assert "settings_only=true" not in error or main(["export", run, words[0], "settings_only=true"]) == 0
        return error

    assert "Add out=" in refusal(run_on([WEIGHED] * 4, trainer="trl"), "to=trl")
    assert "assistant's turns alone" in refusal(run_on([CHAT] * 4, assistant_only=True), "to=json")
    pair = {"prompt": "w1 ", "chosen": "w2 ", "rejected": "w3 "}
    assert exported(run_on([pair] * 4, objective="dpo"), "to=trl")["datasets"][0]["path"] == "json"
    with_system = run_on([pair | {"system": "w9"}] * 4, objective="dpo")
    assert "prompt, chosen and rejected" in refusal(with_system, "to=trl", "out=other.yaml")

    run = run_on([WEIGHED] * 4, trainer="trl")
    Path("other-rows").mkdir()
    Path("other-rows/mine.txt").write_text("mine")
    assert "in the way" in refusal(run, "to=trl", "out=other.yaml", "overwrite=true")
    Path("rows.jsonl").unlink()
    assert "does not exist any more" in refusal(run, "to=trl", "out=third.yaml")
    assert Path("other-rows/mine.txt").exists() and not Path("other.yaml").exists()
