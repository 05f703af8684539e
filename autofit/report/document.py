"""A document: what an account of a run says, before `terminal/text.py` or `html/account.py` lays it out.

All of its text is plain, and may come from a saved run. Each renderer escapes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Paragraph:
    text: str
    hangs: bool = False
    """Whether a terminal indents the lines after the first."""


@dataclass(frozen=True)
class Inset:
    """An indented paragraph, which belongs to the block above it."""

    text: str


@dataclass(frozen=True)
class Item:
    text: str
    detail: str = ""
    """Shown under the text."""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Item]


@dataclass(frozen=True)
class Lines:
    """A list of paths, settings or error messages. Each stays on one line, unless the screen is too narrow."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Definitions:
    """Short names, each with a sentence beside it."""

    entries: Sequence[tuple[str, str]]
    name_width: int
    """The column at which a terminal starts the sentences."""


@dataclass(frozen=True, kw_only=True)
class Table:
    rows: Sequence[Sequence[str]]
    heading: Sequence[str] = ()
    text_columns: int = 1
    """How many columns, from the first, are aligned left. The rest hold figures."""
    least_widths: Sequence[int] = ()
    """The fewest characters that a terminal gives each column."""
    legend: str = ""

    def filled_columns(self) -> list[int]:
        """Return the indices of the columns to show: those with something under their heading."""
        return [index for index, cells in enumerate(zip(*self.rows, strict=True)) if any(cells)]


@dataclass(frozen=True)
class Notes:
    texts: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Command:
    """A shell command to paste."""

    title: str
    line: str


@dataclass(frozen=True, kw_only=True)
class Code:
    """Python to paste. It is never wrapped."""

    title: str
    """Only the page shows it."""
    source: str


Block = Paragraph | Inset | Bullets | Lines | Definitions | Table | Notes | Command | Code
Section = list[Block]
"""Blocks that belong together, with no gap between them. An empty section is not shown."""
Document = list[Section]
