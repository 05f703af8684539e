"""Text that is wrapped for a terminal."""

import textwrap
from collections.abc import Iterable, Mapping

from autofit.records.trial import Breakdown
from autofit.values import format_bytes

WIDTH = 80


def explained_lines(pairs: Iterable[tuple[str, str]], indent: str = "  ") -> list[str]:
    lines = (f"{label}: {meaning}" if meaning else label for label, meaning in pairs)
    return [paragraph(line, indent, f"{indent}  ") for line in lines]


def paragraph(text: str, indent: str = "", following: str = "", width: int = WIDTH) -> str:
    """Broken at spaces only, so that paths and settings stay whole."""
    wrapper = textwrap.TextWrapper(width, indent, following or indent, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


def note_lines(texts: Iterable[str]) -> list[str]:
    return [paragraph(f"Note: {text}", following="  ") for text in texts]


def breakdown_lines(breakdown: Breakdown, more: Mapping[str, int] = {}) -> list[str]:
    return [f"  {part:<16}{format_bytes(size):>10}" for part, size in {**breakdown.parts(), **more}.items() if size]
