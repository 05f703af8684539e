"""A candidate as TrainingArguments fields, and what those fields cannot carry. Plain data, so no torch."""

import math
from typing import Any

from autofit.space.candidate import Candidate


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


def parallel_fields(candidate: Candidate, task: str | None) -> dict[str, Any]:
    if candidate.parallel == "fsdp":
        # Without it, each rank would hold the whole gradient while it accumulates.
        sharding = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        return {"fsdp": True, "fsdp_config": {"version": 2}, "accelerator_config": sharding}
    # The search for unused weights costs time, and fails under reentrant checkpointing. Causal models use them all.
    may_leave_some = task != "causal-lm" and candidate.checkpointing != "reentrant"
    return {"ddp_find_unused_parameters": may_leave_some} if candidate.parallel else {}


def argument_fields(candidate: Candidate, layers: int, uniform: bool, *, renamed: bool) -> dict[str, Any]:
    """`renamed` picks the checkpointing fields of transformers 5.23 and later."""
    fields: dict[str, Any] = {
        "per_device_train_batch_size": candidate.micro_batch,
        "gradient_accumulation_steps": candidate.accumulation,
        "per_device_eval_batch_size": candidate.micro_batch,
        "optim": candidate.optim,
        "bf16": candidate.autocast == "bf16",
        "fp16": candidate.autocast == "fp16",
    }
    name = "activation_checkpointing" if renamed else "gradient_checkpointing"
    fields[name] = candidate.checkpointing != "none"
    if fields[name]:
        # Always written out: the default has changed between releases and between frameworks.
        options: dict[str, Any] = {"use_reentrant": candidate.checkpointing == "reentrant"}
        if (stride := checkpoint_stride(candidate.checkpointed(layers), layers, uniform)) > 1:
            options["every_n_layers"] = stride
        if candidate.offload:
            options["offload"] = True
        fields[f"{name}_kwargs"] = options
    if candidate.kernels == "liger":
        fields["use_liger_kernel"] = True
    if candidate.compile:
        fields |= {"torch_compile": True, "tf32": False}  # Compiling would otherwise turn TF32 on.
    return fields


def beyond_arguments(candidate: Candidate, layers: int, uniform: bool) -> list[str]:
    """What the measured run had that TrainingArguments cannot say, beyond the dtype and attention of the load."""
    needs = []
    if candidate.method == "qlora":
        preparation = ", prepare_model_for_kbit_training" if candidate.upcast else ""
        needs.append(f"NF4 weights (double_quant={str(candidate.double_quant).lower()}{preparation})")
    if candidate.has_adapters:
        needs.append(f"LoRA adapters in {candidate.trainable_dtype}")
    if candidate.lisa_layers:
        needs.append(f"the LISA callback ({candidate.lisa_layers} layers)")
    if candidate.attention == "sdpa-repeat":
        needs.append("the sdpa-repeat attention function, which autofit adds to transformers")
    if candidate.loss == "chunked":
        needs.append("the chunked loss")
    if candidate.allocator == "expandable":
        needs.append("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    count = candidate.checkpointed(layers)
    if count and (rounded := math.ceil(layers / checkpoint_stride(count, layers, uniform))) != count:
        needs.append(
            f"a callback that checkpoints {count} of {layers} layers (the arguments alone round up to {rounded}, "
            "which uses less memory and is slower)"
        )
    return needs
