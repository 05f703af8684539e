"""What one knob changes: a line for each change, with a point for each pair of trials that shows it."""

from collections import defaultdict

from autofit.records.ranking import TIE, screens_standing, tie_width
from autofit.records.run import Run
from autofit.report.charts import drawing
from autofit.report.charts.drawing import GREY, GRID, Spec
from autofit.report.knob_effects import KnobEffect, knob_effects
from autofit.report.trial_rows import Row
from autofit.values import format_bytes


def knobs_chart(run: Run, rows: list[Row]) -> Spec:
    """Return two panels, of speed and of memory, that share their lines."""
    unit = drawing.memory_unit(run)
    effects = knob_effects(rows)
    by_method = defaultdict(list)
    for effect in effects:
        by_method[effect.after.candidate.method].append(effect)
    traces = []
    for method in sorted(by_method):
        traces += _method_traces(method, by_method[method], unit.size)

    tie_percent = 100 * (TIE if run.cards else tie_width(screens_standing(run.trials)))
    speed_range = _range_of([-tie_percent, tie_percent, *map(_percent_faster, effects)])
    memory_range = _range_of([0, *(effect.memory_change_bytes / unit.size for effect in effects)])
    around_zero = {
        "zeroline": True,
        "zerolinecolor": GREY,
        "visible": bool(effects),
        "fixedrange": True,
        "tickangle": 0,
        "nticks": 5,
    }
    labels = [_change_label(effect) for effect in effects]
    evidence = drawing.evidence_of([effect.after for effect in effects] or rows)
    band = f"The grey band is a tie, within {tie_percent:.0f}%."
    layout = drawing.layout(
        f"What one knob changes ({drawing.speed_evidence(evidence)})",
        f"A point is a pair of trials that differ in that knob alone. {band}",
        height=drawing.height_of(len(set(labels))),
        xaxis=drawing.axis("change in speed", domain=[0, 0.46], ticksuffix="%", range=speed_range, **around_zero),
        xaxis2=drawing.axis(
            f"in memory ({unit.name})", domain=[0.54, 1], anchor="y", range=memory_range, **around_zero
        ),
        yaxis=drawing.label_axis(labels),
        shapes=[_tie_band(tie_percent)] if effects else [],
        annotations=[] if effects else [drawing.notice("No two trials that fitted differ in one knob alone.")],
    )
    return {"data": traces, "layout": layout}


def _method_traces(method: str, effects: list[KnobEffect], unit_bytes: int) -> list[Spec]:
    """Return a method's points in the panel of speed, and the same in the panel of memory."""
    symbols = ["diamond-open" if effect.after.is_predicted else "circle" for effect in effects]
    pairs = [[effect.before.number, effect.after.number] for effect in effects]
    points = {
        "type": "scatter",
        "mode": "markers",
        "name": drawing.method_name(method),
        "legendgroup": drawing.method_name(method),
        "y": [_change_label(effect) for effect in effects],
        "marker": {"size": 9, "opacity": 0.85, "color": drawing.method_colour(method), "symbol": symbols},
        **drawing.hover(map(_hover_text, effects), pairs),
    }
    speeds = [round(_percent_faster(effect), 2) for effect in effects]
    sizes = [round(effect.memory_change_bytes / unit_bytes, 3) for effect in effects]
    return [points | {"x": speeds}, points | {"x": sizes, "xaxis": "x2", "showlegend": False}]


def _percent_faster(effect: KnobEffect) -> float:
    return 100 * (effect.speed_ratio - 1)


def _range_of(values: list[float]) -> list[float]:
    margin = 0.08 * (max(values) - min(values) or 1)
    return [min(values) - margin, max(values) + margin]


def _tie_band(percent: float) -> Spec:
    look = {"layer": "below", "fillcolor": GRID, "line": {"width": 0}}
    return {"type": "rect", **drawing.whole_height(-percent, percent), **look}


def _change_label(effect: KnobEffect) -> str:
    before, after = effect.values
    return drawing.short_label(f"{effect.knob}: {before} → {after}")


def _hover_text(effect: KnobEffect) -> str:
    lines = [f"<b>{_change_label(effect)}</b>"]
    if effect.brought_along:
        lines.append(f"with {drawing.plain(effect.brought_along)}")
    sign = "+" if effect.memory_change_bytes >= 0 else ""
    lines.append(f"speed {effect.speed_ratio - 1:+.0%}, memory {sign}{format_bytes(effect.memory_change_bytes)}")
    source = f"trial {effect.before.number} → {effect.after.number}"
    if effect.after.is_predicted:
        source += ", predicted"
    if effect.after.card:
        source += f" for {drawing.plain(effect.after.card)}"
    return "<br>".join([*lines, source])
