"""What `autofit show` prints: a table of a saved run's trials, and how the run ended."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from autofit.records.ranking import is_sure_fit
from autofit.records.run import Run
from autofit.report.terminal.ending import ending_text
from autofit.report.trial_rows import Row, rows_of
from autofit.report.wording.quantities import marked
from autofit.report.wording.settings import LEGEND, labels
from autofit.report.wording.workload import workload_text
from autofit.safe_text import one_line
from autofit.values import format_bytes

_WIDEST_CELL = 13
_NARROWEST_TEXT = 16
_NARROWEST_BESIDE = 40
"""With less room than this beside the columns, a trial's settings go on a line of their own."""
_REASON_LINES = 3
_LEFT_ALIGNED = ("", "method", "batch", "checkpointed")


def print_run(run: Run, folder: Path, console: Console) -> None:
    width = console.width
    about = workload_text(run)
    if len(run.cards) < 2:
        about += f", budget {format_bytes(run.budget_bytes)}"
    text = Text()
    text.append(_wrapped(run.workload.model, width), "bold")
    text.append(_wrapped(about, width) + "\n")
    if rows := rows_of(run):
        for lines, style in _table(rows, width):
            text.append(lines, style)
        text.append("\n")
    text.append(ending_text(run, folder, screen_width=width))
    console.print(text, soft_wrap=True)


def _table(rows: list[Row], width: int) -> Iterator[tuple[str, str]]:
    """Yield the table's text, piece by piece, with each piece's style. rich's own table is slow for many rows."""
    shows_needed = any(row.trial.needed_bytes != row.trial.peak_bytes for row in rows)
    memory = ["needed", "peak"] if shows_needed else ["peak"]
    header = ["", "#", "method", "batch", "checkpointed", *memory, "tokens/s"]
    body = [_cells(row, shows_needed) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)]

    def lay_out(cells: list[str], settings: str) -> str:
        padded = []
        for name, cell, size in zip(header, cells, widths, strict=True):
            padding = " " * (size - cell_len(cell))
            padded.append(cell + padding if name in _LEFT_ALIGNED else padding + cell)
        start = " ".join(padded) + "  "
        indent = cell_len(start)
        if width - indent < _NARROWEST_BESIDE:
            return start.rstrip() + "\n" + _wrapped(settings, width, indent=6)
        return start + _wrapped(settings, width, indent=indent).lstrip()

    yield _wrapped(_legend(rows, shows_needed), width), "dim"
    yield lay_out(header, "settings"), "bold"
    card = ""
    for row, cells in zip(rows, body, strict=True):
        if row.card != card:
            card = row.card
            yield _wrapped(f"on {card}:", width), "bold"
        yield lay_out(cells, _settings(row)), _style(row)
        if not row.stands:
            why = f"{row.outcome}: {row.trial.reason}" if row.trial.reason else row.outcome
            under_the_method = widths[0] + widths[1] + 2
            yield _wrapped(why, width, indent=under_the_method, most_lines=_REASON_LINES), "dim"


def _legend(rows: list[Row], shows_needed: bool) -> str:
    best = "plan's pick" if rows[0].card else "winner"
    sentences = [f"*: the {best}.", "+: on the frontier, where no other trial is both smaller and faster."]
    if any(row.is_predicted for row in rows):
        sentences.append("~: predicted.")
    if shows_needed:
        sentences.append("needed: allocated memory, without what torch only reserves.")
    return " ".join([*sentences, LEGEND])


def _cells(row: Row, shows_needed: bool) -> list[str]:
    trial = row.trial
    marks = "*" if row.is_winner else ""
    if row.on_frontier:
        marks += "+"
    named = labels(row.candidate)
    cells = [marks, str(row.number), *map(one_line, (named.method, named.batch, named.checkpointing))]
    sizes = [trial.needed_bytes, trial.peak_bytes] if shows_needed else [trial.peak_bytes]
    for size in sizes:
        cells.append("-" if size is None else marked(format_bytes(size), trial.evidence))
    cells.append(marked(f"{trial.tokens_per_second:,.0f}", trial.evidence) if trial.tokens_per_second else "-")
    return [_shortened(cell) for cell in cells]


def _shortened(cell: str) -> str:
    if cell_len(cell) <= _WIDEST_CELL:
        return cell
    return chop_cells(cell, _WIDEST_CELL - 2)[0] + ".."


def _settings(row: Row) -> str:
    text = labels(row.candidate).others
    if row.trial.confirmed:
        text += " (confirmed)"
    if row.stands and not is_sure_fit(row.trial):
        text += " (uncertain)"
    return text


def _style(row: Row) -> str:
    if row.is_winner:
        return "bold green"
    if row.on_frontier:
        return "cyan"
    return "" if row.stands else "yellow"


def _wrapped(text: str, width: int, *, indent: int = 0, most_lines: int | None = None) -> str:
    """Return whole lines that never exceed the width, even if a word must be cut."""
    text = one_line(text)
    margin = " " * indent
    room = max(width - indent, _NARROWEST_TEXT)
    if cell_len(text) <= room:
        return f"{margin}{text}\n"
    lines = textwrap.wrap(text, room, max_lines=most_lines, placeholder=" ...", break_on_hyphens=False)
    # textwrap counts characters, and some take two cells.
    return "".join(f"{margin}{part}\n" for line in lines for part in chop_cells(line, room))
