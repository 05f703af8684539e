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
    """A misfit has a mark of its own, so that a gap means only that something is hidden."""
    best, tips = next((row.card for row in rows if row.is_winner), None), Tooltips(run, rows)
    labels = {
        one_line(
            c.name
        ): f"{'★ ' * (one_line(c.name) == best)}{drawing.plain(c.name)}<br>{format_bytes(c.budget_bytes)}"
        for c in run.cards
    }
    bars: list[Spec] = []
    crosses: list[Spec] = []
    for method in METHODS:
        own = [row for row in rows if row.candidate.method == method and row.card in labels]
        name, colour = drawing.method_name(method), drawing.method_colour(method)
        if fits := [row for row in own if row.stands and row.has_figures]:
            marker = {"color": colour, "opacity": [0.9 if is_sure_fit(row.trial) else 0.35 for row in fits]}
            places = {"x": [labels[row.card] for row in fits], "y": [speed(row.trial) for row in fits]}
            bar = {"type": "bar", "name": name, "offsetgroup": method, "marker": marker, "error_y": error_bars(fits)}
            bars.append(bar | places | tips(fits))
        if misfits := [row for row in own if not row.stands]:
            places = {"x": [labels[row.card] for row in misfits], "y": [0] * len(misfits), "cliponaxis": False}
            cross = {"type": "scatter", "mode": "markers", "name": f"{name} does not fit", "offsetgroup": method}
            crosses.append(cross | {"marker": {"symbol": "x", "size": 8, "color": colour}} | places | tips(misfits))
    order = {
        "type": "category",
        "categoryorder": "array",
        "categoryarray": list(labels.values()),
        "ticklabelstandoff": 8,
    }
    layout = drawing.layout(
        "Predicted speed on each card",
        f"{drawing.plain(run.workload.model)}. A whisker is the likely range, and a pale bar an uncertain fit.",
        height=500,
        barmode="group",
        scattermode="group",
        xaxis=drawing.axis("card and budget", range=[-0.5, len(labels) - 0.5], fixedrange=True, **order),
        yaxis=drawing.axis("tokens per second, predicted", rangemode="nonnegative"),
        annotations=[] if bars else [drawing.notice("Nothing is predicted to fit.")],
    )
    return {"data": bars + crosses, "layout": layout}
