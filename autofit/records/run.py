"""A whole search as it is saved in result.json."""

from typing import Literal

from autofit.devices.types import CUDA, DEVICE_TYPES, DeviceType
from autofit.hf.versions import has_renamed_checkpointing
from autofit.records.gradient import GradientCheck
from autofit.records.prediction import PlannedCard
from autofit.records.record import Record
from autofit.records.trial import Breakdown, Trial
from autofit.spec.knobs import Value
from autofit.spec.origin import Origin
from autofit.spec.workload import Workload

FORMAT = 1

Evidence = Literal["measured", "predicted", "estimated"]


class Environment(Record):
    device: str = ""
    """cpu or cuda."""
    device_name: str = ""
    versions: dict[str, str] = {}
    settings: dict[str, str] = {}
    """Environment variables and thread counts that the figures hold for."""

    @property
    def type(self) -> DeviceType:
        return DEVICE_TYPES.get(self.device, CUDA)

    @property
    def has_renamed_checkpointing(self) -> bool:
        return has_renamed_checkpointing(self.versions.get("transformers", "0.0"))


class Remedy(Record):
    """A change to the command that may make the workload fit. `evidence` says how that is known."""

    settings: dict[str, Value]
    evidence: Evidence
    peak_bytes: int
    is_uncertain: bool = False


class Diagnosis(Record):
    """Why nothing fits, told of the candidate that came closest."""

    knobs: dict[str, Value]
    phase: str
    evidence: Evidence
    """Where the shortfall and the breakdown come from."""
    needed_bytes: int
    shortfall_bytes: int
    """Where the evidence is estimated, these two are no bounds: the truth may be lower or higher."""
    least_bytes: int = 0
    """What every candidate is sure to need: its weights, gradients and optimizer state. 0 if that is not known."""
    breakdown: Breakdown
    remedies: tuple[Remedy, ...] = ()
    helps_most: Remedy | None = None
    """The change that saves the most, where no other knob or method is enough."""
    other_processes: str | None = None

    @property
    def has_figure(self) -> bool:
        """False if a trial ran out where the formula has it fit. Then `needed_bytes` only says "over the budget"."""
        return self.evidence != "estimated" or self.needed_bytes <= sum(self.breakdown.parts().values())


class Length(Record):
    """One of the lengths that were compared or, for seq=max, a card's longest."""

    seq: int
    card: str | None = None
    best: Trial | None = None
    """None if nothing fits."""
    too_long: int | None = None
    """The next length that seq=max tried, which did not fit. None where the model's own limit fitted."""
    row_tokens: float | None = None
    """The mean length of the data's rows, once they are cut to `seq`."""
    folder: str | None = None
    """Where the search at this length was saved."""
    by_method: tuple[Trial, ...] = ()
    """In a plan that compares lengths: each method's best fit, or else its smallest candidate."""
    method: str | None = None
    """The method whose longest this is, if it is not the longest of any."""


class CardCount(Record):
    """One of the numbers of cards that a plan compares, for one kind of card."""

    card: str
    processes: int
    effective_batch: int
    """The same in every row, unless a config gives the batch of one process."""
    price: float | None = None
    """What the user pays for an hour of all these cards."""
    best: Trial | None = None
    """None if nothing fits."""
    by_method: tuple[Trial, ...] = ()
    """Each method's best fit, or else its smallest candidate."""


class Suggestion(Record):
    """A faster setting that tuning measured and did not take, because it changes learning."""

    settings: dict[str, Value]
    change: str
    tokens_per_second: float


class Unmeasured(Record):
    """Work that a complete answer needs, and that the time limit left no room for."""

    what: str
    seconds: float
    """How long it is predicted to take."""


class Launch(Record):
    """How to start the winner's job, when it has several processes."""

    command: str
    accelerate_config: dict[str, Value]


class TuningKey(Record):
    """What a tuning's answer depends on. A later start of the script that has the same key reuses it."""

    parts: dict[str, str]
    """A digest of each thing that the trials depend on, under the name that the user is told if it changes."""
    search: str
    """A digest of the settings that only choose the trials, such as `time`. With others, the search goes on."""
    room_bytes: int
    """What the rank with the least room could still take, as tuning began."""


class Run(Record):
    format: int = FORMAT
    evidence: Literal["measured", "predicted"] = "measured"
    complete: bool = False
    budget_bytes: int
    workload: Workload
    environment: Environment = Environment()
    best: Trial | None = None
    trials: tuple[Trial, ...] = ()

    memory_bytes: int | None = None
    """The budget with its headroom."""
    allow_spill: bool = False
    prefer: str = "speed"
    choices: dict[str, tuple[Value, ...]] = {}
    """The values that were searched."""
    cards: tuple[PlannedCard, ...] = ()
    """What a plan compares."""
    price: float | None = None
    """What the user pays for an hour of a search's device."""
    lengths: tuple[Length, ...] = ()
    finds_longest: bool = False
    """Whether `seq` was max."""
    longest_by_method: tuple[Length, ...] = ()
    """For a plan with seq=max: one for each card and method."""
    card_counts: tuple[CardCount, ...] = ()
    elsewhere: tuple[CardCount, ...] | None = None
    """Where the methods fit that fit on none of a plan's cards. None if that was not looked for."""
    layers: int = 0
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    gradient_checks: tuple[GradientCheck, ...] = ()
    """Every check that has run: the probes before the first trial, and the winners' own."""
    plan_trials: tuple[Trial, ...] = ()
    """The screens, confirmations and timings behind the dynamic batching among `trials`."""
    before: Trial | None = None
    """The screen of the settings that the user began with."""
    baseline: Trial | None = None
    """The user's settings, or else the fastest of `stock_trials`, timed as the winner was."""
    stock_trials: tuple[Trial, ...] = ()
    """The trials of what stock Trainer arguments can say. With none, the baseline is merely a safe setting."""
    too_large: Trial | None = None
    """The nearest setting that would be faster than the winner, and does not fit."""
    launch: Launch | None = None
    origin: Origin | None = None
    """The training config that the search began from."""
    offers: tuple[Suggestion, ...] = ()
    diagnosis: Diagnosis | None = None
    unmeasured: tuple[Unmeasured, ...] = ()
    gave_up: bool = False
    """It ended with no winner because of errors, rather than being interrupted."""
    seconds: float = 0.0
    steering: str | None = None
    """A digest of what chose its trials, such as `time`. A search that is run again with another goes on."""
    key: TuningKey | None = None

    def has_grown_by(self, more_bytes: int) -> bool:
        """Return whether so much more memory is more than the free memory moves by itself."""
        of_the_caller = self.environment.type.margin_bytes if self.key else 0  # A tuning gets what its caller leaves.
        return more_bytes > max(0.02 * self.budget_bytes, of_the_caller)

    def may_gain_from(self, more_bytes: int) -> bool:
        """Return whether memory held this search back, and so much more may let something faster fit."""
        ran_out = any(trial.ran_out for trial in (*self.trials, *self.plan_trials))
        return bool(self.too_large or self.diagnosis or ran_out) and self.has_grown_by(more_bytes)
