"""The part of a tuning's key for losses that are modules, as sentence-transformers' are."""

from torch import nn

from autofit.trainers.script import Script
from autofit.tuning.digest import digest, digest_of

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def loss_parts(script: Script) -> dict[str, str]:
    """Digest each loss's classes, code and settings. A guide or a teacher in it is among the key's other models."""
    in_other_models = set(nn.ModuleList(script.other_models).modules())
    parts = {}
    for data_set, modules in script.losses().items():
        name = f"the loss of {data_set}" if data_set else "the loss"
        parts[name] = digest([_describe(module) for module in modules if module not in in_other_models])
    return parts


def _describe(module: nn.Module) -> object:
    settings = [(name, digest_of(value)) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
    return digest_of(module), sorted(settings)
