"""Trials and runs in a few words, for the terminal and the page alike."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autofit.records.gradient import share_text
from autofit.records.run import Run
from autofit.records.trial import Breakdown, Outcome, Trial
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.knob import Knob
from autofit.spec.workload import Workload
from autofit.values import counted, format_bytes, format_setting

WIDTH = 80
_IN_COLUMNS = ("method", "micro_batch", "accumulation", "checkpoint_layers")
LEGEND = (
    "A batch of 2 x 16 is 2 rows at a time, with gradients accumulated over 16 passes. "
    "Checkpointed layers are computed twice, to save memory."
)
METHODS_DIFFER = (
    "The methods learn differently, and only speed and memory were compared. "
    "To choose one, add method=lora or the like."
)
TIE_BREAKS = (
    "changes learning less",
    "recomputes less",
    "runs fewer micro-batches",
    *["is nearer to the defaults"] * 2,
)
"""One for each part of `Candidate.tie_rank`."""
_OUTCOMES = {Outcome.OOM: "out of memory", Outcome.OVER_BUDGET: "over budget", Outcome.TIMEOUT: "timed out"}
_CHECKPOINTED = "they are computed again in the backward pass, to save memory"


class Labels(NamedTuple):
    """A candidate in the columns of a table."""

    method: str
    batch: str
    checkpointing: str
    """The layers that are checkpointed: none, all or a count."""
    others: str
    """Precision and optimizer, then whatever is not at its stock value."""


def labels(candidate: Candidate) -> Labels:
    return Labels(
        method_name(candidate.method),
        f"{candidate.micro_batch} x {candidate.accumulation}",
        "none" if candidate.checkpointing == "none" else str(candidate.checkpoint_layers or "all"),
        ", ".join(label for label, _ in _other_settings(candidate)),
    )


def method_name(method: str) -> str:
    return KNOBS["method"].label(Candidate(method=method)) or method


def method_meaning(method: str) -> str:
    return KNOBS["method"].meaning(Candidate(method=method))


def describe(candidate: Candidate, layers: int = 0, with_method: bool = True) -> str:
    """All of it, in words. `layers` are the model's, if they are known."""
    return ", ".join(
        [*[method_name(candidate.method)] * with_method, *(label for label, _ in explained(candidate, layers))]
    )


def explained(candidate: Candidate, layers: int) -> list[tuple[str, str]]:
    """Each setting beside the method, with what it means where its label does not say."""
    rows, passes = counted(candidate.micro_batch, "row"), candidate.accumulation
    batch = f"{rows} x {passes} accumulation steps" if passes > 1 else f"{rows} at once"
    count = labels(candidate).checkpointing
    of_all = f"all {layers}" if count == "all" else f"{count} of {layers}"
    checkpointing = (f"{of_all if layers else count} layers checkpointed", _CHECKPOINTED)
    if count == "none":
        checkpointing = ("no checkpointing", "no layer is computed twice")
    examples = counted(candidate.micro_batch, "example")
    split = f"{examples} at a time, {passes} times for each optimizer step" * (passes > 1)
    return [(batch, split), checkpointing, *_other_settings(candidate)]


def changes(candidate: Candidate, other: Candidate, layers: int) -> str:
    """How `candidate` differs from `other`, in words."""
    ours, theirs = (describe(each, layers).split(", ")[:3] for each in (candidate, other))
    columns = (label for label in ours if label not in theirs)
    return ", ".join(filter(None, [*columns, other_changes(candidate, other)]))


def other_changes(candidate: Candidate, other: Candidate) -> str:
    """Beside the method, the batch and the checkpointed layers."""
    found = []
    # With no checkpointing, the columns have said all there is about its mode.
    for knob in (k for k in candidate.declarations() if k.name != "checkpointing" or candidate.checkpointing != "none"):
        ours, theirs = _label(knob, candidate), _label(knob, other) if knob.name in other.knobs() else ""
        if (
            knob.name not in _IN_COLUMNS
            and ours != theirs
            and (ours or getattr(candidate, knob.name) != getattr(other, knob.name))
        ):
            found.append(ours or f"no {theirs}")
    return ", ".join(found)


def _other_settings(candidate: Candidate) -> list[tuple[str, str]]:
    knobs = (knob for knob in candidate.declarations() if knob.name not in _IN_COLUMNS)
    return [(label, knob.meaning(candidate)) for knob in knobs if (label := _label(knob, candidate))]


def _label(knob: Knob, candidate: Candidate) -> str:
    """A knob that has no labels of its own is shown as it is typed."""
    value = getattr(candidate, knob.name)
    has_labels = type(knob).label is not Knob.label or any(option.label for option in knob.options)
    return knob.label(candidate) or format_setting(knob.name, value) * (not has_labels and value != knob.stock)


def explained_lines(pairs: Iterable[tuple[str, str]], indent: str = "  ") -> list[str]:
    lines = (f"{label}: {meaning}" if meaning else label for label, meaning in pairs)
    return [paragraph(line, indent, f"{indent}  ") for line in lines]


def paragraph(text: str, indent: str = "", following: str = "", width: int = WIDTH) -> str:
    """Broken at spaces only, so that paths and settings stay whole."""
    wrapper = textwrap.TextWrapper(width, indent, following or indent, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


def notes(texts: Iterable[str]) -> list[str]:
    return [paragraph(f"Note: {text}", following="  ") for text in texts]


def breakdown_lines(breakdown: Breakdown, more: Mapping[str, int] = {}) -> list[str]:
    return [f"  {part:<16}{format_bytes(size):>10}" for part, size in {**breakdown.parts(), **more}.items() if size]


def settings_text(settings: Mapping[str, object]) -> str:
    return " ".join(format_setting(key, value) for key, value in settings.items())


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
