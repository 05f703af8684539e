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
    """The replayed allocator has no room under its cap."""


def round_up(size: Any, grain: int) -> Any:
    """Round a number, or an array of them, up to a multiple of `grain`."""
    return -(-size // grain) * grain


class Allocator:
    """The pool of large blocks."""

    def __init__(self, cap: float = float("inf")) -> None:
        self._cap = cap
        self.reserved = 0
        self.peak_reserved = 0
        self.retries = 0
        self._free: list[int] = []
        """The free blocks, sorted. Each is one number, with its size above its address, so that sorting is quick."""
        self._free_from: dict[int, int] = {}
        """Each free block's size, by the address where it starts."""
        self._free_until: dict[int, int] = {}
        """Each free block's start, by the address where it ends."""
        self._used: dict[int, int] = {}
        """Each used block's size, by its address."""
        self._segments: dict[int, int] = {}
        """The size of each segment that was reserved from the driver, by its address."""
        self._next_address = 2 ** (_ADDRESS_BITS - 1)

    def allocate(self, size: int) -> int:
        """Take the smallest free block that is large enough, or else a new segment. Return the block's address."""
        index = bisect_left(self._free, size << _ADDRESS_BITS)
        if index < len(self._free):
            address = self._free.pop(index) & _ADDRESS_MASK
            block_size = self._free_from.pop(address)
            del self._free_until[address + block_size]
        else:
            block_size = _SHARED_SEGMENT if size < _SMALLEST_WITH_OWN_SEGMENT else round_up(size, SEGMENT_GRAIN)
            address = self._reserve(block_size)
        if block_size - size > LARGEST_SMALL:  # The rest is worth splitting off.
            self._add_free(address + size, block_size - size)
            block_size = size
        self._used[address] = block_size
        return address

    def free(self, address: int) -> None:
        """Free a block, and merge it with the free blocks on either side."""
        size = self._used.pop(address)
        if address + size in self._free_from:
            size += self._take_free(address + size)
        if address in self._free_until:
            address = self._free_until[address]
            size += self._take_free(address)
        self._add_free(address, size)

    def release_cache(self) -> None:
        """Give back the segments that are wholly free."""
        unused = [start for start, size in self._free_from.items() if self._segments.get(start) == size]
        for address in unused:
            self.reserved -= self._take_free(address)
            del self._segments[address]

    def _reserve(self, size: int) -> int:
        """Get a new segment from the driver, and return its address."""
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
        self._free_from[address] = size
        self._free_until[address + size] = address

    def _take_free(self, address: int) -> int:
        """Remove a block from the free ones, and return its size."""
        size = self._free_from.pop(address)
        del self._free_until[address + size]
        del self._free[bisect_left(self._free, size << _ADDRESS_BITS | address)]
        return size
