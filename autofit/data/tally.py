"""What tokenizing did to the rows, so that nothing is lost without a word."""

import dataclasses
from collections.abc import Collection
from typing import Any

from autofit.data.fields import Fields, is_filled

_MOST_COLUMNS = 32


@dataclasses.dataclass
class Tally:
    shape: str = ""
    truncated_rows: int = 0
    truncated_tokens: int = 0
    estimated_rows: int = 0
    unlabelled_rows: int = 0
    used_tokenizer: int = 0
    """Counts the chunks that did."""
    unread_columns: set[str] = dataclasses.field(default_factory=set)
    rewritten: set[str] = dataclasses.field(default_factory=set)

    def note_row(self, shape: str, fields: Fields, needed: Collection[str], optional: Collection[str]) -> None:
        self.shape = self.shape or shape
        if len(fields) > len(needed) and len(self.unread_columns) < _MOST_COLUMNS:
            others = fields.keys() - needed - self.unread_columns
            self.unread_columns.update(name for name in others if name not in optional and is_filled(fields[name]))

    def note_lost(self, counted_tokens: int, estimated_tokens: int) -> None:
        if counted_tokens or estimated_tokens:
            self.truncated_rows += 1
            self.truncated_tokens += counted_tokens + estimated_tokens
            self.estimated_rows += estimated_tokens > 0

    def add(self, other: "Tally") -> None:
        self.shape = self.shape or other.shape
        self.unread_columns |= other.unread_columns
        self.rewritten |= other.rewritten
        for name, count in vars(other).items():
            if isinstance(count, int):
                setattr(self, name, getattr(self, name) + count)

    def facts(self) -> dict[str, Any]:
        """Fields of DataFacts."""
        names = {"unread_columns": sorted(self.unread_columns)[:_MOST_COLUMNS], "rewritten": sorted(self.rewritten)}
        return {name: value for name, value in vars(self).items() if name != "used_tokenizer"} | names
