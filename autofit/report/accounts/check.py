"""What `autofit check` found."""

from autofit.records.regression import Check
from autofit.report.terminal.text import paragraph
from autofit.report.wording.settings import describe
from autofit.report.wording.trials import figures_text, outcome_label


def check_text(check: Check) -> str:
    lines = [paragraph(describe(check.then.candidate))]
    lines.append(f"  then: {figures_text(check.then)}")
    lines.append(f"  now:  {figures_text(check.now) if check.now.fits else outcome_label(check.now)}")
    if not check.speed_is_judged:
        lines.append("Speed is only reported: it is judged on the same kind of GPU alone.")
    lines.append("What differs:" if check.differences else "The versions and settings are the same.")
    lines += [paragraph(difference, "  ") for difference in check.differences]
    lines += [paragraph(f"REGRESSION: {regression}") for regression in check.regressions]
    return "\n".join([*lines, "Search again for a new winner." if check.regressions else "The winner still holds."])
