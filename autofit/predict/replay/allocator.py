"""torch's CUDA caching allocator, replayed: best fit, splitting, merging, and giving segments back under a cap.

The constants are those of c10/core/AllocatorConfig.h. Blocks of up to 1 MiB have a pool of their own, which wastes
next to nothing, so only their total is followed.
"""

from bisect import bisect_left, insort
from typing import Any

from autofit.values import MIB

GRAIN = 512
LARGEST_SMALL = MIB
SEGMENT_GRAIN = 2 * MIB
_SHARED_SEGMENT = 20 * MIB
_SMALLEST_WITH_OWN_SEGMENT = 10 * MIB
_ADDRESS_BITS = 52
_ADDRESS_MASK = 2**_ADDRESS_BITS - 1


class OutOfMemory(Exception):
    pass


def round_up(size: Any, grain: int) -> Any:
    """A number, or an array of them."""
    return -(-size // grain) * grain


class Allocator:
    """The pool of large blocks. A free block is one number, its size above its address, so that sorting is quick."""

    def __init__(self, cap: float = float("inf")) -> None:
        self._cap = cap
        self.reserved = self.peak_reserved = self.retries = 0
        self._free: list[int] = []
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._used: dict[int, int] = {}
        self._segments: dict[int, int] = {}
        self._next_address = 2 ** (_ADDRESS_BITS - 1)

    def allocate(self, size: int) -> int:
        """Returns the block's address."""
        index = bisect_left(self._free, size << _ADDRESS_BITS)
        if index < len(self._free):
            address = self._free.pop(index) & _ADDRESS_MASK
            found = self._free_from.pop(address)
            del self._free_until[address + found]
        else:
            found = _SHARED_SEGMENT if size < _SMALLEST_WITH_OWN_SEGMENT else round_up(size, SEGMENT_GRAIN)
            address = self._reserve(found)
        if found - size > LARGEST_SMALL:
            self._add_free(address + size, found - size)
            found = size
        self._used[address] = found
        return address

    def free(self, address: int) -> None:
        size = self._used.pop(address)
        if address + size in self._free_from:
            size += self._take_free(address + size)
        if (before := self._free_until.get(address)) is not None:
            address, size = before, size + self._take_free(before)
        self._add_free(address, size)

    def release_cache(self) -> None:
        """Only a segment that is wholly free can go back."""
        for address in [start for start, size in self._free_from.items() if self._segments.get(start) == size]:
            self.reserved -= self._take_free(address)
            del self._segments[address]

    def _reserve(self, size: int) -> int:
        if self.reserved + size > self._cap:
            self.retries += 1
            self.release_cache()
            if self.reserved + size > self._cap:
                raise OutOfMemory
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        # The driver hands out addresses from the top down. The gap keeps two segments from ever merging.
        self._next_address -= size + SEGMENT_GRAIN
        self._segments[self._next_address] = size
        return self._next_address

    def _add_free(self, address: int, size: int) -> None:
        insort(self._free, size << _ADDRESS_BITS | address)
        self._free_from[address], self._free_until[address + size] = size, address

    def _take_free(self, address: int) -> int:
        size = self._free_from.pop(address)
        del self._free_until[address + size]
        del self._free[bisect_left(self._free, size << _ADDRESS_BITS | address)]
        return size
