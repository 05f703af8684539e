"""Living with the reference model of TRL's trainers."""

from torch import nn
from transformers import Trainer


def models_of(trainer: Trainer) -> nn.Module:
    """A reference, a teacher or a head that the trainer holds takes part in the step too."""
    return nn.ModuleList(part for part in vars(trainer).values() if isinstance(part, nn.Module))
