"""Reading single values as people type them. Each reader takes text or the matching Python value."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from autofit.errors import BadInput, nearest
from autofit.safe_text import without_secrets

MIB = 2**20
GIB = 2**30

Reader = Callable[[str, object], Any]

_BYTE_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": MIB, "gib": GIB, "tib": 2**40}
_SECOND_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NUMBER_AND_UNIT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z%]*)")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE_SUFFIX = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|xlsx|arrow|txt|gz|bz2|xz|zst|lz4)$")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^{\[]*[}\]])")


@dataclass(frozen=True)
class Share:
    """A fraction of the memory, as in `headroom=5%`."""

    fraction: float


def refuse(key: str, value: object, advice: str) -> NoReturn:
    shown = without_secrets(str(value))  # Before the cut, after which a URL's password may not look like one.
    raise BadInput(f"{key}={shown[:200]} {advice}")


def format_bytes(size: float) -> str:
    if abs(size) >= 2 * GIB:
        return f"{size / GIB:.1f} GiB"
    if abs(size) >= 10 * MIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / MIB:.1f} MiB"


def counted(count: float, noun: str) -> str:
    """Return the count with its noun, as in "1 row" or "1,024 rows"."""
    if count != 1:
        noun += "s"
    return f"{count:,.10g} {noun}"


def format_setting(key: str, value: object) -> str:
    """Return `key=value` as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"{key}={','.join(map(_as_typed, value))}"
    return f"{key}={_as_typed(value)}"


def _as_typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _quantity(value: object) -> tuple[float, str]:
    """Split a value such as 24GiB into its number and its unit. Anything else gives NaN, which fails every check."""
    match = _NUMBER_AND_UNIT.fullmatch(str(value).strip().lower()[:40])
    if match is None:
        return math.nan, "?"
    return float(match[1]), match[2]


def whole_number(least: int, most: int, example: int) -> Reader:
    def read(key: str, value: object) -> int:
        number, unit = _quantity(value)
        number *= {"": 1, "k": 1024}.get(unit, math.nan)
        if not (number.is_integer() and least <= number <= most):
            refuse(key, value, f"is not a whole number from {least} to {most:,}. Try {key}={example}.")
        return int(number)

    return read


def number_below(limit: float, example: float) -> Reader:
    def read(key: str, value: object) -> float:
        number, unit = _quantity(value)
        if unit or not number < limit:
            refuse(key, value, f"is not a number from 0 to below {limit:g}. Try {key}={example:g}.")
        return number

    return read


def positive_number(limit: float, example: float) -> Reader:
    def read(key: str, value: object) -> float:
        number, unit = _quantity(value)
        if unit or not 0 < number <= limit:
            refuse(key, value, f"is not a number above 0 and up to {limit:,.0f}. Try {key}={example:g}.")
        return number

    return read


def row_count(key: str, value: object) -> int:
    """Read a number of rows. Here k is a thousand, where in a length it is 1024."""
    number, unit = _quantity(_THOUSANDS_SEPARATOR.sub("", str(value)))
    number = round(number * {"": 1, "k": 10**3, "m": 10**6}.get(unit, math.nan), 6)
    if not (number.is_integer() and 1 <= number <= 10**12):
        refuse(key, value, f"is not a whole number from 1 to 1e12. Try {key}=50000 or {key}=50k.")
    return int(number)


def one_of(*choices: str, spellings: Mapping[str, str] | None = None) -> Reader:
    """Return a reader of these choices. `spellings` maps other words to them."""
    known = {choice: choice for choice in choices}
    known.update(spellings or {})

    def read(key: str, value: object) -> str:
        word = str(value).strip().lower().removeprefix("torch.")
        for spelling in (word, word.replace("_", "-"), word.replace("-", "_")):
            if spelling in known:
                return known[spelling]
        close = nearest(word, known)
        hint = f"Did you mean {key}={known[close]}? " if close else ""
        refuse(key, value, f"is not known. {hint}Choose from {', '.join(choices)}.")

    return read


