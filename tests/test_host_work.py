"""A tuned trainer spares the host's work in each pass, and logs and behaves as Trainer does."""

import copy
import math

import peft
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from counting import DeviceReads, PythonCalls, counted

from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.trainers.builder import KeptSplit
from autofit.trainers.supervised import SupervisedBuilder
from autofit.trainers.user_run import equip_users_trainer

MICRO_BATCHES = 4
ROWS = tiny.token_rows([12] * 24)
slow = pytest.mark.slow


def stock(folder, model=None, callbacks=(), kind=transformers.Trainer, **fields):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": MICRO_BATCHES, "max_steps": 2}
    args = transformers.TrainingArguments(folder, use_cpu=True, optim="sgd", **QUIET | sizes | fields)
    return kind(model or tiny.model(num_hidden_layers=1), args, train_dataset=ROWS, callbacks=list(callbacks))


def builder_of(micro_batch=2, **knobs):
    return SupervisedBuilder(
        workload=Workload(model="tiny", seq=12, effective_batch=8),
        candidate=Candidate(micro_batch=micro_batch, accumulation=8 // micro_batch, **knobs),
        device="cpu",
        layers=1,
        kept_split=KeptSplit(2, MICRO_BATCHES),
    )


def tuned(trainer, **knobs):
    builder = builder_of(**knobs)
    builder.set_up(trainer.model)
    equip_users_trainer(builder, trainer)
    return trainer


def logs(trainer):
    trainer.train()
    return [(entry.get("loss"), entry.get("total_flos")) for entry in trainer.state.log_history]


def test_a_step_neither_sets_the_mode_nor_counts_the_parameters(tmp_path):
    before = counted(stock(tmp_path), PythonCalls()).by_name
    after = counted(tuned(stock(tmp_path)), PythonCalls()).by_name
    repeated = [name for name in before if name.endswith((".num_parameters", "Module.train"))]
    assert len(repeated) == 2
    assert all(before[name] >= MICRO_BATCHES and after[name] == 0 for name in repeated)


def test_a_step_reads_its_label_counts_once_and_its_losses_never(tmp_path):
    assert counted(stock(tmp_path), DeviceReads()).by_file["trainer.py"] == 2 * MICRO_BATCHES
    reads = counted(tuned(stock(tmp_path), loss="chunked"), DeviceReads()).by_file
    assert (reads["trainer.py"], reads["chunked_loss.py"], reads["host_work.py"]) == (0, 0, 1)


@slow
def test_a_regrouped_pass_has_its_labels_counted_on_the_host(tmp_path):
    reads = counted(tuned(stock(tmp_path), loss="chunked", micro_batch=1), DeviceReads()).by_file
    assert (reads["trainer.py"], reads["chunked_loss.py"], reads["host_work.py"]) == (0, 0, 0)


@slow
@pytest.mark.parametrize("micro_batch", [1, 2])
def test_labels_that_were_counted_ahead_give_the_stock_loss(tmp_path, micro_batch):
    plain, chunked = stock(tmp_path), tuned(stock(tmp_path), loss="chunked", micro_batch=micro_batch)
    for trainer in (plain, chunked):
        masked = [[-100] * (at % 9) + row["labels"][at % 9 :] for at, row in enumerate(ROWS)]
        trainer.train_dataset = [row | {"labels": labels} for row, labels in zip(ROWS, masked, strict=True)]
    assert chunked.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-6)


@pytest.mark.parametrize("filters", [True, pytest.param(False, marks=slow)])
def test_the_logs_are_trainers_own_through_a_nan_and_new_weights(tmp_path, filters):
    class Meddling(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            assert args.logging_nan_inf_filter is filters
            model.model.norm.variance_epsilon = math.nan if state.global_step == 1 else 1e-6

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.zero_grad()

        def on_step_end(self, args, state, control, model, **_):
            model.model.norm.variance_epsilon = 1e-6
            model.add_module(f"added_{state.global_step}", torch.nn.Linear(3, 3))

    fields = {"logging_strategy": "steps", "logging_steps": 2, "max_steps": 4, "logging_nan_inf_filter": filters}
    wanted = logs(stock(tmp_path, callbacks=[Meddling], **fields))
    assert math.isfinite(wanted[0][0]) is filters
    assert repr(logs(tuned(stock(tmp_path, callbacks=[Meddling], **fields)))) == repr(wanted)


def test_a_module_that_was_put_in_eval_mode_trains_again_in_the_next_pass(tmp_path):
    class Evaluating(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            assert model.model.norm.training
            model.model.norm.eval()

    tuned(stock(tmp_path, callbacks=[Evaluating], max_steps=1)).train()


@slow
def test_a_train_method_of_the_users_is_called_for_every_pass(tmp_path):
    class Counting(torch.nn.Identity):
        calls = 0

        def train(self, mode=True):
            self.calls += 1
            return super().train(mode)

    plain, own = stock(tmp_path), stock(tmp_path)
    plain.model.extra, own.model.extra = Counting(), Counting()
    plain.train(), tuned(own).train()
    assert own.model.extra.calls == plain.model.extra.calls


@slow
def test_a_copy_that_a_step_makes_of_the_model_has_a_mode_of_its_own(tmp_path):
    class Copying(transformers.Trainer):
        def training_step(self, model, *args, **kwargs):
            assert not copy.deepcopy(model).eval().training and model.training
            return super().training_step(model, *args, **kwargs)

    model = peft.get_peft_model(tiny.model(), peft.LoraConfig()).train()
    tuned(stock(tmp_path, model, kind=Copying)).train()
    assert not {"train", "num_parameters"} & vars(model).keys()


def test_a_trial_that_also_answers_for_bare_arguments_runs_the_stock_step(tmp_path):
    trainer = stock(tmp_path)
    builder_of().equip(trainer)
    assert type(trainer) is transformers.Trainer
