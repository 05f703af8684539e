"""A row's size: that of every tensor that the collator makes of it."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from autofit.data.sample import Size, is_target
from autofit.hf.origin import library_of

Collate = Callable[[list[Any]], Any]
_FOLLOWS_THE_INPUT = re.compile(r"^labels?$|mask|token_type|position")


def only_pads(collate: Collate | None) -> bool:
    """Say whether a collator is a library's. A row's own columns then give its size, far quicker than collating."""
    return collate is None or library_of(collate) is not None


def is_counted(column: str, has_target: bool) -> bool:
    """Say whether a Size's length, tokens or target accounts for this column."""
    return column in ("input_ids", "seq_lengths") or (has_target and is_target(column))


def follows_the_input(column: str) -> bool:
    """Say whether a column's name suggests a value for each token. Its length must bear that out."""
    return bool(_FOLLOWS_THE_INPUT.search(column))


def with_columns(row: Any, columns: Collection[str] | None) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {name: value for name, value in row.items() if columns is None or name in columns}


def size_of(tensors: Mapping[str, Any], has_target: bool) -> Size:
    """Return the size of a row, or of a batch of one."""
    shapes = dict(_shapes(tensors))
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    inputs = [name for name in counts if "input_ids" in name and "decoder_" not in name]
    length = sum(counts[name] for name in inputs) if inputs else max(counts.values())
    if not length:
        raise ValueError("it is empty")
    mask = tensors.get("attention_mask") if inputs == ["input_ids"] else None
    tokens = length if mask is None else min(_total(mask), length)
    target = counts.get("labels", 0) if has_target else 0

    others = [name for name in shapes if shapes[name] and not is_counted(name, has_target)]
    others_follow = all(follows_the_input(name) and shapes[name] == (length,) for name in others)
    if shapes.get("input_ids") == (length,) and others_follow:
        return Size(length, tokens, target)
    extents = [(f"{name}[{axis}]", extent) for name, shape in shapes.items() for axis, extent in enumerate(shape)]
    return Size(length, tokens, target, extents=(("all", sum(counts.values())), *extents))


def _shapes(value: Any, name: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _shapes(each, f"{name}.{key}".removeprefix("."))
    elif hasattr(value, "shape") or isinstance(value, int | float):
        yield name, tuple(getattr(value, "shape", ()))
    elif isinstance(value, list | tuple) and (not value or isinstance(value[0], int | float)):
        yield name, (len(value),)
    elif isinstance(value, list | tuple):  # Several sequences, as for multiple choice, are padded to the longest.
        inner: dict[str, tuple[int, ...]] = {}
        for each in value:
            for key, shape in _shapes(each, name):
                inner[key] = max(inner.get(key, ()), shape)
        yield from ((key, (len(value), *shape)) for key, shape in inner.items())


def _total(mask: Any) -> int:
    if hasattr(mask, "sum"):
        return int(mask.sum())
    return int(sum(map(_total, mask) if hasattr(mask[0], "__len__") else mask))
