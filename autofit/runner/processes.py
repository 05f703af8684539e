"""The search's side of the fork server and of its one worker at a time."""

import contextlib
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autofit.devices.choosing import visible_devices
from autofit.runner.messages import NUMBER

IMPORT_SECONDS = 600
"""A cold network file system can take minutes."""
EXIT_SECONDS = 60
_OF_A_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|SLURM_(PROCID|LOCALID|NTASKS|NPROCS)"
    r"|(TORCHELASTIC|PET|ACCELERATE|PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD|MPI_LOCAL)_?\w*"
)
"""These variables would make a trial's Trainer join the user's job, wait for other ranks, or change its precision."""


class WorkerLost(Exception):
    """The worker ended, or could not be started."""

    def __init__(self, rank_status: int | None = None) -> None:
        super().__init__()
        self.rank_status = rank_status
        """The exit status of one rank of a group, if that is what ended."""


class Server:
    """A process that has imported the libraries, and forks a worker on request."""

    def __init__(self, environment: dict[str, str], log_file: Path, *, preload: bool) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = (theirs.fileno(), os.getpid(), log_file, preload)
        with theirs, log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "autofit.worker.server", *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the search alone, which then ends the group.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> "Worker":
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
        pid = self.receive(IMPORT_SECONDS)
        if pid is None:
            ours.close()
            raise WorkerLost
        return Worker(pid, Connection(ours.detach()), self)

    def receive(self, patience: float) -> int | None:
        """Return the server's next number: a pid, or an exit status. A server that has none to give is ended."""
        try:
            self._control.settimeout(patience)
            (number,) = NUMBER.unpack(self._control.recv(NUMBER.size))
            return int(number)
        except (OSError, struct.error):
            self.close()
            return None

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._control.close()


class Worker:
    def __init__(self, pid: int, connection: Connection, server: Server) -> None:
        self.pid = pid
        self.connection = connection
        self.server = server
        self._has_ended = False

    @property
    def is_idle(self) -> bool:
        """Between jobs a worker says nothing, so anything to read is its end."""
        return not self.connection.poll()

    def has_spoken_within(self, seconds: float) -> bool:
        return self.connection.poll(seconds)

    def send(self, message: object) -> None:
        try:
            self.connection.send(message)
        except OSError:
            self._has_ended = True
            raise WorkerLost from None

    def receive(self, patience: float) -> Any:
        if not self.connection.poll(max(patience, 0)):
            raise TimeoutError
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._has_ended = True
            raise WorkerLost from None

    def end(self) -> int | None:
        """Kill the worker, and return its exit status once its memory is free for the next one."""
        if not self._has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.connection.close()
        return self.server.receive(EXIT_SECONDS)


def worker_environment(device: str, cards: range, threads: int | None, online: bool) -> dict[str, str]:
    """Return a worker's environment variables. `cards` count from the one that `device` names."""
    environment = {name: value for name, value in os.environ.items() if not _OF_A_LAUNCHER.fullmatch(name)}
    if not online:
        environment["HF_HUB_OFFLINE"] = "1"
    if len(cards) > 1:  # torchrun gives a rank one thread, unless it is told otherwise.
        environment.setdefault("OMP_NUM_THREADS", "1")
    elif threads:
        environment.setdefault("OMP_NUM_THREADS", str(threads))
    return environment | {
        "CUDA_VISIBLE_DEVICES": visible_devices(device, cards),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Lets imports ask about CUDA without starting it before the fork.
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "WANDB_MODE": "disabled",  # A user's own loss or metric may log to it directly.
    }
