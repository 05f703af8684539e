"""Trials and runs in a few words, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import NamedTuple

from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.knob import Knob
from autofit.values import counted, format_setting

_IN_COLUMNS = ("method", "micro_batch", "accumulation", "checkpoint_layers")
LEGEND = (
    "A batch of 2 x 16 is 2 rows at a time, with gradients accumulated over 16 passes. "
    "Checkpointed layers are computed twice, to save memory."
)
METHODS_DIFFER = (
    "The methods learn differently, and only speed and memory were compared. "
    "To choose one, add method=lora or the like."
)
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


def settings_text(settings: Mapping[str, object]) -> str:
    return " ".join(format_setting(key, value) for key, value in settings.items())
