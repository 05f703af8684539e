"""A trial's figures as text. A predicted one has its mark, wherever it is shown."""

from collections.abc import Callable
from typing import NamedTuple

from autofit.records.trial import Trial
from autofit.values import format_bytes


class Quantity(NamedTuple):
    name: str
    value: Callable[[Trial], float | None]
    written: Callable[[float], str]

    def text(self, trial: Trial) -> str:
        """Empty if the trial has no such figure."""
        value = self.value(trial)
        return "" if value is None else "~" * (trial.evidence == "predicted") + self.written(value)


def _if_it_runs(value: Callable[[Trial], float | None]) -> Callable[[Trial], float | None]:
    """A predicted misfit's speed and peak are those on a card with no limit, and would contradict its shortfall."""
    return lambda trial: value(trial) if trial.fits or trial.evidence == "measured" else None


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


SPEED = Quantity("tokens/s", _if_it_runs(lambda trial: trial.tokens_per_second or None), "{:,.0f}".format)
RUN_TIME = Quantity("run time", _if_it_runs(lambda trial: trial.run_seconds), _duration)
RUN_COST = Quantity("run cost", _if_it_runs(lambda trial: trial.run_cost), "${:,.2f}".format)
NEEDED = Quantity("needs", lambda trial: trial.needed_bytes, format_bytes)
PEAK = Quantity("peak", _if_it_runs(lambda trial: trial.peak_bytes), format_bytes)


def speed_range_text(trial: Trial) -> str:
    return "{:,.0f} to {:,.0f}".format(*trial.speed_range) if trial.speed_range and trial.fits else ""
