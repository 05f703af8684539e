"""From a table's cells to its rows: which line names the columns, and which lines are not rows."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from autofit.data.examples.fields import MISSING_MARKS, MISSING_WORDS, OPTIONAL_COLUMNS, MissingMark, number_in
from autofit.data.examples.layouts import EXAMPLE_LAYOUTS, PAIR_LAYOUTS, Layouts
from autofit.data.examples.unread import reads_like_text
from autofit.data.files.lines import Records
from autofit.errors import BadInput
from autofit.spec.columns import plain_name

MOST_LINES_TO_THE_HEADER = 20
"""Blank lines do not count."""
_TOTAL = re.compile(r"\s*((grand|sub) ?)?(totals?|sum)( rows| count)?\s*:?\s*(\d+( \w+)?)?\s*", re.IGNORECASE)
_AMOUNT = re.compile(r"[\s\d.,%$\u20ac\u00a3+-]*|=.*")


def header_among(lines: Sequence[Sequence[Any]], setting: Collection[str]) -> int:
    """Return which of a table's first lines, given as cells, names the columns. Those above it are a title.

    It is the first that has the columns of a known layout or of `columns`, or else the first that has several cells.
    """
    known = _known_layouts(setting)
    names = [[plain_name(cell) for cell in cells if not _is_blank(cell)] for cells in lines]
    for at, of_line in enumerate(names):
        for layouts in known:
            layout = layouts.of(_as_row(of_line))
            if layout and (len(layout.needed) > 1 or _may_be_a_header(of_line, names[:at])):
                return at
    return next((at for at, of_line in enumerate(names) if len(of_line) > 1), 0)


def _may_be_a_header(cells: list[str], lines_above: list[list[str]]) -> bool:
    """Judge a line in which one cell names a column. A row's cell can say "text" too."""
    if any(reads_like_text(cell) or cell.endswith("?") or number_in(cell) is not None for cell in cells):
        return not lines_above
    return not any(len(above) >= max(len(cells), 2) and all(map(str.isidentifier, above)) for above in lines_above)


def rows_under_header(lines: Records, setting: Collection[str]) -> Records:
    """Turn lists of cells into rows. The first list that is not blank is the header."""
    lines = ((place, cells) for place, cells in lines if not all(map(_is_blank, cells)))
    place, header = next(lines, ("", []))
    columns = _columns([str(cell) for cell in header], place, setting)
    totals = None
    for place, cells in lines:
        if len(header) > 1 and cells == header:  # Files that were joined repeat it.
            continue
        if totals:  # It was not the last, so it is a row.
            yield totals
        row = {name: _value(cell, marks) for cell, (name, marks) in zip(cells, columns, strict=False)}
        if _is_totals(cells):
            totals = (place, row)
        else:
            totals = None
            yield place, row
    if totals:
        raise BadInput(f"{totals[0]} looks like a spreadsheet's totals. Delete it, or move it up if it is a row.")


def _columns(names: list[str], place: str, setting: Collection[str]) -> list[tuple[str, frozenset[str]]]:
    """Return each column's name, and the words for no value in it. "None" can be an answer, but is no system prompt."""
    counts = collections.Counter(name for name in names if name.strip())
    if twice := [name for name, count in counts.items() if count > 1]:
        raise BadInput(f"{place} has two columns named {twice[0]}. Keep one.")
    is_a_row = any(" " in name.strip() and name.rstrip().endswith((".", "?", "!")) for name in names)
    if is_a_row and not setting and not has_a_layout(names, setting):
        raise BadInput(
            f"{place} does not look like a header: {', '.join(names)[:200]}. Put the columns' names above the rows, "
            "such as prompt,completion. If these are their names, say which to learn with columns=."
        )
    columns = []
    for number, name in enumerate(names, start=1):
        marks = MISSING_WORDS if plain_name(name) in OPTIONAL_COLUMNS else MISSING_MARKS
        columns.append((name if name.strip() else f"column {number}", marks))
    return columns


def has_a_layout(header: Sequence[Any], setting: Collection[str]) -> bool:
    return any(layouts.of(_as_row(header)) for layouts in _known_layouts(setting))


def _known_layouts(setting: Collection[str]) -> list[Layouts]:
    """A header is found in the same place whatever shape of row is wanted, so all of them count."""
    return [Layouts(setting, EXAMPLE_LAYOUTS), Layouts(setting, PAIR_LAYOUTS)]


def _as_row(names: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(map(plain_name, names), "filled")


def _value(cell: Any, marks: frozenset[str]) -> Any:
    if not (isinstance(cell, str) and cell in marks):
        return cell
    mark = MissingMark()
    mark.written = cell
    return mark


def _is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _is_totals(cells: Sequence[Any]) -> bool:
    """Say whether a line is a word such as Total, with nothing but amounts beside it."""
    words: Iterator[Any] = (cell for cell in cells if number_in(cell) is None and not _AMOUNT.fullmatch(str(cell)))
    return bool(_TOTAL.fullmatch(str(next(words, "")))) and next(words, None) is None
