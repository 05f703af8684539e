"""A run as one HTML file that needs no network."""

import json
from collections import defaultdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template

from autofit.records.run import Run
from autofit.report.charts import drawing
from autofit.report.charts.views import MOST_BARS, VIEWS, memory_chart
from autofit.report.html.account import account_of
from autofit.report.html.escaping import escaped, tag
from autofit.report.html.step_picture import step_picture
from autofit.report.html.tiles import tiles
from autofit.report.html.trial_table import best_first, trial_table
from autofit.report.trial_rows import Row, knob_names, rows_of, value_order, value_text, workload_text
from autofit.report.wording.won_or_lost import OUTCOMES, verdicts
from autofit.safe_text import one_line
from autofit.spec.knobs import Value


def render_page(run: Run, folder: Path) -> str:
    rows = rows_of(run)
    ordered = best_first(rows)
    views = VIEWS | {"memory": partial(memory_chart, most=None)}  # The page cuts the bars down after filtering.
    data = {
        "charts": {name: draw(run, rows) for name, draw in views.items()},
        "mostBars": MOST_BARS,
        "inTheDark": drawing.IN_THE_DARK,
        "filters": _filters(rows),
        "noun": "predictions" if run.cards else "trials",
    }
    environment = run.environment
    device = {"device": environment.device, "name": environment.device_name}
    facts = ({card.name: card.source for card in run.cards} or device) | environment.versions | environment.settings
    account, code, notes = account_of(run, folder)
    return Template(_asset("page.html")).substitute(
        model=escaped(run.workload.model),
        workload=escaped(workload_text(run)),
        tiles="".join(f"<div>{tag('small', a)}{tag('b', b)}{tag('span', c)}</div>" for a, b, c in tiles(run, rows)),
        account_title="The answer" if run.cards or run.best else "Why there is no winner",
        account=account,
        code=code and f'<section id="code">{code}</section>',
        notes=notes and f'<section id="notes"><h2>Notes</h2><ul>{notes}</ul></section>',
        step=step_picture(run),
        table_title="Every prediction" if run.cards else "Every trial",
        table=trial_table(ordered, verdicts(run, rows)),
        table_note=_table_note(ordered),
        environment="".join(tag("dt", name) + tag("dd", value) for name, value in facts.items() if value),
        left_out="".join(tag("li", line) for line in run.left_out or ["The run records nothing as left out."]),
        # With no `<` in it, nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=_asset("charts.js") + _asset("page.js"),
        plotly=_plotly(),
    )


def _asset(name: str) -> str:
    return (files("autofit.report.html") / name).read_text(encoding="utf-8")


def _plotly() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _table_note(rows: list[Row]) -> str:
    trials, cards = [row.trial for row in rows], {row.card for row in rows}
    notes = {
        f"Settings in grey are those of #{rows[0].number if rows else 0} too.": len(rows) > 1,
        "~ marks a figure that was predicted or worked out, not measured.": any(
            row.is_predicted or row.trial.run_seconds for row in rows
        ),
        "The range beside a speed is from a machine with a slow CPU to one with a fast CPU.": any(
            trial.speed_range for trial in trials
        ),
        "± is the spread of repeated timings.": any(trial.speed_spread is not None for trial in trials),
        "No other trial is both smaller and faster than one on the frontier.": len(cards) < 2
        and any(row.on_frontier for row in rows),
        "A trial needs what its tensors hold. Its peak adds the allocator's reserve, and any padded step.": any(
            trial.needed_bytes != trial.peak_bytes for trial in trials
        ),
    }
    return " ".join(note for note, applies in notes.items() if applies)


def _filters(rows: list[Row]) -> list[dict[str, object]]:
    """For the outcome and each knob that varies: its values, and the trials that have each."""
    columns: dict[str, list[Value | None]] = {
        "method": [row.candidate.method for row in rows],
        "outcome": [OUTCOMES[row.trial.outcome] for row in rows],
        "evidence": [row.trial.evidence for row in rows],
        "card": [row.card or None for row in rows],
    }
    for knob in knob_names(rows):
        if knob not in (*columns, "accumulation"):
            columns[knob] = [row.trial.knobs.get(knob) for row in rows]
    filters: list[dict[str, object]] = []
    for name, values in columns.items():
        numbers = defaultdict(list)
        having = [(value, row.number) for row, value in zip(rows, values, strict=True) if value is not None]
        if name != "card":  # Those are in order of size already.
            having.sort(key=lambda pair: value_order(pair[0]))
        for value, number in having:
            numbers[one_line(value_text(value))].append(number)
        if len(numbers) > 1 or name in ("method", "outcome"):
            filters.append({"name": one_line(name), "options": list(numbers.items())})
    return filters
