"""`tune` and `tune_trainer` on the user's own objects: what they change, and all that they must not."""

import copy
import os
import random
import threading

import datasets
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
import trl
from capped import QUIET

import autofit
from autofit.devices.to_host import moved_to_host
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.trainers.script import BuiltScript
from autofit.trainers.script_file import read_script, write_script
from autofit.trainers.supervised import SupervisedBuilder

pytestmark = pytest.mark.usefixtures("tuning")

LENGTHS = [12 + 7 * number % 50 for number in range(80)]
MEMORY_FIELDS = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"),
    *(f"{name}_checkpointing{end}" for name in ("gradient", "activation") for end in ("", "_kwargs")),
}


def arguments(kind=transformers.TrainingArguments, **fields):
    return kind(**{"output_dir": "out", "use_cpu": True, "max_steps": 2, "bf16": False} | QUIET | fields)


def padding():
    return transformers.DataCollatorForSeq2Seq(tiny.tokenizer())


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def last_run():
    return autofit.load(max((entry for entry in os.scandir("autofit-runs")), key=lambda entry: entry.stat().st_mtime))


def flags(model):
    modules = [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()]
    return modules, [p.requires_grad for p in model.parameters()], model.config.to_dict()


def test_tune_changes_nothing_but_memory_settings_and_the_losses_stay_the_same(tmp_path, capsys):
    model, data = tiny.model(), {"train_dataset": tiny.token_rows(LENGTHS), "data_collator": padding()}
    twins = copy.deepcopy(model), copy.deepcopy(model)
    fields = {"max_steps": 10, "logging_strategy": "steps", "logging_steps": 1, "learning_rate": 3e-3}
    args = arguments(**fields, per_device_train_batch_size=8, save_strategy="steps")
    earlier = transformers.Trainer(model=twins[0], args=args, **data)
    loud = copy.copy(args)
    vars(loud).update(output_dir="untouched", report_to=["wandb"], push_to_hub=True, hub_token="hf_secret")
    model(**padding()(data["train_dataset"][:2])).loss.backward()
    model.eval()
    tensors = [tensor.clone() for p in model.parameters() for tensor in (p, p.grad)]
    before = flags(model), dict(vars(loud)), random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()

    tuned = autofit.tune(model, loud, **data, micro_batch=2, checkpointing="reentrant", checkpoint_layers=2)

    assert (flags(model), vars(loud), random.getstate()) == before[:3]
    assert np.array_equal(np.random.get_state()[1], before[3]) and torch.equal(torch.get_rng_state(), before[4])
    assert all(map(torch.equal, tensors, (tensor for p in model.parameters() for tensor in (p, p.grad))))
    assert type(tuned) is type(loud)
    assert {name for name, value in vars(tuned).items() if vars(loud)[name] != value} <= MEMORY_FIELDS
    assert (tuned.per_device_train_batch_size, tuned.gradient_accumulation_steps) == (2, 4)
    assert not os.path.exists("untouched")
    assert not any(b"hf_secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    report = " ".join(capsys.readouterr().err.split())
    assert "your own settings (micro-batch 8, no accumulation, no checkpointing" in report
    assert "Winner full training, micro-batch 2, accumulation 4, 2 of 3 layers checkpointed" in report

    untuned = losses(earlier)
    vars(tuned).update(output_dir="out", report_to=[], push_to_hub=False)
    assert losses(transformers.Trainer(model=twins[1], args=tuned, **data)) == pytest.approx(untuned, rel=1e-4)
    assert [layer.gradient_checkpointing for layer in twins[1].model.layers] == [True, False, True]
    assert untuned[-1] < untuned[0]

    again = last_run().apply(args)
    assert all(getattr(again, name, None) == getattr(tuned, name, None) for name in MEMORY_FIELDS)
    with pytest.raises(autofit.AutofitError, match=r"Use result\.apply"):
        last_run().model()


@pytest.mark.slow
def test_a_quantized_model_that_checkpoints_by_itself_is_tuned_as_it_is(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=nf4)
    with pytest.raises(autofit.AutofitError, match="cannot train without adapters"):
        autofit.tune(model, arguments(), seq=32)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))

    tuned = autofit.tune(model, arguments(optim="adafactor", save_strategy="steps"), seq=32, trials=2)

    run = last_run()
    assert {(trial.knobs["method"], trial.knobs["optim"]) for trial in run.trials} == {("qlora", "adafactor")}
    assert "none" not in {trial.knobs["checkpointing"] for trial in run.trials}
    assert run.best.breakdown.weights_bytes == sum(parameter.nbytes for parameter in model.parameters())
    assert transformers.Trainer(model=model, args=tuned, train_dataset=tiny.token_rows([32] * 16)).train().training_loss


