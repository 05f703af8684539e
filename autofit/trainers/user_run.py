"""The builder, on the user's side: their own fields are let in, and anything that would undo the measurement is not."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from autofit.devices.own_process import is_present
from autofit.errors import AutofitError, BadInput, nearest
from autofit.hf.arguments import HAS_RENAMED_CHECKPOINTING
from autofit.hf.trl import precompute_reference
from autofit.hf.versions import CHECKPOINTING_NAMES, with_checkpointing_names
from autofit.records.trial import Trial
from autofit.spec.knobs import KNOBS
from autofit.spec.knobs.parallel import launch_command
from autofit.spec.objectives import loss_over_the_batch, objective_of
from autofit.spec.source import holds_weights
from autofit.step.users_code import own_loss_of
from autofit.trainers.builder import Builder
from autofit.trainers.searched_data import searched_data

_BUILT_HERE = (
    "model",
    "args",
    "model_init",
    "ref_model",
    "optimizers",
    "optimizer_cls_and_kwargs",
    "peft_config",
    "quantization_config",
)
_CHECKPOINTING_OPTIONS = [f"{name}_kwargs" for name in CHECKPOINTING_NAMES]
_OFF_UNLESS_MEASURED: dict[str, object] = {
    "auto_find_batch_size": False,
    **{key: False for knob in KNOBS.values() for each in knob.options for key, on in each.arguments.items() if on},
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
MORE_WEIGHTS = 1.02
"""Room for a few added tokens."""
_TUNE_MEASURES_IT = "autofit.tune_trainer measures it."


def check_fields(builder: Builder, others: dict[str, Any]) -> dict[str, Any]:
    """Return the user's fields under this release's names, or refuse one that the arguments do not have."""
    others = with_checkpointing_names(others, renamed=HAS_RENAMED_CHECKPOINTING)
    known = [field.name for field in dataclasses.fields(builder.arguments_class) if field.init]
    for key in others:
        if key not in known:
            problem = f"{key} is not a field of {builder.arguments_class.__name__}."
            close = nearest(key, [*known, *_trainer_keywords(builder)])
            raise BadInput(f"{problem} Did you mean {close}?" if close else problem)
    _check_device(builder)
    return others


def checked_arguments(
    builder: Builder, others: dict[str, Any], from_config: Mapping[str, Any] = {}
) -> transformers.TrainingArguments:
    """Build the measured arguments, with the caller's fields on top of those of the config that was searched."""
    fields = check_fields(builder, {**from_config, **others})
    measured = _OFF_UNLESS_MEASURED | builder.measured_fields()
    for key, value in fields.items():
        if key == "per_device_eval_batch_size":
            if value > measured[key]:
                warnings.warn(f"Evaluation was measured at a batch of {measured[key]}, not {value}.", stacklevel=3)
        elif key in measured and value != measured[key] and (value or measured[key]):
            raise BadInput(
                f"{key}={value!r} contradicts the measured {key}={measured[key]!r}. "
                "Leave it out, or search again with that knob pinned."
            )
    args = builder.arguments(**builder.workload.epoch_fields | fields)
    # A config that has such a loss keeps its own split in the search.
    is_the_configs_loss = "loss_type" in from_config and "loss_type" not in others
    if (loss := loss_over_the_batch(args)) and builder.candidate.accumulation > 1 and not is_the_configs_loss:
        raise BadInput(
            f"With {loss} the gradient depends on which pairs share a micro-batch, and this run splits its batch "
            f"{builder.candidate.accumulation} ways. Search with accumulation=1, or build your trainer with the split "
            "that you want and call autofit.tune_trainer."
        )
    _check_for_use(builder, args)
    return args


def check_own_arguments(builder: Builder, args: transformers.TrainingArguments) -> None:
    """Refuse arguments of the user's that the measurement does not hold for."""
    workload = builder.workload
    if not isinstance(args, transformers.TrainingArguments):
        raise BadInput(f"apply takes a Trainer or TrainingArguments, not {type(args).__name__}.")
    if (theirs := objective_of(type(args))) != (workload.objective if workload.in_trl else None):
        if theirs is None:
            advice = f"Pass TRL's {workload.objective_type.trl_name}Config"
        else:
            advice = "Search with trainer=trl" if theirs == "sft" else "Search for that one"
        raise BadInput(f"This run was measured in another trainer than these arguments are for. {advice}.")
    if args.device.type != builder.device:
        raise BadInput(f"This run was measured on {builder.device}, and these arguments train on {args.device.type}.")
    refuse_unmeasured_fields(builder, args)
    refuse_bare_fsdp_on_cpus(builder)
    _check_for_use(builder, args)


def refuse_unmeasured_fields(builder: Builder, args: transformers.TrainingArguments) -> None:
    """A tuned script was measured with all of its own fields."""
    if builder.workload.script:
        return
    for key in _OFF_UNLESS_MEASURED.keys() - builder.measured_fields().keys() - _REPLACED:
        if getattr(args, key, None):
            raise BadInput(f"{key} is set in these arguments, and was not measured. Leave it out, or use autofit.tune.")


