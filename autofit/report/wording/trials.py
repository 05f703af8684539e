"""A trial in words: how it ended, its figures, and what it changes in learning."""

from autofit.records.gradient import share_text
from autofit.records.ranking import is_sure_fit
from autofit.records.run import Run
from autofit.records.trial import Outcome, Trial
from autofit.report.wording.settings import changes, method_name
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload
from autofit.values import counted, format_bytes

_LEAST_SPREAD = 0.01
_OUTCOMES = {Outcome.OOM: "out of memory", Outcome.OVER_BUDGET: "over budget", Outcome.TIMEOUT: "timed out"}


def outcome_label(trial: Trial) -> str:
    if trial.confirmed:
        return "confirmed"
    if trial.fits and trial.provisional:
        return "fits, only roughly timed"
    outcome = _OUTCOMES.get(trial.outcome, str(trial.outcome))
    return f"{outcome} in {trial.phase}" if trial.phase else outcome


def method_with_doubt(trial: Trial) -> str:
    """Return the name of the trial's method, with a remark if it is not sure to fit."""
    name = method_name(trial.candidate.method)
    return name if is_sure_fit(trial) else f"{name} (may not fit)"


def speed_text(trial: Trial) -> str:
    text = f"{trial.tokens_per_second or 0:,.0f} tokens/s"
    if trial.plan:  # Its steps hold other rows each, so their spread is no noise.
        text += f" over {counted(len(trial.timings), 'step')} of your data" if trial.timings else ""
    elif trial.speed_spread is not None:
        text += f" ±{max(trial.speed_spread, _LEAST_SPREAD):.0%}"
    if trial.provisional:
        text += " (a rough timing)"
    return text


def figures_text(trial: Trial) -> str:
    figures = f"{speed_text(trial)}, {format_bytes(trial.peak_bytes or 0)}"
    return f"predicted for {trial.prediction.card}: {figures}" if trial.prediction else figures


def figures_or_outcome(trial: Trial) -> str:
    return figures_text(trial) if trial.fits else outcome_label(trial)


def change_text(trial: Trial, workload: Workload) -> str:
    """Say what the trial changes in learning. Only a gradient that was compared is called exact."""
    declared = _declared_change(trial.candidate, workload)
    check = trial.gradient
    if check and check.accepted:
        return f"{check.accepted} {declared}".strip()
    if not (check and check.is_exact):
        why = f" ({check.problem})" if check else ""
        return f"{declared} Its gradient was not checked against an untuned step's{why}.".strip()
    verdict = f"{declared} Otherwise exact" if declared else "Exact"
    if check.difference is None:
        return f"{verdict}: it is the untuned step."
    if not check.difference:
        return f"{verdict}: its gradient equals an untuned step's (measured)."
    measured = f"they differ by {share_text(check.difference)}"
    if check.rounding is not None:
        measured += f", and rounding alone gives about {share_text(check.rounding)}"
    return f"{verdict}: its gradient equals an untuned step's to within rounding (measured: {measured})."


def _declared_change(candidate: Candidate, workload: Workload) -> str:
    """Say what the knobs are known to change, beyond what the user's own script has chosen."""
    if not candidate.effects(workload.owner):
        return ""
    text = candidate.describe_change(workload.owner)
    if workload.load_in_8bit:
        return text.replace("4-bit weights", "8-bit weights")
    return text


def caveats(trial: Trial, *, recovers: bool = False) -> list[str]:
    """Return what the user must know before training with this trial's settings.

    A run that `recovers` from an OOM is spared what would only slow it down.
    """
    found = []
    if trial.padding_fits is False and not recovers:
        found.append(
            "A row that is padded to full length needs a full attention mask, and ran over the budget. "
            "Let the collator pad to the longest row, which at a micro-batch of 1 adds nothing."
        )
    if trial.spilled_bytes:
        found.append(
            f"{format_bytes(trial.spilled_bytes)} of paged optimizer state is not in the peak. "
            "Its speed when it spills to the host is unmeasured."
        )
    return found


def given_up(run: Run, setting: Trial, like: Trial | None = None) -> str | None:
    """Say how a setting for a narrower target differs from the winner, or from `like`. None if it does not."""
    original = like or run.best
    if original is None or setting.candidate == original.candidate:
        return None
    name = "winner" if original == run.best else "trial"
    differences = changes(setting.candidate, original.candidate, run.layers) or "other settings"
    sentences = [f"Unlike the {name}, this has: {differences}."]
    if not (setting.provisional or original.provisional):
        sentences.append(f"Timed separately, it ran at {speed_text(setting)}, against {speed_text(original)}.")
    if setting.candidate.effects() != original.candidate.effects():
        sentences.append(setting.candidate.describe_change())
    return " ".join(sentences)
