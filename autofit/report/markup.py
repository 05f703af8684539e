"""Pieces of HTML, for the report and for Jupyter. Text from a run goes through `escaped`, without exception."""

import html
from collections.abc import Iterable

from autofit.records.run import Run
from autofit.report import words
from autofit.report.plan_text import plan_text
from autofit.report.rows import Row, printable, rows_of, workload_text
from autofit.report.summary import no_winner_text
from autofit.values import format_bytes

_MOST_NOTEBOOK_ROWS = 12
_HEADINGS = ("#", "", "method", "batch", "ckpt", "settings", "tokens/s", "needed", "peak", "outcome")


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def tag(name: str, text: object) -> str:
    return f"<{name}>{escaped(text)}</{name}>"


def fastest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (not row.is_winner, not row.stands, -(row.trial.tokens_per_second or 0)))


def trial_table(rows: Iterable[Row]) -> str:
    head = "".join(tag("th", heading) for heading in _HEADINGS)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(map(_table_row, rows))}</tbody></table>"


def _table_row(row: Row) -> str:
    trial = row.trial
    role = ("best" if row.is_predicted else "winner") if row.is_winner else "frontier" if row.on_frontier else ""
    predicted = f" (predicted for {row.card})" if row.card else " (predicted)"
    cells = (
        *row.labels,
        f"{trial.tokens_per_second:,.0f}" if trial.tokens_per_second else "",
        *("" if size is None else format_bytes(size) for size in (trial.needed_bytes, trial.peak_bytes)),
        row.outcome + predicted * row.is_predicted + (f": {trial.reason}" if trial.reason else ""),
    )
    classes = " ".join(
        filter(None, ["winner" if row.is_winner else role, "failed" * (not row.stands), "predicted" * row.is_predicted])
    )
    return (
        f'<tr data-trial="{row.number}" class="{classes}"><td>{row.number}</td><td>{role and tag("b", role)}</td>'
        f"{''.join(tag('td', cell) for cell in cells)}</tr>"
    )


def notebook_view(run: Run) -> str:
    """The winner and the frontier. It brings no style of its own, so it follows the notebook's theme."""
    if run.cards:
        return f'<div class="tex2jax_ignore mathjax_ignore">{tag("pre", plan_text(run))}</div>'
    rows = rows_of(run)
    parts = [f"<p>{tag('b', run.workload.model)}: {escaped(workload_text(run))}</p>"]
    if run.best:
        figures = f"{words.figures_text(run.best)} of {format_bytes(run.budget_bytes)}. "
        parts.append(f"<p><b>Winner:</b> {escaped(figures + words.change_text(run.best, run.workload))}</p>")
    else:
        parts.append(tag("pre", no_winner_text(run)) if run.diagnosis else tag("p", "No confirmed winner."))
    notable = [row for row in rows if row.is_winner or row.on_frontier] or rows
    if shown := fastest_first(notable)[:_MOST_NOTEBOOK_ROWS]:
        parts.append(trial_table(shown))
        parts.append(tag("p", f"{len(shown)} of {len(rows)} trials; to_pandas() has them all. {words.LEGEND}"))
    # The classes keep MathJax away from dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
