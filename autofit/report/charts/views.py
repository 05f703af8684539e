"""The three views of a run, by name, and the two that explain the first: memory, and knobs."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from autofit.records.ranking import TIE, screens_standing, speed, tie_width
from autofit.records.run import Run
from autofit.records.trial import Breakdown
from autofit.report.charts import drawing
from autofit.report.charts.cards import cards_chart
from autofit.report.charts.drawing import GREY, Spec
from autofit.report.charts.speed import speed_chart
from autofit.report.charts.tooltips import tooltip
from autofit.report.knob_effects import KnobEffect, knob_effects
from autofit.report.trial_rows import Row, label_of
from autofit.spec.knobs import Candidate
from autofit.values import format_bytes

MOST_BARS = 14
_PART_COLOURS = (drawing.NAVY, "#6f7cd0", "#b4bbe8", "#e8825a", "#f6c9a8", "#b4b9c4", "#7d8494")
_LONGEST_LABEL = 110


class _Bar(NamedTuple):
    title: str
    settings: str
    parts: dict[str, int]
    evidence: str
    numbers: list[int]
    """Of the trials that it stands for."""

    @property
    def label(self) -> str:
        """With the method, the batch and the checkpointing. The tooltip has the rest."""
        return _label(f"{self.title} {', '.join(self.settings.split(', ')[:3])}")


def memory_chart(run: Run, rows: list[Row], most: int | None = MOST_BARS) -> Spec:
    unit, unit_name = drawing.memory_unit(run)
    every = _bars(run, rows)
    bars = every[:most]
    labels, traces = [bar.label for bar in bars], []
    for name, colour in zip(Breakdown().parts(), _PART_COLOURS, strict=True):
        if any(sizes := [bar.parts[name] for bar in bars]):
            places = {"x": [size / unit for size in sizes], "y": labels, "orientation": "h", "width": 0.36}
            hover = {"hovertext": [_part_text(bar, name) for bar in bars], "customdata": [bar.numbers for bar in bars]}
            traces.append(
                {"type": "bar", "name": name, "marker": {"color": colour}, "hoverinfo": "text"} | places | hover
            )
    lines, label = drawing.budget_marks(run, max((sum(bar.parts.values()) for bar in bars), default=0))
    has_one_budget = len(run.cards) < 2
    evidence = " and ".join(sorted({bar.evidence for bar in bars})) or run.evidence
    order = f"the {'best' if run.cards else 'winner'} first, then "
    order += "the frontiers" if has_one_budget else "the fits from the smallest card up"
    cut = f" The first {len(bars)} of {len(every)} are shown." * (len(bars) < len(every))
    layout = drawing.layout(
        f"What holds the memory ({evidence})",
        f"At the peak, with {order}." * bool(run.best) + cut,
        height=drawing.height_of(len(bars)),
        barmode="stack",
        xaxis=drawing.axis(f"{unit_name}, {evidence}", rangemode="tozero", fixedrange=True, visible=bool(bars)),
        yaxis=drawing.label_axis(labels),
        shapes=lines * (has_one_budget and bool(bars)),
        annotations=[label] * has_one_budget if bars else [drawing.notice("No trial has a breakdown of its memory.")],
    )
    return {"data": traces, "layout": layout}


def _bars(run: Run, rows: list[Row]) -> list[_Bar]:
    """The winner or the nearest miss first, then the frontiers, then the rest from the fastest down."""
    bars = []
    if diagnosis := run.diagnosis:
        settings = label_of(Candidate.from_knobs(diagnosis.knobs), run.layers)
        bars.append(_Bar("Closest to fitting:", settings, diagnosis.breakdown.parts(), diagnosis.evidence, []))
    for row in sorted(rows, key=_by_card if len(run.cards) > 1 else _prominence):
        if row.trial.breakdown and not row.confirmed_as:
            remarks = [row.card] * (len(run.cards) > 1) + ["predicted"] * (row.is_predicted and not run.cards)
            remark = ", ".join(
                remarks + ["ruled out"] * (not row.stands) + ["the winner's fixed split"] * row.is_winners_own
            )
            title = f"{'★ ' * row.is_winner}#{row.number}{f' ({remark})' * bool(remark)}"
            bars.append(_Bar(title, row.label, row.trial.breakdown.parts(), row.trial.evidence, [row.number]))
    return bars


def _prominence(row: Row) -> tuple[object, ...]:
    return not row.is_winner, not row.on_frontier, not row.on_method_frontier, not row.stands, -speed(row.trial)


def _by_card(row: Row) -> tuple[object, ...]:
    return not row.is_winner, not row.stands, row.number


def _part_text(bar: _Bar, name: str) -> str:
    about, whole = "~" * (bar.evidence != "measured"), format_bytes(sum(bar.parts.values()))
    which = f"trial {bar.numbers[0]}" if bar.numbers else "the closest to fitting"
    lines = f"{name}: {about}{format_bytes(bar.parts[name])} of {about}{whole}", f"{which}, {bar.evidence}"
    return tooltip(*lines, bar.settings)


def knobs_chart(run: Run, rows: list[Row]) -> Spec:
    """A line for each change, with a point for each pair of trials that shows it."""
    unit, unit_name = drawing.memory_unit(run)
    effects, by_method, traces = knob_effects(rows), defaultdict(list), []
    for effect in effects:
        by_method[effect.after.candidate.method].append(effect)
    for method, own in sorted(by_method.items()):
        symbols = ["diamond-open" if effect.after.is_predicted else "circle" for effect in own]
        points = {
            "type": "scatter",
            "mode": "markers",
            "name": drawing.method_name(method),
            "legendgroup": drawing.method_name(method),
            "y": list(map(_change, own)),
            "marker": {"size": 9, "opacity": 0.85, "color": drawing.method_colour(method), "symbol": symbols},
            **drawing.hover(map(_effect_text, own), (e.before for e in own), (e.after for e in own)),
        }
        memory = {"x": [round(e.memory_change_bytes / unit, 3) for e in own], "xaxis": "x2", "showlegend": False}
        traces += [points | {"x": [round(100 * (e.speed_ratio - 1), 2) for e in own]}, points | memory]
    labels, evidence = list(map(_change, effects)), drawing.evidence_of([e.after for e in effects] or rows)
    around_zero = {
        "zeroline": True,
        "zerolinecolor": GREY,
        "visible": bool(effects),
        "fixedrange": True,
        "tickangle": 0,
        "nticks": 5,
    }
    tie = 100 * (TIE if run.cards else tie_width(screens_standing(run.trials)))
    speeds = _range_of([-tie, tie, *(100 * (effect.speed_ratio - 1) for effect in effects)])
    sizes = _range_of([0, *(effect.memory_change_bytes / unit for effect in effects)])
    band = {"type": "rect", "x0": -tie, "x1": tie, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    layout = drawing.layout(
        f"What one knob changes ({evidence})",
        f"A point is a pair of trials that differ in that knob alone. The grey band is a tie, within {tie:.0f}%.",
        height=drawing.height_of(len(set(labels))),
        xaxis=drawing.axis("change in speed", domain=[0, 0.46], ticksuffix="%", range=speeds, **around_zero),
        xaxis2=drawing.axis(f"in memory ({unit_name})", domain=[0.54, 1], anchor="y", range=sizes, **around_zero),
        yaxis=drawing.label_axis(labels),
        shapes=[band | {"fillcolor": drawing.GRID, "line": {"width": 0}}] if effects else [],
        annotations=[] if effects else [drawing.notice("No two trials that fitted differ in one knob alone.")],
    )
    return {"data": traces, "layout": layout}


def _range_of(values: list[float]) -> list[float]:
    margin = 0.08 * (max(values) - min(values) or 1)
    return [min(values) - margin, max(values) + margin]


def _change(effect: KnobEffect) -> str:
    return _label("{}: {} → {}".format(effect.knob, *effect.values))


def _effect_text(effect: KnobEffect) -> str:
    change, along, after = effect.memory_change_bytes, effect.brought_along, effect.after
    return (
        f"<b>{_change(effect)}</b>{f'<br>with {drawing.plain(along)}' if along else ''}<br>"
        f"speed {effect.speed_ratio - 1:+.0%}, memory {'+' * (change >= 0)}{format_bytes(change)}<br>"
        f"trial {effect.before.number} → {after.number}, {after.trial.evidence}"
        + f" for {drawing.plain(after.card)}"
        * bool(after.card)
    )


def _label(text: str) -> str:
    return drawing.plain(text if len(text) <= _LONGEST_LABEL else text[:_LONGEST_LABEL] + "…")


def _frontier_chart(run: Run, rows: list[Row]) -> Spec:
    """Speeds on different cards are no trade against memory, so the cards take the place of that axis."""
    return (cards_chart if len(run.cards) > 1 else speed_chart)(run, rows)


View = Callable[[Run, list[Row]], Spec]
VIEWS: dict[str, View] = {"frontier": _frontier_chart, "memory": memory_chart, "knobs": knobs_chart}
