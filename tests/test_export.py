"""From a user's file, through a real search, to an export that trains."""

import ast
import contextlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import config_files
import exported
import pytest
import tiny
import yaml
from config_files import AXOLOTL, LLAMA_FACTORY, SAVED, TRL, narrowed, request_for, saved_run
from tiny import MIB

from autofit.api.requests import request_from
from autofit.api.search import search_in
from autofit.cli import main
from autofit.errors import NothingFits
from autofit.records.file import read_run
from autofit.spec.settings import resolve_workload


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def search_from(runner):
    def run(**given):
        request = request_from({"device": "cpu", "out": "run"} | given)
        return search_in(runner, request, resolve_workload(request.settings), time.monotonic())

    return run


@pytest.fixture
def export(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["export", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.out, printed.err

    return run


CASE_1 = """\
# Mixtral, as it ran before the upgrade.
base_model: tiny-mixtral
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_dropout: 0.0
lora_target_linear: true

sequence_len: 64
sample_packing: true
micro_batch_size: 4  # the most that fitted
gradient_accumulation_steps: 2
optimizer: adamw_bnb_8bit
learning_rate: 2e-4
bf16: true
gradient_checkpointing: true
wandb_project:
hub_token: hush
"""


@pytest.mark.slow
def test_case_1_comes_back_changed_in_the_tuned_keys_alone(search_from, export, tmp_path):
    tiny.folder(tmp_path, "mixtral", num_hidden_layers=2)
    path = config_files.write(CASE_1, "mixtral.yml")
    result = search_from(from_config=path, checkpointing="reentrant,non-reentrant", micro_batch="1,4", trials=2)
    first, winner = result.trials[0].candidate, result.best.candidate
    assert (first.method, first.micro_batch, first.accumulation, first.checkpointing) == (
        "qlora",
        4,
        2,
        "non-reentrant",
    )
    assert {(t.knobs["optim"], t.knobs["autocast"]) for t in result.trials} == {("adamw_bnb_8bit", "bf16")}
    assert not any(b"hush" in file.read_bytes() for file in result.folder.iterdir() if file.is_file())

    text, remarks = export("run", "to=axolotl")
    expected = CASE_1.replace("size: 4", f"size: {winner.micro_batch}").replace(
        "steps: 2", f"steps: {8 // winner.micro_batch}"
    )
    mode = f"gradient_checkpointing_kwargs: {{use_reentrant: {str(winner.checkpointing == 'reentrant').lower()}}}"
    assert text == f"{expected}{mode}\n"
    assert f"\n+{mode}\n" in remarks and "packed rows need a mask" in remarks and "hush" not in remarks

    assert "add overwrite=true" in export("run", f"out={path}", status=2)[1]
    assert Path(path).read_text() == CASE_1
    export("run", f"out={path}", "overwrite=true")
    assert Path(path).read_text() == text and "already has the winner's settings" in export("run")[1]


def model_with_weights(parent):
    tiny.model(**tiny.DEEP).save_pretrained(parent / "tiny-llama")
    tiny.tokenizer().save_pretrained(parent / "tiny-llama")
    return parent / "tiny-llama"


@pytest.mark.slow
def test_the_script_and_the_json_train_under_a_cap_that_the_users_file_does_not_fit(
    search_from, export, elsewhere, tmp_path
):
    model, cap = model_with_weights(tmp_path), 90 * MIB
    own = {"output_dir": "out", "use_cpu": True, "per_device_train_batch_size": 4, "save_strategy": "no"}
    path = config_files.write(json.dumps(own, indent=2), "args.json")
    result = search_from(from_config=path, model=model, seq=256, memory=cap, trials=2, out="a \"run\"\n'''")
    assert result.trials[0].ran_out and "Before  micro-batch 4, no accumulation" in str(result)
    export(result.folder, "to=script", "out=train.py")
    export(result.folder, "to=json", "out=tuned.json")
    for rows, peak in (
        elsewhere(exported.run_script, cap, tmp_path / "train.py"),
        elsewhere(exported.run_json, cap, tmp_path / "tuned.json", model, 256),
    ):
        assert len(rows) >= 2 and set(rows) == {4} and peak <= cap
    assert (tmp_path / "trained" / "model.safetensors").is_file()


@pytest.mark.slow
def test_the_trl_file_trains_under_the_cap_through_trls_command_line(search_from, export, elsewhere, tmp_path):
    model_with_weights(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps({"text": tiny.words(300, n)}) + "\n" for n in range(8)))
    text = TRL + "datasets:\n  - path: json\n    data_files: rows.jsonl\nmax_length: 256\nuse_peft: true\nbf16: false\n"
    text += "gradient_checkpointing: false\nuse_cpu: true\nmax_steps: 2\noutput_dir: out\n"
    cap = 100 * MIB
    result = search_from(from_config=config_files.write(text), memory=cap, trials=2)
    assert result.trials[0].ran_out and result.workload.data.rows == 8
    export("run", "out=tuned.yaml")
    rows, peak = elsewhere(exported.run_trl, cap, tmp_path / "tuned.yaml")
    assert rows == [8, 8] and peak <= cap and (tmp_path / "out" / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("target", ["json", "trl", "axolotl", "llama-factory"])
@pytest.mark.slow
def test_a_winner_that_the_target_cannot_say_is_refused_with_a_search_that_it_can(
    target, search_from, export, tmp_path
):
    model = tiny.folder(tmp_path, num_hidden_layers=8)
    run = saved_run(
        {"location": str(model), "seq": 16, "effective_batch": 1}, name="lisa", method="lisa", lisa_layers=2
    )
    text, error = export(run, f"to={target}", "out=tuned", status=2)
    assert "method=lisa" in error and ("every drawn layer" in error) == (target == "axolotl")
    assert not text and not Path("tuned").exists()
    command = shlex.split(error.splitlines()[-1])
    assert command[:2] == ["autofit", "search"]
    search_from(**dict(word.split("=", 1) for word in command[2:]), trials=1)
    assert yaml.safe_load(export("run", f"to={target}")[0])["gradient_accumulation_steps"] == 1


def test_a_run_of_the_first_format_is_exported_as_a_script(export):
    text, _ = export(SAVED)
    assert "method=lisa" in text and repr(str(SAVED)) in text and ast.parse(text)


QLORA = {"method": "qlora", "dtype": "bf16", "autocast": "bf16", "adapter_dtype": "fp32", "upcast": False}
QLORA |= {"double_quant": False, "checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}
IN_BF16 = {"config": tiny.config(dtype="bfloat16"), "lora_targets": ("q_proj", "v_proj"), "lora_dropout": 1e-5}


@pytest.mark.parametrize(
    ("target", "key", "value"),
    [
        ("trl", "assistant_only_loss", True),
        ("axolotl", "train_on_inputs", False),
        ("llama-factory", "train_on_prompt", False),
    ],
)
def test_assistant_only_becomes_the_frameworks_own_key(target, key, value, export):
    run = saved_run({"assistant_only": True, "trainer": "trl" if target == "trl" else "transformers"})
    assert yaml.safe_load(export(run, f"to={target}")[0])[key] is value


def test_a_new_trl_file_starts_as_many_processes_as_were_measured(export):
    assert yaml.safe_load(export(saved_run({"trainer": "trl"}, on_a_gpu=True), "to=trl")[0])["nproc_per_node"] == 1


def test_new_files_overrule_each_frameworks_contrary_defaults(export):
    run = saved_run(IN_BF16, **QLORA)
    axolotl, factory = (yaml.safe_load(export(run, f"to={name}")[0]) for name in ("axolotl", "llama-factory"))
    assert (axolotl["adapter"], axolotl["load_in_4bit"], axolotl["lora_dropout"]) == ("qlora", True, 1e-5)
    assert axolotl["bnb_config_kwargs"] == {"bnb_4bit_use_double_quant": False}
    assert axolotl["gradient_checkpointing_kwargs"] == {"use_reentrant": False}
    assert (factory["use_reentrant_gc"], factory["double_quantization"]) == (False, False)
    assert (factory["lora_rank"], factory["lora_target"], factory["quantization_bit"]) == (16, "q_proj,v_proj", 4)
    plain = saved_run()
    assert yaml.safe_load(export(plain, "to=axolotl")[0])["bf16"] is False
    assert yaml.safe_load(export(plain, "to=llama-factory")[0])["disable_gradient_checkpointing"] is True


@pytest.mark.parametrize(
    ("target", "knobs", "named"),
    [
        ("axolotl", {"autocast": "bf16"}, "dtype=fp32"),
        ("llama-factory", QLORA, "dtype=bf16"),  # It would load this model as it was saved, in fp32.
        ("json", QLORA, "method=qlora"),
    ],
)
def test_a_pinned_method_or_precision_is_never_changed_to_what_the_target_can_say(target, knobs, named, export):
    assert named in export(saved_run(**knobs), f"to={target}", status=2)[1].splitlines()[0]


SOME_LAYERS = {"checkpointing": "reentrant", "checkpoint_layers": 5, "offload": False}
LORA_IN_BF16 = {"method": "lora", "dtype": "bf16", "adapter_dtype": "bf16"}
PRECISIONS = {"dtype": ("fp32", "bf16"), "autocast": ("none", "bf16"), "adapter_dtype": ("fp32", "bf16")}


@pytest.mark.parametrize(
    ("to", "knobs", "searched", "expected"),
    [
        ("json", {"loss": "chunked"}, {}, {"loss": ("standard",)}),
        ("json", SOME_LAYERS, {"checkpoint_layers": ("all", 5, 4)}, {"checkpoint_layers": ("all", 4)}),
        ("axolotl", SOME_LAYERS, {}, {"checkpoint_layers": ("all",)}),
        ("json", {"dtype": "bf16"}, PRECISIONS, {"dtype": ("fp32",)}),  # A script loads it as it was saved.
        ("json", LORA_IN_BF16, PRECISIONS | {"method": ("full", "lora")}, {"method": ("full",)}),
        ("json", LORA_IN_BF16, PRECISIONS, {"method": ("lora",), "adapter_dtype": ("fp32",)}),
        ("axolotl", LORA_IN_BF16, PRECISIONS, {"dtype": ("bf16",), "autocast": ("bf16",)}),
        ("trl", {"method": "lisa", "lisa_layers": 2}, {"method": ("lisa", "full")}, {"method": ("full",)}),
    ],
)
def test_in_place_of_a_winner_the_nearest_settings_that_the_target_can_say_are_measured(to, knobs, searched, expected):
    _, target = narrowed(saved_run(searched=searched, **knobs), to)
    assert expected.items() <= target.choices.items()
    assert target.workload == ({"trainer": "trl"} if to == "trl" else {})


@pytest.mark.slow
def test_a_default_lora_winner_goes_to_every_framework_and_trl_trains_it_under_the_cap(
    search_from, export, elsewhere, runner, monkeypatch, tmp_path
):
    monkeypatch.setattr("autofit.api.alternative_search.open_runners", lambda _: contextlib.nullcontext(runner))
    Path("rows.jsonl").write_text("".join(json.dumps({"text": tiny.words(200, n)}) + "\n" for n in range(2)))
    cap, pins = 100 * MIB, tiny.PLAIN | {"micro_batch": 1, "checkpointing": "none", "adapter_dtype": "fp32"}
    given = {"method": "lora", "lora_forward": "lean", "data": "rows.jsonl", "memory": cap, "trials": 1}
    search_from(model=model_with_weights(tmp_path), seq=256, batch=2, **pins, **given)
    for target in ("axolotl", "llama-factory", "json", "trl"):
        remarks = " ".join(export("run", f"to={target}", f"out={target}.yaml")[1].split())
        assert "Unlike the winner, this has" in remarks and remarks.count(" tokens/s ±") == 2, target
    rows, peak = elsewhere(exported.run_trl, cap, tmp_path / "trl.yaml")
    assert rows == [2, 2, 2] and peak <= cap


@pytest.mark.slow
def test_a_classifier_is_exported_with_no_accumulation_which_its_trainer_would_scale_wrongly(export, tmp_path):
    workload = {"task": "classification", "num_labels": 2, "config": tiny.config("bert"), "seq": 8}
    run = Path(saved_run(workload | {"location": str(tiny.folder(tmp_path, "bert"))}, searched={"micro_batch": (1, 8)}))
    saved = json.loads((run / "result.json").read_text())
    saved["best"]["corrects_accumulation"] = True
    (run / "result.json").write_text(json.dumps(saved | {"trials": [], "layers": 3}))
    written = json.loads(export(run, "to=json")[0])
    assert (written["per_device_train_batch_size"], written["gradient_accumulation_steps"]) == (8, 1)


@pytest.mark.parametrize("target", ["trl", "axolotl", "llama-factory"])
def test_names_with_quotes_and_newlines_stay_text(target, export):
    name = '/models/it\'s "a"\nrl: dpo # \u2028\x85 $(x)'
    run = saved_run({"location": name, "trainer": "trl" if target == "trl" else "transformers"})
    written = yaml.safe_load(export(run, f"to={target}")[0])
    assert name in written.values() and "rl" not in written
    error = export(saved_run({"location": name}, method="lisa", lisa_layers=2), f"to={target}", status=2)[1]
    assert f"model={name}" in shlex.split(error.partition("search again:")[2])


@pytest.mark.parametrize(("padding_fits", "why"), [(None, "was not tried"), (False, "ran out of memory")])
def test_a_framework_that_pads_single_rows_needs_a_padded_step_that_fitted(padding_fits, why, export):
    run = saved_run(micro_batch=1, padding_fits=padding_fits)
    for target in ("axolotl", "llama-factory"):
        refusal, narrower = narrowed(run, target)
        assert why in refusal and not narrower.expresses(read_run(run).best)
    assert json.loads(export(run, "to=json")[0])["per_device_train_batch_size"] == 1


NEW_KNOB = """

class Novel(Knob):
    \"\"\"a knob that no config format or report knows\"\"\"

    name, options = "novel", (Option("old"), Option("new"))
"""
WITH_NEW_KNOB = """
import autofit, config_files, test_frontier as runs
from autofit.cli import main

request = config_files.request_for(config_files.AXOLOTL)
assert request.choices["novel"] == request.origin.limits["novel"] == ("old",)
result = runs.result_of(runs.trial(1, 1, novel="old"), runs.trial(2, 2, novel="new"))
assert list(result.knob_effects().loc[0, ["knob", "before", "after"]]) == ["novel", "old", "new"]
assert "novel=new" in result._repr_html_() and "novel=old" not in result._repr_html_()
assert main(["export", "old", "to=axolotl"]) == 0
refusal, target = config_files.narrowed("new", "axolotl")
assert "measured with: novel=new." in refusal and target.choices["novel"] == ("old",)
"""


@pytest.mark.slow
def test_a_newly_declared_knob_shows_in_reports_and_is_held_at_stock_in_configs(tmp_path):
    tests = Path(__file__).parent
    shutil.copytree(tests.parent / "autofit", "autofit")
    with Path("autofit/spec/knobs/loss.py").open("a") as family:
        family.write(NEW_KNOB)
    tiny.folder(tmp_path)
    for value in ("old", "new"):
        saved_run(name=value, novel=value)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(tests)])}
    ended = subprocess.run([sys.executable, "-c", WITH_NEW_KNOB], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


FILES = {
    "axolotl": AXOLOTL + "batch_size: 8\nmicro_batch_size: &m 4\neval_batch_size: *m\nval_set_size: 0.1\n"
    "flash_attention: true\nadapter: lora\nlora_r: 4\nlora_alpha: 4\nlora_target_modules:\n  - q_proj\n",
    "llama-factory": LLAMA_FACTORY + "gradient_checkpointing: true\npure_bf16: true\nflash_attn: fa2\n",
    "trl": TRL + "torch_dtype: bfloat16\nmax_seq_length: 64\ngradient_checkpointing_kwargs:\n  every_n_layers: 2\n",
}


@pytest.mark.parametrize(("target", "method"), list(itertools.product(FILES, ["full", "lora", "qlora"])))
def test_whatever_a_search_from_a_file_may_choose_is_written_and_reads_back(target, method, export, tmp_path):
    config = json.loads((tiny.folder(tmp_path, dtype="bfloat16", num_hidden_layers=8) / "config.json").read_text())
    request = request_for(FILES[target], method=method)
    workload = resolve_workload(request.settings).model_dump() | {"config": config}
    for end in (0, -1):
        knobs = {knob: values[end] for knob, values in request.choices.items()}
        knobs |= {"accumulation": 8 // knobs["micro_batch"], "lisa_layers": None, "checkpoint_layers": "all"}
        idle = ["checkpoint_layers", "recompute", "offload"] * (knobs["checkpointing"] == "none")
        idle += ["upcast", "double_quant"] * (method != "qlora") + ["adapter_dtype", "lora_forward"] * (
            method == "full"
        )
        knobs |= dict.fromkeys([*idle, "parallel", "micro_tokens", "share_prefixes", "balance_ranks"])
        text, _ = export(saved_run(workload, request.origin, on_a_gpu=True, **knobs))
        assert request_for(text, "tuned.yaml").own.knobs() == {k: v for k, v in knobs.items() if v is not None}
        if target == "axolotl":  # It refuses both of either pair.
            written = yaml.safe_load(text)
            assert not {"gradient_accumulation_steps", "attn_implementation"} & written.keys()
            assert written["eval_batch_size"] == min(4, knobs["micro_batch"])


@pytest.mark.parametrize("target", ["json", *FILES])
def test_a_winner_on_two_processes_is_exported_with_ddp_and_not_with_fsdp(target, export):
    workload = {"processes": 2, "trainer": "trl" if target == "trl" else "transformers"}
    written = yaml.safe_load(export(saved_run(workload, parallel="ddp"), f"to={target}")[0])
    assert written["ddp_find_unused_parameters"] is False
    assert narrowed(saved_run(workload, parallel="fsdp"), target)[1].choices["parallel"] == ("ddp",)


def test_a_file_searched_for_two_processes_keeps_the_batch_of_one(export, tmp_path):
    tiny.folder(tmp_path)
    text = AXOLOTL + "bf16: false\nsequence_len: 64\nmicro_batch_size: 4\n"
    request = request_for(text, device=config_files.CPU, processes=2)
    assert request.settings.effective_batch == 8 and request.origin.limits["parallel"] == ("ddp",)
    knobs = request.own._asdict() | {"micro_batch": 2, "accumulation": 2}
    tuned, _ = export(saved_run(resolve_workload(request.settings).model_dump(), request.origin, **knobs))
    added = "gradient_accumulation_steps: 2\nddp_find_unused_parameters: false\n"
    assert tuned == text.replace("size: 4", "size: 2") + added


def test_a_file_that_has_changed_or_gone_is_said_to_have(export, tmp_path):
    tiny.folder(tmp_path)
    request = request_for(AXOLOTL + "bf16: false\nsequence_len: 256\nlearning_rate: 1\n")
    run = saved_run(origin=request.origin)
    config_files.write(AXOLOTL + "bf16: false\nsequence_len: 4096\nlearning_rate: 2\n")
    text, remarks = export(run)
    assert "sequence_len: 256\nlearning_rate: 2\n" in text and "changed since the search" in " ".join(remarks.split())
    shutil.move("train.yaml", "moved.yaml")
    assert "is no longer there" in export(run, status=2)[1]
    assert "sequence_len: 256" in export(run, "settings_only=true")[0]


@pytest.mark.parametrize(
    ("word", "message"),
    [("to=axolot", "Did you mean to=axolotl?"), ("out=no/such/folder.py", "Cannot write"), ("out=.", "exists")],
)
def test_a_wrong_word_says_what_to_type(word, message, export):
    assert message in export(SAVED, word, status=2)[1]


def test_an_empty_bf16_is_filled_in_because_axolotl_would_take_it_for_off(export, tmp_path):
    tiny.folder(tmp_path)
    request = request_for(AXOLOTL + "bf16:\nflash_attention: true\n")
    run = saved_run(origin=request.origin, dtype="bf16", autocast="bf16", attention="flash_attention_2")
    assert request.own.autocast == "bf16" and yaml.safe_load(export(run)[0])["bf16"] is True


@pytest.mark.slow
def test_when_nothing_fits_autofits_lisa_is_no_remedy_for_an_axolotl_file(search_from, tmp_path):
    tiny.folder(tmp_path, **tiny.WIDE)
    text = AXOLOTL + "sequence_len: 64\nbf16: false\nlisa_n_layers: 2\nlisa_step_interval: 4\n"
    with pytest.raises(NothingFits) as failure:
        search_from(from_config=config_files.write(text), memory="85MiB", optim="adamw_torch_fused")
    remedies = [remedy.settings for remedy in failure.value.result.diagnosis.remedies]
    assert remedies and not any("lisa" in str(each.get("method")) or "dtype" in each for each in remedies)
