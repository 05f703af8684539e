"""Trials side by side: the search's rounds on invented cards, real workers, and a real Ray cluster of two nodes."""

import contextlib
import dataclasses
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

import psutil
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from samplers import NO_EXTRAS
from tables import Devices, Row, invented_table, replay

import autofit
from autofit.runner.cluster import RunnerLost, cluster_runners
from autofit.runner.pool import Pool
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([2, 8]), st.sampled_from(["guided", "grid", "tpe"]), st.integers(5, 20))
def test_rounds_repeat_no_candidate_keep_to_the_limit_and_end_in_a_winner_that_fits(seed, workers, sampler, limit):
    search = {"strategy": "lora", "sampler": sampler, "trials": limit, "dtype": "bf16", "attention": "sdpa"}
    table = invented_table(seed, model="llama-3.2-1b", seq=2048, memory="24GiB", **search, **NO_EXTRAS)
    replayed = replay(table, Devices(table, 0.02, seed, [1] * workers))
    screens = [trial.candidate for trial in replayed.history if trial.kind == "screen"]
    assert len(set(screens)) == len(screens) <= limit and any(trial.side_by_side for trial in replayed.history)
    best = replayed.ending.best
    assert best.confirmed and table.row(best.candidate).peak_bytes <= table.context.budget_bytes


def test_tpe_keeps_every_device_busy_from_its_first_round():
    table = invented_table(1, model="llama-3.2-1b", seq=2048, sampler="tpe", trials=3, dtype="bf16", **NO_EXTRAS)
    replayed = replay(table, Devices(table, 0.02, 1, [1, 1]))
    assert replayed.history[0].side_by_side


def test_finalists_are_ranked_by_their_timings_on_one_device():
    pins = {"dtype": "bf16", "autocast": "none", "attention": "sdpa", "loss": "standard", "micro_batch": 4}
    pins |= {"adapter_dtype": "fp32", "checkpointing": "none", "optim": "adamw_torch_fused,adamw_torch"}
    pins |= {"lora_forward": "stock"}
    table = invented_table(0, model="llama-3.2-1b", seq=512, strategy="lora", sampler="grid", **pins, **NO_EXTRAS)
    speeds = {"adamw_torch_fused": 1050, "adamw_torch": 1000}
    table = dataclasses.replace(table, look_up=lambda candidate: Row(2**30, speeds[candidate.optim]))
    # The second device is 10% quicker, so the slower candidate leads after the screens.
    replayed = replay(table, Devices(table, speeds=(1, 1.1)))
    assert max(replayed.history[:2], key=lambda trial: trial.tokens_per_second).knobs["optim"] == "adamw_torch"
    assert replayed.ending.best.knobs["optim"] == "adamw_torch_fused"


class Renamed:
    """The suite's runner, on a device with another name, or on a machine that is gone."""

    def __init__(self, probed, name):
        environment = probed.environment.model_copy(update={"device_name": name})
        self._found = dataclasses.replace(
            probed, environment=environment, device=dataclasses.replace(probed.device, name=name)
        )

    def probe(self, workload, device):
        return self._found

    def call(self, function):
        if self._found.device.name == function:
            raise RunnerLost
        return "answered"


@pytest.mark.slow
def test_unlike_devices_are_left_out_and_a_lost_one_is_replaced(runner, tmp_path):
    found = runner.probe(resolve_workload(read_request({"model": tiny.folder(tmp_path), "seq": 8}).settings))
    with Pool([Renamed(found, "A100"), Renamed(found, "T4"), Renamed(found, "A100")]) as pool:
        assert "1 of 3 workers stayed idle" in pool.probe(found.workload).notes[-1] and pool.width == 2
        assert pool.call("anything") == "answered"
        with pytest.raises(autofit.AutofitError, match="Every worker's machine was lost"):
            pool.call("A100")


GRID = tiny.PLAIN | {"seq": 256, "batch": 4, "memory": "90MiB", "method": "full", "sampler": "grid"}
GRID |= {"micro_batch": "1,4", "checkpointing": "none,non-reentrant", "checkpoint_layers": "all"}


def verdicts(result):
    screens = (trial for trial in result.trials if trial.kind == "screen" and not trial.worker_lost)
    return {(trial.knobs["micro_batch"], trial.knobs["checkpointing"]): trial.fits for trial in screens}


@pytest.fixture(scope="module")
def cluster():
    """Started as Ray's docs say. Each node has one core to give."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    start += ["--object-store-memory=80000000", "--node-ip-address=127.0.0.1", "--disable-usage-stats"]
    with contextlib.ExitStack() as stack:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        stack.enter_context(mock.patch.dict(os.environ, token))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        for options in (head, [f"--address=127.0.0.1:{port}"]):
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            node = subprocess.Popen([*start, *options], env=os.environ | {"PYTHONUNBUFFERED": "1"}, **output)
            stack.callback(end_with_its_children, node)
            assert any("Ray runtime started" in line for line in node.stdout)
        yield f"127.0.0.1:{port}"


def end_with_its_children(process):
    for each in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.communicate()


def kill_a_ray_worker_during_a_trial(folder, killed):
    """Of this test's own cluster, once the gradient checks are over and a trial's worker has been forked."""
    deadline = time.monotonic() + 300
    while not killed and time.monotonic() < deadline:
        time.sleep(0.05)
        saved = folder / "result.json"
        if not (saved.exists() and json.loads(saved.read_text())["trials"]):
            continue
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                if process.cmdline()[0].startswith("ray::_in_this") and len(process.children(recursive=True)) > 1:
                    process.send_signal(signal.SIGKILL)
                    killed.append(process)
                    break


@pytest.mark.slow
def test_a_cluster_reaches_the_verdicts_of_local_workers_and_survives_a_killed_one(cluster, tmp_path):
    model = tiny.folder(tmp_path, **tiny.DEEP)
    local = autofit.search(model, **GRID, device="cpu", workers=2, out=tmp_path / "local")
    assert sorted(verdicts(local).values()) == [False, True, True, True] and local.best.confirmed

    killed = []
    threading.Thread(target=kill_a_ray_worker_during_a_trial, args=(tmp_path / "ray", killed), daemon=True).start()
    remote = autofit.search(model, **GRID, cluster=cluster, workers=2, out=tmp_path / "ray")
    assert killed and [trial.reason[:14] for trial in remote.trials if trial.worker_lost] == ["the Ray worker"]
    assert verdicts(remote) == verdicts(local) and remote.best.confirmed

    with pytest.raises(autofit.AutofitError, match="Use workers=2"):
        autofit.search(model, **GRID, cluster=cluster, workers=3)


@pytest.mark.slow
def test_a_node_that_cannot_see_the_weights_says_so(cluster, tmp_path):
    request = read_request({"model": tiny.folder(tmp_path), "seq": 8, "cluster": cluster})
    workload = resolve_workload(request.settings).model_copy(update={"weights": "real"})
    with (
        cluster_runners(request.settings) as runners,
        pytest.raises(autofit.AutofitError, match=r"On the node .* every node"),
    ):
        runners[0].fetch_weights(workload)


@pytest.mark.slow
def test_an_address_where_nothing_listens_is_refused(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(autofit.AutofitError, match=r"does not answer.*ray start --head"):
            autofit.search(tiny.folder(tmp_path), seq=8, cluster=f"127.0.0.1:{closed.getsockname()[1]}")
