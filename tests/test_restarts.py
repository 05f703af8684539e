"""A script that is started again: what it reuses, what brings a new search, and resuming with another winner."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from capped import QUIET
from filelock import FileLock

import autofit
from autofit.runner.local import LocalRunner
from autofit.scratch import temporary_folder
from autofit.trainers.script import BuiltScript
from autofit.tuning.digest import digest_of
from autofit.tuning.key import code_parts

pytestmark = pytest.mark.usefixtures("tuning")

LENGTHS = [12 + 7 * number % 30 for number in range(24)]
ONE = {"checkpointing": "none", "loss": "standard", "mlp": "whole", "batching": "fixed", "memory": "200MiB"}


def build(kind=transformers.Trainer, lengths=LENGTHS, more=None, **fields):
    usual = {"output_dir": "out", "per_device_train_batch_size": 4, "max_steps": 2, "optim": "sgd"}
    args = transformers.TrainingArguments(use_cpu=True, **QUIET | usual | fields)
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    return kind(tiny.model(), args, collator, tiny.token_rows(lengths), **more or {})


def smoothed(amount):
    def loss(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(outputs.logits.mT, labels, label_smoothing=amount)

    return {"compute_loss_func": loss}


@pytest.fixture
def trials(monkeypatch):
    """Lists the kind and the candidate of every trial that runs."""
    seen = []
    measure = LocalRunner.measure

    def watched(self, context, candidate, kind, deadline=None):
        seen.append((kind, candidate))
        return measure(self, context, candidate, kind, deadline)

    monkeypatch.setattr(LocalRunner, "measure", watched)
    return seen


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_the_same_script_runs_no_trial_and_another_loss_data_or_budget_searches_again(trials, capsys):
    pins = ONE | {"micro_batch": 4}
    first = autofit.tune_trainer(build(), **pins)
    trials.clear()
    again = autofit.tune_trainer(build(output_dir="elsewhere", learning_rate=1.0, seed=7), **pins)
    assert (again.folder, again.best, trials) == (first.folder, first.best, [])
    assert all(file.suffix in (".json", ".log", "") for file in first.folder.iterdir())
    priced = autofit.tune_trainer(build(), **pins, price=36)
    assert priced.best.run_cost == pytest.approx(priced.best.run_seconds / 100)

    folders = {first.folder}
    for trainer, settings, change in [
        (build(more=smoothed(0.1)), {}, "trainer.compute_loss_func, whose code the step runs"),
        (build(more=smoothed(0.2)), {}, "trainer.compute_loss_func"),
        (build(lengths=[*LENGTHS[1:], 13]), {}, "the lengths of train_dataset"),
        (build(), {"memory": "150MiB"}, "the budget"),
    ]:
        said(capsys)
        trials.clear()
        result = autofit.tune_trainer(trainer, **pins | settings)
        assert result.folder not in folders and "confirmation" in dict(trials)
        assert f": {change}. Model" in said(capsys)
        folders.add(result.folder)


class ReadsAFile(transformers.Trainer):
    """What its loss does depends on a file, which no key holds."""

    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        if Path(self.switch).exists():
            return outputs.loss + outputs.logits.square().mean()  # Of the padding too.
        return outputs.loss


@pytest.mark.slow
def test_a_stale_winner_fails_the_gradient_check_and_is_not_used(tmp_path, trials, capsys):
    def tuned():
        trainer = build(ReadsAFile, lengths=[200, 4, 4, 4] * 6)
        trainer.switch = str(tmp_path / "switch")
        return autofit.tune_trainer(trainer, **ONE | {"batching": ["fixed", "flat"]})

    first = tuned()
    assert first.best.candidate.batching == "flat"
    trials.clear()
    assert tuned().folder == first.folder and set(dict(trials)) == {"comparison"}
    (tmp_path / "switch").touch()
    assert tuned().best.candidate.batching == "fixed"
    assert "no longer passes the gradient check" in said(capsys)


@pytest.mark.slow
def test_jobs_that_share_a_folder_keep_their_own_winners_and_a_new_search_starts_from_the_old_one(trials):
    pins = ONE | {"out": "shared"}
    first = autofit.tune_trainer(build(), **pins, micro_batch=2)
    saved = (first.folder / "result.json").read_text()
    trials.clear()
    with FileLock(first.folder / ".lock"):
        second = autofit.tune_trainer(build(), **pins, micro_batch=[1, 2, 4])
    assert [candidate.micro_batch for kind, candidate in trials if kind == "screen"][:2] == [4, 2], "theirs, the old"
    assert autofit.load("shared").best == second.best
    trials.clear()
    assert autofit.tune_trainer(build(), **pins, micro_batch=2).best == first.best == autofit.load("shared").best
    assert not trials and (first.folder / "result.json").read_text() == saved

    (first.folder / "result.json").write_text(saved[:200])
    assert autofit.tune_trainer(build(), **pins, micro_batch=2).best.confirmed


@pytest.mark.slow
@pytest.mark.parametrize("function", ["tune", "tune_trainer"])
def test_resuming_with_another_winner_sees_each_row_once(function):
    fields = {"per_device_train_batch_size": 8, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}
    fields |= {"learning_rate": 0.1}
    seen = []

    def train(trainer, stops_after=None, **keywords):
        class Stop(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = state.global_step in (stops_after, 6)

        def see(_, args, kwargs):
            seen.extend(kwargs["input_ids"][:, 0].tolist())

        trainer.model.register_forward_pre_hook(see, with_kwargs=True)
        trainer.add_callback(Stop())
        trainer.train(**keywords)
        return trainer.model.state_dict()

    def tuned(**pins):
        trainer = build(**fields)
        if function == "tune_trainer":
            autofit.tune_trainer(trainer, **ONE | pins)
            return trainer
        data = {"train_dataset": trainer.train_dataset, "data_collator": trainer.data_collator}
        return transformers.Trainer(
            trainer.model, autofit.tune(trainer.model, trainer.args, **data, **ONE | pins), **data
        )

    expected = train(build(**fields, output_dir="unbroken"))
    rows, seen[:] = seen[:], []
    train(tuned(micro_batch=4), stops_after=2)
    found = train(
        tuned(micro_batch=1, checkpointing="non-reentrant", checkpoint_layers="all"), resume_from_checkpoint=True
    )
    assert seen == rows and len(rows) == 48
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


SCRIPT = """
import argparse, collections, dataclasses, functools, numpy, torch, transformers, weakref, helpers
cli = argparse.Namespace(alpha=0.5, resume="none")
KINDS = {"a", "b", "c"}
config = {"beta": numpy.int64(21), "mode": "mean", "folder": "runs/monday"}
layered = collections.UserDict(gamma=31)
slotted = dataclasses.make_dataclass("Slotted", ["delta"], slots=True)(41)
gone = weakref.proxy(torch.nn.Identity())
focal = torch.nn.CrossEntropyLoss(label_smoothing=0.1)

