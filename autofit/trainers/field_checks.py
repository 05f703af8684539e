"""Letting the user's own fields into the measured arguments, and refusing any that would undo the measurement."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import transformers

from autofit.devices.own_process import is_present
from autofit.errors import AutofitError, BadInput, nearest
from autofit.hf.arguments import HAS_RENAMED_CHECKPOINTING
from autofit.hf.versions import CHECKPOINTING_NAMES, with_checkpointing_names
from autofit.spec.fallbacks import SPLIT
from autofit.spec.knobs import KNOBS
from autofit.spec.knobs.parallel import launch_command

if TYPE_CHECKING:
    from autofit.trainers.builder import Builder

_CHECKPOINTING_OPTIONS = [f"{name}_kwargs" for name in CHECKPOINTING_NAMES]
_FLAGS_OF_KNOBS = [
    key for knob in KNOBS.values() for option in knob.options for key, is_on in option.arguments.items() if is_on
]
_OFF_UNLESS_MEASURED: dict[str, object] = {
    "auto_find_batch_size": False,
    **dict.fromkeys(_FLAGS_OF_KNOBS, False),
    "torch_compile_backend": None,
    "torch_compile_mode": None,
    "use_cpu": False,
    "use_cache": False,
    "label_smoothing_factor": 0,
    "deepspeed": None,
    "fsdp": None,
    "fsdp_config": None,
    **dict.fromkeys(_CHECKPOINTING_OPTIONS),
}
_REPLACED = {"auto_find_batch_size", "use_cpu", *_CHECKPOINTING_OPTIONS}
"""Fields that a user's own arguments may have set, although they were not measured."""
TUNE_MEASURES_IT = "autofit.tune_trainer measures it."


def check_fields(builder: Builder, others: dict[str, Any]) -> dict[str, Any]:
    """Return the user's fields under this release's names, or refuse one that the arguments do not have."""
    others = with_checkpointing_names(others, renamed=HAS_RENAMED_CHECKPOINTING)
    known = [field.name for field in dataclasses.fields(builder.arguments_class) if field.init]
    for key in others:
        if key not in known:
            problem = f"{key} is not a field of {builder.arguments_class.__name__}."
            close = nearest(key, [*known, *trainer_keywords(builder)])
            raise BadInput(f"{problem} Did you mean {close}?" if close else problem)
    check_device(builder)
    return others


def recovered_fields(builder: Builder, *, has_own_loss: bool) -> list[str]:
    """Name the fields that need no warning on a trainer that autofit holds, as it evaluates fewer rows after an OOM."""
    if builder.candidate.parallel == "fsdp":
        return []
    fields = ["predict_with_generate"]
    # Otherwise only the backbone runs in groups, and the whole batch's logits must still fit.
    is_stock = not (has_own_loss or builder.workload.runs_users_code)
    if is_stock and SPLIT in builder.fallbacks and builder.workload.processes == 1:
        fields.append("per_device_eval_batch_size")
    return fields


def checked_arguments(
    builder: Builder, others: dict[str, Any], from_config: Mapping[str, Any] = {}, *, recovered: Collection[str] = ()
) -> transformers.TrainingArguments:
    """Build the measured arguments, with the caller's fields on top of those of the config that was searched."""
    fields = check_fields(builder, {**from_config, **others})
    measured = _OFF_UNLESS_MEASURED | builder.measured_fields()
    for key, value in fields.items():
        if key == "per_device_eval_batch_size":
            if value > measured[key] and key not in recovered:
                warnings.warn(f"Evaluation was measured at a batch of {measured[key]}, not {value}.", stacklevel=3)
        elif key in measured and value != measured[key] and (value or measured[key]):
            raise BadInput(
                f"{key}={value!r} contradicts the measured {key}={measured[key]!r}. "
                "Leave it out, or search again with that knob pinned."
            )
    args = builder.arguments(**builder.workload.epoch_fields | fields)
    # A config that has such a loss keeps its own split in the search.
    kind = builder.workload.trainer_kind
    loss = kind.setting_that_fixes_the_split(args) or ""
    is_the_configs_loss = loss.partition("=")[0] in from_config.keys() - others.keys()
    if loss and builder.candidate.accumulation > 1 and not is_the_configs_loss:
        raise BadInput(
            f"With {loss} the gradient depends on which {kind.row_noun}s share a micro-batch, and this run splits its "
            f"batch {builder.candidate.accumulation} ways. Search with accumulation=1, or build your trainer with the "
            "split that you want and call autofit.tune_trainer."
        )
    _refuse_other_state(builder, args)
    _check_for_use(builder, args, recovered)
    return args


