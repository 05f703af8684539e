"""Whole searches, and training with what they return."""

import json
import math
import warnings

import capped
import optuna
import pytest
import tiny
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from tiny import MIB, ONE_CANDIDATE, PLAIN

import autofit
from autofit.errors import BadInput, NoWinner
from autofit.records.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


def pasted_fields(result):
    """The TrainingArguments fields in the code that the terminal prints."""
    call = str(result).partition("result.trainer(\n")[2].partition("\n)")[0]
    fields = eval(f"dict({call}\n)", {"dataset": None})
    return {key: fields[key] for key in fields.keys() - {"train_dataset", "output_dir", "weights"}} | {"use_cpu": True}


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(("batch", "memory"), [(1, 130), *slow((7, 80), (24, 125), (24, 220))])
def test_the_winners_arguments_train_in_a_plain_trainer_under_the_same_cap(batch, memory, search, elsewhere, tmp_path):
    seq = 1024 if batch == 1 else 256
    model = tiny.folder(tmp_path, **tiny.DEEP)
    # Every layer or none: that is all that bare arguments can say exactly.
    result = search(
        model, seq=seq, batch=batch, memory=memory * MIB, strategy="full", checkpoint_layers="0,all", trials=4, **PLAIN
    )
    # The peak is a padded batch's. Only a single row, which no collator pads, may win without room for a mask.
    padding = int(result.best.padding_fits or result.best.knobs["micro_batch"] > 1)
    config, fields = tiny.config(**tiny.DEEP), pasted_fields(result)
    run = elsewhere(capped.train_plain, memory * MIB, config, fields, seq, steps=2, padding=padding)
    assert result.best.confirmed and result.best.peak_bytes <= result.budget_bytes == int(0.95 * memory * MIB)
    assert not run["ran_out"] and not run["used_autofit"]
    assert run["rows"] == [batch, batch]
    assert max(run["peaks"]) == pytest.approx(result.best.peak_bytes, rel=0.05, abs=4 * MIB)


@pytest.mark.slow
def test_a_partly_checkpointed_winner_trains_under_its_cap_where_no_checkpointing_does_not(search, elsewhere, tmp_path):
    model = tiny.folder(tmp_path, **tiny.DEEP | {"vocab_size": 4096})
    pins = PLAIN | {"loss": "chunked", "micro_batch": 1, "checkpointing": "non-reentrant", "checkpoint_layers": "1,4"}
    result = search(model, seq=1024, batch=2, memory="78MiB", strategy="lora", **pins)
    assert result.best.knobs["checkpoint_layers"] == 4
    run = elsewhere(capped.train_winner, 78 * MIB, result.folder, steps=2)
    assert not run["ran_out"]
    assert max(run["peaks"]) == pytest.approx(result.best.peak_bytes, abs=10 * MIB)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"method": "qlora", "optim": "adamw_bnb_8bit", "autocast": "bf16"}),
        *slow(
            ("llama", {"strategy": "auto", "trials": 8, "prefer": "quality", "lisa_layers": 2}),
            ("mistral", {"method": "lisa-lora", "lisa_layers": 1}),
            ("mixtral", {"method": "qlora", "upcast": True, "dtype": "bf16", "double_quant": True}),
            ("qwen2", {"method": "lora", "modules_to_save": "lm_head", "lora_targets": "q_proj,v_proj", "lora_r": 4}),
            ("gemma2", {"method": "lisa", "lisa_layers": 2, "optim": "paged_adamw_8bit"}),
            ("t5", {"method": "lisa", "lisa_layers": 1, "target_seq": 8}),
            ("led", {"method": "lora", "target_seq": 8, "checkpoint_layers": 3}),
            ("bart", {"method": "qlora", "target_seq": 8}),
            ("bert", {"method": "lora", "task": "classification", "num_labels": 3}),
            ("bert", {"method": "full", "micro_batch": 1}),
        ),
    ],
)
def test_a_search_completes_and_its_winner_trains(model_type, settings, search, tmp_path):
    result = search(tiny.folder(tmp_path, model_type), seq=32, batch=2, **{"trials": 1} | settings)
    assert result.best.confirmed
    assert [trial.reason for trial in result.trials if not trial.fits] == []
    data = capped.rows(4, 32, settings.get("target_seq"))
    if "num_labels" in settings:
        data = [row | {"labels": torch.tensor(2)} for row in data]
    trainer = result.trainer(weights="random", train_dataset=data, output_dir=tmp_path, max_steps=2, **capped.QUIET)
    before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    assert math.isfinite(trainer.train().training_loss)
    assert any(not torch.equal(old, new) for old, new in zip(before, trainer.model.parameters(), strict=True))
    if settings.get("method") == "qlora":
        assert any(parameter.dtype == torch.uint8 for parameter in before)
        assert "are not quantized" not in " ".join(str(result).split())


