"""Model configurations small enough to train in a test."""

import json

MIB = 2**20

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ENCODER_DECODER = {
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "vocab_size": 320,
    "dropout": 0.0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SPECIAL = {
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen2_moe": _DECODER | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": _DECODER | _EXPERTS,
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": _DECODER
    | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16, "global_head_dim": 16},
    "qwen3_5_text": _DECODER
    | {"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 4, "vocab_size": 320, "n_positions": 128}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 320}
    | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    "led": _ENCODER_DECODER | {"attention_window": 16, "max_encoder_position_embeddings": 2048},
    "bart": _ENCODER_DECODER,
    "bert": _DECODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "bamba": _DECODER | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_FOUR_PATCHES = _TOWER | {"image_size": 16, "patch_size": 8}
_SHARING_KEYS = {"num_hidden_layers": 6, "num_kv_shared_layers": 2}
_SHARING_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
_SPECIAL |= {
    "gemma3": {"text_config": _DECODER, "vision_config": _FOUR_PATCHES, "mm_tokens_per_image": 4}
    | {"boi_token_index": 3, "eoi_token_index": 4, "image_token_index": 5},
    "gemma4": {"text_config": _SPECIAL["gemma4_text"] | _SHARING_KEYS}
    | {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}},
    "mistral3": {"text_config": _DECODER | {"model_type": "mistral"}, "vision_config": _FOUR_PATCHES},
    "qwen3_5": {"text_config": _SPECIAL["qwen3_5_text"]}
    | {
        "vision_config": {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
    },
    "llama4": {"text_config": _DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 128}}
    | {
        "vision_config": _FOUR_PATCHES
        | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    },
}

DEEP = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "head_dim": 32, "vocab_size": 1024}
"""A Llama whose activations, about 14 MiB a layer at 4 x 256 tokens, decide what fits."""
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 64}
"""A Llama whose weights, 3.8 MiB a layer, and their optimizer state decide what fits."""

PLAIN = {"optim": "adamw_torch_fused", "dtype": "fp32", "autocast": "none", "attention": "sdpa", "loss": "standard"}
PLAIN |= {"recompute": "layer"}
ONE_CANDIDATE = PLAIN | {"method": "full", "micro_batch": 1, "checkpointing": "none"}


def config(model_type="llama", **changes):
    return {"model_type": model_type, **_SPECIAL.get(model_type, _DECODER), **changes}


def folder(parent, model_type="llama", **changes):
    path = parent / f"tiny-{model_type}"
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config(model_type, **changes)))
    return path


def model(model_type="llama", auto="AutoModelForCausalLM", **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(**config(model_type, **changes)))


def builder(path, knobs, **settings):
    """The builder of one candidate, as a search on that folder would make it, and the search's notes."""
    from autofit.probing.probe import probe_model
    from autofit.spec.knobs import Candidate
    from autofit.spec.settings import Settings, resolve_workload
    from autofit.trainers.supervised import SupervisedBuilder

    workload, facts, notes = probe_model(resolve_workload(Settings(model=str(path), seq=32, **settings)))
    return SupervisedBuilder(
        workload=workload, candidate=Candidate(**knobs), device="cpu", layers=len(facts.layers)
    ), notes


LORA = {"method": "lora", "adapter_dtype": "fp32"}
QLORA = {"method": "qlora", "adapter_dtype": "fp32", "upcast": False, "double_quant": False}


def tokenizer():
    """A token for each word, so that a test can count them by eye. The words are w0 to w299."""
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", "system", *(f"w{number}" for number in range(300))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(320), strict=False)), "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


def words(count, first=0):
    return " ".join(f"w{(first + number) % 300}" for number in range(count))


def token_rows(lengths):
    ids = [[7 + (row * 31 + place * 7) % 290 for place in range(length)] for row, length in enumerate(lengths)]
    return [{"input_ids": each, "attention_mask": [1] * len(each), "labels": each} for each in ids]
