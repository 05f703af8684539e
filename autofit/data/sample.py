"""The few rows that stand for a data set: its longest, its shortest, and a random draw. Memory stays bounded."""

import heapq
import itertools
import pickle
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.lengths import DataFacts, Lengths

DRAWN_ROWS = 256
LONGEST_ROWS = 64
"""A larger micro-batch repeats them, which can only need more memory than the real one."""
_BATCHES_TO_CHOOSE_FROM = 200
_MOST_COLUMNS = 16
_DRAWN_BYTES, _FEWEST_DRAWN = 32 * 2**20, 8
"""Fewer are kept of rows that are large, as those with images are."""
_MOST_ON_THE_FRONT = 16
_MEDIA = re.compile(r"pixel|image|video|audio|input_(features|values)")


class Size(NamedTuple):
    length: int
    tokens: int
    """Fewer than `length` in a row that is padded already."""
    target: int = 0
    extents: tuple[tuple[str, int], ...] = ()
    """Where it has several inputs: the elements of all together, then each tensor's size along each axis."""


class Kept(NamedTuple):
    size: Size
    pickled: bytes
    """A tenth of the memory that lists of numbers take, in a worker where memory is being measured."""

    @property
    def row(self) -> Any:
        return pickle.loads(self.pickled)


Batch = list[Kept]


def keep(size: Size, row: Any) -> Kept:
    # A tensor that is a slice of the whole set would take the whole set along.
    return Kept(size, cloudpickle.dumps(_cloned(row)))


def _cloned(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _cloned(each) for name, each in value.items()}
    if type(value) in (tuple, list) and any(hasattr(each, "clone") for each in value[:_MOST_COLUMNS]):
        return type(value)(map(_cloned, value))
    return value.clone() if hasattr(value, "clone") else value


def is_target(column: str) -> bool:
    return column == "labels" or column.startswith("decoder_")


