"""What is built in Python from a run that began from a config learns as that file says, or is refused.

Expected defaults are from each framework's source.
"""

import json
import runpy
from pathlib import Path

import config_files
import pytest
import tiny
import yaml
from config_files import AXOLOTL, CPU, LLAMA_FACTORY, TRL, request_for

import autofit
from autofit.cli import main
from autofit.configs.reading.meaning import carried_over
from autofit.errors import BadInput
from autofit.records.file import read_run
from autofit.spec.lengths import DataFacts

TRL_ON_CPU = TRL + "bf16: false\nuse_cpu: true\nmax_length: 16\nper_device_train_batch_size: 2\n"
AXOLOTL_PLAIN = AXOLOTL + "bf16: false\nlearning_rate: 3e-4\nwarmup_ratio: 0.1\n"
JSON = {"model_name_or_path": "tiny-llama", "block_size": 16, "use_cpu": True}
OWN_DATA = "datasets:\n  - path: json\n    data_files: chats.jsonl\n"
SCHEDULE = "learning_rate: 2.0e-4\nlr_scheduler_type: cosine\nwarmup_steps: 3\nseed: 7\nmax_grad_norm: 0.3\n"
CHAT = {"messages": [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]}


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path)


def run_of(text, name="train.yaml", read=None, **given):
    """The folder of a run whose winner is the file's own settings. `read` names the data that it read."""
    facts = read and DataFacts(
        source=str(Path(read).absolute()),
        shape="messages",
        rows=4,
        inputs={"median": 7, "p95": 7, "longest": 7},
        tokens_per_row=7,
    )
    request = request_for(text, name, device=CPU, **given)
    return config_files.run_of(request, workload={"data": facts, "task": "causal-lm"}, on_a_gpu=False)


def fields_of(text, name="train.yaml", **given):
    return carried_over(read_run(run_of(text, name, **given)), (), builds_rows=False).fields


def with_chats(name="chats.jsonl"):
    tiny.tokenizer().save_pretrained("tiny-llama")
    Path(name).write_text((json.dumps(CHAT) + "\n") * 4)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        (TRL_ON_CPU, "train.yaml", {"learning_rate": 2e-5, "num_train_epochs": 3}),
        (TRL_ON_CPU + SCHEDULE, "train.yaml", yaml.safe_load(SCHEDULE)),
        (TRL_ON_CPU + "beta: 0.5\nloss_type: ipo\n", "train.yaml", {"beta": 0.5, "loss_type": ["ipo"]}),
        (TRL_ON_CPU, "dpo.yaml", {"learning_rate": 1e-6}),
        (AXOLOTL_PLAIN, "train.yaml", {"lr_scheduler_type": "cosine", "num_train_epochs": 1, "warmup_steps": 0.1}),
        (AXOLOTL_PLAIN + "rl: dpo\nrl_beta: 0.3\nnum_epochs: 4\n", "train.yaml", {"beta": 0.3, "num_train_epochs": 4}),
        (LLAMA_FACTORY + SCHEDULE, "train.yaml", yaml.safe_load(SCHEDULE)),
        (json.dumps(JSON | {"weight_decay": 0.1}), "args.json", {"weight_decay": 0.1, "learning_rate": 5e-5}),
    ],
)
def test_each_formats_keys_and_defaults_become_fields(text, name, expected):
    assert expected.items() <= fields_of(text, name).items()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (TRL_ON_CPU + "a_key_of_next_year: 3\n", "a_key_of_next_year"),
        (TRL_ON_CPU + "on_by_default_next_year: false\n", "on_by_default_next_year"),
        (TRL_ON_CPU + "model_init_kwargs: {attention_dropout: 0.1}\n", "model_init_kwargs.attention_dropout"),
        (TRL_ON_CPU + "accelerator_config: {split_batches: true}\n", "split_batches"),
        (TRL_ON_CPU + "use_peft: true\nload_in_4bit: true\nbnb_4bit_quant_type: fp4\n", "bnb_4bit_quant_type"),
        (TRL_ON_CPU + "use_peft: true\nlora_target_modules: 'model.layers.0.*\\.(q|v)_proj'\n", "lora_target_modules"),
        (TRL_ON_CPU + "resume_from_checkpoint: earlier\n", "resume_from_checkpoint"),
        (AXOLOTL_PLAIN + "lr_scheduler: one_cycle\n", "lr_scheduler"),
        (AXOLOTL_PLAIN + "optimizer: muon\n", "muon"),
        (AXOLOTL_PLAIN + "sample_packing: true\n", "sample_packing"),
        (AXOLOTL_PLAIN + "lisa_n_layers: 2\nlisa_step_interval: 4\n", "lisa_n_layers"),
        (AXOLOTL_PLAIN + "plugins: [my.Plugin]\n", "plugins"),
        (AXOLOTL_PLAIN + "rl: ipo\n", "rl"),
        (AXOLOTL + "bf16: false\nlearning_rate: 1e-4\n", "warmup_steps"),
        (LLAMA_FACTORY + "loraplus_lr_ratio: 16\n", "loraplus_lr_ratio"),
        (LLAMA_FACTORY + "stage: dpo\npref_loss: orpo\n", "pref_loss"),
        (LLAMA_FACTORY + "stage: pt\n", "packing"),
        ("model: tiny-llama\ntrain_dataset: rows.jsonl\nlearning_rate: 1e-4\n", "learning_rate"),
    ],
)
def test_a_key_that_is_not_known_to_be_carried_or_harmless_is_refused(text, named, capsys):
    run = run_of(text)
    with pytest.raises(BadInput, match=f"may depend on .*{named}.*autofit export"):
        carried_over(read_run(run), (), builds_rows=False)
    assert main(["export", run, "to=script"]) == 2
    capsys.readouterr()
    assert main(["show", run]) == 0
    assert "result.trainer(" not in capsys.readouterr().out


