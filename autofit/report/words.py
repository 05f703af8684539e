"""Trials and runs in a few words, for the terminal and the page alike."""

from collections.abc import Mapping

from autofit.knobs import Candidate
from autofit.records.trial import Trial
from autofit.values import format_bytes, format_setting

_MODES = {"reentrant": "re", "non-reentrant": "nr"}

LEGEND = (
    "batch: micro-batch x accumulation. ckpt: layers checkpointed, re(entrant) or\n"
    "nr (non-reentrant). settings: weights/adapters+autocast, then the optimizer."
)


def method_label(candidate: Candidate) -> str:
    return f"{candidate.method}:{candidate.lisa_layers}" if candidate.lisa_layers else candidate.method


def batch_label(candidate: Candidate) -> str:
    return f"{candidate.micro_batch}x{candidate.accumulation}"


def checkpoint_label(candidate: Candidate) -> str:
    if candidate.checkpointing == "none":
        return "none"
    return f"{candidate.checkpoint_layers or 'all'} {_MODES.get(candidate.checkpointing, candidate.checkpointing)}"


def other_labels(candidate: Candidate) -> str:
    """Precision and optimizer, then whatever is not at its usual value."""
    return " ".join(label for knob in candidate.declarations() if (label := knob.label(candidate)))


def settings_text(settings: Mapping[str, object]) -> str:
    return " ".join(format_setting(key, value) for key, value in settings.items())


def outcome_label(trial: Trial) -> str:
    if trial.confirmed:
        return "confirmed"
    return f"{trial.outcome} in {trial.phase}" if trial.phase else str(trial.outcome)


def figures_text(trial: Trial) -> str:
    figures = f"{trial.tokens_per_second or 0:,.0f} tokens/s, {format_bytes(trial.peak_bytes or 0)}"
    return f"predicted for {trial.prediction.card}: {figures}" if trial.prediction else figures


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


def accumulation_warning(trial: Trial) -> str | None:
    if not trial.corrects_accumulation or trial.candidate.accumulation == 1:
        return None
    return (
        "The stock Trainer scales this model's gradients wrongly when it accumulates, "
        f"by up to {trial.candidate.accumulation} times. result.trainer() corrects that; bare arguments cannot."
    )
