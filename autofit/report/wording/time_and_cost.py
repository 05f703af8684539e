"""A run's time, cost and longest context, in words."""

import math

from autofit.records.cost import HOUR, run_rows
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Length, Run
from autofit.records.trial import Trial
from autofit.report.terminal.text import paragraph
from autofit.report.wording.settings import labels, method_name
from autofit.spec.lengths import NO_STATED_LIMIT
from autofit.values import counted, format_bytes


def time_text(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if (minutes := round(seconds / 60)) < 60:
        return f"{minutes} min"
    if minutes < 600:
        return f"{minutes // 60} h" + f" {minutes % 60} min" * bool(minutes % 60)
    return f"{seconds / HOUR:.0f} h" if seconds < 100 * HOUR else f"{seconds / (24 * HOUR):,.1f} days"


def cost_text(cost: float) -> str:
    return "under $0.01" if cost < 0.005 else f"${cost:,.2f}" if cost < 100 else f"${cost:,.0f}"


def rounded(speed: float | None) -> str:
    """A prediction is not good for more than three digits."""
    return f"{round(speed, 2 - math.floor(math.log10(speed))):,.10g}" if speed else "0"


def size_text(run: Run) -> str:
    workload = run.workload
    if steps := workload.run_steps:
        return counted(steps, "step")
    rows = counted(run_rows(workload) or 0, "pair" if workload.has_pairs else "row")
    return f"{counted(workload.run_epochs, 'epoch')} of {rows}" + ", at full length," * (not workload.data)


def run_lines(run: Run, trial: Trial) -> list[str]:
    """It is worked out from the speed, even where that was measured."""
    if not trial.run_seconds:
        is_stream = run.workload.data and run.workload.data.is_sampled
        return ["For the run's time, give the stream's size, as in rows=50000."] * bool(is_stream)
    took = f"Training {size_text(run)} would take about {time_text(trial.run_seconds)}"
    if trial.speed_range:
        slow, fast = (time_text(trial.run_seconds * (trial.tokens_per_second or 0) / end) for end in trial.speed_range)
        took += f" ({fast} to {slow})"
    cost = f", and cost {'about ' * (trial.run_cost >= 0.005)}{cost_text(trial.run_cost)}" if trial.run_cost else ""
    price = {card.name: card.price for card in run.cards}.get(card_of(trial) or "") or run.price
    cost += f" at ${price:,.2f} an hour" if price and cost else ""
    return [paragraph(f"{took}{cost}. That leaves out loading, evaluating and saving.")]


def limit_text(length: Length) -> str:
    return "the most that is tried" if length.seq == NO_STATED_LIMIT else "the model's own limit"


def method_cell(trial: Trial) -> str:
    return method_name(trial.candidate.method) + " (may not fit)" * (not is_sure_fit(trial))


def longest_text(length: Length) -> str:
    beyond = f"{length.too_long:,} did not fit" if length.too_long else limit_text(length)
    return f"The longest context that fits is {length.seq:,} tokens (measured; {beyond})."


def lengths_table(run: Run) -> list[str]:
    """For one device."""
    about = "~" * bool(run.cards)
    table = [["tokens", "method", "batch", "tokens/s", "memory", "time", "cost"]]
    for length in run.lengths:
        if best := length.best:
            method, batch = method_cell(best), labels(best.candidate).batch
            speed = about + rounded(best.tokens_per_second) if about else f"{best.tokens_per_second or 0:,.0f}"
            memory = about + format_bytes((best.needed_bytes if about else best.peak_bytes) or 0)
            table.append([f"{length.seq:,}", method, batch, speed, memory, *time_and_cost(best)])
        else:
            table.append([f"{length.seq:,}", "nothing fits", *[""] * 5])
    return columns(table, left=2)


def time_and_cost(trial: Trial) -> list[str]:
    return [
        f"~{time_text(trial.run_seconds)}" if trial.run_seconds else "",
        f"~{cost_text(trial.run_cost)}".replace("~under ", "<") if trial.run_cost else "",
    ]


def columns(table: list[list[str]], left: int = 1) -> list[str]:
    """The first row is the heading. A column with nothing under it is left out."""
    kept = [column for column in zip(*table, strict=True) if any(column[1:])]
    padded = [
        [(cell.ljust if place < left else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(kept)
    ]
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*padded, strict=True)]
