"""How long the whole training run would take, and what it would cost."""

import math

from autofit.records.cost import HOUR, Range, cost_range, run_rows, time_range
from autofit.records.ranking import card_of, speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import counted

LEAST_COST = 0.005
"""Anything cheaper would round to $0.00."""
_TIME_UNITS = (("s", 1, 120), ("min", 60, 2 * HOUR), ("h", HOUR, 200 * HOUR), ("days", 24 * HOUR, math.inf))
"""Each unit's name, its seconds, and the longest time that is given in it."""


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours == 0:
        return f"{minutes} min"
    if hours < 10:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    if seconds < 100 * HOUR:
        return f"{seconds / HOUR:.0f} h"
    return f"{seconds / (24 * HOUR):,.1f} days"


def cost_text(cost: float) -> str:
    if cost < LEAST_COST:
        return "under $0.01"
    return f"${cost:,.2f}" if cost < 100 else f"${cost:,.0f}"


def time_range_text(trial: Trial) -> str:
    """Return a prediction's range of time, as in "3.9-6.2 h". Empty if the run's size is not known."""
    seconds = time_range(trial)
    if seconds is None:
        return ""
    unit, size, _ = next(each for each in _TIME_UNITS if seconds.high <= each[2])
    low, high = Range(seconds.low / size, seconds.high / size).rounded(finest=0.1 if size >= HOUR else 1)
    return f"{low:,.10g}-{high:,.10g} {unit}"


def cost_range_text(trial: Trial) -> str:
    """Return a prediction's range of cost, as in "$9-16". Empty if it has no price."""
    cost = cost_range(trial)
    return f"${cost.low:,.0f}-{cost.high:,.0f}" if cost else ""


def run_size_text(run: Run, *, ends_sentence: bool) -> str:
    """Return the steps, or the epochs and rows, that a time is for."""
    workload = run.workload
    if workload.run_steps:
        return counted(workload.run_steps, "step")
    rows = counted(run_rows(workload) or 0, workload.trainer_kind.row_noun)
    size = f"{counted(workload.run_epochs, 'epoch')} of {rows}"
    if workload.data:
        return size
    return f"{size}, at full length" if ends_sentence else f"{size}, at full length,"


def whole_run_text(run: Run, trial: Trial) -> str:
    """Say the time and the cost, which are worked out from the speed. Empty if the run's size is not known."""
    if not trial.run_seconds:
        is_stream = run.workload.data and run.workload.data.is_sampled
        return "For the run's time, give the stream's size, as in rows=50000." if is_stream else ""
    text = f"Training {run_size_text(run, ends_sentence=False)} would take about {time_text(trial.run_seconds)}"
    if trial.speed_range:
        tokens = trial.run_seconds * speed(trial)
        slowest, fastest = trial.speed_range
        text += f" ({time_text(tokens / fastest)} to {time_text(tokens / slowest)})"
    if trial.run_cost:
        about = "about " if trial.run_cost >= LEAST_COST else ""
        text += f", and cost {about}{cost_text(trial.run_cost)}"
        if price := _hourly_price(run, trial):
            text += f" at ${price:,.2f} an hour"
            if run.workload.processes > 1:
                text += f" for each of {run.workload.processes} devices"
    if run.workload.trainer_kind.generates and trial.evidence == "measured":
        return f"{text}. That leaves out generating, which often takes longer, and loading, evaluating and saving."
    return f"{text}. That leaves out loading, evaluating and saving."


def _hourly_price(run: Run, trial: Trial) -> float | None:
    prices = {card.name: card.price for card in run.cards}
    return prices.get(card_of(trial) or "") or run.price
