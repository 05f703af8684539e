"""One pass over the data, for its lengths and its sample: of a source that is named, or of a Trainer's own set."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from autofit.data.arrow import Sized, sized_from_arrow
from autofit.data.cache import cache_file, read_scan, write_scan
from autofit.data.examples.fields import MEDIA_COLUMNS
from autofit.data.examples.tally import Tally
from autofit.data.files.sources import open_data
from autofit.data.row_shapes import row_shape_of, tokenizing_for
from autofit.data.sample import Sample, Sampler, Size
from autofit.data.sizes import Collate, only_pads, size_of, with_columns
from autofit.data.tokenizing.chunks import Chunk, chunks, on_all_cores
from autofit.data.tokenizing.tokens import Row, Tokenizing
from autofit.errors import BadInput
from autofit.spec.keys import MAX_TOKENS
from autofit.spec.workload import Workload
from autofit.values import format_setting

STREAM_ROWS = 10_000
"""How much of a stream is read."""
REPORT_EVERY = 1000

OnRows = Callable[[int], None]


def scan_source(
    key: str, source: object, workload: Workload, on_rows: OnRows, tokenizer: Any, in_order: bool = False, **place: Any
) -> Sample:
    """Tokenize a source and return its sample, or the one that an earlier scan left. `place` is subset and split.

    `in_order` says that the trainer does not shuffle. No trainer shuffles a stream that is too long to read whole.
    """
    row_shape = row_shape_of(workload)
    in_order = in_order or row_shape.comes_in_steps
    opened = open_data(key, source, columns=workload.columns, **place)
    name = source if isinstance(source, str) else None
    source_facts = {"source": name, **place, **opened.facts}
    tokenizing = tokenizing_for(workload, tokenizer, key)
    waiting = chunks(itertools.islice(opened.records, STREAM_ROWS if opened.is_stream else None))

    # The first row shows whether these rows depend on a tokenizer.
    first = list(itertools.islice(waiting, 1))
    if first:
        tokenizing.rows_of(first[0][:1])
    first_rows_tokenizer = tokenizing.tokenizer_in_use
    may_be_in_order = key == "data" and (in_order or opened.is_stream)
    part = (source_facts, key if workload.columns else None, in_order, may_be_in_order)
    cached = cache_file(opened.paths, part, workload, first_rows_tokenizer)
    if cached and (sample := read_scan(cached)):
        return with_the_longest_possible(sample, workload)

    tally = Tally()
    sized = _sized(tokenizing, itertools.chain(first, waiting), tally, forks=bool(opened.paths))
    sized = row_shape.as_trained(sized, workload)
    sampler = _sample(sized, on_rows, workload.effective_batch if may_be_in_order else None)
    if not sampler.rows:
        raise _nothing_to_learn(name or key, tally, workload)
    sample = sampler.finish(
        workload.effective_batch,
        pads=not workload.padding_free,
        sequences=workload.trainer_kind.sequences,
        is_sampled=opened.is_stream and next(opened.records, None) is not None,
        **source_facts | tally.facts(),
    )
    if not (in_order or sample.facts.is_sampled):  # A short stream is read into a table, which is shuffled.
        sample = dataclasses.replace(sample, runs=[])
    # A scan that came to need a tokenizer only later has no word of it in its name.
    if cached and (first_rows_tokenizer is not None or not tally.used_tokenizer):
        write_scan(cached, sample)
    return with_the_longest_possible(sample, workload)


def _sized(tokenizing: Tokenizing, waiting: Iterator[Chunk], tally: Tally, forks: bool) -> Sized:
    """Yield each row's size. Only sizes come back from other processes, so the few kept rows are tokenized again."""

    def sizes_of(chunk: Chunk) -> tuple[list[Size | None], Tally]:
        its_tally = Tally()
        tokenizing.tally = its_tally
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
    if row_shape_of(workload).lost_rows_to_length(tally):
        return BadInput(f"No row of {name} has a token to learn within seq={workload.seq}. Raise seq.")
    if tally.unchosen_rows and not tally.unlabelled_rows:
        return BadInput(f"{format_setting('columns', workload.columns)} leaves out every row of {name}. Check it.")
    if tally.unlabelled_rows and tally.shape in ("messages", "sharegpt"):
        return BadInput(f"No row of {name} has a turn whose role is assistant, with an answer in it to learn.")
    if tally.unlabelled_rows and tally.shape in ("prompt and completion", "alpaca"):
        return BadInput(f"No row of {name} has both a question and an answer. Name their columns with columns=.")
    return BadInput(f"{name} has no rows with text to learn from.")


