"""`apply` keeps the user's steps as they are, or refuses: their size, their rows and their gradient."""

from transformers import Trainer, TrainingArguments

from autofit.errors import BadInput
from autofit.spec.knobs.batching import rope_depends_on_the_split
from autofit.spec.trainer_kinds import loss_over_the_batch
from autofit.spec.workload import Workload
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import Builder, KeptSplit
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


def refuse_another_split(builder: Builder, args: TrainingArguments) -> None:
    """Refuse to give bare arguments another micro-batch, where that would change what is learned."""
    workload = builder.workload
    has_measured_batch = _process_batch(args) == workload.process_batch
    # With Trainer's default batch they have chosen no split, and a step is held to the whole batch's gradient.
    own = args.per_device_train_batch_size if has_measured_batch else workload.process_batch
    if own == builder.candidate.micro_batch:
        return
    reason = None
    loss = loss_over_the_batch(args)
    if loss and loss != workload.owner.own_loss:
        reason = f"the gradient may change with {loss}, which this run did not check"
    elif has_measured_batch:
        reason = rope_depends_on_the_split(workload) or other_rows(args, None, builder.candidate.micro_batch)
    if reason:
        raise _refusal(builder, own, reason)


def refuse_other_passes(builder: Builder, trainer: Trainer, kept: KeptSplit | None, *, splits_exactly: bool) -> None:
    """Refuse to run a trainer's step in passes of another size, where the run does not show that to be safe."""
    workload = builder.workload
    owner = workload.owner
    if kept is None and not _has_default_batch(trainer.args):
        raise _refusal(builder, trainer.args.per_device_train_batch_size, "under FSDP the loader would have to change")
    own = kept.micro_batch if kept else workload.process_batch
    if own == builder.candidate.micro_batch:
        return
    code = users_code_in(trainer)
    was_tuned_so = code == owner.users_code and own == (owner.kept_micro_batch or own)
    if code and not was_tuned_so:
        raise _refusal(builder, own, f"{code} would be called on other batches than yours")
    is_whole_or_tuned = own in (workload.process_batch, owner.kept_micro_batch)
    if not (splits_exactly or is_whole_or_tuned):
        raise _refusal(builder, own, "this run does not show that another split has the same gradient")


def _refusal(builder: Builder, own_micro_batch: int, reason: str) -> BadInput:
    candidate = builder.candidate
    return BadInput(
        f"This run was measured at a micro-batch of {candidate.micro_batch}, where yours is {own_micro_batch}, and "
        f"{reason}. Use autofit.tune_trainer, or accept the change with "
        f"per_device_train_batch_size={candidate.micro_batch} and "
        f"gradient_accumulation_steps={candidate.accumulation} in your arguments."
    )


def _process_batch(args: TrainingArguments) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps


def _has_default_batch(args: TrainingArguments) -> bool:
    is_default_size = args.per_device_train_batch_size == TrainingArguments.per_device_train_batch_size
    return is_default_size and args.gradient_accumulation_steps == 1
