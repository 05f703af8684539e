"""The three views of a run, by the names that `result.plot` takes."""

from collections.abc import Callable

from autofit.records.run import Run
from autofit.report.charts.cards import cards_chart
from autofit.report.charts.drawing import Spec
from autofit.report.charts.knobs import knobs_chart
from autofit.report.charts.memory import memory_chart
from autofit.report.charts.speed import speed_chart
from autofit.report.trial_rows import Row

View = Callable[[Run, list[Row]], Spec]


def _frontier_chart(run: Run, rows: list[Row]) -> Spec:
    if len(run.cards) > 1:
        # Speeds on different cards are no trade against memory, so the cards take the place of that axis.
        return cards_chart(run, rows)
    return speed_chart(run, rows)


VIEWS: dict[str, View] = {"frontier": _frontier_chart, "memory": memory_chart, "knobs": knobs_chart}
