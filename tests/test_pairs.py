"""DPO, reward and KTO training: tuned in the user's own trainer, and searched and planned from a model's name."""

import functools
import json
import threading

import capped
import config_files
import datasets
import numpy as np
import own_trainers
import pytest
import tiny
import torch
import trl
from tiny import MIB, PLAIN

import autofit
from autofit.data.row_shapes import tokenizing_for
from autofit.errors import BadInput, NothingFits
from autofit.spec.knobs.request import read_request
from autofit.spec.tasks import Task
from autofit.spec.workload import Workload
from autofit.step.mixin import with_step_mixin
from autofit.step.pair_regrouping import PairRegrouper
from autofit.techniques.checkpointing import CheckpointLayers


def turn(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = turn("user", "w1 w2 w3"), turn("assistant", "w4 w5 w6 w7"), turn("assistant", "w8")
AS_TEXT = {"prompt": "w1 w2 w3", "chosen": " w4 w5 w6 w7", "rejected": " w8"}
AS_CHAT = {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}
SHAREGPT = {"conversations": [{"from": "human", "value": "w1 w2 w3"}]}
SHAREGPT |= {"chosen": {"from": "gpt", "value": "w4 w5 w6 w7"}, "rejected": {"from": "gpt", "value": "w8"}}


def tokenized(rows, objective="dpo", seq=64):
    task = {"dpo": "causal-lm", "reward": "classification"}[objective]
    workload = Workload(model="tiny", seq=seq, objective=objective, task=task)
    records = ((f"pairs.jsonl, line {at + 1}", row) for at, row in enumerate(rows))
    return list(tokenizing_for(workload, tiny.tokenizer()).rows(records))


@pytest.mark.parametrize(("objective", "case"), [("dpo", "dpo-lora"), ("reward", "reward")])
@pytest.mark.parametrize(
    ("row", "for_trl"),
    [
        (AS_TEXT, None),
        (AS_CHAT, None),
        ({"chosen": "w1 w2 w4", "rejected": "w1 w2 v5"}, None),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, None),
        ({"prompt": "w1 w2 w3", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, AS_CHAT),
        (SHAREGPT, AS_CHAT),
        (SHAREGPT | {"system": "w9"}, AS_CHAT | {"prompt": [turn("system", "w9"), ASKED]}),
    ],
)
def test_a_pair_has_the_tokens_that_trl_gives_it(objective, case, row, for_trl):
    (ours,), theirs = tokenized([row], objective), own_trainers.build(case, rows=[for_trl or row]).train_dataset[0]
    assert ours == {name: ids for name, ids in theirs.items() if name.endswith("_ids")}


def test_a_long_pair_is_cut_for_dpo_and_left_out_for_a_reward_model():
    assert [len(ids) for ids in tokenized([AS_TEXT], seq=6)[0].values()] == [3, 3, 2]
    assert tokenized([AS_TEXT], "reward", seq=6) == []


@pytest.mark.parametrize("rejected", [None, "", " ", []])
def test_a_pair_with_no_rejected_answer_is_named_by_its_line(rejected):
    with pytest.raises(BadInput, match=r"pairs\.jsonl, line 2 has no rejected answer"):
        tokenized([AS_TEXT, AS_TEXT | {"rejected": rejected}])


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"objective": "ppo"}, "generates as it trains"),
        ({"objective": "kto"}, "autofit.tune_trainer"),
        ({"objective": "dpo", "task": "seq2seq"}, "Leave task out"),
        ({"objective": "reward", "precompute_ref_log_probs": True}, "is for DPO"),
    ],
)
def test_what_does_not_go_with_an_objective_is_refused(given, advice):
    with pytest.raises(BadInput, match=advice):
        read_request({"model": "mistral-7b", "seq": 64} | given)


def test_a_loss_over_the_whole_micro_batch_is_never_split(tmp_path):
    run = autofit.load(config_files.SAVED)._run
    batch = run.workload.effective_batch
    knobs = {"method": "full", "micro_batch": 1, "accumulation": batch, "checkpointing": "none"}
    workload = run.workload.model_copy(update={"objective": "dpo"})
    changes = {"workload": workload, "best": run.best.model_copy(update={"knobs": knobs}), "choices": {}}
    result = autofit.Result(run.model_copy(update=changes), tmp_path)
    assert result.training_arguments(output_dir=tmp_path, loss_type=["ipo"]).gradient_accumulation_steps == batch
    for losses in (["sigmoid", "sft"], ["aot"]):
        for build in (result.training_arguments, result.trainer):
            with pytest.raises(BadInput, match="depends on which pairs share a micro-batch"):
                build(output_dir=tmp_path, loss_type=losses)
    own = {"use_cpu": True, "bf16": False, "loss_type": ["aot"]}
    with pytest.raises(BadInput, match="may change with loss_type=aot"):
        result.apply(trl.DPOConfig(tmp_path, per_device_train_batch_size=batch, **own))
    as_measured = trl.DPOConfig(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=batch, **own)
    assert result.apply(as_measured).per_device_train_batch_size == 1


def test_a_trainer_that_generates_is_refused_by_name_with_what_to_do(tmp_path):
    with pytest.raises(BadInput, match=r"GRPOConfig, the trainer generates.*tune_trainer"):
        autofit.tune(tiny.model(), trl.GRPOConfig(tmp_path, use_cpu=True), seq=16)


def test_regrouped_pairs_are_the_batch_that_the_collator_makes_of_them():
    collate = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)
    rows = [row | {"ref_chosen_logps": -at / 2} for at, row in enumerate(tokenized(own_trainers.pairs(6, 40)))]
    regrouper = PairRegrouper(Task(), 0)
    apart = regrouper.rows_of([collate(rows[:3]), collate(rows[3:])])
    torch.testing.assert_close(regrouper.padded([apart[4], apart[1]]), collate([rows[4], rows[1]]))