def check_own_arguments(
    builder: Builder, args: transformers.TrainingArguments, *, recovered: Collection[str] = ()
) -> None:
    """Refuse arguments of the user's that the measurement does not hold for."""
    if not isinstance(args, transformers.TrainingArguments):
        raise BadInput(f"apply takes a Trainer or TrainingArguments, not {type(args).__name__}.")
    builder.workload.trainer_kind.check_arguments_class(type(args))
    if args.device.type != builder.device:
        raise BadInput(f"This run was measured on {builder.device}, and these arguments train on {args.device.type}.")
    builder.refuse_unmeasured_fields(args)
    refuse_bare_fsdp_on_cpus(builder)
    _check_for_use(builder, args, recovered)


def refuse_unmeasured_fields(builder: Builder, args: transformers.TrainingArguments) -> None:
    for key in _OFF_UNLESS_MEASURED.keys() - builder.measured_fields().keys() - _REPLACED:
        if getattr(args, key, None):
            raise BadInput(f"{key} is set in these arguments, and was not measured. Leave it out, or use autofit.tune.")
    _refuse_other_state(builder, args)


def refuse_bare_fsdp_on_cpus(builder: Builder) -> None:
    if builder.candidate.parallel == "fsdp" and not builder.device_type.supports("fsdp"):
        raise BadInput("On CPUs, a Trainer of your own would run DDP in place of FSDP. Use result.trainer().")


def trainer_keywords(builder: Builder) -> set[str]:
    return set(inspect.signature(builder.trainer_class.__init__).parameters) - {"self"}


def _refuse_other_state(builder: Builder, args: transformers.TrainingArguments) -> None:
    if option := builder.candidate.optimizer.option_that_resizes(args.optim_args):
        raise BadInput(
            f"The {option} in optim_args changes the optimizer's state, which was measured without it. "
            "Leave it out, or use autofit.tune."
        )


def _check_for_use(builder: Builder, args: transformers.TrainingArguments, recovered: Collection[str]) -> None:
    for key in builder.uncounted_fields:
        if getattr(args, key, False) and key not in recovered:
            warnings.warn(f"The memory that {key} needs was not measured. {TUNE_MEASURES_IT}", stacklevel=4)
    if args.train_sampling_strategy == "batch_rebalance":
        raise BadInput("batch_rebalance varies the micro-batch, which was measured at one size. Leave it out.")
    _check_processes(builder.workload.processes, args)


def _check_processes(processes: int, args: transformers.TrainingArguments) -> None:
    if processes > 1:
        if args.world_size != processes:
            raise AutofitError(
                f"This result was measured on {processes} processes, and this job has {args.world_size}, which "
                f"changes the effective batch. Start it with `{launch_command(processes)}`."
            )
        if not args.average_tokens_across_devices:
            raise BadInput("average_tokens_across_devices=False weighs the ranks' rows wrongly. Leave it out.")
    elif args.n_gpu > 1 or args.world_size > 1:
        raise AutofitError(
            f"This result was measured on one device, and Trainer would use {max(args.n_gpu, args.world_size)}, "
            "which multiplies the effective batch. Run one process, with CUDA_VISIBLE_DEVICES set to one card."
        )


def check_device(builder: Builder) -> None:
    if not is_present(builder.device_type):
        raise AutofitError("This result was measured on a GPU, and torch finds none here. Train where it was searched.")
