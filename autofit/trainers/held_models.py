"""Finding every model that a trainer holds."""

from collections.abc import Iterable, Iterator

from torch import nn
from transformers import Trainer


def models_of(trainer: Trainer) -> nn.Module:
    """Return the trainer's model, and then any reference, teacher, head or loss, which take part in the step too."""
    held = _modules_among(vars(trainer).values())
    return nn.ModuleList(dict.fromkeys([trainer.model, *models_beside(trainer.model, held), *held]))


def models_beside(model: nn.Module, attributes: Iterable[object]) -> list[nn.Module]:
    """Return the largest modules in a trainer's attributes that have weights, and none of the model's own parts."""
    own = set(model.modules())

    def apart(module: nn.Module) -> Iterator[nn.Module]:
        if own.isdisjoint(module.modules()):
            yield module
        elif module not in own:
            for child in module.children():
                yield from apart(child)

    found = (each for module in _modules_among(attributes) for each in apart(module))
    return [module for module in dict.fromkeys(found) if next(module.parameters(), None) is not None]


def _modules_among(attributes: Iterable[object]) -> list[nn.Module]:
    """A trainer may have a loss for each data set, by its name."""
    values = [each for value in attributes for each in (value.values() if type(value) is dict else [value])]
    return [value for value in values if isinstance(value, nn.Module)]
