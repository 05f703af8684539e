"""One value for each knob, and what the knobs together say about it."""

import functools
import math
from collections import namedtuple
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from autofit.hf.versions import with_checkpointing_names
from autofit.spec.knobs.declared import KNOBS, SIZE_KNOBS
from autofit.spec.knobs.knob import EFFECT_KINDS, Cost, Effect, Knob, Option, Value
from autofit.spec.knobs.method import ADAPTER_METHODS, METHODS
from autofit.spec.optimizers import Optimizer, optimizer_named
from autofit.spec.owners import Owner
from autofit.spec.source import MAX_LAYERS
from autofit.spec.workload import Workload

if TYPE_CHECKING:

    class _Values(tuple[Any, ...]):
        def __new__(cls, *values: Any, **knobs: Any) -> Self: ...
        def __getattr__(self, knob: str) -> Any: ...

else:
    _DEFAULTS = [None if knob.is_optional else knob.stock for knob in KNOBS.values()]
    _Values = namedtuple("_Values", KNOBS, defaults=_DEFAULTS)

_UNSIZED = {name: None if KNOBS[name].is_optional else 0 for name in SIZE_KNOBS}
_LOADING = [name for name, knob in KNOBS.items() if knob.needs_reload]
_IMPLIED = [knob for knob in KNOBS.values() if knob.is_implied]
_cached = functools.lru_cache(maxsize=2**16)  # A search asks the same of the same small tuples many times.


class ChangeRank(NamedTuple):
    """How much a candidate changes learning. Lower is less, and the fields count in this order."""

    method: int
    has_other_optimizer: bool
    numerics: int
    fewer_lisa_layers: int


