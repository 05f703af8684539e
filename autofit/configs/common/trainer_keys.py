"""The fields of TrainingArguments and of LoRA, which the formats have in common."""

from typing import Any

from autofit.configs.format import Context, Groups
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.hf.versions import NEW_CHECKPOINTING, OLD_CHECKPOINTING
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpoint_stride, checkpointing_from_options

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
_SWITCHES = (NEW_CHECKPOINTING, OLD_CHECKPOINTING)


def read_basics(keys: Keys) -> dict[str, Any]:
    """Return the knobs for the split, the optimizer and compiling."""
    if keys.peek("train_sampling_strategy") == "batch_rebalance":
        keys.refuse_unless("train_sampling_strategy", "a micro-batch that varies", "micro_batch=any", off="random")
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
    if bf16:
        return "bf16"
    return "fp16" if fp16 else "none"


def checkpointing_knobs(is_on: bool, is_reentrant: bool) -> dict[str, Any]:
    if not is_on:
        return {}
    mode = "reentrant" if is_reentrant else "non-reentrant"
    return {"checkpointing": mode, "checkpoint_layers": "all", "offload": False}


def read_checkpointing(keys: Keys, context: Context, on_by_default: bool) -> dict[str, Any]:
    """Return the knobs that Trainer's switch for checkpointing and its options come to."""
    key = keys.first(*(f"{switch}_kwargs" for switch in _SWITCHES))
    options = options_of(keys, key)
    # The file's values are text, so those that matter are read again, each as its type.
    if keys.has(f"{key}.use_reentrant"):
        options["use_reentrant"] = keys.flag(f"{key}.use_reentrant")
    elif "use_reentrant" in options:
        options["use_reentrant"] = True  # Left empty, it is torch's default.
    if not keys.flag(keys.first(*_SWITCHES), on_by_default):
        return {}
    is_selective = keys.flag(f"{key}.selective")
    if is_selective:
        keys.cannot_measure(f"{key}.selective", "checkpointing", "it keeps some activations", "non-reentrant")
    options["every_n_layers"] = keys.count(f"{key}.every_n_layers", 1)
    options["offload"] = keys.flag(f"{key}.offload")
    knobs = checkpointing_from_options(options, context.layers)
    if is_selective:
        knobs["checkpointing"] = "selective"
    return knobs


def options_of(keys: Keys, key: str) -> dict[str, Any]:
    options = keys.get(key, default={})
    if not isinstance(options, dict):
        keys.refuse(key, "options that are not written as a mapping")
    return dict(options)


def read_eval_batch(keys: Keys) -> int | None:
    asked = keys.is_on("eval_strategy") or keys.is_on("evaluation_strategy") or keys.is_on("do_eval")
    batch = keys.count("per_device_eval_batch_size", 8)
    return batch if asked or keys.is_on("eval_on_start") else None


def write_basics(candidate: Candidate, keys: Keys) -> Groups:
    compiling: Changes = {"torch_compile": candidate.compile}
    if not candidate.compile:
        compiling |= keys.present({"torch_compile_backend": None, "torch_compile_mode": None})
    elif not keys.has("tf32"):
        compiling["tf32"] = False  # Compiling would otherwise turn it on.
    return {
        "micro_batch": {"per_device_train_batch_size": candidate.micro_batch},
        "accumulation": {"gradient_accumulation_steps": candidate.accumulation},
        "optim": {"optim": candidate.optim},
        "autocast": {"bf16": candidate.autocast == "bf16", "fp16": candidate.autocast == "fp16"},
        "compile": compiling,
        "device": keys.present({"use_cpu": False}),
    }


def write_checkpointing(candidate: Candidate, keys: Keys, context: Context) -> Changes:
    """Return the keys under each name that the file uses, or else under the one that transformers had in the run."""
    switches = [switch for switch in _SWITCHES if keys.has(switch) or keys.has(f"{switch}_kwargs")]
    if not switches:
        switches = [NEW_CHECKPOINTING if context.has_renamed_checkpointing else OLD_CHECKPOINTING]
    is_on = candidate.checkpointing != "none"
    changes: Changes = {}
    for switch in switches:
        changes[switch] = is_on
        if is_on:
            changes |= _checkpointing_options(f"{switch}_kwargs", candidate, keys, context)
    return changes


def _checkpointing_options(options: str, candidate: Candidate, keys: Keys, context: Context) -> Changes:
    changes: Changes = {f"{options}.use_reentrant": candidate.checkpointing == "reentrant"}
    defaults = {f"{options}.every_n_layers": 1, f"{options}.offload": False, f"{options}.selective": False}
    changes |= keys.present(defaults)
    stride = checkpoint_stride(candidate.checkpointed(context.layers), context.layers, context.has_uniform_layers)
    if stride > 1:
        changes[f"{options}.every_n_layers"] = stride
    if candidate.offload:
        changes[f"{options}.offload"] = True
    return changes
