"""Speed against memory: every trial, the frontier, the winner and the budget. For a plan, speed on each card."""

import math
import textwrap
from collections import defaultdict

from autofit.knobs import METHODS
from autofit.records.ranking import is_sure_fit, speed
from autofit.records.run import Run
from autofit.report import drawing, words
from autofit.report.drawing import GOLD, GREY, INK, RED, Spec
from autofit.report.rows import Row, one_line
from autofit.values import format_bytes

_HOVER_WIDTH = 64
_STRIP_START = 0.9
_FAILURE_SYMBOLS = {
    "oom": "x",
    "over_budget": "triangle-right",
    "unsupported": "square-open",
    "timeout": "hourglass",
    "crashed": "bowtie",
}


def speed_chart(run: Run, rows: list[Row]) -> Spec:
    if len(run.cards) > 1:
        return _cards_chart(run, rows)
    unit, unit_name = drawing.memory_unit(run)
    placed = sorted((row for row in rows if row.has_figures), key=lambda row: row.trial.needed_bytes or 0)
    unplaced = [row for row in rows if not row.has_figures]
    budget = run.budget_bytes / unit

    traces = [*_frontier_lines(placed, unit, budget), *_method_points(placed, unit)]
    if winners := [row for row in placed if row.is_winner]:
        symbol = "star-open" if winners[0].is_predicted else "star"
        marker = {"symbol": symbol, "size": 20, "color": GOLD, "line": {"color": INK, "width": 1.2}}
        traces.append(_points(winners, unit) | {"name": "best" if run.cards else "winner", "marker": marker})
    traces += _strip_points(unplaced)

    sizes = [budget, *((row.trial.needed_bytes or 0) / unit for row in placed)]
    margin = 0.05 * (max(sizes) - min(sizes) or budget)
    line, label = drawing.budget_marks(budget, run.budget_bytes)
    layout = drawing.layout(
        f"Speed against memory: {drawing.plain(run.workload.model)}"
        + "".join(f", predicted for {drawing.plain(card.name)}" for card in run.cards),
        height=460,
        # Fixed ranges, so that hiding points does not move the others.
        xaxis=drawing.axis(
            f"memory needed ({unit_name})",
            range=[min(sizes) - margin if placed else 0, max(sizes) + margin / 2],
            domain=[0, _STRIP_START - 0.01 if unplaced else 1],
        ),
        yaxis=drawing.axis("tokens per second", range=[0, 1.1 * max((speed(row.trial) for row in placed), default=1)]),
        showlegend=True,
        shapes=[line],
        annotations=[label] if placed else [label, drawing.notice("No trial has both a speed and a peak.")],
    )
    if unplaced:
        _add_strip(layout)
    return {"data": traces, "layout": layout}


def _cards_chart(run: Run, rows: list[Row]) -> Spec:
    """Speeds on different cards are no trade against memory, so the cards take the place of that axis."""
    labels = {one_line(c.name): f"{drawing.plain(c.name)}<br>{format_bytes(c.budget_bytes)}" for c in run.cards}
    fitting = [row for row in rows if row.stands and row.has_figures and row.card in labels]
    traces = []
    for method in METHODS:
        if own := [row for row in fitting if row.candidate.method == method]:
            band = own[0].trial.prediction.speed_band if own[0].trial.prediction else 0
            opacity = [0.9 if is_sure_fit(row.trial) else 0.35 for row in own]
            bars = {
                "x": [labels[row.card] for row in own],
                "y": [speed(row.trial) for row in own],
                "error_y": {"type": "percent", "value": 100 * band, "color": GREY, "thickness": 1, "width": 0},
                "marker": {"color": drawing.method_colour(method), "opacity": opacity},
            }
            traces.append({"type": "bar", "name": method} | bars | _hover(own))
    order = {"type": "category", "categoryorder": "array", "categoryarray": list(labels.values())}
    layout = drawing.layout(
        f"Predicted speed on each card: {drawing.plain(run.workload.model)}",
        height=460,
        barmode="group",
        xaxis=drawing.axis(
            "card and budget (no bar: does not fit; pale: uncertain)", range=[-0.5, len(labels) - 0.5], **order
        ),
        yaxis=drawing.axis("tokens per second, predicted", rangemode="tozero"),
        showlegend=True,
        annotations=[] if traces else [drawing.notice("Nothing is predicted to fit.")],
    )
    return {"data": traces, "layout": layout}


def _points(rows: list[Row], unit: int) -> Spec:
    return {"type": "scatter", "mode": "markers", **_places(rows, unit), **_hover(rows)}


