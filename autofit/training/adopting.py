"""`result.apply(trainer)`: giving all of a winner, in place, to a Trainer that the user has built."""

import warnings

import accelerate
import transformers
from torch import nn

from autofit.errors import BadInput
from autofit.records.trial import Trial
from autofit.training.accumulation import install_label_weighting, skips_first_label
from autofit.training.applying import set_fields
from autofit.training.builder import Builder
from autofit.training.checkpointing import CheckpointLayers
from autofit.training.handover import applied_arguments, check_use_of_logits
from autofit.training.layers import base_model, find_layers
from autofit.training.lisa import LisaCallback
from autofit.training.model_knobs import knobs_of, loading_code
from autofit.training.script import Script, is_sft_trainer

_MORE_WEIGHTS = 1.02
"""Room for a few added tokens."""


def apply_to_trainer(builder: Builder, trial: Trial, trainer: transformers.Trainer) -> None:
    """Every refusal comes before the first change."""
    applied_arguments(builder, trainer.args)
    _check_model(builder, trial, trainer.model)
    if builder.workload.script is None:
        _check_trainer(builder, trainer)
    change_trainer(builder, trial, trainer)


def change_trainer(builder: Builder, trial: Trial, trainer: transformers.Trainer) -> None:
    is_search, before = builder.workload.script is None, trainer.args.gradient_accumulation_steps
    as_built = _read_when_built(trainer.args)
    set_fields(trainer.args, builder.measured_fields())
    trainer._train_batch_size = trainer.args.train_batch_size
    vars(trainer).pop("_eval_dataloaders", None)
    if is_search or as_built != _read_when_built(trainer.args):
        _renew_accelerator(trainer)
    builder.set_up(trainer.model)

    callbacks = builder.callbacks()
    has_lisa = any(isinstance(callback, LisaCallback) for callback in trainer.callback_handler.callbacks)
    for replaced in (CheckpointLayers, *[LisaCallback] * is_search):
        trainer.pop_callback(replaced)
    for callback in callbacks:
        if is_search or not (has_lisa and isinstance(callback, LisaCallback)):  # A tuned script keeps its own draws.
            trainer.add_callback(callback)

    if trial.corrects_accumulation and is_search and not trainer.compute_loss_func:
        install_label_weighting(trainer, skips_first_label(trainer.model, builder.workload))
    elif trial.corrects_accumulation and not is_search and trial.candidate.accumulation not in (1, before):
        install_label_weighting(trainer)


def _check_model(builder: Builder, trial: Trial, model: nn.Module) -> None:
    candidate, workload, found = builder.candidate, builder.workload, knobs_of(model)
    wanted = {
        "method": {"lisa": "full", "lisa-lora": "lora"}.get(candidate.method, candidate.method),
        "dtype": "fp32" if candidate.upcast else candidate.dtype,
        "adapter_dtype": candidate.adapter_dtype,
        "double_quant": candidate.double_quant,
    }
    if workload.script:
        wanted["attention"] = candidate.attention
    problems = [f"{knob}={found[knob]}, not {value}" for knob, value in wanted.items() if found[knob] != value]
    if not problems and trial.breakdown and candidate.parallel != "fsdp":
        weights = sum(parameter.nbytes for parameter in model.parameters())
        trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        if weights > _MORE_WEIGHTS * trial.breakdown.weights_bytes:
            problems.append(f"{weights / trial.breakdown.weights_bytes:.2f} times the weights")
        elif candidate.has_adapters and not (candidate.lisa_layers or workload.script):
            is_more = trained > _MORE_WEIGHTS * trial.breakdown.gradients_bytes
            problems += [f"{trained / trial.breakdown.gradients_bytes:.2f} times the trainable weights"] * is_more
    for config in () if workload.script else getattr(model, "peft_config", {}).values():
        # Dropout keeps a copy of every adapter's input, and DoRA a weight of its own.
        if getattr(config, "lora_dropout", 0) and not workload.lora_dropout:
            problems.append(f"lora_dropout={config.lora_dropout}, not 0")
        if config.peft_type != "LORA" or config.use_dora:
            problems.append("adapters other than plain LoRA")
    if problems:
        advice = (
            "Tune it again." if workload.script else f"Use result.model(), or:\n{loading_code(workload, candidate)}"
        )
        raise BadInput(f"This model is not the one that was measured: it has {'; '.join(problems)}. {advice}")


def _check_trainer(builder: Builder, trainer: transformers.Trainer) -> None:
    if trainer.model_init is not None or Script.of_trainer(trainer).owns_optimizer:
        raise BadInput(
            "This trainer has its own model_init or optimizer, or has trained already, and the search measured "
            f"optim={builder.candidate.optim} on a new one. Build it without, or use autofit.tune_trainer."
        )
    if (builder.candidate.parallel == "fsdp") != trainer.is_fsdp_enabled:
        raise BadInput("A Trainer takes FSDP when it is built. Build it with result.training_arguments().")
    owner = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
    uses = {
        "compute_metrics": trainer.compute_metrics,
        "compute_loss_func": trainer.compute_loss_func and not is_sft_trainer(type(trainer)),
        f"{owner.__name__}.compute_loss": not owner.__module__.startswith(("transformers.", "trl.", "autofit.")),
    }
    check_use_of_logits(builder, [name for name, is_used in uses.items() if is_used])
    if len(layers := find_layers(base_model(trainer.model))) != builder.layers:
        raise BadInput(f"This model has {len(layers)} layers, and the one that was measured {builder.layers}.")
    for key, value in builder.workload.sft_fields.items() if builder.workload.trainer == "trl" else ():
        own = getattr(trainer.args, key)
        if own != value and not (key == "max_length" and own and own < value):  # Its rows are prepared by now.
            raise BadInput(f"This trainer was built with {key}={own}. Build it with the measured {key}={value}.")


def _read_when_built(args: transformers.TrainingArguments) -> tuple[object, ...]:
    return args.mixed_precision, args.torch_compile_backend, args.ddp_find_unused_parameters


def _renew_accelerator(trainer: transformers.Trainer) -> None:
    """It holds the precision, and so does a model that it has prepared, for an evaluation say."""
    attributes = vars(trainer.model)
    if "_original_forward" in attributes:
        attributes["forward"] = attributes.pop("_original_forward")
    attributes.pop("_is_accelerate_prepared", None)
    accelerate.state.AcceleratorState._reset_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They were given when it was first built.
        trainer.create_accelerator_and_postprocess()
