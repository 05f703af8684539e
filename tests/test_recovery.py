"""A run that meets a real OOM ends as one that met none, or stops where it can be resumed."""

import contextlib
import ctypes
import functools
import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import squeezed
import tiny
import torch
import transformers
from squeezed import Squeeze, WeighsClasses, build, leave, outcome, recovering

import autofit
from autofit.spec.knobs import Candidate
from autofit.step.recovery.ladder import Ladder, Rung, rungs_for
from autofit.step.recovery.rewind import Buffers

OURS = ("oom_recoveries", "oom_slowed_steps")


def assert_same_run(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=2e-5, rtol=1e-4)
    for ours, theirs in zip(found[1][:-1], expected[1][:-1], strict=True):
        timed = [name for name in theirs if re.search("runtime|per_second", name)]
        ours, theirs = ({k: v for k, v in each.items() if k not in (*OURS, *timed)} for each in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-5)


def squeezed_and_not(make, left_by_step, **knobs):
    trainer = recovering(make(), **knobs)
    trainer.add_callback(Squeeze(left_by_step))
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        found = outcome(trainer)
    return found, outcome(make()), printed.getvalue(), getattr(trainer, "calls", None)


def own_loss():
    return build(WeighsClasses, gradient_accumulation_steps=1)


def with_dropout():
    return build(model=tiny.model(**squeezed.SHAPE, attention_dropout=0.2), per_device_train_batch_size=4)


def dpo():
    import own_trainers

    fields = {"optim": "sgd", "learning_rate": 0.02, "max_steps": 4, "logging_strategy": "steps", "logging_steps": 1}
    return own_trainers.build("reward", rows=own_trainers.pairs(longest=200), **fields)


def test_memory_that_is_taken_and_given_back_changes_nothing_but_the_speed(elsewhere):
    found, expected, printed, _ = elsewhere(squeezed_and_not, build, {2: 20, 4: None})
    assert_same_run(found, expected)
    assert re.fullmatch(r"autofit: step 2 ran out of memory, and ran again with \d rows? at a time\..*\n", printed)
    assert [[entry.get(name) for name in OURS] for entry in found[1][:4]] == [[None, None], [1, 1], [1, 2], [1, 2]]


def test_a_users_loss_keeps_its_batch_and_its_logs(elsewhere):
    found, expected, printed, calls = elsewhere(squeezed_and_not, own_loss, {2: 16, 3: None})
    assert_same_run(found, expected)
    assert "gradient caching" in printed and 4 <= calls <= 4 + 5


@pytest.mark.slow
def test_a_forward_pass_that_fails_in_the_backbone_does_not_call_the_users_loss_again(elsewhere):
    found, expected, printed, calls = elsewhere(squeezed_and_not, own_loss, {2: 42, 3: None})
    assert_same_run(found, expected)
    assert "checkpointed" in printed and calls == 4


@pytest.mark.slow
def test_a_step_that_runs_again_draws_the_same_dropout(elsewhere):
    found, expected, printed, _ = elsewhere(squeezed_and_not, with_dropout, {2: 28})
    assert_same_run(found, expected)
    assert "checkpointed" in printed


@pytest.mark.slow
def test_dynamic_batching_makes_smaller_groups(elsewhere):
    found, expected, printed, _ = elsewhere(squeezed_and_not, build, {2: 30}, batching="flat", micro_tokens=1024)
    assert_same_run(found, expected)
    assert "% of the tokens" in printed


@pytest.mark.slow
def test_trls_metrics_count_a_step_once(elsewhere):
    found, expected, printed, _ = elsewhere(squeezed_and_not, dpo, {2: 30}, objective="reward", seq=210)
    assert_same_run(found, expected)
    assert "ran out of memory" in printed


def dpo_with_some_adapters_frozen():
    import own_trainers

    class Freezes(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            model.get_base_model().model.layers[0].requires_grad_(False)

    fields = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "logging_strategy": "steps", "logging_steps": 1}
    trainer = own_trainers.build("dpo-lora", rows=own_trainers.pairs(longest=200), **fields)
    trainer.add_callback(Freezes)
    return trainer


@pytest.mark.slow
def test_adapters_that_a_references_pass_thaws_are_frozen_again_for_each_part_of_the_batch(elsewhere):
    make = dpo_with_some_adapters_frozen
    found, expected, printed, _ = elsewhere(squeezed_and_not, make, {1: 110}, objective="dpo", seq=210)
    assert_same_run(found, expected)
    assert "at a time" in printed


