"""Several lengths compared, or the longest that fits, for a search and a plan alike."""

from autofit.records.run import Length, Run
from autofit.report.document import Table
from autofit.report.wording.quantities import PEAK, SPEED, time_and_cost
from autofit.report.wording.settings import labels
from autofit.report.wording.trials import method_with_doubt
from autofit.spec.lengths import NO_STATED_LIMIT

_HEADING = ("tokens", "method", "batch", "tokens/s", "memory", "time", "cost")


def limit_text(length: Length) -> str:
    """Say why nothing longer was tried than a length that fitted."""
    return "the most that is tried" if length.seq == NO_STATED_LIMIT else "the model's own limit"


def lengths_table(run: Run) -> Table:
    """Return the best at each length, on one device."""
    rows = []
    for length in run.lengths:
        row = [f"{length.seq:,}"]
        if best := length.best:
            row += [method_with_doubt(best), labels(best.candidate).batch, SPEED.text(best), PEAK.text(best)]
            row += time_and_cost(best)
        else:
            row += ["nothing fits", "", "", "", "", ""]
        rows.append(row)
    return Table(heading=_HEADING, rows=rows, text_columns=2)