def test_the_references_pass_leaves_the_checkpointed_layers_as_they_were():
    trainer = own_trainers.build("dpo-lora", rows=own_trainers.pairs(2, 20), gradient_checkpointing=True, max_steps=1)
    trainer.add_callback(CheckpointLayers([2]))
    with_step_mixin(trainer).has_reference = True
    trainer.train()
    assert [layer.gradient_checkpointing for layer in trainer.model.model.model.layers] == [False, False, True, False]


def apply_saved(folder, trainer):
    autofit.load(folder).apply(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "pins"),
    [
        ("dpo-lora", {"precompute_ref_log_probs": False, "batching": "sorted"}),
        ("dpo-second-model", {"precompute_ref_log_probs": True, "batching": "fixed"}),
        ("reward", {"batching": "fixed"}),
        ("vision-language", {"checkpoint_tower_layers": 2}),
    ],
)
def test_a_script_that_runs_out_trains_under_its_cap_with_the_same_gradient(tuning, elsewhere, case, pins):
    cap, train = 130 * MIB, functools.partial(elsewhere, own_trainers.train, case, max_steps=3)
    result = autofit.tune_trainer(own_trainers.build(case), memory=cap, trials=1, **pins)
    assert not result._run.before.fits and result.best.gradient.is_exact
    original, tuned = train(2**32), train(cap, functools.partial(apply_saved, result.folder.absolute()))
    assert max(original["peaks"]) > cap
    assert (tuned["ran_out"], tuned["rows"]) == (False, original["rows"])
    assert np.linalg.norm(tuned["gradient"] - original["gradient"]) < 1e-4 * np.linalg.norm(original["gradient"])


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{}, {"checkpoint_tower_layers": 0}])
def test_a_script_with_a_tower_is_told_what_would_fit(tuning, pins):
    with pytest.raises(NothingFits, match="memory="):
        autofit.tune_trainer(own_trainers.build("vision-language"), memory=20 * MIB, **pins)


def threads_after_tuning_and_after_saving(folder):
    saving = {"save_strategy": "steps", "save_steps": 1, "output_dir": folder / "trained", "disable_tqdm": False}
    trainer = own_trainers.build("reward", rows=own_trainers.pairs(8, 30), max_steps=1, **saving)
    autofit.tune_trainer(trainer, memory=130 * MIB, trials=1, batching="fixed", out=folder / "run")
    after_tuning = threading.active_count()
    trainer.train()
    return after_tuning, threading.active_count()


@pytest.mark.slow
def test_training_starts_no_thread_whose_stack_tuning_counted_as_room(elsewhere, tmp_path):
    after_tuning, after_saving = elsewhere(threads_after_tuning_and_after_saving, tmp_path)
    assert after_saving == after_tuning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("kto", {}),
        ("dpo-second-model", {"loss_type": "aot"}),
        ("kto", {"torch_compile": True, "torch_compile_backend": "eager"}),
    ],
)
def test_a_loss_over_the_whole_micro_batch_keeps_its_split(tuning, case, fields):
    fields = fields | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "pad_to_multiple_of": None}
    trainer = own_trainers.build(case, rows=own_trainers.pairs(8, 30), **fields)
    for reference, policy in zip(trainer.ref_model.parameters(), trainer.model.parameters(), strict=True):
        reference.data.copy_(policy.data)  # As at the start, when the term is zero.
    result = autofit.tune_trainer(trainer, trials=1)
    assert "so the split stays 2 x 2" in " ".join(str(result).split())
    assert (trainer.args.per_device_train_batch_size, result.best.knobs["checkpointing"]) == (2, "none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "pins"),
    [("dpo", {"method": "full", "precompute_ref_log_probs": True}), ("reward", {"method": "lora"})],
)
def test_a_search_on_pairs_trains_as_pasted(search, elsewhere, tmp_path, objective, pins):
    model, data = tiny.folder(tmp_path), tmp_path / "pairs.jsonl"
    tiny.tokenizer().save_pretrained(model)
    data.write_text("".join(json.dumps(row) + "\n" for row in own_trainers.pairs(8, 40)))
    given = {"objective": objective, "data": data, "seq": 64, "batch": 4, "memory": "120MiB", "batching": "fixed"}
    result = search(model, trials=1, **given, **PLAIN, **pins)
    run = elsewhere(capped.train_as_pasted, 120 * MIB, str(result), tmp_path, max_steps=2)
    assert (run["ran_out"], run["rows"]) == (False, [2 * 4] * 2)


@pytest.mark.slow
def test_dpo_counts_a_second_model_unless_the_reference_is_precomputed(search, tmp_path):
    given = tiny.ONE_CANDIDATE | {"model": tiny.folder(tmp_path), "objective": "dpo", "seq": 32, "batch": 2}
    weights = sum(parameter.nbytes for parameter in tiny.model().parameters())
    result = search(precompute_ref_log_probs=False, **given)
    assert result.best.breakdown.weights_bytes == 2 * weights
    rows = {"train_dataset": datasets.Dataset.from_list([AS_TEXT] * 2), "processing_class": tiny.tokenizer()}
    trainer = result.trainer(weights="random", output_dir=tmp_path, max_steps=1, **rows, **capped.QUIET)
    assert trainer.train().training_loss == pytest.approx(np.log(2))  # The policy starts as its reference.
    for precomputes, models in ((False, 2), (True, 1)):
        plan = autofit.plan(gpu="h100", out=tmp_path / "plan", precompute_ref_log_probs=precomputes, **given)
        assert plan.best.breakdown.weights_bytes == pytest.approx(models * weights, rel=0.02)
        assert plan.best.prediction.is_uncertain
