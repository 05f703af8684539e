"""A warning that some memory was not measured is given only where an OOM could still end the run."""

import dataclasses
import itertools
import tempfile
import warnings

import numpy as np
import pytest
import squeezed
import tiny
import torch
import transformers
from capped import QUIET
from config_files import saved_run

import autofit
from autofit.cli import main
from autofit.records.file import read_run, save_run
from autofit.spec.fallbacks import has_safer_setting
from autofit.spec.knobs import Candidate
from autofit.step.recovery.ladder import rungs_for
from autofit.trainers.field_checks import checked_arguments
from autofit.trainers.user_run import users_trainer


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return " ".join(str(each.message) for each in caught)


def test_only_what_a_trainer_cannot_recover_from_draws_a_warning(tmp_path):
    builder, _ = tiny.builder(tiny.folder(tmp_path, "t5"), {"micro_batch": 2, "accumulation": 1}, task="seq2seq")
    fields = {"output_dir": tmp_path, "per_device_eval_batch_size": 64, "predict_with_generate": True}
    fields |= {"load_best_model_at_end": True, "eval_strategy": "steps"}
    given = fields | {"train_dataset": tiny.token_rows([8]), "eval_dataset": tiny.token_rows([8])}

    def warned(text):
        return [word for word in ("not 64", "predict_with_generate", "load_best_model_at_end") if word in text]

    splitting = dataclasses.replace(builder, fallbacks=("split",))
    assert warned(warnings_of(users_trainer, splitting, "random", False, given)) == ["load_best_model_at_end"]
    assert warned(warnings_of(users_trainer, builder, "random", False, given)) == ["not 64", "load_best_model_at_end"]
    assert len(warned(warnings_of(checked_arguments, splitting, fields))) == 3


@pytest.mark.parametrize(("checkpointing", "warns"), [("none", False), ("non-reentrant", True)])
def test_a_padded_row_draws_a_warning_where_no_more_can_be_checkpointed(
    checkpointing, warns, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    knobs = {"checkpointing": checkpointing, "checkpoint_layers": "all" if warns else None}
    folder = tmp_path / saved_run(micro_batch=1, padding_fits=False, **knobs)
    run = read_run(folder)
    best = run.best.model_copy(update={"fallbacks": ("split", "checkpointing")})
    save_run(run.model_copy(update={"best": best}), folder)
    result = autofit.load(folder)
    assert ("padded to full length" in " ".join(str(result).split())) == warns
    assert main(["export", str(folder), "to=script"]) == 0
    assert ("padded to full length" in " ".join(capsys.readouterr().err.split())) == warns
    assert ("padded to full length" in warnings_of(result._usable, None, holds_trainer=True)) == warns
    assert "padded to full length" in warnings_of(result._usable, None, holds_trainer=False)


def test_a_safer_setting_is_promised_only_where_the_ladder_has_one():
    savings = [(), ("split",), ("checkpointing",), ("gradient_caching",), ("offload",)]
    for fallbacks, rows, depth, caching in itertools.product(savings, (1, 4), (2, "all"), (None, 1)):
        knobs = {"checkpointing": "non-reentrant", "checkpoint_layers": depth, "gradient_caching": caching}
        winner = Candidate(micro_batch=rows, **knobs)
        assert has_safer_setting(winner, fallbacks, 8) == (len(rungs_for(winner, fallbacks, layers=8, sequences=1)) > 1)


class OwnLoss(transformers.Seq2SeqTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def generating(kind, model_type):
    torch.manual_seed(0)
    if model_type == "t5":
        sizes = {"vocab_size": 320, "d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        model = tiny.model(**squeezed.SHAPE)
        model.generation_config.update(pad_token_id=None, eos_token_id=list(range(5, 100)))  # Rows end at unlike steps.
    fields = {"predict_with_generate": True, "generation_max_length": 140 if model_type == "llama" else 12}
    fields |= {"per_device_eval_batch_size": 32, "generation_num_beams": 2 if model_type == "t5" else 1}
    args = transformers.Seq2SeqTrainingArguments(tempfile.mkdtemp(), use_cpu=True, **QUIET | fields)
    tokenizer = tiny.tokenizer()
    return kind(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), processing_class=tokenizer)


def generated(kind, model_type):
    expected = generating(kind, model_type).predict(squeezed.rows(32))
    trainer = squeezed.recovering(generating(kind, model_type))
    squeezed.leave(30)
    try:
        found = trainer.predict(squeezed.rows(32))
    finally:
        squeezed.leave(None)
    return found, expected, trainer.recovery.recoveries


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "llama"])
@pytest.mark.parametrize("kind", [transformers.Seq2SeqTrainer, OwnLoss])
def test_generation_that_runs_out_of_memory_gives_the_same_tokens(elsewhere, kind, model_type):
    found, expected, recoveries = elsewhere(generated, kind, model_type)
    assert recoveries == 1
    np.testing.assert_array_equal(found.predictions, expected.predictions)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
