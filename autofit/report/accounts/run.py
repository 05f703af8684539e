"""The account of any run."""

from pathlib import Path

from autofit.records.run import Run
from autofit.report.accounts.no_winner import no_winner_account
from autofit.report.accounts.plan import plan_account
from autofit.report.accounts.search import winner_account
from autofit.report.document import Document


def run_account(run: Run, folder: Path) -> Document:
    """Return a plan's answer, a search's winner, the leader of an unfinished search, or why there is none."""
    if run.cards:
        return plan_account(run)
    has_ended = run.complete or run.diagnosis or run.gave_up
    if run.best is None and has_ended:
        return no_winner_account(run)
    return winner_account(run, folder)
