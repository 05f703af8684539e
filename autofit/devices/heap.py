"""glibc's heap, from which a CPU's small tensors come. Larger ones are mapped, and given back when they are freed."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

MMAP_THRESHOLD = 128 * 1024
"""Left to itself, glibc raises this as it goes and keeps freed tensors, so peaks would not repeat."""
_LOW_MMAP_THRESHOLD = 8 * 1024
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NEVER_TRIM = 2**31 - 1

_is_threshold_fixed = os.environ.get("MALLOC_MMAP_THRESHOLD_") == str(MMAP_THRESHOLD)


def make_peaks_repeat() -> None:
    global _is_threshold_fixed
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
    # One small object at its top keeps a freed heap from shrinking. In a long run that happens, so assume it.
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    _is_threshold_fixed = True


@contextlib.contextmanager
def small_tensors_mapped() -> Iterator[None]:
    """Keep small tensors from growing the heap, while a graph is built that outlives them.

    glibc does not reuse an aligned block that lies between the graph's nodes. A process whose threshold is not fixed
    has chosen speed over its peak, and is left alone.
    """
    if not _is_threshold_fixed:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LOW_MMAP_THRESHOLD)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
