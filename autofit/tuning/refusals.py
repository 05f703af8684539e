"""Set-ups whose memory a trial would not show. They are refused before anything runs."""

from autofit.devices.ranks import is_sharded
from autofit.devices.types import DEVICE_TYPES
from autofit.errors import BadInput
from autofit.hf.accelerator import fsdp_settings, launcher_compiles, splits_layers, uses_deepspeed
from autofit.hf.origin import library_of, trl_class_names
from autofit.hf.trainer import TRAIN_SAMPLER_METHOD
from autofit.spec.optimizers import optimizer_named
from autofit.spec.trainer_kinds import GENERATES, TRL_KINDS
from autofit.trainers.script import Script

_MEASURED_IN_TRL = {name for kind in TRL_KINDS.values() for name in (kind.trainer_class, kind.arguments_class)}


def refuse_unmeasurable(script: Script) -> None:
    refuse_other_objectives(script.trainer_class, script.args)
    script.refuse_unbuildable()
    _refuse_other_sharing(script)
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
    """Refuse an optimizer, a loader or a launcher whose steps are not those that trials run."""
    args = script.args
    optimizer = optimizer_named(args.optim.value)
    if optimizer.steps_in_backward and not script.owns_optimizer:
        raise BadInput(f"optim={optimizer.name} {optimizer.refusal}.")
    if launcher_compiles(args):
        raise BadInput(
            "The launcher's dynamo_backend compiles the model, which trials would not. Leave it out, and pass "
            "torch_compile=True in the arguments."
        )
    if args.train_sampling_strategy == "batch_rebalance":
        raise BadInput("batch_rebalance varies the micro-batch, which trials measure at one size. Leave it out.")
    if library_of(script.trainer_class.get_train_dataloader) is None:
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
            "RewardTrainer, KTOTrainer, GRPOTrainer and RLOOTrainer."
        )


def _refuse_other_sharing(script: Script) -> None:
    """Refuse every way to share a job among ranks but DDP and FSDP2."""
    args = script.args
    if uses_deepspeed(args):
        raise BadInput(
            "autofit does not measure DeepSpeed. Leave it out of the arguments and the launcher. In place of ZeRO, "
            'pass fsdp=True and fsdp_config={"version": 2}, which autofit tunes.'
        )
    if splits_layers(args, script.model):
        raise BadInput("autofit does not measure tensor or context parallelism. It tunes DDP and FSDP2.")
    if args.world_size > 1 and args.accelerator_config.split_batches:
        raise BadInput(
            "With split_batches, per_device_train_batch_size is the whole job's. Turn it off, and divide that size "
            f"by {args.world_size}."
        )
    fsdp = fsdp_settings(args)
    if fsdp is not None and args.world_size == 1:
        raise BadInput("FSDP needs several processes. Start the script with torchrun, or leave fsdp out.")
    if fsdp is None or script.parallel != "fsdp":
        return
    if fsdp["fsdp_version"] != 2:
        raise BadInput('autofit does not measure FSDP1. Use fsdp_config={"version": 2}, or fsdp_version: 2.')
    if fsdp["activation_checkpointing"]:
        raise BadInput("Turn activation_checkpointing off in FSDP's config: autofit chooses the layers to checkpoint.")
    if any(map(is_sharded, script.model.parameters())):
        raise BadInput("This model is sharded already. Tune before the trainer first trains or evaluates.")


def _refuse_other_devices(script: Script) -> None:
    args = script.args
    if args.n_gpu > 1:
        raise BadInput(
            f"{args.n_gpu} GPUs are visible, so Trainer would wrap the model in DataParallel and multiply the batch. "
            f"Start the script with `torchrun --nproc-per-node {args.n_gpu}`, or with CUDA_VISIBLE_DEVICES=0."
        )
    cards = {parameter.device.index for parameter in script.model.parameters()} - {None, args.device.index or 0}
    if cards:
        raise BadInput(
            f"Part of this model is on GPU {min(cards)}, and this process trains on {args.device}. Load it there, "
            "or make only that GPU visible, with CUDA_VISIBLE_DEVICES."
        )
    if args.device.type not in DEVICE_TYPES:
        raise BadInput(f"These arguments train on {args.device.type}. autofit measures CUDA cards and CPUs.")
