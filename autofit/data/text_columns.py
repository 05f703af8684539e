"""The sample of data whose rows are columns of text, which a collator or a loss tokenizes as it trains.

Each column is padded by itself, so the worst batch has the longest text of every column in every row. A row's size is
the sum over its columns. A batch never mixes data sets, so each set has a sample of its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autofit.data.sample import LONGEST_ROWS, Batch, Sample, Sampler, Size, keep
from autofit.data.scan import STREAM_ROWS, OnRows
from autofit.data.sizes import Collate
from autofit.errors import BadInput
from autofit.hf.embedding import column_lengths, pair_width

Row = dict[str, Any]
_CHUNK_ROWS = 256
_DRAWN_BATCHES = 50
_MOST_VARIED = 3


class _Text(NamedTuple):
    tokens: int
    text: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOfSets(Sample):
    """Its own rows are those of the set with the most tokens, which is the one that is timed."""

    of_each_set: tuple[Sample, ...]

    def sets(self) -> Sequence[Sample]:
        return self.of_each_set

    def worst_batches(self, rows: int) -> list[Batch]:
        return [batch for sample in self.of_each_set for batch in sample.worst_batches(rows)]

    def varied_batches(self, rows: int, ratio: float) -> list[Batch]:
        """Return random batches of unlike sizes. One of only short rows is not among those that a run draws."""
        drawn = sorted((self.random_batch(rows, seed) for seed in range(_DRAWN_BATCHES)), key=self.relative_size)
        chosen = [self.longest]
        for batch in reversed(drawn):
            if ratio * _longest_in(batch) <= _longest_in(chosen[-1]):
                chosen.append(batch)
        return chosen[1:][-_MOST_VARIED:]


class ColumnScanner:
    """For a model that embeds each column by itself. Its collator tokenizes them, with their prompts."""

    def __init__(self, model: Any, collate: Collate, batch: int) -> None:
        self._model = model
        self._collate = collate
        self._batch = batch

    def sample_of(self, name: str, data: Any, on_rows: OnRows) -> Sample:
        """Scan one data set, or several by their names."""
        sets = {name: data}
        if isinstance(data, Mapping):
            sets = {f"{name}[{key!r}]": each for key, each in data.items()}
        samples = [self._sample_of_set(place, each, on_rows) for place, each in sets.items()]
        samples.sort(key=lambda sample: sample.facts.rows * sample.facts.tokens_per_row, reverse=True)
        all_facts = [sample.facts for sample in samples]
        heaviest = samples[0]
        longest = max(facts.inputs.longest for facts in all_facts)
        over_all = {
            "rows": sum(facts.rows for facts in all_facts),
            "inputs": heaviest.facts.inputs.model_copy(update={"longest": longest}),
            "widest_sequence": max(facts.widest_sequence or 0 for facts in all_facts),
        }
        fields: dict[str, Any] = vars(heaviest) | {"facts": heaviest.facts.model_copy(update=over_all)}
        return SampleOfSets(**fields, of_each_set=tuple(samples))

    def _sample_of_set(self, name: str, dataset: Any, on_rows: OnRows) -> Sample:
        sampler = Sampler()
        longest: dict[str, _Text] = {}
        fullest: Row = {}
        for rows in _chunks(dataset):
            lengths = self._lengths(name, rows)
            for place, row in enumerate(rows):
                tokens = {column: each[place] for column, each in lengths.items()}
                for column, counts in tokens.items():
                    texts = [*map(_Text, counts, _texts_in(row[column])), longest.get(column, _Text(0, ""))]
                    longest[column] = max(texts)
                if _count_texts(row) > _count_texts(fullest):
                    fullest = row
                total = max(self._total(list(tokens.values())), 1)
                sampler.see(Size(total, total), row.copy)
            on_rows(sampler.rows)
        if not sampler.rows:
            raise BadInput(f"{name} has no rows.")

        is_sampled = not hasattr(dataset, "__len__") and sampler.rows >= STREAM_ROWS
        if is_sampled:  # A later row may have any length up to the limit.
            longest = {column: self._stretched(text) for column, text in longest.items()}
        sample = sampler.finish(self._batch, is_sampled=is_sampled, shape="columns of text")
        return self._with_worst_rows(name, sample, longest, fullest)

    def _with_worst_rows(self, name: str, sample: Sample, longest: dict[str, _Text], fullest: Row) -> Sample:
        """Make rows of the longest texts. They keep real rows' labels, which a loss may need to differ."""
        has_lists = any(isinstance(fullest[column], list) for column in longest)
        originals = [fullest] if has_lists else [kept.row for kept in sample.drawn[:LONGEST_ROWS]]
        rows = [row | {column: _like(row[column], longest[column].text) for column in longest} for row in originals]
        widths = self._widths(name, rows[0])
        total = sum(widths)
        size = Size(total, total, extents=tuple((f"{name}[{place}]", width) for place, width in enumerate(widths)))
        inputs = sample.facts.inputs.model_copy(update={"longest": total})
        judged_at = total if sample.facts.is_sampled else None
        facts = sample.facts.model_copy(
            update={"inputs": inputs, "widest_sequence": max(widths), "judged_at": judged_at}
        )
        return dataclasses.replace(sample, facts=facts, longest=[keep(size, row) for row in rows])

    def _stretched(self, longest: _Text) -> _Text:
        limit = self._model.max_seq_length
        words = max(len(longest.text.split()), 1)
        return _Text(limit, " ".join([longest.text or "a"] * math.ceil(limit / words)))

    def _lengths(self, name: str, rows: list[Row]) -> dict[str, list[list[int]]]:
        """Return, for each column that the model reads and each row, the tokens in each of its texts."""
        columns = self._text_columns(name, rows)
        batch = self._collate([row.copy() for row in rows])
        lengths = {}
        for column in columns:
            counts = column_lengths(batch, column)
            if counts is None or len(counts) != len(rows):
                raise BadInput(
                    f"The collator makes no {column}_input_ids, with one row for each of {name}'s, so autofit cannot "
                    "find the worst batch. Use the trainer's own collator, or a subclass that keeps its columns."
                )
            lengths[column] = [[count] for count in counts]
        return lengths

    def _total(self, columns: list[list[int]]) -> int:
        """Return the tokens that the model runs for a row whose texts have these lengths."""
        return sum(map(sum, columns))

    def _widths(self, name: str, row: Row) -> list[int]:
        """Return the exact length of each sequence that the model runs for this row."""
        return [counts[0][0] for counts in self._lengths(name, [row]).values()]

    def _text_columns(self, name: str, rows: list[Row]) -> list[str]:
        labels = [column for column in getattr(self._collate, "valid_label_columns", ()) if column in rows[0]]
        columns = [column for column in rows[0] if column not in ("dataset_name", *labels[:1])]
        for column, row in itertools.product(columns, rows):
            for value in _texts_in(row[column]):
                if not isinstance(value, str):
                    raise BadInput(
                        f"Column {column} of {name} holds a {type(value).__name__}, and autofit measures embedding "
                        "models on text alone. If the model does not read it, drop it with remove_columns."
                    )
        return columns


