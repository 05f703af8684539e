"""A trial on several processes, under the agent that torchrun runs. Its ranks are forked, which spares their imports.

Every rank reports to the search for itself. The search ends the whole group at the first one that fails.
"""

import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from autofit.runner.messages import Died, Done, Job
from autofit.worker.server import die_with

_LOST_A_PEER = ("Connection closed by peer", "Connection reset by peer", "DistBackendError", "DistNetworkError")
_SECONDS_FOR_THE_CAUSE = 5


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


def _rank(agent_pid: int, connection: Connection, run_rank: Callable[[int], Done]) -> None:
    die_with(agent_pid)
    # The agent's handler is Python's, and would never run while this rank waits for another in C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    done = run_rank(int(os.environ["LOCAL_RANK"]))
    lost_a_peer = any(sign in (done.trial.reason or "") for sign in _LOST_A_PEER)
    if lost_a_peer and not done.trial.ran_out:  # NCCL raises DistBackendError for its own OOM too.
        time.sleep(_SECONDS_FOR_THE_CAUSE)  # The agent is about to say how that peer died.
    connection.send(done)
    signal.pause()  # Leaving would make the other ranks fail too.
