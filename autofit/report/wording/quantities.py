"""A trial's figures as text. One that was not measured has the mark ~, wherever it is shown."""

import math
from collections.abc import Callable
from typing import NamedTuple

from autofit.records.run import Evidence
from autofit.records.trial import Trial
from autofit.report.wording.time_and_cost import LEAST_COST, cost_range_text, cost_text, time_range_text, time_text
from autofit.values import format_bytes


def marked(figure: str, evidence: Evidence) -> str:
    return figure if evidence == "measured" else f"~{figure}"


def rounded(speed: float | None) -> str:
    """Return a predicted speed to three digits, since it is good for no more."""
    if not speed:
        return "0"
    places = 2 - math.floor(math.log10(speed))
    return f"{round(speed, places):,.10g}"


class Quantity(NamedTuple):
    name: str
    value: Callable[[Trial], float | None]
    written: Callable[[float, Evidence], str]
    is_estimate: bool = False
    """Whether it is worked out, even for a measured trial."""
    predicted_range: Callable[[Trial], str] | None = None
    """Writes a plan's figure, where that is given as a range."""

    def text(self, trial: Trial) -> str:
        """Return the trial's figure, or an empty string if it has none."""
        value = self.value(trial)
        if value is None:
            return ""
        if trial.prediction and self.predicted_range:
            return f"~{self.predicted_range(trial)}"
        return self.written(value, trial.evidence)


def _if_it_runs(value: Callable[[Trial], float | None]) -> Callable[[Trial], float | None]:
    """Hide a figure of a predicted misfit. It holds on a card with no limit, and would contradict the shortfall."""
    return lambda trial: value(trial) if trial.fits or trial.evidence == "measured" else None


def _speed(speed: float, evidence: Evidence) -> str:
    return f"{speed:,.0f}" if evidence == "measured" else f"~{rounded(speed)}"


def _size(size: float, evidence: Evidence) -> str:
    return marked(format_bytes(size), evidence)


def _time(seconds: float, evidence: Evidence) -> str:
    return f"~{time_text(seconds)}"


def _cost(cost: float, evidence: Evidence) -> str:
    return "<$0.01" if cost < LEAST_COST else f"~{cost_text(cost)}"


SPEED = Quantity("tokens/s", _if_it_runs(lambda trial: trial.tokens_per_second or None), _speed)
RUN_TIME = Quantity(
    "run time",
    _if_it_runs(lambda trial: trial.run_seconds or None),
    _time,
    is_estimate=True,
    predicted_range=time_range_text,
)
RUN_COST = Quantity(
    "run cost",
    _if_it_runs(lambda trial: trial.run_cost or None),
    _cost,
    is_estimate=True,
    predicted_range=cost_range_text,
)
NEEDED = Quantity("needs", lambda trial: trial.needed_bytes, _size)
PEAK = Quantity("peak", _if_it_runs(lambda trial: trial.peak_bytes), _size)


def time_and_cost(trial: Trial) -> list[str]:
    """Return two cells of a table. Either may be empty."""
    return [RUN_TIME.text(trial), RUN_COST.text(trial)]


def speed_range_text(trial: Trial) -> str:
    if not (trial.speed_range and trial.fits):
        return ""
    slowest, fastest = trial.speed_range
    return f"{rounded(slowest)} to {rounded(fastest)}"
