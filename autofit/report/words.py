"""Trials and runs in a few words, for the terminal and the page alike."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autofit.knobs import Candidate
from autofit.knobs.knob import Knob
from autofit.records.gradient import share_text
from autofit.records.trial import Breakdown, Trial
from autofit.values import format_bytes, format_setting
from autofit.workload.workload import Workload

WIDTH = 80
_IN_COLUMNS = ("method", "lisa_layers", "micro_batch", "accumulation", "checkpointing", "checkpoint_layers")
_LABELLED_ELSEWHERE = (*_IN_COLUMNS, "adapter_dtype", "autocast")
_MODES = {"reentrant": "re", "non-reentrant": "nr"}

LEGEND = (
    "batch: micro-batch x accumulation. ckpt: layers checkpointed, re(entrant) or\n"
    "nr (non-reentrant). settings: weights/adapters+autocast, then the optimizer."
)


class Labels(NamedTuple):
    """A candidate in the columns of a table."""

    method: str
    batch: str
    checkpointing: str
    others: str
    """Precision and optimizer, then whatever is not at its stock value."""


def labels(candidate: Candidate) -> Labels:
    mode = candidate.checkpointing
    return Labels(
        f"{candidate.method}:{candidate.lisa_layers}" if candidate.lisa_layers else candidate.method,
        f"{candidate.micro_batch}x{candidate.accumulation}",
        mode if mode == "none" else f"{candidate.checkpoint_layers or 'all'} {_MODES.get(mode, mode)}",
        " ".join(filter(None, (_label(knob, candidate) for knob in candidate.declarations()))),
    )


def _label(knob: Knob, candidate: Candidate) -> str:
    """A declared value with no label of its own is shown as it is typed."""
    value = getattr(candidate, knob.name)
    is_declared = knob.name not in _LABELLED_ELSEWHERE and (knob.is_size or value in knob.searched)
    return knob.label(candidate) or format_setting(knob.name, value) * (is_declared and value != knob.stock)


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
    return f"{trial.outcome} in {trial.phase}" if trial.phase else str(trial.outcome)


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
        return f"{declared} Its gradient was not compared with the plain step's{why}.".strip()
    verdict = f"{declared} Otherwise exact" if declared else "Exact"
    if check.difference is None:
        return f"{verdict}: it is the plain step."
    if not check.difference:
        return f"{verdict}: its gradient equals the plain step's (measured)."
    figures = share_text(check.difference), share_text(check.rounding or 0)
    return "{}: its gradient is off the plain step's by {}, and rounding alone gives {} (measured).".format(
        verdict, *figures
    )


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


def gain_without_plan(trial: Trial) -> str | None:
    """For whatever can carry the fixed split alone."""
    if not trial.plan:
        return None
    return f"This is a fixed split, which fits. Planned steps were {trial.plan.gain:.2f} times as fast."


def accumulation_warning(trial: Trial) -> str | None:
    if not trial.corrects_accumulation or trial.candidate.accumulation == 1:
        return None
    return (
        "The stock Trainer scales this model's gradients wrongly when it accumulates, "
        f"by up to {trial.candidate.accumulation} times. result.trainer() corrects that; bare arguments cannot."
    )
