"""One pass over the data, for its lengths and its sample: of a source that is named, or of a Trainer's own set."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from autofit.data.files import open_data
from autofit.data.sample import Sample, Sampler, Size, keep
from autofit.data.shapes import refuse_other_training
from autofit.data.tokens import Row, Tokenizing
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
    tokenizing, has_target = Tokenizing(workload, tokenizer), workload.task_type.has_target
    rows = tokenizing.rows(itertools.islice(records, STREAM_ROWS if is_stream else None))
    sampler = _sample(((_size(row, has_target), row.copy) for row in rows), on_rows)
    name = source if isinstance(source, str) else None
    if tokenizing.truncated_rows and not sampler.rows:
        raise BadInput(f"No row of {name or key} has a token to learn within seq={workload.seq}. Raise seq.")
    if not sampler.rows:
        raise BadInput(f"{name or key} has no rows with text to learn from.")
    sample = sampler.finish(
        workload.effective_batch,
        pads=not workload.padding_free,
        source=name,
        **place,
        shape=tokenizing.shape,
        is_sampled=is_stream and next(records, None) is not None,
        truncated_rows=tokenizing.truncated_rows,
        truncated_tokens=tokenizing.truncated_tokens,
        unlabelled_rows=tokenizing.unlabelled_rows,
    )
    return with_the_longest_possible(sample, workload)


def with_the_longest_possible(sample: Sample, workload: Workload) -> Sample:
    """A stream's later rows may be of any length up to `seq`, so its longest is stretched to that."""
    row, size = sample.longest[0].row, sample.longest[0].size
    can_stretch = isinstance(row.get("input_ids"), list) and len(row["input_ids"]) == size.length
    if not sample.facts.is_sampled or workload.seq == MAX_TOKENS or workload.packing or not can_stretch:
        return sample
    seq, target = max(workload.seq, size.length), size.target and max(workload.target_seq or 0, size.target)
    for name, values in row.items():
        is_target = size.target and (name == "labels" or name.startswith("decoder_"))
        if isinstance(values, list) and (is_target or len(values) == size.length):
            row[name] = list(itertools.islice(itertools.cycle(values), target if is_target else seq))
    facts = sample.facts.model_copy(update={"judged_at": seq})
    return dataclasses.replace(sample, facts=facts, longest=[keep(Size(seq, seq, target), row)])


def scan_datasets(
    name: str, datasets: Any, collate: Callable[[list[Any]], Any], has_target: bool, on_rows: OnRows
) -> tuple[Sampler, bool]:
    """Of a set, or a dict of sets, that is ready for a Trainer. Also returns whether a stream was cut short."""
    sampler, is_sampled = Sampler(), False
    for dataset in datasets.values() if isinstance(datasets, Mapping) else [datasets]:
        sized = _from_arrow(name, dataset, has_target) or _row_by_row(name, dataset, collate, has_target)
        has_length = hasattr(dataset, "__len__")  # Some that have one go on for ever all the same.
        _sample(itertools.islice(sized, len(dataset) if has_length else STREAM_ROWS), on_rows, sampler)
        is_sampled |= not has_length and next(sized, None) is not None
    if not sampler.rows:
        raise BadInput(f"{name} has no rows.")
    return sampler, is_sampled


def _sample(sized: Sized, on_rows: OnRows, sampler: Sampler | None = None) -> Sampler:
    sampler = sampler or Sampler()
    for size, fetch in sized:
        sampler.see(size, fetch)
        if sampler.rows % REPORT_EVERY == 0:
            on_rows(sampler.rows)
    return sampler


def _size(row: Mapping[str, Any], has_target: bool) -> Size:
    length, mask = _positions(row["input_ids"]), row.get("attention_mask")
    tokens = length if mask is None else _total(mask)
    return Size(length, min(tokens, length), _positions(row["labels"]) if has_target and "labels" in row else 0)


def _positions(values: Any) -> int:
    """A row may hold several sequences, as for multiple choice. They are padded to the longest."""
    if hasattr(values, "shape"):
        return int(math.prod(values.shape))
    return len(values) * max(map(_positions, values)) if hasattr(values[0], "__len__") else len(values)


def _total(mask: Any) -> int:
    if hasattr(mask, "sum"):
        return int(mask.sum())
    return int(sum(map(_total, mask) if hasattr(mask[0], "__len__") else mask))


def _row_by_row(name: str, dataset: Any, collate: Callable[[list[Any]], Any], has_target: bool) -> Sized:
    # A torch Dataset is indexed. Iterating one that never raises IndexError would not end.
    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    for index, row in enumerate(map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset):
        place = f"{name}, row {index}"
        if not isinstance(row, Mapping):
            raise BadInput(f"{place} is a {type(row).__name__}. autofit needs rows that are dicts.")
        refuse_other_training([column for column in row if row[column] is not None], place)
        try:
            size = _size(row if "input_ids" in row else collate([dict(row)]), has_target)
        except Exception as error:
            raise BadInput(
                f"{place} has no usable input_ids, and the collator makes none of its {', '.join(row)} "
                f"({type(error).__name__}: {str(error)[:200]}). Tokenize the rows, or pass the collator that does."
            ) from None
        yield size, functools.partial(dict, row)


def _from_arrow(name: str, dataset: Any, has_target: bool) -> Sized | None:
    """A tokenized `datasets` table gives its lengths without turning a single token into a Python number."""
    import datasets

    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    refuse_other_training(dataset.column_names, name)
    if not isinstance(getattr(dataset.features.get("input_ids"), "feature", None), datasets.Value):
        return None
    columns = ["input_ids", "attention_mask", *["labels"] * has_target]
    tables = dataset.with_format("arrow", columns=[column for column in columns if column in dataset.column_names])
    sizes = itertools.chain.from_iterable(map(_table_sizes, tables.iter(REPORT_EVERY)))
    return (
        (_checked(size, name, index), functools.partial(dataset.__getitem__, index)) for index, size in enumerate(sizes)
    )


def _table_sizes(table: Any) -> Iterator[Size]:
    import numpy as np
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
    sampler = _sample(((_size(row, workload.task_type.has_target), row.copy) for row in rows), lambda _: None)
    return sampler.finish(workload.effective_batch, pads=not workload.padding_free, **facts)
