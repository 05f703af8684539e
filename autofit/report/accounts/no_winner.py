"""The account of a search that ended with no winner."""

from collections import Counter

from autofit.records.ranking import failures
from autofit.records.run import Run
from autofit.report.accounts.nothing_fits import advice_section, closest_section
from autofit.report.document import Document, Lines, Notes, Paragraph, Section
from autofit.values import format_bytes

_MOST_ERRORS = 3


def no_winner_account(run: Run) -> Document:
    errors = _commonest_errors(run)
    own = run.before if run.before and run.before.ran_out else None
    opening: Section = [Paragraph(_headline(run, has_errors=bool(errors), own_ran_out=bool(own)))]
    if own:
        opening.append(Paragraph(f"Your own settings ran out of memory, in the {own.phase} phase."))

    closing: Section = []
    if errors:
        if run.diagnosis:
            closing.append(Paragraph("Some trials failed for another reason:"))
        closing += [Lines(errors), Paragraph("The tracebacks are in workers.log, in the run's folder.")]
    closing.append(Notes(run.notes))
    if run.diagnosis:
        return [opening + advice_section(run.diagnosis), closest_section(run, run.diagnosis) + closing]
    return [opening + closing]


def _commonest_errors(run: Run) -> list[str]:
    """Return a line for each of the commonest failures that were not for lack of memory."""
    counts = Counter((trial.phase, trial.reason) for trial in failures(run.trials) if not trial.ran_out)
    return [f"{count} in {phase}: {reason}" for (phase, reason), count in counts.most_common(_MOST_ERRORS)]


def _headline(run: Run, *, has_errors: bool, own_ran_out: bool) -> str:
    if run.diagnosis:
        text = f"Nothing {'fits' if run.complete else 'has fitted so far'} in {format_bytes(run.budget_bytes)}"
        if run.lengths:
            text += f" at {run.workload.seq:,} tokens"
            if not run.lengths[0].best:
                text += ", the shortest that was tried"
        return f"{text}."
    if not has_errors:
        return "Nothing fits."
    return "There is no winner." if own_ran_out else "There is no winner, and not for lack of memory."