def _places(rows: list[Row], unit: int) -> Spec:
    return {"x": [(row.trial.needed_bytes or 0) / unit for row in rows], "y": [speed(row.trial) for row in rows]}


def _hover(rows: list[Row]) -> Spec:
    return drawing.hover(map(_hover_text, rows), rows)


def _hover_text(row: Row) -> str:
    trial = row.trial
    best = ", the best prediction" if row.card else ", the winner"
    role = best if row.is_winner else ", on the frontier" * row.on_frontier
    figures = [f"{trial.tokens_per_second:,.0f} tokens/s"] if trial.tokens_per_second else []
    if trial.peak_bytes is not None:
        figures.append(f"peak {format_bytes(trial.peak_bytes)}")
    if trial.needed_bytes is not None and trial.needed_bytes != trial.peak_bytes:
        figures.append(f"needs {format_bytes(trial.needed_bytes)}")
    evidence = f"{trial.evidence} for {row.card}" if row.card else trial.evidence
    lines = [f"{', '.join(figures)} ({evidence})"] if figures else []
    lines += textwrap.wrap(trial.reason or "", _HOVER_WIDTH, max_lines=4)
    settings = [words.settings_text({knob: value}) for knob, value in trial.knobs.items()]
    lines += [" ".join(settings[start : start + 3]) for start in range(0, len(settings), 3)]
    return "<br>".join([f"<b>Trial {row.number}{role}: {drawing.plain(row.outcome)}</b>", *map(drawing.plain, lines)])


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
    whole = steps | places | {"name": "frontier", "line": line, "fill": "tozeroy", "fillcolor": "rgba(0,70,160,.04)"}
    traces = []
    by_method = defaultdict(list)
    for row in rows:
        if row.on_method_frontier:
            by_method[row.candidate.method].append(row)
    for method, own in by_method.items() if len(by_method) > 1 else ():
        line = {"shape": "hv", "color": drawing.method_colour(method), "width": 1.2, "dash": "dot"}
        name = drawing.plain(method)
        group = {"name": f"{name} frontier", "legendgroup": name, "showlegend": False}
        traces.append(steps | _places(own, unit) | group | {"line": line, "customdata": [[row.number] for row in own]})
    return [*traces, whole]


def _method_points(rows: list[Row], unit: int) -> list[Spec]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.candidate.method, row.is_predicted, row.stands].append(row)
    traces = []
    for (method, is_predicted, stands), own in sorted(groups.items(), key=lambda group: group[0]):
        name, colour = drawing.plain(method), drawing.method_colour(method)
        remarks = ["predicted"] * is_predicted + ["does not fit"] * (not stands)
        marker = {
            "symbol": ("diamond" if is_predicted and stands else "circle" if stands else "x") + "-open" * is_predicted,
            "color": colour,
            "size": [12 if row.on_frontier else 9 for row in own],
            "opacity": [1 if row.on_method_frontier else 0.55 for row in own],
            "line": {"color": "white", "width": 1.5 if is_predicted else 1},
        }
        traces.append(_points(own, unit) | {"name": ", ".join([name, *remarks]), "legendgroup": name, "marker": marker})
    return traces


def _strip_points(rows: list[Row]) -> list[Spec]:
    """Trials with no figures are stacked in a grid beside the chart, where position means nothing."""
    columns = max(3, math.ceil(math.sqrt(len(rows) / 4)))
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
        name = outcome.replace("_", " ") + ", predicted" * is_predicted
        place = {"x": x, "y": y, "xaxis": "x2", "yaxis": "y2"}
        traces.append({"type": "scatter", "mode": "markers", "name": name, "marker": marker, **place, **_hover(own)})
    return traces


def _add_strip(layout: Spec) -> None:
    hidden = {"visible": False, "fixedrange": True, "range": [0, 1]}
    layout["xaxis2"] = hidden | {"domain": [_STRIP_START, 1], "anchor": "y2"}
    layout["yaxis2"] = hidden | {"anchor": "x2"}
    paper = {"xref": "paper", "yref": "paper"}
    area = {"x0": _STRIP_START, "x1": 1, "y0": 0, "y1": 1, "fillcolor": "rgba(200,55,45,.06)", "line": {"width": 0}}
    layout["shapes"].append({"type": "rect", **paper, **area})
    label = {"text": "no speed measured", "showarrow": False, "font": {"color": GREY, "size": 11}}
    place = {"x": (_STRIP_START + 1) / 2, "xanchor": "center", "y": 1, "yanchor": "bottom"}
    layout["annotations"].append(paper | place | label)
