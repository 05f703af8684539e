"""A run as one HTML file that needs no network."""

import json
from collections import defaultdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template

from autofit.knobs import Value
from autofit.records.run import Run
from autofit.report import words
from autofit.report.figures import FRAME_HEIGHT, LINE_HEIGHT, MOST_BARS, VIEWS, memory_chart
from autofit.report.markup import escaped, fastest_first, tag, trial_table
from autofit.report.rows import Row, ending_text, knob_names, one_line, rows_of, value_order, value_text, workload_text
from autofit.values import format_bytes


def render_page(run: Run, folder: Path) -> str:
    rows = rows_of(run)
    views = VIEWS | {"memory": partial(memory_chart, most=None)}  # The page cuts the bars down after filtering.
    data = {
        "charts": {name: draw(run, rows) for name, draw in views.items()},
        "sizes": {"mostBars": MOST_BARS, "lineHeight": LINE_HEIGHT, "frameHeight": FRAME_HEIGHT},
        "filters": _filters(rows),
    }
    environment = run.environment
    device = {"device": environment.device, "name": environment.device_name}
    facts = ({card.name: card.source for card in run.cards} or device) | environment.versions | environment.settings
    return Template(_asset("page.html")).substitute(
        model=escaped(run.workload.model),
        workload=escaped(workload_text(run)),
        cards="".join(f"<div>{tag('small', a)}{tag('b', b)}{tag('span', c)}</div>" for a, b, c in _cards(run, rows)),
        table=trial_table(fastest_first(rows)),
        legend=escaped(words.LEGEND),
        ending_title="The plan" if run.cards else "The winner" if run.best else "No confirmed winner",
        ending=escaped(ending_text(run, folder)),
        environment="".join(tag("dt", name) + tag("dd", value) for name, value in facts.items() if value),
        left_out="".join(tag("li", line) for line in run.left_out or ["The run records nothing as left out."]),
        # With no `<` in it, nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _asset(name: str) -> str:
    return (files("autofit.report") / name).read_text(encoding="utf-8")


def _cards(run: Run, rows: list[Row]) -> list[tuple[str, str, str]]:
    budget, best = format_bytes(run.budget_bytes), run.best
    fitted, unbeaten = sum(row.stands for row in rows), sum(row.on_frontier for row in rows)
    title = "Predictions" if run.cards else "Trials"
    counts = (title, f"{len(rows):,}", f"{fitted:,} fit, {unbeaten:,} on the frontier")
    if run.cards and not (best and best.prediction):
        return [("Predicted best", "none", "nothing is predicted to fit"), ("Budget", budget, "less headroom"), counts]
    if best is None:
        why = "nothing fits" if run.diagnosis else "no trial was confirmed"
        return [("Winner", "none", why), ("Budget", budget, "memory less headroom"), counts]
    method, batch, checkpointing, others = words.labels(best.candidate)
    settings = f"{method}, batch {batch}", f"checkpointing {checkpointing}, {others}"
    speed = f"{best.tokens_per_second or 0:,.0f} tokens/s"
    if band := best.prediction:
        margin = f"±{band.memory_band:.0%}, of {budget}" + ", an uncertain fit" * band.is_uncertain
        return [
            (f"Predicted best on {band.card}", *settings),
            ("Predicted speed", f"~{speed}", f"±{band.speed_band:.0%}, not measured"),
            ("Predicted need", f"~{format_bytes(best.needed_bytes or 0)}", margin),
            counts,
        ]
    peak = ("Peak memory", format_bytes(best.peak_bytes or 0), f"of a budget of {budget}")
    return [("Winner", *settings), ("Speed", speed, best.evidence + " and confirmed" * best.confirmed), peak, counts]


def _filters(rows: list[Row]) -> list[dict[str, object]]:
    """For the outcome and each knob that varies: its values, and the trials that have each."""
    columns: dict[str, list[Value | None]] = {
        "method": [row.candidate.method for row in rows],
        "outcome": [str(row.trial.outcome) for row in rows],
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
        for value, number in sorted(having, key=lambda pair: value_order(pair[0])):
            numbers[one_line(value_text(value))].append(number)
        if len(numbers) > 1 or name in ("method", "outcome"):
            filters.append({"name": one_line(name), "options": list(numbers.items())})
    return filters
