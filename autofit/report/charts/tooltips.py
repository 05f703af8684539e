"""What a chart says of a trial when the pointer is on it, and the error bars of predictions."""

import textwrap

from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.charts import drawing
from autofit.report.charts.drawing import Spec
from autofit.report.speed_source import speed_source
from autofit.report.trial_rows import Row
from autofit.report.won_or_lost import verdicts
from autofit.report.wording.quantities import NEEDED, PEAK, RUN_COST, RUN_TIME, SPEED, Quantity, speed_range_text

_WIDTH = 46
"""In characters. So narrow a tooltip fits on a phone."""
_MOST_LINES = 6


class Tooltips:
    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._run = run
        self._verdicts = verdicts(run, rows)

    def hover(self, rows: list[Row]) -> Spec:
        """Return the hover text of a trace that has a point for each row."""
        return drawing.hover(map(self._text, rows), [[row.number] for row in rows])

    def _text(self, row: Row) -> str:
        trial = row.trial
        title = f"Trial {row.number}"
        if row.is_predicted:
            title += ", predicted"
        if row.card:
            title += f" for {row.card}"
        memory = [PEAK] if PEAK.text(trial) == NEEDED.text(trial) else [NEEDED, PEAK]
        verdict = self._verdicts[row.number]
        return tooltip(
            title,
            _speed_line(trial),
            _named_figures(trial, memory),
            _named_figures(trial, [RUN_TIME, RUN_COST]),
            self._source_line(row),
            verdict.text,
            verdict.detail,
            row.description,
        )

    def _source_line(self, row: Row) -> str:
        if row.is_predicted or not speed(row.trial):
            return ""
        return f"Speed: {speed_source(self._run, row.trial)}."


def _speed_line(trial: Trial) -> str:
    if not SPEED.text(trial):
        return ""
    line = f"{SPEED.text(trial)} tokens/s"
    if speed_range := speed_range_text(trial):
        line += f" ({speed_range}, by CPU)"
    return line


def _named_figures(trial: Trial, quantities: list[Quantity]) -> str:
    return ", ".join(f"{quantity.name} {text}" for quantity in quantities if (text := quantity.text(trial)))


def tooltip(title: str, *paragraphs: str) -> str:
    """Return plotly's markup for a bold title over wrapped paragraphs. An empty paragraph takes no line."""
    lines = [f"<b>{drawing.plain(title)}</b>"]
    for paragraph in paragraphs:
        wrapped = textwrap.wrap(paragraph, _WIDTH, max_lines=_MOST_LINES, break_on_hyphens=False)
        lines += map(drawing.plain, wrapped)
    return "<br>".join(lines)


def error_bars(rows: list[Row]) -> Spec:
    """Return each prediction's range: from a slow host to a fast one, or else the usual error."""
    below = []
    above = []
    for row in rows:
        middle = speed(row.trial)
        band = row.trial.prediction.speed_band if row.trial.prediction else 0
        low, high = row.trial.speed_range or (middle * (1 - band), middle * (1 + band))
        below.append(middle - low)
        above.append(high - middle)
    return {"type": "data", "array": above, "arrayminus": below, "color": drawing.GREY, "thickness": 1, "width": 0}
