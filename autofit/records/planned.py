"""A winner together with its step plan."""

from autofit.records.ranking import speed
from autofit.records.trial import Trial

_PEAKS = ("peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes")


def with_plan(fixed: Trial, confirmed: Trial, timed: Trial) -> Trial:
    """It must fit with the plan and without. Its speed is the fixed split's, times the gain on the same steps."""
    assert timed.plan is not None
    evaluations = filter(None, (fixed.evaluation, confirmed.evaluation))
    figures = {name: max(getattr(fixed, name) or 0, getattr(confirmed, name) or 0) for name in _PEAKS}
    figures |= {name: getattr(fixed, name) for name in ("padding_fits", "padded_peak_bytes", "provisional")}
    return confirmed.model_copy(
        update={
            **figures,
            "plan": timed.plan,
            "tokens_per_second": speed(fixed) * timed.plan.gain,
            "timings": tuple(speed(fixed) * gain for gain in timed.plan.gains),
            "evaluation": min(evaluations, key=lambda each: (each.batch, not each.accumulation_steps), default=None),
        }
    )
