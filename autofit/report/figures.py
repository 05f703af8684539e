"""The three views of a run, by name, and the two that explain the first: memory, and knobs."""

from collections.abc import Callable

from autofit.records.ranking import TIE, speed
from autofit.records.run import Run
from autofit.records.trial import Breakdown
from autofit.report import drawing
from autofit.report.drawing import GREY, Spec
from autofit.report.effects import KnobEffect, knob_effects
from autofit.report.rows import Row
from autofit.report.speed_chart import speed_chart
from autofit.values import format_bytes

MOST_BARS = 14
LINE_HEIGHT, FRAME_HEIGHT = 24, 170
"""In pixels: a chart with a line for each of its labels grows with them."""
_PART_COLOURS = ("#27336b", "#5a67b8", "#a9b1e3", "#e8825a", "#f6c9a8", "#b4b9c4", "#7d8494")
_LONGEST_LABEL = 48
_LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "traceorder": "normal"}


def memory_chart(run: Run, rows: list[Row], most: int | None = MOST_BARS) -> Spec:
    """The winner first, then the frontiers, then the rest from the fastest down."""
    unit, unit_name = drawing.memory_unit(run)
    shown = sorted(
        (row for row in rows if row.trial.breakdown),
        key=lambda row: (not row.is_winner, not row.on_frontier, not row.on_method_frontier, -speed(row.trial)),
    )[:most]
    labels = [
        _label(f"{'★ ' * row.is_winner}#{row.number} {' '.join(filter(None, [row.card, *row.labels[:3]]))}")
        for row in shown
    ]
    parts = [(row.trial.breakdown or Breakdown()).parts() for row in shown]
    opacity = [0.45 if row.is_predicted and not run.cards else 1 for row in shown]
    traces = []
    for name, colour in zip(Breakdown().parts(), _PART_COLOURS, strict=True):
        if any(sizes := [each[name] for each in parts]):
            texts = (
                f"<b>{name}: {format_bytes(size)}</b><br>trial {row.number}, {row.trial.evidence}"
                for row, size in zip(shown, sizes, strict=True)
            )
            bars = {"type": "bar", "orientation": "h", "name": name, "x": [size / unit for size in sizes], "y": labels}
            traces.append(bars | {"marker": {"color": colour, "opacity": opacity}} | drawing.hover(texts, shown))
    line, label = drawing.budget_marks(run.budget_bytes / unit, run.budget_bytes)
    has_one_budget = len(run.cards) < 2
    largest = max([run.budget_bytes, *(sum(each.values()) for each in parts)])
    layout = drawing.layout(
        "What holds the memory" + " (predicted)" * bool(run.cards),
        height=_height(len(shown)),
        barmode="stack",
        xaxis=drawing.axis(unit_name, range=[0, 1.02 * largest / unit]),
        yaxis=_label_axis(visible=bool(shown)),
        legend=_LEGEND_BELOW,
        shapes=[line] * has_one_budget,
        annotations=[label] * has_one_budget if shown else [drawing.notice("No trial has a breakdown of its memory.")],
    )
    return {"data": traces, "layout": layout}


def knobs_chart(run: Run, rows: list[Row]) -> Spec:
    """A line for each change, with a point for each pair of trials that shows it."""
    unit, unit_name = drawing.memory_unit(run)
    effects = knob_effects(rows)
    labels = [_label("{}: {} → {}".format(effect.knob, *effect.values)) for effect in effects]
    points = {
        "type": "scatter",
        "mode": "markers",
        "y": labels,
        "marker": {
            "size": 9,
            "opacity": 0.8,
            "color": [drawing.method_colour(effect.after.candidate.method) for effect in effects],
            "symbol": ["diamond-open" if effect.after.is_predicted else "circle" for effect in effects],
        },
        **drawing.hover(map(_effect_text, effects, labels), (e.before for e in effects), (e.after for e in effects)),
    }
    traces = [
        points | {"name": "speed", "x": [round(100 * (effect.speed_ratio - 1), 2) for effect in effects]},
        points | {"name": "memory", "x": [round(e.memory_change_bytes / unit, 3) for e in effects], "xaxis": "x2"},
    ]
    from_zero = {"zeroline": True, "zerolinecolor": GREY, "rangemode": "tozero", "visible": bool(effects)}
    tie = {"type": "rect", "x0": -100 * TIE, "x1": 100 * TIE, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    layout = drawing.layout(
        "What one knob changes" + " (predicted)" * bool(run.cards),
        height=_height(len(set(labels))),
        xaxis=drawing.axis("speed (grey: a tie)", domain=[0, 0.47], ticksuffix="%", **from_zero),
        xaxis2=drawing.axis(f"memory ({unit_name})", domain=[0.53, 1], anchor="y", **from_zero),
        yaxis=_label_axis(visible=bool(effects)),
        showlegend=False,
        shapes=[tie | {"fillcolor": drawing.GRID, "line": {"width": 0}}] if effects else [],
        annotations=[] if effects else [drawing.notice("No two trials that fitted differ in one knob alone.")],
    )
    return {"data": traces, "layout": layout}


def _effect_text(effect: KnobEffect, label: str) -> str:
    change, along = effect.memory_change_bytes, effect.brought_along
    return (
        f"<b>{label}</b>{f'<br>with {drawing.plain(along)}' if along else ''}<br>"
        f"speed {effect.speed_ratio - 1:+.0%}, memory {'+' * (change >= 0)}{format_bytes(change)}<br>"
        f"trial {effect.before.number} → {effect.after.number}, {effect.after.trial.evidence}"
    )


def _label(text: str) -> str:
    return drawing.plain(text if len(text) <= _LONGEST_LABEL else text[:_LONGEST_LABEL] + "…")


def _label_axis(*, visible: bool) -> Spec:
    return drawing.axis(type="category", autorange="reversed", dtick=1, ticklabelstandoff=6, visible=visible)


def _height(lines: int) -> int:
    return FRAME_HEIGHT + LINE_HEIGHT * max(lines, 3)


View = Callable[[Run, list[Row]], Spec]
VIEWS: dict[str, View] = {"frontier": speed_chart, "memory": memory_chart, "knobs": knobs_chart}
