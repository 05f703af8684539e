"""Living with the reference model of TRL's trainers."""

from typing import Any

from torch import nn
from transformers import Trainer

from autofit.training.layers import base_model

_SWITCHES = [f"{kind}_checkpointing_{end}" for kind in ("activation", "gradient") for end in ("enable", "disable")]


class KeptCheckpointing:
    """A Trainer mixin. TRL turns checkpointing off for the reference's pass, and then on again for every layer."""

    model: nn.Module

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        model, switched = base_model(self.model), list[nn.Module]()

        def switch(is_on: bool) -> None:
            if not is_on:
                switched[:] = (module for module in model.modules() if vars(module).get("gradient_checkpointing"))
            for module in switched:
                module.gradient_checkpointing = is_on

        vars(model).update({name: lambda *_, name=name, **__: switch(name.endswith("enable")) for name in _SWITCHES})
        try:
            return super().compute_loss(*args, **kwargs)  # type: ignore[misc]
        finally:
            for name in _SWITCHES:
                del vars(model)[name]


def keep_checkpointing(trainer: Trainer) -> None:
    if not isinstance(trainer, KeptCheckpointing):
        trainer.__class__ = type(type(trainer).__name__, (KeptCheckpointing, type(trainer)), {"__module__": __name__})


def models_of(trainer: Trainer) -> nn.Module:
    """A reference, a teacher or a head that the trainer holds takes part in the step too."""
    return nn.ModuleList(part for part in vars(trainer).values() if isinstance(part, nn.Module))


def precompute(trainer: Any, batch: int) -> None:
    """What DPOTrainer's constructor does when it is asked to."""
    from trl.trainer.utils import hash_module

    args, sets = trainer.args, trainer.eval_dataset
    trainer._precompute_model_hash = hash_module(trainer.ref_model or trainer.model)
    trained = trainer._precompute_ref_logps(trainer.train_dataset, "train", batch)
    if isinstance(sets, dict):
        sets = {name: trainer._precompute_ref_logps(rows, name, batch) for name, rows in sets.items()}
    elif sets is not None:
        sets = trainer._precompute_ref_logps(sets, "eval", batch)
    trainer.train_dataset, trainer.eval_dataset = trained, sets
    args.precompute_ref_log_probs, args.precompute_ref_batch_size, trainer.precompute_ref_logps = True, batch, True
