"""A row's size: that of every tensor that the collator makes of it."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from autofit.data.sample import Size, is_target

Collate = Callable[[list[Any]], Any]
_FOLLOWS_THE_INPUT = re.compile(r"^labels?$|mask|token_type|position")
_OF_LIBRARIES = ("transformers.", "trl.", "autofit.")


def only_pads(collate: Collate | None) -> bool:
    """Then a row's own columns give its size, which is far quicker than collating it."""
    return collate is None or str(getattr(collate, "__module__", "")).startswith(_OF_LIBRARIES)


def is_counted(column: str, has_target: bool) -> bool:
    """By a Size's own three figures."""
    return column in ("input_ids", "seq_lengths") or (has_target and is_target(column))


def follows_the_input(column: str) -> bool:
    """By its name, it has a value for each token. Its length must bear that out."""
    return bool(_FOLLOWS_THE_INPUT.search(column))


def with_columns(row: Any, columns: Collection[str] | None) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {name: value for name, value in row.items() if columns is None or name in columns}


def size_of(tensors: Mapping[str, Any], has_target: bool) -> Size:
    """Of a row, or of a batch of one."""
    shapes = dict(_shapes(tensors))
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    inputs = [name for name in counts if "input_ids" in name and "decoder_" not in name]
    length = sum(counts[name] for name in inputs) if inputs else max(counts.values())
    if not length:
        raise ValueError("it is empty")
    mask = tensors.get("attention_mask") if inputs == ["input_ids"] else None
    size = Size(length, length if mask is None else min(_total(mask), length), counts.get("labels", 0) * has_target)
    others = [name for name in shapes if shapes[name] and not is_counted(name, has_target)]
    if shapes.get("input_ids") == (length,) and all(follows_the_input(n) and shapes[n] == (length,) for n in others):
        return size
    extents = ((f"{name}[{axis}]", extent) for name, shape in shapes.items() for axis, extent in enumerate(shape))
    return size._replace(extents=(("all", sum(counts.values())), *extents))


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
        for key, shape in (pair for each in value for pair in _shapes(each, name)):
            inner[key] = max(inner.get(key, ()), shape)
        yield from ((key, (len(value), *shape)) for key, shape in inner.items())


def _total(mask: Any) -> int:
    if hasattr(mask, "sum"):
        return int(mask.sum())
    return int(sum(map(_total, mask) if hasattr(mask[0], "__len__") else mask))
