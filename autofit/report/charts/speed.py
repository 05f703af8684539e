"""Speed against memory: every trial, the frontier, the winner and the budget."""

import math
from collections import defaultdict

from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.report.charts import drawing
from autofit.report.charts.drawing import GOLD, GREY, INK, PAPER, RED, Spec
from autofit.report.charts.tooltips import Tooltips, error_bars
from autofit.report.trial_rows import Row
from autofit.report.wording.won_or_lost import OUTCOMES

_STRIP_START = 0.9
_FAILURE_SYMBOLS = {
    "oom": "x",
    "over_budget": "triangle-right",
    "unsupported": "square-open",
    "timeout": "hourglass",
    "crashed": "bowtie",
}


def speed_chart(run: Run, rows: list[Row]) -> Spec:
    unit, unit_name = drawing.memory_unit(run)
    tips, budget, evidence = Tooltips(run, rows), run.budget_bytes / unit, drawing.evidence_of(rows)
    rows = [row for row in rows if not row.confirmed_as]  # Beside its confirmation, a screen would look like a rival.
    placed = sorted(filter(_has_a_place, rows), key=lambda row: row.trial.needed_bytes or 0)
    unplaced = [row for row in rows if not _has_a_place(row)]
    top = max((speed(row.trial) for row in placed), default=1)

    traces = [*_frontier_lines(placed, unit, budget), *_method_points(placed, unit, tips)]
    if winners := [row for row in placed if row.is_winner]:
        marker = {"symbol": "star", "size": 20, "color": GOLD, "line": {"color": INK, "width": 1.2}}
        star = _points(winners, unit, tips) | {"name": "winner", "marker": marker}
        if winners[0].is_predicted:
            errors = error_bars(winners)
            top = max(top, speed(winners[0].trial) + errors["array"][0])
            hollow = marker | {"symbol": "star-open", "line": {"width": 2}}
            star |= {"name": "predicted best", "marker": hollow, "error_y": errors}
        traces.append(star)
    if fixed := [row for row in placed if row.is_winners_own]:
        marker = {"symbol": "star-open", "size": 14, "color": GOLD, "line": {"width": 1.5}}
        traces.append(_points(fixed, unit, tips) | {"name": "winner, with a fixed split", "marker": marker})
    traces += _strip_points(unplaced, tips)

    needs = [row.trial.needed_bytes or 0 for row in placed]
    lines, label = drawing.budget_marks(run, max(needs, default=0))
    sizes = [*[budget] * len(lines), *(size / unit for size in needs)]
    margin = 0.05 * (max(sizes) - min(sizes) or max(sizes))
    layout = drawing.layout(
        f"Speed against memory ({evidence}{''.join(f' for {drawing.plain(card.name)}' for card in run.cards)})",
        f"{drawing.plain(run.workload.model)}. The frontier joins the trials that no other beats on both.",
        height=500,
        # Fixed ranges, so that hiding points does not move the others.
        xaxis=drawing.axis(
            f"memory needed ({unit_name}), {evidence}",
            range=[min(sizes) - margin if placed else 0, max(sizes) + margin],
            domain=[0, _STRIP_START - 0.01 if unplaced else 1],
        ),
        yaxis=drawing.axis(f"tokens per second, {evidence}", range=[0, 1.1 * top], visible=bool(placed)),
        shapes=lines,
        annotations=[label] if placed else [label, drawing.notice("No trial fitted, or none has a speed to draw.")],
    )
    if unplaced:
        _add_strip(layout, "does not fit" if run.cards else "no speed measured")
    return {"data": traces, "layout": layout}


def _has_a_place(row: Row) -> bool:
    """A predicted misfit may need many times the budget, which would crowd the fits into a corner."""
    return row.has_figures and (row.trial.fits or not row.is_predicted)


def _points(rows: list[Row], unit: int, tips: Tooltips) -> Spec:
    return {"type": "scatter", "mode": "markers", **_places(rows, unit), **tips(rows)}


def _places(rows: list[Row], unit: int) -> Spec:
    return {"x": [(row.trial.needed_bytes or 0) / unit for row in rows], "y": [speed(row.trial) for row in rows]}


