"""The `columns` setting, which says what part each of the data's columns plays."""

from collections.abc import Iterable, Mapping

from autofit import values
from autofit.errors import nearest

PARTS_OF_AN_EXAMPLE = (
    *("prompt", "completion", "instruction", "input", "text", "messages", "chosen", "rejected"),
    *("system", "history", "tools", "input_ids", "labels", "mask"),
)
CHOOSING_ROWS = ("split", "keep", "drop")
PARTS = (*PARTS_OF_AN_EXAMPLE, *CHOOSING_ROWS, "literal", "ignore")
_SPELLINGS = {"output": "completion", "conversations": "messages"}
_EXAMPLE = "prompt:question,completion:answer"


def plain_name(column: object) -> str:
    """Return a column's name as it is compared: in lower case, and without the commas that part the setting."""
    return str(column).replace(",", "").strip().lower()


def read_columns(key: str, value: object) -> tuple[str, ...]:
    """Read `part:column,...`, or a dict from a part to its columns, as items of the form `part:column`.

    A column without a part has that of the one before it, as in `ignore:title,notes`.
    """
    if isinstance(value, Mapping):
        value = [f"{part}:{column}" for part, columns in value.items() for column in _one_or_more(columns)]
    items = []
    part = ""
    for item in map(str, values.items(key, value)):
        column = item
        if ":" in item:
            typed, column = item.split(":", 1)
            part = _read_part(key, item, typed)
        if not (part and plain_name(column)):
            values.refuse(key, item, f"needs a part and a column. Try {key}={_EXAMPLE}.")
        items.append(f"{part}:{plain_name(column)}")
    return tuple(dict.fromkeys(items))


def columns_by_part(items: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Group `part:column` items by their part, in order."""
    grouped: dict[str, tuple[str, ...]] = {}
    for item in items:
        part, _, column = item.partition(":")
        grouped[part] = (*grouped.get(part, ()), column)
    return grouped


def _one_or_more(columns: object) -> Iterable[object]:
    return columns if isinstance(columns, list | tuple) else [columns]


def _read_part(key: str, item: str, typed: str) -> str:
    part = typed.strip().lower()
    part = _SPELLINGS.get(part, part)
    if part not in PARTS:
        close = nearest(part, PARTS)
        advice = f"Did you mean {close}?" if close else f"The part comes first, as in {key}={_EXAMPLE}."
        values.refuse(key, item, f"names no part. {advice} The parts are {', '.join(PARTS)}.")
    return part
