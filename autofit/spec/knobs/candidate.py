"""One value for each knob, and what the knobs together say about it."""

import functools
import math
from collections import namedtuple
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Self

from autofit.hf.versions import with_checkpointing_names
from autofit.spec.knobs.declared import KNOBS, SIZE_KNOBS
from autofit.spec.knobs.knob import EFFECT_KINDS, Cost, Effect, Knob, Option, Value
from autofit.spec.knobs.method import ADAPTER_METHODS, METHODS
from autofit.spec.optimizers import Optimizer, optimizer_named
from autofit.spec.source import MAX_LAYERS
from autofit.spec.workload import Workload

if TYPE_CHECKING:

    class _Values(tuple[Any, ...]):
        def __new__(cls, *values: Any, **knobs: Any) -> Self: ...
        def __getattr__(self, knob: str) -> Any: ...

else:
    _Values = namedtuple("_Values", KNOBS, defaults=[None if k.is_optional else k.stock for k in KNOBS.values()])

_UNSIZED = {name: None if KNOBS[name].is_optional else 0 for name in SIZE_KNOBS}
_LOADING = [name for name, knob in KNOBS.items() if knob.needs_reload]
_IMPLIED = [knob for knob in KNOBS.values() if knob.is_implied]
_cached = functools.lru_cache(maxsize=2**16)  # A search asks the same of the same small tuples many times.


class Candidate(_Values):
    """None marks a knob that does not apply, such as `adapter_dtype` without adapters."""

    __slots__ = ()

    def __new__(cls, *values: Any, **knobs: Any) -> "Candidate":
        return super().__new__(cls, *values, **knobs).with_knobs()

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, Any]) -> "Candidate":
        return cls(**{name: value for name, value in knobs.items() if name in KNOBS})

    def knobs(self) -> dict[str, Value]:
        return {name: value for name, value in zip(KNOBS, self, strict=True) if value is not None}

    def with_knobs(self, **knobs: Any) -> "Candidate":
        """An implied knob that then applies, and has no value, gets its stock one."""
        changed = self._replace(**knobs)
        missing = {k.name: k.stock for k in _IMPLIED if getattr(changed, k.name) is None and k.applies(changed)}
        return changed._replace(**missing) if missing else changed

    def changed(self, **knobs: Any) -> "Candidate":
        """Like `with_knobs`, less the knobs that then no longer apply."""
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
        """With the fixed split that dynamic batching regroups."""
        return self.changed(batching="fixed")

    def checkpointed(self, layers: int) -> int:
        """How many of the model's `layers` are checkpointed."""
        if self.checkpointing == "none":
            return 0
        return self.checkpoint_layers if isinstance(self.checkpoint_layers, int) else layers

    @property
    def has_adapters(self) -> bool:
        return self.method in ADAPTER_METHODS

    def has_second_model(self, workload: Workload) -> bool:
        """As a search builds it. With adapters, the reference is the model with those turned off."""
        return workload.trainer_kind.has_reference and not (self.has_adapters or self.precompute_ref_log_probs)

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
        """Of the knobs that apply."""
        return [KNOBS[name] for name in self.knobs()]

    def options(self) -> list[Option]:
        return [knob.option(self) for knob in self.declarations()]

    @_cached
    def cost(self) -> Cost:
        speeds, activations, chunking, *warm_ups = zip(*(knob.cost(self) for knob in self.declarations()), strict=True)
        return Cost(math.prod(speeds), min(activations), any(chunking), *map(sum, warm_ups))

    def effects(self, but: Collection[str] = ()) -> list[Effect]:
        return [effect for knob in self.declarations() if knob.name not in but and (effect := knob.effect(self))]

    @_cached
    def change_rank(self) -> tuple[int, bool, int, int]:
        """Lower is less change to learning: by method, optimizer, changes to numerics, and then more LISA layers."""
        numerics = sum(effect.kind == "numerics" and effect.counts for effect in self.effects())
        method = METHODS.index(self.method) if self.method in METHODS else len(METHODS)  # From a later release.
        return method, not self.optimizer.is_adamw, numerics, -(self.lisa_layers or 0)

    @_cached
    def tie_rank(self) -> tuple[object, ...]:
        """Lower wins a tie: the least change to learning, then the least work, then the fewest changes from stock."""
        places = [
            knob.searched.index(v) if (v := getattr(self, knob.name)) in knob.searched else 0 for knob in KNOBS.values()
        ]
        work = self.checkpointed(MAX_LAYERS) * (0.1 if self.recompute == "pointwise" else 1)
        return self.change_rank(), work, self.accumulation, sum(map(bool, places)), places

    @_cached
    def is_less_work_than(self, other: "Candidate") -> bool:
        """Whether it does all the same, but for recomputing fewer layers."""
        ours, theirs = self.checkpointed(MAX_LAYERS), other.checkpointed(MAX_LAYERS)
        if ours and self.checkpointing != other.checkpointing:
            # On an H100, a layer cost up to 1.7 times as much in one mode as in the other. `all` may be few.
            ours = theirs if other.checkpoint_layers == "all" else 2 * ours
        if ours >= theirs or (self.offload and not other.offload) or (ours and self.recompute != other.recompute):
            return False
        return self.changed(checkpointing="none") == other.changed(checkpointing="none")

    def describe_change(self, but: Collection[str] = ()) -> str:
        groups = {kind: [e.words for e in self.effects(but) if e.kind == kind] for kind in EFFECT_KINDS}
        changes = " ".join(f"{kind.capitalize()}: {'; '.join(words)}." for kind, words in groups.items() if words)
        return changes or "No change to the method or the numerics."

    def plain(self, workload: Workload) -> "Candidate":
        """What its gradient must equal, at the same split: the same learning, with none of the savings."""
        knobs = {knob.name: knob.plain(self) for knob in self.declarations() if knob.shapes_gradient}
        return self.changed(**{**knobs, **workload.owner.fixed_knobs})

    def arguments(self, workload: Workload, layers: int, *, renamed: bool) -> dict[str, Any]:
        """TrainingArguments fields. `renamed` picks the names of transformers 5.23 and later."""
        pairs = (pair for knob in self.declarations() for pair in knob.arguments(self, workload, layers).items())
        return with_checkpointing_names(dict(pairs), renamed=renamed)

    def beyond_arguments(self, workload: Workload, layers: int) -> list[str]:
        """What else it needs, beside the dtype and the attention of the load."""
        return [need for knob in self.declarations() if (need := knob.beyond_arguments(self, workload, layers))]
