"""Keeping an answer to one screen, by leaving out its last notes."""

from collections.abc import Callable, Sequence

from autofit.report.document import Document
from autofit.report.terminal.text import render_text

MOST_LINES = 24


def in_one_screen(notes: Sequence[str], document_with: Callable[[Sequence[str], int], Document]) -> str:
    """Render an answer with as many notes as fit. `document_with` gets those, and how many were left out."""
    for shown in reversed(range(len(notes) + 1)):
        text = render_text(document_with(notes[:shown], len(notes) - shown))
        if len(text.splitlines()) <= MOST_LINES:
            break
    return text
