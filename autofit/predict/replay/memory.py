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
_PAGE = 20 * MIB
_PARTLY_USED_PAGES = 16
"""An allocator that maps pages gives back every free one. This allows for those that a block only partly covers."""
_BEYOND_ANY_CARD = 2**44
"""Not worth a replay, which also has only so many addresses."""


def workspaces(gpu: Gpu | None) -> list[int]:
    """cuBLAS keeps one for the thread that runs forward, and one for the thread that runs backward."""
    return [] if gpu is None else [32 * MIB if gpu.capability >= 9 else 8 * MIB + 128 * 1024] * 2


class Allocations:
    def __init__(
        self, passes: Sequence[Pass], candidate: Candidate, gpu: Gpu | None, batch_bytes: int, optimizer: OptimizerCosts
    ) -> None:
        """Each pass gets an optimizer step. All but the first accumulate, if the candidate does."""
        self._is_gpu, self._maps_pages = gpu is not None, candidate.allocator == "expandable"
        self._blocks: list[tuple[Array, Array]] = []
        self._events: list[tuple[Array, Array, Array]] = []
        self._count = self._logged = 0
        self.optimizer = optimizer
        self._uncapped: list[int] | None = None

        self._load(passes[0].weights, candidate, warms_up=self._is_gpu)
        self._load_end = self._logged
        self._hold([batch_bytes, *workspaces(gpu)], Category.ACTIVATIONS, _FORWARD)
        self._step_ends: list[int] = []
        for step, each in enumerate(passes):
            kept = self._run(each, candidate.micro_batch, accumulates=False)
            if step and candidate.accumulation > 1:
                kept = np.concatenate([kept, self._run(each, candidate.micro_batch, accumulates=True)])
            if not step:
                self._hold(self.optimizer.state, Category.OPTIMIZER, _OPTIMIZER)
            self._log(self._hold(self.optimizer.temporaries, Category.OPTIMIZER, _OPTIMIZER), -1, _OPTIMIZER)
            self._log(kept, -1, _OPTIMIZER)
            self._step_ends.append(self._logged)

        sizes, self._holds = map(np.concatenate, zip(*self._blocks, strict=True))
        self._order, signs, self._phases = map(np.concatenate, zip(*self._events, strict=True))
        self._changes = round_up(sizes, GRAIN if gpu else 1)[self._order] * signs
        self._allocated = np.cumsum(self._changes)
        self.peaks = [int(self._allocated[:end].max()) for end in self._step_ends]
        """The most that is allocated by the end of each step."""

    def _load(self, weights: Sequence[Weight], candidate: Candidate, warms_up: bool) -> None:
        """transformers cuts the weights from one segment, so a weight that is later upcast leaves a hole for good."""
        sizes: list[int] = []
        events: list[tuple[int, int]] = []

        def hold(*more: int) -> int:
            events.extend((len(sizes) + index, 1) for index in range(len(more)))
            sizes.extend(more)
            return len(sizes) - len(more)

        loaded = [weight for weight in weights if weight.loaded_bytes]
        if warms_up:
            events.append((hold(sum(w.sizes[0] if w.is_quantized else w.loaded_bytes for w in loaded)), -1))
        upcast = []
        for weight in loaded:
            block = hold(weight.loaded_bytes)
            if weight.is_quantized:
                hold(*weight_sizes([weight], candidate))
                events.append((block, -1))
            elif weight.sizes[0] != weight.loaded_bytes:
                upcast.append((block, weight.sizes[0]))
        for block, size in upcast:
            hold(size)
            events.append((block, -1))
        hold(*(weight.sizes[0] for weight in weights if not weight.loaded_bytes))
        blocks, signs = np.array(events).T
        self._log(self._add(np.array(sizes), np.full(len(sizes), Category.WEIGHTS))[blocks], signs, _LOAD)

    def _add(self, sizes: Array, holds: Array) -> Array:
        self._blocks.append((sizes, holds))
        self._count += len(sizes)
        return np.arange(self._count - len(sizes), self._count)

    def _log(self, blocks: Array, signs: Array | int, phases: Array | int) -> None:
        self._logged += len(blocks)
        self._events.append((blocks, np.broadcast_to(signs, blocks.shape), np.broadcast_to(phases, blocks.shape)))

    def _hold(self, sizes: Sequence[int], holds: Category, phase: int) -> Array:
        blocks = self._add(np.array(sizes, dtype=np.int64), np.full(len(sizes), holds))
        self._log(blocks, 1, phase)
        return blocks

    def _run(self, each: Pass, rows: int, accumulates: bool) -> Array:
        """Returns the blocks that last until the optimizer has stepped."""
        numbers = self._add(each.sizes @ np.array([1, rows]), each.holds)
        blocks, signs, moments = each.events(accumulates)
        self._log(numbers[blocks], signs, np.where(moments < each.backward_begins, _FORWARD, _BACKWARD))
        return numbers[(each.died == NEVER) & ~((each.holds == Category.GRADIENTS) & accumulates)]

    def phases(self, steps: int) -> dict[str, dict[str, int]]:
        """What holds the memory at the highest point of each phase."""
        end, found = self._step_ends[steps - 1], {}
        for phase, name in enumerate(PHASES):
            # Memory is at its highest just before it is freed, which is all that a fused optimizer's phase shows.
            before = self._allocated[:end] - np.minimum(self._changes[:end], 0)
            peak = int(np.argmax(np.where(self._phases[:end] == phase, before, -1)))
            until = peak + (self._changes[peak] > 0)
            totals = np.bincount(self._holds[self._order[:until]], self._changes[:until], minlength=len(Category))
            found[name] = {holds.name.lower(): int(totals[holds]) for holds in Category}
        return found

    def reserved(self, cap: float) -> list[int] | None:
        """The most that the allocator has reserved by the end of each step, or None if it runs out under the cap."""
        if self.peaks[-1] > cap:
            return None
        if not self._is_gpu:
            return self.peaks
        if self._maps_pages or self.peaks[-1] > _BEYOND_ANY_CARD:
            mapped = [round_up(peak, _PAGE) + _PARTLY_USED_PAGES * _PAGE for peak in self.peaks]
            return mapped if mapped[-1] <= cap else None
        if self._uncapped and self._uncapped[-1] <= cap:
            return self._uncapped
        is_large = np.abs(self._changes) > LARGEST_SMALL
        small = int(round_up(np.cumsum(self._changes * ~is_large).max(), SEGMENT_GRAIN))
        allocator, addresses, peaks_so_far = Allocator(cap - small), {}, []
        allocate, free = allocator.allocate, allocator.free
        try:
            for start, end in itertools.pairwise([0, self._load_end, *self._step_ends]):
                large = start + np.flatnonzero(is_large[start:end])
                for block, change in zip(self._order[large].tolist(), self._changes[large].tolist(), strict=True):
                    if change > 0:
                        addresses[block] = allocate(change)
                    else:
                        free(addresses[block])
                if start:
                    peaks_so_far.append(allocator.peak_reserved + small)
                else:
                    allocator.release_cache()
        except OutOfMemory:
            return None
        self._uncapped = self._uncapped if allocator.retries else peaks_so_far
        return peaks_so_far
