"""Computing layers again in backward, in place of keeping their activations."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from autofit.errors import BadInput
from autofit.spec.knobs.attention import sdpa_keeps_scores
from autofit.spec.knobs.knob import (
    ANY,
    Candidate,
    Knob,
    Option,
    Rule,
    SearchContext,
    Size,
    Value,
    Workload,
    WorkloadSettings,
    always,
)
from autofit.spec.source import MAX_LAYERS


class Checkpointing(Knob):
    """gradient checkpointing, and torch's mode for it"""

    name = "checkpointing"
    is_tuned = True
    may_save_memory = True
    options = (
        Option("none"),
        Option("non-reentrant"),
        Option("reentrant", label="reentrant checkpointing", meaning="torch's older mode, use_reentrant=True"),
    )
    spellings = dict.fromkeys(("off", "false", "no"), "none")

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.can_checkpoint:
            reason = f"{context.model.architecture} cannot checkpoint"
            yield Rule(reason, lambda c: c.checkpointing != "none", binds_tuning=True)
        if context.model.has_gradient_hooks:
            # Each call of a layer has a backward of its own there, and a step may call a layer several times.
            reason = "checkpointing=reentrant may give the hooks on your weights their gradient in parts"
            yield Rule(reason, lambda c: c.checkpointing == "reentrant", unless_named=(self.name,), binds_tuning=True)

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        if candidate.checkpointing == "none":
            return {"gradient_checkpointing": False}
        # Always written out: the default has changed between releases and between frameworks.
        options: dict[str, Any] = {"use_reentrant": candidate.checkpointing == "reentrant"}
        stride = checkpoint_stride(candidate.checkpointed(layers), layers, workload.has_uniform_layers)
        if stride > 1:
            options["every_n_layers"] = stride
        if candidate.offload:
            options["offload"] = True
        return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


class CheckpointLayers(Size):
    """how many layers are checkpointed, or all"""

    name = "checkpoint_layers"
    is_optional = True
    words = (ANY, "all")
    count = (0, MAX_LAYERS, 8)
    speed_spread = 0  # Each layer costs the same, and the search learns how much.

    def applies(self, candidate: Candidate) -> bool:
        return candidate.checkpointing != "none"

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        count = candidate.checkpointed(layers)
        rounded = math.ceil(layers / checkpoint_stride(count, layers, workload.has_uniform_layers))
        if count in (0, rounded):
            return ""
        return (
            f"a callback that checkpoints {count} of {layers} layers (the arguments alone round up to {rounded}, "
            "which uses less memory and is slower)"
        )


