"""The text of a data file, line by line, and its rows where they are lines or JSON."""

import bz2
import gzip
import io
import itertools
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from autofit.errors import BadInput
from autofit.json_text import DECODER, cause_of

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_DOCUMENT_CHARACTERS = 2**30
_WRAPPERS = {"data", "dataset", "rows", "records", "examples", "instances", "items", "samples"}
_OF_A_ROW = {"text", "prompt", "instruction", "system", "system_prompt"}
_JSON_ROW = re.compile(r'^\[?\{(".*, ?)?"(text|messages|conversations|prompt|instruction|input_ids)": ?["\[]')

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
                raise BadInput(f"{name}, line {number} is over {MAX_ROW_CHARACTERS:,} characters. Split it.")
            if number == 1 and "\0" in line:  # UTF-16 with no byte-order mark is valid UTF-8.
                raise UnicodeError
            yield f"{name}, line {number}", line


def text_rows(path: Path) -> Records:
    """Browsers and Notepad add .txt to any name, and the markup of such a file would be learned."""
    if named := re.search(r"\.(jsonl?|ndjson|csv|tsv)\.txt\b", path.name.lower()):
        raise BadInput(f"{path} is named as both .{named[1]} and .txt. Rename it, with only the one that it is.")
    lines = ((place, line.rstrip()) for place, line in lines_of(path) if not line.isspace())
    for index, (place, line) in enumerate(lines):
        if not index and _JSON_ROW.search(line[:4096]):
            raise BadInput(f"{place} is a row in JSON, and would be learned as plain text. Rename the file to .jsonl.")
        yield place, {"text": line}


def json_rows(path: Path) -> Records:
    """Either suffix is used for an array of rows, for a row on each line, and for an array under a key."""
    with _open_text(path) as file:
        is_document = re.match(r'\s*(\[|\{ *\n|\{\s*"[^"]*"\s*:\s*\[ *\n)', file.read(4096))
    records = _json_document(path) if is_document else _json_lines(path)
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and (key := _wrapper_of(first[0][1])):
        yield from ((f"{path}, {key}[{index}]", row) for index, row in enumerate(first[0][1][key]))
        return
    if len(first) == 1 and _is_by_column(first[0][1]):
        raise BadInput(f'{path} holds columns, not rows. Save it with to_json(orient="records", lines=True).')
    while first:
        yield first.pop(0)
    yield from records


def _wrapper_of(value: object) -> str | None:
    if not isinstance(value, dict) or _OF_A_ROW & {key.lower() for key in value}:
        return None
    lists = [key for key, each in value.items() if isinstance(each, list)]
    return lists[0] if len(lists) == 1 and lists[0].lower() in _WRAPPERS else None


def _is_by_column(value: object) -> bool:
    """As pandas writes a table by default."""
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(isinstance(each, dict) and each and all(map(str.isdigit, each)) for each in columns)


def _json_lines(path: Path) -> Records:
    for place, line in lines_of(path):
        if not line.isspace():
            try:
                row = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                advice = "Write one whole object on each line."
                raise BadInput(f"{place} is not JSON ({cause_of(error)}). {advice}") from None
            yield place, row


def _json_document(path: Path) -> Records:
    """One array, or objects that each take several lines."""
    with _open_text(path) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise BadInput(f"{path} is one JSON document of over 1 GiB. Save it as JSON Lines, a row on each line.")
    # Row by row, to know each one's line, and to hold only one as objects.
    opening, gap = re.match(r"\s*\[", text), re.compile(r"\s*,?\s*")
    counted, end, line = 0, opening.end() if opening else 0, 1
    while True:
        start = gap.match(text, end).end()  # type: ignore[union-attr]
        if text.startswith("]", start) if opening else start == len(text):
            break
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {getattr(error, 'lineno', line)} is not JSON ({cause_of(error)}).") from None
        yield f"{path}, line {line}", row
    if text[start + 1 :].strip():
        raise BadInput(f"{path} goes on after its array. Write one array of objects, or an object on each line.")
