"""For errors: a row as it is shown, and a guess at the `columns` that would read it."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

from autofit.data.examples.column_names import Kind, kind_of, words_of
from autofit.data.examples.fields import SYSTEM_COLUMNS, TOOL_COLUMNS, Fields, is_filled, number_in
from autofit.data.examples.layouts import Layout, Parts, first_text, value_at
from autofit.data.examples.turns import as_json, is_messages
from autofit.data.examples.unread import holds_content, is_a_mark
from autofit.spec.columns import plain_name

MOST_SHOWN = 12
_MOST_CHARACTERS = 60
_UNKNOWN = "COLUMN"
_OWN_PARTS = dict.fromkeys(SYSTEM_COLUMNS, "system") | dict.fromkeys(TOOL_COLUMNS, "tools") | {"history": "history"}
_WORDS_FOR_ANSWERS = {
    "chosen": {"chosen", "accepted", "preferred", "better", "winner", "good", "positive"},
    "rejected": {"rejected", "dispreferred", "worse", "loser", "bad", "negative"},
}

GuessParts = Callable[[Fields, list[str], Parts, bool], list[str]]
"""Takes a row, its columns of text, the parts that a layout has found, and whether answers are learned."""


def shown(fields: Fields, wanted: Collection[str] = ()) -> str:
    """Return the start of a row, with the wanted columns in it, as JSON whose long values are cut."""
    names = dict.fromkeys([*itertools.islice(fields, MOST_SHOWN), *itertools.islice(wanted, MOST_SHOWN)])
    cells = [f"{_short(name)}: {_short(value_at(fields, name))}" for name in names]
    if len(fields) > len(names):
        cells.append("...")
    return "{" + ", ".join(cells) + "}"


def _short(value: Any) -> str:
    text = as_json(value[: 2 * _MOST_CHARACTERS] if isinstance(value, str | list) else value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def content_columns(fields: Fields, names: Collection[str]) -> list[str]:
    """Return the columns that an example might be made of, in a row that has no known layout."""
    found = [name for name in names if name == "label" or holds_content(name, fields[name], kind_of(name))]
    if len(found) < 2:  # The texts may be too short to be told from labels.
        found = [name for name in names if name in found or _may_be_text(name, fields[name], "target" in found)]
    if len(found) == 1:
        inner = fields[found[0]]
        if isinstance(inner, dict) and not is_messages(inner):
            found = [f"{found[0]}.{plain_name(key)}" for key in inner]
    return found[:MOST_SHOWN]


def _may_be_text(name: str, value: Any, has_target: bool) -> bool:
    is_open = kind_of(name) is Kind.UNKNOWN or (has_target and name in ("source", "src"))
    return is_open and isinstance(value, str | dict) and is_filled(value) and number_in(value) is None


def guess(
    fields: Fields, names: list[str], layout: Layout | None, guess_parts: GuessParts, learns_answers: bool
) -> list[str]:
    """Return `part:column` items for these columns. The answers that a layout has found stay the answers."""
    if layout and layout.is_of_tokens:
        return [f"mask:{name}" for name in names if layout.shape == "input_ids" and _is_a_mask(fields, name)]
    marks = [name for name in names if is_a_mark(name, value_at(fields, name))]
    texts = [name for name in names if name not in marks]
    found = layout.needed if layout else {}
    return [*guess_parts(fields, texts, found, learns_answers), *(f"ignore:{name}" for name in marks)]


def guess_example_parts(fields: Fields, names: list[str], found: Parts, learns_answers: bool) -> list[str]:
    """Guess at a prompt and a completion, or else at a conversation, or else at plain text."""
    surroundings, own = _split_off_surroundings(names)
    chat = _chat_column(fields, own)
    answer = _answer(own, found, has_chat=chat is not None) if learns_answers else None
    rest = [name for name in own if name != answer]
    if answer and not all(map(_is_left_out, rest)):
        working = [name for name in rest if kind_of(name) is Kind.WORKING]
        given = _given(fields, [name for name in rest if name not in working])
        completion = [*working, first_text(answer, value_at(fields, answer))]
        return [*surroundings, *given, *(f"completion:{name}" for name in completion)]
    if chat:
        beside = [_beside_a_chat(fields, name) for name in own if name != chat]
        return [*surroundings, *beside, f"messages:{chat}"]
    return [f"text:{name}" for name in names if learns_answers or name != "label"]


def guess_pair_parts(fields: Fields, names: list[str], found: Parts) -> list[str]:
    """Guess at a prompt, a chosen answer and a rejected one."""
    surroundings, own = _split_off_surroundings(names)
    answers = {part: _answer_of_a_pair(part, own, found) for part in _WORDS_FOR_ANSWERS}
    rest = [name for name in own if name not in answers.values()]
    if _UNKNOWN in answers.values():  # The user will name two of the answers.
        rest = [name for name in rest if kind_of(name) is not Kind.ANSWER]
    return [*surroundings, *_given(fields, rest), *(f"{part}:{name}" for part, name in answers.items())]


def _split_off_surroundings(names: list[str]) -> tuple[list[str], list[str]]:
    """Return `part:column` items for the system prompt, tools and history, and the names that are left."""
    items = [f"{_OWN_PARTS[name]}:{name}" for name in names if name in _OWN_PARTS]
    return items, [name for name in names if name not in _OWN_PARTS]


def _chat_column(fields: Fields, names: list[str]) -> str | None:
    return next((name for name in names if is_messages(value_at(fields, name))), None)


def _answer(names: list[str], found: Parts, has_chat: bool) -> str | None:
    if "completion" in found:
        return found["completion"][-1]
    named = [name for name in names if kind_of(name) is Kind.ANSWER]
    named += [name for name in ("label", "code", "sql") if name in names]
    if not has_chat:
        named += [name for name in reversed(names) if kind_of(name) is not Kind.WORKING]
    return next(iter(named), None)


def _answer_of_a_pair(part: str, names: list[str], found: Parts) -> str:
    """Return the column that is named as this answer. Which of two is the better is never guessed from their order."""
    if part in found:
        return found[part][-1]
    return next((name for name in names if not _WORDS_FOR_ANSWERS[part].isdisjoint(words_of(name))), _UNKNOWN)


def _given(fields: Fields, names: list[str]) -> list[str]:
    """Place what comes before the answer. Another answer would give it away, so that is left out."""
    chat = _chat_column(fields, names)
    items = []
    for name in names:
        if chat and name != chat:
            items.append(_beside_a_chat(fields, name))
        elif _is_left_out(name):
            items.append(f"ignore:{name}")
        elif "instruction" in names:
            items.append("instruction:instruction" if name == "instruction" else f"input:{name}")
        else:
            items.append(f"prompt:{name}")
    return items


def _beside_a_chat(fields: Fields, name: str) -> str:
    is_text = isinstance(value_at(fields, name), str) and not _is_left_out(name)
    return f"system:{name}" if is_text else f"ignore:{name}"


def _is_left_out(name: str) -> bool:
    return kind_of(name) in (Kind.ANSWER, Kind.WORKING, Kind.VERDICT)


def _is_a_mask(fields: Fields, name: str) -> bool:
    value = fields[name]
    return isinstance(value, str) or (isinstance(value, list) and all(each in (0, 1) for each in value))
