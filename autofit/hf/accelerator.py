"""Undoing what accelerate keeps: its state for the whole process, and its marks on a model that it has prepared."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from autofit.hf.arguments import checkpoints
from autofit.hf.checkpointing import own_checkpointing_options

PREPARATION_MARKS = ("_original_forward", "_is_accelerate_prepared")
"""The attributes that preparing a model adds, beside wrapping its forward in autocast."""

_HAD_AUTOCAST = "autofit_had_autocast"


def has_autocast_wrapper(model: nn.Module) -> bool:
    """Return whether the model keeps the precision of an accelerator that has prepared it."""
    return "_original_forward" in vars(model)


def renew_accelerator(trainer: Trainer) -> None:
    """Give a built trainer an accelerator that follows its arguments as they are now, such as their precision."""
    _unprepare(trainer.model)
    accelerate.state.AcceleratorState._reset_state()
    if trainer.is_fsdp_enabled:  # The last accelerator left the group marked as FSDP's, which the next would pass over.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They were given when it was first built.
        trainer.create_accelerator_and_postprocess()


@contextlib.contextmanager
def unprepared(model: nn.Module) -> Iterator[None]:
    """Take off the autocast wrapper, which refuses to be pickled. `prepare_again` puts it back on a copy."""
    attributes = vars(model)
    before = dict(attributes)
    if has_autocast_wrapper(model):
        attributes[_HAD_AUTOCAST] = True
    _unprepare(model)
    try:
        yield
    finally:
        attributes.pop(_HAD_AUTOCAST, None)
        attributes.update(before)


def prepare_again(trainer: Trainer, model: nn.Module) -> None:
    """Give the trainer's autocast to the copy of a frozen model, if `unprepared` took it from the original."""
    if vars(model).pop(_HAD_AUTOCAST, False):
        trainer.accelerator.prepare_model(model, evaluation_mode=True)


def _unprepare(model: nn.Module) -> None:
    attributes = vars(model)
    if has_autocast_wrapper(model):
        attributes["forward"] = attributes["_original_forward"]
    for name in PREPARATION_MARKS:
        attributes.pop(name, None)


def parallel_of(args: TrainingArguments) -> str | None:
    """Return how a Trainer with these arguments shares its model among ranks: ddp, fsdp, or None on one process."""
    if args.world_size == 1:
        return None
    can_shard = args.distributed_state.distributed_type != accelerate.DistributedType.MULTI_CPU
    return "fsdp" if can_shard and fsdp_settings(args) is not None else "ddp"


def fsdp_settings(args: TrainingArguments) -> dict[str, Any] | None:
    """Return the keywords of accelerate's plugin if FSDP is asked for, in the arguments or by `accelerate launch`."""
    if args.fsdp_plugin_args is None and not _is_on("ACCELERATE_USE_FSDP"):
        return None
    launched = {
        "fsdp_version": int(os.environ.get("FSDP_VERSION", 1)),
        "activation_checkpointing": _is_on("FSDP_ACTIVATION_CHECKPOINTING"),
    }
    return launched | (args.fsdp_plugin_args or {})


def uses_deepspeed(args: TrainingArguments) -> bool:
    return bool(args.deepspeed) or _is_on("ACCELERATE_USE_DEEPSPEED")


def splits_layers(args: TrainingArguments, model: nn.Module) -> bool:
    """Return whether ranks share out a layer's tensors or a row's tokens, and not only the rows."""
    is_configured = args.parallelism_config is not None or _is_on("ACCELERATE_USE_PARALLELISM_CONFIG")
    return is_configured or (getattr(model, "tp_size", None) or 1) > 1


def launcher_compiles(args: TrainingArguments) -> bool:
    """Return whether `accelerate launch` has the model compiled, although the arguments do not."""
    return not args.torch_compile and os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def launcher_settings() -> list[tuple[str, str]]:
    """Return what `accelerate launch` has said of sharding and compiling."""
    return sorted(item for item in os.environ.items() if item[0].startswith(("FSDP_", "ACCELERATE_DYNAMO_")))


def finds_unused_weights(args: TrainingArguments, model: nn.Module) -> bool:
    """Return the `find_unused_parameters` that Trainer gives DDP. Its default changes with the checkpointing."""
    if args.ddp_find_unused_parameters is not None:
        return bool(args.ddp_find_unused_parameters)
    is_checkpointed = checkpoints(args) or own_checkpointing_options(model) is not None
    return not (isinstance(model, PreTrainedModel) and is_checkpointed)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def allow_fsdp_on_cpus() -> None:
    """accelerate turns FSDP on only in a group of accelerators, although torch shards on CPUs as well."""
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU


def fsdp_computes_in(trainer: Trainer) -> torch.dtype | None:
    """Return the dtype to which FSDP2 casts each layer that it gathers. accelerate uses that in place of autocast."""
    if not trainer.is_fsdp_enabled:
        return None
    return getattr(trainer.accelerator.state.fsdp_plugin.mixed_precision_policy, "param_dtype", None)


def using_fsdp_precision(trainer: Trainer, policy: Any) -> contextlib.AbstractContextManager[object]:
    """Have a trainer that starts inside this block shard its model under another MixedPrecisionPolicy."""
    return mock.patch.object(trainer.accelerator.state.fsdp_plugin, "mixed_precision_policy", policy)
