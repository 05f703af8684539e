"""Moving tensors between a batch's own shape, [rows, width, ...], and some of its tokens, [1, tokens, ...]."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autofit.step.distinct.padding_watch import PaddingWatch


def as_one_row(tokens: Tensor) -> Tensor:
    """Add the dimension of the batch. Compiled code would be compiled again for a view of each new kind of base."""
    return torch.ops.aten._unsafe_view(tokens.contiguous(), (1, *tokens.shape))


class Gather:
    """Selects entries along one dimension. Where that would select them all in order, it does nothing."""

    def __init__(self, indices: np.ndarray, among: int, device: torch.device) -> None:
        """A negative index stands for an entry whose value does not matter."""
        self.count = len(indices)
        self._indices = None
        if not np.array_equal(indices, np.arange(among)):
            # Not all the same one, since a GPU adds up their gradients one after another.
            any_entries = np.arange(len(indices)) % among
            self._indices = torch.from_numpy(np.where(indices < 0, any_entries, indices)).to(device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._indices is None:
            return tensor
        return tensor.index_select(0, self._indices.to(tensor.device))


class Packing:
    def __init__(
        self, places: np.ndarray, tokens: np.ndarray, device: torch.device, watch: PaddingWatch | None = None
    ) -> None:
        """`places` are the tokens' own in the flattened batch. `tokens` numbers each position's token, or has -1."""
        self.shape = tokens.shape
        self.count = len(places)
        self.places = places
        self.tokens = tokens
        self.device = device
        self._from_batch = Gather(places, tokens.size, device)
        self._to_batch = Gather(tokens.flatten(), len(places), device)
        self._watch = watch if (tokens < 0).any() else None
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}

    def pack(self, tensor: Tensor) -> Tensor:
        """Take the tokens out of a tensor that has the batch's shape, or one row that stands for all."""
        if len(tensor) == self.shape[0]:
            return as_one_row(self._from_batch(tensor.flatten(0, 1)))
        return as_one_row(self._from_row(tensor[0]))

    def spread(self, tensor: Tensor) -> Tensor:
        """Give each position its token's value. One that has no token gets some other token's."""
        spread = self._to_batch(tensor.squeeze(0)).unflatten(0, self.shape)
        if self._watch:
            self._watch.follow(spread, self._is_padding)
        return spread

    def pack_argument(self, value: Any) -> Any:
        """Pack a layer's argument if it has a value for each position, as rotary embeddings do."""
        if type(value) is tuple:
            return tuple(map(self.pack_argument, value))
        rows, width = self.shape
        if not (isinstance(value, Tensor) and value.shape[:2] in ((rows, width), (1, width))):
            return value
        if value.requires_grad:  # Checkpointing expects a layer's second run to make the same calls as its first.
            return self.pack(value)
        if id(value) not in self._packed:
            self._packed[id(value)] = (value, self.pack(value))  # While it is held, no other tensor has its id.
        return self._packed[id(value)][1]

    def forget_arguments(self) -> None:
        self._packed.clear()

    @functools.cached_property
    def _is_padding(self) -> Tensor:
        return torch.from_numpy(self.tokens < 0).to(self.device)

    @functools.cached_property
    def _from_row(self) -> Gather:
        width = self.shape[1]
        return Gather(self.places % width, width, self.device)


class Narrowing:
    """The tokens that a loss reads, among those of a packing."""

    def __init__(self, whole: Packing, is_read: np.ndarray) -> None:
        """`is_read` has a flag for each position of the batch."""
        read = np.unique(whole.tokens[is_read])
        numbers = np.full(whole.count, -1)
        numbers[read] = np.arange(len(read))
        self.packing = Packing(whole.places[read], np.where(is_read, numbers[whole.tokens], -1), whole.device)
        self.narrow = Gather(read, whole.count, whole.device)
        self.widen = Gather(numbers, len(read), whole.device)
