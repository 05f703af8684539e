"""A trial in words: how it ended, its figures, and what it changes in learning."""

from autofit.records.gradient import share_text
from autofit.records.run import Run
from autofit.records.trial import Outcome, Trial
from autofit.report.wording.settings import changes
from autofit.spec.workload import Workload
from autofit.values import format_bytes

TIE_BREAKS = (
    "changes learning less",
    "recomputes less",
    "runs fewer micro-batches",
    *["is nearer to the defaults"] * 2,
)
"""One for each part of `Candidate.tie_rank`."""
_OUTCOMES = {Outcome.OOM: "out of memory", Outcome.OVER_BUDGET: "over budget", Outcome.TIMEOUT: "timed out"}


def outcome_label(trial: Trial) -> str:
    if trial.confirmed:
        return "confirmed"
    if trial.fits and trial.provisional:
        return "fits, speed provisional"
    outcome = _OUTCOMES.get(trial.outcome, str(trial.outcome))
    return f"{outcome} in {trial.phase}" if trial.phase else outcome


def speed_text(trial: Trial) -> str:
    spread = f" ±{noise:.0%}" if (noise := trial.speed_spread) is not None else ""
    return f"{trial.tokens_per_second or 0:,.0f} tokens/s{spread}" + " (provisional)" * trial.provisional


def figures_text(trial: Trial) -> str:
    figures = f"{speed_text(trial)}, {format_bytes(trial.peak_bytes or 0)}"
    return f"predicted for {trial.prediction.card}: {figures}" if trial.prediction else figures


def change_text(trial: Trial, workload: Workload) -> str:
    """What it changes in learning. Only a gradient that was compared is called exact."""
    check, users_own = trial.gradient, workload.script.fixed if workload.script else {}
    declared = trial.candidate.describe_change(users_own) * bool(trial.candidate.effects(users_own))
    declared = declared.replace("4-bit weights", "8-bit weights") if workload.load_in_8bit else declared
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


def caveats(trial: Trial) -> list[str]:
    """What the user must know before training with this trial's settings."""
    found = []
    if trial.padding_fits is False:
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
    winner = like or run.best
    if winner is None or setting.candidate == winner.candidate:
        return None
    differences = changes(setting.candidate, winner.candidate, run.layers) or "other settings"
    sentences = [f"Unlike the {'trial' if like and like != run.best else 'winner'}, this has: {differences}."]
    if not (setting.provisional or winner.provisional):
        sentences.append(f"Timed separately, it ran at {speed_text(setting)}, against {speed_text(winner)}.")
    if setting.candidate.effects() != winner.candidate.effects():
        sentences.append(setting.candidate.describe_change())
    return " ".join(sentences)


def accumulation_note(trial: Trial) -> str | None:
    if not trial.corrects_accumulation or trial.candidate.accumulation == 1:
        return None
    return (
        "The stock Trainer scales this model's gradients wrongly when it accumulates, "
        f"by up to {trial.candidate.accumulation} times. result.trainer() and result.apply(trainer) correct that."
    )
