"""`result.model()` and `result.trainer()`: the winner, built for the user as it was measured."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from autofit.errors import AutofitError, BadInput
from autofit.hf.trl import precompute_reference
from autofit.spec.source import holds_weights
from autofit.step.mixin import install_savings, with_step_mixin
from autofit.step.savings import users_savings
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import Builder
from autofit.trainers.field_checks import check_device, checked_arguments, recovered_fields, trainer_keywords
from autofit.trainers.trainer_checks import check_use_of_logits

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


def users_model(builder: Builder, weights: str) -> nn.Module:
    location = builder.workload.location
    if weights == "real" and os.path.isabs(location) and not holds_weights(location):
        raise BadInput(f'{location} holds no weights. Save the model there, or pass weights="random".')
    check_device(builder)
    try:
        return builder.model(weights)
    except OSError as error:
        raise AutofitError(
            f"The weights of {location} could not be loaded. For a gated model, accept its licence and run "
            f'`hf auth login`; weights="random" needs no download. The cause: {error}'
        ) from error


def users_trainer(
    builder: Builder, weights: str, weigh_labels: bool, given: dict[str, Any], from_config: Mapping[str, Any] = {}
) -> transformers.Trainer:
    """Build the winner's trainer. `given` holds the user's keywords, for the trainer and for its arguments alike."""
    for key in _BUILT_HERE:
        if key in given:
            raise BadInput(
                f"result.trainer() builds {key} as it was measured. Pass TrainingArguments fields as keywords, "
                "or assemble a Trainer from result.model(), result.training_arguments() and result.callbacks()."
            )
    keywords = {key: value for key, value in given.items() if key in trainer_keywords(builder)}
    fields = {key: value for key, value in given.items() if key not in keywords}
    builder.check_users_keywords(keywords)
    if keywords.get("compute_loss_func"):
        builder = for_users_code(builder, "compute_loss_func")
    needs_logits = [key for key in ("compute_metrics", "compute_loss_func") if keywords.get(key)]
    check_use_of_logits(builder, needs_logits)
    if keywords.get("compute_loss_func"):
        _refuse_unnamed_split(builder, fields)
    recovered = recovered_fields(builder, has_own_loss="compute_loss_func" in needs_logits)
    args = checked_arguments(builder, fields, from_config, recovered=recovered)
    callbacks = [*builder.callbacks(), *(keywords.pop("callbacks", None) or [])]
    weigh_labels = weigh_labels and "compute_loss_func" not in needs_logits

    transformers.set_seed(args.seed)  # New adapters and heads are drawn at random.
    model = users_model(builder, weights)
    keywords = builder.data_keywords(model.config, keywords) | keywords
    if isinstance(keywords.get("train_dataset"), torch.utils.data.IterableDataset) and builder.candidate.parallel:
        args.accelerator_config.dispatch_batches = False  # Rank 0 could not join batches of different lengths.
    trainer = builder.trainer(model, args, callbacks, weigh_labels=weigh_labels, **keywords)
    equip_users_trainer(builder, trainer)
    return trainer


def _refuse_unnamed_split(builder: Builder, fields: Mapping[str, Any]) -> None:
    """Trainer adds up a loss function's results as they are, so a mean would count once for each micro-batch."""
    accumulation = builder.candidate.accumulation
    if accumulation > 1 and "gradient_accumulation_steps" not in fields:
        raise BadInput(
            f"This run splits its batch {accumulation} ways, which was not checked with your compute_loss_func. "
            "Build your trainer and call autofit.tune_trainer. Or, if the function divides a sum by its "
            f"num_items_in_batch, accept the split with gradient_accumulation_steps={accumulation}."
        )


def for_users_code(builder: Builder, own: str | None) -> Builder:
    """Return the builder for a step with this code of the user's. Dynamic batching holds only if that was checked."""
    batching = builder.dynamic_batching
    if batching is None or own in (None, builder.workload.owner.users_code):
        return builder
    warnings.warn(
        f"Steps keep fixed micro-batches, as dynamic batching was not checked with {own}. Call autofit.tune_trainer.",
        stacklevel=4,
    )
    fixed_split = builder.candidate.with_fixed_split.with_knobs(**batching.fixed_knobs)
    # The code may be on this rank alone, which must then tell the others in each step that rows stay where they are.
    fixed_split = fixed_split.with_knobs(balance_ranks=builder.candidate.balance_ranks)
    return dataclasses.replace(builder, candidate=fixed_split, dynamic_batching=None)


def equip_users_trainer(builder: Builder, trainer: transformers.Trainer) -> None:
    """Give a user's trainer the candidate's step."""
    own = users_code_in(trainer)
    builder = for_users_code(builder, own)
    builder.equip(trainer)
    install_savings(trainer, users_savings(builder.candidate, own, builder.workload.owner.users_code))
    with_step_mixin(trainer).recovery = builder.recovery_for(trainer, own)
    if builder.candidate.precompute_ref_log_probs and not trainer.precompute_ref_logps:
        precompute_reference(trainer, builder.precompute_batch or builder.candidate.micro_batch)
