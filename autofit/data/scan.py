"""One pass over the data, for its lengths and its sample: of a source that is named, or of a Trainer's own set."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from autofit.data.arrow import Sized, sized_from_arrow
from autofit.data.cache import cache_file, read_scan, write_scan
from autofit.data.examples.fields import MEDIA_COLUMNS
from autofit.data.examples.tally import Tally
from autofit.data.files.sources import open_data
from autofit.data.sample import Sample, Sampler, Size, is_target, keep
from autofit.data.sizes import Collate, only_pads, size_of, with_columns
from autofit.data.tokenizing.chunks import Chunk, chunks, on_all_cores
from autofit.data.tokenizing.pairs import full_pair, size_of_pair, tokenizing_for
from autofit.data.tokenizing.tokens import Row, Tokenizing
from autofit.errors import BadInput
from autofit.spec.keys import MAX_TOKENS
from autofit.spec.workload import Workload
from autofit.values import format_setting

STREAM_ROWS = 10_000
"""How much of a stream is read."""
REPORT_EVERY = 1000

OnRows = Callable[[int], None]


def scan_source(key: str, source: object, workload: Workload, on_rows: OnRows, tokenizer: Any, **place: Any) -> Sample:
    """`place` is the subset and the split."""
    records, is_stream, paths, found = open_data(key, source, columns=workload.columns, **place)
    name, tokenizing = source if isinstance(source, str) else None, tokenizing_for(workload, tokenizer, key)
    found = {"source": name, **place, **found}
    waiting = chunks(itertools.islice(records, STREAM_ROWS if is_stream else None))
    first = list(itertools.islice(waiting, 1))
    for chunk in first:  # It shows whether these rows depend on a tokenizer.
        tokenizing.rows_of(chunk[:1])
    used = tokenizing.tokenizer_in_use
    cached = cache_file(paths, (found, key if workload.columns else None), workload, used)
    if cached and (sample := read_scan(cached)):
        return with_the_longest_possible(sample, workload)
    tally = Tally()
    sampler = _sample(_sized(tokenizing, itertools.chain(first, waiting), tally, forks=bool(paths)), on_rows)
    if not sampler.rows:
        raise _nothing_to_learn(name or key, tally, workload)
    sample = sampler.finish(
        workload.effective_batch,
        pads=not workload.padding_free,
        sequences=workload.objective_type.sequences,
        is_sampled=is_stream and next(records, None) is not None,
        **found | tally.facts(),
    )
    if cached and (used is not None or not tally.used_tokenizer):
        write_scan(cached, sample)
    return with_the_longest_possible(sample, workload)


def _sized(tokenizing: Tokenizing, waiting: Iterator[Chunk], tally: Tally, forks: bool) -> Sized:
    """Only sizes come back from the other processes. The few rows that the sample keeps are tokenized again."""

    def sizes_of(chunk: Chunk) -> tuple[list[Size | None], Tally]:
        tokenizing.tally = its_tally = Tally()
        sizes = [tokenizing.size_of(row) if row else None for row in tokenizing.rows_of(chunk)]
        tokenizing.tally = Tally()
        return sizes, its_tally

    def row_of(record: tuple[str, Any]) -> Row | None:
        return tokenizing.rows_of([record])[0]

    for chunk, (sizes, its_tally) in on_all_cores(sizes_of, waiting, forks):
        tally.add(its_tally)
        tally.divisions.check(tokenizing.reader.layouts)
        yield from ((size, functools.partial(row_of, each)) for size, each in zip(sizes, chunk, strict=True) if size)


def _nothing_to_learn(name: str, tally: Tally, workload: Workload) -> BadInput:
    if tally.truncated_rows or (workload.has_pairs and tally.unlabelled_rows):
        return BadInput(f"No row of {name} has a token to learn within seq={workload.seq}. Raise seq.")
    if tally.unchosen_rows and not tally.unlabelled_rows:
        return BadInput(f"{format_setting('columns', workload.columns)} leaves out every row of {name}. Check it.")
    if tally.unlabelled_rows and tally.shape in ("messages", "sharegpt"):
        return BadInput(f"No row of {name} has a turn whose role is assistant, with an answer in it to learn.")
    if tally.unlabelled_rows and tally.shape in ("prompt and completion", "alpaca"):
        return BadInput(f"No row of {name} has both a question and an answer. Name their columns with columns=.")
    return BadInput(f"{name} has no rows with text to learn from.")


def with_the_longest_possible(sample: Sample, workload: Workload) -> Sample:
    """A stream's later rows may be of any length up to `seq`, so its longest is stretched to that."""
    row, size = sample.longest[0].row, sample.longest[0].size
    may_be_longer = sample.facts.is_sampled or (workload.pads_rows and workload.has_pairs)  # In another template.
    if not may_be_longer or workload.seq == MAX_TOKENS or workload.packing or not isinstance(row, Mapping):
        return sample
    if workload.has_pairs and "chosen_ids" in row:
        row = {**row, **full_pair(row["chosen_ids"], workload)}
        facts = sample.facts.model_copy(update={"judged_at": workload.seq})
        return dataclasses.replace(sample, facts=facts, longest=[keep(size_of_pair(row), row)])
    if not isinstance(row.get("input_ids"), list) or np.ndim(row["input_ids"][0]):
        return sample
    row = dict(row)
    seq, target = max(workload.seq, size.length), size.target and max(workload.target_seq or 0, size.target)
    length = len(row["input_ids"])
    for name, values in row.items():
        wanted = target if size.target and is_target(name) else seq
        if isinstance(values, list) and ((size.target and is_target(name)) or len(values) == length):
            row[name] = list(itertools.islice(itertools.cycle(values), wanted))
    facts = sample.facts.model_copy(update={"judged_at": seq})
    return dataclasses.replace(sample, facts=facts, longest=[keep(Size(seq, seq, target), row)])


