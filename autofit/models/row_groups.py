"""Splitting a backbone's inputs into groups of rows, and joining the outputs of those groups."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

_PLAIN = (bool, int, float, str, type(None))


class MustRunWhole(Exception):
    """The call cannot run in groups. The message says why."""


def count_rows(inputs: Mapping[str, Any], main_input_name: str) -> int:
    """Return the size of the batch in a backbone's keywords."""
    for name in (main_input_name, "input_ids", "inputs_embeds"):
        value = inputs.get(name)
        if isinstance(value, Tensor) and value.ndim > 1:
            return len(value)
    raise MustRunWhole(f"it got no batch of {main_input_name}")


def split_inputs(inputs: Mapping[str, Any], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Return the keywords for each group. `sizes` are the groups' numbers of rows."""
    parts = {name: _split(name, value, sizes) for name, value in inputs.items()}
    return [{name: values[index] for name, values in parts.items()} for index in range(len(sizes))]


def _split(name: str, value: Any, sizes: Sequence[int]) -> Sequence[Any]:
    shared = [value] * len(sizes)
    if isinstance(value, _PLAIN) or name.startswith("output_"):  # Such a flag may list layers.
        return shared
    if type(value) is dict:  # A mask for each type of layer.
        return split_inputs(value, sizes)
    if isinstance(value, Tensor):
        is_positions = name in ("position_ids", "cache_position")
        if value.ndim == 0 or (is_positions and value.ndim == 1):
            return shared
        row_axis = 1 if is_positions and value.ndim == 3 else 0  # Multimodal rope has time, height and width first.
        if value.shape[row_axis] == 1:
            return shared
        if value.shape[row_axis] == sum(sizes):
            return value.split(list(sizes), dim=row_axis)
    raise MustRunWhole(f"its input {name} cannot be split by rows")


def without_caches(output: Any) -> Any:
    """Return a group's output with None for its cache of keys and values, which would hold every layer's."""
    if type(output) is tuple:
        return tuple(None if isinstance(part, Cache) else part for part in output)
    if isinstance(output, MutableMapping):
        for name in [name for name, part in output.items() if isinstance(part, Cache)]:
            output[name] = None
    return output


def join_outputs(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return what the whole batch would have given, from the outputs of groups of these sizes."""
    joined: dict[int, Tensor] = {}  # The last hidden state is also among those of all layers, and is joined once.

    def join(parts: Sequence[Any]) -> Any:
        first = parts[0]
        if any(type(part) is not type(first) for part in parts):
            raise MustRunWhole("its groups gave unlike outputs")
        if isinstance(first, Tensor):
            if id(first) not in joined:
                joined[id(first)] = _concatenate(parts, sizes)
            return joined[id(first)]
        if type(first) in (tuple, list) and all(len(part) == len(first) for part in parts):
            return type(first)(join(column) for column in zip(*parts, strict=True))
        if isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
            # The first is filled anew, since a ModelOutput may have keys that its constructor does not take.
            for name, value in {name: join([part[name] for part in parts]) for name in first}.items():
                first[name] = value
            return first
        if isinstance(first, _PLAIN) and all(part == first for part in parts):
            return first
        raise MustRunWhole(f"a {type(first).__name__} in its output cannot be joined by rows")

    return join(outputs)


def _concatenate(parts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    first = parts[0]
    # A router's logits have a line for each token, where other outputs have one for each row.
    lines_per_row = len(first) // sizes[0] if first.ndim == 2 else 1
    for part, rows in zip(parts, sizes, strict=True):
        if part.shape != (rows * lines_per_row, *first.shape[1:]):
            raise MustRunWhole(f"its output of shape {tuple(part.shape)} cannot be joined by rows")
    return torch.cat(list(parts))
