"""Work on the host that Trainer repeats for every pass, done only when its outcome could differ.

A GPU waits for the host whenever a pass is short, and has nothing queued after each read of one of its values.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from autofit.models.layers import list_modules
from autofit.step.weighting import count_labels, has_labels
from autofit.techniques.chunked_loss import note_label_count

_SETTING_ONLY_THE_FLAG = {nn.Module.train, PreTrainedModel.train}


@contextlib.contextmanager
def needless_train_skipped(model: nn.Module) -> Iterator[None]:
    """Have the first `model.train()` inside this block do nothing, if every module is in training mode already."""
    if "train" in vars(model):
        yield
        return
    # A method is pickled by its name and copied with its object, so a copy that a step makes of the model is sound.
    vars(model)["train"] = MethodType(train, model)
    try:
        yield
    finally:
        vars(model).pop("train", None)


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for a model's `train`, once."""
    vars(self).pop("train", None)
    if mode is True and _train_would_change_nothing(list_modules(self)):
        return self
    return self.train(mode)


def _train_would_change_nothing(modules: Sequence[nn.Module]) -> bool:
    """Reading the flags is many times quicker than setting them, which goes through `nn.Module.__setattr__`."""
    kinds: set[type[nn.Module]] = set(map(type, modules))
    if not {kind.train for kind in kinds} <= _SETTING_ONLY_THE_FLAG:
        return False
    for module in modules:
        if not module.training or "train" in vars(module):
            return False
        if isinstance(module, PreTrainedModel) and module.use_kernels:  # `train` then picks the kernels too.
            return False
    return True


class ParameterCounts:
    """Remembers a model's `num_parameters`, which Trainer asks after each micro-batch for `total_flos`."""

    def __init__(self) -> None:
        self._counted: object = None
        """The model's modules and the sizes of their weights, as they were when it was counted."""
        self._counts: dict[Hashable, int] = {}
        """The answers, by the arguments that asked for them."""
        self._is_checked = False

    def begin_step(self) -> None:
        """A callback may add weights between two steps, or resize them."""
        self._is_checked = False

    @contextlib.contextmanager
    def remembered(self, model: nn.Module) -> Iterator[None]:
        """Inside this block, `model.num_parameters` counts only if the model has changed since it last did."""
        if "num_parameters" in vars(model) or not hasattr(model, "num_parameters"):
            yield
            return
        if not self._is_checked:
            self._forget_if_changed(model)
            self._is_checked = True
        vars(model)["num_parameters"] = functools.partial(self._count, model.num_parameters)
        try:
            yield
        finally:
            del vars(model)["num_parameters"]

    def _count(self, num_parameters: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        key = args, tuple(kwargs.items())
        if key not in self._counts:
            self._counts[key] = num_parameters(*args, **kwargs)
        return self._counts[key]

    def _forget_if_changed(self, model: nn.Module) -> None:
        modules = list_modules(model)
        weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
        # An override of Trainer's method may count only the weights that train.
        present = list(map(id, modules)), [(id(weight), weight.numel(), weight.requires_grad) for weight in weights]
        if present != self._counted:
            self._counted = present
            self._counts = {}


def count_labels_together(batches: Sequence[Any]) -> None:
    """Count each micro-batch's labels for the chunked loss, in one read of the device."""
    labelled = [batch for batch in batches if has_labels(batch)]
    if len(labelled) < 2:
        return
    counts = torch.stack([count_labels(batch, shifts_labels=True) for batch in labelled]).tolist()
    for batch, count in zip(labelled, counts, strict=True):
        note_label_count(batch["labels"], count)


def count_labels_on_host(batch: Any, device: torch.device) -> None:
    """Count a regrouped batch's labels for the chunked loss, before they go to the device."""
    if has_labels(batch):
        count = int(count_labels(batch, shifts_labels=True))
        batch["labels"] = batch["labels"].to(device)
        note_label_count(batch["labels"], count)
