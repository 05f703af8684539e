"""Searching for a job of two processes, and running what it finds under the real launchers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import job_on_two_ranks as job
import psutil
import pytest
import tiny
import torch
import transformers
from capped import QUIET

import autofit
from autofit.api.context import search_context
from autofit.runner.local import LocalRunner
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

TWO = {"processes": 2, "batch": 8}


def launch(launcher, task, *runs):
    """`launcher` is a command as the result prints it, ending in train.py."""
    program, *words = launcher.split()[:-1]
    module = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}[program]
    command = [sys.executable, "-m", module, *words, job.__file__, task, *map(str, runs)]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=runs[0], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return [[json.loads(Path(run, f"rank-{rank}.json").read_text()) for rank in (0, 1)] for run in runs]


@pytest.mark.slow
def test_the_winner_trains_under_torchrun_within_the_cap(search, tmp_path):
    pins = tiny.PLAIN | {"method": "full", "checkpoint_layers": "0,all", "checkpointing": "none,non-reentrant"}
    model = tiny.folder(tmp_path, **tiny.DEEP)
    settings = {"seq": 256, "memory": "80MiB", "trials": 2, "out": tmp_path / "run", **TWO, **pins}
    (search(model, **settings).folder / "accelerate.yaml").unlink()
    result = search(model, **settings)
    assert "num_processes: 2" in (result.folder / "accelerate.yaml").read_text(), "an ended search writes it again"
    best = result.best
    assert best.knobs["parallel"] == "ddp" and best.knobs["micro_batch"] * best.knobs["accumulation"] == 4
    [ranks] = launch(result.launch.command, "train_under_the_cap", result.folder)
    for rank in ranks:
        assert not rank["ran_out"] and rank["rows"] == [4, 4, 4]
        assert max(rank["peaks"]) == pytest.approx(best.peak_bytes, abs=10 * tiny.MIB)
    with pytest.raises(autofit.AutofitError, match="measured on 2 processes, and this job has 1"):
        result.apply(transformers.TrainingArguments(tmp_path, use_cpu=True))


@pytest.mark.slow
def test_gradients_on_two_ranks_equal_those_on_one_and_fsdp_really_shards(search, tmp_path):
    cases = [("llama", "AutoModelForCausalLM", "ddp"), ("bert", "AutoModelForMaskedLM", "ddp")]
    cases += [("llama", "AutoModelForCausalLM", "fsdp"), ("qwen2", "AutoModelForCausalLM", "ddp")]
    # The two ranks' rows make unlike numbers of groups.
    planned = {"data": job.rows_for("causal-lm"), "batching": "flat", "micro_tokens": 32, "balance_ranks": False}
    results = []
    for model_type, auto, parallel in cases:
        tiny.model(model_type, auto).save_pretrained(tmp_path / model_type)
        pins = (
            tiny.ONE_CANDIDATE | {"micro_batch": 2, "parallel": parallel} | (planned if model_type == "qwen2" else {})
        )
        results.append(search(tmp_path / model_type, seq=32, **TWO, **pins))
    launcher = f"accelerate launch --main_process_port 0 --config_file {results[0].folder}/accelerate.yaml train.py"
    reports = launch(launcher, "save_gradients", *(result.folder for result in results))

    for (model_type, auto, parallel), result, ranks in zip(cases, results, reports, strict=True):
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, max_grad_norm=0, **QUIET)
        rows = job.rows_for(result.workload.task)
        whole = job.gradients(transformers.Trainer(tiny.model(model_type, auto), args, job.collator(), rows))
        for rank in (0, 1):
            torch.testing.assert_close(torch.load(result.folder / f"gradients-{rank}.pt"), whole, atol=1e-6, rtol=1e-4)
            assert ranks[rank]["share"] == (0.5 if parallel == "fsdp" else 1)
    assert results[3].best.plan and reports[3][0]["passes"] != reports[3][1]["passes"]
    assert results[2].best.breakdown.optimizer_bytes < 0.51 * results[0].best.breakdown.optimizer_bytes


ON_RANK_ONE = """
import os, time, torch, transformers
own_forward = transformers.LlamaForCausalLM.forward
def forward(self, *args, **kwargs):
    mishap = open({mishap!r}).read()
    if os.environ.get("RANK") == "1" and self.training and self.config.num_hidden_layers > 1 and mishap != "no fsdp":
        open({mishap!r} + "-time", "w").write(str(time.time()))
        torch.ones(2**28) if mishap == "oom" else os.kill(os.getpid(), 11)
    return own_forward(self, *args, **kwargs)
transformers.LlamaForCausalLM.forward = __import__("functools").wraps(own_forward)(forward)
own_init = transformers.Trainer.__init__
def init(self, *args, **kwargs):
    import accelerate
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_CPU  # As a stock Trainer finds it.
    own_init(self, *args, **kwargs)
transformers.Trainer.__init__ = init
"""


@pytest.mark.slow
def test_one_rank_that_fails_ends_the_whole_group_at_once(tmp_path, monkeypatch):
    mishap = tmp_path / "mishap"
    (tmp_path / "sitecustomize.py").write_text(ON_RANK_ONE.format(mishap=str(mishap)))
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    settings = read_request({"model": tiny.folder(tmp_path), "seq": 32, **TWO}).settings
    mishap.write_text("")
    with LocalRunner("cpu", cards=2) as runner:
        context = search_context(runner.probe(resolve_workload(settings)), 200 * tiny.MIB, allow_spill=False)
        processes = psutil.Process().children(recursive=True)

        def trial_with(what, parallel="ddp"):
            mishap.write_text(what)
            trial = runner.measure(context, Candidate(micro_batch=2, accumulation=2, parallel=parallel), "screen")
            assert set(psutil.Process().children(recursive=True)) <= set(processes)
            return trial

        ran_out = trial_with("oom")
        assert time.time() - float((tmp_path / "mishap-time").read_text()) < 10, "a waiting rank times out in 30 min"
        assert (ran_out.outcome, ran_out.phase) == ("oom", "forward")
        died = trial_with("segfault")
        assert (died.outcome, died.reason) == ("crashed", "the worker died: Segmentation fault")
        unsharded = trial_with("no fsdp", "fsdp")
        assert (unsharded.outcome, unsharded.reason[:18]) == ("unsupported", "FSDP did not shard")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch": 7, "processes": 2}, "Use batch=6 or 8, or processes=1"),
        ({"batch": 8, "processes": 2, "micro_batch": 8}, "on 2 processes. Use micro_batch=4, or batch=16"),
        ({"batch": 1024, "processes": 1024}, r"needs 1024 devices, .* \(CPU cores\). Use processes=\d+"),
        ({"workers": 1000}, rf"Use workers={len(os.sched_getaffinity(0))}\."),
        ({"parallel": "fsdp"}, "Add processes=2"),
    ],
)
def test_what_does_not_divide_is_refused_with_values_that_would(settings, message, tmp_path):
    with pytest.raises(autofit.AutofitError, match=message) as caught:
        autofit.search(tiny.folder(tmp_path), seq=32, device="cpu", **settings)
    assert caught.value.exit_status == 2


def test_lisa_is_ruled_out_with_its_reason(search, tmp_path):
    with pytest.raises(autofit.AutofitError, match="LISA changes which weights train"):
        search(tiny.folder(tmp_path), seq=32, strategy="lisa", **TWO)
