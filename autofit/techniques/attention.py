"""The attention kernel, and sdpa-repeat: transformers' sdpa, with grouped keys and values repeated for every head.

With no mask, transformers hands grouped keys to torch as they are. On CUDA, where the flash kernel cannot run, that
leaves only the math kernel, which keeps the scores. Repeated keys suit the memory-efficient kernel, which keeps none.
"""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, TrainerCallback
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import is_flash_attn_2_available

from autofit.models.layers import base_model
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect

_ASKS_FOR_SDPA = re.compile(r"""_attn_implementation (==|!=|in|not in) .*["']sdpa["']""")


class Attention(Applier):
    def usable_packages(self) -> list[str]:
        return ["flash-attn"] * is_flash_attn_2_available()

    def before_loading(self, builder: Builder) -> dict[str, Any]:
        return {"attn_implementation": implementation(builder.candidate.attention)}

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        if self.read(model)["attention"] != builder.candidate.attention:
            base_model(model).set_attn_implementation(implementation(builder.candidate.attention))

    def read(self, model: nn.Module) -> dict[str, Any]:
        return {"attention": getattr(getattr(model, "config", None), "_attn_implementation", None) or "sdpa"}

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        sdpa, repeated, wanted = nn.functional.scaled_dot_product_attention, set(), builder.candidate.attention

        def watched(query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
            repeated.add(key.shape[1] == query.shape[1])
            return sdpa(query, key, *args, **options)

        nn.functional.scaled_dot_product_attention = watched if wanted == "sdpa-repeat" else sdpa
        try:
            yield
        finally:
            nn.functional.scaled_dot_product_attention = sdpa
        expect((found := self.read(model)["attention"]) == wanted, f"attention is {found}, not {wanted}")
        expect(wanted != "sdpa-repeat" or repeated == {True}, "sdpa did not run on repeated keys")


class WithoutCudnnAttention(TrainerCallback):
    """The switch is the whole process's, so it is put back when training ends."""

    _was_enabled = True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


class CudnnAttention(Applier):
    checks_tuning = True

    def callbacks(self, builder: Builder) -> list[TrainerCallback]:
        return [WithoutCudnnAttention()] if builder.candidate.cudnn_attention is False else []

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.cudnn_attention is False:
            expect(not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN's attention is still on")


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