@pytest.mark.slow
def test_a_class_with_no_config_and_fewer_rows_than_the_batch():
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(320, 16), torch.nn.Linear(16, 320)

        def forward(self, input_ids, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.head(self.embedding(input_ids)).mT, labels)}

    data = {"train_dataset": tiny.token_rows([9, 5, 30]), "data_collator": lambda rows: without_mask(padding()(rows))}
    without_mask = lambda batch: {name: batch[name] for name in ("input_ids", "labels")}  # noqa: E731
    tuned = autofit.tune(model := Bag(), arguments(per_device_train_batch_size=16), **data)
    assert tuned.per_device_train_batch_size * tuned.gradient_accumulation_steps == 16
    assert transformers.Trainer(model=model, args=tuned, **data).train().training_loss > 0


@pytest.mark.slow
def test_with_no_data_and_the_default_collator_the_micro_batch_is_searched():
    tuned = autofit.tune(
        tiny.model(**tiny.DEEP), arguments(per_device_train_batch_size=16), seq=256, memory="80MiB", trials=2
    )
    assert last_run().trials[0].ran_out and tuned.per_device_train_batch_size < 16


@pytest.mark.parametrize("is_padded_already", [False, True])
@pytest.mark.slow
def test_a_single_row_that_is_padded_needs_its_mask(is_padded_already):
    rows = tiny.token_rows([2048, 2048, 2048 if is_padded_already else 2040, 16])
    if is_padded_already:
        rows[2]["attention_mask"][-1] = 0
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), pad_to_multiple_of=16)
    args, data = arguments(per_device_train_batch_size=1), {"train_dataset": rows, "data_collator": collator}
    autofit.tune(tiny.model(), args, **data, checkpointing="none")
    assert last_run().trials[0].peak_bytes > 3 * 2048 * 2048 * 4, "each of three layers keeps a mask of floats"


@pytest.mark.slow
def test_tune_trainer_weighs_the_passes_of_a_loss_over_tokens():
    model, rows = tiny.model("bert", "AutoModelForMaskedLM"), tiny.token_rows(LENGTHS[:8])
    whole = first_gradient_norm(transformers.Trainer(copy.deepcopy(model), arguments(), padding(), rows))
    autofit.tune_trainer(trainer := transformers.Trainer(model, arguments(), padding(), rows), micro_batch=2, trials=1)
    assert first_gradient_norm(trainer) == pytest.approx(whole, rel=1e-4)


def classifier_and_rows():
    rows = [row | {"labels": number % 3} for number, row in enumerate(tiny.token_rows(LENGTHS[:32]))]
    model = tiny.model("bert", "AutoModelForSequenceClassification", num_labels=3)
    return model, {"train_dataset": rows, "data_collator": transformers.DataCollatorWithPadding(tiny.tokenizer())}


def first_gradient_norm(trainer):
    vars(trainer.args).update(max_steps=1, logging_strategy=transformers.IntervalStrategy.STEPS, logging_steps=1)
    trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


