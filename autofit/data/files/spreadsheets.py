"""Rows from an Excel workbook."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from autofit.data.examples.fields import FormattedCell
from autofit.data.files.headers import MOST_LINES_TO_THE_HEADER, has_a_layout, header_among, rows_under_header
from autofit.data.files.lines import Records
from autofit.errors import BadInput

MAX_UNPACKED_BYTES = 2**30
"""The largest workbook that is read, since all its texts are held at once."""
_SHOWN_AS_STORED = ("General", "@")


def workbook_rows(path: Path, setting: Collection[str], sheet_name: str | None) -> Records:
    try:
        with contextlib.closing(_open(path)) as workbook:
            lines = _from_the_header(path, _sheet(path, workbook, setting, sheet_name), setting)
            yield from rows_under_header(_as_wide_as_the_first(lines), setting)
    except BadInput:
        raise
    except Exception as error:  # The zip, the XML, or any part of the workbook may be wrong.
        raise OSError(f"{type(error).__name__}: {str(error)[:200]}") from None


def _open(path: Path) -> Any:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise BadInput(f"{path} unpacks to over 1 GiB. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions, which hold no rows.
        return openpyxl.load_workbook(path, read_only=True, data_only=True)


def _from_the_header(path: Path, sheet: Any, setting: Collection[str]) -> Records:
    lines = _lines(path, sheet)
    first = list(itertools.islice(lines, MOST_LINES_TO_THE_HEADER))
    header_at = header_among([cells for _, cells in first], setting)
    return itertools.chain(first[header_at:], lines)


def _sheet(path: Path, workbook: Any, setting: Collection[str], name: str | None) -> Any:
    """Return the sheet that is named, or else the only one with rows. The others may be notes."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets if next(_lines(path, sheet), None)}
    if name in sheets:
        return sheets[name]
    if name is None and len(sheets) <= 1:
        return next(iter(sheets.values()), workbook.worksheets[0])
    with_rows = []
    for sheet in sheets.values():
        _, header = next(_from_the_header(path, sheet, setting))
        if has_a_layout(header, setting):
            with_rows.append(sheet)
    if name is None and len(with_rows) == 1:
        return with_rows[0]
    problem = "has several sheets" if name is None else f"has no rows in a sheet named {name}"
    raise BadInput(f"{path} {problem}. Use subset={' or '.join(sheets)}, or save that sheet as a file of its own.")


def _lines(path: Path, sheet: Any) -> Records:
    """Yield the cells of each line that has any."""
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        values = [_value(cell) for cell in cells]
        while values and values[-1] == "":
            values.pop()
        if values:
            yield f"{path}, row {number}", values


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None or cell.data_type == "e":  # A formula's error, such as #DIV/0!, is no value.
        return ""
    if cell.data_type != "n" or cell.number_format in _SHOWN_AS_STORED:
        return value
    return value if cell.number_format == "0" and isinstance(value, int) else FormattedCell(value)


def _as_wide_as_the_first(lines: Records) -> Records:
    """Pad each line to the header's width, since a sheet stores no empty cells at the end of a line."""
    width = 0
    for place, cells in lines:
        width = width or len(cells)
        if len(cells) > width:
            raise BadInput(f"{place} has a value beyond the last column that is named. Name its column, or delete it.")
        yield place, cells + [""] * (width - len(cells))
