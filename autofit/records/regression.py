"""Whether a saved winner, measured again, has got worse beyond noise."""

from autofit.records.folder import differences
from autofit.records.record import Record
from autofit.records.run import Environment
from autofit.records.trial import Trial
from autofit.values import format_bytes

MEMORY_NOISE = 0.03
"""Memory has got worse when it grew by more than this share, and by more than the device's margin."""
SPEED_NOISE = 0.10


class Check(Record):
    then: Trial
    now: Trial
    regressions: tuple[str, ...]
    speed_is_judged: bool
    """Speed is judged only on the same kind of GPU. A CPU's is too noisy, and another card's is no regression."""
    why_speed_is_not_judged: str | None = None
    differences: tuple[str, ...]


def compare(then: Trial, now: Trial, saved: Environment, today: Environment) -> Check:
    why_not = _why_speeds_do_not_compare(saved, today)
    speed_is_judged = why_not is None
    regressions = []
    if not now.fits:
        what = "It no longer fits" if now.ran_out else "It no longer runs as it was measured"
        regressions.append(f"{what} ({now.outcome} in {now.phase}): {now.reason}")
    evaluation_batch = then.evaluation.batch if then.evaluation else then.candidate.micro_batch
    if now.evaluation and now.evaluation.batch < evaluation_batch:
        regressions.append(f"Its evaluation now fits only at a batch of {now.evaluation.batch}.")
    # The context is the card's and the driver's. It counts toward the fit, and is no fault of the training.
    before = (then.needed_bytes or 0) - then.context_bytes
    after = (now.needed_bytes or 0) - now.context_bytes
    if after - before > max(MEMORY_NOISE * before, today.type.margin_bytes):
        regressions.append(f"It needs {format_bytes(after - before)} more memory.")
    if speed_is_judged and now.tokens_per_second and then.tokens_per_second:
        loss = 1 - now.tokens_per_second / then.tokens_per_second
        if loss > SPEED_NOISE:
            regressions.append(f"It is {loss:.0%} slower.")
    changed = differences(_facts_of(saved), _facts_of(today))
    return Check(
        then=then,
        now=now,
        regressions=tuple(regressions),
        speed_is_judged=speed_is_judged,
        why_speed_is_not_judged=why_not,
        differences=tuple(changed),
    )


def _why_speeds_do_not_compare(saved: Environment, today: Environment) -> str | None:
    if saved.device_name != today.device_name:
        return "they are from different devices"
    then, now = (environment.settings.get("threads") for environment in (saved, today))
    if then != now:
        return f"the number of threads was {then}, and is {now}"
    if not saved.type.speed_repeats:
        return "a CPU's speed moves with whatever else the machine is doing"
    return None


def _facts_of(environment: Environment) -> dict[str, str]:
    return {"device": environment.device_name, **environment.versions, **environment.settings}
