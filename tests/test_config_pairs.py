"""DPO and reward models in configs, in and out. Expected keys and defaults are from each project's source."""

import functools
import json
import runpy
from pathlib import Path

import config_files
import exported
import pytest
import tiny
import yaml
from config_files import AXOLOTL, LLAMA_FACTORY, TRL, notes_of, request_for, saved_run
from tiny import MIB

from autofit.cli import main
from autofit.errors import BadInput

QLORA = "adapter: qlora\nload_in_4bit: true\nlora_r: 8\nlora_alpha: 16\nlora_target_linear: true\n"
AXOLOTL_DPO = AXOLOTL + "rl: dpo\nmicro_batch_size: 2\ngradient_accumulation_steps: 2\n"
FACTORY_DPO, TRL_DPO = LLAMA_FACTORY + "stage: dpo\n", TRL + "loss_type: sigmoid\n"
FILES = {
    "axolotl-dpo": AXOLOTL_DPO + QLORA,
    "axolotl-reward": AXOLOTL + "reward_model: true\nmicro_batch_size: 4\n",
    "factory-dpo": FACTORY_DPO,
    "factory-reward": LLAMA_FACTORY + "stage: rm\n",
    "trl-dpo": TRL_DPO,
    "trl-reward": TRL + "use_peft: true\nlora_task_type: SEQ_CLS\n",
}
PRECOMPUTE = "precompute_ref_log_probs"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path, dtype="bfloat16", num_hidden_layers=6)


@pytest.fixture
def export(capsys):
    return functools.partial(config_files.export, capsys)


@pytest.mark.parametrize("name", FILES)
def test_a_file_for_pairs_is_read_and_its_winner_comes_back_in_it(name, export):
    request, objective = request_for(FILES[name]), name.partition("-")[2]
    assert request.settings.objective == objective and request.choices["loss"] == ("standard",)
    assert request.settings.whole_logits == (name in ("axolotl-dpo", "factory-dpo", "factory-reward"))
    assert request.settings.keeps_dropout == (name == "factory-reward") and 1 in request.choices["micro_batch"]
    tuned = request_for(export(request, micro_batch=1)[0], "tuned.yaml")
    batch = request.settings.effective_batch
    assert tuned.own == request.own.with_knobs(micro_batch=1, accumulation=batch)
    assert tuned.settings.objective == objective


def test_trls_command_is_told_by_keys_by_name_or_by_the_user():
    def objective(text, name="train.yaml", **given):
        return request_for(text, name, **given).settings.objective

    assert objective(TRL + "beta: 0.1\n", "my_dpo.yaml") == objective(TRL + "beta: 0.1\n", objective="dpo") == "dpo"
    assert objective(TRL, "reward.yaml") == objective(TRL + "center_rewards_coefficient: 0.01\n") == "reward"
    assert objective(TRL + "loss_type: dft\n") == objective(TRL, "my_dpo.yaml", objective="sft") == "sft"
    assert objective(json.dumps({"model_name_or_path": "tiny-llama"}), "dpo.json") == "dpo"


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (AXOLOTL + "rl: kto\n", {}, "KTO training.*tune_trainer"),
        (AXOLOTL + "rl: orpo\n", {}, "ORPO training.*add objective=dpo"),
        (LLAMA_FACTORY + "stage: ppo\n", {}, "PPO training.*longest prompt and completion"),
        (TRL + "beta: 0.1\nnum_generations: 4\n", {"objective": "dpo"}, "num_generations is not for `trl dpo`"),
        (TRL + "loss_type: dapo\n", {"objective": "dpo"}, "loss_type is not for `trl dpo`"),
        (TRL_DPO, {"objective": "sft"}, "loss_type is not for `trl sft`"),
        (AXOLOTL_DPO + QLORA + "rl_adapter_ref_model: true\n", {}, "second model beside adapters"),
        (FACTORY_DPO + "ref_model: larger\n", {}, "a reference other than the model"),
        (FACTORY_DPO + "ref_model: larger\n", {"packing": True, "objective": "dpo"}, "trains with packing=false"),
        (FACTORY_DPO, {PRECOMPUTE: True}, f"cannot say {PRECOMPUTE}=true"),
        (AXOLOTL_DPO, {PRECOMPUTE: True}, f"cannot say {PRECOMPUTE}=true"),
        (TRL_DPO, {"checkpoint_layers": 3}, "cannot say checkpoint_layers=3"),
        (TRL_DPO, {"offload": True}, "cannot say offload=true"),
    ],
)
def test_what_cannot_be_measured_says_what_to_do(text, given, message):
    with pytest.raises(BadInput, match=message):
        request_for(text, **given)


