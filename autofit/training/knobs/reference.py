"""Keeping the winner's checkpointing in a trainer that has a reference model."""

from autofit.training.knobs.applier import Applier, Builder, Trainer
from autofit.training.reference import keep_checkpointing


class Reference(Applier):
    def equip(self, builder: Builder, trainer: Trainer) -> None:
        if builder.workload.objective_type.has_reference:
            keep_checkpointing(trainer)