def long_rows_later():
    data = squeezed.rows(32) + squeezed.rows(16, longest=400) + squeezed.rows(16)
    return build(data=data, train_sampling_strategy="sequential")


@pytest.mark.slow
def test_rows_that_are_longer_than_any_measured_start_on_a_safe_rung(elsewhere):
    found, expected, printed, _ = elsewhere(squeezed_and_not, long_rows_later, {1: 100})
    assert_same_run(found, expected)
    assert not printed and "oom_recoveries" not in found[1][-1]


def evaluated(kind):
    def scores(prediction):
        return {"mean": float(prediction.predictions.mean()), "first": float(prediction.predictions[:, 3, 7].std())}

    trainers = [build(kind, more={"compute_metrics": scores}, per_device_eval_batch_size=32) for _ in range(2)]
    expected = trainers[0].predict(squeezed.rows(32))
    recovering(trainers[1])
    leave(26)
    try:
        found = trainers[1].predict(squeezed.rows(32))
    finally:
        leave(None)
    return found, expected, trainers[1].recovery.recoveries


@pytest.mark.parametrize("kind", [transformers.Trainer, pytest.param(WeighsClasses, marks=pytest.mark.slow)])
def test_a_prediction_gives_the_same_outputs_in_the_same_order(elsewhere, kind):
    found, expected, recoveries = elsewhere(evaluated, kind)
    assert recoveries == 1
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-5)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


def stopped_and_resumed(make, squeeze, fallbacks=None):
    trainer = recovering(make(), fallbacks)
    trainer.add_callback(Squeeze(*squeeze))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        outcome(trainer)
    assert isinstance(caught.value, autofit.AutofitError)
    saved = re.search(r"resume_from_checkpoint='(.+)'", str(caught.value))
    return str(caught.value), saved and outcome(make(), resume_from_checkpoint=saved[1]), outcome(make())


def too_long_a_row():
    data = squeezed.rows(35) + squeezed.rows(1, longest=1500) + squeezed.rows(28)
    return build(data=data, train_sampling_strategy="sequential", optim="adamw_torch", learning_rate=1e-4)


@pytest.mark.slow
def test_when_the_safest_rung_fails_the_last_step_is_saved_and_the_error_says_why(elsewhere):
    message, resumed, expected = elsewhere(stopped_and_resumed, too_long_a_row, ({3: 20},))
    assert "Step 3 ran out of memory, even with 1 row at a time, 4 layers checkpointed." in message
    assert "has 1,500 tokens, and is row 4 of micro-batch 1." in message
    assert "It asked for" in message and "rows of up to 128 tokens have fitted" in message
    np.testing.assert_allclose(resumed[0], expected[0], atol=1e-6)


def noisy(output_dir):
    model = tiny.model(**squeezed.SHAPE, attention_dropout=0.2)
    return build(model=model, data=squeezed.rows(32), output_dir=output_dir)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [2, 3], ids=["at an epoch's end", "inside an epoch"])
def test_a_rescued_run_resumes_with_its_own_dropout_and_spares_an_earlier_runs_files(elsewhere, tmp_path, finished):
    earlier = tmp_path / f"checkpoint-{finished}"
    earlier.mkdir()
    make = functools.partial(noisy, tmp_path)
    message, resumed, expected = elsewhere(stopped_and_resumed, make, ({finished + 1: 30},), fallbacks=())
    assert f"Step {finished} is saved" in message and not list(earlier.iterdir())
    np.testing.assert_allclose(resumed[0], expected[0], atol=1e-6)


def saved_with_little_room_for_the_optimizer():
    trainer = recovering(wide(save_strategy="steps", save_steps=2, save_total_limit=2, max_steps=6))
    trainer.add_callback(Squeeze({4: 22}, "on_pre_optimizer_step"))
    trainer.add_callback(Looks())
    outcome(trainer)
    return Looks.seen, sorted(os.listdir(trainer.args.output_dir))


class Looks(transformers.TrainerCallback):
    seen = None

    def on_optimizer_step(self, args, state, control, **_):
        leave(None)
        if state.global_step == 3:
            Looks.seen = sorted(name.partition("-")[0] for name in os.listdir(args.output_dir))


