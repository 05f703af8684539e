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

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with(parent: int) -> None:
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

    if not (sys.modules["torch"].backends.cuda.is_built() and os.environ["CUDA_VISIBLE_DEVICES"]):
        import bitsandbytes  # noqa: F401

    gc.freeze()  # Spares every later collection a walk over the imported modules.
    gc.enable()


def _work(socket_number: int, log_file: Path, server: int) -> None:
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
    """A group's ranks, or a compiler's helpers. Their memory must be free before the next worker counts it."""
    while orphans := psutil.Process().children():
        for orphan in orphans:
            orphan.kill()
            os.waitpid(orphan.pid, 0)


def main(control_number: str, parent: str, log_file: str, preload: str) -> None:
    die_with(int(parent))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    control, server = socket.socket(fileno=int(control_number)), os.getpid()
    if preload == "True":
        _preload()
    while sockets := socket.recv_fds(control, 1, 1)[1]:
        if (worker := os.fork()) == 0:
            control.close()
            _work(sockets[0], Path(log_file), server)
        os.close(sockets[0])
        control.send(NUMBER.pack(worker))
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        _end_orphans()
        control.send(NUMBER.pack(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
