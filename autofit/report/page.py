"""A run as one HTML file that needs no network."""

import json
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from string import Template

from autofit.knobs import Value
from autofit.records.run import Run
from autofit.report import words
from autofit.report.figures import FRAME_HEIGHT, LINE_HEIGHT, MOST_BARS, frontier_chart, knobs_chart, memory_chart
from autofit.report.markup import escaped, fastest_first, tag, trial_table
from autofit.report.rows import Row, ending_text, knob_names, one_line, rows_of, value_order, value_text, workload_text
from autofit.values import format_bytes


def render_page(run: Run, folder: Path) -> str:
    rows = rows_of(run)
    data = {
        # The page cuts the bars down after it has filtered them.
        "charts": {
            "frontier": frontier_chart(run, rows),
            "memory": memory_chart(run, rows, most=None),
            "knobs": knobs_chart(run, rows),
        },
        "sizes": {"mostBars": MOST_BARS, "lineHeight": LINE_HEIGHT, "frameHeight": FRAME_HEIGHT},
        "filters": _filters(rows),
    }
    environment = run.environment
    device = {"device": environment.device, "name": environment.device_name}
    device = {card.name: card.source for card in run.cards} or device
    return Template(_asset("page.html")).substitute(
        model=escaped(run.workload.model),
        workload=escaped(workload_text(run)),
        cards="".join(f"<div>{tag('small', a)}{tag('b', b)}{tag('span', c)}</div>" for a, b, c in _cards(run, rows)),
        table=trial_table(fastest_first(rows)),
        legend=escaped(words.LEGEND),
        ending_title="The plan" if run.cards else "The winner" if run.best else "No confirmed winner",
        ending=escaped(ending_text(run, folder)),
        environment=_definitions(device | environment.versions | environment.settings),
        left_out=_bullets(run.left_out or ["The run records nothing as left out."]),
        # With no `<` in it, nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


def _asset(name: str) -> str:
    return (files("autofit.report") / name).read_text(encoding="utf-8")


def _cards(run: Run, rows: list[Row]) -> list[tuple[str, str, str]]:
    budget = format_bytes(run.budget_bytes)
    fitted, unbeaten = sum(row.stands for row in rows), sum(row.on_frontier for row in rows)
    trials = ("Trials", f"{len(rows):,}", f"{fitted:,} fit, {unbeaten:,} on the frontier")
    if run.cards:
        return _plan_cards(run, ("Predictions", *trials[1:]))
    if run.best is None:
        why = "nothing fits" if run.diagnosis else "no trial was confirmed"
        return [("Winner", "none", why), ("Budget", budget, "memory less headroom"), trials]
    best, candidate = run.best, run.best.candidate
    return [
        (
            "Winner",
            f"{words.method_label(candidate)}, batch {words.batch_label(candidate)}",
            f"checkpointing {words.checkpoint_label(candidate)}, {words.other_labels(candidate)}",
        ),
        ("Speed", f"{best.tokens_per_second or 0:,.0f} tokens/s", best.evidence + " and confirmed" * best.confirmed),
        ("Peak memory", format_bytes(best.peak_bytes or 0), f"of a budget of {budget}"),
        trials,
    ]


def _plan_cards(run: Run, counts: tuple[str, str, str]) -> list[tuple[str, str, str]]:
    budget, best = format_bytes(run.budget_bytes), run.best
    if best is None or best.prediction is None:
        return [("Predicted best", "none", "nothing is predicted to fit"), ("Budget", budget, "less headroom"), counts]
    candidate, band = best.candidate, best.prediction
    doubt = ", an uncertain fit" * band.is_uncertain
    return [
        (
            f"Predicted best on {band.card}",
            f"{words.method_label(candidate)}, batch {words.batch_label(candidate)}",
            f"checkpointing {words.checkpoint_label(candidate)}, {words.other_labels(candidate)}",
        ),
        ("Predicted speed", f"~{best.tokens_per_second or 0:,.0f} tokens/s", f"±{band.speed_band:.0%}, not measured"),
        ("Predicted need", f"~{format_bytes(best.needed_bytes or 0)}", f"±{band.memory_band:.0%}, of {budget}{doubt}"),
        counts,
    ]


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
        numbers: dict[str, list[int]] = {
            one_line(value_text(value)): [] for value in sorted({v for v in values if v is not None}, key=value_order)
        }
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                numbers.setdefault(one_line(value_text(value)), []).append(row.number)
        if len(numbers) > 1 or name in ("method", "outcome"):
            filters.append({"name": one_line(name), "options": list(numbers.items())})
    return filters


def _definitions(facts: Mapping[str, str]) -> str:
    return "".join(tag("dt", name) + tag("dd", value) for name, value in facts.items() if value)


def _bullets(lines: Iterable[str]) -> str:
    return "".join(tag("li", line) for line in lines)
