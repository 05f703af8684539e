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
        section.append(Paragraph(f"The speeds cannot be compared: {check.why_speed_is_not_judged}."))
    section.append(Paragraph("What differs:" if check.differences else "The versions and settings are the same."))
    section += [Inset(difference) for difference in check.differences]
    section += [Paragraph(f"REGRESSION: {regression}") for regression in check.regressions]
    section.append(Paragraph(_verdict(check)))
    return [section]


def _verdict(check: Check) -> str:
    if check.regressions:
        return "Search again for a new winner."
    if check.speed_is_judged:
        return "The winner still holds."
    return "The winner still fits. Only a new search can say whether it is still the fastest."
