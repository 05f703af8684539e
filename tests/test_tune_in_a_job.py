"""The one line in a real job of two ranks, on gloo. Untuned jobs give the expected weights."""

import json
import re
import signal

import psutil
import pytest
import tiny
import torch
import transformers
from capped import QUIET
from jobs import Job

import autofit
from autofit.runner.processes import worker_environment
from autofit.runner.ranks import Ranks
from autofit.trainers.script_outputs import outputs_of_original
from autofit.tuning.step_rows import other_rows

FEW = {"checkpointing": "none,non-reentrant", "recompute": "layer", "trials": 2}


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("untuned"), "torchrun", "untuned", "untuned").reports()[0]


def assert_trained_as(report, expected):
    torch.testing.assert_close(report["weights"], expected["weights"], atol=1e-6, rtol=0)
    losses = [[entry["loss"] for entry in each["logs"] if "loss" in entry] for each in (report, expected)]
    assert len(losses[0]) == 6 and losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.slow
def test_a_job_that_is_killed_twice_and_runs_out_on_one_rank_ends_at_the_untuned_weights(untuned, tmp_path):
    def start(*words):
        return Job(tmp_path, "torchrun", "tuned", *words, memory="100MiB", **FEW)

    in_the_search = start()
    in_the_search.kill_at("  2 full")
    assert in_the_search.copies_left()

    in_training = start("killed")
    assert any(in_training.statuses())
    assert "Resuming after 2 finished trials" in in_training.printed
    assert in_training.printed.count("Winner  ") == 1, "one rank prints"

    last = start("squeezed")
    ranks = last.reports()
    assert last.printed.count("Reusing the winner") == 1 and "Budget" not in last.printed
    assert ranks[0]["knobs"] == ranks[1]["knobs"] and ranks[0]["knobs"]["parallel"] == "ddp"
    for rank in ranks:
        assert_trained_as(rank, untuned)
        assert rank["logs"][-1]["oom_recoveries"] >= 1
    assert len(list(tmp_path.glob("autofit-runs/*"))) == 1 and not last.copies_left()


@pytest.mark.slow
def test_under_fsdp_trials_shard_and_the_smallest_rank_sets_the_budget(untuned, tmp_path):
    job = Job(tmp_path, "two nodes", "sharded", "fsdp", "small_card", micro_batch=2, **FEW)
    ranks = job.reports()
    result = autofit.load(tmp_path / ranks[0]["folder"])
    assert result.budget_bytes < 95 * tiny.MIB, "the second rank has left itself 90 MiB, beside its model"
    weights_bytes = 4 * len(untuned["weights"])
    assert result.best.breakdown.gradients_bytes == pytest.approx(weights_bytes / 2, rel=0.02)
    for rank in ranks:
        assert_trained_as(rank, untuned)
        assert (rank["held"], rank["knobs"]["micro_batch"]) == (0.5, 2)


@pytest.mark.slow
def test_fsdp_is_tuned_in_bf16_which_it_runs_with_no_autocast(untuned, tmp_path):
    pins = {"micro_batch": 4, "checkpointing": "none", "memory": "200MiB", "trials": 1}
    first, _ = Job(tmp_path, "torchrun", "half", "fsdp", "bf16", **pins).reports()
    assert (first["knobs"]["dtype"], first["knobs"]["autocast"], first["held"]) == ("bf16", "bf16", 0.5)
    assert first["logs"][-1]["train_loss"] == pytest.approx(untuned["logs"][-1]["train_loss"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "sent", "error"),
    [(1, signal.SIGINT, "KeyboardInterrupt"), (1, signal.SIGKILL, "Rank 1 ended in the middle of tuning")],
)
def test_what_ends_one_rank_ends_all_with_one_error(rank, sent, error, tmp_path):
    job = Job(tmp_path, "bare ranks", "job", "own_loss", memory="100MiB")
    processes = job.wait_for("Folder")
    job.processes[rank].send_signal(sent)
    assert all(job.statuses())
    assert job.printed.count("Traceback") == 1 and error in job.logs[0].read_text()
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not list(tmp_path.glob("tmp-0/autofit-*"))


def test_the_first_rank_says_whom_it_waits_for_before_it_gives_up(capsys):
    with pytest.raises(autofit.AutofitError, match="Rank 1 did not begin"), Ranks(0, 2).inviting("localhost", 0.1):
        pass
    assert "waiting for rank 1" in capsys.readouterr().err


def test_a_worker_inherits_no_launchers_rendezvous(monkeypatch):
    of_launchers = [
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK", "MASTER_ADDR"),
        *("MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "ACCELERATE_USE_FSDP", "SLURM_PROCID", "PMI_SIZE"),
        *("OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID"),
    ]
    for name in (*of_launchers, "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    environment = worker_environment("cuda:1", range(1), None, online=False)
    assert not environment.keys() & set(of_launchers)
    assert (environment["NCCL_SOCKET_IFNAME"], environment["CUDA_VISIBLE_DEVICES"]) == ("2", "5")


@pytest.mark.parametrize("rows", [64, 70, 72, 75])
def test_arguments_keep_the_micro_batch_where_accelerate_would_deal_other_rows(rows, monkeypatch):
    from accelerate.data_loader import BatchSamplerShard

    def epoch(micro_batch):
        batches = torch.utils.data.BatchSampler(range(rows), micro_batch, drop_last=False)
        return sorted(row for rank in (0, 1) for batch in BatchSamplerShard(batches, 2, rank) for row in batch)

    args = transformers.TrainingArguments("out", use_cpu=True, per_device_train_batch_size=8, **QUIET)
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    for micro_batch in (1, 2, 4):
        assert (other_rows(args, range(rows), micro_batch) is None) == (epoch(micro_batch) == epoch(8))


def test_a_forward_that_needs_the_other_ranks_is_not_run_on_the_first_alone():
    model = tiny.model()
    batch = {"input_ids": torch.tensor([[7, 8, 9]])}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert outputs_of_original(model, batch) is not None
        model.lm_head.register_forward_hook(lambda _, inputs, logits: torch.distributed.all_reduce(logits))
        assert outputs_of_original(model, batch) is None
    finally:
        torch.distributed.destroy_process_group()


def test_compiling_by_the_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    with pytest.raises(autofit.AutofitError, match="torch_compile=True"):
        autofit.tune(tiny.model(), transformers.TrainingArguments("out", use_cpu=True, **QUIET), seq=32)


def test_deepspeed_is_refused_by_name(monkeypatch):
    args = transformers.TrainingArguments("out", use_cpu=True, **QUIET)
    args.deepspeed = json.dumps({"zero_optimization": {"stage": 2}})
    with pytest.raises(autofit.AutofitError, match=re.escape("does not measure DeepSpeed. Leave it out")):
        autofit.tune(tiny.model(), args, seq=32)
