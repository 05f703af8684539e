"""Reading and changing TrainingArguments that already exist.

Constructing new ones would reset accelerate's state, and break every Trainer that is already built. So the fields
are assigned, together with whatever the constructor derives from them.
"""

import copy
import dataclasses
from typing import Any

from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from autofit.hf.versions import CHECKPOINTING_NAMES, NEW_CHECKPOINTING, OLD_CHECKPOINTING

HAS_RENAMED_CHECKPOINTING = any(field.name == NEW_CHECKPOINTING for field in dataclasses.fields(TrainingArguments))
CHECKPOINTING_FIELD = NEW_CHECKPOINTING if HAS_RENAMED_CHECKPOINTING else OLD_CHECKPOINTING
"""The name that the installed transformers reads. On existing arguments, it silently ignores the other."""

_MEASURED_OPTIONS = ("use_reentrant", "every_n_layers", "offload")
"""The options of checkpointing that a candidate decides. Any other is the user's, and stays."""


def with_fields(args: TrainingArguments, fields: dict[str, Any]) -> TrainingArguments:
    changed = copy.copy(args)
    set_fields(changed, fields)
    return changed


def set_fields(args: TrainingArguments, fields: dict[str, Any]) -> None:
    """Assign a candidate's measured fields, which always say whether it checkpoints."""
    _set_accumulation_options(args, fields.get("accelerator_config", {}).get("gradient_accumulation_kwargs", {}))
    for name, value in fields.items():
        if name == "optim":
            args.optim = OptimizerNames(value)
        elif not name.startswith((*CHECKPOINTING_NAMES, "accelerator_config")):
            setattr(args, name, value)
    _set_checkpointing(args, fields)
    if "bf16" in fields:
        args.mixed_precision = _mixed_precision(args)
    if fields.get("torch_compile"):
        args.torch_compile_backend = args.torch_compile_backend or "inductor"
    if fields.get("fsdp"):
        args.fsdp_plugin_args = args._process_fsdp_args()
    args.auto_find_batch_size = False  # It would shrink the effective batch.


def _set_accumulation_options(args: TrainingArguments, options: dict[str, Any]) -> None:
    """Add to the user's own. A Trainer writes num_steps=1 into these, and the next one refuses that."""
    theirs = args.accelerator_config.gradient_accumulation_kwargs or {}
    kept = {name: value for name, value in theirs.items() if (name, value) != ("num_steps", 1)}
    args.accelerator_config = dataclasses.replace(
        args.accelerator_config, gradient_accumulation_kwargs=kept | options or None
    )


def _set_checkpointing(args: TrainingArguments, fields: dict[str, Any]) -> None:
    given = next(name for name in CHECKPOINTING_NAMES if name in fields)
    is_on = fields[given]
    theirs = {key: value for key, value in checkpointing_options(args).items() if key not in _MEASURED_OPTIONS}
    for name in CHECKPOINTING_NAMES:  # Where both exist, the old name mirrors the new one, and TRL reads it.
        if hasattr(args, name):
            options = theirs | fields[f"{given}_kwargs"] if is_on else None
            setattr(args, name, is_on)
            setattr(args, f"{name}_kwargs", options)


def _mixed_precision(args: TrainingArguments) -> str:
    if args.fp16:
        return "fp16"
    if args.bf16:
        return "bf16"
    return "no"


def checkpoints(args: TrainingArguments) -> bool:
    return bool(getattr(args, CHECKPOINTING_FIELD))


def checkpointing_options(args: TrainingArguments) -> dict[str, Any]:
    return dict(getattr(args, f"{CHECKPOINTING_FIELD}_kwargs") or {})


def derive_devices_again(args: TrainingArguments) -> None:
    """Replace the device and the distributed state that arguments bring from another process."""
    for name in ("_setup_devices", "distributed_state"):
        vars(args).pop(name, None)
    args.device  # noqa: B018  Reading it derives them.
