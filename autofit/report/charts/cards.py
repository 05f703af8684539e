"""A plan for several cards: each method's predicted speed on each of them."""

from autofit.records.ranking import is_sure_fit, speed
from autofit.records.run import Run
from autofit.report.charts import drawing
from autofit.report.charts.drawing import Spec
from autofit.report.charts.tooltips import Tooltips, error_bars
from autofit.report.trial_rows import Row
from autofit.safe_text import one_line
from autofit.spec.knobs import METHODS
from autofit.values import format_bytes


def cards_chart(run: Run, rows: list[Row]) -> Spec:
    """Return a bar for each fit and a cross for each misfit, so that a gap means only that something is hidden."""
    tooltips = Tooltips(run, rows)
    labels = _card_labels(run, rows)
    bars = []
    crosses = []
    for method in METHODS:
        own = [row for row in rows if row.candidate.method == method and row.card in labels]
        if fits := [row for row in own if row.stands and row.has_figures]:
            bars.append(_bars(method, fits, labels) | tooltips.hover(fits))
        if misfits := [row for row in own if not row.stands]:
            crosses.append(_crosses(method, misfits, labels) | tooltips.hover(misfits))
    card_axis = drawing.axis(
        "card and budget",
        type="category",
        categoryorder="array",
        categoryarray=list(labels.values()),
        range=[-0.5, len(labels) - 0.5],
        fixedrange=True,
        ticklabelstandoff=8,
    )
    layout = drawing.layout(
        "Predicted speed on each card",
        f"{drawing.plain(run.workload.model)}. A whisker is the likely range, and a pale bar an uncertain fit.",
        height=500,
        barmode="group",
        scattermode="group",
        xaxis=card_axis,
        yaxis=drawing.axis("tokens per second, predicted", rangemode="nonnegative"),
        annotations=[] if bars else [drawing.notice("Nothing is predicted to fit.")],
    )
    return {"data": bars + crosses, "layout": layout}


def _card_labels(run: Run, rows: list[Row]) -> dict[str, str]:
    """Return each card's label on the axis, by `Row.card`. The best card has a star."""
    best_card = next((row.card for row in rows if row.is_winner), None)
    labels = {}
    for card in run.cards:
        name = one_line(card.name)
        star = "★ " if name == best_card else ""
        labels[name] = f"{star}{drawing.plain(name)}<br>{format_bytes(card.budget_bytes)}"
    return labels


def _bars(method: str, fits: list[Row], labels: dict[str, str]) -> Spec:
    opacities = [0.9 if is_sure_fit(row.trial) else 0.35 for row in fits]
    return {
        "type": "bar",
        "name": drawing.method_name(method),
        "offsetgroup": method,
        "marker": {"color": drawing.method_colour(method), "opacity": opacities},
        "x": [labels[row.card] for row in fits],
        "y": [speed(row.trial) for row in fits],
        "error_y": error_bars(fits),
    }


def _crosses(method: str, misfits: list[Row], labels: dict[str, str]) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": f"{drawing.method_name(method)} does not fit",
        "offsetgroup": method,
        "marker": {"symbol": "x", "size": 8, "color": drawing.method_colour(method)},
        "x": [labels[row.card] for row in misfits],
        "y": [0] * len(misfits),
        "cliponaxis": False,
    }
