"""The text that a search or a plan ends with, which is also `str(result)`."""

from pathlib import Path

from autofit import shell_text
from autofit.records.run import Run
from autofit.report.accounts.run import run_account
from autofit.report.terminal.text import render_text
from autofit.safe_text import printable


def ending_text(run: Run, folder: Path, screen_width: int | None = None) -> str:
    text = render_text(run_account(run, folder), screen_width)
    if run.cards:
        showing = shell_text.command("autofit", "show", folder)
        text += f"\n\nEvery prediction, and a report: {printable(showing)}"
    return text
