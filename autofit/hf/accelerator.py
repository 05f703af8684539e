"""Undoing what accelerate keeps: its state for the whole process, and its marks on a model that it has prepared."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
from torch import nn
from transformers import Trainer

PREPARATION_MARKS = ("_original_forward", "_is_accelerate_prepared")
"""The attributes that preparing a model adds, beside wrapping its forward in autocast."""

_HAD_AUTOCAST = "autofit_had_autocast"


def has_autocast_wrapper(model: nn.Module) -> bool:
    """Return whether the model keeps the precision of an accelerator that has prepared it."""
    return "_original_forward" in vars(model)


def renew_accelerator(trainer: Trainer) -> None:
    """Give a built trainer an accelerator that follows its arguments as they are now, such as their precision."""
    _unprepare(trainer.model)
    accelerate.state.AcceleratorState._reset_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They were given when it was first built.
        trainer.create_accelerator_and_postprocess()


@contextlib.contextmanager
def unprepared(model: nn.Module) -> Iterator[None]:
    """Take off the autocast wrapper, which refuses to be pickled. `prepare_again` puts it back on a copy."""
    attributes = vars(model)
    before = dict(attributes)
    if has_autocast_wrapper(model):
        attributes[_HAD_AUTOCAST] = True
    _unprepare(model)
    try:
        yield
    finally:
        attributes.pop(_HAD_AUTOCAST, None)
        attributes.update(before)


def prepare_again(trainer: Trainer, model: nn.Module) -> None:
    """Give the trainer's autocast to the copy of a frozen model, if `unprepared` took it from the original."""
    if vars(model).pop(_HAD_AUTOCAST, False):
        trainer.accelerator.prepare_model(model, evaluation_mode=True)


def _unprepare(model: nn.Module) -> None:
    attributes = vars(model)
    if has_autocast_wrapper(model):
        attributes["forward"] = attributes["_original_forward"]
    for name in PREPARATION_MARKS:
        attributes.pop(name, None)


def allow_fsdp_on_cpus() -> None:
    """accelerate turns FSDP on only in a group of accelerators, although torch shards on CPUs as well."""
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU


def using_fsdp_precision(trainer: Trainer, policy: Any) -> contextlib.AbstractContextManager[object]:
    """Have a trainer that starts inside this block shard its model under another MixedPrecisionPolicy."""
    return mock.patch.object(trainer.accelerator.state.fsdp_plugin, "mixed_precision_policy", policy)
