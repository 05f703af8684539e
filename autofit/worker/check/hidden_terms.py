"""Noticing a loss that depends on the whole micro-batch in a way that a comparison of gradients can miss.

KTO clamps its estimate of the KL at zero, and AOT sorts its rows. Neither shows until the figures cross.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_ORDERING = ("sort", "argsort", "topk", "median", "kthvalue", "quantile")
_CLAMPING = ("clamp", "clamp_min", "clip")


@contextlib.contextmanager
def noticing_hidden_terms() -> Iterator[list[str]]:
    """Watch torch's functions that sort or clamp. Yield a list that fills with what they were seen to do, in words."""
    found: list[str] = []

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if term := _hidden_term(name, args, kwargs):
                found.append(term)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for owner in (torch, torch.Tensor):
            for name in (*_ORDERING, *_CLAMPING):
                stack.enter_context(mock.patch.object(owner, name, watched(name, getattr(owner, name))))
        yield found


def _hidden_term(function_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Say what this call does to the whole micro-batch, or return None if it is harmless."""
    if not (args and torch.is_tensor(args[0]) and args[0].is_floating_point()):
        return None
    values = args[0]
    if function_name in _ORDERING:
        is_one_per_row = values.ndim == 1 and len(values) > 1
        return "ranks the rows of a micro-batch" if is_one_per_row else None
    lower_bound = kwargs.get("min", args[1] if len(args) > 1 else None)
    if values.ndim == 0 and isinstance(lower_bound, int | float) and lower_bound == 0:
        return "clamps a figure of the whole micro-batch at zero"
    return None
