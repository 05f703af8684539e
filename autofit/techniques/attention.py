"""The attention kernel, and sdpa-repeat: transformers' sdpa, with grouped keys and values repeated for every head.

With no mask, transformers hands grouped keys to torch as they are. On CUDA, where the flash kernel cannot run, that
leaves only the math kernel, which keeps the scores. Repeated keys suit the memory-efficient kernel, which keeps none.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, TrainerCallback
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import is_flash_attn_2_available

from autofit.hf.attention import attention_of
from autofit.models.layers import base_model
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect


class Attention(Applier):
    def usable_packages(self) -> list[str]:
        return ["flash-attn"] if is_flash_attn_2_available() else []

    def before_loading(self, builder: Builder) -> dict[str, Any]:
        return {"attn_implementation": implementation(builder.candidate.attention)}

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        if attention_of(model) != builder.candidate.attention:
            base_model(model).set_attn_implementation(implementation(builder.candidate.attention))

    def read(self, model: nn.Module) -> dict[str, Any]:
        return {"attention": attention_of(model)}

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        wanted = builder.candidate.attention
        repeats_keys = wanted == "sdpa-repeat"
        with _watching_sdpa() if repeats_keys else contextlib.nullcontext() as had_repeated_keys:
            yield
        found = attention_of(model)
        expect(found == wanted, f"attention is {found}, not {wanted}")
        if repeats_keys:
            expect(had_repeated_keys and all(had_repeated_keys), "sdpa did not run on repeated keys")


@contextlib.contextmanager
def _watching_sdpa() -> Iterator[list[bool]]:
    """Yield a list that says, for each call of torch's sdpa in this block, whether every head had its own keys."""
    sdpa = nn.functional.scaled_dot_product_attention
    had_repeated_keys = []

    def watched(query: Tensor, key: Tensor, *args: Any, **options: Any) -> Tensor:
        had_repeated_keys.append(key.shape[1] == query.shape[1])
        return sdpa(query, key, *args, **options)

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", watched):
        yield had_repeated_keys


@contextlib.contextmanager
def cudnn_attention(is_enabled: bool) -> Iterator[None]:
    """Turn cuDNN's attention on or off. It takes up to a second for each new shape, so it is on only if that paid."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(is_enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class WithoutCudnnAttention(TrainerCallback):
    """Turns cuDNN's attention off. The switch is the whole process's, so it is put back when training ends."""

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
    """Make an attention known to transformers, and return its name for `from_pretrained`. No saved model records it."""
    if attention == "sdpa-repeat":
        AttentionInterface.register(attention, _sdpa_repeat)
        AttentionMaskInterface.register(attention, sdpa_mask)  # Without one, padding and windows are silently ignored.
    return attention


def _sdpa_repeat(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    heads = query.shape[1]
    key, value = (repeat_kv(each, heads // each.shape[1]) for each in (key, value))
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    # Given the module, it would take the keys for grouped ones still.
    return sdpa_attention_forward(None, query, key, value, *args, **options)
