"""Real workers: they run out of memory, die and hang, and the runner goes on."""

import os
import signal
import threading
import time

import pytest
import tiny
from tiny import MIB

from autofit.runner import local
from autofit.spec.facts import SearchContext
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.workload import Workload

SMALL = Candidate(micro_batch=1, accumulation=8, checkpointing="non-reentrant", checkpoint_layers="all")


@pytest.fixture(scope="module")
def context(runner):
    found = runner.probe(Workload(model="deep", seq=256, effective_batch=8, config=tiny.config(**tiny.DEEP)))
    return SearchContext(workload=found.workload, model=found.model, device=found.device, budget_bytes=60 * MIB)


def test_after_fifty_ooms_in_one_worker_what_fitted_still_fits(runner, context):
    before = runner.measure(context, SMALL, "screen")
    worker = runner.worker_pid
    outcomes = [runner.measure(context, Candidate(micro_batch=8), "screen").outcome for _ in range(50)]
    after = runner.measure(context, SMALL, "screen")
    assert outcomes == ["oom"] * 50
    assert runner.worker_pid == worker
    assert before.fits and after.fits
    assert abs(after.peak_bytes - before.peak_bytes) < 10 * MIB


@pytest.mark.slow
def test_a_confirmation_runs_in_a_worker_of_its_own(runner, context):
    runner.measure(context, SMALL, "screen")
    screening_worker = runner.worker_pid
    confirmation = runner.measure(context, SMALL, "confirmation")
    assert confirmation.confirmed and confirmation.load_seconds > 0.01
    with pytest.raises(ProcessLookupError):
        os.kill(screening_worker, 0)


@pytest.mark.slow
def test_one_model_serves_each_precision_and_mode_in_turn(runner, context):
    """The audit would refuse a trial that inherited the last one's autocast, checkpointing or loss."""
    changes = [{"autocast": "bf16"}, {"loss": "chunked"}, {"checkpointing": "reentrant", "checkpoint_layers": 4}, {}]
    trials = [runner.measure(context, SMALL.with_knobs(**change), "screen") for change in changes]
    assert [(trial.outcome, trial.reason) for trial in trials] == [("fits", None)] * 4


@pytest.mark.parametrize(("sent", "outcome"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "timeout")])
@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_is_replaced(runner, context, monkeypatch, sent, outcome):
    runner.measure(context, SMALL, "screen")
    victim = runner.worker_pid
    os.kill(victim, signal.SIGSTOP)  # So that the job is surely unfinished when the signal comes.
    threading.Timer(0.3, os.kill, (victim, sent)).start()
    with monkeypatch.context() as patched:
        patched.setattr(local, "SILENCE_SECONDS", 2)
        lost = runner.measure(context, SMALL, "screen")
    assert (lost.outcome, lost.worker_lost, lost.peak_bytes) == (outcome, True, None)
    assert runner.measure(context, SMALL, "screen").fits
    assert runner.worker_pid != victim


def test_a_deadline_ends_the_trial_without_a_verdict(runner, context):
    with pytest.raises(TimeoutError):
        runner.measure(context, SMALL, "screen", deadline=time.monotonic())
    assert runner.worker_pid is None


@pytest.mark.parametrize("kind", ["screen", "confirmation"])
@pytest.mark.slow
def test_a_batch_that_fits_only_unpadded_does_not_fit(runner, kind):
    # Each of the three layers keeps a mask of 2 x 2048 x 2048 floats, 32 MiB.
    found = runner.probe(Workload(model="long", seq=2048, effective_batch=2, config=tiny.config()))
    facts = {"workload": found.workload, "model": found.model, "device": found.device}
    tight = runner.measure(SearchContext(**facts, budget_bytes=130 * MIB), Candidate(micro_batch=2), kind)
    assert tight.outcome == "oom" and "padded batch" in tight.reason
    roomy = runner.measure(SearchContext(**facts, budget_bytes=260 * MIB), Candidate(micro_batch=2), kind)
    assert roomy.fits and roomy.peak_allocated_bytes < 120 * MIB < roomy.peak_bytes - 20 * MIB
    assert roomy.peak_bytes == roomy.padded_peak_bytes
