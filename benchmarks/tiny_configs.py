"""A tiny configuration of any model type in transformers, made by shrinking the type's default one."""

import re
from collections.abc import Iterator
from typing import Any

import transformers

MOST_PARAMETERS = 30_000_000
_LAYERS = 4
_DEPTH = re.compile(r"(num_hidden|num|n|decoder|encoder|num_decoder|num_encoder)_layers?|depth|num_blocks")
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": 512,
    r"hidden_size_per_layer_input|.*_rank|.*lora_dim": 16,
    r"(mamba|ssm)_(d_state|state_size|state_dim)|state_size|(mamba_)?chunk_size": 16,
    r"mamba_(n|num)_heads": 8,
    r"(mamba_)?n_?groups|(n|topk)_group": 1,
    r"mamba_d_ssm": 128,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_?dim|head_size|d_head|d_kv|kv_channels)": 16,
    r".*(key_value|kv)_heads|kv_n_heads": 2,
    r"(.*_)?(heads|n_head)": 4,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|dff|dim_ff|n_inner|d_inner)(_.*)?": 128,
    r"(.*_)?(hidden_size|embed_dim|embedding_(dim|size)|output_dim|proj_dim)|d_model|n_embd|emb_dim|lru_width": 64,
    r".*experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r"attn_layer_period|num_kv_shared_layers": 2,
    r"index_topk|sliding_window": 16,
}


_CHANGES: tuple[dict[str, Any], ...] = (
    {"attn_layer_indices": [1], "n_shared_experts": 1},
    {"num_key_value_heads": 4, "mamba_d_head": 16, "attention_hidden_size": 128, "hybrid_layer_ids": [2]},
    {"num_key_value_heads": 4, "head_dim": 8, "mamba_headdim": 32},
    {"num_heads": 8, "layer_types": ["conv", "full_attention"] * 2},
)
"""Tried in turn, because types tie their sizes together in different ways, and some have no usable default."""


def tiny_configs(model_type: str) -> Iterator[Any]:
    default = transformers.AutoConfig.for_model(model_type)
    for keeps_derived in (True, False):
        for changes in _CHANGES:
            try:
                yield type(default)(**_shrunk(default.to_dict(), keeps_derived, changes))
            except Exception:
                continue


def _shrunk(config: dict[str, Any], keeps_derived: bool, changes: dict[str, Any]) -> dict[str, Any]:
    depth = next((value for key, value in config.items() if _DEPTH.fullmatch(key) and isinstance(value, int)), 0)
    by_layer = {key: value for key, value in config.items() if isinstance(value, list) and len(value) == depth > 2}
    kept = _layers_to_keep(list(by_layer.values()), depth, config.get("num_kv_shared_layers"))
    small: dict[str, Any] = {}
    for key, value in config.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in changes:
            small[key] = changes[key]
        elif key in by_layer:
            small[key] = [min(value[at], size) if size else value[at] for at in kept]
        elif isinstance(value, dict) and all(isinstance(name, str) for name in value):
            small[key] = _shrunk(value, keeps_derived, changes)
        elif _DEPTH.fullmatch(key) and isinstance(value, int):
            small[key] = len(kept)
        elif type(value) is int and size:
            small[key] = min(value, size)
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            small[key] = value if isinstance(value, int) and value < 16 else 16 + len(small) % 200
        elif value is None and re.fullmatch(r"num_key_value_heads|head_dim|.*experts(_per_tok)?|n_group", key):
            small[key] = size
        elif keeps_derived or not isinstance(value, list):
            small[key] = value
    if not keeps_derived:
        small.pop("per_layer_config", None)
    if "is_decoder" in small and not small.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return small


def _layers_to_keep(by_layer: list[list[Any]], depth: int, shares_keys: object) -> list[int]:
    """One of each kind, and the last. A layer that shares keys needs an earlier one of its kind."""
    kinds = [repr(kind) for kind in zip(*by_layer, strict=True)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[: 2 * _LAYERS]
    if shares_keys:
        return firsts * 2
    kept = {*firsts, depth - 1} if kinds else set()
    return sorted(kept | set([at for at in range(depth) if at not in kept][: max(_LAYERS - len(kept), 0)]))
