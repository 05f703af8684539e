"""What `autofit check` found."""

from autofit.records.regression import Check
from autofit.report.document import Document, Inset, Lines, Paragraph, Section
from autofit.report.wording.settings import describe
from autofit.report.wording.trials import figures_or_outcome, figures_text


def check_account(check: Check) -> Document:
    section: Section = [
        Paragraph(describe(check.then.candidate)),
        Lines([f"then: {figures_text(check.then)}", f"now:  {figures_or_outcome(check.now)}"]),
    ]
    if not check.speed_is_judged:
        section.append(Paragraph("Speed is only reported: it is judged on the same kind of GPU alone."))
    section.append(Paragraph("What differs:" if check.differences else "The versions and settings are the same."))
    section += [Inset(difference) for difference in check.differences]
    section += [Paragraph(f"REGRESSION: {regression}") for regression in check.regressions]
    section.append(Paragraph("Search again for a new winner." if check.regressions else "The winner still holds."))
    return [section]
