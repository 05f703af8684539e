"""Every allocation of a short run, from the load through two optimizer steps, as a screen makes them."""

import itertools
from collections.abc import Sequence

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.predict.optimizer import OptimizerCosts
from autofit.predict.replay.allocator import GRAIN, LARGEST_SMALL, SEGMENT_GRAIN, Allocator, OutOfMemory, round_up
from autofit.predict.replay.timeline import NEVER, Pass
from autofit.predict.replay.weights import weight_sizes
from autofit.predict.trace import Array, Category, Weight
from autofit.spec.knobs import Candidate
from autofit.values import MIB

PHASES = ("load", "forward", "backward", "optimizer")
_LOAD, _FORWARD, _BACKWARD, _OPTIMIZER = range(4)
_ALLOCATE, _FREE = 1, -1
_PAGE = 20 * MIB
_PARTLY_USED_PAGES = 16
"""An allocator that maps pages gives back every free one. This allows for those that a block only partly covers."""
_BEYOND_ANY_CARD = 2**44
"""A larger peak is not worth a replay, which also has only so many addresses."""


def workspaces(gpu: Gpu | None) -> list[int]:
    """Return the sizes of cuBLAS's workspaces: one for the thread that runs forward, and one for backward's."""
    if gpu is None:
        return []
    size = 32 * MIB if gpu.capability >= 9 else 8 * MIB + 128 * 1024
    return [size, size]


class _Log:
    """Collects blocks, and the events that allocate and free them, in order. Blocks are known by their numbers."""

    def __init__(self) -> None:
        self.sizes: list[Array] = []
        self.holds: list[Array] = []
        self.blocks: list[Array] = []
        self.signs: list[Array] = []
        self.phases: list[Array] = []
        self.event_count = 0
        self._block_count = 0

    def add_blocks(self, sizes: Array, holds: Array) -> Array:
        """Describe some blocks that are not yet allocated, and return their numbers."""
        self.sizes.append(sizes)
        self.holds.append(holds)
        first = self._block_count
        self._block_count += len(sizes)
        return np.arange(first, self._block_count)

    def add_events(self, blocks: Array, signs: Array | int, phases: Array | int) -> None:
        self.event_count += len(blocks)
        self.blocks.append(blocks)
        self.signs.append(np.broadcast_to(signs, blocks.shape))
        self.phases.append(np.broadcast_to(phases, blocks.shape))

    def allocate(self, sizes: Sequence[int], holds: Category, phase: int) -> Array:
        blocks = self.add_blocks(np.array(sizes, dtype=np.int64), np.full(len(sizes), holds))
        self.add_events(blocks, _ALLOCATE, phase)
        return blocks

    def free(self, blocks: Array, phase: int) -> None:
        self.add_events(blocks, _FREE, phase)

    def load(self, weights: Sequence[Weight], candidate: Candidate, warms_up: bool) -> None:
        """Log the model's load.

        transformers warms a card's allocator up with one segment, and cuts the weights from it. So a weight that is
        later upcast leaves a hole for good.
        """
        # There are thousands of single blocks, so they are gathered in lists and logged at once.
        sizes: list[int] = []
        events: list[tuple[int, int]] = []

        def allocate(size: int) -> int:
            block = len(sizes)
            sizes.append(size)
            events.append((block, _ALLOCATE))
            return block

        def free(block: int) -> None:
            events.append((block, _FREE))

        loaded = [weight for weight in weights if weight.loaded_bytes]
        if warms_up:
            total = sum(weight.sizes[0] if weight.is_quantized else weight.loaded_bytes for weight in loaded)
            free(allocate(total))
        to_upcast = []
        for weight in loaded:
            block = allocate(weight.loaded_bytes)
            if weight.is_quantized:
                for size in weight_sizes([weight], candidate):
                    allocate(size)
                free(block)
            elif weight.sizes[0] != weight.loaded_bytes:
                to_upcast.append((block, weight.sizes[0]))
        for block, size in to_upcast:
            allocate(size)
            free(block)
        for weight in weights:
            if not weight.loaded_bytes:  # An adapter.
                allocate(weight.sizes[0])

        numbers = self.add_blocks(np.array(sizes), np.full(len(sizes), Category.WEIGHTS))
        blocks, signs = np.array(events).T
        self.add_events(numbers[blocks], signs, _LOAD)

    def run(self, one_pass: Pass, rows: int, accumulates: bool) -> Array:
        """Log one micro-batch, and return the blocks that last until the optimizer has stepped."""
        numbers = self.add_blocks(one_pass.sizes @ np.array([1, rows]), one_pass.holds)
        blocks, signs, moments = one_pass.events(accumulates)
        self.add_events(numbers[blocks], signs, np.where(moments < one_pass.backward_begins, _FORWARD, _BACKWARD))
        lasts = one_pass.died == NEVER
        if accumulates:
            lasts &= one_pass.holds != Category.GRADIENTS
        return numbers[lasts]


