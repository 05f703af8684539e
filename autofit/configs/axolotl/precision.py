"""axolotl's attention and precision, which depend on each other."""

from typing import Any

from autofit.configs.format import FLASH, Context, Precision
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.spec.knobs import Candidate

PLAIN = ("sdpa", "sdpa-repeat", "eager")
_ATTENTION_FLAGS = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": FLASH,
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
"""axolotl's older flags. The first that is on counts."""


def has_varlen(keys: Keys, own: Candidate, context: Context) -> bool:
    """Whether packed rows go to a kernel that takes their bounds, even where sdpa stands in for the file's."""
    is_on = keys.flag("sdpa_varlen", True) and own.attention != "eager"
    # With embeddings in fp32 the rotated queries are too, and the kernel takes only half precision.
    can_run = context.device.supports("flash-attention") and own.dtype != "fp32"
    return is_on and can_run and _varlen_serves(context.config)


def _varlen_serves(config: dict[str, Any]) -> bool:
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // (config.get("num_attention_heads") or 1)
    layer_types = config.get("layer_types")
    slides = config.get("sliding_window") and (not layer_types or "sliding_attention" in layer_types)
    unusual = ("text_config", "v_head_dim", "attention_dropout", "query_pre_attn_scalar", "attention_multiplier")
    is_unusual = any(map(config.get, unusual)) or config.get("model_type") in ("qwen4_exp", "glm5_next")
    return head_size <= 256 and not slides and not is_unusual


def read_attention(keys: Keys) -> str:
    flags = [flag for flag in _ATTENTION_FLAGS if keys.flag(flag)]
    if keys.has("attn_implementation") or not flags:
        return str(keys.knob("attn_implementation", "attention", "sdpa"))
    flag = flags[0]
    return str(keys.knob(flag, "attention", "sdpa", spellings={keys.word(flag): _ATTENTION_FLAGS[flag]}))


def attention_keys(attention: str, keys: Keys) -> Changes:
    """Return the old flags or the new key, whichever the file has. axolotl refuses a file with both."""
    flags = {flag: False for flag in _ATTENTION_FLAGS if keys.is_on(flag)}
    if not flags or keys.has("attn_implementation"):
        return flags | {"attn_implementation": attention}
    return flags | {flag: True for flag, meaning in _ATTENTION_FLAGS.items() if meaning == attention}


def read_autocast(keys: Keys, method: str, context: Context) -> str:
    """Return the autocast knob's value, or float16 for fp16 weights that train with no autocast."""
    fp16 = keys.flag("fp16")
    is_auto = keys.word("bf16", "auto") == "auto"
    if keys.flag("bfloat16"):
        return "bf16"
    bf16 = (context.supports_bf16 and not fp16) if is_auto else keys.flag("bf16")
    if bf16:
        return "bf16"
    if keys.flag("float16") and not fp16:
        if method != "full" or not context.supports_bf16:  # Otherwise bf16 stands in.
            keys.cannot_measure("float16", "autocast", "fp16 weights train with no loss scaling", "fp16")
        return "float16"
    if fp16 or (is_auto and not keys.has("fp16")):
        return "fp16"
    return "none"


def precision_of(method: str, attention: str, autocast: str, half_adapters: bool, context: Context) -> Precision:
    dtype = "fp32" if autocast == "none" else autocast
    if method == "full":
        return Precision(autocast, "fp32" if attention in PLAIN else dtype)
    if method == "lora":
        return Precision(autocast, dtype, dtype if half_adapters else "fp32")
    # It runs peft's preparation, then turns the embeddings and norms back, which leaves only fused experts in fp32.
    upcast = context.has_experts and not context.quantizes_experts and dtype != "fp32"
    is_cast_by_trainer = context.implied_kind.casts_adapters and autocast == "bf16"
    return Precision(autocast, dtype, adapter_dtype="bf16" if is_cast_by_trainer else "fp32", upcast=upcast)
