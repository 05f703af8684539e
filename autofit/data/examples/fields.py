"""The values of a row, by plain column names, however they were saved."""

import ast
import contextlib
import datetime
import decimal
import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from autofit.errors import BadInput
from autofit.spec.columns import plain_name

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
MEDIA_COLUMNS |= {"pixel_values", "input_features", "input_values"}
_PREFERENCE_COLUMNS = {"chosen", "rejected", "chosen_input_ids", "input_ids_chosen", "chosen_ids"}

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
TOOL_COLUMNS = ("tools", "functions")
OPTIONAL_COLUMNS = {"input", "context", "history", "chat_template_kwargs", *SYSTEM_COLUMNS, *TOOL_COLUMNS}
OPTIONAL_COLUMNS |= MEDIA_COLUMNS
MISSING_MARKS = frozenset({"NaN", "nan", "NULL", "\\N", "#N/A", "<NA>"})
"""What pandas, databases and spreadsheets write in a cell for no value."""
MISSING_WORDS = MISSING_MARKS | {"NA", "N/A", "n/a", "None", "null"}
_EMPTY = MISSING_WORDS | {"[]"}
_LONGEST_EMPTY = max(map(len, _EMPTY))
_STRING = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")""")
_OF_NUMPY = re.compile(r"\barray(?=\()|,\s*dtype=\w+")
_NO_COMMA = re.compile(r"(?<=[\d.})\]])\s+(?=[-\d{(\[])")
_NUMBER = re.compile(r"\s*[-+]?(\d{1,32}(\.\d{0,32})?|\.\d{1,32})([eE][-+]?\d{1,2})?\s*")

Fields = dict[str, Any]


class BadRow(Exception):
    """A fault in one row. Its message follows the row's place, which the reader adds."""


class MissingMark(str):
    """A table's cell that holds a word for no value, such as NULL. It is empty text that remembers the word."""

    written = ""


class WrittenNumber(float):
    """A fraction from JSON, which prints as it was written: 1.50, not 1.5."""

    written = ""

    def __str__(self) -> str:
        return self.written


class FormattedCell(float):
    """A spreadsheet's number that is shown in another way than it is stored, such as 0.5 as 50%."""


def written_number(text: str) -> WrittenNumber:
    number = WrittenNumber(text)
    number.written = text
    return number


def refuse_media(columns: Collection[str], place: str, is_read_here: bool) -> None:
    """Refuse rows with images, video or audio, which as plain text would give a confident answer about the wrong job.

    `is_read_here` says that autofit makes the rows' tokens, so that `columns` could choose among them.
    """
    if found := sorted(MEDIA_COLUMNS.intersection(columns)):
        advice = "Build your trainer on it, and call autofit.tune_trainer."
        if is_read_here:
            advice += f" Add columns=ignore:{found[0]} to train on its text alone."
        raise _other_training(place, found[0], "image, video or audio data", advice)


def refuse_preferences(columns: Collection[str], place: str, is_read_here: bool) -> None:
    """Refuse rows with a chosen and a rejected answer. `is_read_here` is as for `refuse_media`."""
    if found := sorted(_PREFERENCE_COLUMNS.intersection(columns)):
        advice = "Search with objective=dpo or objective=reward, or build your trainer and call autofit.tune_trainer."
        if is_read_here:
            advice += " Add columns=completion:chosen,ignore:rejected to learn the better answers alone."
        raise _other_training(place, found[0], "preference data", advice)


def _other_training(place: str, column: str, kind: str, advice: str) -> BadInput:
    return BadInput(f"{place} has the column {column}, so it is {kind}. {advice} Nothing was measured.")


def fields_of(row: object) -> Fields:
    if not isinstance(row, dict | Mapping):
        raise BadRow(f'is a {type(row).__name__}, not an object such as {{"text": "..."}}')
    return by_plain_name(row)


def by_plain_name(row: Mapping[Any, Any]) -> Fields:
    """Return a row by the plain names of its columns, with empty text for each missing value."""
    return {plain: _plain_value(row[name]) for plain, name in _plain_names(tuple(row)).items()}


def _plain_value(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return "" if math.isnan(value) else value
    is_missing = value is None or type(value).__name__ in ("NAType", "NaTType")  # The last two are pandas'.
    return "" if is_missing else value


@functools.lru_cache(maxsize=64)
def _plain_names(names: tuple[Any, ...]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name in names:
        other = plain.setdefault(plain_name(name), name)
        if other != name:
            raise BadRow(f"has both {other!r} and {name!r}. Keep one")
    return plain


def is_filled(value: object) -> bool:
    """Say whether a value is anything but blank, empty, or a word for no value."""
    if isinstance(value, str):
        is_missing = len(value) <= _LONGEST_EMPTY and value in _EMPTY  # A long text is spared the hashing.
        return bool(value) and not value.isspace() and not is_missing
    if isinstance(value, list | tuple | dict):
        return bool(value)
    return value is not None


def text_in(fields: Fields, name: str) -> str:
    value = fields.get(name, "")
    if isinstance(value, str):
        return str(value)
    if value == []:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, FormattedCell | datetime.date | datetime.time):
        raise BadRow(f"has a date or a formatted number in {name}, whose text is not stored. Save the file as CSV")
    if not isinstance(value, int | float | decimal.Decimal):
        raise BadRow(f"has a {type(value).__name__} in {name}, which must be text")
    return str(value)


def number_in(value: object) -> float | None:
    """Return the number that a value is, or that a table's cell spells. True and false are not numbers."""
    if isinstance(value, str):
        return float(value) if len(value) < 80 and _NUMBER.fullmatch(value) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def decoded(value: Any, name: str) -> Any:
    """Return the list or object that a table's cell holds as JSON, or as pandas prints it. Others pass through."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except RecursionError:
        raise BadRow(f"has a value in {name} that is nested too deeply") from None
    except ValueError:
        pass
    for as_python in (str, _from_numpy):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(as_python(value.strip()))
    raise BadRow(f"has text in {name} that is not a JSON list")


def _from_numpy(printed: str) -> str:
    """Turn a printed array into Python. `to_csv` prints a list that came from Arrow as one, with no commas."""
    parts = _STRING.split(printed)
    for at in range(0, len(parts), 2):  # The odd parts are quoted strings, and stay as they are.
        bare = _OF_NUMPY.sub("", parts[at])
        parts[at] = _NO_COMMA.sub(",", bare).replace("nan", "None")
    return "".join(parts)


def list_in(fields: Fields, name: str, of: type) -> list[Any]:
    """Return a column's list, whose items must be `of` one type: int for tokens, or dict for messages."""
    value = decoded(fields[name], name) if is_filled(fields.get(name)) else []
    has_floats = isinstance(value, list) and not {float, WrittenNumber}.isdisjoint(map(type, value))
    if of is int and has_floats:  # pandas makes them so, beside a NaN.
        value = [int(each) if isinstance(each, float) and each.is_integer() else each for each in value]
    if not isinstance(value, list | tuple) or not set(map(type, value)) <= {of}:
        raise BadRow(f"must hold a list of {'whole numbers' if of is int else 'messages'} in {name}")
    return list(value)


def mask_in(fields: Fields, name: str) -> list[int]:
    mask = decoded(fields[name], name)
    if isinstance(mask, list | tuple) and all(each in (0, 1) for each in mask):
        return list(map(int, mask))
    if name == "attention_mask":  # Some programs number a row's packed sequences in it.
        return list_in(fields, name, int)
    raise BadRow(f"must hold a list of zeros and ones in {name}. A token is learned in full or not at all")