def test_logging_and_saving_are_harmless_and_stay_behind():
    quiet = "output_dir: mine\npush_to_hub: true\nhub_token: hush\nreport_to: wandb\nload_best_model_at_end: false\n"
    assert fields_of(TRL_ON_CPU + quiet) == fields_of(TRL_ON_CPU)


def test_what_the_user_gives_takes_the_place_of_the_files():
    assert fields_of(TRL_ON_CPU + "num_train_epochs: 5\n", epochs=2)["num_train_epochs"] == 2
    assert fields_of(TRL_ON_CPU + "deepspeed: zero.json\n", processes=1)
    run = read_run(
        run_of(TRL_ON_CPU + "load_best_model_at_end: true\nassistant_only_loss: true\n", assistant_only=False)
    )
    assert not carried_over(run, ["load_best_model_at_end"], builds_rows=False).workload.assistant_only


def test_a_file_that_has_changed_or_gone_is_not_guessed_at():
    run = read_run(run_of(TRL_ON_CPU + SCHEDULE))
    config_files.write(TRL_ON_CPU + "lora_r: 64\n")
    with pytest.raises(BadInput, match="has changed since the search"):
        carried_over(run, (), builds_rows=False)
    Path("train.yaml").unlink()
    with pytest.raises(BadInput, match="no longer there"):
        carried_over(run, (), builds_rows=False)


@pytest.mark.parametrize("text", [TRL_ON_CPU + "dataset_name: org/the-real-set\n", LLAMA_FACTORY])
def test_a_sample_is_never_trained_on_in_place_of_the_files_rows(text, capsys):
    run = run_of(text, read="sample.jsonl", data="none")
    with pytest.raises(BadInput, match=r"only stood in.*train_dataset="):
        carried_over(read_run(run), (), builds_rows=True)
    assert main(["export", run, "to=script"]) == 0
    assert "train_dataset=dataset" in capsys.readouterr().out