class Candidate(_Values):
    """One value for each knob. None marks a knob that does not apply, such as `adapter_dtype` without adapters."""

    __slots__ = ()

    def __new__(cls, *values: Any, **knobs: Any) -> "Candidate":
        return super().__new__(cls, *values, **knobs).with_knobs()

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, Any]) -> "Candidate":
        return cls(**{name: value for name, value in knobs.items() if name in KNOBS})

    def knobs(self) -> dict[str, Value]:
        return {name: value for name, value in zip(KNOBS, self, strict=True) if value is not None}

    def with_knobs(self, **knobs: Any) -> "Candidate":
        """Return a copy with these values. An implied knob that then applies, and has none, gets its stock one."""
        changed = self._replace(**knobs)
        missing = {
            knob.name: knob.stock for knob in _IMPLIED if getattr(changed, knob.name) is None and knob.applies(changed)
        }
        return changed._replace(**missing) if missing else changed

    def changed(self, **knobs: Any) -> "Candidate":
        """Return a copy with these values, and without the knobs that then no longer apply."""
        changed = self.with_knobs(**knobs)
        return changed.with_knobs(**{name: None for name, knob in KNOBS.items() if not knob.applies(changed)})

    @property
    @_cached
    def recipe(self) -> "Candidate":
        """The candidate without its sizes."""
        return self._replace(**_UNSIZED)

    @property
    def loading(self) -> tuple[object, ...]:
        """Candidates that agree on this can share one loaded model."""
        return tuple(getattr(self, name) for name in _LOADING)

    @property
    def with_fixed_split(self) -> "Candidate":
        """The candidate with the fixed split that dynamic batching regroups."""
        return self.changed(batching="fixed")

    @property
    def regroups(self) -> bool:
        """Whether a step's rows are put in other groups. Flat batching with no `micro_tokens` keeps the fixed ones."""
        return self.batching == "sorted" or (self.batching == "flat" and self.micro_tokens is not None)

    def checkpointed(self, layers: int) -> int:
        """Return how many of the model's `layers` are checkpointed."""
        if self.checkpointing == "none":
            return 0
        return self.checkpoint_layers if isinstance(self.checkpoint_layers, int) else layers

    @property
    def has_adapters(self) -> bool:
        return self.method in ADAPTER_METHODS

    def has_second_model(self, workload: Workload) -> bool:
        """Return whether a search loads a reference model. With adapters, it is the model with those turned off."""
        return workload.has_reference and not (self.has_adapters or self.precompute_ref_log_probs)

    @property
    def trainable_dtype(self) -> str:
        return self.adapter_dtype or self.dtype

    @property
    def computes_in_fp32(self) -> bool:
        return self.autocast == "none" and (self.dtype == "fp32" or bool(self.upcast))

    @property
    def optimizer(self) -> Optimizer:
        return optimizer_named(self.optim)

    def declarations(self) -> list[Knob]:
        """Return the knobs that apply."""
        return [KNOBS[name] for name in self.knobs()]

    def options(self) -> list[Option]:
        return [knob.option(self) for knob in self.declarations()]

    @_cached
    def cost(self) -> Cost:
        costs = [knob.cost(self) for knob in self.declarations()]
        return Cost(
            speed=math.prod(cost.speed for cost in costs),
            activations=min(cost.activations for cost in costs),
            chunks_loss=any(cost.chunks_loss for cost in costs),
            warm_up=sum(cost.warm_up for cost in costs),
            layer_warm_up=sum(cost.layer_warm_up for cost in costs),
        )

    def effects(self, owner: Owner | None = None) -> list[Effect]:
        """List its changes to learning: against stock training, or against what the `owner` trains with already."""
        effects = [knob.effect_for(self, owner) if owner else knob.effect(self) for knob in self.declarations()]
        return [effect for effect in effects if effect]

    @_cached
    def change_rank(self) -> ChangeRank:
        numerics = sum(effect.kind == "numerics" and effect.counts for effect in self.effects())
        method = METHODS.index(self.method) if self.method in METHODS else len(METHODS)  # From a later release.
        return ChangeRank(
            method=method,
            has_other_optimizer=not self.optimizer.is_adamw,
            numerics=numerics,
            fewer_lisa_layers=-(self.lisa_layers or 0),
        )

    @_cached
    def tie_rank(self) -> tuple[object, ...]:
        """Lower wins a tie: the least change to learning, then the least work, then the fewest changes from stock."""
        places = []
        for knob, value in zip(KNOBS.values(), self, strict=True):
            places.append(knob.searched.index(value) if value in knob.searched else 0)
        changes_from_stock = sum(place > 0 for place in places)
        work: float = self.checkpointed(MAX_LAYERS)
        if self.recompute == "pointwise":
            work *= 0.1
        if self.gradient_caching:
            work += MAX_LAYERS
        return self.change_rank(), work, self.accumulation, changes_from_stock, places

    @_cached
    def is_less_work_than(self, other: "Candidate") -> bool:
        """Return whether it does all that the other does, but recomputes fewer layers."""
        ours = self.checkpointed(MAX_LAYERS)
        theirs = other.checkpointed(MAX_LAYERS)
        if ours and self.checkpointing != other.checkpointing:
            # On an H100, a layer cost up to 1.7 times as much in one mode as in the other. `all` may be few.
            ours = theirs if other.checkpoint_layers == "all" else 2 * ours
        if ours >= theirs or (self.offload and not other.offload) or (ours and self.recompute != other.recompute):
            return False
        return self.changed(checkpointing="none") == other.changed(checkpointing="none")

    def describe_change(self, owner: Owner | None = None) -> str:
        effects = self.effects(owner)
        sentences = []
        for kind in EFFECT_KINDS:
            if words := [effect.words for effect in effects if effect.kind == kind]:
                sentences.append(f"{kind.capitalize()}: {'; '.join(words)}.")
        return " ".join(sentences) or "No change to the method or the numerics."

    def plain(self, workload: Workload) -> "Candidate":
        """Return the candidate whose gradient this one's must equal: the same learning, with none of the savings."""
        knobs = {knob.name: knob.plain(self) for knob in self.declarations() if knob.shapes_gradient}
        return self.changed(**{**knobs, **workload.owner.fixed_knobs})

    def arguments(self, workload: Workload, layers: int, *, renamed: bool) -> dict[str, Any]:
        """Return its TrainingArguments fields. `renamed` picks the names of transformers 5.23 and later."""
        fields: dict[str, Any] = {}
        for knob in self.declarations():
            fields.update(knob.arguments(self, workload, layers))
        return with_checkpointing_names(fields, renamed=renamed)

    def beyond_arguments(self, workload: Workload, layers: int) -> list[str]:
        """List what it needs that arguments cannot say, beside the dtype and the attention of the load."""
        return [need for knob in self.declarations() if (need := knob.beyond_arguments(self, workload, layers))]
