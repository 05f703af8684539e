"""Which of a row's columns play which part: the common layouts, with whatever `columns` says laid over them."""

import functools
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from autofit.data.examples.fields import (
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    BadRow,
    Fields,
    MissingMark,
    by_plain_name,
    decoded,
    is_filled,
    text_in,
)
from autofit.data.examples.turns import as_json, is_messages
from autofit.spec.columns import PARTS_OF_AN_EXAMPLE, columns_by_part, plain_name

Parts = dict[str, tuple[str, ...]]
"""The columns of each part."""

ANSWER_PARTS = ("completion", "chosen", "rejected")
_TEXT_PARTS = ("prompt", "instruction", "input", "text", *ANSWER_PARTS)
_KEPT_APART = ("system", "tools", "mask")
"""These parts hold the value of each of their columns, by name."""
_MAY_BE_ANSWERS = ("NaN", "nan", "NULL")

_QUESTIONS = ("prompt", "question", "problem", "input")
_ANSWERS = ("completion", "output", "response", "solution", "answer")
_AROUND: Parts = {
    "system": SYSTEM_COLUMNS,
    "history": ("history",),
    "tools": TOOL_COLUMNS,
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_AROUND_AN_INSTRUCTION: Parts = {"input": ("context", "input"), **_AROUND}
_AROUND_TOKENS: Parts = {
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "mask": ("completion_mask", "assistant_masks", "loss_mask"),
}


class Layout(NamedTuple):
    shape: str
    needed: Parts
    optional: Parts = {}

    @property
    def parts(self) -> Parts:
        return self.needed | self.optional

    @property
    def columns(self) -> list[str]:
        return [column for columns in self.parts.values() for column in columns]

    @property
    def is_of_tokens(self) -> bool:
        return self.shape in ("input_ids", "pairs of ids")

    @property
    def runs_on(self) -> bool:
        """Whether the answer follows the prompt with nothing between them, as in TRL's own columns."""
        return all(columns == (part,) for part, columns in self.needed.items() if part in ("prompt", "completion"))


def _layouts_of_examples() -> Iterator[Layout]:
    """Yield the layouts from the first choice down. `text` beside alpaca's columns is those, formatted already."""
    yield Layout("input_ids", {"input_ids": ("input_ids",)}, _AROUND_TOKENS)
    yield Layout("messages", {"messages": ("messages",)}, _AROUND)
    yield Layout("sharegpt", {"messages": ("conversations",)}, _AROUND)
    yield Layout("prompt and completion", {"prompt": ("prompt",), "completion": ("completion",)}, _AROUND)
    yield Layout("text", {"text": ("text",)})
    for answer in _ANSWERS:
        yield Layout("alpaca", {"instruction": ("instruction",), "completion": (answer,)}, _AROUND_AN_INSTRUCTION)
    for question in _QUESTIONS:
        for answer in _ANSWERS:
            yield Layout("prompt and completion", {"prompt": (question,), "completion": (answer,)}, _AROUND)


def _layouts_of_pairs() -> Iterator[Layout]:
    ids: Parts = {"chosen_ids": ("chosen_ids",), "rejected_ids": ("rejected_ids",)}
    yield Layout("pairs of ids", ids, {"prompt_ids": ("prompt_ids",)})
    answers: Parts = {"chosen": ("chosen",), "rejected": ("rejected",)}
    yield Layout("pairs", {"prompt": ("prompt",), **answers}, _AROUND)
    for column in ("conversations", "messages"):
        yield Layout("pairs", {"messages": (column,), **answers}, _AROUND)
    yield Layout("pairs", {"instruction": ("instruction",), **answers}, _AROUND_AN_INSTRUCTION)
    for question in _QUESTIONS[1:]:
        yield Layout("pairs", {"prompt": (question,), **answers}, _AROUND)
    yield Layout("pairs", answers, _AROUND)


EXAMPLE_LAYOUTS = tuple(_layouts_of_examples())
PAIR_LAYOUTS = tuple(_layouts_of_pairs())


class Layouts:
    """The layouts that a row may have, under one `columns` setting."""

    def __init__(self, setting: Collection[str], usual: Iterable[Layout]) -> None:
        self.named = columns_by_part(setting)
        self.ignored = set(self.named.get("ignore", ()))
        self._literal = set(self.named.get("literal", ()))
        self.spoken_for = {column for part, columns in self.named.items() if part != "literal" for column in columns}
        """The columns that the setting has given a part, and so have no other."""
        overlaid = map(self._overlaid, usual)
        self._layouts = [layout for layout in overlaid if layout]
        self._present = functools.lru_cache(maxsize=64)(self._with_columns)

    def of(self, fields: Fields) -> Layout | None:
        """Return the first layout whose columns are all filled, or else the fullest: an empty column hides nothing."""
        present = self._present(tuple(fields))
        if len(present) <= 1:
            return next(iter(present), None)

        def fullness(layout: Layout) -> tuple[bool, int, bool]:
            """Rank by whether every part is filled, then by how many are, then by whether any cell holds anything."""
            cells = [[value_at(fields, column) for column in columns] for columns in layout.needed.values()]
            filled = [any(map(is_filled, of_a_part)) for of_a_part in cells]
            if all(filled):
                return True, 0, True
            return False, sum(filled), any(map(any, cells))

        return max(present, key=fullness)

    def other_columns(self, fields: Fields, layout: Layout | None) -> list[str]:
        """Return the filled columns that neither the layout nor the setting has a part for."""
        known = [*self.spoken_for, *(layout.columns if layout else ())]
        read = {column if column in fields else _root(column) for column in known}
        return [name for name in fields if name not in read and is_filled(fields[name])]

    def parts_of(self, fields: Fields, layout: Layout) -> Fields:
        """Return the row's values by the parts that they play."""
        parts = {}
        for part, columns in layout.parts.items():
            cells = {column: self._cell(fields, part, column) for column in columns}
            if part in _KEPT_APART:
                parts[part] = cells
            else:
                parts[part] = _joined(cells)
        return parts

    def _overlaid(self, layout: Layout) -> Layout | None:
        """Return the layout with the named columns in it, or None if it has no place for one of them."""
        named = {part: columns for part, columns in self.named.items() if part in PARTS_OF_AN_EXAMPLE}
        if not named.keys() <= layout.parts.keys():
            return None

        def columns_of(part: str) -> tuple[str, ...]:
            usual = tuple(column for column in layout.parts[part] if column not in self.spoken_for)
            if part in _KEPT_APART:
                return (*usual, *named.get(part, ()))
            return named.get(part, usual)

        needed = {part: columns_of(part) for part in layout.needed}
        return Layout(layout.shape, needed, {part: columns_of(part) for part in layout.optional})

    def _with_columns(self, names: tuple[str, ...]) -> list[Layout]:
        """Return the layouts whose needed parts are among these columns, less the columns that are not there."""
        there = set(names)

        def found(parts: Parts) -> Parts:
            kept = {
                part: tuple(column for column in columns if has_column(there, column))
                for part, columns in parts.items()
            }
            return {part: columns for part, columns in kept.items() if columns}

        present: list[Layout] = []
        for layout in self._layouts:
            needed = found(layout.needed)
            # A row whose instruction is empty is still formatted as the others are.
            has_instruction = any("instruction" in earlier.needed for earlier in present)
            is_alpacas_input = has_instruction and needed.get("prompt") == ("input",)
            if len(needed) == len(layout.needed) and not is_alpacas_input:
                present.append(Layout(layout.shape, needed, found(layout.optional)))
        return present

    def _cell(self, fields: Fields, part: str, column: str) -> Any:
        value = value_at(fields, column)
        if isinstance(value, MissingMark) and value.written in _MAY_BE_ANSWERS:
            if column in self._literal:
                return value.written
            if part in ANSWER_PARTS:
                raise BadRow(
                    f"has {value.written} in {column}, which may be the answer or may stand for none. Add "
                    f"{self.as_typed([f'literal:{column}'], keeps_parts=True)} to learn it, or empty the cell to "
                    "leave the row out"
                )
        if is_messages(value):
            return self._without_ignored_keys(value, column)
        if part in _TEXT_PARTS and isinstance(value, list | dict):
            return self._as_text(value, part, column)
        return value

    def _as_text(self, value: list[Any] | dict[str, Any], part: str, column: str) -> str:
        """Write a prompt's list, such as of options, an item to a line. Which item is an answer is not known."""
        if not value:
            return ""
        if part in ("prompt", "input"):
            items = value if isinstance(value, list) else [value]
            return "\n".join(as_json(item) if isinstance(item, list | dict) else str(item) for item in items)
        if part not in ANSWER_PARTS:
            raise BadRow(
                f"has a {type(value).__name__} in {column}, which must be text. Save it as text, or as messages "
                "that each have a role and a content"
            )
        typed = self.as_typed([f"{part}:{first_text(column, value)}"], keeps_parts=True, instead_of=column)
        raise BadRow(
            f"has a {type(value).__name__} in {column}, which must be text: {as_json(value)[:120]}. "
            f"Add {typed} to take the first text in it"
        )

    def _without_ignored_keys(self, messages: Any, column: str) -> Any:
        if not self.ignored:
            return messages
        messages = decoded(messages, column)
        if isinstance(messages, dict):
            return {key: value for key, value in messages.items() if plain_name(key) not in self.ignored}
        return [self._without_ignored_keys(turn, column) if isinstance(turn, dict) else turn for turn in messages]

    def as_typed(self, items: Collection[str], keeps_parts: bool, instead_of: str = "") -> str:
        """Return the setting with these items added, as a shell takes it. They may replace the parts that it names."""
        kept = [
            f"{part}:{column}"
            for part, columns in self.named.items()
            for column in columns
            if column != instead_of and (keeps_parts or part not in PARTS_OF_AN_EXAMPLE)
        ]
        return "columns=" + shlex.quote(",".join(dict.fromkeys([*kept, *items])))


def value_at(fields: Fields, column: str) -> Any:
    """Return a column's value, or the value that a path such as `answers.text.0` leads to, or else empty text."""
    if column in fields:
        return fields[column]
    root, *steps = column.split(".")
    value = fields.get(root, "")
    for step in steps:
        value = decoded(value, root) if is_filled(value) else ""
        if isinstance(value, dict):
            value = by_plain_name(value).get(step, "")
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = ""
    return "" if value is None else value


def has_column(names: Collection[str], column: str) -> bool:
    """Say whether a row with these names has the column, or the one in which a path such as `answers.text` starts."""
    return column in names or _root(column) in names


def _root(column: str) -> str:
    return column.partition(".")[0]


def first_text(column: str, value: Any) -> str:
    """Return the path to the first text in a column that holds several, as SQuAD's `answers` does."""
    while value and isinstance(value, list | dict) and not is_messages(value):
        step: Any = 0
        if isinstance(value, dict):
            step = next(key for key in ("text", "value", *value) if key in value)
        column = f"{column}.{plain_name(step)}"
        value = value[step]
    return column


def _joined(cells: Fields) -> Any:
    """Return one column's value, or the texts of several with a blank line between them."""
    if len(cells) == 1:
        return next(iter(cells.values()))
    texts = (text_in(cells, column) for column in cells)
    return "\n\n".join(text for text in texts if text.strip())