def boolean(key: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        refuse(key, value, f"is not a yes or a no. Use {key}=true or {key}=false.")
    return _BOOLEANS[word]


def text(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        refuse(key, value, "needs a name or a path.")
    return str(value).strip()


def data_source(key: str, value: object) -> object:
    """Return an absolute path, a hub id, or the data set itself if Python code gave one."""
    if not isinstance(value, str | os.PathLike):
        if not isinstance(value, Iterable):
            refuse(key, value, "is not a path, a hub id or a data set.")
        return value
    name = text(key, value)
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    if "://" in name:
        refuse(key, value, "is a URL. Download it and name the file, or name a hub id.")
    may_be_hub_id = _HUB_ID.fullmatch(name) and not _DATA_FILE_SUFFIX.search(name)
    if not may_be_hub_id:
        folder = os.path.dirname(path)
        close = nearest(os.path.basename(path), os.listdir(folder)) if os.path.isdir(folder) else None
        advice = f"Did you mean {os.path.join(os.path.dirname(name), close)}?" if close else "Check the path."
        refuse(key, value, f"does not exist. {advice}")
    return name


def items(key: str, value: object) -> list[object]:
    """Return the items of a comma list or of a Python sequence. Any other value is one item."""
    if isinstance(value, str):
        found: list[object] = [part.strip() for part in value.strip("[] ").split(",") if part.strip()]
    elif isinstance(value, Sequence | set | frozenset):
        found = list(value)
    else:
        found = [value]
    if not found:
        refuse(key, "", "has no value. Give one, or leave the key out.")
    return found


def names(key: str, value: object) -> tuple[str, ...]:
    return tuple(text(key, item) for item in items(key, value))


def patterns(key: str, value: object) -> tuple[str, ...]:
    """Read a list of regular expressions. A comma inside brackets or braces is the pattern's own."""
    if isinstance(value, str):
        value = _COMMA_OUTSIDE_BRACKETS.split(value)
    given = names(key, value)
    for pattern in given:
        try:
            re.compile(pattern)
        except re.error as error:
            refuse(key, pattern, f"is not a regular expression: {error}. Try {key}=lm_head,layers.31.")
    return given


def image_size(key: str, value: object) -> tuple[int, int]:
    sides = re.split(r"\s*[x*,]\s*", str(value).strip("()[] ").lower())
    if len(sides) > 2 or not all(side.isdecimal() and 0 < int(side[:6]) <= 2**14 for side in sides):
        refuse(key, value, f"is not a side, or a width and a height, of up to {2**14} pixels. Try {key}=1024x768.")
    return int(sides[0]), int(sides[-1])


def size(key: str, value: object) -> int:
    """Read a size in bytes. A bare small number is refused: `memory=24` could mean anything."""
    number, unit = _quantity(value)
    if unit in _BYTE_UNITS and number > 0:
        return int(number * _BYTE_UNITS[unit])
    if unit in ("", "b") and number >= MIB:
        return int(number)
    if unit in ("", "g", "gi", "m", "mi") and number > 0:
        prefix = unit[:1].upper() or "G"
        refuse(key, value, f"needs a full unit. Try {key}={number:g}{prefix}iB or {key}={number:g}{prefix}B.")
    refuse(key, value, f"is not a size. Try {key}=24GiB, {key}=24GB or {key}=600MiB.")


def share_or_size(key: str, value: object) -> Share | int:
    number, unit = _quantity(value)
    if number == 0:
        return 0
    if unit == "%" and number < 100:
        return Share(number / 100)
    if unit in _BYTE_UNITS or (unit == "" and number >= MIB):
        return size(key, value)
    refuse(key, value, f"is neither a share below 100% nor a size. Try {key}=5% or {key}=1GiB.")


def duration(key: str, value: object) -> float:
    """Read a length of time, in seconds. `none` is no limit."""
    if str(value).strip().lower() == "none":
        return math.inf
    number, unit = _quantity(value)
    if unit not in _SECOND_UNITS or number <= 0:
        refuse(key, value, f"is not a length of time. Try {key}=90s, {key}=5m, {key}=1h or {key}=none.")
    return number * _SECOND_UNITS[unit]


def device_name(key: str, value: object) -> str:
    word = str(value).strip().lower()
    if re.fullmatch(r"cuda:\d{1,3}", word):
        return word
    return str(one_of("auto", "cuda", "cuda:N", "cpu", spellings={"gpu": "cuda"})(key, value))