class CheckpointTowerLayers(Knob):
    """how many layers of a tower that trains are checkpointed; none, half and all are searched"""

    name = "checkpoint_tower_layers"
    is_optional = True
    is_tuned = True
    needs_trainer = True
    stock = 0
    searched = (ANY,)
    is_for = "a trainer whose vision or audio tower trains. Pass one to autofit.tune_trainer"

    def read(self, key: str, given: object) -> Any:
        return CheckpointLayers().read(key, given)

    def exists(self, settings: WorkloadSettings) -> bool:
        return False

    @classmethod
    def depths(cls, wanted: tuple[Value, ...], layers: int) -> tuple[Value, ...]:
        """Return the wanted values as numbers of a tower's layers, the largest first."""
        depths = set()
        for value in wanted:
            if value == ANY:
                depths |= {layers, layers // 2, 0}
            elif value == "all":
                depths.add(layers)
            else:
                depths.add(int(value))
        if max(depths) > layers:
            raise BadInput(f"{cls.name}={max(depths)}, but the tower has {layers} layers. Use {cls.name}=all.")
        return tuple(sorted(depths, reverse=True))

    def label(self, candidate: Candidate) -> str:
        return f"{candidate.checkpoint_tower_layers or 'no'} tower layers checkpointed"

    def plain(self, candidate: Candidate) -> int:
        return 0


class Recompute(Knob):
    """what a checkpointed layer recomputes: all, all but attention, or only norms and pointwise operations"""

    name = "recompute"
    is_optional = True
    is_implied = True
    is_extra = True
    is_tuned = True
    needs_trainer = True
    speed_spread = 0.02
    options = (
        Option("layer"),
        Option(
            "except-attention",
            label="attention not recomputed",
            beyond_arguments="a callback for recompute=except-attention (without it, whole layers are recomputed)",
            meaning="a checkpointed layer recomputes all but its attention",
        ),
        Option(
            "pointwise",
            label="selective checkpointing",
            beyond_arguments="a callback for recompute=pointwise (without it, whole layers are recomputed)",
            meaning="a checkpointed layer recomputes only its norms and pointwise operations",
        ),
    )
    applies = CheckpointLayers.applies

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def need(values: tuple[str, ...], what: str, is_lacking: Callable[[Candidate], object]) -> Rule:
            reason = f"recompute={','.join(values)} needs {what}"
            return Rule(reason, lambda c: c.recompute in values and is_lacking(c), binds_tuning=True, is_obvious=True)

        both = ("except-attention", "pointwise")
        yield need(both, "checkpointing=non-reentrant", lambda c: c.checkpointing == "reentrant")
        if not context.model.can_checkpoint_single_layers:
            yield need(both, "a model that checkpoints single layers", always)
        yield need(both, "compile=false", lambda c: c.compile)
        yield need(("except-attention",), "one of sdpa's fused kernels", lambda c: not _is_fused(c, context))
        yield need(("pointwise",), "offload=false", lambda c: c.offload)
        yield need(("pointwise",), "whole weights, which FSDP frees after forward", lambda c: c.parallel == "fsdp")


class Offload(Knob):
    """keep checkpointed activations in host memory"""

    name = "offload"
    is_optional = True
    is_extra = True
    is_tuned = True
    options = (
        Option(False),
        Option(True, label="offload", feature="offload", meaning="checkpointed activations wait in host memory"),
    )
    speed_spread = 0.01
    may_save_memory = True
    applies = CheckpointLayers.applies

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        if candidate.offload and workload.trainer_kind.has_reference:
            return "offload, which TRL's reference pass fails on"
        return ""


def _is_fused(candidate: Candidate, context: SearchContext) -> bool:
    if candidate.attention == "sdpa":
        return not sdpa_keeps_scores(candidate, context)
    return candidate.attention == "sdpa-repeat"


def checkpointed_layers(count: int, layers: int, uniform: bool) -> list[int]:
    """Return the layers to checkpoint: the pattern of `every_n_layers` where that can say it, so arguments match."""
    stride = checkpoint_stride(count, layers, uniform) if count else 1
    pattern = list(range(0, layers, stride))
    return pattern if len(pattern) == count else list(range(count))


def checkpoint_stride(count: int, layers: int, uniform: bool) -> int:
    """Return the `every_n_layers` that checkpoints at least `count` layers, and as few more as it can.

    An encoder's and a decoder's layers differ in size, so there only all layers are sure to use no more memory.
    """
    if not uniform:
        return 1
    enough = (stride for stride in range(1, layers + 1) if math.ceil(layers / stride) >= count)
    return min(enough, key=lambda stride: math.ceil(layers / stride), default=1)


def checkpointing_from_options(options: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Return the knobs that say what Trainer does when checkpointing is on, with these options for it."""
    for_torch = options.keys() - {"every_n_layers", "offload", "selective"}
    # transformers' default is non-reentrant, but any option at all leaves it to torch's, which is reentrant.
    is_reentrant = options.get("use_reentrant", bool(for_torch))
    count = math.ceil(layers / options.get("every_n_layers", 1))
    return {
        "checkpointing": "reentrant" if is_reentrant else "non-reentrant",
        "checkpoint_layers": count if count < layers else "all",
        "offload": options.get("offload", False),
    }
