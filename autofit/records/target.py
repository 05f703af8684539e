"""A way to train that cannot express every winner, such as bare arguments or another framework's file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from autofit.errors import BadInput
from autofit.records.queries import confirmations
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.spec.knobs import Candidate, Choices


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    """Words that complete "No setting that ... can express", such as "a file for axolotl"."""
    instead: str
    """The sentence that ends each error, and says what to use in its place."""
    choices: Choices = field(default_factory=dict)
    """The values that it can express. They replace the run's, and a knob that is left out keeps the run's."""
    workload: Mapping[str, object] = field(default_factory=dict)
    """The workload's fields as it has them. If one differs from the run's, no saved trial holds for it."""
    accepts: Callable[[Trial], bool] = lambda _: True
    """Has the last word on each trial that fitted."""
    scales_accumulation: bool = False
    """Whether it corrects the gradient of a model that the stock Trainer scales wrongly when it accumulates."""
    companion: Callable[[Candidate], Candidate] = lambda candidate: candidate
    """Gives another candidate that the user may end up training with, and which must therefore fit as well."""

    @property
    def wanted(self) -> str:
        """What is looked for, in words that follow "no" or "the fastest"."""
        return f"setting that {self.name} can express"

    def changes_workload(self, run: Run) -> bool:
        return any(getattr(run.workload, name) != value for name, value in self.workload.items())

    def expresses(self, trial: Trial) -> bool:
        """Return whether it has each of the trial's knobs, and trains with them to the right gradient."""
        knobs = trial.candidate.knobs()
        if any(knobs[name] not in values for name, values in self.choices.items() if name in knobs):
            return False
        if stock_trainer_scales_wrongly(trial) and not self.scales_accumulation:
            return False
        return trial.candidate.batching == "fixed" and self.accepts(trial)

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{problem} {self.instead}")


class OneTrial(Target):
    """Expresses one candidate alone, so asking for its best setting confirms that candidate."""

    @classmethod
    def of(cls, trial: Trial) -> "OneTrial":
        knobs = trial.fixed_split.knobs()
        choices: Choices = {name: (value,) for name, value in knobs.items() if name != "accumulation"}
        instead = "Leave trial= out to use the winner, or search again with that trial's knobs pinned."
        return cls(name="trial=", instead=instead, choices=choices, scales_accumulation=True)

    @property
    def wanted(self) -> str:
        return "setting with that trial's knobs"


class SettingFinder(Protocol):
    """What a Result is handed to measure with, since it may not import the workers' side."""

    def best_for(self, target: Target, like: Trial | None = None) -> Run: ...


def stock_trainer_scales_wrongly(trial: Trial) -> bool:
    # A model that ignores the label count gets its gradient multiplied by the micro-batches, and by the ranks.
    candidate = trial.candidate
    return trial.corrects_accumulation and (candidate.accumulation > 1 or candidate.parallel is not None)


def confirmed_as_it_is(run: Run, target: Target, like: Trial) -> Trial | None:
    """Return `like`, or the fixed split under its dynamic batching, if that serves the target with no new trial."""
    if target.changes_workload(run):
        return None
    fixed = like if like.candidate.batching == "fixed" else confirmations(run).get(like.fixed_split)
    if fixed is not None and fixed.confirmed and target.expresses(fixed):
        return fixed
    return None
