"""Speed against memory: every trial, the frontier, the winner and the budget."""

import math
from collections import defaultdict

from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.charts import drawing
from autofit.report.charts.drawing import GOLD, GREY, INK, PAPER, RED, Spec
from autofit.report.charts.tooltips import Tooltips, error_bars
from autofit.report.trial_rows import Row
from autofit.report.won_or_lost import OUTCOMES

_STRIP_START = 0.9
"""Trials with no figures lie in a strip at the right, from this share of the chart's width."""
_FAILURE_SYMBOLS = {
    "oom": "x",
    "over_budget": "triangle-right",
    "unsupported": "square-open",
    "timeout": "hourglass",
    "crashed": "bowtie",
}


def speed_chart(run: Run, rows: list[Row]) -> Spec:
    shown = [row for row in rows if not row.confirmed_as]  # Beside its confirmation, a screen would look like a rival.
    placed = sorted(filter(_has_a_place, shown), key=lambda row: row.trial.needed_bytes or 0)
    unplaced = [row for row in shown if not _has_a_place(row)]
    traces = _Traces(run, rows)
    data = [
        *traces.method_frontiers(placed),
        *traces.overall_frontier(placed),
        *traces.rivals(placed),
        *traces.winner(placed),
        *traces.strip(unplaced),
    ]
    layout = _layout(run, placed, evidence=drawing.evidence_of(rows), has_strip=bool(unplaced))
    return {"data": data, "layout": layout}


def _has_a_place(row: Row) -> bool:
    """Return whether it goes on the axes.

    A predicted misfit may need many times the budget, and a failure's rough timing compares with no other speed.
    Either would stretch an axis.
    """
    if not row.has_figures:
        return False
    return row.trial.fits or not (row.is_predicted or row.trial.provisional)


def _legend_name(name: str, is_predicted: bool) -> str:
    return f"{name}, predicted" if is_predicted else name


class _Traces:
    """Makes the chart's traces. Each method takes rows from the least memory up."""

    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._unit_bytes = drawing.memory_unit(run).size
        self._budget = run.budget_bytes / self._unit_bytes
        self._tooltips = Tooltips(run, rows)

    def method_frontiers(self, rows: list[Row]) -> list[Spec]:
        by_method = defaultdict(list)
        for row in rows:
            if row.on_method_frontier:
                by_method[row.candidate.method].append(row)
        if len(by_method) < 2:
            return []  # It would be the overall frontier again.
        traces = []
        for method, own in by_method.items():
            name = drawing.method_name(method)
            trace = self._steps(own, color=drawing.method_colour(method), width=1.2, dash="dot")
            trace["name"] = f"{name} frontier"
            trace["legendgroup"] = _legend_name(name, own[0].is_predicted)
            trace["showlegend"] = False
            trace["customdata"] = [[row.number] for row in own]
            traces.append(trace)
        return traces

    def overall_frontier(self, rows: list[Row]) -> list[Spec]:
        frontier = [row for row in rows if row.on_frontier]
        if not frontier:
            return []
        dash = "dash" if any(row.is_predicted for row in frontier) else "solid"
        trace = self._steps(frontier, color=INK, width=1.6, dash=dash)
        # The last step reaches to the budget.
        trace["x"].append(max(self._budget, trace["x"][-1]))
        trace["y"].append(trace["y"][-1])
        return [trace | {"name": "frontier", "fill": "tozeroy", "fillcolor": "rgba(60,130,220,.06)"}]

    def rivals(self, rows: list[Row]) -> list[Spec]:
        """Return each method's points but the winner's, and then those that were ruled out."""
        groups = defaultdict(list)
        for row in rows:
            if row.stands and not (row.is_winner or row.is_winners_own):
                groups[row.candidate.method, row.is_predicted].append(row)
        traces = []
        for method, is_predicted in sorted(groups):
            own = groups[method, is_predicted]
            name = _legend_name(drawing.method_name(method), is_predicted)
            marker = {
                "symbol": "diamond-open" if is_predicted else "circle",
                "color": drawing.method_colour(method),
                "size": [12 if row.on_frontier else 9 for row in own],
                "opacity": [1 if row.on_method_frontier else 0.65 for row in own],
                "line": {"color": PAPER, "width": 1.5 if is_predicted else 1},
            }
            traces.append(self._points(own, name, marker) | {"legendgroup": name})
        # These are in no method's group, because the legend hides a group whole.
        if failed := [row for row in rows if not row.stands]:
            cross = {"symbol": "x", "size": 8, "color": GREY, "opacity": 0.8}
            traces.append(self._points(failed, "ran, but ruled out", cross))
        return traces

    def winner(self, rows: list[Row]) -> list[Spec]:
        traces = []
        if winners := [row for row in rows if row.is_winner]:
            if winners[0].is_predicted:
                star = {"symbol": "star-open", "size": 20, "color": GOLD, "line": {"width": 2}}
                traces.append(self._points(winners, "predicted best", star) | {"error_y": error_bars(winners)})
            else:
                star = {"symbol": "star", "size": 20, "color": GOLD, "line": {"color": INK, "width": 1.2}}
                traces.append(self._points(winners, "winner", star))
        if fixed := [row for row in rows if row.is_winners_own]:
            star = {"symbol": "star-open", "size": 14, "color": GOLD, "line": {"width": 1.5}}
            traces.append(self._points(fixed, "winner, with fixed micro-batches", star))
        return traces

    def strip(self, rows: list[Row]) -> list[Spec]:
        """Stack the trials that have no figures in a grid, by outcome. A place in it means nothing."""
        columns = max(2, math.ceil(math.sqrt(len(rows) / 4)))
        lines = max(14, math.ceil(len(rows) / columns))
        groups = defaultdict(list)
        x_of = {}
        y_of = {}
        for index, row in enumerate(sorted(rows, key=lambda row: (row.trial.outcome, row.is_predicted))):
            groups[row.trial.outcome, row.is_predicted].append(row)
            line, column = divmod(index, columns)
            x_of[row.number] = (column + 0.5) / columns
            y_of[row.number] = (line + 0.5) / lines
        traces = []
        for (outcome, is_predicted), own in groups.items():
            marker = _failure_marker(own[0].trial, size=9 if columns < 7 else 5)
            trace = self._points(own, _legend_name(OUTCOMES[outcome], is_predicted), marker)
            trace |= {"x": [x_of[row.number] for row in own], "xaxis": "x2"}
            trace |= {"y": [y_of[row.number] for row in own], "yaxis": "y2"}
            traces.append(trace)
        return traces

    def _points(self, rows: list[Row], name: str, marker: Spec) -> Spec:
        points = {"type": "scatter", "mode": "markers", "name": name, "marker": marker, "cliponaxis": False}
        return points | self._places(rows) | self._tooltips.hover(rows)

    def _steps(self, rows: list[Row], **line: object) -> Spec:
        """Return a line in steps: between two trials, the most that is known to be on offer is the smaller's speed."""
        steps = {"type": "scatter", "mode": "lines", "hoverinfo": "skip", "line": {"shape": "hv", **line}}
        return steps | self._places(rows)

    def _places(self, rows: list[Row]) -> Spec:
        return {
            "x": [(row.trial.needed_bytes or 0) / self._unit_bytes for row in rows],
            "y": [speed(row.trial) for row in rows],
        }


