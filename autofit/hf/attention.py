"""Which attention a transformers model runs or could run, and giving it another."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")


def attention_of(model: nn.Module) -> str:
    """Name the model's attention. One that has no configuration, or names none, counts as sdpa."""
    config = getattr(model, "config", None)
    return getattr(config, "_attn_implementation", None) or "sdpa"


def supported_attention(model: PreTrainedModel) -> list[str]:
    names = []
    if model._supports_sdpa:
        names.append("sdpa")
    if model._supports_flash_attn:
        names.append("flash_attention_2")
    return [*names, "eager"]


def can_switch_attention(model: PreTrainedModel) -> bool:
    """Return whether `set_attn_implementation` works once the model is loaded."""
    return model._can_set_attn_implementation()


def can_run_sdpa_under_another_name(model: nn.Module) -> bool:
    """Code that asks for sdpa by name takes another path under any other name, and may compute something else."""
    classes = {type(module) for module in model.modules() if isinstance(module, PreTrainedModel)}
    for kind in classes:
        if not (kind._supports_sdpa and kind._can_set_attn_implementation()):
            return False
        if _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[kind.__module__])):
            return False
    return True


def force_attention(config: Any, name: str) -> None:
    """Name an attention in one configuration, without the checks that its package and its device are there."""
    config._attn_implementation_internal = name


@contextlib.contextmanager
def eager_in_place_of_flash(model: nn.Module) -> Iterator[None]:
    """Run eager attention inside this block, in each part of the model that has flash attention."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            config = vars(module).get("config")
            if "flash" in str(getattr(config, "_attn_implementation_internal", "")):
                stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", "eager"))
        yield


def sdpa_on_repeated_keys() -> contextlib.AbstractContextManager[object]:
    """Inside this block, transformers repeats grouped keys and values for every head before it calls sdpa."""
    return mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False)


def attention_replaced(name: str, function: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """Inside this block, every model whose attention has this name calls `function` for it."""
    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {name: function})


def mask_maker_replaced(name: str, function: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """Inside this block, every model whose attention has this name calls `function` for its masks."""
    return mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, {name: function})
