"""A saved run in the terminal."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from autofit.records.ranking import is_sure_fit
from autofit.records.run import Run
from autofit.report.accounts.ending import ending_text
from autofit.report.terminal.text import paragraph
from autofit.report.trial_rows import Row, rows_of, workload_text
from autofit.report.wording.settings import LEGEND
from autofit.safe_text import one_line, printable
from autofit.values import format_bytes

_WIDEST_CELL = 13
_NARROWEST_SETTINGS = 16
_NARROWEST_BESIDE = 40
_REASON_LINES = 3
_LEFT_ALIGNED = ("", "method", "batch", "checkpointed")


def print_run(run: Run, folder: Path, console: Console) -> None:
    """The lines are laid out here: rich's own table takes over a second for a thousand rows."""
    rows, width = rows_of(run), console.width
    text = Text()
    text.append(_wrapped(run.workload.model, width), "bold")
    budget = f", budget {format_bytes(run.budget_bytes)}" * (len(run.cards) < 2)
    text.append(_wrapped(workload_text(run) + budget, width) + "\n")
    if rows:
        for lines, style in _table(rows, width):
            text.append(lines, style)
        text.append("\n")
    text.append(ending_text(run, folder, lambda prose: _folded(prose, width)))
    console.print(text, soft_wrap=True)


def _table(rows: list[Row], width: int) -> Iterator[tuple[str, str]]:
    shows_needed = any(row.trial.needed_bytes != row.trial.peak_bytes for row in rows)
    header = ["", "#", "method", "batch", "checkpointed", *["needed"] * shows_needed, "peak", "tokens/s"]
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
        return start + _wrapped(settings, width, indent).lstrip()

    best = "plan's pick" if rows[0].card else "winner"
    legend = f"*: the {best}. +: on the frontier, where no other trial is both smaller and faster."
    legend += " ~: predicted." * any(row.is_predicted for row in rows)
    legend += " needed: the peak, less the blocks that torch keeps for reuse." * shows_needed
    yield _wrapped(f"{legend} {LEGEND}", width), "dim"
    yield lay_out(header, "settings"), "bold"
    card = ""
    for row, cells in zip(rows, body, strict=True):
        if row.card != card:
            card = row.card
            yield _wrapped(f"on {card}:", width), "bold"
        style = "bold green" if row.is_winner else "cyan" if row.on_frontier else "" if row.stands else "yellow"
        remark = " (confirmed)" * row.trial.confirmed + " (uncertain)" * (row.stands and not is_sure_fit(row.trial))
        yield lay_out(cells, row.labels[-1] + remark), style
        if not row.stands:
            why = f"{row.outcome}: {row.trial.reason}" if row.trial.reason else row.outcome
            yield _wrapped(why, width, indent=widths[0] + widths[1] + 2, most_lines=_REASON_LINES), "dim"


def _cells(row: Row, shows_needed: bool) -> list[str]:
    trial, about = row.trial, "~" * row.is_predicted
    sizes = [*[trial.needed_bytes] * shows_needed, trial.peak_bytes]
    cells = [
        "*" * row.is_winner + "+" * row.on_frontier,
        str(row.number),
        *row.labels[:-1],
        *("-" if size is None else about + format_bytes(size) for size in sizes),
        f"{about}{trial.tokens_per_second:,.0f}" if trial.tokens_per_second else "-",
    ]
    return [cell if cell_len(cell) <= _WIDEST_CELL else chop_cells(cell, _WIDEST_CELL - 2)[0] + ".." for cell in cells]


def _folded(prose: str, width: int) -> str:
    """At spaces only. A command, with its continuations, stays as it is."""

    def folded(line: str) -> str:
        stays = len(line) <= width or "\\\n" in line or line.startswith("  autofit ")
        return line if stays else paragraph(line, following=" " * 8, width=width)

    return "\n".join(map(folded, re.split(r"(?<!\\)\n", printable(prose))))


def _wrapped(text: str, width: int, indent: int = 0, most_lines: int | None = None) -> str:
    text, room = one_line(text), max(width - indent, _NARROWEST_SETTINGS)
    if cell_len(text) <= room:
        return f"{' ' * indent}{text}\n"
    lines = textwrap.wrap(text, room, max_lines=most_lines, placeholder=" ...", break_on_hyphens=False)
    # textwrap counts characters, and some take two cells.
    return "".join(f"{' ' * indent}{part}\n" for line in lines for part in chop_cells(line, room))
