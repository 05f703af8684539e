"""Computing layers again in backward, in place of keeping their activations."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from autofit.spec.knobs.attention import sdpa_keeps_scores
from autofit.spec.knobs.knob import ANY, Candidate, Knob, Option, Rule, SearchContext, Size, Workload, WorkloadSettings
from autofit.spec.source import MAX_LAYERS


class Checkpointing(Knob):
    """torch's mode of activation checkpointing"""

    name, is_tuned, may_save_memory = "checkpointing", True, True
    options = (
        Option("none"),
        Option("non-reentrant"),
        Option("reentrant", "reentrant checkpointing", meaning="torch's older way of doing that"),
    )
    spellings = dict.fromkeys(("off", "false", "no"), "none")

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.can_checkpoint:
            reason = f"{context.model.architecture} cannot checkpoint"
            yield Rule(reason, lambda c: c.checkpointing != "none", binds_tuning=True)

    def arguments(self, candidate: Candidate, workload: Workload, layers: int) -> Mapping[str, Any]:
        if candidate.checkpointing == "none":
            return {"gradient_checkpointing": False}
        # Always written out: the default has changed between releases and between frameworks.
        options: dict[str, Any] = {"use_reentrant": candidate.checkpointing == "reentrant"}
        if (stride := checkpoint_stride(candidate.checkpointed(layers), layers, workload.has_uniform_layers)) > 1:
            options["every_n_layers"] = stride
        options |= {"offload": True} if candidate.offload else {}
        return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


class CheckpointLayers(Size):
    """how many layers are checkpointed, or all"""

    name, is_optional, words, count = "checkpoint_layers", True, (ANY, "all"), (0, MAX_LAYERS, 8)
    speed_spread = 0  # Each layer costs the same, and the search learns how much.

    def applies(self, candidate: Candidate) -> bool:
        return candidate.checkpointing != "none"

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        count = candidate.checkpointed(layers)
        rounded = math.ceil(layers / checkpoint_stride(count, layers, workload.has_uniform_layers))
        return (count not in (0, rounded)) * (
            f"a callback that checkpoints {count} of {layers} layers (the arguments alone round up to {rounded}, "
            "which uses less memory and is slower)"
        )


class CheckpointTowerLayers(Knob):
    """how many layers of a tower that trains are checkpointed; none, half and all are searched"""

    name, is_optional, is_tuned, needs_trainer = "checkpoint_tower_layers", True, True, True
    stock, searched = 0, (ANY,)
    is_for = "a trainer whose vision or audio tower trains. Pass one to autofit.tune_trainer"

    def read(self, key: str, given: object) -> Any:
        return CheckpointLayers().read(key, given)

    def exists(self, settings: WorkloadSettings) -> bool:
        return False

    def label(self, candidate: Candidate) -> str:
        return f"{candidate.checkpoint_tower_layers or 'no'} tower layers checkpointed"

    def plain(self, candidate: Candidate) -> int:
        return 0


class Recompute(Knob):
    """what a checkpointed layer computes again: all, all but attention, or only norms and pointwise operations"""

    name, is_optional, is_implied, is_extra = "recompute", True, True, True
    is_tuned, needs_trainer, speed_spread = True, True, 0.02
    options = (
        Option("layer"),
        *(
            Option(
                part,
                label,
                beyond_arguments=f"a callback for recompute={part} (without it, whole layers are)",
                meaning=f"a checkpointed layer computes again {what}",
            )
            for part, label, what in (
                ("except-attention", "attention kept", "all but its attention"),
                ("pointwise", "products kept", "only its norms and pointwise operations"),
            )
        ),
    )
    applies = CheckpointLayers.applies

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def rule(needs: str, breaks: Callable[[Candidate], object], *values: str) -> Rule:
            values = values or ("except-attention", "pointwise")
            reason = f"recompute={','.join(values)} needs {needs}"
            return Rule(reason, lambda c: c.recompute in values and breaks(c), binds_tuning=True, is_obvious=True)

        yield rule("checkpointing=non-reentrant", lambda c: c.checkpointing == "reentrant")
        yield rule("a model that checkpoints single layers", lambda _: not context.model.can_checkpoint_single_layers)
        yield rule("compile=false", lambda c: c.compile)
        yield rule("one of sdpa's fused kernels", lambda c: not _is_fused(c, context), "except-attention")
        yield rule("offload=false", lambda c: c.offload, "pointwise")
        yield rule("whole weights, which FSDP frees after forward", lambda c: c.parallel == "fsdp", "pointwise")


class Offload(Knob):
    """keep the checkpoints in host memory"""

    name, is_optional, is_extra, is_tuned = "offload", True, True, True
    options = (Option(False), Option(True, "offload", feature="offload", meaning="checkpoints wait in host memory"))
    speed_spread, may_save_memory = 0.01, True
    applies = CheckpointLayers.applies

    def beyond_arguments(self, candidate: Candidate, workload: Workload, layers: int) -> str:
        if candidate.offload and workload.trainer_kind.has_reference:
            return "offload, which TRL's reference pass fails on"
        return ""


def _is_fused(candidate: Candidate, context: SearchContext) -> bool:
    return candidate.attention == "sdpa-repeat" or (
        candidate.attention == "sdpa" and not sdpa_keeps_scores(candidate, context)
    )


def checkpointed_layers(count: int, layers: int, uniform: bool) -> list[int]:
    """Which layers to checkpoint. Where `every_n_layers` can say it, use its pattern, so plain arguments match."""
    stride = checkpoint_stride(count, layers, uniform) if count else 1
    pattern = list(range(0, layers, stride))
    return pattern if len(pattern) == count else list(range(count))


def checkpoint_stride(count: int, layers: int, uniform: bool) -> int:
    """The `every_n_layers` that checkpoints at least `count` layers, and as few more as it can.

    An encoder's and a decoder's layers differ in size, so there only all layers are sure to use no more memory.
    """
    strides = range(1, layers + 1) if uniform else ()
    enough = (stride for stride in strides if math.ceil(layers / stride) >= count)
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
