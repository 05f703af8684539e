"""Keeping the rotary frequencies of a whole batch while only a part of it runs.

LongRoPE and dynamic rope choose their frequencies by the greatest position in the call, for all of its rows.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def switching_ropes(model: nn.Module) -> list[nn.Module]:
    """Return the model's rotary embeddings whose frequencies depend on the greatest position."""
    ropes = []
    for module in model.modules():
        declared = vars(module).get("rope_type")
        rope_types = declared.values() if isinstance(declared, dict) else [declared]
        switches = any(each == "longrope" or "dynamic" in str(each) for each in rope_types)
        if switches and any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            ropes.append(module)
    return ropes


@contextlib.contextmanager
def positions_reaching(model: nn.Module, length: int) -> Iterator[None]:
    """Inside this block, the model chooses its rotary frequencies as if every batch reached position `length - 1`.

    Each rotary embedding is asked for that position too, and the answer for it is dropped. Blocks may nest.
    """
    with contextlib.ExitStack() as hooks:
        for rope in switching_ropes(model):
            add_position = functools.partial(_add_position, length - 1)
            hooks.enter_context(rope.register_forward_pre_hook(add_position, with_kwargs=True))
            hooks.enter_context(rope.register_forward_hook(_drop_last_position, prepend=True))
        yield


def _add_position(
    position: int, rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def extended(positions: Tensor) -> Tensor:
        return torch.cat([positions, torch.full_like(positions[..., :1], position)], dim=-1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
    hidden, positions, *others = args
    return (hidden, extended(positions), *others), kwargs


def _drop_last_position(rope: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return tree_map_only(Tensor, lambda table: table[..., :-1, :].contiguous(), output)
