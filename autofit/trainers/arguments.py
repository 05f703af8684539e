"""Changing TrainingArguments that already exist.

Constructing new ones would reset accelerate's state, and break every Trainer that is already built. So the fields
are assigned, together with whatever the constructor derives from them.
"""

import copy
import dataclasses
from typing import Any

from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

_CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
_OUR_OPTIONS = ("use_reentrant", "every_n_layers", "offload")


def with_fields(args: TrainingArguments, fields: dict[str, Any]) -> TrainingArguments:
    changed = copy.copy(args)
    set_fields(changed, fields)
    return changed


def set_fields(args: TrainingArguments, fields: dict[str, Any]) -> None:
    """`fields` are those of `Builder.measured_fields`."""
    for name, value in fields.items():
        if name == "accelerator_config":
            args.accelerator_config = dataclasses.replace(args.accelerator_config, **value)
        elif not name.startswith(_CHECKPOINTING):
            setattr(args, name, OptimizerNames(value) if name == "optim" else value)
    own_name = next(name for name in _CHECKPOINTING if name in fields)
    theirs = {key: value for key, value in checkpointing_options(args).items() if key not in _OUR_OPTIONS}
    for name in _CHECKPOINTING:  # Where both exist, the old name mirrors the new one, and TRL reads it.
        if hasattr(args, name):
            setattr(args, name, fields[own_name])
            setattr(args, f"{name}_kwargs", theirs | fields[f"{own_name}_kwargs"] if fields[own_name] else None)
    if "bf16" in fields:
        args.mixed_precision = "fp16" if args.fp16 else "bf16" if args.bf16 else "no"
    if fields.get("torch_compile"):
        args.torch_compile_backend = args.torch_compile_backend or "inductor"
    if fields.get("fsdp"):
        args.fsdp_plugin_args = args._process_fsdp_args()
    args.auto_find_batch_size = False  # It would shrink the effective batch.


def checkpoints(args: TrainingArguments) -> bool:
    return bool(getattr(args, "activation_checkpointing", args.gradient_checkpointing))


def checkpointing_options(args: TrainingArguments) -> dict[str, Any]:
    return dict(getattr(args, "activation_checkpointing_kwargs", args.gradient_checkpointing_kwargs) or {})