class Allocations:
    def __init__(
        self, passes: Sequence[Pass], candidate: Candidate, gpu: Gpu | None, batch_bytes: int, optimizer: OptimizerCosts
    ) -> None:
        """Each pass gets an optimizer step. All but the first accumulate, if the candidate does.

        With no `gpu`, only the tensors are counted: there is no caching allocator to replay.
        """
        self.optimizer = optimizer
        self._has_allocator = gpu is not None
        self._maps_pages = candidate.allocator == "expandable"
        self._uncapped: list[int] | None = None
        """The result of a replay that never reached its cap. It holds for every cap that is above it."""

        log = _Log()
        log.load(passes[0].weights, candidate, warms_up=self._has_allocator)
        self._load_end = log.event_count
        log.allocate([batch_bytes, *workspaces(gpu)], Category.ACTIVATIONS, _FORWARD)
        self._step_ends: list[int] = []
        for step, one_pass in enumerate(passes):
            kept = log.run(one_pass, candidate.micro_batch, accumulates=False)
            if step == 0:
                log.allocate(optimizer.state, Category.OPTIMIZER, _OPTIMIZER)
            elif candidate.accumulation > 1:
                kept = np.concatenate([kept, log.run(one_pass, candidate.micro_batch, accumulates=True)])
            temporaries = log.allocate(optimizer.temporaries, Category.OPTIMIZER, _OPTIMIZER)
            log.free(temporaries, _OPTIMIZER)
            log.free(kept, _OPTIMIZER)
            self._step_ends.append(log.event_count)

        sizes = round_up(np.concatenate(log.sizes), GRAIN if self._has_allocator else 1)
        # These have an entry for each event.
        self._blocks = np.concatenate(log.blocks)
        self._holds = np.concatenate(log.holds)[self._blocks]
        self._phases = np.concatenate(log.phases)
        self._changes = sizes[self._blocks] * np.concatenate(log.signs)
        self._allocated = np.cumsum(self._changes)

        self.peaks = [int(self._allocated[:end].max()) for end in self._step_ends]
        """The most that is allocated by the end of each step."""

    def phases(self, steps: int) -> dict[str, dict[str, int]]:
        """Return what holds the memory at the highest point of each phase, in the first so many steps."""
        end = self._step_ends[steps - 1]
        # Memory is at its highest just before it is freed, which is all that a fused optimizer's phase shows.
        levels = self._allocated[:end] - np.minimum(self._changes[:end], 0)
        found = {}
        for phase, name in enumerate(PHASES):
            highest = int(np.argmax(np.where(self._phases[:end] == phase, levels, -1)))
            until = highest + 1 if self._changes[highest] > 0 else highest
            totals = np.bincount(self._holds[:until], weights=self._changes[:until], minlength=len(Category))
            found[name] = {holds.name.lower(): int(totals[holds]) for holds in Category}
        return found

    def reserved(self, cap: float) -> list[int] | None:
        """Return the most that is reserved by the end of each step, or None if the allocator runs out under the cap."""
        if self.peaks[-1] > cap:
            return None
        if not self._has_allocator:
            return self.peaks
        if self._maps_pages or self.peaks[-1] > _BEYOND_ANY_CARD:
            mapped = [round_up(peak, _PAGE) + _PARTLY_USED_PAGES * _PAGE for peak in self.peaks]
            return mapped if mapped[-1] <= cap else None
        if self._uncapped and self._uncapped[-1] <= cap:
            return self._uncapped
        try:
            return self._replay(cap)
        except OutOfMemory:
            return None

    def _replay(self, cap: float) -> list[int]:
        is_large = np.abs(self._changes) > LARGEST_SMALL
        small_peak = np.cumsum(np.where(is_large, 0, self._changes)).max()
        small_pool = int(round_up(small_peak, SEGMENT_GRAIN))
        allocator = Allocator(cap - small_pool)
        addresses = {}

        def replay(start: int, end: int) -> None:
            large = start + np.flatnonzero(is_large[start:end])
            for block, change in zip(self._blocks[large].tolist(), self._changes[large].tolist(), strict=True):
                if change > 0:
                    addresses[block] = allocator.allocate(change)
                else:
                    allocator.free(addresses[block])

        replay(0, self._load_end)
        allocator.release_cache()
        peaks = []
        for start, end in itertools.pairwise([self._load_end, *self._step_ends]):
            replay(start, end)
            peaks.append(allocator.peak_reserved + small_pool)
        if not allocator.retries:
            self._uncapped = peaks
        return peaks
