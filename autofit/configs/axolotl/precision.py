"""axolotl's attention and precision, which depend on each other."""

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
"""The first that is on counts."""


def has_varlen(keys: Keys, own: Candidate, context: Context) -> bool:
    """Whether packed rows go to a kernel that takes their bounds, even where sdpa stands in for the file's."""
    config = context.config
    head = config.get("head_dim") or config.get("hidden_size", 0) // (config.get("num_attention_heads") or 1)
    slides = config.get("sliding_window") and "sliding_attention" in (
        config.get("layer_types") or ["sliding_attention"]
    )
    unusual = ("text_config", "v_head_dim", "attention_dropout", "query_pre_attn_scalar", "attention_multiplier")
    is_served = head <= 256 and not slides and not any(map(config.get, unusual))
    is_served &= config.get("model_type") not in ("qwen4_exp", "glm5_next")
    is_on = keys.flag("sdpa_varlen", True) and own.attention != "eager"
    # With embeddings in fp32 the rotated queries are too, and the kernel takes only half precision.
    return is_on and is_served and context.is_gpu and own.dtype != "fp32"


def read_attention(keys: Keys) -> str:
    flags = [flag for flag in _ATTENTION_FLAGS if keys.flag(flag)]
    if keys.has("attn_implementation") or not flags:
        return str(keys.knob("attn_implementation", "attention", "sdpa"))
    return str(keys.knob(flags[0], "attention", "sdpa", {keys.word(flags[0]): _ATTENTION_FLAGS[flags[0]]}))


def attention_keys(attention: str, keys: Keys) -> Changes:
    """axolotl refuses a file that has both the old flags and the new key."""
    flags = {flag: False for flag in _ATTENTION_FLAGS if keys.is_on(flag)}
    if not flags or keys.has("attn_implementation"):
        return flags | {"attn_implementation": attention}
    return flags | {flag: True for flag, meaning in _ATTENTION_FLAGS.items() if meaning == attention}


def read_autocast(keys: Keys, method: str, context: Context) -> str:
    fp16, word = keys.flag("fp16"), keys.word("bf16", "auto")
    if keys.flag("bfloat16") or (context.supports_bf16 and not fp16 if word == "auto" else keys.flag("bf16")):
        return "bf16"
    if keys.flag("float16") and not fp16:
        if method != "full" or not context.supports_bf16:  # Otherwise bf16 stands in.
            keys.cannot_measure("float16", "autocast", "fp16 weights train with no loss scaling", "fp16")
        return "float16"
    return "fp16" if fp16 or (word == "auto" and not keys.has("fp16")) else "none"


def precision_of(method: str, attention: str, autocast: str, half_adapters: bool, context: Context) -> Precision:
    dtype = "fp32" if autocast == "none" else autocast
    if method == "full":
        return Precision(autocast, "fp32" if attention in PLAIN else dtype)
    if method == "lora":
        return Precision(autocast, dtype, dtype if half_adapters else "fp32")
    # It runs peft's preparation, then turns the embeddings and norms back, which leaves only fused experts in fp32.
    upcast = context.has_experts and not context.quantizes_experts and dtype != "fp32"
    is_cast_by_trl = context.has_pairs and autocast == "bf16"
    return Precision(autocast, dtype, "bf16" if is_cast_by_trl else "fp32", upcast)