@pytest.mark.slow
def test_tune_keeps_the_accumulation_where_trainer_would_scale_the_gradient_wrongly(capsys):
    model, data = classifier_and_rows()
    tuned = autofit.tune(model, arguments(gradient_accumulation_steps=2), **data, trials=3)
    assert tuned.gradient_accumulation_steps == 2
    assert {trial.knobs["accumulation"] for trial in last_run().trials} == {2}
    assert "tune_trainer can save memory inside the step" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_named_split_of_a_subclasss_own_loss_has_its_gradient_and_leaves_its_loader():
    class Smoothed(transformers.Trainer):
        def __init__(self, smoothing, **keywords):
            super().__init__(**keywords)
            self.smoothing = smoothing

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels, label_smoothing=self.smoothing)

    model, data = classifier_and_rows()
    whole = first_gradient_norm(Smoothed(0.3, model=copy.deepcopy(model), args=arguments(), **data))
    trainer = Smoothed(0.3, model=model, args=arguments(), **data)
    result = autofit.tune_trainer(trainer, micro_batch=2, trials=1)
    assert result.best.confirmed and trainer.args.gradient_accumulation_steps == 1
    assert isinstance(trainer, Smoothed) and len(next(iter(trainer.get_train_dataloader()))["labels"]) == 8
    assert first_gradient_norm(trainer) == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
def test_a_loss_that_no_correction_can_split_keeps_its_micro_batch():
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels, torch.tensor([1.0, 9.0, 3.0]))

    model, data = classifier_and_rows()
    result = autofit.tune_trainer(Weighted(model=model, args=arguments(), **data), trials=3)
    assert {trial.knobs["micro_batch"] for trial in result.trials} == {8}


@pytest.mark.slow
def test_a_trainer_that_has_trained_with_its_own_optimizer_under_autocast():
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    rows = tiny.token_rows([16] * 8)
    trainer = transformers.Trainer(model, arguments(bf16=True), train_dataset=rows, optimizers=(optimizer, None))
    trainer.train()
    result = autofit.tune_trainer(trainer, trials=1)
    assert result.best.knobs["autocast"] == "bf16"
    assert result.best.breakdown.optimizer_bytes == sum(parameter.nbytes for parameter in model.parameters())
    assert trainer.train().global_step == 2
    with pytest.raises(autofit.AutofitError, match="already built"):
        autofit.tune_trainer(trainer, optim="adamw_bnb_8bit")


@pytest.mark.slow
def test_generation_is_measured_to_its_limit_with_the_longest_target_and_the_best_model_is_reloaded(tmp_path):
    seen = tmp_path / "seen"

    def compute_metrics(prediction):
        seen.write_text(f"{(prediction.predictions[:, 1:] != 1).all()} {prediction.label_ids.shape[1]}")
        return {}

    model = tiny.model("t5", "AutoModelForSeq2SeqLM", eos_token_id=1, pad_token_id=0)
    model.generation_config.sequence_bias = [[[1], 100.0]]  # Left alone, it would stop at once.
    rows = [row | {"labels": [9] * (70 if number == 3 else 5)} for number, row in enumerate(tiny.token_rows(LENGTHS))]
    fields = {"predict_with_generate": True, "generation_max_length": 12, "load_best_model_at_end": True}
    args = arguments(transformers.Seq2SeqTrainingArguments, **fields, eval_strategy="steps", save_strategy="steps")
    data = {"train_dataset": rows, "eval_dataset": rows, "data_collator": padding(), "compute_metrics": compute_metrics}
    tuned = autofit.tune(model, args, **data, trials=1)
    assert isinstance(tuned, transformers.Seq2SeqTrainingArguments) and tuned.predict_with_generate
    assert seen.read_text() == "True 70"
    assert (last_run().workload.seq, last_run().workload.target_seq) == (max(LENGTHS), 70)


@pytest.mark.slow
def test_logits_that_pile_up_for_the_metrics_are_part_of_the_fit():
    rows = tiny.token_rows([128] * 400)
    data = {"train_dataset": rows[:8], "eval_dataset": rows, "compute_metrics": lambda _: {}, "memory": "100MiB"}
    # 400 rows x 128 tokens x 320 logits x 4 bytes, and 8 bytes of label for each token.
    with pytest.raises(autofit.NothingFits, match=r"come to 63 MiB over\s+400\s+rows") as caught:
        autofit.tune(tiny.model(), arguments(), **data, trials=1)
    assert sum(trial.kind == "confirmation" for trial in caught.value.result.trials) == 1
    autofit.tune(tiny.model(), arguments(), **data, preprocess_logits_for_metrics=lambda x, _: x.argmax(-1), trials=1)
    assert last_run().best.evaluation.predictions_bytes == 400 * 128 * 16


