"""A trial on several processes. A search forks them under torchrun's agent, and a job's ranks each bring one.

Every rank reports to the search for itself. The search ends the whole group at the first one that fails.
"""

import datetime
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from torch import distributed
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from autofit.runner.messages import Died, Done, Job, Listening
from autofit.worker.server import die_with

_LOST_A_PEER = ("Connection closed by peer", "Connection reset by peer", "DistBackendError", "DistNetworkError")
_SECONDS_FOR_THE_CAUSE = 5
_NO_TIMEOUT = datetime.timedelta(days=1)
"""The search ends a trial that has gone silent, after as long as its size calls for."""


def run_group(job: Job, connection: Connection, run_rank: Callable[[int], Done]) -> None:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=job.context.workload.processes,
        run_id=f"autofit-{os.getpid()}",
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
        start_method="fork",
        logs_specs=DefaultLogsSpecs(log_dir=str(Path(job.scratch, "launcher"))),
    )
    try:
        elastic_launch(config, _rank)(os.getpid(), connection, run_rank)
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        connection.send(Died(failure.exitcode))


def run_member(job: Job, connection: Connection, run_rank: Callable[[int], Done]) -> None:
    """Join the other ranks' workers, in a group apart from the user's. Each sees one device, its rank's own."""
    member = job.membership
    assert member is not None
    size = job.context.workload.processes
    is_first = member.rank == 0
    store = distributed.TCPStore(member.host, member.port, size, is_first, _NO_TIMEOUT, wait_for_workers=False)
    if is_first:
        connection.send(Listening(store.port))
    # accelerate takes a process for a rank only if it finds these.
    os.environ.update(RANK=str(member.rank), WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR=member.host, MASTER_PORT=str(store.port))
    distributed.init_process_group(member.backend, store=store, rank=member.rank, world_size=size, timeout=_NO_TIMEOUT)
    _report(run_rank(0), connection)


def _rank(agent_pid: int, connection: Connection, run_rank: Callable[[int], Done]) -> None:
    die_with(agent_pid)
    # The agent's handler is Python's, and would never run while this rank waits for another in C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _report(run_rank(int(os.environ["LOCAL_RANK"])), connection)


def _report(done: Done, connection: Connection) -> None:
    lost_a_peer = any(sign in (done.trial.reason or "") for sign in _LOST_A_PEER)
    if lost_a_peer and not done.trial.ran_out:  # NCCL raises DistBackendError for its own OOM too.
        time.sleep(_SECONDS_FOR_THE_CAUSE)  # The search is about to hear how that peer died.
    connection.send(done)
    signal.pause()  # Leaving would make the other ranks fail too.