class Weighs:
    power = 2
    def __init__(self):
        self.scale, self.made_at = 3, 111
    def __call__(self, loss):
        return self.scale * loss**self.power

weighs = Weighs()

def term(loss, by):
    return loss * by

third = functools.partial(term, by=7)

@torch.enable_grad()
def loss(logits, labels):
    # A comment.
    logits = gone or logits * config["beta"] * layered["gamma"] * slotted.delta * len(config["mode"])
    return third(weighs(focal(logits, labels))) * cli.alpha + helpers.penalty(logits) + ("x" in {"x", "y"}) + len(KINDS)
"""
HELPERS = "def penalty(logits):\n    return 0.01 * logits.mean()\nUNUSED = 5\n"


def digest_of_loss(monkeypatch, old="", new=""):
    helpers = type(sys)("helpers")
    exec(HELPERS.replace(old, new), vars(helpers))
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    script = {"__name__": "script"}
    exec(SCRIPT.replace(old, new), script)
    return digest_of(script["loss"])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("alpha=0.5", "alpha=0.6", True),
        ("smoothing=0.1", "smoothing=0.2", True),
        ("power = 2", "power = 3", True),
        ("3, 111", "4, 111", True),
        ("by=7", "by=8", True),
        ("loss * by", "loss / by", True),
        ("0.01", "0.02", True),
        ("* cli.alpha +", "* cli.alpha -", True),
        ("(21)", "(22)", True),
        ('"mean"', '"sum"', True),
        ("=31", "=32", True),
        ("(41)", "(42)", True),
        ("monday", "tuesday", False),
        ('resume="none"', 'resume="checkpoint-4"', False),
        ("3, 111", "3, 222", False),
        ("# A comment.", "# Another,\n    # on two lines.", False),
        ("UNUSED = 5", "UNUSED = 6", False),
    ],
)
def test_a_digest_changes_with_what_the_loss_computes_and_with_nothing_else(old, new, matters, monkeypatch):
    assert (digest_of_loss(monkeypatch, old, new) != digest_of_loss(monkeypatch)) == matters


def test_the_key_names_a_changed_argument_or_frozen_weight_and_holds_no_secret(monkeypatch):
    def changes(trainer):
        then, now = (code_parts(BuiltScript.of(each), []) for each in (build(), trainer))
        assert "hf_secret" not in str(now)
        return {name for name in then | now if then.get(name) != now.get(name)}

    frozen = build()
    frozen.model.lm_head.requires_grad_(False)
    hooked = build()
    hooked.model.lm_head.register_forward_hook(lambda *_: None)
    assert changes(frozen) == {"what trains"}
    assert changes(hooked) == {"your code in the model", "whose code the step runs"}
    assert changes(build(max_grad_norm=0.5, run_name="second", hub_token="hf_secret")) == {"args.max_grad_norm"}

    weighs_by_batch = build()
    weighs_by_batch.model_accepts_loss_kwargs = False
    assert changes(weighs_by_batch) == {"trainer.model_accepts_loss_kwargs"}
    with_beams = build()
    with_beams.model.generation_config.num_beams = 4
    assert changes(with_beams) == {"the model"}
    with monkeypatch.context() as launcher:
        launcher.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
        launched_in_bf16 = build()
    assert changes(launched_in_bf16) == {"the mixed precision"}


def test_a_patch_to_the_trainers_own_class_changes_the_key(monkeypatch):
    script = BuiltScript.of(build())
    before = code_parts(script, [])
    monkeypatch.setattr(transformers.Trainer, "compute_loss", lambda self, model, inputs, **_: model(**inputs).loss)
    assert code_parts(script, []) != before


def test_a_killed_process_leaves_no_folder_past_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    killed = """
        import os
        from autofit.scratch import temporary_folder
        with temporary_folder():
            os._exit(9)
    """
    with temporary_folder() as living:
        subprocess.run([sys.executable, "-c", textwrap.dedent(killed)], env=os.environ | {"TMPDIR": str(tmp_path)})
        assert len(list(tmp_path.iterdir())) == 2
        with temporary_folder() as next_start:
            assert set(tmp_path.iterdir()) == {living, next_start}