@pytest.mark.slow
def test_a_save_before_an_optimizer_that_then_fits_leaves_the_users_checkpoints_as_they_were(elsewhere):
    meanwhile, afterwards = elsewhere(saved_with_little_room_for_the_optimizer)
    assert meanwhile == ["checkpoint", "rescued"] and afterwards == ["checkpoint-4", "checkpoint-6"]


def wide(**fields):
    model = tiny.model(**squeezed.SHAPE, vocab_size=16000)
    data = squeezed.rows(longest=44)
    return build(model=model, data=data, optim="adamw_torch", per_device_train_batch_size=1, **fields)


@pytest.mark.slow
def test_weights_that_the_optimizer_half_changed_are_not_saved(elsewhere):
    message, resumed, expected = elsewhere(stopped_and_resumed, wide, ({3: 6}, "on_pre_optimizer_step"))
    assert "Step 3 ran out of memory in the optimizer." in message and "Step 2 is saved." in message
    np.testing.assert_allclose(resumed[0], expected[0], atol=1e-6)


class Attacks(transformers.Trainer):
    """FGM: it moves the embeddings along their gradient, takes a second pass, and puts them back."""

    def training_step(self, model, inputs, *args):
        first = {name: values[:1] for name, values in inputs.items()}
        loss = super().training_step(model, first, *args)
        weight = model.get_input_embeddings().weight
        before = weight.data.clone()
        weight.data.add_(weight.grad.sign(), alpha=0.01)
        if self.state.global_step == 2:
            torch.empty(2**40)
        weight.data.copy_(before)
        return loss


def attacking():
    return build(Attacks)


def attacked():
    trainer = recovering(attacking())
    leave(500)
    with pytest.raises(autofit.AutofitError) as caught:
        outcome(trainer)
    return str(caught.value), os.listdir(trainer.args.output_dir)


@pytest.mark.slow
def test_a_step_that_has_changed_the_weights_is_neither_run_again_nor_saved(elsewhere):
    message, files = elsewhere(attacked)
    assert "after your code had changed the weights" in message and "Nothing was saved" in message
    assert not files


def test_another_error_is_raised_as_it_is():
    class Fails(WeighsClasses):
        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            raise RuntimeError("CUDA error: an illegal memory access was encountered, and then out of memory.")

    trainer = recovering(build(Fails))
    with pytest.raises(RuntimeError, match="illegal memory access") as caught:
        trainer.train()
    assert type(caught.value) is RuntimeError and trainer.calls == 1


def test_an_oom_that_the_caller_is_handling_does_not_make_a_later_error_one():
    class Fails(WeighsClasses):
        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            raise KeyError("weights")

    trainer = recovering(build(Fails))
    try:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    except torch.OutOfMemoryError:
        for work in (trainer.train, lambda: trainer.evaluate(squeezed.rows(8))):
            with pytest.raises(KeyError):
                work()
    assert trainer.calls == 2


def test_a_step_whose_loss_begins_to_read_dropped_padding_runs_again_with_it():
    class ReadsPaddingLater(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + self.state.global_step * 100 * output.logits.square().mean()

    def make():
        return build(ReadsPaddingLater, data=tiny.token_rows([5, 40, 9, 12] * 8), model=tiny.model(), max_steps=2)

    trainer = recovering(make(), batching="flat")
    assert_same_run(outcome(trainer), outcome(make()))
    assert trainer.splitter.distinct.has_read_padding and trainer.recovery.recoveries == 0


def test_rows_that_lie_end_to_end_are_not_taken_for_one_long_row():
    trainer = build(data=squeezed.rows(16, longest=48), model=tiny.model(), max_steps=1)
    trainer.data_collator = transformers.DataCollatorWithFlattening()
    recovering(trainer, seq=48).train()
    assert trainer.recovery.slowed_steps == 0


def test_buffers_are_put_back_whether_a_pass_wrote_to_them_or_replaced_them():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Identity())
    model.register_buffer("queue", torch.zeros(3))
    model[1].register_buffer("qweight", torch.zeros(8, 8, dtype=torch.int32))
    buffers = Buffers(model)
    restore = buffers.remembered()
    model(torch.randn(4, 2))
    model.queue = torch.ones(5)
    restore()
    assert model.queue.tolist() == [0, 0, 0] and model[0].running_var.tolist() == [1, 1]
    assert model[0].num_batches_tracked == 0 and len(buffers.current()) == 4


