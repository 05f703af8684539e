"""How long the whole training run would take, and what it would cost."""

from autofit.records.cost import HOUR, run_rows
from autofit.records.ranking import card_of, speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import counted

LEAST_COST = 0.005
"""Anything cheaper would round to $0.00."""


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
