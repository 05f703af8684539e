"""A search with `data=`, in both trainers."""

import json

import pytest
import tiny
import transformers
import trl
from capped import QUIET

import autofit
from autofit.api.saved import check_in
from autofit.errors import BadInput
from autofit.records.file import read_run


def folder_with_tokenizer(parent, model_type="llama", **changes):
    folder = tiny.folder(parent, model_type, **changes)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def text_file(path, lengths):
    path.write_text("".join(json.dumps({"text": tiny.words(length - 1)}) + "\n" for length in lengths))
    return path


@pytest.mark.slow
def test_memory_is_that_of_the_longest_row_and_speed_counts_real_tokens(search, runner, tmp_path, capsys):
    model, pins = folder_with_tokenizer(tmp_path, **tiny.DEEP), tiny.ONE_CANDIDATE | {"micro_batch": 2, "batch": 4}
    data = text_file(tmp_path / "rows.jsonl", [20] * 300 + [900] + [40] * 300)
    result = search(model, seq=256, data=data, eval_data=data, **pins)
    assert "1 (0.2%) truncated, losing 644 tokens" in capsys.readouterr().err
    assert result.workload.tokens_per_step == round(4 * (300 * 60 + 256) / 601)
    # A pair is padded to 40 three times in four, so 30 tokens take 35 places.
    assert "Padding takes 15% of a typical batch of 2" in str(result)
    screen, full_rows = result.trials[0], search(model, seq=256, **pins).trials[0]
    assert screen.peak_bytes >= 0.95 * full_rows.peak_bytes
    assert result.best.evaluation.batch == 8

    trainer = result.trainer(weights="random", output_dir=tmp_path, max_steps=2, **QUIET)
    assert len(trainer.train_dataset) == 601 and trainer.args.per_device_eval_batch_size == 8
    assert trainer.train().training_loss > 0

    run = read_run(result.folder)
    assert not check_in(runner, run, run.best).regressions
    text_file(data, [20] * 300)
    with pytest.raises(BadInput, match="holds a different search"):
        search(model, seq=256, data=data, eval_data=data, **pins, out=result.folder)


@pytest.mark.parametrize(("model_type", "task"), [("t5", "seq2seq"), ("bert", "masked-lm"), ("bert", "classification")])
@pytest.mark.slow
def test_other_tasks_read_data_too(model_type, task, search, tmp_path):
    rows = [{"prompt": tiny.words(5 + n), "completion": tiny.words(9 - n)} for n in range(6)]
    pins = tiny.ONE_CANDIDATE | {"micro_batch": 2, "attention": "eager"}
    result = search(folder_with_tokenizer(tmp_path, model_type), seq=64, batch=8, task=task, data=rows, **pins)
    assert result.best.confirmed and "The data has 6 rows" in str(result)
    assert (result.workload.data.targets is not None) == (task == "seq2seq")


def test_text_with_no_tokenizer_says_what_to_do(search, tmp_path):
    with pytest.raises(BadInput, match=r"tokenizer of .* could not be loaded"):
        search(tiny.folder(tmp_path), seq=32, data=text_file(tmp_path / "rows.jsonl", [8]))


@pytest.mark.parametrize("batching", [{"packing": True}, {"padding_free": True}])
@pytest.mark.slow
def test_trl_is_measured_and_handed_back_as_sft_trainer(batching, search, tmp_path):
    data = text_file(tmp_path / "rows.jsonl", [10 + number % 30 for number in range(200)])
    settings = {"trainer": "trl", "strategy": "lora", "micro_batch": 2, "trials": 1, **batching}
    result = search(folder_with_tokenizer(tmp_path), seq=64, batch=4, data=data, **settings)
    trainer = result.trainer(weights="random", output_dir=tmp_path, max_steps=2, **QUIET)
    assert isinstance(trainer, trl.SFTTrainer) and trainer.train().training_loss > 0
    lengths = list(map(len, trainer.train_dataset["input_ids"]))
    assert result.workload.data.tokens_per_row == pytest.approx(sum(lengths) / len(lengths), rel=0.03)
    assert "result.trainer(" in str(result) and isinstance(trainer.args, trl.SFTConfig)
    with pytest.raises(BadInput, match="Pass TRL's SFTConfig"):
        result.apply(transformers.TrainingArguments(tmp_path, use_cpu=True))


