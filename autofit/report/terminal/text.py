"""A document as text for a terminal."""

import re
import textwrap
from typing import assert_never

from autofit import shell_text
from autofit.report.document import (
    Block,
    Bullets,
    Code,
    Command,
    Definitions,
    Document,
    Inset,
    Item,
    Lines,
    Notes,
    Paragraph,
    Table,
)
from autofit.safe_text import printable

WIDTH = 80
_INDENT = "  "
_IN_BACKTICKS = re.compile(r"`[^`\n]+`")
_UNBREAKABLE_SPACE = "\0"
"""Stands for a space while text is wrapped. Printable text never holds it."""


def paragraph(text: str, *, indent: str = "", later_indent: str = "", width: int = WIDTH) -> str:
    """Return the text, printable and wrapped at spaces. Paths, settings and commands in backticks stay whole."""
    joined = _IN_BACKTICKS.sub(lambda match: match[0].replace(" ", _UNBREAKABLE_SPACE), printable(text))
    wrapped = textwrap.fill(
        joined,
        width,
        initial_indent=indent,
        subsequent_indent=later_indent or indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
    return wrapped.replace(_UNBREAKABLE_SPACE, " ")


def render_text(document: Document, screen_width: int | None = None) -> str:
    """Return the document with no control characters. On a screen of known width, only code and commands exceed it."""
    renderer = _Renderer(screen_width)
    sections = []
    for section in document:
        lines = [line for block in section for line in renderer.lines_of(block)]
        if lines:
            sections.append("\n".join(lines))
    return printable("\n\n".join(sections))


class _Renderer:
    def __init__(self, screen_width: int | None) -> None:
        self._screen_width = screen_width
        self._prose_width = min(screen_width or WIDTH, WIDTH)

    def lines_of(self, block: Block) -> list[str]:
        match block:
            case Paragraph():
                return [self._wrapped(block.text, later_indent=_INDENT if block.hangs else "")]
            case Inset():
                return [self._wrapped(block.text, indent=_INDENT)]
            case Bullets():
                return [self._item(item) for item in block.items]
            case Lines():
                return [self._within_screen(_INDENT + line) for line in block.lines]
            case Definitions():
                margin = " " * block.name_width
                return [
                    self._wrapped(name.ljust(len(margin)) + text, later_indent=margin) for name, text in block.entries
                ]
            case Table():
                return [self._within_screen(line) for line in _table_lines(block)]
            case Notes():
                return [self._wrapped(f"Note: {text}", later_indent=_INDENT) for text in block.texts]
            case Command():
                return [self._wrapped(f"{block.title}:"), shell_text.continued(block.line, width=WIDTH, indent=_INDENT)]
            case Code():
                return [block.source]
            case _:
                assert_never(block)

    def _item(self, item: Item) -> str:
        text = self._wrapped(item.text, indent=_INDENT, later_indent=2 * _INDENT)
        if item.detail:
            text += "\n" + self._wrapped(item.detail, indent=3 * _INDENT)
        return text

    def _wrapped(self, text: str, *, indent: str = "", later_indent: str = "") -> str:
        return paragraph(text, indent=indent, later_indent=later_indent, width=self._prose_width)

    def _within_screen(self, line: str) -> str:
        if self._screen_width is None or len(line) <= self._screen_width:
            return line
        return paragraph(line, later_indent=4 * _INDENT, width=self._screen_width)


def _table_lines(table: Table) -> list[str]:
    rows = [table.heading, *table.rows] if table.heading else table.rows
    columns = []
    for index in table.filled_columns():
        cells = [row[index] for row in rows]
        width = max(map(len, cells))
        if table.least_widths:
            width = max(width, table.least_widths[index])
        align = str.ljust if index < table.text_columns else str.rjust
        columns.append([align(cell, width) for cell in cells])
    lines = [(_INDENT + "  ".join(row)).rstrip() for row in zip(*columns, strict=True)]
    if table.legend:
        lines.append(f"{_INDENT}({table.legend})")
    return lines
