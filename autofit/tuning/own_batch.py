"""`apply` keeps the user's steps as they are, or refuses: their size, their rows and their gradient."""

from transformers import Trainer, TrainingArguments

from autofit.errors import BadInput
from autofit.spec.knobs.batching import rope_depends_on_the_split
from autofit.spec.trainer_kinds import loss_over_the_batch
from autofit.spec.workload import Workload
from autofit.step.users_code import own_loss_of
from autofit.trainers.builder import Builder
from autofit.tuning.step_rows import other_rows


def refuse_another_batch(workload: Workload, args: TrainingArguments) -> None:
    """Refuse arguments with another effective batch. Trainer's untouched default is no choice, and is replaced."""
    own = _process_batch(args)
    if own == workload.process_batch or _has_default_batch(args):
        return
    again = workload.owner.advice_for_batch(own * workload.processes)
    raise BadInput(
        f"These arguments have an effective batch of {own * workload.processes}, and this run measured "
        f"{workload.effective_batch}. Leave out per_device_train_batch_size and gradient_accumulation_steps to take "
        f"the measured one, or {again}."
    )


def refuse_another_split(builder: Builder, args: TrainingArguments, trainer: Trainer | None = None) -> None:
    """Refuse to change the micro-batch where that would change what is learned."""
    workload = builder.workload
    candidate = builder.candidate
    has_measured_batch = _process_batch(args) == workload.process_batch
    # With Trainer's default batch they have chosen no split, and a step is held to the whole batch's gradient.
    own = args.per_device_train_batch_size if has_measured_batch else workload.process_batch
    if own == candidate.micro_batch:
        return
    reason = None
    loss = own_loss_of(trainer) if trainer else loss_over_the_batch(args)
    was_checked = loss == workload.owner.own_loss
    if loss and not was_checked and not loss.endswith(".prediction_step"):
        reason = f"the gradient may change with {loss}, which this run did not check"
    elif has_measured_batch:
        dataset = trainer.train_dataset if trainer else None
        trainer_class = type(trainer) if trainer else Trainer
        reason = rope_depends_on_the_split(workload) or other_rows(args, dataset, trainer_class, candidate.micro_batch)
    if reason:
        raise BadInput(
            f"This run was measured at a micro-batch of {candidate.micro_batch}, where yours is {own}, and {reason}. "
            f"Use autofit.tune_trainer, or accept the change with per_device_train_batch_size={candidate.micro_batch} "
            f"and gradient_accumulation_steps={candidate.accumulation} in your arguments."
        )


def _process_batch(args: TrainingArguments) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps


def _has_default_batch(args: TrainingArguments) -> bool:
    is_default_size = args.per_device_train_batch_size == TrainingArguments.per_device_train_batch_size
    return is_default_size and args.gradient_accumulation_steps == 1
