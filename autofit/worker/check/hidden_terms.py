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


@contextlib.contextmanager
def noticing_hidden_terms() -> Iterator[list[str]]:
    """Yields what it has seen, in words."""
    found: list[str] = []

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and torch.is_tensor(values := args[0]) and values.is_floating_point():
                least = kwargs.get("min", args[1] if args[1:] else None)
                if name in _ORDERING and values.ndim == 1 and len(values) > 1:
                    found.append("ranks the rows of a micro-batch")
                elif name not in _ORDERING and not values.ndim and isinstance(least, int | float) and not least:
                    found.append("clamps a figure of the whole micro-batch at zero")
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for owner in (torch, torch.Tensor):
            for name in (*_ORDERING, "clamp", "clamp_min", "clip"):
                stack.enter_context(mock.patch.object(owner, name, watched(name, getattr(owner, name))))
        yield found