def refuse_bare_fsdp_on_cpus(builder: Builder) -> None:
    if builder.candidate.parallel == "fsdp" and not builder.device_type.supports("fsdp"):
        raise BadInput("On CPUs, a Trainer of your own would run DDP in place of FSDP. Use result.trainer().")


def _trainer_keywords(builder: Builder) -> set[str]:
    trainer_class = builder.trainer_class if builder.workload.in_trl else transformers.Trainer
    return set(inspect.signature(trainer_class.__init__).parameters) - {"self"}


def _check_for_use(builder: Builder, args: transformers.TrainingArguments) -> None:
    for key in () if builder.workload.script else ("predict_with_generate", "load_best_model_at_end"):
        if getattr(args, key, False):
            warnings.warn(f"The memory that {key} needs was not measured. {_TUNE_MEASURES_IT}", stacklevel=4)
    if args.train_sampling_strategy == "batch_rebalance":
        raise BadInput("batch_rebalance varies the micro-batch, which was measured at one size. Leave it out.")
    if (processes := builder.workload.processes) > 1:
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


def users_model(builder: Builder, weights: str) -> nn.Module:
    location = builder.workload.location
    if weights == "real" and os.path.isabs(location) and not holds_weights(location):
        raise BadInput(f'{location} holds no weights. Save the model there, or pass weights="random".')
    _check_device(builder)
    try:
        return builder.model(weights)
    except OSError as error:
        raise AutofitError(
            f"The weights of {location} could not be loaded. For a gated model, accept its licence and run "
            f'`hf auth login`; weights="random" needs no download. The cause: {error}'
        ) from error


def warn_of_more_weights(trial: Trial, model: nn.Module) -> None:
    """Another release, of autofit or of a library, may build another model from the same run."""
    measured = trial.breakdown.weights_bytes if trial.breakdown and trial.candidate.parallel != "fsdp" else 0
    if measured and (share := sum(each.nbytes for each in model.parameters()) / measured) > MORE_WEIGHTS:
        advice = "so it may not fit. `autofit check` measures it again."
        warnings.warn(f"This model has {share:.2f} times the weights that were measured, {advice}", stacklevel=3)


def users_trainer(
    builder: Builder, weights: str, weigh_labels: bool, given: dict[str, Any], from_config: Mapping[str, Any] = {}
) -> transformers.Trainer:
    if taken := [key for key in _BUILT_HERE if key in given]:
        raise BadInput(
            f"result.trainer() builds {taken[0]} as it was measured. Pass TrainingArguments fields as keywords, "
            "or assemble a Trainer from result.model(), result.training_arguments() and result.callbacks()."
        )
    keywords = {key: value for key, value in given.items() if key in _trainer_keywords(builder)}
    needs_logits = [key for key in ("compute_metrics", "compute_loss_func") if keywords.get(key)]
    check_use_of_logits(builder, needs_logits)
    args = checked_arguments(builder, {key: value for key, value in given.items() if key not in keywords}, from_config)
    callbacks = [*builder.callbacks(), *(keywords.pop("callbacks", None) or [])]
    weigh_labels = weigh_labels and "compute_loss_func" not in needs_logits
    transformers.set_seed(args.seed)  # New adapters and heads are drawn at random.
    model = users_model(builder, weights)
    keywords = searched_data(builder.workload, model.config, keywords) | keywords
    if isinstance(keywords.get("train_dataset"), torch.utils.data.IterableDataset) and builder.candidate.parallel:
        args.accelerator_config.dispatch_batches = False  # Rank 0 could not join batches of different lengths.
    trainer = builder.trainer(model, args, callbacks, weigh_labels=weigh_labels, **keywords)
    equip_users_trainer(builder, trainer)
    return trainer


def equip_users_trainer(builder: Builder, trainer: transformers.Trainer) -> None:
    """A plan's gradient was checked under one loss: the tuned trainer's, or in a search the stock one."""
    script, own = builder.workload.script, own_loss_of(trainer)
    if builder.dynamic_batching and own and own != (script and script.own_loss):
        advice = "autofit.tune_trainer checks it, and plans the steps if it can."
        warnings.warn(f"Steps keep their fixed split, as the plan was not checked with {own}. {advice}", stacklevel=4)
        builder = dataclasses.replace(builder, dynamic_batching=None)
    builder.equip(trainer)
    if builder.candidate.precompute_ref_log_probs and not trainer.precompute_ref_logps:
        precompute_reference(trainer, builder.precompute_batch or builder.candidate.micro_batch)


def check_use_of_logits(builder: Builder, users: list[str]) -> None:
    """`users` name the parts of the user's trainer that read the logits."""
    in_training = [user for user in users if user != "compute_metrics"]  # An evaluation can be given less.
    if in_training and builder.candidate.loss == "chunked":
        raise BadInput(
            f"{in_training[0]} needs the logits, and the chunked loss was measured without them. "
            "Use trial=result.best_for(loss='standard'), or search with loss=standard."
        )
    if users:
        warnings.warn(f"The memory that {users[0]} holds in logits was not measured. {_TUNE_MEASURES_IT}", stacklevel=4)


def _check_device(builder: Builder) -> None:
    if not is_present(builder.device_type):
        raise AutofitError("This result was measured on a GPU, and torch finds none here. Train where it was searched.")