@pytest.mark.slow
def test_when_nothing_exact_fits_the_error_offers_what_would():
    model = tiny.model("bert", "AutoModelForSequenceClassification", **tiny.DEEP)
    with pytest.raises(autofit.NothingFits, match=r"may fit:\s+micro_batch=\d"):
        autofit.tune(model, arguments(per_device_train_batch_size=64), seq=256, memory="90MiB")


def chats(count=24):
    turns = ([("user", tiny.words(3 + row % 9)), ("assistant", tiny.words(2 + row % 5, row))] for row in range(count))
    return datasets.Dataset.from_list([{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns])


@pytest.mark.slow
def test_tune_has_sft_trainer_prepare_raw_chats_and_add_adapters():
    args = arguments(trl.SFTConfig, max_length=16, save_strategy="steps")
    parts = {"train_dataset": chats(), "processing_class": tiny.tokenizer(), "peft_config": peft.LoraConfig()}
    parts["data_collator"] = lambda rows: padding()(rows)
    tuned = autofit.tune(model := tiny.model(), args, **parts, checkpointing="none", trials=1)
    assert not any("lora" in name for name, _ in model.named_parameters())
    trainer = trl.SFTTrainer(model, tuned, **parts)
    lengths, run = list(map(len, trainer.train_dataset["input_ids"])), last_run()
    assert (run.workload.data.inputs.longest, run.workload.data.truncated_rows) == (16, lengths.count(16))
    assert run.best.knobs["method"] == "lora"
    assert trainer.train().training_loss > 0 and not model.is_gradient_checkpointing


@pytest.mark.parametrize("batching", [{"packing": True}, {"padding_free": True}])
@pytest.mark.slow
def test_tune_trainer_takes_sft_trainer_with_packed_or_flattened_batches(batching):
    args = arguments(trl.SFTConfig, max_length=48, per_device_train_batch_size=4, **batching)
    trainer = trl.SFTTrainer(tiny.model(), args, None, chats(60), chats(), tiny.tokenizer())
    result = autofit.tune_trainer(trainer, micro_batch=2, checkpoint_layers=1, trials=1)
    assert result.best.gradient.is_exact
    assert result.best.confirmed and not result.best.corrects_accumulation
    assert result.workload.data.rows == len(trainer.train_dataset)
    assert trainer.train().training_loss > 0
    assert [layer.gradient_checkpointing for layer in trainer.model.model.layers] == [True, False, False]


@pytest.mark.slow
def test_a_stream_is_said_to_be_sampled(monkeypatch, capsys):
    monkeypatch.setattr("autofit.data.scan.STREAM_ROWS", 50)
    stream = datasets.Dataset.from_list(tiny.token_rows([8] * 50 + [99])).to_iterable_dataset()
    autofit.tune(tiny.model(), arguments(), train_dataset=stream, data_collator=padding(), trials=1)
    assert "could only be sampled. Its first 50 rows have up to 8" in " ".join(capsys.readouterr().err.split())


class OwnBatches(transformers.Trainer):
    def get_train_dataloader(self):
        return []


def several_gpus():
    args = arguments()
    args._n_gpu = 2
    return args


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: autofit.tune(tiny.model(), arguments(trl.DPOConfig), seq=8), "call autofit.tune_trainer"),
        (lambda: autofit.tune(tiny.model(), arguments(trl.GRPOConfig), seq=8), "generates its own rows"),
        (lambda: autofit.tune(tiny.model(), arguments(), train_dataset=[{"chosen": "a"}]), "preference data"),
        (lambda: autofit.tune(tiny.model(), arguments(), train_dataset=[{"images": [1]}]), "image, video or audio"),
        (lambda: autofit.tune(tiny.model(), several_gpus(), seq=8), "DataParallel"),
        (lambda: autofit.tune(tiny.model(), arguments()), "Pass train_dataset=, or seq="),
        (
            lambda: autofit.tune(tiny.model(), arguments(eval_strategy="epoch"), seq=8, compute_metrics=id),
            "eval_dataset=",
        ),
        (lambda: autofit.tune(tiny.model(), arguments(), seq=8, method="lora"), "takes no method"),
        (lambda: autofit.tune(tiny.model(), arguments(), train_dataset=iter([{}])), "only once"),
        (lambda: autofit.tune("mistral-7b", arguments(), seq=8), "For a name, use search"),
        (lambda: autofit.tune_trainer(OwnBatches(tiny.model(), arguments()), seq=8), "makes its own batches"),
        (
            lambda: autofit.tune(tiny.model(), arguments(), seq=8, compute_metrics=threading.Lock().acquire),
            "compute_metrics cannot be copied",
        ),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_trial(call, message):
    with pytest.raises(autofit.AutofitError, match=message):
        call()
    assert not os.path.exists("autofit-runs")