class PairScanner(ColumnScanner):
    """For a cross-encoder, whose loss joins the first column's text to each other text, and tokenizes the pairs."""

    def _lengths(self, name: str, rows: list[Row]) -> dict[str, list[list[int]]]:
        columns = self._text_columns(name, rows)
        if len(columns) < 2:
            raise BadInput(f"A cross-encoder reads pairs, and {name} has only the text of {', '.join(columns)}.")
        lengths = {}
        for column in columns:
            texts = [_texts_in(row[column]) for row in rows]
            # Not truncated: where a pair is cut, the longer text may be one that would be cut by itself too.
            ids = self._model.tokenizer(list(itertools.chain(*texts)), add_special_tokens=False, verbose=False)
            counts = map(len, ids["input_ids"])
            lengths[column] = [list(itertools.islice(counts, len(each))) for each in texts]
        return lengths

    def _total(self, columns: list[list[int]]) -> int:
        first, *others = columns
        added = max(first, default=0) + self._model.tokenizer.num_special_tokens_to_add(pair=True)
        return sum(min(added + count, self._model.max_seq_length) for count in itertools.chain(*others))

    def _widths(self, name: str, row: Row) -> list[int]:
        first, *others = (_texts_in(row[column]) for column in self._text_columns(name, [row]))
        batch = self._collate([row.copy()])
        return [pair_width(self._model, batch, first[0], text) for text in itertools.chain(*others)]


def _longest_in(batch: Batch) -> int:
    return max(kept.size.length for kept in batch)


def _chunks(dataset: Any) -> Iterator[list[Row]]:
    """Yield the rows as the trainer's loader gets them, a few hundred at a time. A stream gives only its start."""
    rows = iter(dataset) if hasattr(dataset, "__len__") else itertools.islice(dataset, STREAM_ROWS)
    while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
        yield chunk


def _texts_in(value: Any) -> list[Any]:
    """A listwise loss has several documents in one column."""
    return value if isinstance(value, list) else [value]


def _count_texts(row: Row) -> int:
    return sum(len(_texts_in(value)) for value in row.values())


def _like(value: Any, text: str) -> Any:
    return [text] * len(value) if isinstance(value, list) else text
