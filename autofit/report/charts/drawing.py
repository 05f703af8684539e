"""What the charts share: colours, units, hover text. A chart is a plain dict in plotly's format."""

import html
from collections.abc import Iterable
from typing import Any

from autofit.records.run import Run
from autofit.report.trial_rows import Row
from autofit.report.wording.settings import method_name as plain_name
from autofit.safe_text import one_line
from autofit.spec.knobs import METHODS
from autofit.values import GIB, MIB, format_bytes

Spec = dict[str, Any]

INK, GREY, GRID, PAPER, RED, GOLD = "#1c2433", "#667085", "#e9ecf2", "#ffffff", "#c8372d", "#f2b01e"
NAVY = "#27336b"
IN_THE_DARK = {INK: "#e4e8f0", GREY: "#9aa4b8", GRID: "#2b3342", PAPER: "#1a202b", RED: "#ff8378", NAVY: "#4353a8"}
"""The report's dark theme swaps these. The other colours show on both."""
LINE_HEIGHT, FRAME_HEIGHT = 40, 176
"""In pixels: a chart with a line for each of its labels grows with them."""
_FAR = 2.5
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8a8f9c")
_METHOD_COLOURS = dict(zip(METHODS, _PALETTE, strict=False))


def method_colour(method: str) -> str:
    return _METHOD_COLOURS.get(method, _PALETTE[-1])


def method_name(method: str) -> str:
    return plain(plain_name(method))


def memory_unit(run: Run) -> tuple[int, str]:
    return (GIB, "GiB") if run.budget_bytes >= 2 * GIB else (MIB, "MiB")


def plain(text: str) -> str:
    """plotly reads tags in any text, and TeX between dollar signs."""
    return html.escape(one_line(text), quote=False).replace("$", "&#36;")


def hover(texts: Iterable[str], *trials: Iterable[Row]) -> Spec:
    """`customdata` holds each point's trial numbers, which the report's filters go by."""
    numbers = [[row.number for row in rows] for rows in zip(*trials, strict=True)]
    return {"hoverinfo": "text", "hovertext": list(texts), "customdata": numbers}


def axis(title: str = "", **others: object) -> Spec:
    title_spec = {"text": title, "font": {"size": 12, "color": GREY}, "standoff": 10}
    return {"title": title_spec, "gridcolor": GRID, "zeroline": False, "automargin": True, **others}


def layout(title: str, subtitle: str, height: int, **others: object) -> Spec:
    place = {"x": 0, "xref": "container", "y": 1, "yref": "container", "yanchor": "top", "pad": {"l": 16, "t": 20}}
    under = {"text": subtitle, "font": {"size": 12, "color": GREY}}
    return {
        "title": {"text": title, "subtitle": under, "font": {"size": 15}, **place},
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


def label_axis(labels: Iterable[str]) -> Spec:
    """Each label stands above its line, where it has the chart's whole width."""
    order = list(dict.fromkeys(labels))
    above = {"ticklabelposition": "inside", "ticklabelshift": 16, "ticklabeloverflow": "allow", "automargin": False}
    font = {"size": 12, "shadow": ", ".join([f"0 0 3px {PAPER}"] * 4)}  # Keeps grid lines out of the letters.
    lines = {"categoryorder": "array", "categoryarray": order, "range": [len(order) - 0.6, -0.75], "dtick": 1}
    return axis("", type="category", tickfont=font, fixedrange=True, visible=bool(order), **lines, **above)


def height_of(lines: int) -> int:
    return FRAME_HEIGHT + LINE_HEIGHT * lines


def evidence_of(rows: Iterable[Row]) -> str:
    return " and ".join(sorted({row.trial.evidence for row in rows})) or "measured"


def budget_marks(run: Run, largest_bytes: int) -> tuple[list[Spec], Spec]:
    """The line, and its label. A far budget has the label alone, so that it does not crowd the trials into a corner."""
    label = {"text": f"budget {format_bytes(run.budget_bytes)}", "showarrow": False, "font": {"color": RED}}
    label |= {"xanchor": "right", "yref": "paper", "y": 1, "yanchor": "bottom"}
    if run.budget_bytes > _FAR * largest_bytes > 0:
        return [], label | {"text": f"{label['text']} →", "xref": "paper", "x": 1}
    budget, line = run.budget_bytes / memory_unit(run)[0], {"color": RED, "width": 1.5, "dash": "dash"}
    place = {"x0": budget, "x1": budget, "yref": "paper", "y0": 0, "y1": 1}
    return [{"type": "line", "name": "budget", "line": line, **place}], label | {"x": budget}


def notice(text: str) -> Spec:
    """Why a chart is empty."""
    place = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return {"name": "notice", "text": text, "showarrow": False, "font": {"color": GREY}, **place}
