"""Which row of text each image, video or clip of audio belongs to.

A processor lists a batch's *items* (images, tiles, clips) in the order of the placeholder tokens that stand for them.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor


class MediaLayout(NamedTuple):
    parts: list[dict[str, Tensor]]
    """Each row's part of each column."""
    has_an_item_a_row: bool


def media_layout(columns: dict[str, Tensor], placeholders: Tensor) -> MediaLayout | None:
    """Share one modality's columns among the rows. Return None unless only one way fits.

    `placeholders` has the shape of `input_ids`, and is true where a token stands for this modality.
    """
    content_name = max(columns, key=lambda name: (columns[name].is_floating_point(), columns[name].numel()))
    content = columns[content_name]
    descriptions = [values for name, values in columns.items() if name != content_name]
    patches = _patches_of_items(content, descriptions)
    item_count = len(patches)

    if _is_padded_by_row(content, placeholders):
        counts: list[int] | None = [1] * len(placeholders)
    else:
        counts = _items_in_rows(item_count, placeholders, descriptions)
    if counts is None:
        return None

    split = {}
    for name, values in columns.items():
        if name == content_name:
            split[name] = values.split([int(each.sum()) for each in patches.split(counts)])
        elif values.ndim == 1 and values.tolist() == counts:  # Some processors state each row's number of items.
            split[name] = values.split(1)
        elif len(values) == item_count:
            split[name] = values.split(counts)
        else:
            return None
    parts = [{name: split[name][place] for name in columns} for place in range(len(counts))]
    return MediaLayout(parts, has_an_item_a_row=set(counts) == {1})


def _patches_of_items(content: Tensor, descriptions: list[Tensor]) -> Tensor:
    """Return how much of the content's first dimension each item takes: one, unless a grid gives its patches."""
    for areas in _areas_in(descriptions):
        if areas.sum() == len(content):
            return areas
    return torch.ones(len(content), dtype=torch.int64)


def _areas_in(descriptions: list[Tensor]) -> list[Tensor]:
    """Return the items' areas by each column that has their height and width, and perhaps their frames."""
    sizes = [values for values in descriptions if values.shape[1:] in ((2,), (3,)) and not values.is_floating_point()]
    return [values.cpu().prod(1) for values in sizes]


def _is_padded_by_row(content: Tensor, placeholders: Tensor) -> bool:
    """Return whether the content is [rows, images, channels, height, width], with zeros for a row that has none."""
    if content.ndim < 5 or len(content) != len(placeholders) or placeholders.any(1).all():
        return False
    return torch.equal(content.flatten(1).any(1).cpu(), placeholders.any(1))


def _items_in_rows(item_count: int, placeholders: Tensor, descriptions: list[Tensor]) -> list[int] | None:
    """Return each row's number of items, by the first evidence that settles it."""
    has_media = placeholders.any(1)
    if not has_media.any():
        return None
    if has_media.sum() in (1, item_count):  # One row has them all, or each of several has one.
        return (has_media * (item_count // has_media.sum())).tolist()

    # Items are mostly set apart by other tokens, so that each is one run of placeholders.
    runs = placeholders[:, 0] + (placeholders[:, 1:] & ~placeholders[:, :-1]).sum(1)
    stated = [values.cpu() for values in descriptions if values.shape == runs.shape and not values.is_floating_point()]
    for counts in (runs, *stated):
        if counts.sum() == item_count and torch.equal(counts > 0, has_media):
            return counts.tolist()

    tokens = placeholders.sum(1)
    item_tokens = _tokens_of_items(item_count, int(tokens.sum()), descriptions)
    if item_tokens is None:
        return None
    item_bounds = list(itertools.accumulate(item_tokens, initial=0))
    row_bounds = list(itertools.accumulate(tokens.tolist(), initial=0))
    if not set(row_bounds) <= set(item_bounds):
        return None
    return [item_bounds.index(stop) - item_bounds.index(start) for start, stop in itertools.pairwise(row_bounds)]


def _tokens_of_items(item_count: int, token_count: int, descriptions: list[Tensor]) -> list[int] | None:
    """Return each item's placeholders, if all items are alike, or if a token stands for a square of a fixed size."""
    are_alike = all(bool(values.eq(values[0]).all()) for values in descriptions)
    if are_alike and token_count % item_count == 0:
        return [token_count // item_count] * item_count
    for areas in _areas_in(descriptions):
        square = math.isqrt(int(areas.sum()) // token_count) ** 2
        if len(areas) == item_count and square * token_count == areas.sum() and not (areas % square).any():
            return (areas // square).tolist()
    return None
