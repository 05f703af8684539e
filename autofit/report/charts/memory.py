"""What holds each trial's memory, as stacked bars."""

from typing import NamedTuple

from autofit.records.ranking import speed
from autofit.records.run import Evidence, Run
from autofit.records.trial import Breakdown
from autofit.report.charts import drawing
from autofit.report.charts.drawing import Spec
from autofit.report.charts.tooltips import tooltip
from autofit.report.trial_rows import Row
from autofit.report.wording.quantities import marked
from autofit.report.wording.settings import describe, main_labels, method_name
from autofit.spec.knobs import KNOBS, Candidate
from autofit.values import format_bytes

MOST_BARS = 14
_PART_COLOURS = (drawing.NAVY, "#6f7cd0", "#b4bbe8", "#e8825a", "#f6c9a8", "#b4b9c4", "#7d8494")


class _Bar(NamedTuple):
    label: str
    description: str
    parts: dict[str, int]
    evidence: Evidence
    trial_numbers: list[int]
    """Empty for the candidate that came closest to fitting."""

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())


def memory_chart(run: Run, rows: list[Row], most: int | None = MOST_BARS) -> Spec:
    unit = drawing.memory_unit(run)
    every_bar = _bars(run, rows)
    bars = every_bar[:most]
    traces = []
    for part, colour in zip(Breakdown().parts(), _PART_COLOURS, strict=True):
        if any(bar.parts[part] for bar in bars):
            traces.append(_part_trace(bars, part, colour=colour, unit_bytes=unit.size))

    shapes = []
    annotations = []
    if not bars:
        annotations.append(drawing.notice("No trial has a breakdown of its memory."))
    elif len(run.cards) < 2:  # Several cards have no one budget.
        budget = drawing.budget_marks(run, max(bar.total_bytes for bar in bars))
        shapes += budget.lines
        annotations.append(budget.label)
    evidence = " and ".join(sorted({bar.evidence for bar in bars})) or run.evidence
    layout = drawing.layout(
        f"What holds the memory ({evidence})",
        _subtitle(run, shown=len(bars), count=len(every_bar)),
        height=drawing.height_of(len(bars)),
        barmode="stack",
        xaxis=drawing.axis(f"{unit.name}, {evidence}", rangemode="tozero", fixedrange=True, visible=bool(bars)),
        yaxis=drawing.label_axis(bar.label for bar in bars),
        shapes=shapes,
        annotations=annotations,
    )
    return {"data": traces, "layout": layout}


def _part_trace(bars: list[_Bar], part: str, *, colour: str, unit_bytes: int) -> Spec:
    return {
        "type": "bar",
        "name": part,
        "marker": {"color": colour},
        "orientation": "h",
        "width": 0.36,
        "x": [bar.parts[part] / unit_bytes for bar in bars],
        "y": [bar.label for bar in bars],
        **drawing.hover([_hover_text(bar, part) for bar in bars], [bar.trial_numbers for bar in bars]),
    }


def _subtitle(run: Run, *, shown: int, count: int) -> str:
    sentences = []
    if run.best:
        first = "best" if run.cards else "winner"
        rest = "the fits from the smallest card up" if len(run.cards) > 1 else "the frontiers"
        sentences.append(f"At the peak, with the {first} first, then {rest}.")
    if shown < count:
        sentences.append(f"The first {shown} of {count} are shown.")
    return " ".join(sentences)


def _bars(run: Run, rows: list[Row]) -> list[_Bar]:
    """Return the winner or the nearest miss first, then the frontiers, then the rest from the fastest down."""
    bars = []
    if diagnosis := run.diagnosis:
        closest = Candidate.from_knobs(diagnosis.knobs)
        bar = _Bar(
            label=_label("Closest to fitting:", main_labels(closest, run.layers)),
            description=describe(closest, run.layers),
            parts=diagnosis.breakdown.parts(),
            evidence=diagnosis.evidence,
            trial_numbers=[],
        )
        bars.append(bar)
    for row in sorted(rows, key=_by_card if len(run.cards) > 1 else _by_prominence):
        if row.trial.breakdown and not row.confirmed_as:
            bar = _Bar(
                label=_label(_title(run, row), _main_settings(row)),
                description=row.description,
                parts=row.trial.breakdown.parts(),
                evidence=row.trial.evidence,
                trial_numbers=[row.number],
            )
            bars.append(bar)
    return bars


def _by_prominence(row: Row) -> tuple[object, ...]:
    return not row.is_winner, not row.on_frontier, not row.on_method_frontier, not row.stands, -speed(row.trial)


def _by_card(row: Row) -> tuple[object, ...]:
    return not row.is_winner, not row.stands, row.number


def _title(run: Run, row: Row) -> str:
    remarks = []
    if len(run.cards) > 1:
        remarks.append(row.card)
    if row.is_predicted and not run.cards:
        remarks.append("predicted")
    if not row.stands:
        remarks.append("ruled out")
    if row.is_winners_own:
        remarks.append("the winner, earlier")
    title = f"★ #{row.number}" if row.is_winner else f"#{row.number}"
    return f"{title} ({', '.join(remarks)})" if remarks else title


def _main_settings(row: Row) -> list[str]:
    if row.is_regrouped:
        return [method_name(row.candidate.method), KNOBS["batching"].label(row.candidate)]
    return main_labels(row.candidate, row.layers)


def _label(title: str, settings: list[str]) -> str:
    """Return the title with the main settings. The tooltip has the rest."""
    return drawing.short_label(f"{title} {', '.join(settings)}")


def _hover_text(bar: _Bar, part: str) -> str:
    size = marked(format_bytes(bar.parts[part]), bar.evidence)
    total = marked(format_bytes(bar.total_bytes), bar.evidence)
    which = f"trial {bar.trial_numbers[0]}" if bar.trial_numbers else "the closest to fitting"
    return tooltip(f"{part}: {size} of {total}", f"{which}, {bar.evidence}", bar.description)
