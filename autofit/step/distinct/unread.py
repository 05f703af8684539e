"""Sparing the top of a model the tokens whose hidden states no loss reads, and the head those that repeat."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from autofit.data.examples.shapes import IGNORED
from autofit.models.hooks import has_users_hooks
from autofit.step.distinct.packing import Gather, Narrowing, Packing, as_one_row
from autofit.techniques.scored import Scored


def targets_of(inputs: Mapping[str, Any]) -> Tensor | None:
    """Return what each position is to predict, given a causal model's keywords."""
    if isinstance(targets := inputs.get("shift_labels"), Tensor):
        return targets
    if isinstance(labels := inputs.get("labels"), Tensor) and labels.ndim == 2:
        return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return None


class NarrowedMlp:
    """Runs the MLP of the last layer that makes keys and values on the tokens that the loss reads.

    Attention comes before it, also when a checkpointed layer runs again, and says which those are.
    """

    def __init__(self, mlp: nn.Module) -> None:
        self._mlp = mlp
        self.narrowing: Narrowing | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._mlp.register_forward_pre_hook(self._narrow), self._mlp.register_forward_hook(self._widen):
            try:
                yield
            finally:
                self.narrowing = None

    def _narrow(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(args) != 1:  # Any other argument may have a value for each token.
            self.narrowing = None
        if self.narrowing is None:
            return None
        return (as_one_row(self.narrowing.narrow(args[0].squeeze(0))),)

    def _widen(self, _: nn.Module, __: object, output: Tensor) -> Tensor | None:
        if self.narrowing is None:
            return None
        return self.narrowing.widen(output.squeeze(0))[None]


class PackedHead:
    """Runs a language model's head once for each token that matters, and spreads the logits over the batch."""

    def __init__(self, head: nn.Module) -> None:
        self._head = head
        self._expected: tuple[weakref.ref[Tensor], Packing] | None = None
        self._running: Packing | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model that is made during a pass has these hooks, which then do nothing."""
        return vars(self) | {"_expected": None, "_running": None}

    def has_users_hooks(self) -> bool:
        return has_users_hooks(self._head.modules())

    def expect(self, hidden: Tensor, packing: Packing) -> None:
        """Note a backbone's output. The head is packed only if it gets that as it is."""
        self._expected = (weakref.ref(hidden), packing)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        pack = self._head.register_forward_pre_hook(self._pack)
        with pack, self._head.register_forward_hook(self._spread, prepend=True):
            try:
                yield
            finally:
                self._expected = self._running = None

    def _pack(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._running = None
        if self._expected is None or len(args) != 1:
            return None
        reference, packing = self._expected
        hidden = reference()
        if hidden is None or not _is_all_of(args[0], hidden):
            return None
        self._running = packing
        return (packing.pack(args[0]),)

    def _spread(self, _: nn.Module, __: object, logits: Tensor) -> Tensor | None:
        return self._running.spread(logits) if self._running else None


def _is_all_of(view: Tensor, tensor: Tensor) -> bool:
    return (view.data_ptr(), view.shape, view.stride()) == (tensor.data_ptr(), tensor.shape, tensor.stride())


def fused_head_on(scored: Scored | None, score: Callable[..., Any], hidden: Tensor, labels: Tensor) -> Any:
    """Have TRL's fused head `score` each token once for each of its targets, and return its outputs for them all.

    It is given the batch's positions in order: those with labels, or all, with or without each row's last. Only their
    number says which, and two of these that are as many are the same.
    """
    if scored is None:
        return score(hidden, labels)
    layouts = (scored.numbers[scored.numbers >= 0], scored.numbers[:, :-1].flatten(), scored.numbers.flatten())
    numbers = next((each for each in layouts if len(each) == len(hidden)), None)
    if numbers is None:
        return score(hidden, labels)
    distinct, firsts = np.unique(numbers, return_index=True)
    pick = Gather(firsts[distinct >= 0], len(hidden), hidden.device)
    spread = Gather(numbers, pick.count, hidden.device)
    return tuple(None if each is None else spread(each) for each in score(pick(hidden), pick(labels)))
