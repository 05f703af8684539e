"""Rows from comma- and tab-separated files."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autofit.data.fields import MISSING_MARKS, MISSING_WORDS, OPTIONAL_COLUMNS
from autofit.data.lines import MAX_ROW_CHARACTERS, Records, lines_of
from autofit.errors import BadInput

_NAMES_ROWS = re.compile(
    r"\s*(text|messages|conversations|prompt|completion|instruction|output|images?|(input|chosen|rejected)(_ids)?)\s*",
    re.IGNORECASE,
)


def table_rows(path: Path) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = next((line for line in _texts(path) if line.strip()), "")
    is_tsv = ".tsv" in path.name.lower()
    delimiter = "\t" if is_tsv and "\t" in header else max("\t,;|" if is_tsv else ",;\t|", key=header.count)
    are_quotes_text = delimiter == "\t" and _are_quotes_text(path, header.count("\t"))
    quoting = csv.QUOTE_NONE if are_quotes_text else csv.QUOTE_MINIMAL
    is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")  # As typed by hand.
    form: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    reader = csv.reader(_texts(path), strict=True, **form)
    missing: dict[int, tuple[str, frozenset[str]]] = {}
    width, line = 0, 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not width:
                header_cells, width, missing = cells, len(cells), _columns(cells, f"{path}, line {line}")
            elif len(cells) < width or any(cells[width:]):
                raise BadInput(
                    f"{path}, line {line} has {len(cells)} fields, and the header {width}. "
                    f"Put the column names on the first line, and quotes around text that holds {delimiter!r}."
                )
            elif width == 1 or cells != header_cells:  # Files that were joined repeat it.
                row = {name: "" if cells[at] in marks else cells[at] for at, (name, marks) in missing.items()}
                yield f"{path}, line {line}", row
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line} is not CSV ({error}). Check its quotes.") from None


def _texts(path: Path) -> Iterator[str]:
    """Excel's `sep=;` line says no more than the header does."""
    lines = (line for _, line in lines_of(path))
    yield re.sub(r"^sep=.$", "", next(lines, ""))
    yield from lines


def _columns(names: list[str], place: str) -> dict[int, tuple[str, frozenset[str]]]:
    """By position: its name, and what stands for no value in it. "None" can be an answer, but is no system prompt."""
    if not any(map(_NAMES_ROWS.fullmatch, names)):
        raise BadInput(
            f"{place} names the columns {', '.join(filter(None, names))[:200]}. Put the column names on the first "
            "line: text, messages, conversations, input_ids, prompt and completion, or instruction and output."
        )
    if twice := [name for at, name in enumerate(names) if name.strip() and name in names[:at]]:
        raise BadInput(f"{place} has two columns named {twice[0]}. Keep one.")
    return {
        at: (
            name if name.strip() else f"column {at + 1}",
            MISSING_WORDS if name.strip().lower() in OPTIONAL_COLUMNS else MISSING_MARKS,
        )
        for at, name in enumerate(names)
    }


def _are_quotes_text(path: Path, tabs: int) -> bool:
    """Some programs quote a tab-separated cell as in CSV, and others write its text as it is."""
    if any(line.count("\t") != tabs for line in _texts(path) if line.strip()):
        return False
    reader, line, joined = csv.reader(_texts(path), delimiter="\t", strict=True), 1, None
    try:
        for _ in reader:
            if reader.line_num > line and tabs:
                joined = joined or (line, reader.line_num)
            line = reader.line_num + 1
    except csv.Error:
        return True
    if joined:
        raise BadInput(
            f'{path}, line {joined[0]} opens a quote (") that line {joined[1]} closes, so those lines may be one '
            "row or a row each. Put quotes around such cells and double their own, or save the rows as JSON Lines."
        )
    return False
