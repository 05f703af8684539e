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
"""The number of longest rows kept. A larger micro-batch repeats them, which can only need more memory."""
_BATCHES_TO_CHOOSE_FROM = 200
_STEPS_TO_CHOOSE_FROM = 60
_MOST_COLUMNS = 16
_DRAWN_BYTES = 32 * 2**20
"""Large rows, such as those with images, are drawn only until they fill this."""
_FEWEST_DRAWN = 8
_MOST_ON_THE_FRONT = 16
_FEWEST_RUNS = 2
_MOST_RUNS = 16
_RUNS_BYTES = 8 * 2**20
"""The runs of consecutive rows are fewer, and then shorter, if they would take more than this."""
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
    """The row. Pickled, it takes a tenth of the memory, in a worker where memory is being measured."""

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
    runs: list[Batch] = field(default_factory=list)
    """The consecutive rows of a few of training's steps. Empty when training shuffles."""
    pads: bool = True
    """False when a batch's rows are laid end to end."""

    def sets(self) -> Sequence["Sample"]:
        """Return a sample for each data set, where training draws from several and a batch never mixes them."""
        return (self,)

    def steps(self, rows: int, count: int) -> list[Batch]:
        """Return `count` steps such as training takes, the same on every call.

        They are consecutive rows if training keeps the data's order, and otherwise a random draw. A step repeats a
        row only if it needs more than `drawn` has. Different steps may have rows in common.
        """
        draw = random.Random(0)
        if self.runs:
            orders = self._orders_of_runs(rows, count, draw)
        else:
            orders = [draw.sample(self.drawn, len(self.drawn)) for _ in range(count)]
        return [list(itertools.islice(itertools.cycle(order), rows)) for order in orders]

    def typical_steps(self, rows: int, micro_batch: int, ranks: int = 1) -> list[Batch]:
        """Return many steps. First come those nearest to the mean in tokens, in padding and in attention's work.

        Where `ranks` take the micro-batches in turn, the tokens of the one that has most count too.
        """
        steps = self.steps(rows, _STEPS_TO_CHOOSE_FROM)
        lengths = np.array([[kept.size.tokens + kept.size.target for kept in step] for step in steps])
        lengths = lengths.reshape(len(steps), -1, micro_batch)
        sizes = np.stack([lengths.sum((1, 2)), lengths.max(2).sum(1), (lengths**2).sum((1, 2))], 1)
        if ranks > 1:
            by_rank = lengths.sum(2).reshape(len(steps), -1, ranks).sum(1)
            sizes = np.column_stack([sizes, by_rank.max(1)])
        distances = np.abs(sizes / sizes.mean(0) - 1).sum(1)
        return [steps[index] for index in distances.argsort(kind="stable")]

    def _orders_of_runs(self, rows: int, count: int, draw: random.Random) -> list[Batch]:
        """Return `count` orders of the kept rows, each of which begins at the next step's worth of a run."""
        parts = []
        for run in self.runs:
            starts = range(0, max(len(run) - rows, 0) + 1, rows)
            parts += [run[start : start + rows] for start in starts]
        draw.shuffle(parts)
        # Other rows fill a step that is longer than the runs, since a repeated row would look like a shared one.
        others = list((Counter(self.drawn) - Counter(itertools.chain(*parts))).elements())
        draw.shuffle(others)
        firsts = (index % len(parts) for index in range(count))
        return [list(itertools.chain(*parts[first:], *parts[:first], others)) for first in firsts]

    def worst_batches(self, rows: int) -> list[Batch]:
        """Return the batches that may need the most memory. The first is of the longest rows."""
        longest = [self.longest[index % len(self.longest)] for index in range(rows)]
        batches = [longest]
        # Rows that are all alike need no mask, so a second batch has a short one, which calls for a full mask.
        is_uniform = len({kept.size.tokens for kept in longest}) == 1
        can_be_ragged = rows > 1 and self.pads and self.shortest.size.tokens < longest[0].size.tokens
        if is_uniform and can_be_ragged:
            batches.append([*longest[:-1], self.shortest])
        batches += self._batches_of_the_largest(rows)
        # A batch is padded to its longest row, and none of its other rows has more elements than the front's last.
        if len(self.front) > 1:
            filling = [self.front[-1]] * (rows - 1)
            batches += [[kept, *filling] for kept in self.front]
        distinct = {tuple(sorted(batch)): batch for batch in batches}
        return list(distinct.values())

    def _batches_of_the_largest(self, rows: int) -> list[Batch]:
        """Return batches in which the largest of each tensor meet, since each is padded to its own largest."""
        extremes = [self.longest[0], *self.largest] if self.largest else []
        if rows <= len(extremes):
            return list(map(list, itertools.combinations(extremes, rows)))
        return [extremes + [filler] * (rows - len(extremes)) for filler in extremes]

    def in_units_of(self, elements: float) -> "Sample":
        """Return the sample with its inputs' lengths counted in units of so many elements, such as a patch's."""

        def scaled(kept: Kept) -> Kept:
            length, tokens = (max(round(count / elements), 1) for count in kept.size[:2])
            return kept._replace(size=kept.size._replace(length=length, tokens=tokens))

        sampler = Sampler()
        drawn = list(map(scaled, self.drawn))
        for kept in drawn:
            sampler.count(kept.size)
        inputs = Lengths(**{name: max(round(count / elements), 1) for name, count in self.facts.inputs})
        facts = self.facts.model_copy(update={"inputs": inputs, **sampler.means(self.facts.padded_per_row, self.pads)})
        batches = {name: list(map(scaled, getattr(self, name))) for name in ("longest", "odd_ones", "largest", "front")}
        runs = [list(map(scaled, run)) for run in self.runs]
        return replace(self, facts=facts, drawn=drawn, runs=runs, shortest=scaled(self.shortest), **batches)  # type: ignore[arg-type]

    def lengths_under(self, batching: DynamicBatching, rows: Batch | None = None) -> list[int]:
        """Return the lengths of these rows, or of the drawn ones. A pair's is the mean of its two sequences."""
        sizes = [kept.size for kept in rows or self.drawn]
        return [batching.length_of(size.tokens // self.facts.sequences, size.target) for size in sizes]

    def random_batch(self, rows: int, seed: int) -> Batch:
        return random.Random(seed).choices(self.drawn, k=rows)

    def varied_batches(self, rows: int, ratio: float) -> list[Batch]:
        """Return batches of every size that the run can draw, each `ratio` times the next, in a mixed order."""
        by_length = sorted([self.shortest, *self.drawn])
        batches = [(by_length[start : start + rows] * rows)[:rows] for start in range(len(by_length))]
        chosen = [self.worst_batches(rows)[0]]
        for batch in reversed(batches):
            if ratio * self.relative_size(batch) <= self.relative_size(chosen[-1]):
                chosen.append(batch)
        return random.Random(0).sample(chosen[1:], len(chosen) - 1)

    def typical_batch(self, rows: int) -> Batch:
        """Return the batch nearest to the mean in size. Timing random ones would rank candidates by their luck.

        A trial of a fixed split repeats this batch, so its speed leaves out what a kernel spends on each new shape.
        """
        batches = [self.random_batch(rows, seed) for seed in range(_BATCHES_TO_CHOOSE_FROM)]
        if self.facts.padding_share(rows) < 0.02:
            batches += [[kept] * rows for kept in self.drawn]
        return min(batches, key=lambda batch: abs(self.relative_size(batch) - 1))

    def relative_size(self, batch: Batch) -> float:
        """Return a batch's positions, padding included, over those of the mean batch of as many rows."""
        per_row = max if self.pads else statistics.fmean
        positions = per_row([kept.size.length for kept in batch]) + per_row([kept.size.target for kept in batch])
        return positions / self.facts.padded_per_row.get(len(batch), self.facts.tokens_per_row)


class _Runs:
    """Draws whole steps from rows that training takes in order. Each run begins where a step does."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows = step_rows
        self._random = random.Random(1)
        self._room = min(max(DRAWN_ROWS // step_rows, _FEWEST_RUNS), _MOST_RUNS)
        self._rows = 0
        self._runs: list[Batch] = []
        self._current: Batch = []
        self._current_bytes = 0
        self._place = 0
        """Where among the runs the current step goes. It is not drawn if that is beyond the room."""

    def see(self, fetch: Callable[[], Kept]) -> None:
        """Take the next row. `fetch` is called only if the row's step is drawn."""
        if self._place < self._room and self._current_bytes < _RUNS_BYTES:
            kept = fetch()
            self._current_bytes += len(kept.pickled)
            if self._current_bytes <= _RUNS_BYTES:
                self._current.append(kept)
        self._rows += 1
        if self._rows % self._step_rows == 0:
            self._end_step()

    def _end_step(self) -> None:
        if self._current:
            self._runs[self._place : self._place + 1] = [self._current]  # It appends, at the end.
            while sum(len(kept.pickled) for kept in itertools.chain(*self._runs)) > _RUNS_BYTES:
                self._runs.pop()
                self._room = len(self._runs)
        self._current = []
        self._current_bytes = 0
        steps = self._rows // self._step_rows
        self._place = steps if steps < self._room else self._random.randrange(steps + 1)

    def finish(self) -> list[Batch]:
        """Return the runs. A last step that is short of rows counts only if it is the only one."""
        if self._current and not self._runs:
            return [self._current]
        return self._runs


class Sampler:
    """Sees each row once, counts the lengths of all, and keeps the few rows that a Sample holds."""

    def __init__(self, ordered_step_rows: int | None = None) -> None:
        """`ordered_step_rows` is the size of a step if training keeps the data's order, and None if it shuffles."""
        self.rows = 0
        self._runs = _Runs(ordered_step_rows) if ordered_step_rows else None
        self._tokens = 0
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
        """Count a row, and keep it if it is drawn or is extreme in some way. Only then is `fetch` called for it."""
        self.count(size)
        kept = self._keep_if_wanted(size, fetch)
        if self._runs:
            self._runs.see(lambda: kept or keep(size, fetch()))

    def _keep_if_wanted(self, size: Size, fetch: Callable[[], Any]) -> Kept | None:
        """Keep the row that was just counted and return it, if it is among the drawn rows or the extreme ones."""
        # Reservoir sampling: every row so far is as likely to be among the drawn.
        place = self.rows - 1 if self.rows <= self._room else int(self._random.random() * self.rows)
        is_drawn = place < self._room
        is_long = len(self._longest) < self._room_for_longest or size > self._longest[0].size
        point = (size.length, size.extents[0][1]) if size.extents else None  # Its tokens, and all its elements.
        is_front = point is not None and not any(_covers(other, point) for other in self._front)
        is_shortest = self.rows == 1 or size.tokens < self._extremes["shortest"].size.tokens
        has_longest_target = self.rows == 1 or size.target > self._extremes["target"].size.target
        # The largest power of two that divides the length, or 0 for a row that is padded already.
        oddness = size.length & -size.length if size.tokens == size.length else 0
        is_odd = oddness not in self._odd_ones or size > self._odd_ones[oddness].size
        new_largest = [(name, extent) for name, extent in size.extents if extent > self._largest.get(name, (0,))[0]]
        if not (is_drawn or is_long or is_shortest or has_longest_target or is_odd or new_largest or is_front):
            return None

        kept = keep(size, fetch())
        for name, extent in new_largest:
            self._largest[name] = (extent, kept)
        if is_drawn:
            self._drawn[place : place + 1] = [kept]  # It appends, at the end.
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
        self._shrink_for(kept)
        return kept

    def _shrink_for(self, kept: Kept) -> None:
        """Keep no more rows than would fit if all were as large as this one."""
        self._room = min(self._room, max(_DRAWN_BYTES // len(kept.pickled), _FEWEST_DRAWN))
        del self._drawn[self._room :]
        while len(self._longest) > self._room_for_longest:
            heapq.heappop(self._longest)

    @property
    def _room_for_longest(self) -> int:
        return self._room * LONGEST_ROWS // DRAWN_ROWS

    def _put_on_front(self, point: tuple[int, int], kept: Kept) -> None:
        self._front = {other: row for other, row in self._front.items() if not _covers(point, other)}
        self._front[point] = kept
        if len(self._front) > _MOST_ON_THE_FRONT:
            del self._front[_most_like_a_neighbour(sorted(self._front))]

    def means(self, sizes: Iterable[int], are_padded: bool) -> dict[str, Any]:
        """Return the fields of DataFacts that say what a row comes to, at each of these micro-batches."""
        padded = {}
        for size in sizes:
            together = size if are_padded else 1
            padded[size] = _mean_longest(self._lengths, together) + _mean_longest(self._targets, together)
        return {"tokens_per_row": self._tokens / self.rows, "padded_per_row": padded}

    def rows_of_length(self, length: int | None) -> int:
        return self._lengths[length or -1]

    def finish(self, batch: int, *, pads: bool = True, groups_by_length: bool = False, **facts: Any) -> Sample:
        """Return the sample. `facts` are the fields of DataFacts that the lengths alone do not give."""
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
            runs=self._runs.finish() if self._runs else [],
            pads=pads,
        )


def _covers(point: tuple[int, int], other: tuple[int, int]) -> bool:
    return point[0] >= other[0] and point[1] >= other[1]


def _most_like_a_neighbour(points: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the inner point of a sorted front that is nearest to the next in tokens, or to the last in elements."""
    gaps = {}
    for before, point, after in zip(points, points[1:], points[2:], strict=False):
        gaps[point] = min(after[0] / point[0], before[1] / point[1])
    return min(gaps, key=gaps.__getitem__)


def _with_target_of(source: Kept, target: Kept) -> Kept:
    """Return the longest source with the longest target. They can meet in a batch, and in one row they bound all."""
    row = target.row
    if not isinstance(row, Mapping):
        return source
    targets = {name: value for name, value in row.items() if is_target(name)}
    if not targets:
        return source
    return keep(source.size._replace(target=target.size.target), source.row | targets)


def _shares(counts: Counter[int]) -> tuple[Sequence[int], np.ndarray]:
    """Return the lengths in order, and for each the share of the rows that are no longer."""
    lengths = sorted(counts)
    return lengths, np.cumsum([counts[length] for length in lengths]) / counts.total()


def _summary(counts: Counter[int]) -> Lengths:
    lengths, at_most = _shares(counts)
    median, p95 = (lengths[index] for index in np.searchsorted(at_most, [0.5, 0.95]))
    return Lengths(median=median, p95=p95, longest=lengths[-1])


def _mean_longest(counts: Counter[int], rows: int) -> float:
    """Return the expected length of the longest of so many rows, drawn at random."""
    lengths, at_most = _shares(counts)
    return float((np.diff(at_most**rows, prepend=0) * lengths).sum())