@pytest.mark.slow
def test_apply_changes_a_copy_and_refuses_what_was_not_measured(search, tmp_path):
    pins = tiny.ONE_CANDIDATE | {"checkpointing": "reentrant", "checkpoint_layers": "all", "optim": "adamw_torch"}
    result = search(tiny.folder(tmp_path), seq=16, batch=6, **pins)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.5, bf16=True, max_steps=1, **QUIET)
    applied = result.apply(args)
    assert (args.gradient_accumulation_steps, applied.gradient_accumulation_steps, applied.learning_rate) == (1, 6, 0.5)
    trainer = transformers.Trainer(tiny.model(), applied, train_dataset=tiny.token_rows([16] * 6))
    trainer.train()
    assert trainer.accelerator.mixed_precision == "no" and not trainer.optimizer.defaults["fused"]
    assert trainer.model.model.layers[0]._gradient_checkpointing_func.keywords == {"use_reentrant": True}
    args.label_smoothing_factor = 0.1
    with pytest.raises(BadInput, match="label_smoothing_factor is set"):
        result.apply(args)


def chats_and_tokenizer(parent):
    said = (("user", "w1 w2"), ("assistant", "w3"), ("user", "w4"), ("assistant", "w5"))
    row = {"chat": [{"role": role, "content": content} for role, content in said]}
    (parent / "chats.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    tiny.tokenizer().save_pretrained(parent / "words")
    source = {"data": parent / "chats.jsonl", "columns": "messages:chat"}
    return source | {"tokenizer": parent / "words", "assistant_only": True}


@pytest.mark.parametrize("trainer_name", ["transformers", "trl"])
@pytest.mark.slow
def test_a_saved_run_trains_on_the_assistants_turns_and_saves_its_tokenizer(trainer_name, search, tmp_path):
    settings = chats_and_tokenizer(tmp_path) | tiny.ONE_CANDIDATE | {"trainer": trainer_name, "batching": "fixed"}
    settings |= {"loss": None} if trainer_name == "trl" else {}
    result = autofit.load(search(tiny.folder(tmp_path), seq=32, batch=2, **settings).folder)
    trainer = result.trainer(weights="random", output_dir=tmp_path / "trained", max_steps=1, **QUIET)
    # user w1 w2 </s> assistant w3 </s> user w4 </s> assistant w5 </s>
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [[*[-100] * 5, 10, 2, *[-100] * 4, 12, 2]]
    result.apply(trainer).train()
    trainer.save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "trained")("w3")["input_ids"] == [10]
    if trainer_name == "trl":  # For rows of the user's own, which SFTTrainer masks.
        assert result.training_arguments(output_dir=tmp_path).assistant_only_loss
        with pytest.raises(BadInput, match="would be evaluated on every turn"):
            result.trainer(weights="random", output_dir=tmp_path, eval_dataset=[{"messages": []}])


def test_a_tokenizer_that_is_not_there_is_refused_before_a_worker_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.api.search.open_runners", None)
    for name, message in (("no/such/folder", "does not exist"), (tmp_path, "it has no tokenizer files")):
        with pytest.raises(BadInput, match=message):
            autofit.search("mistral-7b", seq=32, tokenizer=name)


@pytest.mark.slow
def test_a_plan_for_a_catalogue_model_reads_data_with_another_tokenizer(tmp_path):
    settings = chats_and_tokenizer(tmp_path) | tiny.ONE_CANDIDATE | {"gpu": "h100", "out": tmp_path / "plan"}
    result = autofit.plan("smollm2-135m", seq=32, batch=2, **settings)
    assert (result.workload.data.rows, result.workload.data.inputs.longest) == (4, 13)
    assert f"tokenizer={tmp_path / 'words'}" in str(result) and "assistant_only=true" in str(result)
    assert "columns=messages:chat" in str(result)
