"""Having Trainer build the optimizer that was asked for, and the check that it did."""

import contextlib
import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from autofit.hf.bitsandbytes import separate_optimizer_overrides
from autofit.spec.optimizers import OPTIMIZERS, STOCK, Optimizer
from autofit.techniques.applier import Applier, Builder, Trainer, expect
from autofit.techniques.lisa import unwrap_optimizer

_CHOOSING_METHOD = "get_optimizer_cls_and_kwargs"
"""Trainer calls it when training starts, and gives the class that it returns the weights, grouped by their decay."""


class OptimizerCheck(Applier):
    def verify_step(self, builder: Builder, trainer: Trainer) -> None:
        built = unwrap_optimizer(trainer.optimizer)
        asked = _bare_trainer(builder.candidate.optimizer, trainer.model)
        kind, options = asked.get_optimizer_cls_and_kwargs(asked.args, asked.model)
        found = (
            type(built),
            built.defaults.get("fused"),
            getattr(built, "is_paged", False),
            getattr(getattr(built, "args", None), "optim_bits", None),
        )
        wanted = (kind, options.get("fused"), options.get("is_paged", False), options.get("optim_bits"))
        expect(found == wanted, f"optim={builder.candidate.optim} did not take effect")


def install_optimizer(trainer: Trainer, optimizer: Optimizer) -> None:
    """Have the trainer build an optimizer that its arguments cannot name, or else go by its arguments again."""
    if optimizer.factory:
        vars(trainer)[_CHOOSING_METHOD] = pkgutil.resolve_name(optimizer.factory)
    elif installed_optimizer(vars(trainer)):
        del vars(trainer)[_CHOOSING_METHOD]


def installed_optimizer(attributes: dict[str, Any]) -> str | None:
    """Return the name of the optimizer that `install_optimizer` left among a trainer's attributes, if any."""
    function = attributes.get(_CHOOSING_METHOD)
    factory = f"{getattr(function, '__module__', '')}:{getattr(function, '__name__', '')}"
    return next((name for name, optimizer in OPTIMIZERS.items() if optimizer.factory == factory), None)


@contextlib.contextmanager
def standalone_optimizer(optimizer: Optimizer, model: nn.Module) -> Iterator[torch.optim.Optimizer]:
    """Yield the optimizer as Trainer builds it for this model, with no effect on any other training in the process."""
    with separate_optimizer_overrides() if optimizer.is_bitsandbytes else contextlib.nullcontext():
        yield _bare_trainer(optimizer, model).create_optimizer()


def _bare_trainer(optimizer: Optimizer, model: nn.Module) -> Trainer:
    """Return just enough of a Trainer to make an optimizer. Constructing arguments would reset accelerate's state."""
    args = object.__new__(TrainingArguments)  # Its fields have their defaults.
    args.optim = OptimizerNames(STOCK if optimizer.factory else optimizer.name)
    args.weight_decay = 0.01  # Any but 0, which would skip that part of a step.
    trainer = object.__new__(Trainer)
    vars(trainer).update(args=args, model=model, optimizer=None, optimizer_cls_and_kwargs=None)
    install_optimizer(trainer, optimizer)
    return trainer


def state_bytes(optimizer: Any) -> int:
    """Return what the optimizer's state takes in this process."""
    values = (value for state in unwrap_optimizer(optimizer).state.values() for value in state.values())
    return sum(tensor.nbytes for tensor in set(plain_tensors(values)))


def plain_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among these values. A quantized or sharded one gives those that really hold its entries."""
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            names, _ = value.__tensor_flatten__()
            yield from plain_tensors(getattr(value, name) for name in names)
        elif isinstance(value, torch.Tensor):
            yield value
