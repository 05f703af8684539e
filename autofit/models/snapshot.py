"""Remembering how a model was set during a pass, so that backward can run that pass again as it was.

Between the two, a step may switch adapters, change a dropout's rate, or run a longer batch that moves dynamic rope.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


class Snapshot:
    """Holds every module's attributes, and which weights train. It copies no tensor."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = {module: _copy_of_attributes(module) for module in model.modules()}
        self._trains = {weight: weight.requires_grad for weight in model.parameters()}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside this block the model is as it was. What the block does to its attributes does not outlast it."""
        present = {module: vars(module) for module in self._attributes}
        switched = [weight for weight, trains in self._trains.items() if weight.requires_grad != trains]
        try:
            for module, attributes in self._attributes.items():
                object.__setattr__(module, "__dict__", attributes)
            for weight in switched:
                weight.requires_grad_(self._trains[weight])
            yield
        finally:
            for module, attributes in present.items():
                object.__setattr__(module, "__dict__", attributes)
            for weight in switched:
                weight.requires_grad_(not self._trains[weight])


def _copy_of_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = dict(vars(module))
    for name, value in attributes.items():
        if type(value) in (dict, collections.OrderedDict):  # Buffers, hooks and adapters' scales change in place.
            attributes[name] = value.copy()
    return attributes
