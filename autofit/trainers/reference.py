"""Living with the reference model of TRL's trainers."""

from typing import Any

from torch import nn
from transformers import Trainer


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
