"""The values of a row, by plain column names, however they were saved."""

import ast
import contextlib
import datetime
import decimal
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from autofit.errors import BadInput
from autofit.spec.columns import plain_name

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
MEDIA_COLUMNS |= {"pixel_values", "input_features", "input_values"}
_PREFERENCE_COLUMNS = {"chosen", "rejected", "chosen_input_ids", "input_ids_chosen", "chosen_ids"}

SYSTEM_COLUMNS, TOOL_COLUMNS = ("system", "system_prompt", "system_message"), ("tools", "functions")
OPTIONAL_COLUMNS = {"input", "context", "history", "chat_template_kwargs", *SYSTEM_COLUMNS, *TOOL_COLUMNS}
OPTIONAL_COLUMNS |= MEDIA_COLUMNS
MISSING_MARKS = frozenset({"NaN", "nan", "NULL", "\\N", "#N/A", "<NA>"})
"""What pandas, databases and spreadsheets write in a cell for no value."""
MISSING_WORDS = MISSING_MARKS | {"NA", "N/A", "n/a", "None", "null"}
_EMPTY = MISSING_WORDS | {"[]"}
_STRING = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")""")
_OF_NUMPY = re.compile(r"\barray(?=\()|,\s*dtype=\w+")
_NO_COMMA = re.compile(r"(?<=[\d.})\]])\s+(?=[-\d{(\[])")
_NUMBER = re.compile(r"\s*[-+]?(\d{1,32}(\.\d{0,32})?|\.\d{1,32})([eE][-+]?\d{1,2})?\s*")

Fields = dict[str, Any]


class BadRow(Exception):
    """The reader adds the row's place."""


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


def refuse_other_training(
    columns: Collection[str], place: str, pairs: bool = False, is_read_here: bool = False
) -> None:
    """Refuse media and preference rows, which as plain text would give a confident answer about the wrong job.

    `is_read_here` says that autofit makes the rows' tokens, so that `columns` could choose among them.
    """
    if found := sorted(MEDIA_COLUMNS.intersection(columns)):
        advice = "image, video or audio data. Build your trainer on it, and call autofit.tune_trainer."
        otherwise = f"Add columns=ignore:{found[0]} to train on its text alone."
    elif not pairs and (found := sorted(_PREFERENCE_COLUMNS.intersection(columns))):
        advice = (
            "preference data. Search with objective=dpo or objective=reward, or build your trainer and call "
            "autofit.tune_trainer."
        )
        otherwise = "Add columns=completion:chosen,ignore:rejected to learn the better answers alone."
    else:
        return
    if is_read_here:
        advice = f"{advice} {otherwise}"
    raise BadInput(f"{place} has the column {found[0]}, so it is {advice} Nothing was measured.")


def fields_of(row: object) -> Fields:
    if not isinstance(row, dict | Mapping):
        raise BadRow(f'is a {type(row).__name__}, not an object such as {{"text": "..."}}')
    return by_plain_name(row)


def by_plain_name(row: Mapping[Any, Any]) -> Fields:
    """A missing value becomes empty text."""
    return {plain: _plain_value(row[name]) for plain, name in _plain_names(tuple(row)).items()}


def _plain_value(value: Any) -> Any:
    if isinstance(value, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nan = value != value if isinstance(value, float) else type(value).__name__ in ("NAType", "NaTType")
    return "" if value is None or is_nan else value


@functools.lru_cache(maxsize=64)
def _plain_names(names: tuple[Any, ...]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name in names:
        if (other := plain.setdefault(plain_name(name), name)) != name:
            raise BadRow(f"has both {other!r} and {name!r}. Keep one")
    return plain


def is_filled(value: object) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace() and (len(value) > 4 or value not in _EMPTY)
    return value is not None and not (isinstance(value, list | tuple | dict) and not value)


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
    """A table holds a list or an object in a cell, as JSON or as pandas prints it."""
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
    """`to_csv` prints a list that came from Arrow as an array, which has no commas."""
    parts = _STRING.split(printed)
    parts[::2] = (_NO_COMMA.sub(",", _OF_NUMPY.sub("", part)).replace("nan", "None") for part in parts[::2])
    return "".join(parts)


def list_in(fields: Fields, name: str, of: type) -> list[Any]:
    value = decoded(fields[name], name) if is_filled(fields.get(name)) else []
    has_floats = isinstance(value, list) and not {float, WrittenNumber}.isdisjoint(map(type, value))
    if of is int and has_floats:  # pandas makes them so, beside a NaN.
        value = [int(each) if isinstance(each, float) and each.is_integer() else each for each in value]
    if not isinstance(value, list | tuple) or not set(map(type, value)) <= {of}:
        raise BadRow(f"must hold a list of {'whole numbers' if of is int else 'messages'} in {name}")
    return list(value)


def mask_in(fields: Fields, name: str) -> list[int]:
    mask = decoded(fields[name], name)
    if not (isinstance(mask, list | tuple) and all(each in (0, 1) for each in mask)):
        # Some number the sequences that are packed in a row in its attention mask.
        if name == "attention_mask":
            return list_in(fields, name, int)
        raise BadRow(f"must hold a list of zeros and ones in {name}. A token is learned in full or not at all")
    return list(map(int, mask))
