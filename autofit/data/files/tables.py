"""Rows from a table whose cells are parted by commas, semicolons, tabs or bars.

A cell may hold a list, as JSON or as pandas prints it. A file that could be read in two ways is refused.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from autofit.data.files.headers import MOST_LINES_TO_THE_HEADER, header_among, rows_under_header
from autofit.data.files.lines import MAX_ROW_CHARACTERS, Records, lines_of
from autofit.errors import BadInput


def table_rows(path: Path, setting: Collection[str]) -> Records:
    """Yield a table's rows. `setting` is `columns`, whose names help to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = ((at, line) for at, line in enumerate(_texts(path)) if line.strip(",;|\t\r\n "))
    first = list(itertools.islice(filled, MOST_LINES_TO_THE_HEADER))
    if first:
        cells = [next(csv.reader([line], delimiter=_delimiter(path, line), skipinitialspace=True)) for _, line in first]
        lines_above, header = first[header_among(cells, setting)]
        yield from rows_under_header(_cells(path, header, lines_above), setting)


def _delimiter(path: Path, header: str) -> str:
    is_tsv = ".tsv" in path.name.lower()
    if is_tsv and "\t" in header:
        return "\t"
    return max("\t,;|" if is_tsv else ",;\t|", key=header.count)


def _cells(path: Path, header: str, lines_above: int) -> Records:
    """Yield the cells of the header, and then of each row."""
    delimiter = _delimiter(path, header)
    are_quotes_text = delimiter == "\t" and _are_quotes_text(path, header.count("\t"), lines_above)
    has_space_after_each = 0 < header.count(delimiter) == header.count(f"{delimiter} ")  # As when typed by hand.
    reader = csv.reader(
        _texts(path, lines_above),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if are_quotes_text else csv.QUOTE_MINIMAL,
        skipinitialspace=has_space_after_each,
        strict=True,
    )
    width = 0
    line = lines_above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                width = width or len(cells)
                if len(cells) < width or any(cells[width:]):
                    raise BadInput(
                        f"{path}, line {line} has {len(cells)} fields, and the header on line {lines_above + 1} has "
                        f"{width}. Put quotes around text that holds {delimiter!r}, and delete lines that are not rows."
                    )
                yield f"{path}, line {line}", cells[:width]
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line} is not CSV ({error}). Check its quotes.") from None


def _texts(path: Path, skipped: int = 0) -> Iterator[str]:
    """Yield the lines after the first `skipped`. Excel's `sep=;` line is blanked: the header says as much."""
    lines = (line for _, line in lines_of(path))
    first = re.sub(r"^sep=.$", "", next(lines, ""))
    yield from itertools.islice(itertools.chain([first], lines), skipped, None)


def _are_quotes_text(path: Path, tabs: int, lines_above: int) -> bool:
    """Say whether the quotes in a tab-separated file are part of its text. Some programs quote cells as in CSV."""
    if any(line.count("\t") != tabs for line in _texts(path, lines_above) if line.strip()):
        return False
    reader = csv.reader(_texts(path, lines_above), delimiter="\t", strict=True)
    line = 1
    joined_lines = None
    try:
        for _ in reader:
            if joined_lines is None and tabs and reader.line_num > line:
                joined_lines = (lines_above + line, lines_above + reader.line_num)
            line = reader.line_num + 1
    except csv.Error:
        return True
    if joined_lines:
        opening, closing = joined_lines
        raise BadInput(
            f'{path}, line {opening} opens a quote (") that line {closing} closes, so those lines may be one '
            "row or a row each. Put quotes around such cells and double their own, or save the rows as JSON Lines."
        )
    return False
