"""Giving a trainer its step plan."""

from typing import Any

from autofit.training.knobs.applier import Applier, Builder, Trainer
from autofit.training.planned_steps import install_planner
from autofit.training.step_planner import StepPlanner


class Batching(Applier):
    def equip(self, builder: Builder, trainer: Trainer) -> None:
        plan, planner = builder.step_plan, None
        if plan and builder.candidate.batching != "fixed":
            planner = StepPlanner(
                plan, builder.candidate, builder.workload, trainer.model, _pad_token_id(trainer), builder.layers
            )
            planner.noisy_embeddings = trainer.model.get_input_embeddings() if trainer.neftune_noise_alpha else None
        install_planner(trainer, planner)


def _pad_token_id(trainer: Trainer) -> int:
    """The model's comes first: a decoder that classifies finds each row's end by it."""
    config: Any = getattr(trainer.model, "config", None)
    owners = (config.get_text_config() if hasattr(config, "get_text_config") else None, trainer.processing_class)
    ids = (getattr(owner, "pad_token_id", None) for owner in owners)
    return next((each for each in ids if isinstance(each, int) and each >= 0), 0)
