"""Starting script_in_a_job.py under each launcher, and reading what its ranks report."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

SCRIPT = str(Path(__file__).with_name("script_in_a_job.py"))
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]


def _commands(launcher):
    """Return a command, and more variables, for each process that the launcher's user starts."""
    with socket.socket() as unused:
        unused.bind(("", 0))
        port = str(unused.getsockname()[1])
    if launcher == "python":
        return [([sys.executable], {})]
    if launcher == "torchrun":
        return [([*_TORCHRUN, "--standalone", "--nproc-per-node", "2"], {})]
    if launcher == "accelerate launch":
        return [([*_ACCELERATE, "--multi_gpu", "--num_processes", "2", "--main_process_port", port], {})]
    if launcher == "two nodes":
        node = [*_TORCHRUN, "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank"]
        return [([*node, str(rank)], {}) for rank in (0, 1)]
    job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if launcher == "srun":
        task = 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"'
        return [(["srun", "--ntasks", "2", "sh", "-c", task, "task", sys.executable], job)]
    assert launcher == "bare ranks"  # No agent watches over them, and ends the others when one fails.
    # A node's agent counts only its own failures, so the ranks' counts of restarts may differ.
    return [([sys.executable], job | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank}) for rank in "01"]


class Job:
    def __init__(self, folder, launcher, name, *words, **settings):
        """Each command has a temporary folder of its own, as a node has."""
        self.folder = Path(folder)
        self.name = name
        self.processes = []
        self.logs = []
        for number, (command, variables) in enumerate(_commands(launcher)):
            temporary = self.folder / f"tmp-{number}"
            temporary.mkdir(exist_ok=True)
            variables = variables | {"TMPDIR": str(temporary), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            self.logs.append(self.folder / f"{name}-{number}.log")
            with self.logs[-1].open("w") as log:
                started = subprocess.Popen(
                    [*command, SCRIPT, name, json.dumps(settings), *words],
                    cwd=folder,
                    env=os.environ | variables | {"MALLOC_MMAP_THRESHOLD_": "131072"},
                    stdout=log,
                    stderr=log,
                )
            self.processes.append(started)

    @property
    def printed(self):
        return "".join(log.read_text() for log in self.logs)

    def wait_for(self, text):
        """Return every process of the job, once it has printed this."""
        deadline = time.monotonic() + 300
        while text not in self.printed:
            assert time.monotonic() < deadline and self.processes[0].poll() is None, self.printed
            time.sleep(0.05)
        started = [psutil.Process(each.pid) for each in self.processes]
        return [process for each in started for process in (each, *each.children(recursive=True))]

    def kill_at(self, text):
        for process in self.wait_for(text):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        return self.statuses()

    def statuses(self):
        try:
            return [process.wait(timeout=400) for process in self.processes]
        finally:
            for process in self.processes:
                process.terminate()

    def reports(self):
        """Wait for the job to succeed, and return each rank's report, with its weights."""
        assert not any(self.statuses()), self.printed[-4000:]
        files = sorted(self.folder.glob(f"{self.name}-?.json"))
        return [json.loads(file.read_text()) | {"weights": torch.load(file.with_suffix(".pt"))} for file in files]

    def copies_left(self):
        return list(self.folder.glob("tmp-*/autofit-*"))
