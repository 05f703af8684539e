"""What reading and tokenizing did to the rows, so that nothing is lost without a word."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from autofit.data.examples.divisions import Divisions
from autofit.data.examples.fields import Fields, is_filled
from autofit.data.examples.layouts import Layout, value_at

_MOST_COLUMNS = 32
_COUNTS = ("truncated_rows", "truncated_tokens", "estimated_rows", "unlabelled_rows", "unchosen_rows")


@dataclasses.dataclass
class Tally:
    shape: str = ""
    truncated_rows: int = 0
    truncated_tokens: int = 0
    estimated_rows: int = 0
    unlabelled_rows: int = 0
    unchosen_rows: int = 0
    used_tokenizer: int = 0
    """The number of chunks that needed the tokenizer."""
    columns: dict[str, None] = dataclasses.field(default_factory=dict)
    """Each `part:column` that was read, in order."""
    unread_columns: set[str] = dataclasses.field(default_factory=set)
    rewritten: set[str] = dataclasses.field(default_factory=set)
    divisions: Divisions = dataclasses.field(default_factory=Divisions)

    def note_row(self, layout: Layout, fields: Fields, unread: Iterable[str]) -> None:
        self.shape = self.shape or layout.shape
        for part, columns in layout.parts.items():
            for column in columns:
                item = f"{part}:{column}"
                if item not in self.columns and is_filled(value_at(fields, column)):
                    self.columns[item] = None
        self.note_unread(unread)

    def note_unread(self, names: Iterable[str]) -> None:
        if len(self.unread_columns) < _MOST_COLUMNS:
            self.unread_columns.update(names)

    def note_lost(self, counted_tokens: int, estimated_tokens: int) -> None:
        if counted_tokens or estimated_tokens:
            self.truncated_rows += 1
            self.truncated_tokens += counted_tokens + estimated_tokens
        if estimated_tokens:
            self.estimated_rows += 1

    def add(self, other: "Tally") -> None:
        self.shape = self.shape or other.shape
        self.columns |= other.columns
        self.note_unread(other.unread_columns)
        self.rewritten |= other.rewritten
        self.divisions.add(other.divisions)
        for name in (*_COUNTS, "used_tokenizer"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def facts(self) -> dict[str, Any]:
        """Return the fields of DataFacts that the tally gives."""
        return {
            "shape": self.shape,
            "columns": list(self.columns),
            "unread_columns": sorted(self.unread_columns)[:_MOST_COLUMNS],
            "rewritten": sorted(self.rewritten),
            **{name: getattr(self, name) for name in _COUNTS},
        }
