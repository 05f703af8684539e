"""Set-ups whose memory a trial on one device would not show. They are refused before anything runs."""

import os

import torch
import transformers

from autofit.devices.types import DEVICE_TYPES
from autofit.errors import BadInput
from autofit.hf.origin import trl_class_names
from autofit.hf.trainer import TRAIN_SAMPLER_METHOD
from autofit.spec.optimizers import optimizer_named
from autofit.spec.trainer_kinds import GENERATES, TRL_KINDS
from autofit.trainers.script import Script

_MEASURED_IN_TRL = {name for kind in TRL_KINDS.values() for name in (kind.trainer_class, kind.arguments_class)}
_IN_A_JOB = (
    "This is a distributed job, where one rank's trials would leave the others waiting. Run `autofit search "
    "processes=N` before you launch it, and use `autofit.load(RUN).apply(args)` here."
)


def refuse_unmeasurable(script: Script) -> None:
    refuse_other_objectives(script.trainer_class, script.args)
    script.refuse_unbuildable()
    _refuse_other_devices(script)
    _refuse_untrainable_model(script)
    _refuse_other_steps(script)


def _refuse_untrainable_model(script: Script) -> None:
    model = script.model
    has_adapters = getattr(model, "peft_config", None) or "peft_config" in script.parts
    if getattr(model, "is_quantized", False) and not has_adapters:
        raise BadInput("A quantized model cannot train without adapters. Add them first, with peft.get_peft_model.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput("Part of this model is offloaded or not loaded. Load it whole onto one device.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("No parameter of this model requires a gradient, so there is nothing to train.")


def _refuse_other_steps(script: Script) -> None:
    """Refuse an optimizer or a loader whose steps are not those that trials run."""
    args = script.args
    optimizer = optimizer_named(args.optim.value)
    if optimizer.steps_in_backward and not script.owns_optimizer:
        raise BadInput(f"optim={optimizer.name} {optimizer.refusal}.")
    if args.train_sampling_strategy == "batch_rebalance":
        raise BadInput("batch_rebalance varies the micro-batch, which trials measure at one size. Leave it out.")
    if script.trainer_class.get_train_dataloader is not transformers.Trainer.get_train_dataloader:
        raise BadInput(
            f"{script.trainer_class.__name__} makes its own batches in get_train_dataloader, so autofit can neither "
            f"find the worst one nor set their size. To change only the order, override {TRAIN_SAMPLER_METHOD}."
        )


def refuse_other_objectives(trainer_class: type, args: object) -> None:
    for name in (*trl_class_names(trainer_class), *trl_class_names(type(args))):
        if name in _MEASURED_IN_TRL:
            continue
        if hasattr(args, "max_completion_length") or hasattr(args, "max_new_tokens"):
            raise BadInput(f"{name} {GENERATES}")
        raise BadInput(
            f"{name} is not measured. Of TRL's trainers, autofit tunes SFTTrainer, DPOTrainer, "
            "RewardTrainer and KTOTrainer."
        )


def _refuse_other_devices(script: Script) -> None:
    args = script.args
    is_in_a_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 or is_in_a_group or args.world_size > 1:
        raise BadInput(_IN_A_JOB)
    if args.deepspeed or args.fsdp:
        raise BadInput("Tuning does not measure DeepSpeed or FSDP. Leave them out of these arguments.")
    if args.n_gpu > 1:
        raise BadInput(
            f"{args.n_gpu} GPUs are visible, so Trainer would wrap the model in DataParallel and multiply the batch. "
            "Start Python with CUDA_VISIBLE_DEVICES=0."
        )
    cards = {parameter.device.index for parameter in script.model.parameters()} - {None, 0}
    if cards:
        raise BadInput(
            f"This model is on GPU {min(cards)}, or on several. Make one visible, with CUDA_VISIBLE_DEVICES."
        )
    if args.device.type not in DEVICE_TYPES:
        raise BadInput(f"These arguments train on {args.device.type}. autofit measures CUDA cards and CPUs.")