def test_weights_that_are_set_aside_come_back_after_ctrl_c():
    model = tiny.model(tie_word_embeddings=True)
    view, before = model.lm_head.weight[3], copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt), moved_to_host(model.parameters(), kind="cpu"):
        assert sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) == 0
        raise KeyboardInterrupt
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert view.data_ptr() == model.model.embed_tokens.weight[3].data_ptr()


def test_weights_that_find_no_room_on_their_return_are_whole_on_the_host(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    before = copy.deepcopy((model := tiny.model()).state_dict())
    with pytest.raises(autofit.AutofitError, match="whole in host memory"), moved_to_host(model.parameters(), "cpu"):
        monkeypatch.setattr(torch.UntypedStorage, "resize_", no_room)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def lora_trainer(**parts):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    logged = {"max_steps": 6, "logging_strategy": "steps", "logging_steps": 1, "learning_rate": 3e-2}
    rows = tiny.token_rows(LENGTHS)
    return transformers.Trainer(model, arguments(**logged), padding(), rows, rows[:6], **parts)


@pytest.mark.parametrize(
    "knobs",
    [
        {"recompute": "pointwise", "batching": "flat"},
        {"recompute": "except-attention", "mlp": "tiled", "batching": "sorted"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_tuned_trainer_gets_the_savings_learns_the_same_and_its_metric_gets_logits(knobs):
    def metric(prediction):
        return {"top": float(prediction.predictions[prediction.label_ids != -100].max(-1).mean())}

    plain = lora_trainer(compute_metrics=metric)
    wanted = losses(plain), plain.evaluate()
    trainer = lora_trainer(compute_metrics=metric)
    result = autofit.tune_trainer(trainer, micro_batch=4, checkpoint_layers="all", loss="chunked", trials=2, **knobs)
    assert (knobs | {"lora_forward": "lean"}).items() <= result.best.knobs.items() and result.best.gradient.is_exact
    assert type(trainer.model(**padding()(trainer.train_dataset[:2])).logits) is not torch.Tensor  # They are deferred.
    assert losses(trainer) == pytest.approx(wanted[0], rel=1e-4)
    assert trainer.evaluate()["eval_top"] == pytest.approx(wanted[1]["eval_top"], rel=1e-3)


def test_a_model_that_has_the_savings_goes_to_the_trials_without_them(tmp_path):
    trainer = lora_trainer()
    knobs = Candidate(method="lora", adapter_dtype="fp32", lora_forward="lean", loss="chunked", compile="regional")
    SupervisedBuilder(workload=Workload(model="tiny", seq=16), candidate=knobs, device="cpu", layers=3).set_up(
        trainer.model
    )

    def patched(model):
        return sum("forward" in vars(module) for module in model.modules())

    write_script(BuiltScript.of(trainer), tmp_path / "script.pt", None)
    assert (patched(read_script(tmp_path / "script.pt", "cpu").model), patched(trainer.model)) == (0, 1 + 3 + 3 * 7)


def test_savings_that_arguments_cannot_say_or_that_hide_the_logits_are_refused():
    trainer = lora_trainer(compute_loss_func=lambda outputs, labels, **_: outputs.logits.square().mean())
    with pytest.raises(autofit.AutofitError, match="compute_loss_func may read the logits"):
        autofit.tune_trainer(trainer, loss="chunked")
    with pytest.raises(autofit.AutofitError, match="Arguments cannot say lora_forward=lean"):
        autofit.tune(trainer.model, trainer.args, seq=16, lora_forward="lean")