@dataclass(frozen=True, kw_only=True)
class Sample:
    facts: DataFacts
    drawn: Batch
    longest: Batch
    shortest: Kept
    odd_ones: Batch
    """The longest row that is padded already, and the longest of each power of two that a length divides by.
    If a collator pads any single row, the largest that it pads is among these or the shortest."""
    largest: Batch = field(default_factory=list)
    """The rows in which some other tensor is larger than in the longest row."""
    front: Batch = field(default_factory=list)
    """The rows that no other passes in both tokens and elements, from the longest to the one with most pixels."""
    pads: bool = True
    """False when a batch's rows are laid end to end."""

    def worst_batches(self, rows: int) -> list[Batch]:
        """The longest rows. If they are all alike, a second batch has a short one, which calls for a full mask."""
        longest = [self.longest[index % len(self.longest)] for index in range(rows)]
        is_uniform = len({kept.size.tokens for kept in longest}) == 1
        can_be_ragged = rows > 1 and self.pads and self.shortest.size.tokens < longest[0].size.tokens
        ragged = [[*longest[:-1], self.shortest]] if is_uniform and can_be_ragged else []
        # A batch is padded to its longest row, and none of its other rows has more elements than the front's last.
        fullest = [[kept, *self.front[-1:] * (rows - 1)] for kept in self.front if len(self.front) > 1]
        batches = [longest, *ragged, *self._batches_of_the_largest(rows), *fullest]
        return list({tuple(sorted(batch)): batch for batch in batches}.values())

    def _batches_of_the_largest(self, rows: int) -> list[Batch]:
        """Each tensor is padded to its own largest, so those rows must meet. Any of them may fill the batch."""
        extremes = [self.longest[0], *self.largest] if self.largest else []
        if rows <= len(extremes):
            return list(map(list, itertools.combinations(extremes, rows)))
        return [extremes + [filler] * (rows - len(extremes)) for filler in extremes]

    def in_units_of(self, elements: float) -> "Sample":
        """With its inputs' lengths counted in so many elements, such as a patch's."""

        def scaled(kept: Kept) -> Kept:
            length, tokens = (max(round(count / elements), 1) for count in kept.size[:2])
            return kept._replace(size=kept.size._replace(length=length, tokens=tokens))

        sampler, drawn = Sampler(), list(map(scaled, self.drawn))
        for kept in drawn:
            sampler.count(kept.size)
        inputs = Lengths(**{name: max(round(count / elements), 1) for name, count in self.facts.inputs})
        facts = self.facts.model_copy(update={"inputs": inputs, **sampler.means(self.facts.padded_per_row, self.pads)})
        batches = {name: list(map(scaled, getattr(self, name))) for name in ("longest", "odd_ones", "largest", "front")}
        return replace(self, facts=facts, drawn=drawn, shortest=scaled(self.shortest), **batches)  # type: ignore[arg-type]

    def lengths_under(self, plan: DynamicBatching) -> list[int]:
        """Of the drawn rows. A pair's is the mean of its two sequences."""
        return [plan.length_of(kept.size.tokens // self.facts.sequences, kept.size.target) for kept in self.drawn]

    def random_batch(self, rows: int, seed: int) -> Batch:
        return random.Random(seed).choices(self.drawn, k=rows)

    def varied_batches(self, rows: int, ratio: float) -> list[Batch]:
        """Batches of every size that the run can draw, each `ratio` times the next, in a mixed order."""
        by_length = sorted([self.shortest, *self.drawn])
        batches = [(by_length[start : start + rows] * rows)[:rows] for start in range(len(by_length))]
        chosen = [self.worst_batches(rows)[0]]
        for batch in reversed(batches):
            if ratio * self.relative_size(batch) <= self.relative_size(chosen[-1]):
                chosen.append(batch)
        return random.Random(0).sample(chosen[1:], len(chosen) - 1)

    def typical_batch(self, rows: int) -> Batch:
        """The batch nearest to the mean in size. Timing random ones would rank candidates by their luck."""
        batches = [self.random_batch(rows, seed) for seed in range(_BATCHES_TO_CHOOSE_FROM)]
        batches += [[kept] * rows for kept in self.drawn] if self.facts.padding_share(rows) < 0.02 else []
        return min(batches, key=lambda batch: abs(self.relative_size(batch) - 1))

    def relative_size(self, batch: Batch) -> float:
        """Its positions, padding included, over those of the mean batch of as many rows."""
        per_row = max if self.pads else statistics.fmean
        positions = per_row([kept.size.length for kept in batch]) + per_row([kept.size.target for kept in batch])
        return positions / self.facts.padded_per_row.get(len(batch), self.facts.tokens_per_row)


class Sampler:
    def __init__(self) -> None:
        self.rows = self._tokens = 0
        self._random = random.Random(0)
        self._lengths: Counter[int] = Counter()
        self._targets: Counter[int] = Counter()
        self._drawn: Batch = []
        self._longest: Batch = []
        self._extremes: dict[str, Kept] = {}
        self._odd_ones: dict[int, Kept] = {}
        self._largest: dict[str, tuple[int, Kept]] = {}
        self._front: dict[tuple[int, int], Kept] = {}
        self._room = DRAWN_ROWS

    def count(self, size: Size) -> None:
        self.rows += 1
        self._tokens += size.tokens + size.target
        self._lengths[size.length] += 1
        self._targets[size.target] += 1

    def see(self, size: Size, fetch: Callable[[], Any]) -> None:
        """`fetch` returns the row, and is called only for the few that are kept."""
        self.count(size)
        place = self.rows - 1 if self.rows <= self._room else int(self._random.random() * self.rows)
        is_long = len(self._longest) < self._room_for_longest or size > self._longest[0].size
        point = size.extents and (size.length, size.extents[0][1])
        is_front = point and not any(_covers(other, point) for other in self._front)
        is_shortest = self.rows == 1 or size.tokens < self._extremes["shortest"].size.tokens
        has_longest_target = self.rows == 1 or size.target > self._extremes["target"].size.target
        oddness = size.length & -size.length if size.tokens == size.length else 0
        is_odd = oddness not in self._odd_ones or size > self._odd_ones[oddness].size
        records = [(name, extent) for name, extent in size.extents if extent > self._largest.get(name, (0,))[0]]
        if not (place < self._room or is_long or is_shortest or has_longest_target or is_odd or records or is_front):
            return
        kept = keep(size, fetch())
        self._largest.update({name: (extent, kept) for name, extent in records})
        if place < self._room:
            self._drawn[place : place + 1] = [kept]
        if is_long:
            heapq.heappush(self._longest, kept)
        if point and is_front:
            self._put_on_front(point, kept)
        if is_odd:
            self._odd_ones[oddness] = kept
        if is_shortest:
            self._extremes["shortest"] = kept
        if has_longest_target:
            self._extremes["target"] = kept
        self._room = min(self._room, max(_DRAWN_BYTES // len(kept.pickled), _FEWEST_DRAWN))
        del self._drawn[self._room :]
        while len(self._longest) > self._room_for_longest:
            heapq.heappop(self._longest)

    @property
    def _room_for_longest(self) -> int:
        return self._room * LONGEST_ROWS // DRAWN_ROWS

    def _put_on_front(self, point: tuple[int, int], kept: Kept) -> None:
        self._front = {other: row for other, row in self._front.items() if not _covers(point, other)} | {point: kept}
        if len(points := sorted(self._front)) > _MOST_ON_THE_FRONT:  # The one that is most like its neighbours goes.
            between = zip(points, points[1:], points[2:], strict=False)
            del self._front[min(between, key=lambda near: min(near[2][0] / near[1][0], near[0][1] / near[1][1]))[1]]

    def means(self, sizes: Iterable[int], are_padded: bool) -> dict[str, Any]:
        """The fields of DataFacts that say what a row comes to, at each of these micro-batches."""
        together = {size: size if are_padded else 1 for size in sizes}
        padded = {
            size: _mean_longest(self._lengths, n) + _mean_longest(self._targets, n) for size, n in together.items()
        }
        return {"tokens_per_row": self._tokens / self.rows, "padded_per_row": padded}

    def rows_of_length(self, length: int | None) -> int:
        return self._lengths[length or -1]

    def finish(self, batch: int, *, pads: bool = True, groups_by_length: bool = False, **facts: Any) -> Sample:
        """`facts` are the fields of DataFacts that the lengths alone do not give."""
        longest = sorted(self._longest, reverse=True)
        covered = dict(longest[0].size.extents)
        largest = {kept: None for name, (extent, kept) in self._largest.items() if extent > covered.get(name, 0)}
        has_targets = max(self._targets) > 0
        if has_targets:
            longest[0] = _with_target_of(longest[0], self._extremes["target"])
        sizes = [size for size in range(1, batch + 1) if batch % size == 0]
        measured = {
            "rows": self.rows,
            "inputs": _summary(self._lengths),
            "targets": _summary(self._targets) if has_targets else None,
            "has_media": any(map(_MEDIA.search, self._largest)),
            **self.means(sizes, pads and not groups_by_length),
        }
        found = DataFacts.model_validate(measured | facts)
        return Sample(
            facts=found,
            drawn=self._drawn,
            longest=longest,
            shortest=self._extremes["shortest"],
            odd_ones=list(self._odd_ones.values()),
            largest=list(largest),
            front=[self._front[point] for point in sorted(self._front, reverse=True)],
            pads=pads,
        )


def _covers(point: tuple[int, int], other: tuple[int, int]) -> bool:
    return point[0] >= other[0] and point[1] >= other[1]


def _with_target_of(source: Kept, target: Kept) -> Kept:
    """The longest source and the longest target can meet in one batch. In one row, they bound every batch."""
    row = target.row
    targets = {name: value for name, value in row.items() if is_target(name)} if isinstance(row, Mapping) else {}
    return keep(source.size._replace(target=target.size.target), source.row | targets) if targets else source


def _shares(counts: Counter[int]) -> tuple[Sequence[int], np.ndarray]:
    lengths = sorted(counts)
    return lengths, np.cumsum([counts[length] for length in lengths]) / counts.total()


def _summary(counts: Counter[int]) -> Lengths:
    lengths, at_most = _shares(counts)
    median, p95 = (lengths[index] for index in np.searchsorted(at_most, [0.5, 0.95]))
    return Lengths(median=median, p95=p95, longest=lengths[-1])


def _mean_longest(counts: Counter[int], rows: int) -> float:
    """The expected length of the longest of so many rows, drawn at random."""
    lengths, at_most = _shares(counts)
    return float((np.diff(at_most**rows, prepend=0) * lengths).sum())
