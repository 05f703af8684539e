"""The process that workers are forked from. Importing takes many seconds, and a fork a few milliseconds.

It is started with `python -m`, so the user's script never runs a second time. Threads and CUDA do not survive a
fork, so it runs no torch operation, and imports bitsandbytes only where that cannot start CUDA.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from autofit.runner.messages import NUMBER

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent, which has this pid, ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before we could ask.
        os._exit(1)


def _preload() -> None:
    gc.disable()
    import transformers.models.llama.modeling_llama  # noqa: F401  The warm-up's model.
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import autofit.worker.serving  # noqa: F401
    from autofit.spec.source import catalogue

    # Every worker needs these tables, which take half a second to build.
    get_checkpoint_conversion_mapping("llama")
    catalogue()

    could_start_cuda = sys.modules["torch"].backends.cuda.is_built() and os.environ["CUDA_VISIBLE_DEVICES"]
    if not could_start_cuda:
        import bitsandbytes  # noqa: F401

    gc.freeze()  # Spares every later collection a walk over the imported modules.
    gc.enable()


def _work(socket_number: int, log_file: Path, server: int) -> None:
    """Be a worker, in a process that was just forked. This never returns."""
    status = 0
    try:
        die_with(server)
        from autofit.worker.serving import serve

        serve(Connection(socket_number), log_file)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        os._exit(status)


def _end_orphans() -> None:
    """Kill the ranks or compiler's helpers that a worker left, whose memory must be free before the next counts it."""
    while orphans := psutil.Process().children():
        for orphan in orphans:
            orphan.kill()
            os.waitpid(orphan.pid, 0)


def main(control_number: str, parent: str, log_file: str, preload: str) -> None:
    """Fork one worker at a time, for each socket that arrives. Answer with its pid, and later with its exit status."""
    die_with(int(parent))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A worker's orphans become this process's children.
    control = socket.socket(fileno=int(control_number))
    server = os.getpid()
    if preload == "True":
        _preload()
    while True:
        _, sockets, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
        if not sockets:  # The search has closed its end.
            return
        worker = os.fork()
        if worker == 0:
            control.close()
            _work(sockets[0], Path(log_file), server)
        os.close(sockets[0])
        control.send(NUMBER.pack(worker))
        _, wait_status = os.waitpid(worker, 0)
        _end_orphans()
        control.send(NUMBER.pack(os.waitstatus_to_exitcode(wait_status)))


if __name__ == "__main__":
    main(*sys.argv[1:])
