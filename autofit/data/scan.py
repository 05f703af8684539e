"""One pass over the data, for its lengths and its sample: of a source that is named, or of a Trainer's own set."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from autofit.data.files import open_data
from autofit.data.pairs import full_pair, size_of_pair, tokenizing_for
from autofit.data.sample import Sample, Sampler, Size, is_target, keep
from autofit.data.shapes import MEDIA_COLUMNS
from autofit.data.sizes import Collate, follows_the_input, is_counted, only_pads, size_of
from autofit.data.tokens import Row
from autofit.errors import BadInput
from autofit.workload.workload import MAX_TOKENS, Workload

STREAM_ROWS = 10_000
"""How much of a stream is read."""
REPORT_EVERY = 1000

OnRows = Callable[[int], None]
Sized = Iterator[tuple[Size, Callable[[], Any]]]


def scan_source(key: str, source: object, workload: Workload, on_rows: OnRows, tokenizer: Any, **place: Any) -> Sample:
    """`place` is the subset and the split."""
    records, is_stream = open_data(key, source, **place)
    tokenizing = tokenizing_for(workload, tokenizer)
    rows = tokenizing.rows(itertools.islice(records, STREAM_ROWS if is_stream else None))
    sampler = _sample(((tokenizing.size_of(row), row.copy) for row in rows), on_rows)
    name = source if isinstance(source, str) else None
    if (tokenizing.truncated_rows or (workload.has_pairs and tokenizing.unlabelled_rows)) and not sampler.rows:
        raise BadInput(f"No row of {name or key} has a token to learn within seq={workload.seq}. Raise seq.")
    if not sampler.rows:
        raise BadInput(f"{name or key} has no rows with text to learn from.")
    sample = sampler.finish(
        workload.effective_batch,
        pads=not workload.padding_free,
        source=name,
        **place,
        shape=tokenizing.shape,
        sequences=workload.objective_type.sequences,
        is_sampled=is_stream and next(records, None) is not None,
        truncated_rows=tokenizing.truncated_rows,
        truncated_tokens=tokenizing.truncated_tokens,
        unlabelled_rows=tokenizing.unlabelled_rows,
    )
    return with_the_longest_possible(sample, workload)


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
    sized = _from_arrow(name, dataset, columns, has_target) if only_pads(collate) else None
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
        row = _with_columns(whole, columns)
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
        yield size, functools.partial(_with_columns, row, None)


def _with_columns(row: Any, columns: Collection[str] | None) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {name: value for name, value in row.items() if columns is None or name in columns}


def _collated(row: Any, collate: Any) -> Any:
    try:
        return collate([_with_columns(row, None)])  # A copy, because a collator may pop the labels.
    except Exception:
        if isinstance(row, Mapping) and "input_ids" in row:  # It may need several rows at once.
            return row
        raise


def _from_arrow(name: str, dataset: Any, columns: Collection[str] | None, has_target: bool) -> Sized | None:
    """A tokenized `datasets` table gives its lengths without turning a single token into a Python number."""
    import datasets
    from pyarrow import compute

    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    features = _with_columns(dataset.features, columns)
    if not isinstance(getattr(features.get("input_ids"), "feature", None), datasets.Value):
        return None
    lists = [
        column for column, feature in features.items() if not isinstance(feature, datasets.Value | datasets.ClassLabel)
    ]
    others = [column for column in lists if not is_counted(column, has_target)]
    if not all(map(follows_the_input, others)):
        return None
    first = dataset.with_format("arrow", columns=["input_ids", *others])[:REPORT_EVERY]
    if any(compute.list_value_length(first[c]) != compute.list_value_length(first["input_ids"]) for c in others):
        return None
    dataset, read = dataset.select_columns(list(features)), ["input_ids", "attention_mask", *["labels"] * has_target]
    tables = dataset.with_format("arrow", columns=[column for column in read if column in features])
    sizes = itertools.chain.from_iterable(map(_table_sizes, tables.iter(REPORT_EVERY)))
    return (
        (_checked(size, name, index), functools.partial(dataset.__getitem__, index)) for index, size in enumerate(sizes)
    )


def _table_sizes(table: Any) -> Iterator[Size]:
    from pyarrow import compute

    def lengths(column: str) -> Any:
        return compute.list_value_length(table[column]).fill_null(0).to_numpy()

    tokens = lengths("input_ids")
    if "attention_mask" in table.column_names:
        running = np.cumsum(np.append(0, compute.list_flatten(table["attention_mask"]).to_numpy() != 0))
        tokens = np.diff(running[np.cumsum(lengths("attention_mask"))], prepend=0)
    targets = lengths("labels") if "labels" in table.column_names else 0 * tokens
    return map(Size, lengths("input_ids").tolist(), tokens.tolist(), targets.tolist())


def _checked(size: Size, name: str, index: int) -> Size:
    if not size.length:
        raise BadInput(f"{name}, row {index} has no input_ids. Filter out the empty rows.")
    return size


def sample_of(rows: list[Row], workload: Workload, /, **facts: Any) -> Sample:
    """Of rows that were made here."""
    sampler = _sample(((tokenizing_for(workload).size_of(row), row.copy) for row in rows), lambda _: None)
    sequences = workload.objective_type.sequences
    return sampler.finish(workload.effective_batch, pads=not workload.padding_free, sequences=sequences, **facts)
