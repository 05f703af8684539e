"""Records in chunks of a bounded size, and work on the chunks shared among the cores."""

import collections
import ctypes
import gc
import itertools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from autofit.data.files.lines import Records
from autofit.errors import AutofitError

_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**20
CHUNKS_BEFORE_FORKING = 16
"""Small data is done before processes would have started."""
_MOST_PROCESSES = 32
"""The process that reads the file cannot keep more of them busy."""
_PR_SET_PDEATHSIG = 1

Chunk = list[tuple[str, Any]]
Done = TypeVar("Done")
_work: Callable[[Chunk], Any]


def chunks(records: Records) -> Iterator[Chunk]:
    chunk: Chunk = []
    characters = 0
    for record in records:
        chunk.append(record)
        characters += _characters(record[1])
        if len(chunk) == _ROWS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _characters(value: object, depth: int = 3) -> int:
    """Count roughly the characters of a row, its lists and their messages. A token counts as one."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        inner = list(value.values())
    elif isinstance(value, list):
        if not (value and isinstance(value[0], dict)):
            return len(value)
        inner = value
    else:
        return 0
    return sum([_characters(each, depth - 1) for each in inner]) if depth else 0


def on_all_cores(work: Callable[[Chunk], Done], waiting: Iterator[Chunk], forks: bool) -> Iterator[tuple[Chunk, Done]]:
    """Yield each chunk with the work's result, in order, with few chunks held at once.

    The processes are forked: a fork has the tokenizer already, where a new process would have to import.
    """
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    is_alone = not forks or processes == 1 or multiprocessing.current_process().daemon  # A daemon may have no children.
    for chunk in itertools.islice(waiting, None if is_alone else CHUNKS_BEFORE_FORKING):
        yield chunk, work(chunk)
    following = list(itertools.islice(waiting, 1))
    if not following:
        return
    pool = ProcessPoolExecutor(
        processes, mp_context=multiprocessing.get_context("fork"), initializer=_start, initargs=(work, os.getpid())
    )
    running: collections.deque[tuple[Chunk, Future[Done]]] = collections.deque()
    try:
        for chunk in itertools.chain(following, waiting):
            _, last_row = chunk[-1]
            if _characters(last_row) > _CHARACTERS_AT_ONCE:  # Sending it would cost more than doing it here.
                while running:
                    yield _oldest(running, work)
                yield chunk, work(chunk)
            else:
                running.append((chunk, pool.submit(_do, chunk)))
                while len(running) > 2 * processes:
                    yield _oldest(running, work)
        while running:
            yield _oldest(running, work)
    except BrokenProcessPool:
        raise AutofitError("A process that scanned the data was killed. Free some memory, and try again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _oldest(
    running: collections.deque[tuple[Chunk, Future[Done]]], work: Callable[[Chunk], Done]
) -> tuple[Chunk, Done]:
    chunk, future = running.popleft()
    try:
        return chunk, future.result()
    except RecursionError:  # JSON nests deeper than pickle can.
        return chunk, work(chunk)


def _start(work: Callable[[Chunk], Any], parent: int) -> None:
    global _work
    _work = work
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # A collection would touch, and so copy, every page of the parent's.


def _do(chunk: Chunk) -> Any:
    return _work(chunk)