def with_the_longest_possible(sample: Sample, workload: Workload) -> Sample:
    """Stretch the sample's longest row to `seq`, if rows that the scan did not see may be that long."""
    row_shape = row_shape_of(workload)
    if not row_shape.may_have_longer_rows(sample, workload) or workload.seq == MAX_TOKENS or workload.packing:
        return sample
    row = sample.longest[0].row
    return row_shape.stretched(sample, row, workload) if isinstance(row, Mapping) else sample


def scan_dataset(
    name: str,
    dataset: Any,
    collate: Collate | None,
    columns: Collection[str] | None,
    has_target: bool,
    on_rows: OnRows,
    ordered_step_rows: int | None = None,
) -> tuple[Sampler, bool]:
    """Scan a set that is ready for a Trainer, which keeps only `columns`. Also say whether a stream was cut short.

    `ordered_step_rows` is the size of a step if training keeps the data's order.
    """
    sized = sized_from_arrow(name, dataset, columns, has_target) if only_pads(collate) else None
    sized = sized or _row_by_row(name, dataset, collate, columns, has_target)
    has_length = hasattr(dataset, "__len__")  # Some that have one go on for ever all the same.
    sampler = _sample(itertools.islice(sized, len(dataset) if has_length else STREAM_ROWS), on_rows, ordered_step_rows)
    if not sampler.rows:
        raise BadInput(f"{name} has no rows.")
    return sampler, not has_length and next(sized, None) is not None


def _sample(sized: Sized, on_rows: OnRows, ordered_step_rows: int | None = None) -> Sampler:
    sampler = Sampler(ordered_step_rows)
    for size, fetch in sized:
        sampler.see(size, fetch)
        if sampler.rows % REPORT_EVERY == 0:
            on_rows(sampler.rows)
    return sampler


def rows_by_place(name: str, dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place. Reading a row may fail, since an image is decoded then."""
    # Iterating a torch Dataset that never raises IndexError would not end, and a table decodes several rows at once.
    is_indexed = hasattr(dataset, "__len__") and (hasattr(dataset, "features") or not hasattr(dataset, "__iter__"))
    rows = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    for place in (f"{name}, row {index}" for index in itertools.count()):
        try:
            row = next(rows)
        except StopIteration:
            return
        except BadInput:  # A set of autofit's own has said what is wrong.
            raise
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
            tensors = row if has_tokens and only_pads(collate) else _collated(row, collate)
            size = size_of(tensors, has_target)
        except Exception as error:
            raise _without_a_size(place, row, error) from None
        yield size, functools.partial(with_columns, row, None)


def _without_a_size(place: str, row: Any, error: Exception) -> BadInput:
    contents = "it"
    if isinstance(row, Mapping):
        if "input_ids" not in row and row.keys() & {*MEDIA_COLUMNS, "chosen_ids"}:
            return _unreadable(place, error)
        contents = f"its {', '.join(row) or 'columns that the model takes'}"
    return BadInput(
        f"{place} has no usable input_ids, and the collator makes none of {contents} "
        f"({type(error).__name__}: {str(error)[:200]}). Tokenize the rows, or pass the collator that does."
    )


def _collated(row: Any, collate: Any) -> Any:
    try:
        return collate([with_columns(row, None)])  # A copy, because a collator may pop the labels.
    except Exception:
        if isinstance(row, Mapping) and "input_ids" in row:  # It may need several rows at once.
            return row
        raise


def sample_of(rows: list[Row], workload: Workload, /, **facts: Any) -> Sample:
    """Return the sample of rows that autofit made itself."""
    tokenizing = tokenizing_for(workload)
    sampler = _sample(((tokenizing.size_of(row), row.copy) for row in rows), on_rows=lambda _: None)
    sequences = workload.trainer_kind.sequences
    return sampler.finish(workload.effective_batch, pads=not workload.padding_free, sequences=sequences, **facts)
