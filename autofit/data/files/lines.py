"""The text of a data file, line by line, and its rows where they are lines or JSON."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from autofit.data.files.json_documents import ROW_DECODER, JsonValues, NotJson, TooLong
from autofit.errors import BadInput
from autofit.json_text import cause_of

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_DOCUMENT_BYTES = 2**30
_WRAPPERS = {"data", "dataset", "rows", "records", "examples", "instances", "items", "samples"}
_OF_A_ROW = {"text", "prompt", "instruction", "system", "system_prompt"}
_JSON_OBJECT = re.compile(r"""^[ \t]*(\[\s*)?\{\s*("[^"\n]{1,80}"|'[^'\n]{1,80}')\s*:""", re.MULTILINE)
_JSON_TEXTS = re.compile(r'\s*(\[\s*){1,2}"([^"\\\n]|\\.)*"\s*[,\]]')
_TABLE_HEADER = re.compile(
    r"(\w*[\t,;])*(text|messages|prompt|completion|instruction|question|answer|input|output|response)([\t,;]\w*)*",
    re.IGNORECASE,
)
_FIRST_LINES = 5
"""The lines of a text file in which JSON is sought. Further down, the text more likely quotes it."""

Records = Iterator[tuple[str, Any]]
"""Each row, after the words that lead a user to it."""


def _through_arrow(codec: str) -> Callable[[Path], Any]:
    def opened(path: Path) -> Any:
        import pyarrow

        return pyarrow.input_stream(path, compression=codec)

    return opened


# `datasets` and fsspec need a further package for zstd and lz4, and Arrow has no xz.
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), gzip.open),
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    **dict.fromkeys((".zst", ".zstd"), _through_arrow("zstd")),
    ".bz2": bz2.open,
    ".lz4": _through_arrow("lz4"),
}


def _open_text(path: Path) -> IO[str]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return io.TextIOWrapper(decompress(path) if decompress else path.open("rb"), encoding="utf-8-sig")


def lines_of(path: Path) -> Iterator[tuple[str, str]]:
    name = str(path)
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), start=1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise _too_long(f"{name}, line {number}")
            if number == 1 and "\0" in line:  # UTF-16 with no byte-order mark is valid UTF-8.
                raise UnicodeError
            yield f"{name}, line {number}", line


def text_rows(path: Path) -> Records:
    """Yield each line as a row. Refuse JSON and tables, since browsers and Notepad add .txt to any name."""
    if named := re.search(r"\.(jsonl?|ndjson|csv|tsv)\.txt\b", path.name.lower()):
        raise BadInput(f"{path} is named as both .{named[1]} and .txt. Rename it, with only the one that it is.")
    lines = ((place, line.rstrip()) for place, line in lines_of(path) if not line.isspace())
    first = list(itertools.islice(lines, _FIRST_LINES))
    start = "\n".join(line[:4096] for _, line in first)
    if _JSON_OBJECT.search(start) or _JSON_TEXTS.match(start):
        raise BadInput(
            f"{path} holds JSON, which would be learned as plain text. Rename the file to .jsonl, with each row as "
            'an object such as {"text": "..."}.'
        )
    header = start.partition("\n")[0]
    if _TABLE_HEADER.fullmatch(header) and not header.isalpha():
        raise BadInput(f"{path} holds a table, which would be learned as plain text. Rename the file to .csv or .tsv.")
    for place, line in itertools.chain(first, lines):
        yield place, {"text": line}


def json_rows(path: Path) -> Records:
    """Yield the rows of an array, of a line each, or of an array under a key. Either suffix is used for all three."""
    with _open_text(path) as file:
        is_document = re.match(r'\s*(\[|\{ *\n|\{\s*"[^"]*"\s*:\s*\[ *\n)', file.read(4096))
    records = _json_document(path) if is_document else _json_lines(path)
    first = list(itertools.islice(records, 2))
    if len(first) == 1:
        _, only_value = first[0]
        if key := _wrapper_of(only_value):
            yield from ((f"{path}, {key}[{index}]", row) for index, row in enumerate(only_value[key]))
            return
        if _is_by_column(only_value):
            raise BadInput(f'{path} holds columns, not rows. Save it with to_json(orient="records", lines=True).')
    while first:  # Popped, so that a large row is not held to the end.
        yield first.pop(0)
    yield from records


def _wrapper_of(value: object) -> str | None:
    """Return the key under which an object holds all the rows, or None if it is a row itself."""
    if not isinstance(value, dict) or _OF_A_ROW & {key.lower() for key in value}:
        return None
    lists = [key for key, each in value.items() if isinstance(each, list)]
    return lists[0] if len(lists) == 1 and lists[0].lower() in _WRAPPERS else None


def _is_by_column(value: object) -> bool:
    """Say whether a value is a table as pandas writes it by default: each column an object, keyed by row numbers."""
    if not (isinstance(value, dict) and value):
        return False
    return all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in value.values())


def _json_lines(path: Path) -> Records:
    for place, line in lines_of(path):
        if not line.isspace():
            try:
                row = ROW_DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                advice = "Write one whole object on each line."
                raise BadInput(f"{place} is not JSON ({cause_of(error)}). {advice}") from None
            yield place, row


def _json_document(path: Path) -> Records:
    """Yield the rows of one array, or objects that each take several lines."""
    if _is_over(path, MAX_DOCUMENT_BYTES):
        raise BadInput(f"{path} is one JSON document of over 1 GiB. Save it as JSON Lines, a row on each line.")
    with _open_text(path) as file:
        values = JsonValues(file)
        is_array = values.take("[")
        # An object at the top may be no row, but hold them all under a key.
        items = values.until("]", MAX_ROW_CHARACTERS) if is_array else values.until("", MAX_DOCUMENT_BYTES)
        try:
            for line, length, value in items:
                if length > MAX_ROW_CHARACTERS:
                    _check_is_many_rows(f"{path}, line {line}", value)
                yield f"{path}, line {line}", value
        except NotJson as error:
            raise BadInput(f"{path}, line {error.line} is not JSON ({error.cause}).") from None
        except TooLong as error:
            raise _too_long(f"{path}, line {error.line}") from None
        if values.take("]") and values.next_character():
            raise BadInput(f"{path} goes on after its array. Write one array of objects, or an object on each line.")


def _is_over(path: Path, most_bytes: int) -> bool:
    """Say whether a file unpacks to more, without holding it."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    if decompress is None:
        return path.stat().st_size > most_bytes
    with decompress(path) as file:
        sizes = itertools.accumulate(map(len, iter(lambda: file.read(2**20), b"")))
        return any(size > most_bytes for size in sizes)


def _check_is_many_rows(place: str, value: Any) -> None:
    key = _wrapper_of(value)
    if key is None:
        raise _too_long(place)
    for index, row in enumerate(value[key]):
        if len(json.dumps(row, ensure_ascii=False)) > MAX_ROW_CHARACTERS:
            raise _too_long(f"{place}, {key}[{index}]")


def _too_long(place: str) -> BadInput:
    return BadInput(f"{place} is over {MAX_ROW_CHARACTERS:,} characters. Split it.")
