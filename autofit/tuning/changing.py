"""`result.apply(trainer)`: giving all of a winner, in place, to a Trainer that the user has built."""

import dataclasses

from transformers import Trainer

from autofit.records.trial import Trial
from autofit.spec.knobs.batch import own_accumulation_note
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import Builder
from autofit.trainers.field_checks import check_own_arguments, recovered_fields
from autofit.trainers.user_run import equip_users_trainer, for_users_code
from autofit.tuning.own_batch import refuse_another_batch, refuse_other_passes
from autofit.tuning.refusals import refuse_other_objectives


def apply_to_trainer(builder: Builder, trial: Trial, trainer: Trainer, *, splits_exactly: bool) -> list[str]:
    """Check the trainer, and then change it. Every refusal comes before the first change. Return notes for the user.

    `splits_exactly` is whether the run found that the split leaves the gradient as it is.
    """
    refuse_other_objectives(type(trainer), trainer.args)
    own_code = users_code_in(trainer)
    builder = for_users_code(builder, own_code)
    check_own_arguments(builder, trainer.args, recovered=recovered_fields(builder, has_own_loss=own_code is not None))
    refuse_another_batch(builder.workload, trainer.args)
    builder.check_model(trainer, trial)
    builder.check_trainer(trainer)
    kept = builder.split_to_keep(trainer, trial)
    refuse_other_passes(builder, trainer, kept, splits_exactly=splits_exactly)
    _give_winner(dataclasses.replace(builder, kept_split=kept), trial, trainer)
    if kept and kept.weighs_by_labels and kept.accumulation > 1 and getattr(trainer, "label_weighting", None) is None:
        return [own_accumulation_note(kept.micro_batch, kept.accumulation)]
    return []


def change_tuned_trainer(builder: Builder, trial: Trial, trainer: Trainer) -> None:
    """Give the winner to the very trainer that was measured, which needs no checks."""
    _give_winner(builder.with_owners_split(), trial, trainer)


def _give_winner(builder: Builder, trial: Trial, trainer: Trainer) -> None:
    builder.give_settings(trainer, trial)
    equip_users_trainer(builder, trainer)
