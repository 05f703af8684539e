"""A trial's figures as text. A predicted one has its mark, wherever it is shown."""

from collections.abc import Callable
from typing import NamedTuple

from autofit.records.trial import Trial
from autofit.report.wording.time_and_cost import cost_text, rounded, time_text
from autofit.values import format_bytes


class Quantity(NamedTuple):
    name: str
    value: Callable[[Trial], float | None]
    written: Callable[[float], str]
    is_estimate: bool = False
    """Even for a measured trial."""

    def text(self, trial: Trial) -> str:
        """Empty if the trial has no such figure."""
        if (value := self.value(trial)) is None:
            return ""
        is_predicted = trial.evidence == "predicted"
        text = rounded(value) if self is SPEED and is_predicted else self.written(value)
        return ("~" * (is_predicted or self.is_estimate) + text).replace("~under ", "<")


def _if_it_runs(value: Callable[[Trial], float | None]) -> Callable[[Trial], float | None]:
    """A predicted misfit's speed and peak are those on a card with no limit, and would contradict its shortfall."""
    return lambda trial: value(trial) if trial.fits or trial.evidence == "measured" else None


SPEED = Quantity("tokens/s", _if_it_runs(lambda trial: trial.tokens_per_second or None), "{:,.0f}".format)
RUN_TIME = Quantity("run time", _if_it_runs(lambda trial: trial.run_seconds), time_text, is_estimate=True)
RUN_COST = Quantity("run cost", _if_it_runs(lambda trial: trial.run_cost), cost_text, is_estimate=True)
NEEDED = Quantity("needs", lambda trial: trial.needed_bytes, format_bytes)
PEAK = Quantity("peak", _if_it_runs(lambda trial: trial.peak_bytes), format_bytes)


def speed_range_text(trial: Trial) -> str:
    return " to ".join(map(rounded, trial.speed_range)) if trial.speed_range and trial.fits else ""
