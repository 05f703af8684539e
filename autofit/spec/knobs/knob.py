"""What a knob declares. docs/development.md#adding-a-knob has a worked example."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from autofit import values
from autofit.devices.types import Feature
from autofit.spec.facts import SearchContext as SearchContext
from autofit.spec.keys import WorkloadSettings as WorkloadSettings
from autofit.spec.owners import Owner
from autofit.spec.workload import Workload as Workload

if TYPE_CHECKING:
    from autofit.spec.knobs.candidate import Candidate as Candidate
else:
    Candidate = Any  # Its fields come from the knobs, so it cannot exist before them.

Value = bool | int | str
Choices = dict[str, tuple[Value, ...]]
ANY = "any"
"""Stands for every value of a size that the workload allows."""
EFFECT_KINDS = ("method", "optimizer", "numerics")


class Effect(NamedTuple):
    """A change to learning. A value without one must leave the gradient as it is, and is checked for that."""

    words: str
    kind: str = "numerics"
    """One of EFFECT_KINDS."""
    counts: bool = True
    """Whether it counts against the candidate in a ranking. Computing in bf16 does not."""


class Cost(NamedTuple):
    """A rough guess, against the knob's first value. It orders the trials, and decides nothing."""

    speed: float = 1.0
    activations: float = 1.0
    """The share that remains of what a layer's norms and pointwise operations keep for backward."""
    chunks_loss: bool = False
    warm_up: float = 0.0
    """The seconds that it takes before the first step."""
    layer_warm_up: float = 0.0
    """The seconds that each layer adds to that."""

    def warm_up_seconds(self, layers: int) -> float:
        return self.warm_up + self.layer_warm_up * layers


class Rule(NamedTuple):
    """Leaves candidates out before any trial."""

    reason: str
    breaks: Callable[[Candidate], object]
    unless_named: tuple[str, ...] = ()
    """Set when the candidate would run but is not worth a trial. Naming one of these knobs lifts the rule."""
    binds_tuning: bool = False
    """Whether it holds for a user's own script, which is otherwise measured however odd it is."""
    binds_search: bool = True
    """Whether it holds where autofit builds the model."""
    is_obvious: bool = False
    """Nobody would miss what it leaves out, so it is printed only when it stops a search."""


def always(candidate: Candidate) -> bool:
    """The test of a rule that depends on the workload alone."""
    return True


@dataclass(frozen=True)
class Option:
    """One value of a knob."""

    value: Value
    label: str = ""
    """Its name in a list of settings, in plain words. A value that goes without saying has none."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The TrainingArguments fields that turn it on."""
    beyond_arguments: str = ""
    """What it needs that TrainingArguments cannot say, in words. `{c}` is the candidate."""
    needs_trainer: bool = False
    """Only a Trainer that autofit builds or changes can have it: no arguments, model, callback or config brings it."""
    effect: Effect | None = None
    cost: Cost = Cost()
    package: str = ""
    """A package that it needs. Its applier says whether that can be used."""
    feature: Feature | None = None
    """What it needs of the device."""
    needs_own_worker: bool = False
    """It changes the whole process for good."""
    is_traced: bool = True
    """Whether `plan` can follow it."""
    is_searched: bool = True
    checked_against: Value | None = None
    """The value that the gradient check's plain step has in its place, if the knob needs a reload."""
    meaning: str = ""
    """What it does, for someone who meets its label for the first time."""


