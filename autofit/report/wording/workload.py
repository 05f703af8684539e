"""What a run measured or predicted, in a phrase."""

from autofit.records.run import Run
from autofit.spec.workload import Workload


def workload_text(run: Run) -> str:
    """Return the line under a report's title."""
    workload = run.workload
    parts = [workload.task, row_length_text(workload), f"effective batch {workload.effective_batch}"]
    if workload.processes > 1:
        parts.append(f"{workload.processes} processes")
    if len(run.cards) > 1:
        parts.append(f"{len(run.cards)} cards compared")
    else:
        parts.append(run.environment.device_name or run.environment.device)
    parts.append(run.evidence)
    if not run.complete:
        parts.append("incomplete")
    return ", ".join(filter(None, parts))


def row_length_text(workload: Workload) -> str:
    if workload.target_seq:
        return f"{workload.seq:,} + {workload.target_seq:,} target tokens"
    return f"{workload.seq:,} tokens"