def _frontier_lines(rows: list[Row], unit: int, budget: float) -> list[Spec]:
    """In steps: between two trials, the most that is known to be on offer is the speed of the smaller."""
    overall = [row for row in rows if row.on_frontier]
    if not overall:
        return []
    steps = {"type": "scatter", "mode": "lines", "hoverinfo": "skip"}
    places = _places(overall, unit)
    places = {"x": [*places["x"], max(budget, places["x"][-1])], "y": [*places["y"], places["y"][-1]]}
    dash = "dash" if any(row.is_predicted for row in overall) else "solid"
    line = {"shape": "hv", "color": INK, "width": 1.6, "dash": dash}
    whole = steps | places | {"name": "frontier", "line": line, "fill": "tozeroy", "fillcolor": "rgba(60,130,220,.06)"}
    traces = []
    by_method = defaultdict(list)
    for row in rows:
        if row.on_method_frontier:
            by_method[row.candidate.method].append(row)
    for method, own in by_method.items() if len(by_method) > 1 else ():
        line = {"shape": "hv", "color": drawing.method_colour(method), "width": 1.2, "dash": "dot"}
        name = drawing.method_name(method)
        group = {
            "name": f"{name} frontier",
            "legendgroup": name + ", predicted" * own[0].is_predicted,
            "showlegend": False,
        }
        traces.append(steps | _places(own, unit) | group | {"line": line, "customdata": [[row.number] for row in own]})
    return [*traces, whole]


def _method_points(rows: list[Row], unit: int, tips: Tooltips) -> list[Spec]:
    groups = defaultdict(list)
    for row in rows:
        if row.stands and not (row.is_winner or row.is_winners_own):
            groups[row.candidate.method, row.is_predicted].append(row)
    traces = []
    for (method, is_predicted), own in sorted(groups.items(), key=lambda group: group[0]):
        name = drawing.method_name(method) + ", predicted" * is_predicted
        marker: Spec = {
            "symbol": "diamond-open" if is_predicted else "circle",
            "color": drawing.method_colour(method),
            "size": [12 if row.on_frontier else 9 for row in own],
            "opacity": [1 if row.on_method_frontier else 0.65 for row in own],
            "line": {"color": PAPER, "width": 1.5 if is_predicted else 1},
        }
        traces.append(_points(own, unit, tips) | {"name": name, "legendgroup": name, "marker": marker})
    if failed := [row for row in rows if not row.stands]:  # In no method's group: the legend hides a group whole.
        marker = {"symbol": "x", "size": 8, "color": GREY, "opacity": 0.8}
        traces.append(_points(failed, unit, tips) | {"name": "ran, but ruled out", "marker": marker})
    return traces


def _strip_points(rows: list[Row], tips: Tooltips) -> list[Spec]:
    """Trials with no figures are stacked in a grid beside the chart, where position means nothing."""
    columns = max(2, math.ceil(math.sqrt(len(rows) / 4)))
    lines = max(14, math.ceil(len(rows) / columns))
    groups = defaultdict(list)
    for index, row in enumerate(sorted(rows, key=lambda row: (row.trial.outcome, row.is_predicted))):
        line, column = divmod(index, columns)
        groups[row.trial.outcome, row.is_predicted].append((row, (column + 0.5) / columns, (line + 0.5) / lines))
    traces = []
    for (outcome, is_predicted), members in groups.items():
        own, x, y = map(list, zip(*members, strict=True))
        symbol = _FAILURE_SYMBOLS.get(outcome, "circle")
        marker = {
            "symbol": symbol.removesuffix("-open") + "-open" if is_predicted else symbol,
            "color": RED if own[0].trial.ran_out else GREY,
            "size": 9 if columns < 7 else 5,
        }
        name = OUTCOMES[outcome] + ", predicted" * is_predicted
        place = {"x": x, "y": y, "xaxis": "x2", "yaxis": "y2"}
        traces.append({"type": "scatter", "mode": "markers", "name": name, "marker": marker, **place, **tips(own)})
    return traces


def _add_strip(layout: Spec, title: str) -> None:
    hidden = {"visible": False, "fixedrange": True, "range": [0, 1]}
    layout["xaxis2"] = hidden | {"domain": [_STRIP_START, 1], "anchor": "y2"}
    layout["yaxis2"] = hidden | {"anchor": "x2"}
    paper = {"xref": "paper", "yref": "paper"}
    area = {"x0": _STRIP_START, "x1": 1, "y0": 0, "y1": 1, "fillcolor": "rgba(200,55,45,.08)", "line": {"width": 0}}
    layout["shapes"].append({"type": "rect", **paper, **area})
    label = {"text": title, "showarrow": False, "font": {"color": GREY, "size": 11}}
    place = {"x": (_STRIP_START + 1) / 2, "xanchor": "center", "y": 0.98, "yanchor": "top", "textangle": -90}
    layout["annotations"].append(paper | place | label)