@pytest.mark.slow
def test_auto_shows_the_best_fit_of_each_method_and_quality_prefers_full(search, tmp_path):
    pins = PLAIN | {"micro_batch": 2, "checkpointing": "none", "lisa_layers": 2, "double_quant": False}
    result = search(tiny.folder(tmp_path), seq=32, batch=2, prefer="quality", **pins)
    assert list(result.best_by_method()) == ["full", "lisa", "lora", "lisa-lora", "qlora"]
    assert result.complete and result.best.knobs["method"] == "full"
    assert "Exact: it" in str(result) and "LISA+LoRA: small adapters" in str(result)


@pytest.mark.slow
def test_real_weights_are_measured_if_on_disk_and_always_handed_over(search, tmp_path):
    import transformers

    saved = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**tiny.config()))
    saved.save_pretrained(tmp_path / "saved")
    for weights, used in (("auto", "real"), ("random", "random")):
        result = search(tmp_path / "saved", seq=16, batch=1, weights=weights, **ONE_CANDIDATE)
        assert result.workload.weights == used
        assert torch.equal(autofit.load(result.folder).model().lm_head.weight, saved.lm_head.weight)


def test_grid_tries_every_candidate_and_the_study_holds_them(search, tmp_path):
    pins = PLAIN | {"method": "full", "checkpointing": "none,reentrant", "checkpoint_layers": "0,all"}
    result = search(tiny.folder(tmp_path), seq=16, batch=2, sampler="grid", **pins)
    screens = [(t.knobs["micro_batch"], t.knobs["checkpointing"]) for t in result.trials if not t.confirmed]
    assert sorted(screens) == [(1, "none"), (1, "reentrant"), (2, "none"), (2, "reentrant")]
    study = optuna.load_study(
        study_name="autofit", storage=JournalStorage(JournalFileBackend(str(result.folder / "study.log")))
    )
    assert {(t.params["micro_batch"], t.params["checkpointing"]) for t in study.trials} == set(screens)

    saved = json.loads((result.folder / "result.json").read_text())
    assert (saved["format"], saved["evidence"], saved["complete"]) == (1, "measured", True)
    assert saved["best"]["confirmed"] and saved["best"] in saved["trials"]
    assert {"torch", "transformers", "peft"} <= set(saved["environment"]["versions"])
    assert sorted(path.name for path in result.folder.glob("[!.]*")) == ["result.json", "study.log", "workers.log"]


def test_overrides_that_contradict_the_measurement_are_refused(search, tmp_path):
    result = search(tiny.folder(tmp_path), seq=16, batch=2, **ONE_CANDIDATE)
    with warnings.catch_warnings(action="error"):
        args = result.training_arguments(output_dir=tmp_path, learning_rate=3e-4, gradient_accumulation_steps=2)
    assert (args.learning_rate, args.per_device_train_batch_size, args.gradient_accumulation_steps) == (3e-4, 1, 2)
    for override in ({"per_device_train_batch_size": 2}, {"gradient_checkpointing": True}, {"bf16": True}):
        with pytest.raises(BadInput, match="contradicts the measured"):
            result.training_arguments(**override)
    with pytest.raises(BadInput, match="Did you mean learning_rate"):
        result.trainer(lerning_rate=1)
    with pytest.raises(BadInput, match='weights="random"'):
        result.model()


@pytest.mark.slow
def test_a_search_that_has_ended_gives_the_same_answer_and_measures_nothing(search, runner, tmp_path, monkeypatch):
    model = tiny.folder(tmp_path)
    settings = ONE_CANDIDATE | {"seq": 16, "batch": 4, "micro_batch": "1,2,4", "sampler": "grid", "trials": 2}
    settings |= {"rows": 10**6, "out": tmp_path / "run"}
    first = search(model, **settings)
    # The finalists' race is undecided, and the second start would have time for it.
    monkeypatch.setattr("autofit.searching.pacing.Pacing.has_room_for_retiming", lambda *_: True)
    monkeypatch.setattr(runner, "measure", lambda *trial: pytest.fail(f"{trial} was measured"))
    again = search(model, **settings)
    assert (again.best, again.baseline, again.trials) == (first.best, first.baseline, first.trials)
    priced = search(model, **settings, price=36)
    assert autofit.load(priced.folder).best.run_cost == pytest.approx(first.best.run_seconds / 100)


@pytest.mark.slow
def test_a_search_that_has_ended_goes_on_if_it_is_asked_something_else(search, tmp_path, capsys):
    model, rows = tiny.folder(tmp_path), tiny.token_rows([6 + (number**3 * 7) % 20 for number in range(30)] + [60, 58])
    settings = ONE_CANDIDATE | {"data": rows, "seq": 64, "batch": 4, "memory": "500MiB", "out": tmp_path / "run"}
    flat = search(model, **settings, batching="flat")
    (flat.folder / "result.json").write_text("{")
    again = search(model, **settings, batching="flat")
    assert "already ended" in capsys.readouterr().err
    assert autofit.load(again.folder).trials == flat.trials and flat.best in flat.trials

    unhurried = search(model, **settings, batching="flat", time="none")
    assert "already ended" not in capsys.readouterr().err
    assert unhurried._run.plan_trials == flat._run.plan_trials
    assert search(model, **settings, batching="fixed", time="none").best.plan is None


