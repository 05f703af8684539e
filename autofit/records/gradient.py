"""What the gradient check found."""

from autofit.records.record import Record
from autofit.spec.knobs import Value


class GradientCheck(Record):
    """One step's gradient against the plain step's. A difference is a share of the plain gradient's norm."""

    changes: dict[str, Value] = {}
    """What sets the step apart from the plain one."""
    is_exact: bool | None = None
    """None if it was not checked: a step did not run, or rounding could hide a mistake."""
    difference: float | None = None
    rounding: float | None = None
    """The difference that rounding alone makes, in this model. None if the two were too close to need it."""
    worst_tensor: str | None = None
    """The tensor that is furthest beyond rounding, if any is."""
    worst_difference: float | None = None
    problem: str | None = None
    """The error of whichever step did not run, or why else it was not checked."""
    accepted: str | None = None
    """A change to the gradient that the user asked for, and that the plain step therefore shares."""
    withheld: dict[str, Value] = {}
    """Changes that are not made, because they depend on the user's code and were not checked."""
    seconds: float = 0.0
    fingerprint: str | None = None
    """Names the two steps, so that a resumed search does not compare them again."""

    @property
    def is_refused(self) -> bool:
        """Whether the step must not win."""
        return self.is_exact is False or bool(self.withheld)

    def finding(self) -> str:
        """Say why the step is not called exact, in words that follow the name of the change."""
        if self.is_exact is None:
            return f"could not be checked ({self.problem})"
        if self.difference is None:
            return f"fails ({self.problem})"
        text = f"changes this model's gradient by {share_text(self.difference)}"
        if self.worst_difference and self.worst_difference > 2 * self.difference:
            text += f", and that of {self.worst_tensor} by {share_text(self.worst_difference)}"
        return text


def share_text(share: float) -> str:
    if share >= 0.1:
        return f"{share:.0%}"
    if share >= 0.001:
        return f"{share:.1%}"
    return f"{share:.0e}" if share else "0"
