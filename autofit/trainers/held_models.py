"""Finding every model that a trainer holds."""

from torch import nn
from transformers import Trainer


def models_of(trainer: Trainer) -> nn.Module:
    """Return the trainer's model with any reference, teacher or head, which take part in the step too."""
    return nn.ModuleList(part for part in vars(trainer).values() if isinstance(part, nn.Module))
