"""A run as one HTML file that needs no network."""

import json
from collections import defaultdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template

from autofit.records.run import Run
from autofit.report.accounts.run import run_account
from autofit.report.charts import drawing
from autofit.report.charts.memory import MOST_BARS, memory_chart
from autofit.report.charts.views import VIEWS
from autofit.report.html.account import render_html
from autofit.report.html.escaping import escaped, tag
from autofit.report.html.step_picture import step_picture
from autofit.report.html.tiles import tiles_html
from autofit.report.html.token_shares import token_shares
from autofit.report.html.trial_table import best_first, table_note, trial_table
from autofit.report.trial_rows import Row, knob_names, rows_of, value_order, value_text
from autofit.report.won_or_lost import OUTCOMES, verdicts
from autofit.report.wording.workload import workload_text
from autofit.safe_text import one_line
from autofit.spec.knobs import Value

_ALWAYS_FILTERED = ("method", "outcome")
"""These have a filter even where every trial has the same value."""


def render_page(run: Run, folder: Path) -> str:
    rows = rows_of(run)
    ordered = best_first(rows)
    # Folding keeps the charts near the top. With no winner, the account is what the reader came for.
    account = render_html(run_account(run, folder), may_fold=run.best is not None)
    return Template(_asset("page.html")).substitute(
        model=escaped(run.workload.model),
        workload=escaped(workload_text(run)),
        tiles=tiles_html(run, rows),
        account_title="The answer" if run.cards or run.best else "Why there is no winner",
        account=account.prose,
        code=f'<section id="code">{account.code}</section>' if account.code else "",
        notes=f'<section id="notes"><h2>Notes</h2>{account.notes}</section>' if account.notes else "",
        shares=token_shares(run),
        step=step_picture(run),
        table_title="Every prediction" if run.cards else "Every trial",
        table=trial_table(run, ordered, verdicts(run, rows)),
        table_note=table_note(ordered),
        environment=_environment(run),
        left_out="".join(tag("li", line) for line in run.left_out or ["The run records nothing as left out."]),
        data=_script_data(run, rows),
        style=_asset("page.css"),
        script=_asset("charts.js") + _asset("page.js"),
        plotly=_plotly(),
    )


def _asset(name: str) -> str:
    return (files("autofit.report.html") / name).read_text(encoding="utf-8")


def _plotly() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _environment(run: Run) -> str:
    environment = run.environment
    if run.cards:
        devices = {card.name: card.source for card in run.cards}
    else:
        devices = {"device": environment.device, "name": environment.device_name}
    facts = devices | environment.versions | environment.settings
    return "".join(tag("dt", name) + tag("dd", value) for name, value in facts.items() if value)


def _script_data(run: Run, rows: list[Row]) -> str:
    """Return the JSON that page.js reads."""
    views = VIEWS | {"memory": partial(memory_chart, most=None)}  # The page cuts the bars down after filtering.
    data = {
        "charts": {name: draw(run, rows) for name, draw in views.items()},
        "mostBars": MOST_BARS,
        "inTheDark": drawing.IN_THE_DARK,
        "filters": _filters(rows),
        "noun": "predictions" if run.cards else "trials",
    }
    # With no `<` in it, nothing in the data can end its script element.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _filters(rows: list[Row]) -> list[dict[str, object]]:
    """Return a filter for the outcome and for each knob that varies: its values, and the trials that have each."""
    columns: dict[str, list[Value | None]] = {
        "method": [row.candidate.method for row in rows],
        "outcome": [OUTCOMES[row.trial.outcome] for row in rows],
        "evidence": [row.trial.evidence for row in rows],
        "card": [row.card or None for row in rows],
    }
    for knob in knob_names(rows):
        if knob not in columns and knob != "accumulation":
            columns[knob] = [row.trial.knobs.get(knob) for row in rows]
    filters: list[dict[str, object]] = []
    for name, values in columns.items():
        having = [(value, row.number) for row, value in zip(rows, values, strict=True) if value is not None]
        if name != "card":  # Cards are in order of size already.
            having.sort(key=lambda pair: value_order(pair[0]))
        numbers_by_value = defaultdict(list)
        for value, number in having:
            numbers_by_value[one_line(value_text(value))].append(number)
        if len(numbers_by_value) > 1 or name in _ALWAYS_FILTERED:
            filters.append({"name": one_line(name), "options": list(numbers_by_value.items())})
    return filters
