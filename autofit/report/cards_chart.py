"""A plan's cards side by side: the predicted speed of each method's best fit."""

from autofit.knobs import METHODS
from autofit.records.ranking import is_sure_fit, speed
from autofit.records.run import Run
from autofit.report import drawing
from autofit.report.drawing import GREY, Spec
from autofit.report.rows import Row, one_line
from autofit.values import format_bytes


def cards_chart(run: Run, rows: list[Row]) -> Spec:
    """Speeds on different cards are no trade against memory, so the cards take the place of that axis."""
    labels = {one_line(c.name): f"{drawing.plain(c.name)}<br>{format_bytes(c.budget_bytes)}" for c in run.cards}
    fitting = [row for row in rows if row.stands and row.has_figures and row.card in labels]
    traces = []
    for method in METHODS:
        if own := [row for row in fitting if row.candidate.method == method]:
            band = own[0].trial.prediction.speed_band if own[0].trial.prediction else 0
            opacity = [0.9 if is_sure_fit(row.trial) else 0.35 for row in own]
            traces.append(
                {
                    "type": "bar",
                    "name": method,
                    "x": [labels[row.card] for row in own],
                    "y": [speed(row.trial) for row in own],
                    "error_y": {"type": "percent", "value": 100 * band, "color": GREY, "thickness": 1, "width": 0},
                    "marker": {"color": drawing.method_colour(method), "opacity": opacity},
                    "hoverinfo": "text",
                    "hovertext": [drawing.hover_text(row) for row in own],
                    "customdata": [[row.number] for row in own],
                }
            )
    order = {"type": "category", "categoryorder": "array", "categoryarray": list(labels.values())}
    layout = drawing.layout(
        f"Predicted speed on each card: {drawing.plain(run.workload.model)}",
        height=460,
        barmode="group",
        xaxis=drawing.axis(
            "card and budget (no bar: does not fit; pale: uncertain)", range=[-0.5, len(labels) - 0.5], **order
        ),
        yaxis=drawing.axis("tokens per second, predicted", rangemode="tozero"),
        showlegend=True,
        annotations=[] if traces else [drawing.notice("Nothing is predicted to fit.")],
    )
    return {"data": traces, "layout": layout}
