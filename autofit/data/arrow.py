"""The sizes of a tokenized table's rows, straight from its Arrow columns."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from autofit.data.sample import Size
from autofit.data.sizes import follows_the_input, is_counted, with_columns
from autofit.errors import BadInput

_ROWS_AT_ONCE = 1000

Sized = Iterator[tuple[Size, Callable[[], Any]]]
"""Each row's size, and a function that fetches the row."""


def sized_from_arrow(name: str, dataset: Any, columns: Collection[str] | None, has_target: bool) -> Sized | None:
    """Return the sizes of a tokenized `datasets` table's rows, or None if it is not such a table.

    The lengths come from Arrow, so not a single token is turned into a Python number.
    """
    import datasets

    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    features = with_columns(dataset.features, columns)
    if not _is_sized_by_its_tokens(dataset, features, has_target):
        return None

    wanted = ["input_ids", "attention_mask"]
    if has_target:
        wanted.append("labels")
    dataset = dataset.select_columns(list(features))
    tables = dataset.with_format("arrow", columns=[column for column in wanted if column in features])
    sizes = itertools.chain.from_iterable(map(_table_sizes, tables.iter(_ROWS_AT_ONCE)))
    return (
        (_checked(size, name, index), functools.partial(dataset.__getitem__, index)) for index, size in enumerate(sizes)
    )


def _is_sized_by_its_tokens(dataset: Any, features: dict[str, Any], has_target: bool) -> bool:
    """Say whether input_ids is a list of numbers, and every other list is a target or has a value for each token."""
    import datasets
    from pyarrow import compute

    if not isinstance(getattr(features.get("input_ids"), "feature", None), datasets.Value):
        return False
    scalars = datasets.Value | datasets.ClassLabel
    lists = [column for column, feature in features.items() if not isinstance(feature, scalars)]
    others = [column for column in lists if not is_counted(column, has_target)]
    if not all(map(follows_the_input, others)):
        return False
    first_rows = dataset.with_format("arrow", columns=["input_ids", *others])[:_ROWS_AT_ONCE]
    lengths = compute.list_value_length(first_rows["input_ids"])
    return all(compute.list_value_length(first_rows[column]) == lengths for column in others)


def _table_sizes(table: Any) -> Iterator[Size]:
    from pyarrow import compute

    def lengths(column: str) -> Any:
        return compute.list_value_length(table[column]).fill_null(0).to_numpy()

    tokens = lengths("input_ids")
    if "attention_mask" in table.column_names:
        # The ones in each row's mask: a running total over all rows, read where each row ends.
        running = np.cumsum(np.append(0, compute.list_flatten(table["attention_mask"]).to_numpy() != 0))
        tokens = np.diff(running[np.cumsum(lengths("attention_mask"))], prepend=0)
    targets = lengths("labels") if "labels" in table.column_names else 0 * tokens
    return map(Size, lengths("input_ids").tolist(), tokens.tolist(), targets.tolist())


def _checked(size: Size, name: str, index: int) -> Size:
    if not size.length:
        raise BadInput(f"{name}, row {index} has no input_ids. Filter out the empty rows.")
    return size