@pytest.mark.parametrize(
    ("text", "objective", "written"),
    [
        (AXOLOTL + "rl: orpo\n", "dpo", {"rl": "dpo"}),
        (AXOLOTL + "sample_packing: true\n", "dpo", {"rl": "dpo", "sample_packing": False}),
        (AXOLOTL_DPO + "model_type: LlamaForCausalLM\n", "reward", {"rl": None, "reward_model": True}),
        (LLAMA_FACTORY + "stage: kto\n", "reward", {"stage": "rm"}),
    ],
)
def test_an_objective_on_the_command_line_overrides_the_files(text, objective, written, export):
    request = request_for(text, objective=objective)
    assert request.settings.objective == objective and request.own is None
    assert written.items() <= yaml.safe_load(export(request)[0]).items()


@pytest.mark.parametrize(
    "text",
    [
        AXOLOTL_DPO + "dpo_loss_type: [sigmoid, sft]\n",
        TRL + "loss_type: aot\n",
        FACTORY_DPO + "pref_loss: kto_pair\n",
        FACTORY_DPO + "pref_bco_weight: 0.2\n",
    ],
)
def test_a_loss_over_the_whole_micro_batch_keeps_its_split(text):
    request = request_for(text)
    assert request.choices["micro_batch"] == (request.own.micro_batch,) and "no other split" in notes_of(request)
    assert request_for(text, micro_batch=1).choices["micro_batch"] == (1,)
    with pytest.raises(BadInput, match="Name one micro_batch"):
        request_for(text, micro_batch="1,2")


def test_the_reference_is_precomputed_only_where_the_framework_is_then_rid_of_it(export):
    either = (TRL_DPO, AXOLOTL_DPO + QLORA)
    never = (FACTORY_DPO, AXOLOTL_DPO + f"{PRECOMPUTE}: true\n", TRL_DPO + "sync_ref_model: true\n")
    assert {request_for(text).choices[PRECOMPUTE] for text in either} == {(False, True)}
    assert {request_for(text).choices[PRECOMPUTE] for text in never} == {(False,)}
    assert request_for(either[1], method="full").choices[PRECOMPUTE] == (False,)
    assert export(request_for(never[1]))[0] == never[1]
    assert yaml.safe_load(export(request_for(either[1]), **{PRECOMPUTE: True})[0])[PRECOMPUTE] is True
    orpo = request_for(FACTORY_DPO + "pref_loss: orpo\n")
    assert orpo.choices[PRECOMPUTE] == (True,) and PRECOMPUTE not in export(orpo)[0]


def test_what_no_trial_of_dpo_runs_is_not_said_to_fit_and_leaves_the_export(export):
    large = request_for(TRL_DPO + f"{PRECOMPUTE}: true\nprecompute_ref_batch_size: 64\n")
    written = yaml.safe_load(export(large, micro_batch=2, **{PRECOMPUTE: True})[0])
    assert large.own is None and written["precompute_ref_batch_size"] == 2
    strided = request_for(TRL_DPO + "gradient_checkpointing_kwargs: {every_n_layers: 2, offload: true}\n")
    options = yaml.safe_load(export(strided, checkpointing="non-reentrant", checkpoint_layers="all")[0])
    assert strided.own is None
    assert options["gradient_checkpointing_kwargs"] == {"every_n_layers": 1, "offload": False, "use_reentrant": False}


def test_qloras_adapters_have_each_frameworks_dtype():
    assert request_for(AXOLOTL_DPO + QLORA).own.adapter_dtype == "bf16"  # TRL casts them.
    assert request_for(FACTORY_DPO + "quantization_bit: 4\nbf16: true\n").own.adapter_dtype == "fp32"


