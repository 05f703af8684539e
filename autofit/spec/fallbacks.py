"""The savings that a run may fall back on after an OOM. Each is used only if the gradient check has passed it."""

from collections.abc import Collection, Mapping

from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate, Value

SPLIT, CHECKPOINTING, CACHING, OFFLOAD = "split", "checkpointing", "gradient_caching", "offload"
_KNOB_OF = {SPLIT: "micro_batch", CHECKPOINTING: "checkpointing", CACHING: "gradient_caching", OFFLOAD: "offload"}


def possible_fallbacks(context: SearchContext, winner: Candidate) -> dict[str, dict[str, Value]]:
    """Return each saving that could work here, with the knobs that take the winner furthest in it."""
    model = context.model
    workload = context.workload
    owner = workload.owner
    possible: dict[str, dict[str, Value]] = {}
    if winner.parallel == "fsdp" or not owner.can_carry(KNOBS["gradient_caching"]):
        return possible
    if not owner.users_code or winner.micro_batch != owner.kept_micro_batch:  # A user's code keeps its own batches.
        possible[SPLIT] = {"micro_batch": 1, "accumulation": workload.process_batch}
    if model.can_checkpoint and model.can_checkpoint_single_layers:
        deepest: dict[str, Value] = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "recompute": "layer"}
        if winner.checkpoint_tower_layers is not None:
            deepest["checkpoint_tower_layers"] = len(model.tower_layers)
        possible[CHECKPOINTING] = deepest | {"offload": bool(winner.offload)}
        if context.device.type.has_own_memory and not winner.gradient_caching:
            possible[OFFLOAD] = deepest | {"offload": True}
    has_rows_to_group = workload.has_several_sequences(winner.micro_batch)
    can_cache = model.has_backbone and not (model.has_code_in_backbone or winner.compile or winner.offload)
    if has_rows_to_group and can_cache:
        possible[CACHING] = possible.get(CHECKPOINTING, {}) | {"gradient_caching": 1}
    return possible


def has_safer_setting(winner: Candidate, fallbacks: Collection[str], layers: int) -> bool:
    """Return whether these savings leave a step of the winner anything to turn to."""
    if winner.regroups or (SPLIT in fallbacks and winner.micro_batch > 1):
        return True
    if CACHING in fallbacks and (winner.gradient_caching or winner.micro_batch) > 1:
        return True
    if CHECKPOINTING in fallbacks and winner.checkpointed(layers) < layers:
        return True
    return OFFLOAD in fallbacks and not winner.offload


def fallbacks_among(cleared: Mapping[str, Value]) -> tuple[str, ...]:
    """Return the savings among changes that have passed a gradient check."""
    return tuple(name for name, knob in _KNOB_OF.items() if cleared.get(knob))
