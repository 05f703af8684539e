"""The one screen that a plan ends with. `--verbose` and `autofit show` have the whole account."""

from pathlib import Path

from autofit import shell_text
from autofit.records.run import Run
from autofit.report.accounts.plan import plan_in_brief, plan_notes
from autofit.report.document import Lines, Notes, Paragraph, Section
from autofit.report.terminal.one_screen import in_one_screen
from autofit.values import counted


def plan_answer_text(run: Run, folder: Path) -> str:
    """Return a plan in brief, with as many notes as there is room for."""
    brief = plan_in_brief(run)
    return in_one_screen(plan_notes(run), lambda shown, hidden: [*brief, [Notes(shown), *_next(folder, hidden)]])


def _next(folder: Path, hidden_notes: int) -> Section:
    more = f", {counted(hidden_notes, 'more note')}" if hidden_notes else ""
    show = shell_text.command("autofit", "show", folder)
    return [Paragraph(f"For every prediction with its settings{more} and a report:"), Lines([show])]