def test_ddp_stands_in_for_fsdp_on_pairs():
    request = request_for(TRL_DPO + f"fsdp: full_shard auto_wrap\n{PRECOMPUTE}: true\n", processes=2)
    assert request.choices["parallel"] == ("ddp",) and "run the reference at every step" in notes_of(request)


@pytest.mark.parametrize(
    ("objective", "target", "keys"),
    [
        ("dpo", "trl", {"loss_type": ["sigmoid"]}),
        ("reward", "trl", {"lora_task_type": "SEQ_CLS"}),
        ("reward", "axolotl", {"reward_model": True}),
        ("dpo", "axolotl", None),
        ("dpo", "llama-factory", None),
        ("reward", "llama-factory", None),
    ],
)
def test_a_winner_from_no_file_is_measured_again_for_a_framework_that_holds_more(objective, target, keys, capsys):
    task, knobs = ("causal-lm", {PRECOMPUTE: False}) if objective == "dpo" else ("classification", {})
    run = saved_run({"objective": objective, "task": task}, **knobs)
    if keys:
        assert main(["export", run, f"to={target}"]) == 0
        written = capsys.readouterr().out
        assert keys.items() <= yaml.safe_load(written).items() and "packing" not in written
    else:
        why, narrower = config_files.narrowed(run, target)
        assert "holds more logits" in why and narrower.workload["whole_logits"] and narrower.workload["pads_rows"]


def test_a_winner_on_whole_logits_is_measured_again_for_trls_fused_head():
    why, target = config_files.narrowed(config_files.run_of(request_for(FACTORY_DPO)), "trl")
    assert "has a fused head" in why and target.workload == {"whole_logits": False}


def with_weights_and_pairs(length):
    tiny.model(**tiny.DEEP | {"num_hidden_layers": 3}).save_pretrained("tiny-llama")
    tiny.tokenizer().save_pretrained("tiny-llama")
    rows = ({"prompt": "w1 ", "chosen": tiny.words(length, n), "rejected": tiny.words(length, n + 9)} for n in range(8))
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.slow
def test_a_dpo_file_that_runs_out_trains_under_the_cap_through_trls_command_line(search, elsewhere, tmp_path):
    with_weights_and_pairs(120)
    text = TRL_DPO + "datasets:\n  - path: json\n    data_files: pairs.jsonl\nmax_length: 128\nuse_peft: true\n"
    text += "per_device_train_batch_size: 4\nbf16: false\ngradient_checkpointing: false\n"
    text += "use_cpu: true\nmax_steps: 1\noutput_dir: out\n"
    cap, pins = 130 * MIB, {"micro_batch": "1,4", "checkpointing": "none", "attention": "sdpa", PRECOMPUTE: True}
    result = search(None, from_config=config_files.write(text), memory=cap, trials=2, **pins)
    assert result.trials[0].ran_out and result.workload.data.rows == 8
    assert main(["export", str(result.folder), "out=tuned.yaml"]) == 0
    rows, peak = elsewhere(exported.run_trl, cap, tmp_path / "tuned.yaml", "dpo")
    assert rows == [8] and peak <= cap


@pytest.mark.slow
def test_llama_factorys_pairs_are_judged_at_full_length(search):
    with_weights_and_pairs(8)
    Path("dataset_info.json").write_text(json.dumps({"mine": {"file_name": "pairs.jsonl", "ranking": True}}))
    text = FACTORY_DPO + "cutoff_len: 32\nper_device_train_batch_size: 1\ndataset: mine\ndataset_dir: .\n"
    result = search(None, from_config=config_files.write(text), trials=1)
    assert (result.workload.data.rows, result.workload.data.judged_at) == (8, 32) and result.best.confirmed


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "task"), [("dpo", "causal-lm"), ("reward", "classification")])
def test_the_script_for_pairs_trains(objective, task, tmp_path):
    workload = {"objective": objective, "task": task, "num_labels": 1 if objective == "reward" else None}
    workload |= {"location": str(tmp_path / "tiny-llama"), "config": tiny.config(), "seq": 8, "effective_batch": 2}
    run = saved_run(workload, micro_batch=1, accumulation=2, checkpointing="none", checkpoint_layers=None)
    assert main(["export", run, "to=script", "out=train.py"]) == 0
    assert runpy.run_path("train.py")["trainer"].state.global_step == 3