def allocated_bytes():
    """What malloc has handed out. The size of the heap also counts its holes."""

    class Counts(ctypes.Structure):
        _fields_ = [(f"count_{number}", ctypes.c_size_t) for number in range(10)]

    count = ctypes.CDLL(None).mallinfo2
    count.restype = Counts
    counts = count()
    return counts.count_4 + counts.count_7  # Mapped apart, and in the heap.


def memory_after_each_recovery():
    class Alternates(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            recoveries = trainer.recovery.recoveries
            fitted = state.global_step // 2 - recoveries  # Holes in the heap give room that the cap does not count.
            leave(None if state.global_step % 2 == 0 else max(20 - 2 * fitted, 0))
            held.append((recoveries, allocated_bytes()))
            control.should_training_stop = recoveries > 100

    held = []
    fields = {
        "max_steps": 300,
        "data": tiny.token_rows([128] * 16),
        "gradient_accumulation_steps": 1,
        "per_device_train_batch_size": 4,
    }
    model = tiny.model(num_hidden_layers=1, intermediate_size=3072)  # Its large tensors never come from the heap.
    trainer = recovering(build(model=model, **fields, logging_strategy="no"))
    trainer.add_callback(Alternates)
    outcome(trainer)
    return dict(held)


@pytest.mark.slow
def test_memory_after_100_recoveries_is_what_it_was_after_one(elsewhere):
    held = elsewhere(memory_after_each_recovery)
    assert held[100] - held[1] < 3 * squeezed.MIB


def test_the_ladder_has_smaller_groups_then_checkpointing_then_caching_then_offload():
    winner = Candidate(micro_batch=4, checkpointing="non-reentrant", checkpoint_layers=2)
    stock = rungs_for(winner, ("split", "checkpointing", "offload"), layers=8, sequences=1)
    assert stock == [Rung(4), Rung(2), Rung(1), Rung(1, depth=5), Rung(1, depth=8), Rung(1, depth=8, offload=True)]
    own = rungs_for(winner, ("checkpointing", "gradient_caching"), layers=8, sequences=1)
    assert [(rung.rows, rung.depth, rung.caching) for rung in own[2:]] == [(4, 8, 0), (4, 8, 2), (4, 8, 1)]
    assert rungs_for(winner, (), layers=8, sequences=1) == [Rung(4)]


def test_a_size_that_failed_is_tried_ever_less_often_but_at_once_when_memory_returns():
    free = [50 * squeezed.MIB]
    ladder = Ladder([Rung(2), Rung(1)], [1000, 2000], lambda: free[0])
    tried = []
    for step in range(1, 200):
        if ladder.first_to_try(400, step) == 0:
            tried.append(step)
            ladder.note_failure(0, 400, step)
        ladder.note_success(1, 400)
    waits = np.diff(tried)
    assert len(tried) < 8 and waits[0] > 2 and (waits[1:] > 1.5 * waits[:-1]).all()
    assert ladder.first_to_try(100, 200) == 0 and ladder.first_to_try(400, 200) == 1
    free[0] *= 2
    assert ladder.first_to_try(400, 200) == 0 and ladder.first_to_try(1500, 200) == 1


def on_two_ranks(job, folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    script = os.path.join(os.path.dirname(__file__), "job_with_a_squeezed_rank.py")
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    return subprocess.run([*command, script, job, folder], env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_one_ranks_oom_changes_no_ranks_weights(tmp_path):
    done = on_two_ranks("recovers", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(re.findall(r"rank \d, \w+: same", done.stdout)) == 2 * 3, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("job", ["ends", "sharded"])
def test_an_oom_with_no_way_out_ends_every_rank_with_one_error(tmp_path, job):
    done = on_two_ranks(job, tmp_path)
    assert done.returncode == 0, done.stderr[:3000]
    errors = [(tmp_path / f"error-{rank}").read_text() for rank in range(2)]
    assert errors[0] == errors[1] and "Step 3 ran out of memory" in errors[0], done.stderr[-3000:]
    assert "on rank 1" in errors[0] and ("Step 2 is saved" in errors[0]) == (job == "ends")
    assert done.stdout.count("resumed to the same weights") == (2 if job == "ends" else 0), done.stderr[-3000:]