class Knob:
    """A subclass's docstring is its line in `--help` and in the docs. Its methods see candidates that it applies to."""

    name: ClassVar[str]
    options: ClassVar[tuple[Option, ...]] = ()
    """Its values. The first is the stock one: what training does without the knob."""
    spellings: ClassVar[Mapping[str, str]] = {}
    is_optional: ClassVar[bool] = False
    """A candidate may have no value for it: see `applies`."""
    is_for: ClassVar[str] = ""
    """Which searches have the knob, in words, if only some do. See `exists`."""
    is_implied: ClassVar[bool] = False
    """An optional knob that is at stock wherever it applies and is not given, as in runs saved before it existed."""
    is_size: ClassVar[bool] = False
    is_extra: ClassVar[bool] = False
    """Candidates start at its first searched value. The others are tried on the leader alone."""
    follows_winner: ClassVar[bool] = False
    """The sampler leaves it at stock. It is measured afterwards, on top of the confirmed winner."""
    needs_reload: ClassVar[bool] = False
    """Candidates that differ in it cannot share one loaded model."""
    is_fixed_by_checkpoint: ClassVar[bool] = False
    """A checkpoint that is stored quantized has settled it."""
    is_tuned: ClassVar[bool] = False
    """`tune` and `tune_trainer` can change it."""
    needs_trainer: ClassVar[bool] = False
    """It changes the model, so `tune_trainer` searches it and `tune` does not."""
    speed_spread: ClassVar[float] = 0.03
    """How far its effect on speed may be from the guess. An untried value is worth a trial if that could win."""
    may_save_memory: ClassVar[bool] = False
    """Its other values are tried before a method is said not to fit."""
    shapes_gradient: ClassVar[bool] = True
    """It acts in the forward or the backward pass, so the gradient check covers it."""

    @property
    def stock(self) -> Value:
        return self.options[0].value

    @property
    def searched(self) -> tuple[Value, ...]:
        return tuple(option.value for option in self.options if option.is_searched)

    def read(self, key: str, given: object) -> Any:
        if isinstance(self.stock, bool):
            return values.boolean(key, given)
        names = [str(option.value) for option in self.options]
        return values.one_of(*names, spellings=self.spellings)(key, given)

    def read_all(self, key: str, given: object) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self.read(key, item) for item in values.items(key, given)))

    def obstacle(self, value: Value) -> str | None:
        """Return why a value that it reads cannot be measured here, and what to do. The words follow "NAME=VALUE"."""
        return None

    def values_needing_trainer(self, among: Iterable[Value]) -> list[Value]:
        needing = [option.value for option in self.options if option.needs_trainer]
        return [value for value in among if value in needing]

    def option(self, candidate: Candidate) -> Option:
        return self.option_for(getattr(candidate, self.name))

    def option_for(self, value: Value) -> Option:
        """Return the value's option. A saved run or a user's own script may have a value that is not declared."""
        for option in self.options:
            if option.value == value:
                return option
        return Option(value)

    def exists(self, settings: WorkloadSettings) -> bool:
        """Return whether a search with these settings has the knob at all."""
        return True

    def applies(self, candidate: Candidate) -> bool:
        """Return whether the candidate needs a value for it. Look only at the knobs that are declared earlier."""
        return True

    def rules(self, context: SearchContext) -> Iterable[Rule]:
        return ()

    def label(self, candidate: Candidate) -> str:
        return self.option(candidate).label

    def meaning(self, candidate: Candidate) -> str:
        return self.option(candidate).meaning

    def effect(self, candidate: Candidate) -> Effect | None:
        return self.option(candidate).effect

    def effect_for(self, candidate: Candidate, owner: Owner) -> Effect | None:
        """Return its change to learning, less what the owner's own script has chosen."""
        return None if self.name in owner.fixed_knobs else self.effect(candidate)

    def plain(self, candidate: Candidate) -> Value:
        """Return its value in the plain step: stock, unless the candidate's needs a reload or changes learning."""
        option = self.option(candidate)
        if option.checked_against:
            return option.checked_against
        if not self.options or self.needs_reload or self.effect(candidate):
            return option.value
        return self.stock

    def cost(self, candidate: Candidate) -> Cost:
        return self.option(candidate).cost

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        return self.option(candidate).arguments

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        return self.option(candidate).beyond_arguments.format(c=candidate)


def declared_in(families: Iterable[ModuleType], base: type) -> list[Any]:
    """Return an instance of each subclass of `base` that the modules define, in their order."""
    instances = []
    for family in families:
        for member in vars(family).values():
            if isinstance(member, type) and issubclass(member, base) and member.__module__ == family.__name__:
                instances.append(member())
    return instances


class Size(Knob):
    """A count. Within one recipe, memory rises and falls with the sizes alone."""

    is_size = True
    is_tuned = True
    stock = 1
    searched = (ANY,)
    words: ClassVar[tuple[str, ...]] = (ANY,)
    count: ClassVar[tuple[int, int, int]]
    """The least value, the greatest, and an example for an error."""

    def read(self, key: str, given: object) -> Any:
        word = str(given).strip().lower()
        return word if word in self.words else values.whole_number(*self.count)(key, given)