def test_a_file_of_another_format_gets_the_schedule_or_is_refused(capsys):
    def exported(text, *words, status=0):
        assert main(["export", run_of(text), *words]) == status
        printed = capsys.readouterr()
        return yaml.safe_load(printed.out) if status == 0 else printed.err

    factory = exported(AXOLOTL_PLAIN, "to=llama-factory")
    assert {"learning_rate": 3e-4, "lr_scheduler_type": "cosine", "num_train_epochs": 1}.items() <= factory.items()
    with_more = AXOLOTL_PLAIN + "embedding_lr: 1e-6\n"
    assert "embedding_lr" in exported(with_more, "to=llama-factory", status=2)
    assert "learning_rate" not in exported(with_more, "to=llama-factory", "settings_only=true")
    assert "datasets" in exported(AXOLOTL_PLAIN + "datasets: [{path: org/set}]\n", "to=llama-factory", status=2)
    whole = LLAMA_FACTORY.replace("template: default", "stage: sft") + "finetuning_type: full\nwarmup_ratio: 0.2\n"
    written = exported(whole, "to=axolotl")
    assert {"warmup_ratio": 0.2, "lr_scheduler": "linear", "num_epochs": 3}.items() <= written.items()


@pytest.mark.slow
@pytest.mark.parametrize("is_of_the_last_release", [False, True])
def test_the_trainer_the_script_and_the_model_have_what_a_trl_file_says(is_of_the_last_release):
    with_chats()
    text = TRL_ON_CPU + OWN_DATA + SCHEDULE + "assistant_only_loss: true\nuse_peft: true\nuse_rslora: true\n"
    run = run_of(text + "num_train_epochs: 2\n", read="chats.jsonl")
    if is_of_the_last_release:
        saved = json.loads(Path(run, "result.json").read_text())
        saved["workload"]["assistant_only"] = False
        for key in ("typed", "uncarried", "needs_rows"):
            del saved["origin"][key]
        Path(run, "result.json").write_text(json.dumps(saved))
    result = autofit.load(run)
    assert result.model(weights="random").peft_config["default"].use_rslora
    assert result.trainer(weights="random", output_dir="out", learning_rate=1).args.learning_rate == 1

    assert main(["export", run, "to=script", "out=train.py"]) == 0
    trainer = runpy.run_path("train.py")["trainer"]
    args = trainer.args
    assert (args.learning_rate, args.lr_scheduler_type, args.warmup_steps, args.seed) == (2e-4, "cosine", 3, 7)
    assert trainer.state.global_step == 4 and trainer.model.peft_config["default"].use_rslora
    # user w1 w2 </s> assistant, and then w3 </s>.
    assert trainer.train_dataset[0]["labels"] == [-100] * 5 + [10, 2]
    assert main(["export", run, "out=tuned.yaml"]) == 0
    assert yaml.safe_load(text).items() <= yaml.safe_load(Path("tuned.yaml").read_text()).items()


@pytest.mark.slow
def test_every_default_that_training_arguments_save_is_known():
    import transformers

    saved = json.loads(transformers.TrainingArguments("out", use_cpu=True, learning_rate=3e-4).to_json_string())
    assert fields_of(json.dumps(saved | JSON), "args.json")["learning_rate"] == 3e-4


@pytest.mark.slow
def test_dpos_beta_and_loss_reach_its_trainer():
    import datasets

    tiny.tokenizer().save_pretrained("tiny-llama")
    result = autofit.load(run_of(TRL_ON_CPU + "use_peft: true\nbeta: 0.5\nloss_type: [hinge]\n"))
    pairs = datasets.Dataset.from_list([{"prompt": "w1 ", "chosen": "w2 ", "rejected": "w3 "}] * 2)
    trainer = result.trainer(weights="random", output_dir="out", train_dataset=pairs, max_steps=1)
    # New adapters leave the model equal to its reference, so the hinge loss is 1. The sigmoid's would be log 2.
    assert trainer.beta == 0.5 and trainer.train().training_loss == pytest.approx(1, abs=1e-3)
