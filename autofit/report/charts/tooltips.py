"""What a chart says of a trial when the pointer is on it."""

import textwrap

from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.report.charts import drawing
from autofit.report.charts.drawing import Spec
from autofit.report.trial_rows import Row
from autofit.report.wording.quantities import NEEDED, PEAK, RUN_COST, RUN_TIME, SPEED, speed_range_text
from autofit.report.wording.won_or_lost import verdicts

_WIDTH, _MOST_LINES = 46, 6
"""In characters. So narrow a tooltip fits on a phone."""


class Tooltips:
    def __init__(self, run: Run, rows: list[Row]) -> None:
        self._verdicts = verdicts(run, rows)

    def __call__(self, rows: list[Row]) -> Spec:
        return drawing.hover(map(self._text, rows), rows)

    def _text(self, row: Row) -> str:
        trial = row.trial
        title = f"Trial {row.number}, {trial.evidence}" + f" for {row.card}" * bool(row.card)
        span, pace = speed_range_text(trial), SPEED.text(trial)
        memory = [PEAK] if PEAK.text(trial) == NEEDED.text(trial) else [NEEDED, PEAK]
        figures = [
            f"{pace} tokens/s{' (a rough timing)' * trial.provisional}{f' ({span}, by CPU)' * bool(span)}" * bool(pace),
            *(
                ", ".join(f"{each.name} {each.text(trial)}" for each in group if each.text(trial))
                for group in (memory, (RUN_TIME, RUN_COST))
            ),
        ]
        return tooltip(title, *figures, self._verdicts[row.number].text, self._verdicts[row.number].detail, row.label)


def tooltip(title: str, *parts: str) -> str:
    lines = (textwrap.wrap(part, _WIDTH, max_lines=_MOST_LINES, break_on_hyphens=False) for part in parts)
    return "<br>".join([f"<b>{drawing.plain(title)}</b>", *(drawing.plain(line) for part in lines for line in part)])


def error_bars(rows: list[Row]) -> Spec:
    """Of predictions: the range from a slow host to a fast one, or else the usual error."""
    below, above = [], []
    for row in rows:
        middle, band = speed(row.trial), row.trial.prediction.speed_band if row.trial.prediction else 0
        low, high = row.trial.speed_range or (middle * (1 - band), middle * (1 + band))
        below.append(middle - low)
        above.append(high - middle)
    return {"type": "data", "array": above, "arrayminus": below, "color": drawing.GREY, "thickness": 1, "width": 0}