def _failure_marker(trial: Trial, *, size: int) -> Spec:
    symbol = _FAILURE_SYMBOLS.get(trial.outcome, "circle")
    if trial.evidence == "predicted":
        symbol = symbol.removesuffix("-open") + "-open"
    return {"symbol": symbol, "color": RED if trial.ran_out else GREY, "size": size}


def _layout(run: Run, placed: list[Row], *, evidence: str, has_strip: bool) -> Spec:
    """Return the layout. Its ranges are fixed, so that hiding points does not move the others."""
    unit = drawing.memory_unit(run)
    needs = [row.trial.needed_bytes or 0 for row in placed]
    budget = drawing.budget_marks(run, max(needs, default=0))
    sizes = [size / unit.size for size in needs]
    if budget.lines:
        sizes.append(run.budget_bytes / unit.size)
    margin = 0.05 * (max(sizes) - min(sizes) or max(sizes))
    memory_axis = drawing.axis(
        f"memory needed ({unit.name}), {evidence}",
        range=[min(sizes) - margin if placed else 0, max(sizes) + margin],
        domain=[0, _STRIP_START - 0.01 if has_strip else 1],
    )
    annotations = [budget.label]
    if not placed:
        annotations.append(drawing.notice("No trial fitted, or none has a speed to draw."))
    speeds = drawing.speed_evidence(evidence)
    source = f"{speeds} for {drawing.plain(run.cards[0].name)}" if run.cards else speeds
    layout = drawing.layout(
        f"Speed against memory ({source})",
        f"{drawing.plain(run.workload.model)}. The frontier joins the trials that no other beats on both.",
        height=500,
        xaxis=memory_axis,
        yaxis=drawing.axis(f"tokens per second, {speeds}", range=[0, 1.1 * _top_speed(placed)], visible=bool(placed)),
        shapes=budget.lines,
        annotations=annotations,
    )
    if has_strip:
        _add_strip(layout, "does not fit" if run.cards else "failed, or not timed")
    return layout


def _top_speed(rows: list[Row]) -> float:
    """Return the highest speed that is drawn, counting the error bar of a predicted winner."""
    top = max((speed(row.trial) for row in rows), default=1)
    for row in rows:
        if row.is_winner and row.is_predicted:
            top = max(top, speed(row.trial) + error_bars([row])["array"][0])
    return top


def _add_strip(layout: Spec, title: str) -> None:
    hidden = {"visible": False, "fixedrange": True, "range": [0, 1]}
    layout["xaxis2"] = hidden | {"domain": [_STRIP_START, 1], "anchor": "y2"}
    layout["yaxis2"] = hidden | {"anchor": "x2"}
    area = {"type": "rect", "xref": "paper", **drawing.whole_height(_STRIP_START, 1)}
    layout["shapes"].append(area | {"fillcolor": "rgba(200,55,45,.08)", "line": {"width": 0}})
    label = {"text": title, "showarrow": False, "font": {"color": GREY, "size": 11}, "textangle": -90}
    across = {"xref": "paper", "x": (_STRIP_START + 1) / 2, "xanchor": "center"}
    layout["annotations"].append(label | across | {"yref": "paper", "y": 0.98, "yanchor": "top"})
