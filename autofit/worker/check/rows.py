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

from autofit.data.cutting import LABELS, can_cut, joined_length, last_token, last_tokens
from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import Batch, is_target
from autofit.data.sizes import Collate

Label = tuple[object, object]
"""A column and one of its values."""
_MOST_CLASSES = 128
_MOST_VALUES = 2**17
"""A larger column holds pixels or sound."""
_TOKENS_OF_WHOLE_ROWS, _FEWEST_WHOLE_ROWS = 2048, 4


def unlike_rows(drawn: Batch, count: int, tokens: int | None, classes: int | None) -> list[Any]:
    """With `tokens`, they are also cut to that many, and their labels are made to differ more."""
    rows = [kept.row for kept in drawn]
    labels = _labels_of(rows)
    rows_with = Counter(label for each in labels for label in each)

    def rarity(index: int, seen: frozenset[Label] = frozenset()) -> float:
        return sum(1 / rows_with[label] for label in labels[index] - seen)

    # The rarest labels, then two rows that are alike, as a contrastive loss needs, then whatever is still missing.
    by_rarity = sorted(range(len(rows)), key=lambda index: (rarity(index), sorted(map(str, labels[index]))))
    chosen = list(dict.fromkeys([by_rarity[-1], *by_rarity[:2]]))
    while len(chosen) < count:
        seen, lengths = frozenset().union(*(labels[i] for i in chosen)), [drawn[i].size.length for i in chosen]
        news = {i: (rarity(i, seen), min(abs(drawn[i].size.length - n) for n in lengths)) for i in by_rarity}
        chosen.append(max(news, key=lambda index: (index not in chosen, news[index])))
    picked = [drawn[index].row for index in chosen[:count]]
    if tokens and all(lengths := list(map(joined_length, picked))):
        return [last_tokens(row, tokens * length // max(lengths)) for row, length in zip(picked, lengths, strict=True)]
    if tokens is None or not all(map(can_cut, picked)):
        longest = max(drawn[index].size.length for index in chosen)
        return picked[: max(_TOKENS_OF_WHOLE_ROWS // longest, _FEWEST_WHOLE_ROWS)]
    share = min(tokens / max(len(row["input_ids"]) for row in picked), 1)
    picked = [_cut(row, share, tokens, rows_with) for row in picked]
    _hide_half_the_labels(picked[-1])
    _add_missing_classes(picked, classes or 0)
    return picked


def _labels_of(rows: list[Any]) -> list[frozenset[Label]]:
    """The values of every column that has few: classes, tags and weights, whatever their names."""
    values: dict[object, set[object]] = defaultdict(set)
    each_row, is_sequence = [], set()
    for row in rows:
        columns = row if isinstance(row, Mapping) else vars(row) if hasattr(row, "__dict__") else dict(enumerate(row))
        each_row.append({name: _values(column) for name, column in columns.items()})
        for name, found in each_row[-1].items():
            values[name] |= found
            is_sequence |= {name} if len(found) > 1 else set()
    # One that differs in every row, as an id does, would hide which rows are alike.
    telling = [name for name in values if len(values[name]) < (_MOST_CLASSES if name in is_sequence else len(rows))]
    return [frozenset((name, value) for name in telling for value in row.get(name, ())) for row in each_row]


def _values(column: Any) -> set[object]:
    if math.prod(getattr(column, "shape", ())) > _MOST_VALUES:
        return set()
    leaves = tree_leaves(column.tolist() if hasattr(column, "tolist") else column)
    return {leaf for leaf in leaves if isinstance(leaf, int | float | str)}


def _cut(row: dict[str, Any], share: float, tokens: int, rows_with: Counter[Label]) -> dict[str, Any]:
    """All by the same share, so that rows differ in length where the real ones do. The rarest label stays in."""
    length = len(row["input_ids"])
    count, end = max(round(share * length), min(length, 4)), last_token(row)
    if np.shape(labels := row.get("labels", 0)) == (length,):
        places = {place: label for place, label in enumerate(np.asarray(labels).tolist()) if label != IGNORED}
        rarest = min(places, key=lambda place: (rows_with["labels", places[place]], -place), default=length)
        end = min(rarest + count // 2, end)
    short = last_tokens(row, count, max(end, count))
    return {name: value[:tokens] if is_target(name) and np.ndim(value) else value for name, value in short.items()}


def _add_missing_classes(rows: list[dict[str, Any]], classes: int) -> None:
    """Any class may have a weight of its own, above all one that is too rare for the sample. They replace repeats."""
    for name in filter(rows[0].__contains__, LABELS):
        labels = [np.array(np.asarray(row[name])) for row in rows]
        counts = Counter(value for each in labels for value in each.flatten().tolist() if value != IGNORED)
        is_a_class = labels[0].dtype.kind == "i" and labels[0].shape in ((), np.shape(rows[0]["input_ids"]))
        missing = sorted(set(range(classes)) - counts.keys()) if is_a_class and max(counts, default=0) < classes else []
        for row, each in reversed(list(zip(rows, labels, strict=True))):
            for place, value in enumerate(each.flatten().tolist()):
                if missing and counts[value] > 2:
                    counts[value] -= 1
                    each.flat[place] = missing.pop()
            row[name] = _like(row[name], each)


def _hide_half_the_labels(row: dict[str, Any]) -> None:
    """Rows with equal counts of labels would hide a mean of means."""
    labels = np.array(np.asarray(row.get("labels", 0)))
    if labels.ndim == 1 and labels.dtype.kind == "i":
        places = np.flatnonzero(labels != IGNORED)
        labels[places[: len(places) // 2]] = IGNORED
        row["labels"] = _like(row["labels"], labels)


def _like(original: Any, values: np.ndarray) -> Any:
    if torch.is_tensor(original):
        return torch.from_numpy(values)
    return values if isinstance(original, np.ndarray) else values.tolist()


class CheckRows:
    """Collates each group of them once, so that two steps see the same batch."""

    def __init__(self, rows: list[Any], collate: Collate, one_shape: bool) -> None:
        self.count, self._one_shape = len(rows), one_shape
        self._collate = lambda group: collate([copy.copy(rows[index]) for index in group])
        self._collated = functools.cache(self._collate)
        self.batch = functools.cache(self._batch)

    def _batch(self, group: tuple[int, ...]) -> Any:
        """A collator that masks at random would mask a group anew, so there it is sliced from the whole batch."""
        first, again = (tree_leaves(dict(collate(group))) for collate in (self._collated, self._collate))
        is_random = not all(torch.equal(a, b) for a, b in zip(first, again, strict=True) if torch.is_tensor(a))
        if is_random or self._one_shape:
            whole = self._collated(tuple(range(self.count)))
            if all(torch.is_tensor(values) and values.shape[:1] == (self.count,) for values in whole.values()):
                return {name: values[list(group)] for name, values in whole.items()}
        return self._collated(group)
