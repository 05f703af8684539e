"""What a run measured or predicted, in a phrase."""

from autofit.records.run import Run
from autofit.spec.workload import Workload


def workload_text(run: Run) -> str:
    """Return the line under a report's title."""
    workload = run.workload
    parts = [workload.task, row_length_text(workload), f"effective batch {workload.effective_batch}"]
    if workload.processes > 1:
        parts.append(f"{workload.processes} processes")
    elif run.card_counts:
        parts.append("1 process")
    if len(run.cards) > 1:
        parts.append(f"{len(run.cards)} cards compared")
    else:
        parts.append(run.environment.device_name or run.environment.device)
    parts.append(run.evidence)
    if not run.complete:
        parts.append("incomplete")
    return ", ".join(filter(None, parts))


def cards_text(count: int | str, card: str) -> str:
    return f"{count} x {card}"


def where_text(run: Run, card: str) -> str:
    """Return the name of a plan's card, with how many of them if the plan compares that."""
    return cards_text(run.workload.processes, card) if run.card_counts else card


def row_length_text(workload: Workload) -> str:
    if workload.decoder_seq:
        return f"{workload.seq:,} + {workload.target_seq:,} target tokens"
    return f"{workload.seq:,} tokens"
