"""`result.apply(trainer)`: giving all of a winner, in place, to a Trainer that the user has built."""

from transformers import Trainer

from autofit.records.trial import Trial
from autofit.trainers.builder import Builder
from autofit.trainers.field_checks import check_own_arguments
from autofit.trainers.user_run import equip_users_trainer
from autofit.tuning.own_batch import refuse_another_batch, refuse_another_split
from autofit.tuning.refusals import refuse_other_objectives


def apply_to_trainer(builder: Builder, trial: Trial, trainer: Trainer) -> None:
    """Check the trainer, and then change it. Every refusal comes before the first change."""
    refuse_other_objectives(type(trainer), trainer.args)
    check_own_arguments(builder, trainer.args)
    refuse_another_batch(builder.workload, trainer.args)
    builder.check_model(trainer, trial)
    builder.check_trainer(trainer)
    refuse_another_split(builder, trainer.args, trainer)
    change_trainer(builder, trial, trainer)


def change_trainer(builder: Builder, trial: Trial, trainer: Trainer) -> None:
    builder.give_settings(trainer, trial)
    equip_users_trainer(builder, trainer)
