"""Whether a framework that is pointed at a run's data makes the rows that the search made.

autofit reads more than the frameworks do: a system column, a turn's weight, columns under other names. The measure
here is TRL's reading: the `datasets` library's rows, in its standard columns, through the model's own tokenizer.
"""

import itertools
import os
import tempfile
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import datasets

from autofit.data.files.sources import open_data
from autofit.data.row_shapes import row_shape_of, tokenizing_for
from autofit.quiet import quiet_libraries
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload

_FILE_READERS = {
    "json": datasets.Dataset.from_json,
    "csv": datasets.Dataset.from_csv,
    "parquet": datasets.Dataset.from_parquet,
    "text": datasets.Dataset.from_text,
}
_ROWS_OF_AN_OUTLINE = 3
_LONGEST_MARK = 10
"""A text up to this length may be a role, a split's name or a mark for no value, and so change how a row is read."""


@quiet_libraries()
def is_read_as_usual(workload: Workload, loader: str | None) -> bool:
    """Look at every row, and compare the tokens and labels of the first few of each outline.

    `loader` is the one that the `datasets` library would be given for a single file.
    """
    data = workload.data
    assert data is not None and data.source is not None
    records = open_data("data", data.source, data.subset, data.split, columns=workload.columns).records
    if not os.path.isabs(data.source):  # A hub set comes through the same library either way.
        sample = itertools.islice(records, data.rows if data.is_sampled else None)
        return _all_alike(workload, ((record, record[1]) for record in sample))
    with tempfile.TemporaryDirectory() as cache:
        try:
            theirs = _loaded(data, loader, cache)
        except Exception:  # Each of its readers has errors of its own.
            return False
        return _all_alike(workload, itertools.zip_longest(records, theirs))


def _loaded(data: DataFacts, loader: str | None, cache: str) -> Any:
    if os.path.isdir(str(data.source)):
        return datasets.load_dataset(data.source, data.subset, split=data.split or "train", cache_dir=cache)
    return _FILE_READERS[loader or ""](data.source, cache_dir=cache)


def _all_alike(workload: Workload, pairs: Iterable[tuple[Any, Any]]) -> bool:
    assert workload.data is not None
    ours = tokenizing_for(workload)
    usual = row_shape_of(workload).usual_reading(workload)
    unread = workload.data.unread_columns
    compared: dict[int, int] = {}
    for record, their_row in pairs:
        if record is None or their_row is None:
            return False
        _, our_row = record
        outline = hash((_outline(our_row, unread), _outline(their_row, unread)))
        compared[outline] = compared.get(outline, 0) + 1
        if compared[outline] > _ROWS_OF_AN_OUTLINE:
            continue
        searched = _comparable(ours.rows_of([record])[0])
        try:
            if usual.tokens_of(their_row) != searched:
                return False
        except Exception:  # The framework would fail on this row too.
            return False
    return True


def _outline(value: Any, unread: Collection[str] = ()) -> Hashable:
    """Return what two rows share if they are read in the same way: all but their long texts and large numbers."""
    if isinstance(value, Mapping):
        return frozenset((name, _outline(each)) for name, each in value.items() if name not in unread)
    if isinstance(value, list):
        last = _outline(value[-1]) if value else None
        return frozenset(map(_outline, value)), last
    if isinstance(value, str) and len(value.strip()) <= _LONGEST_MARK:
        return value.strip()
    if isinstance(value, int | float) and value in (0, 1):
        return value
    return type(value).__name__


def _comparable(row: Mapping[str, Any] | None) -> list[list[int]] | None:
    if row is None:
        return None
    if "chosen_ids" in row:
        return [row.get("prompt_ids", []) + row[name] for name in ("chosen_ids", "rejected_ids")]
    return [row["input_ids"], row["labels"]]
