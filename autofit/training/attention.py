"""attention=sdpa-repeat: transformers' sdpa, with grouped keys and values repeated for every head.

With no mask, transformers hands grouped keys to torch as they are. On CUDA, where the flash kernel cannot run, that
leaves only the math kernel, which keeps the scores. Repeated keys suit the memory-efficient kernel, which keeps none.
"""

import inspect
import re
import sys
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")


def implementation(attention: str) -> str:
    """The name to give to `from_pretrained` or `set_attn_implementation`. transformers saves it with no model."""
    if attention == "sdpa-repeat":
        AttentionInterface.register(attention, _sdpa_repeat)
        AttentionMaskInterface.register(attention, sdpa_mask)  # Without one, padding and windows are silently ignored.
    return attention


def can_repeat_keys(model: nn.Module) -> bool:
    """Code that asks for sdpa by name takes another path under any other name, and may compute something else."""
    classes = {type(module) for module in model.modules() if isinstance(module, PreTrainedModel)}
    return all(
        each._supports_sdpa
        and each._can_set_attn_implementation()
        and not _ASKS_FOR_SDPA.search(inspect.getsource(sys.modules[each.__module__]))
        for each in classes
    )


def _sdpa_repeat(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    # Given the module, it would take the keys for grouped ones still.
    return sdpa_attention_forward(None, query, key, value, *args, **options)