def scan_dataset(
    name: str, dataset: Any, collate: Collate | None, columns: Collection[str] | None, has_target: bool, on_rows: OnRows
) -> tuple[Sampler, bool]:
    """Of a set that is ready for a Trainer, which keeps only `columns`. Also returns whether a stream was cut short."""
    sized = sized_from_arrow(name, dataset, columns, has_target) if only_pads(collate) else None
    sized = sized or _row_by_row(name, dataset, collate, columns, has_target)
    has_length = hasattr(dataset, "__len__")  # Some that have one go on for ever all the same.
    sampler = _sample(itertools.islice(sized, len(dataset) if has_length else STREAM_ROWS), on_rows)
    if not sampler.rows:
        raise BadInput(f"{name} has no rows.")
    return sampler, not has_length and next(sized, None) is not None


def _sample(sized: Sized, on_rows: OnRows) -> Sampler:
    sampler = Sampler()
    for size, fetch in sized:
        sampler.see(size, fetch)
        if sampler.rows % REPORT_EVERY == 0:
            on_rows(sampler.rows)
    return sampler


def rows_by_place(name: str, dataset: Any) -> Iterator[tuple[str, Any]]:
    """An image is decoded as its row is read, so that may fail."""
    # Iterating a torch Dataset that never raises IndexError would not end, and a table decodes several rows at once.
    is_indexed = hasattr(dataset, "__len__") and (hasattr(dataset, "features") or not hasattr(dataset, "__iter__"))
    rows = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    for place in (f"{name}, row {index}" for index in itertools.count()):
        try:
            row = next(rows)
        except StopIteration:
            return
        except Exception as error:
            raise _unreadable(place, error) from None
        yield place, row


def _unreadable(place: str, error: Exception) -> BadInput:
    return BadInput(f"{place} cannot be read ({type(error).__name__}: {str(error)[:200]}). Mend it, or filter it out.")


def _row_by_row(
    name: str, dataset: Any, collate: Collate | None, columns: Collection[str] | None, has_target: bool
) -> Sized:
    for place, whole in rows_by_place(name, dataset):
        row = with_columns(whole, columns)
        has_tokens = isinstance(row, Mapping) and "input_ids" in row
        try:
            size = size_of(row if has_tokens and only_pads(collate) else _collated(row, collate), has_target)
        except Exception as error:
            if isinstance(row, Mapping) and ("input_ids" not in row and row.keys() & {*MEDIA_COLUMNS, "chosen_ids"}):
                raise _unreadable(place, error) from None
            has = f"its {', '.join(row) or 'columns that the model takes'}" if isinstance(row, Mapping) else "it"
            raise BadInput(
                f"{place} has no usable input_ids, and the collator makes none of {has} "
                f"({type(error).__name__}: {str(error)[:200]}). Tokenize the rows, or pass the collator that does."
            ) from None
        yield size, functools.partial(with_columns, row, None)


def _collated(row: Any, collate: Any) -> Any:
    try:
        return collate([with_columns(row, None)])  # A copy, because a collator may pop the labels.
    except Exception:
        if isinstance(row, Mapping) and "input_ids" in row:  # It may need several rows at once.
            return row
        raise


def sample_of(rows: list[Row], workload: Workload, /, **facts: Any) -> Sample:
    """Of rows that were made here."""
    sampler = _sample(((tokenizing_for(workload).size_of(row), row.copy) for row in rows), lambda _: None)
    sequences = workload.objective_type.sequences
    return sampler.finish(workload.effective_batch, pads=not workload.padding_free, sequences=sequences, **facts)
