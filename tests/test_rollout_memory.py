"""GRPO and RLOO in a real search, under a real cap and on two ranks."""

import contextlib
import io
import json
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import rollouts
import tiny
import torch
from rollouts import build, fixed_completions, outcome, tuned
from squeezed import Squeeze, leave
from test_rollouts import assert_alike

import autofit
from autofit.hf.trl import fused_scoring_wrapped
from autofit.trainers.script import BuiltScript
from autofit.trainers.script_file import read_script, write_script

WIDE = {"hidden_size": 32, "intermediate_size": 8192, "num_hidden_layers": 1, "head_dim": 8}
"""With no graph, a row of 100 tokens takes about 10 MiB."""


def with_reward_model(**shape):
    model = tiny.model("llama", "AutoModelForSequenceClassification", num_labels=1, **shape)
    return {"reward_funcs": [rollouts.Reward(), model], "reward_processing_classes": [None, tiny.tokenizer()]}


def squeezed(has_fixed_completions):
    def new_trainer():
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_steps": 2}
        more = with_reward_model(**WIDE) if has_fixed_completions else None
        return build("RLOO", tiny.model(**WIDE), rollouts.prompts(8, 100), more=more, **sizes)

    trainer = tuned(new_trainer(), seq=108)
    trainer.add_callback(Squeeze({2: 45}))
    with fixed_completions() if has_fixed_completions else contextlib.nullcontext():
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            ours = outcome(trainer)
        leave(None)
        theirs = outcome(new_trainer()) if has_fixed_completions else None
    return ours, theirs, printed.getvalue(), trainer.reward_funcs[0].asked


@pytest.mark.slow
def test_scoring_a_reward_model_and_training_recover_to_trls_weights(elsewhere):
    (weights, logs), theirs, printed, asked = elsewhere(squeezed, True)
    assert "scoring ran out of memory" in printed and asked == 2 * 8
    assert logs[-1]["oom_recoveries"] == 3
    logs = [{name: value for name, value in entry.items() if not name.startswith("oom_")} for entry in logs]
    assert_alike((weights, logs), theirs)


@pytest.mark.slow
def test_generation_recovers_in_pieces_and_says_so(elsewhere):
    (_, logs), _, printed, asked = elsewhere(squeezed, False)
    assert "generation ran out of memory" in printed and "the samples differ" in printed
    assert logs[-1]["step"] == 2 and asked == 2 * 8


class PaidReward(rollouts.Reward):
    """It cannot be copied to a worker, as a client of a service cannot."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.slow
def test_a_search_cuts_generation_counts_a_reward_model_asks_for_no_reward_and_is_reused(tmp_path, capsys):
    def new_trainer():
        more = with_reward_model(**rollouts.SMALL | {"vocab_size": 2**17})  # 16 MiB.
        more["reward_funcs"][0] = PaidReward()
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "steps_per_generation": 32}
        return build(model=tiny.model(**WIDE), data=rollouts.prompts(8, 100), more=more, max_steps=1, **sizes)

    settings = {"memory": "120MiB", "checkpointing": "none", "micro_batch": 1, "trials": 1, "out": tmp_path}
    trainer = new_trainer()
    best = autofit.tune_trainer(trainer, **settings).best
    assert trainer.reward_funcs[0].asked == 0
    assert best.breakdown.weights_bytes > 16 * tiny.MIB and best.rollout.reward_batch
    assert best.rollout.generation_batch in (4, 8), "at about 10 MiB a row"
    assert "the samples differ" in " ".join(capsys.readouterr().err.split())

    again = new_trainer()
    assert autofit.tune_trainer(again, **settings).best.rollout == best.rollout
    assert "Reusing the winner" in capsys.readouterr().err
    again.train()
    assert again.reward_funcs[0].asked == 32 and "pieces" in capsys.readouterr().err


def test_no_worker_gets_a_vllm_client_a_tool_or_a_reward_function(tmp_path):
    trainer = build(more={"reward_funcs": PaidReward()})
    trainer.vllm_generation = types.SimpleNamespace(client=threading.Lock())
    trainer.tools = trainer._standalone_tools = [PaidReward()]
    write_script(BuiltScript.of(trainer), tmp_path / "script.pt", batch=None)
    parts = read_script(tmp_path / "script.pt", "cpu").parts
    assert parts["vllm_generation"] is parts["reward_funcs"] is None and not any(map(callable, parts["tools"]))


def test_a_workers_copy_of_the_head_can_be_spared_tokens_as_the_users_is(tmp_path):
    write_script(BuiltScript.of(build()), tmp_path / "script.pt", batch=None)
    model = read_script(tmp_path / "script.pt", "cpu").model
    seen = []
    ids = torch.tensor([[7, 8, 9]])
    with fused_scoring_wrapped(lambda score, hidden, labels: seen.append(len(hidden)) or score(hidden, labels)):
        model(input_ids=ids, labels=ids, fused_lm_head=True)
    assert seen == [2]


@pytest.mark.slow
def test_two_ranks_end_at_trls_weights_and_logs(tmp_path):
    script = Path(__file__).with_name("job_with_rollouts.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script, tmp_path]
    job = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert job.returncode == 0, job.stderr[-4000:]
    for rank in (0, 1):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert report["apart"] < 2e-6 and report["asked"] == 4 * 6
        for ours, theirs in zip(report["logs"], report["their_logs"], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
