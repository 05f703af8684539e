"""What tuning says when an earlier start of the script has left a winner."""

from pathlib import Path

from autofit.records.run import Run
from autofit.report.wording.settings import describe_without_method
from autofit.report.wording.trials import figures_text

STALE = "The saved winner no longer passes the gradient check with your code, so autofit searches again."
_MOST_NAMED = 4


def reused_text(run: Run, folder: Path) -> str:
    assert run.best is not None
    settings = describe_without_method(run.best.candidate, run.layers)
    sentences = [f"Reusing the winner in {folder}: {settings}.", f"It was measured at {figures_text(run.best)}."]
    if run.workload.owner.users_code:
        sentences.append("It has passed the gradient check with your code again.")
    return " ".join([*sentences, "To search afresh, delete that folder."])


def changed_text(changes: list[str], folder: Path) -> str:
    named = ", ".join(changes[:_MOST_NAMED])
    if len(changes) > _MOST_NAMED:
        named += f" and {len(changes) - _MOST_NAMED} more"
    return f"Searching again. Changed since the tuning in {folder}: {named}."
