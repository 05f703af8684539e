"""What the charts share: colours, units, axes and hover text. A chart is a plain dict in plotly's format."""

import html
from collections.abc import Iterable
from typing import Any, NamedTuple

from autofit.records.run import Run
from autofit.report.trial_rows import Row
from autofit.report.wording import settings
from autofit.safe_text import one_line
from autofit.spec.knobs import METHODS
from autofit.values import GIB, MIB, format_bytes

Spec = dict[str, Any]

INK = "#1c2433"
GREY = "#667085"
GRID = "#e9ecf2"
PAPER = "#ffffff"
RED = "#c8372d"
GOLD = "#f2b01e"
NAVY = "#27336b"
IN_THE_DARK = {INK: "#e4e8f0", GREY: "#9aa4b8", GRID: "#2b3342", PAPER: "#1a202b", RED: "#ff8378", NAVY: "#4353a8"}
"""The page's dark theme swaps these. The other colours show on both."""

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8a8f9c")
_METHOD_COLOURS = dict(zip(METHODS, _PALETTE, strict=False))
_LINE_PIXELS = 40
_FRAME_PIXELS = 176
_LONGEST_LABEL = 110
_FAR = 2.5
"""A budget is far off when it is this many times the largest trial."""


class MemoryUnit(NamedTuple):
    size: int
    name: str


class BudgetMarks(NamedTuple):
    lines: list[Spec]
    """One line, or none for a budget that is so far off that it would crowd the trials into a corner."""
    label: Spec


def memory_unit(run: Run) -> MemoryUnit:
    """Return the unit that suits the budget, or the trials where they all need far less."""
    largest_bytes = max((trial.needed_bytes for trial in run.trials if trial.needed_bytes), default=run.budget_bytes)
    if min(largest_bytes, run.budget_bytes) >= 2 * GIB:
        return MemoryUnit(GIB, "GiB")
    return MemoryUnit(MIB, "MiB")


def method_colour(method: str) -> str:
    return _METHOD_COLOURS.get(method, _PALETTE[-1])


def method_name(method: str) -> str:
    return plain(settings.method_name(method))


def plain(text: str) -> str:
    """Escape text for plotly, which reads tags in any text, and TeX between dollar signs."""
    return html.escape(one_line(text), quote=False).replace("$", "&#36;")


def short_label(text: str) -> str:
    """Return escaped text that is short enough for an axis."""
    if len(text) > _LONGEST_LABEL:
        text = text[:_LONGEST_LABEL] + "…"
    return plain(text)


def hover(texts: Iterable[str], trial_numbers: Iterable[list[int]]) -> Spec:
    """Return a trace's hover text. The page's filters go by the trial numbers of each point."""
    return {"hoverinfo": "text", "hovertext": list(texts), "customdata": list(trial_numbers)}


def axis(title: str = "", **others: object) -> Spec:
    return {
        "title": {"text": title, "font": {"size": 12, "color": GREY}, "standoff": 10},
        "gridcolor": GRID,
        "zeroline": False,
        "automargin": True,
        **others,
    }


def label_axis(labels: Iterable[str]) -> Spec:
    """Return a y axis on which each label stands above its line, where it has the chart's whole width."""
    order = list(dict.fromkeys(labels))
    halo = ", ".join([f"0 0 3px {PAPER}"] * 4)  # Keeps grid lines out of the letters.
    return axis(
        type="category",
        categoryorder="array",
        categoryarray=order,
        range=[len(order) - 0.6, -0.75],
        dtick=1,
        fixedrange=True,
        visible=bool(order),
        automargin=False,
        tickfont={"size": 12, "shadow": halo},
        ticklabelposition="inside",
        ticklabelshift=16,
        ticklabeloverflow="allow",
    )


def layout(title: str, subtitle: str, *, height: int, **others: object) -> Spec:
    top_left = {"x": 0, "xref": "container", "y": 1, "yref": "container", "yanchor": "top", "pad": {"l": 16, "t": 20}}
    return {
        "title": {
            "text": title,
            "subtitle": {"text": subtitle, "font": {"size": 12, "color": GREY}},
            "font": {"size": 15},
            **top_left,
        },
        "height": height,
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": PAPER,
        "plot_bgcolor": PAPER,
        "margin": {"l": 16, "r": 16, "t": 84, "b": 48},
        "legend": {
            "orientation": "h",
            "x": 0,
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": PAPER, "bordercolor": GREY, "font": {"color": INK}},
        **others,
    }


def height_of(lines: int) -> int:
    """Return the height in pixels of a chart with a line for each of its labels."""
    return _FRAME_PIXELS + _LINE_PIXELS * lines


def evidence_of(rows: Iterable[Row]) -> str:
    return " and ".join(sorted({row.trial.evidence for row in rows})) or "measured"


def speed_evidence(evidence: str) -> str:
    """Reword a chart's evidence for its speeds, most of which are scaled up from timings and so are not measured."""
    return evidence.replace("measured", "from trials")


def budget_marks(run: Run, largest_bytes: int) -> BudgetMarks:
    text = f"budget {format_bytes(run.budget_bytes)}"
    label = {
        "showarrow": False,
        "font": {"color": RED},
        "xanchor": "right",
        "yref": "paper",
        "y": 1,
        "yanchor": "bottom",
    }
    if run.budget_bytes > _FAR * largest_bytes > 0:
        return BudgetMarks(lines=[], label=label | {"text": f"{text} →", "xref": "paper", "x": 1})
    budget = run.budget_bytes / memory_unit(run).size
    line = {
        "type": "line",
        "name": "budget",
        "line": {"color": RED, "width": 1.5, "dash": "dash"},
        **whole_height(budget, budget),
    }
    return BudgetMarks(lines=[line], label=label | {"name": "budget", "text": text, "x": budget})


def whole_height(left: float, right: float) -> Spec:
    """Return the place of a shape that reaches from the bottom of the chart to its top."""
    return {"x0": left, "x1": right, "yref": "paper", "y0": 0, "y1": 1}


def notice(text: str) -> Spec:
    """Return an annotation that says why a chart is empty."""
    middle = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return {"name": "notice", "text": text, "showarrow": False, "font": {"color": GREY}, **middle}
