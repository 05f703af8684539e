"""The few rows of the gradient check: real ones, as unlike as the sample has them, and cut short where that is safe."""

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from autofit.data.cutting import LABELS, attended_span, can_cut, joined_length, last_tokens, tokens_at
from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import Batch, is_target
from autofit.data.sizes import Collate

Label = tuple[object, object]
"""A column and one of its values."""
_MOST_CLASSES = 128
_MOST_VALUES = 2**17
"""A larger column holds pixels or sound."""
_TOKENS_OF_WHOLE_ROWS = 2048
"""Rows that cannot be cut are taken only up to this many tokens."""
_FEWEST_WHOLE_ROWS = 4
_FIRST_COLUMNS = ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids")
"""The columns with which a row's sequences may begin."""
_SHARED = (0.7, 0.7, 0.3)
"""The share of one row after another that is made common. Attention treats over half and under half differently."""


def unlike_rows(drawn: Batch, *, count: int, tokens: int | None, classes: int | None) -> list[Any]:
    """Pick rows that differ in their labels and lengths.

    With `tokens`, they are also cut to that many, and their labels are made to differ more.
    """
    labels = _labels_of([kept.row for kept in drawn])
    rows_with = Counter(label for each in labels for label in each)
    chosen = _choose(labels, [kept.size.length for kept in drawn], rows_with, count)
    picked = [drawn[index].row for index in chosen[:count]]

    if tokens:
        pair_lengths = [joined_length(row) for row in picked]
        if all(pair_lengths):
            cut_lengths = [tokens * length // max(pair_lengths) for length in pair_lengths]
            return [last_tokens(row, length) for row, length in zip(picked, cut_lengths, strict=True)]
    if tokens is None or not all(map(can_cut, picked)):
        longest = max(drawn[index].size.length for index in chosen)
        return picked[: max(_TOKENS_OF_WHOLE_ROWS // longest, _FEWEST_WHOLE_ROWS)]

    # All are cut by the same share, so that they differ in length where the real ones do.
    share = min(tokens / max(len(row["input_ids"]) for row in picked), 1)
    picked = [_cut(row, share=share, target_tokens=tokens, rows_with=rows_with) for row in picked]
    _hide_half_the_labels(picked[-1])
    _add_missing_classes(picked, classes or 0)
    return picked


def beginning_alike(rows: list[Any]) -> list[Any]:
    """Give the rows beginnings of several lengths in common. Their own were lost when they were cut."""
    if not all(isinstance(row, Mapping) for row in rows):
        return rows
    changed = [dict(row) for row in rows]
    beginning = None
    for number, row in enumerate(changed):
        for name in _FIRST_COLUMNS:
            if np.ndim(row.get(name, 0)) != 1:
                continue
            ids = np.array(np.asarray(row[name]))
            tokens = ids[attended_span(row).start : attended_span(row).stop] if name == "input_ids" else ids
            beginning = tokens.copy() if beginning is None else beginning
            count = min(math.ceil(len(tokens) * _SHARED[number % len(_SHARED)]), len(beginning))
            tokens[:count] = beginning[:count]
            row[name] = _in_type_of(row[name], ids)
            if name in ("input_ids", "prompt_ids"):  # Any other follows it.
                break
    return changed


def _choose(labels: list[frozenset[Label]], lengths: list[int], rows_with: Counter[Label], count: int) -> list[int]:
    """Return the places of at least `count` rows. A row comes twice only if there are too few."""

    def rarity(some_labels: frozenset[Label]) -> float:
        return sum(1 / rows_with[label] for label in some_labels)

    def novelty(index: int) -> tuple[bool, float, int]:
        length_gap = min(abs(lengths[index] - lengths[other]) for other in chosen)
        return index not in chosen, rarity(labels[index] - seen), length_gap

    by_rarity = sorted(range(len(labels)), key=lambda index: (rarity(labels[index]), sorted(map(str, labels[index]))))
    # The rarest labels, then two rows that are alike, as a contrastive loss needs, then whatever is still missing.
    chosen = list(dict.fromkeys([by_rarity[-1], *by_rarity[:2]]))
    while len(chosen) < count:
        seen: frozenset[Label] = frozenset().union(*(labels[index] for index in chosen))
        chosen.append(max(by_rarity, key=novelty))
    return chosen


def _labels_of(rows: list[Any]) -> list[frozenset[Label]]:
    """Return each row's values in the columns that have few: classes, tags and weights, whatever their names."""
    row_values = [{name: _values(column) for name, column in _columns(row).items()} for row in rows]
    column_values: dict[object, set[object]] = defaultdict(set)
    sequence_columns = set()
    for row in row_values:
        for name, values in row.items():
            column_values[name] |= values
            if len(values) > 1:
                sequence_columns.add(name)

    label_columns = []
    for name, values in column_values.items():
        # A column that differs in every row, as an id does, would hide which rows are alike.
        too_many = _MOST_CLASSES if name in sequence_columns else len(rows)
        if len(values) < too_many:
            label_columns.append(name)
    return [frozenset((name, value) for name in label_columns for value in row.get(name, ())) for row in row_values]


def _columns(row: Any) -> Mapping[Any, Any]:
    """Return the columns of a row, which may be a mapping, an object or a tuple."""
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "__dict__"):
        return vars(row)
    return dict(enumerate(row))


def _values(column: Any) -> set[object]:
    if math.prod(getattr(column, "shape", ())) > _MOST_VALUES:
        return set()
    leaves = tree_leaves(column.tolist() if hasattr(column, "tolist") else column)
    return {leaf for leaf in leaves if isinstance(leaf, int | float | str)}


def _cut(row: dict[str, Any], *, share: float, target_tokens: int, rows_with: Counter[Label]) -> dict[str, Any]:
    """Cut a row to a share of its length, around its rarest label if it has one for each token.

    It keeps some of its own padding, since trimming that may move its positions or change its loss.
    """
    length = len(row["input_ids"])
    count = max(round(share * length), min(length, 4))
    span = attended_span(row)
    padding = [*range(span.start), *range(span.stop, length)]
    padding_count = max(min(math.ceil(share * len(padding)), count // 2), count - len(span))
    token_count = count - padding_count

    end = span.stop
    labels = row.get("labels", 0)
    if np.shape(labels) == (length,):
        label_at = {place: label for place, label in enumerate(np.asarray(labels).tolist()) if label != IGNORED}
        rarest_place = min(label_at, key=lambda place: (rows_with["labels", label_at[place]], -place), default=length)
        end = min(max(rarest_place + token_count // 2, span.start + token_count), span.stop)
    short = tokens_at(row, sorted([*padding[:padding_count], *range(end - token_count, end)]))
    return {name: each[:target_tokens] if is_target(name) and np.ndim(each) else each for name, each in short.items()}


def _add_missing_classes(rows: list[dict[str, Any]], classes: int) -> None:
    """Replace repeated labels by the classes that no row has, since a rare class may have a weight of its own."""
    for name in LABELS:
        if name not in rows[0]:
            continue
        labels = [np.array(np.asarray(row[name])) for row in rows]
        counts = Counter(value for each in labels for value in each.flatten().tolist() if value != IGNORED)
        is_per_row_or_token = labels[0].shape in ((), np.shape(rows[0]["input_ids"]))
        holds_classes = labels[0].dtype.kind == "i" and is_per_row_or_token and max(counts, default=0) < classes
        missing = sorted(set(range(classes)) - counts.keys()) if holds_classes else []
        for row, row_labels in zip(reversed(rows), reversed(labels), strict=True):
            for place, value in enumerate(row_labels.flatten().tolist()):
                if missing and counts[value] > 2:
                    counts[value] -= 1
                    row_labels.flat[place] = missing.pop()
            row[name] = _in_type_of(row[name], row_labels)


def _hide_half_the_labels(row: dict[str, Any]) -> None:
    """Ignore half of a row's labels, since rows with equal counts of labels would hide a mean of means."""
    labels = np.array(np.asarray(row.get("labels", 0)))
    if labels.ndim == 1 and labels.dtype.kind == "i":
        places = np.flatnonzero(labels != IGNORED)
        labels[places[: len(places) // 2]] = IGNORED
        row["labels"] = _in_type_of(row["labels"], labels)


def _in_type_of(original: Any, values: np.ndarray) -> Any:
    if torch.is_tensor(original):
        return torch.from_numpy(values)
    return values if isinstance(original, np.ndarray) else values.tolist()


class CheckRows:
    """The check's rows. Each group of them is collated once, so that two steps see the same batch."""

    def __init__(self, rows: list[Any], collate: Collate, one_shape: bool) -> None:
        """With `one_shape`, every batch is padded to the same width."""
        self.count = len(rows)
        self._one_shape = one_shape
        self._collate_anew = lambda group: collate([copy.copy(rows[index]) for index in group])
        self._collated = functools.cache(self._collate_anew)
        self.batch = functools.cache(self._batch)

    def _batch(self, group: tuple[int, ...]) -> Any:
        """Return the batch of the rows at these places."""
        # A collator that masks at random would mask each group anew, so then the group is sliced from the whole batch.
        if self._collates_at_random(group) or self._one_shape:
            whole = self._collated(tuple(range(self.count)))
            if all(torch.is_tensor(values) and values.shape[:1] == (self.count,) for values in whole.values()):
                return {name: values[list(group)] for name, values in whole.items()}
        return self._collated(group)

    def _collates_at_random(self, group: tuple[int, ...]) -> bool:
        first = tree_leaves(dict(self._collated(group)))
        again = tree_leaves(dict(self._collate_anew(group)))
        return not all(torch.equal(one, other) for one, other in zip(first, again, strict=True) if torch.is_tensor(one))
