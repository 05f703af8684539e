"""How a run ends."""

import shlex
from collections.abc import Callable
from pathlib import Path

from autofit.records.run import Run
from autofit.report.accounts.plan import plan_text
from autofit.report.accounts.search import no_winner_text, winner_text
from autofit.safe_text import printable


def ending_text(run: Run, folder: Path, fold: Callable[[str], str] = str) -> str:
    """The winner, the leader of an unfinished run, or why there is neither."""
    if run.cards:
        more = f"Every prediction, and a report: autofit show {shlex.quote(str(folder))}"
        return printable(f"{fold(plan_text(run))}\n\n{more}")
    has_ended_empty = run.best is None and bool(run.complete or run.diagnosis or run.gave_up)
    return printable(fold(no_winner_text(run)) if has_ended_empty else winner_text(run, folder, fold))
