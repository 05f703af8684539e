"""A candidate's settings in words, and how two candidates differ."""

from collections.abc import Mapping
from typing import NamedTuple

from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.knob import Knob
from autofit.values import format_setting

LEGEND = "batch: micro-batch x accumulation. checkpointed: the layers with gradient checkpointing."
METHODS_DIFFER = (
    "The methods learn differently, and only speed and memory were compared. "
    "To choose one, add method=lora or the like."
)
_IN_COLUMNS = ("method", "micro_batch", "accumulation", "checkpoint_layers")


class Labels(NamedTuple):
    """A candidate in the columns of a table."""

    method: str
    batch: str
    checkpointing: str
    """The layers that are checkpointed: none, all or a count."""
    others: str
    """Precision and optimizer, then whatever is not at its stock value."""


class Setting(NamedTuple):
    label: str
    meaning: str = ""
    """Empty where the label says it all."""

    @property
    def text(self) -> str:
        return f"{self.label}: {self.meaning}" if self.meaning else self.label


def labels(candidate: Candidate) -> Labels:
    batch = f"{candidate.micro_batch} x {candidate.accumulation}"
    checkpointing = _checkpointed_layers(candidate)
    if candidate.regroups:  # Its knobs hold the fixed settings that dynamic batching overrides.
        batch, checkpointing = "dynamic", "as needed"
    return Labels(
        method=method_name(candidate.method),
        batch=batch,
        checkpointing=checkpointing,
        others=", ".join(setting.label for setting in _other_settings(candidate)),
    )


def method_name(method: str) -> str:
    return KNOBS["method"].label(Candidate(method=method)) or method


def method_with_meaning(method: str) -> str:
    meaning = KNOBS["method"].meaning(Candidate(method=method))
    return Setting(method_name(method), meaning).text


def describe(candidate: Candidate, layers: int = 0) -> str:
    """Return the method and every setting as one phrase. `layers` are the model's, if they are known."""
    return ", ".join(all_labels(candidate, layers))


def describe_without_method(candidate: Candidate, layers: int) -> str:
    return ", ".join(setting.label for setting in explained(candidate, layers))


def all_labels(candidate: Candidate, layers: int) -> list[str]:
    """Return the labels of `main_labels`, and then those of the other settings."""
    return main_labels(candidate, layers) + [setting.label for setting in _other_settings(candidate)]


def main_labels(candidate: Candidate, layers: int) -> list[str]:
    """Return the labels of the method, the split of the batch and the checkpointing."""
    return [method_name(candidate.method), _split(candidate).label, _checkpointing(candidate, layers).label]


def split_and_checkpointing(candidate: Candidate, layers: int) -> str:
    return f"{_split(candidate).label}, {_checkpointing(candidate, layers).label}"


def explained(candidate: Candidate, layers: int) -> list[Setting]:
    """Return each setting but the method, with what it means."""
    return [_split(candidate), _checkpointing(candidate, layers), *_other_settings(candidate)]


def explained_as_it_trains(trial: Trial, layers: int) -> list[Setting]:
    """Return the same for a winner. Dynamic batching overrides the split and the checkpointing that its knobs hold."""
    candidate = trial.candidate
    if not (trial.plan and candidate.regroups):
        return explained(candidate, layers)
    least = trial.plan.budgets[0][0]
    most = trial.plan.budgets[-1][0]
    if most == 0:
        checkpointing = Setting("no checkpointing")
    elif least == most:
        checkpointing = Setting(f"{most} of {layers} layers checkpointed")
    else:
        checkpointing = Setting(f"{least} to {most} of {layers} layers checkpointed", "more for a larger micro-batch")
    return [*_other_settings(candidate), checkpointing]


def winner_labels(trial: Trial, layers: int) -> list[str]:
    """Return the labels of the method, and then of the settings that it trains with."""
    return [method_name(trial.candidate.method), *(each.label for each in explained_as_it_trains(trial, layers))]


def changes(candidate: Candidate, other: Candidate, layers: int) -> str:
    """Say what `candidate` has that `other` does not."""
    theirs = main_labels(other, layers)
    found = [label for label in main_labels(candidate, layers) if label not in theirs]
    if others := other_changes(candidate, other):
        found.append(others)
    return ", ".join(found)


def other_changes(candidate: Candidate, other: Candidate) -> str:
    """Say how `candidate` differs from `other`, apart from the method, the batch and the checkpointed layers."""
    found = []
    for knob in candidate.declarations():
        if knob.name in _IN_COLUMNS:
            continue
        if knob.name == "checkpointing" and candidate.checkpointing == "none":
            continue  # The columns have said all there is about its mode.
        ours = _label(knob, candidate)
        theirs = _label(knob, other) if knob.name in other.knobs() else ""
        if ours == theirs:
            continue
        if ours:
            found.append(ours)
        elif getattr(candidate, knob.name) != getattr(other, knob.name):
            found.append(f"no {theirs}")
    return ", ".join(found)


def settings_text(settings: Mapping[str, object]) -> str:
    """Return the settings as they are typed on the command line."""
    return " ".join(format_setting(key, value) for key, value in settings.items())


def _split(candidate: Candidate) -> Setting:
    if candidate.accumulation <= 1:
        return Setting(f"micro-batch {candidate.micro_batch}, no accumulation")
    return Setting(f"micro-batch {candidate.micro_batch}, accumulation {candidate.accumulation}")


def _checkpointed_layers(candidate: Candidate) -> str:
    if candidate.checkpointing == "none":
        return "none"
    return str(candidate.checkpoint_layers or "all")


def _checkpointing(candidate: Candidate, layers: int) -> Setting:
    if candidate.checkpointing == "none":
        return Setting("no checkpointing")
    which = _checkpointed_layers(candidate)
    if layers and which == "all":
        which = f"all {layers}"
    elif layers:
        which = f"{which} of {layers}"
    layers_noun = "layer" if which == "1" else "layers"
    return Setting(
        f"{which} {layers_noun} checkpointed", "they are computed again in the backward pass, to save memory"
    )


def _other_settings(candidate: Candidate) -> list[Setting]:
    settings = []
    for knob in candidate.declarations():
        if knob.name not in _IN_COLUMNS and (label := _label(knob, candidate)):
            settings.append(Setting(label, knob.meaning(candidate)))
    return settings


def _label(knob: Knob, candidate: Candidate) -> str:
    """Return the label of the knob's value. A knob with no labels is shown as it is typed, unless it is at stock."""
    if label := knob.label(candidate):
        return label
    value = getattr(candidate, knob.name)
    has_labels = type(knob).label is not Knob.label or any(option.label for option in knob.options)
    if has_labels or value == knob.stock:
        return ""
    return format_setting(knob.name, value)
