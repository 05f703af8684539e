"""The fields of TrainingArguments and of LoRA, which the formats have in common."""

import math
from typing import Any

from autofit.configs.format import Context, Groups
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpoint_stride

REFUSED: dict[str, str | tuple[str, str]] = {
    "deepspeed|deepcompile": ("DeepSpeed", "parallel=ddp"),
    "fp8": ("fp8 training", "autocast=bf16"),
}
DEGREES = (
    "(tensor|context|expert|sequence|pipeline)(_model)?_parallel_(size|degree)|context_parallel|parallelism_config"
)
UNMODELLED = (
    "auto_find_batch_size|label_smoothing_factor|use_cache|predict_with_generate|load_best_model_at_end|optim_args|"
    "(bf16|fp16)_full_eval|torch_compile_.*|liger_kernel_config|use_liger_kernel|neftune_noise_alpha|"
    "activation_offloading|accelerator_config|generation_.*"
)
IRRELEVANT = (
    "output_dir|overwrite_.*|learning_rate|lr_.*|(cosine|warmup|adam|logging|log|save|hub|ddp|dataloader)_.*|"
    "(wandb|mlflow|comet|swanlab|trackio)_.*|use_(wandb|mlflow|comet|swanlab|trackio|tensorboard)|report_to|run_name|"
    "project|(num_train|num)_epochs|max_steps|weight_decay|max_grad_norm|(data_)?seed|tf32|push_to_hub|disable_tqdm|"
    "do_(train|eval|predict)|eval_(steps|strategy|delay|on_start|accumulation_steps)|evaluation_strategy|"
    "resume_from_checkpoint|metric_for_best_model|greater_is_better|early_stopping_.*|remove_unused_columns|"
    "group_by_length|train_sampling_strategy|length_column_name|label_names|full_determinism|local_rank|"
    "include_.*|average_tokens_across_devices|torch_empty_cache_steps|skip_memory_metrics|prediction_loss_only|"
    "cache_dir|(hf_hub_|ms_hub_|om_hub_|use_auth_)?token|trust_remote_code|low_cpu_mem_usage|use_fast_tokenizer|"
    "preprocessing_.*|dataset_num_proc|max_(train_|eval_)?samples|(peft_)?use_rslora|loraplus_.*|ignore_data_skip"
)
_SWITCHES = ("activation_checkpointing", "gradient_checkpointing")


def read_basics(keys: Keys) -> dict[str, Any]:
    """As knobs."""
    if keys.peek("train_sampling_strategy") == "batch_rebalance":
        keys.refuse_unless("train_sampling_strategy", "a micro-batch that varies", "micro_batch=any", "random")
    return {
        "micro_batch": keys.count("per_device_train_batch_size", 8),
        "accumulation": keys.count("gradient_accumulation_steps", 1),
        "optim": keys.knob("optim", "optim", "adamw_torch_fused"),
        "compile": keys.flag("torch_compile") or keys.has("torch_compile_backend") or keys.has("torch_compile_mode"),
    }


def read_autocast(keys: Keys, bf16_by_default: bool = False) -> str:
    fp16 = keys.flag("fp16")
    bf16 = keys.flag("bf16", bf16_by_default and not fp16)
    if bf16 and fp16:
        keys.cannot_measure("fp16", "autocast", "bf16 is on as well", "bf16")
        return "both"
    return "bf16" if bf16 else "fp16" if fp16 else "none"


def checkpointing_knobs(is_on: bool, is_reentrant: bool) -> dict[str, Any]:
    mode = "reentrant" if is_reentrant else "non-reentrant"
    return {"checkpointing": mode, "checkpoint_layers": "all", "offload": False} if is_on else {}


def read_checkpointing(keys: Keys, context: Context, on_by_default: bool) -> dict[str, Any]:
    options = keys.first(*(f"{switch}_kwargs" for switch in _SWITCHES))
    given = options_of(keys, options).keys() - {"every_n_layers", "offload", "selective"}
    # transformers' default is non-reentrant, but any option at all leaves it to torch's, which is reentrant.
    is_reentrant = keys.flag(f"{options}.use_reentrant", bool(given))
    if not (knobs := checkpointing_knobs(keys.flag(keys.first(*_SWITCHES), on_by_default), is_reentrant)):
        return {}
    if keys.flag(f"{options}.selective"):
        keys.cannot_measure(f"{options}.selective", "checkpointing", "it keeps some activations", "non-reentrant")
        knobs["checkpointing"] = "selective"
    count = math.ceil(context.layers / keys.count(f"{options}.every_n_layers", 1))
    layers = count if count < context.layers else "all"
    return knobs | {"checkpoint_layers": layers, "offload": keys.flag(f"{options}.offload")}


def options_of(keys: Keys, key: str) -> dict[str, Any]:
    if not isinstance(options := keys.get(key, default={}), dict):
        keys.refuse(key, "options that are not written as a mapping")
    return dict(options)


def read_eval_batch(keys: Keys) -> int | None:
    asked = keys.is_on("eval_strategy") or keys.is_on("evaluation_strategy") or keys.is_on("do_eval")
    batch = keys.count("per_device_eval_batch_size", 8)
    return batch if asked or keys.is_on("eval_on_start") else None


def write_basics(candidate: Candidate, keys: Keys) -> Groups:
    # Compiling would otherwise turn TF32 on.
    compiling = {} if keys.has("tf32") else {"tf32": False}
    not_compiling = keys.present({"torch_compile_backend": None, "torch_compile_mode": None})
    return {
        "micro_batch": {"per_device_train_batch_size": candidate.micro_batch},
        "accumulation": {"gradient_accumulation_steps": candidate.accumulation},
        "optim": {"optim": candidate.optim},
        "autocast": {"bf16": candidate.autocast == "bf16", "fp16": candidate.autocast == "fp16"},
        "compile": {"torch_compile": candidate.compile} | (compiling if candidate.compile else not_compiling),
        "device": keys.present({"use_cpu": False}),
    }


def write_checkpointing(candidate: Candidate, keys: Keys, context: Context) -> Changes:
    is_on = candidate.checkpointing != "none"
    switches = [switch for switch in _SWITCHES if keys.has(switch) or keys.has(f"{switch}_kwargs")]
    changes: Changes = {}
    for switch in switches or [_SWITCHES[not context.has_renamed_checkpointing]]:
        changes[switch] = is_on
        if is_on:
            layers, prefix = context.layers, f"{switch}_kwargs."
            stride = checkpoint_stride(candidate.checkpointed(layers), layers, context.has_uniform_layers)
            changes[f"{prefix}use_reentrant"] = candidate.checkpointing == "reentrant"
            changes |= keys.present({f"{prefix}every_n_layers": 1, f"{prefix}offload": False})
            changes |= keys.present({f"{prefix}selective": False})
            changes |= {f"{prefix}every_n_layers": stride} if stride > 1 else {}
            changes |= {f"{prefix}offload": True} if candidate.offload else {}
    return changes