@pytest.mark.slow
def test_a_search_that_has_ended_goes_on_once_another_method_has_room(search, tmp_path, monkeypatch):
    model = tiny.folder(tmp_path, hidden_size=512, intermediate_size=2048)
    settings = ONE_CANDIDATE | {"method": "full,lora", "prefer": "quality", "seq": 16, "batch": 2}
    for free_mebibytes, method in ((140, "lora"), (1500, "full")):
        monkeypatch.setattr("autofit.api.search.memory_for", lambda *_, free=free_mebibytes << 20: free)
        assert search(model, **settings, out=tmp_path / "run").best.knobs["method"] == method


@pytest.mark.slow
def test_a_search_has_ended_once_its_accident_is_mended(search, runner, tmp_path, monkeypatch, capsys):
    model = tiny.folder(tmp_path)
    settings = ONE_CANDIDATE | {"seq": 16, "batch": 2, "memory": "500MiB", "out": tmp_path / "run"}
    measure = runner.measure

    def with_a_full_disk(context, candidate, kind, deadline=None):
        if kind == "confirmation":
            return Trial(knobs=candidate.knobs(), kind=kind, outcome="crashed", reason="No space left on device")
        return measure(context, candidate, kind, deadline)

    with monkeypatch.context() as first_start, pytest.raises(NoWinner):
        first_start.setattr(runner, "measure", with_a_full_disk)
        search(model, **settings)
    mended = search(model, **settings)
    assert search(model, **settings).best == mended.best
    assert capsys.readouterr().err.count("already ended") == 1


@pytest.mark.slow
def test_a_folder_resumes_its_own_search_and_no_other(search, tmp_path):
    model, out = tiny.folder(tmp_path), tmp_path / "run"
    settings = ONE_CANDIDATE | {"seq": 16, "batch": 4, "micro_batch": "1,2,4", "sampler": "grid", "out": out}
    first = search(model, trials=2, **settings)
    with (out / "study.log").open("ab") as study:
        study.write(b'{"op_code": 4, "cut short by a ki')
    second = search(model, **settings)
    assert (first.complete, first.best.confirmed, second.complete) == (False, True, True)
    assert [trial.knobs["micro_batch"] for trial in second.trials if not trial.confirmed] == [1, 2, 4]

    kept = (out / "result.json").read_text()
    with pytest.raises(BadInput, match="seq: 16 then, 32 now"):
        search(model, **settings | {"seq": 32})
    assert (out / "result.json").read_text() == kept
    journal = (out / "study.log").read_text()
    (out / "study.log").write_text(journal.replace(f'"torch":"{torch.__version__[:4]}', '"torch":"1.0'))
    with pytest.raises(BadInput, match=r"torch: 1\.0.* then"):
        search(model, **settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "advice"),
    [
        ("gpt2", {"seq": 129}, "has 128 positions. Use seq=128"),
        ("llama", {"lora_targets": "q_prj"}, "Did you mean q_proj"),
        ("llama", {"target_seq": 8}, "target_seq is for task=seq2seq"),
        ("llama", {"task": "masked-lm"}, "Use task=causal-lm"),
        ("llama", {"attention": "flash_attention_2"}, "need CUDA"),
        ("llama", {"strategy": "full", "dtype": "fp16"}, "cannot train in fp16"),
        ("llama", {"strategy": "full", "lisa_layers": 2}, "no effect"),
        ("llama", {"checkpoint_layers": 9}, "has 3 layers"),
        ("llama", {"memory": "900TiB"}, "is free on"),
        ("llama", {"device": "cuda"}, "use device=cpu"),
        ("bert", {"loss": "chunked"}, "for a causal language model"),
        ("no_such_type", {}, "does not know model_type"),
    ],
)
def test_what_this_model_or_device_cannot_do_is_refused_before_any_trial(
    model_type, settings, advice, search, tmp_path
):
    with pytest.raises(BadInput, match=advice):
        search(tiny.folder(tmp_path, model_type), **{"seq": 16} | settings)
    assert not list(tmp_path.glob("run-*"))


def test_a_workload_far_too_large_is_turned_down_without_a_trial(search):
    with pytest.raises(autofit.NothingFits) as refusal:
        search("llama-2-70b", seq=8192, memory="8GiB")
    assert refusal.value.result.trials == []
    assert refusal.value.result.diagnosis.phase == "load"
