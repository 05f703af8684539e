"""What the charts share: colours, units, hover text. A chart is a plain dict in plotly's format."""

import html
from collections.abc import Iterable
from typing import Any

from autofit.knobs import METHODS
from autofit.records.run import Run
from autofit.report.rows import Row, one_line
from autofit.values import GIB, MIB, format_bytes

Spec = dict[str, Any]

INK, GREY, GRID, RED, GOLD = "#1c2433", "#667085", "#e9ecf2", "#c8372d", "#f2b01e"
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8a8f9c")
_METHOD_COLOURS = dict(zip(METHODS, _PALETTE, strict=False))


def method_colour(method: str) -> str:
    return _METHOD_COLOURS.get(method, _PALETTE[-1])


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


def layout(title: str, height: int, **others: object) -> Spec:
    return {
        "title": {"text": title, "x": 0, "xref": "container", "pad": {"l": 16}, "font": {"size": 15}},
        "height": height,
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 16, "r": 16, "t": 64, "b": 48},
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "bordercolor": GREY, "font": {"color": INK}},
        **others,
    }


def budget_marks(budget: float, budget_bytes: int) -> tuple[Spec, Spec]:
    """The line, and its label."""
    line = {"color": RED, "width": 1.5, "dash": "dash"}
    label = {"text": f"budget {format_bytes(budget_bytes)}", "showarrow": False, "font": {"color": RED}}
    return (
        {"type": "line", "name": "budget", "x0": budget, "x1": budget, "yref": "paper", "y0": 0, "y1": 1, "line": line},
        {"x": budget, "xanchor": "right", "yref": "paper", "y": 1, "yanchor": "bottom", **label},
    )


def notice(text: str) -> Spec:
    place = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return {"text": text, "showarrow": False, "font": {"color": GREY}, **place}
