"""Columns that matter by how they differ between rows.

They part training from held-out rows, or good answers from bad ones, or have another word in every row.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from autofit.data.examples.column_names import Kind, kind_of, words_of
from autofit.data.examples.fields import BadRow, Fields, is_filled, number_in
from autofit.data.examples.layouts import Layouts, has_column, value_at
from autofit.data.files.splits import is_for_training, splits_in
from autofit.errors import BadInput

_YES = "true yes good correct accepted approved pass passed up thumbs_up like desirable keep chosen"
_NO = "false no bad incorrect wrong rejected fail failed down thumbs_down dislike undesirable drop discard"
_VERDICTS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_NUMBERED_VERDICTS = {1.0: True, 0.0: False, -1.0: False}
_OF_A_SPLIT = {"split", "set", "subset", "partition"}
_LONGEST_WORD = 32
_MOST_COLUMNS = 4096
_WORDS_COMPARED = 32
"""A category, even one of a hundred, is all but sure to come twice in so many rows."""

TRAINING = "training"
HELD_OUT = "held out"
TRUE = "true"
FALSE = "false"
ONE = "1"
ZERO = "0"
OTHER = "other"


def verdict_in(value: Any) -> bool | None:
    """Return the yes or the no that a value stands for, or None if it is neither."""
    if isinstance(value, bool):
        return value
    if (number := number_in(value)) is not None:
        return _NUMBERED_VERDICTS.get(number)
    return _VERDICTS.get(value[:_LONGEST_WORD].strip().lower()) if isinstance(value, str) else None


def side_of(name: str, value: Any) -> str:
    """Return the side of a division that a value would put its row on."""
    verdict = verdict_in(value)
    if verdict is None:
        return _split_side(name, value)
    if number_in(value) is None:
        return TRUE if verdict else FALSE
    if kind_of(name) in (Kind.METADATA, Kind.CATEGORY):  # Its 0 and 1 are ids or counts.
        return OTHER
    return ONE if verdict else ZERO


def _split_side(name: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_WORD:
        return OTHER
    is_training = _is_training(value) if _names_a_split(name) else is_for_training(value)
    if is_training is None:
        return OTHER
    return TRAINING if is_training else HELD_OUT


@dataclasses.dataclass
class Divisions:
    """The first row on each side of each column that is not read."""

    first_rows: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """The place and the values of that row, by column and then by side."""

    first_words: dict[str, list[tuple[str, str]]] = dataclasses.field(default_factory=dict)
    """Each column's first values that are a word or two, with their rows."""

    def wants_words_of(self, name: str) -> bool:
        if name not in self.first_words:
            return len(self.first_words) < _MOST_COLUMNS
        return len(self.first_words[name]) < _WORDS_COMPARED

    def note_words(self, name: str, words: str, row: str) -> None:
        if self.wants_words_of(name):
            self.first_words.setdefault(name, []).append((words, row))

    def note(self, name: str, side: str, describe: Callable[[], str]) -> None:
        """Record the first row on a side of a column. `describe` is called only for a row that may be shown."""
        if side == OTHER and name not in self.first_rows and len(self.first_rows) >= _MOST_COLUMNS:
            return
        sides = self.first_rows.setdefault(name, {})
        if side not in sides:
            sides[side] = "" if side == OTHER else describe()

    def add(self, later: "Divisions") -> None:
        for name, sides in later.first_rows.items():
            for side, row in sides.items():
                self.note(name, side, row.__str__)
        for name, first in later.first_words.items():
            for words, row in first:
                self.note_words(name, words, row)

    def check(self, layouts: Layouts) -> None:
        """Refuse a column that divides the rows.

        One that has other values too is a category or a count, unless its name says that it is a split.
        """

        def typed(part: str, name: str) -> str:
            return layouts.as_typed([f"{part}:{name}"], keeps_parts=True)

        for name, first in self.first_words.items():
            if len({words for words, _ in first}) == _WORDS_COMPARED:
                raise BadInput(
                    f"The column {name} is not read, and has other words in each row, so it could change what is "
                    f"learned: see {first[0][1]}. Add {typed('ignore', name)} to train without it, or name it in "
                    "columns as a prompt, an input or a completion, with the other columns of that part."
                )
        for name, sides in self.first_rows.items():
            if {TRAINING, HELD_OUT} <= sides.keys() and (OTHER not in sides or _names_a_split(name)):
                raise BadInput(
                    f"The column {name} has both training and held-out rows, such as {sides[HELD_OUT]}. Add "
                    f"{typed('split', name)} to train on the training rows alone, or {typed('ignore', name)} to "
                    "train on them all."
                )
            is_numbered = {ONE, ZERO} <= sides.keys() and OTHER not in sides
            if is_numbered or {TRUE, FALSE} <= sides.keys():
                raise BadInput(
                    f"The column {name} is true in some rows and false in others, such as "
                    f"{sides[ZERO if is_numbered else FALSE]}. It may mark rows that are not to be learned. Add "
                    f"{typed('keep', name)} to learn the true rows alone, {typed('drop', name)} to learn the false "
                    f"ones, or {typed('ignore', name)} to learn them all."
                )


def is_chosen(fields: Fields, named: Mapping[str, tuple[str, ...]], is_evaluation: bool) -> bool:
    """Say whether the columns that are named as split, keep and drop let a row through."""
    for column in named.get("split", ()):
        if not has_column(fields, column):  # A file of held-out rows beside the training file may have none.
            continue
        is_training = _is_training(str(value_at(fields, column)))
        if is_training is None or is_training == is_evaluation:
            return False
    is_kept = all(_is_true(fields, column) for column in named.get("keep", ()))
    return is_kept and not any(_is_true(fields, column) for column in named.get("drop", ()))


def _is_true(fields: Fields, column: str) -> bool:
    value = value_at(fields, column)
    if is_filled(value) and verdict_in(value) is None and value not in ("positive", "negative"):
        raise BadRow(f"has {str(value)[:40]!r} in {column}, which is neither true nor false. Make it one of them")
    return bool(verdict_in(value)) or value == "positive"


def _names_a_split(name: str) -> bool:
    return not _OF_A_SPLIT.isdisjoint(words_of(name))


def _is_training(split: str) -> bool | None:
    """Read a split's name, which may be such as train_sft. Return None if it names none."""
    found = splits_in(split[:_LONGEST_WORD])
    return any(is_for_training(word) for word in found) if found else None
