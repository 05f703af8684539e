"""For errors: a row as it is shown, and a guess at the `columns` that would read it."""

import itertools
from collections.abc import Collection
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
_OF_A_PAIR = {
    "chosen": {"chosen", "accepted", "preferred", "better", "winner", "good", "positive"},
    "rejected": {"rejected", "dispreferred", "worse", "loser", "bad", "negative"},
}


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
    if len(found) == 1 and isinstance(inner := fields[found[0]], dict) and not is_messages(inner):
        found = [f"{found[0]}.{plain_name(key)}" for key in inner]
    return found[:MOST_SHOWN]


def _may_be_text(name: str, value: Any, has_target: bool) -> bool:
    is_open = kind_of(name) is Kind.UNKNOWN or (has_target and name in ("source", "src"))
    return is_open and isinstance(value, str | dict) and is_filled(value) and number_in(value) is None


def guess(fields: Fields, names: list[str], layout: Layout | None, has_pairs: bool, learns_answers: bool) -> list[str]:
    """Return `part:column` items for these columns. The answers that a layout has found stay the answers."""
    if layout and layout.is_of_tokens:
        return [f"mask:{name}" for name in names if layout.shape == "input_ids" and _is_a_mask(fields, name)]
    marks = [name for name in names if is_a_mark(name, value_at(fields, name))]
    texts = [name for name in names if name not in marks]
    found = layout.needed if layout else {}
    return [*_parts(fields, texts, found, has_pairs, learns_answers), *(f"ignore:{name}" for name in marks)]


def _parts(fields: Fields, names: list[str], found: Parts, has_pairs: bool, learns_answers: bool) -> list[str]:
    around = [f"{_OWN_PARTS[name]}:{name}" for name in names if name in _OWN_PARTS]
    as_text = [f"text:{name}" for name in names if learns_answers or name != "label"]
    names = [name for name in names if name not in _OWN_PARTS]
    if has_pairs:
        answers = [(part, _answer_of_a_pair(part, names, found)) for part in _OF_A_PAIR]
        rest = [name for name in names if name not in dict(answers).values()]
        if _UNKNOWN in dict(answers).values():  # The user will name two of the answers.
            rest = [name for name in rest if kind_of(name) is not Kind.ANSWER]
        return [*around, *_given(fields, rest), *(f"{part}:{name}" for part, name in answers)]
    chat = next((name for name in names if is_messages(value_at(fields, name))), None)
    answer = _answer(names, found, chat is not None) if learns_answers else None
    rest = [name for name in names if name != answer]
    if answer and not all(map(_is_left_out, rest)):
        working = [name for name in rest if kind_of(name) is Kind.WORKING]
        completion = [f"completion:{name}" for name in (*working, first_text(answer, value_at(fields, answer)))]
        return [*around, *_given(fields, [name for name in rest if name not in working]), *completion]
    if chat:
        return [*around, *(_beside_a_chat(fields, name) for name in names if name != chat), f"messages:{chat}"]
    return as_text


def _answer(names: list[str], found: Parts, has_chat: bool) -> str | None:
    if "completion" in found:
        return found["completion"][-1]
    named = [name for name in names if kind_of(name) is Kind.ANSWER]
    named += [name for name in ("label", "code", "sql") if name in names]
    if not has_chat:
        named += [name for name in reversed(names) if kind_of(name) is not Kind.WORKING]
    return next(iter(named), None)


def _answer_of_a_pair(part: str, names: list[str], found: Parts) -> str:
    """Which of two answers is the better is never guessed from their order."""
    if part in found:
        return found[part][-1]
    return next((name for name in names if not _OF_A_PAIR[part].isdisjoint(words_of(name))), _UNKNOWN)


def _given(fields: Fields, names: list[str]) -> list[str]:
    """Place what comes before the answer. Another answer would give it away, so that is left out."""
    chat = next((name for name in names if is_messages(value_at(fields, name))), None)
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
