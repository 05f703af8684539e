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

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**20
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
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _characters(value: object, depth: int = 3) -> int:
    """Roughly, of a row, its lists and their messages."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list) and not (value and isinstance(value[0], dict)):
        return len(value)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum([_characters(each, depth - 1) for each in inner]) if depth else 0


def on_all_cores(work: Callable[[Chunk], Done], waiting: Iterator[Chunk], forks: bool) -> Iterator[tuple[Chunk, Done]]:
    """In order, with few chunks held at once. A fork has the tokenizer already, where a new process would import."""
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    is_alone = not forks or processes == 1 or multiprocessing.current_process().daemon  # A daemon may have no children.
    for chunk in itertools.islice(waiting, None if is_alone else CHUNKS_BEFORE_FORKING):
        yield chunk, work(chunk)
    if not (following := list(itertools.islice(waiting, 1))):
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work, os.getpid()))
    running: collections.deque[tuple[Chunk, Future[Done]]] = collections.deque()
    try:
        for chunk in itertools.chain(following, waiting):
            is_heavy = _characters(chunk[-1][1]) > _CHARACTERS_AT_ONCE  # Sending it would cost more than doing it.
            if not is_heavy:
                running.append((chunk, pool.submit(_do, chunk)))
            while len(running) > (0 if is_heavy else 2 * processes):
                yield _oldest(running, work)
            if is_heavy:
                yield chunk, work(chunk)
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
