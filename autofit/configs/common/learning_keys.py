"""What each framework's keys mean for learning, outside that framework.

These are lists of what is known to be safe. A key that is in none of them is taken to change learning.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autofit import values
from autofit.spec.workload import Workload


def _number(key: str, given: object) -> float:
    try:
        number = float(str(given))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        values.refuse(key, given, "is not a number.")
    return number


def _whole(key: str, given: object) -> int:
    number = _number(key, given)
    if not number.is_integer():
        values.refuse(key, given, "is not a whole number.")
    return int(number)


def _steps_or_share(key: str, given: object) -> float:
    number = _number(key, given)
    return int(number) if number.is_integer() else number


def _numbers(key: str, given: object) -> list[float]:
    return [_number(key, each) for each in values.items(key, given)]


def _words(key: str, given: object) -> list[str]:
    return list(values.names(key, given))


def _named_numbers(key: str, given: object) -> dict[str, float]:
    if not isinstance(given, dict):
        values.refuse(key, given, "is not a mapping.")
    return {name: _steps_or_share(key, each) for name, each in given.items()}


_SCHEDULES = values.one_of(
    *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"),
    *("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
)
"""Trainer's schedules that need no evaluation."""

_TRAINER_FIELDS: dict[str, values.Reader] = {
    "learning_rate": _number,
    "lr_scheduler_type": _SCHEDULES,
    "lr_scheduler_kwargs": _named_numbers,
    "warmup_steps": _steps_or_share,
    "num_train_epochs": _steps_or_share,
    "max_steps": _whole,
    "weight_decay": _number,
    "adam_beta1": _number,
    "adam_beta2": _number,
    "adam_epsilon": _number,
    "max_grad_norm": _number,
    "neftune_noise_alpha": _number,
    "seed": _whole,
    "data_seed": _whole,
    "full_determinism": values.boolean,
    "dataloader_drop_last": values.boolean,
    "train_sampling_strategy": values.one_of("random", "sequential", "group_by_length"),
}
_SFT_FIELDS: dict[str, values.Reader] = {
    "loss_type": values.text,
    "shuffle_dataset": values.boolean,
    "completion_only_loss": values.boolean,
    "dataset_text_field": values.text,
    "truncation_mode": values.text,
    "packing_strategy": values.text,
    "eos_token": values.text,
    "pad_token": values.text,
}
_DPO_FIELDS: dict[str, values.Reader] = {
    "beta": _number,
    "loss_type": _words,
    "loss_weights": _numbers,
    "label_smoothing": _number,
    "ld_alpha": _number,
    "f_divergence_type": values.text,
    "f_alpha_divergence_coef": _number,
    "use_weighting": values.boolean,
    "discopop_tau": _number,
    "truncation_mode": values.text,
    "pad_token": values.text,
}
_REWARD_FIELDS: dict[str, values.Reader] = {
    "center_rewards_coefficient": _number,
    "eos_token": values.text,
    "pad_token": values.text,
}
_GRPO_FIELDS: dict[str, values.Reader] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), _number),
    **dict.fromkeys(("epsilon", "epsilon_high", "delta", "top_entropy_quantile", "entropy_coef"), _number),
    **dict.fromkeys(("top_k", "num_iterations"), _whole),
    **dict.fromkeys(("loss_type", "importance_sampling_level", "multi_objective_aggregation"), values.text),
    **dict.fromkeys(("mask_truncated_completions", "shuffle_dataset", "disable_dropout"), values.boolean),
    "scale_rewards": values.one_of("group", "batch", "none", spellings={"true": "group", "false": "none"}),
    "reward_weights": _numbers,
}
_FIELDS = {
    "sft": _TRAINER_FIELDS | _SFT_FIELDS,
    "dpo": _TRAINER_FIELDS | _DPO_FIELDS,
    "reward": _TRAINER_FIELDS | _REWARD_FIELDS,
    "grpo": _TRAINER_FIELDS | _GRPO_FIELDS,
}
"""The fields of each objective's arguments that a file can set, and how each is read."""

_TRAINER_DEFAULTS = {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 0, "num_train_epochs": 3}
"""Trainer's defaults, for the fields in which some framework has another."""
_TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "reward": 1e-4, "grpo": 1e-6}


@dataclass(frozen=True, kw_only=True)
class LearningKeys:
    """One framework's keys, by what becomes of them. The texts are patterns that match a whole key."""

    fields: Mapping[str, str]
    """The field of the arguments that each key stands for. Of two keys for one field, the first counts."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each objective's defaults that differ from Trainer's. None is a default that no field can say."""
    rslora: str | None = None
    """The key that turns on rank-stabilized LoRA."""
    warmup_share: str = "warmup_steps"
    """The key that takes the warm-up as a share of the steps."""
    measured: str
    """Keys whose value the run holds, or what the user put in their place."""
    harmless: str
    """Keys that decide speed, logging, evaluation or saving, and not the weights that come out."""
    harmless_when_off: str
    harmless_at: Mapping[str, str]
    """The one value at which each of these keys changes nothing."""
    of_rows: str
    """Keys that name the data, or decide how it becomes tokens and labels."""

    def defaults_for(self, workload: Workload) -> dict[str, Any]:
        """Return the framework's defaults, for the fields in which some framework differs from Trainer."""
        return _TRAINER_DEFAULTS | dict(self.defaults.get(workload.objective, {}))


def field_readers(workload: Workload) -> dict[str, values.Reader]:
    """Return the fields of the workload's arguments that a file can set, and how each is read."""
    return _FIELDS.get(workload.objective, {})


def _same_names(names: Mapping[str, object]) -> dict[str, str]:
    return {name: name for name in names}


_SAME_AS_TRAINER = _same_names(_TRAINER_FIELDS) | {"warmup_ratio": "warmup_steps"}
_MEASURED = (
    "model_name_or_path|model_revision|per_device_train_batch_size|gradient_accumulation_steps|optim|bf16|fp16|"
    "(gradient|activation)_checkpointing(_kwargs)?|torch_compile(_backend|_mode)?|use_cpu|attn_implementation|"
    "fsdp(_config|_version)?|dp_shard_size|use_liger_kernel"
)
_HARMLESS = (
    "output_dir|overwrite_(output_dir|cache)|(logging|log|save|hub|ddp)_.*|report_to|run_name|project|push_to_hub|"
    "(wandb|mlflow|comet|swanlab|trackio)_.*|use_(wandb|mlflow|comet|swanlab|trackio|tensorboard)|disable_tqdm|debug|"
    "dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context)|tf32|"
    "do_(train|eval|predict)|eval_(steps|strategy|delay|on_start|accumulation_steps|do_concat_batches|packing)|"
    "eval_use_gather_object|evaluation_strategy|per_device_eval_batch_size|(bf16|fp16)_full_eval|batch_eval_metrics|"
    "prediction_loss_only|predict_with_generate|metric_for_best_model|greater_is_better|max_eval_samples|"
    "include_(for_metrics|num_input_tokens_seen|tokens_per_second)|remove_unused_columns|local_rank|use_cache|"
    "torch_empty_cache_steps|skip_memory_metrics|enable_jit_checkpoint|activation_offloading|liger_kernel_config|"
    "cache_dir|(hf_hub_|ms_hub_|om_hub_|use_auth_)?token|trust_remote_code|low_cpu_mem_usage|use_fast_tokenizer|"
    "preprocessing_(num_workers|batch_size)|dataset_num_proc|pad_to_multiple_of"
)
_HARMLESS_WHEN_OFF = (
    "auto_find_batch_size|label_smoothing_factor|load_best_model_at_end|resume_from_checkpoint|group_by_length|"
    "ignore_data_skip|restore_callback_states_from_checkpoint|deepspeed|fp8|"
    r"accelerator_config\.(split_batches|dispatch_batches|non_blocking|use_configured_state)"
)
_HARMLESS_AT = {
    "average_tokens_across_devices": "true",
    "dataloader_in_order": "true",
    "length_column_name": "length",
    "accelerator_config.even_batches": "true",
    "accelerator_config.use_seedable_sampler": "true",
    "accelerator_config.gradient_accumulation_kwargs.sync_each_batch": "true",
}

TRANSFORMERS = LearningKeys(
    fields=_SAME_AS_TRAINER,
    measured=f"{_MEASURED}|block_size|max_(seq_|source_|target_)?length|(torch_)?dtype",
    harmless=f"{_HARMLESS}|(validation|test)_file|generation_.*|num_beams",
    harmless_when_off=_HARMLESS_WHEN_OFF,
    harmless_at=_HARMLESS_AT,
    of_rows=(
        "train_file|dataset_(name|config_name)|validation_split_percentage|max_train_samples|streaming|line_by_line|"
        "keep_linebreaks|pad_to_max_length|source_prefix|(source|target)_lang|.*_column(_name)?|tokenizer_name"
    ),
)
TRL = LearningKeys(
    fields=_SAME_AS_TRAINER | _same_names(_SFT_FIELDS | _DPO_FIELDS | _REWARD_FIELDS | _GRPO_FIELDS),
    defaults={objective: {"learning_rate": rate} for objective, rate in _TRL_LEARNING_RATES.items()},
    rslora="use_rslora",
    measured=(
        f"{_MEASURED}|max_(seq_)?length|(torch_)?dtype|packing|padding_free|assistant_only_loss|use_peft|use_dora|"
        "lora_(r|alpha|dropout|target_modules|target_parameters|modules_to_save|task_type)|load_in_[48]bit|"
        r"use_bnb_nested_quant|disable_dropout|precompute_ref_.*|model_init_kwargs\.(dtype|attn_implementation)|"
        "num_generations|max_(prompt|completion)_length|generation_batch_size|steps_per_generation|beta"
    ),
    # A trainer that is built in Python is always given its reward functions there.
    harmless=(
        f"{_HARMLESS}|dataset_test_split|bnb_4bit_quant_storage|ref_model_(mixup_alpha|sync_steps)|reward_funcs|"
        "vllm_.*|num_completions_to_print|num_generations_eval"
    ),
    harmless_when_off=f"{_HARMLESS_WHEN_OFF}|use_vllm|sync_ref_model|ignore_bias_buffers|(dataset_)?streaming",
    harmless_at=_HARMLESS_AT
    | {"bnb_4bit_quant_type": "nf4", "nproc_per_node": "1"}
    | {"dataset_text_field": "text", "truncation_mode": "keep_start", "packing_strategy": "bfd"},
    of_rows=(
        "datasets|dataset_(name|config|train_split|streaming|text_field)|streaming|test_split_size|"
        "completion_only_loss|eos_token|truncation_mode|packing_strategy"
    ),
)

_AXOLOTL_FIELDS = (
    *("learning_rate", "lr_scheduler_kwargs", "warmup_steps", "max_steps", "weight_decay", "max_grad_norm", "seed"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "neftune_noise_alpha", "full_determinism", "dataloader_drop_last"),
    "center_rewards_coefficient",
)
# Its own warm-up is 3% of the steps, up to 100 of them.
_AXOLOTL_DEFAULTS = {"learning_rate": None, "lr_scheduler_type": "cosine", "warmup_steps": None, "num_train_epochs": 1}
AXOLOTL = LearningKeys(
    fields={name: name for name in _AXOLOTL_FIELDS}
    | {"warmup_ratio": "warmup_steps", "lr_scheduler": "lr_scheduler_type", "num_epochs": "num_train_epochs"}
    | {"rl_beta": "beta", "dpo_beta": "beta", "dpo_loss_type": "loss_type", "dpo_loss_weights": "loss_weights"},
    defaults=dict.fromkeys(_FIELDS, _AXOLOTL_DEFAULTS),
    rslora="peft_use_rslora",
    warmup_share="warmup_ratio",
    measured=(
        f"{_MEASURED}|base_model|revision_of_model|model_type|type_of_model|sequence_len|(micro_)?batch_size|"
        "optimizer|b?float16|(xformers|sage|flex|flash|sdp|eager)_attention|adapter|load_in_[48]bit|peft_use_dora|"
        "lora_(r|alpha|dropout|target_modules|target_linear|target_parameters|modules_to_save)|unfrozen_parameters|"
        "peft_autocast_adapter_dtype|quantize_moe_experts|reward_model|precompute_ref_log_probs|"
        r"bnb_config_kwargs\.bnb_4bit_use_double_quant|plugins|cut_cross_entropy|liger_.*"
    ),
    harmless=(
        f"{_HARMLESS}|eval_(batch_size|sample_packing|table_size|max_new_tokens)|test_datasets|(eval|save)s_per_epoch|"
        "strict|dataset_(prepared_path|processes)|pad_to_sequence_len|lora_(mlp|qkv|o|embedding)_kernel|gc_steps|"
        "loss_watchdog_.*|hf_use_auth_token|tokenizer_(type|use_fast)|is_.*_derived_model"
    ),
    harmless_when_off=f"{_HARMLESS_WHEN_OFF}|sample_packing|auto_resume_from_checkpoints|lora_fan_in_fan_out",
    harmless_at={"rl": "dpo", "num_labels": "1", "val_set_size": "0"},
    of_rows=(
        "datasets|val_set_size|train_on_inputs|chat_template(_jinja|_kwargs)?|default_system_message|eot_tokens|"
        "excess_length_strategy|shuffle_(merged|before_merging)_datasets|tokenizer_config"
    ),
)
LLAMA_FACTORY = LearningKeys(
    fields=_SAME_AS_TRAINER | {"pref_beta": "beta"},
    rslora="use_rslora",
    measured=(
        f"{_MEASURED}|stage|finetuning_type|cutoff_len|pure_bf16|flash_attn|enable_liger_kernel|use_dora|"
        "disable_gradient_checkpointing|use_reentrant_gc|lora_(rank|alpha|dropout|target)|additional_target|"
        "quantization_(bit|method)|double_quantization|freeze_(trainable_layers|trainable_modules|extra_modules)"
    ),
    harmless=f"{_HARMLESS}|eval_(dataset|on_each_dataset)|plot_loss|print_param_status|compute_accuracy|use_unsloth_gc",
    harmless_when_off=f"{_HARMLESS_WHEN_OFF}|(neat_)?packing|use_(galore|apollo|badam|muon|adam_mini)|pref_ftx",
    harmless_at=_HARMLESS_AT | {"quantization_type": "nf4", "pref_loss": "sigmoid"},
    of_rows=(
        "dataset(_dir)?|template|val_size|max_samples|train_on_prompt|mask_history|streaming|buffer_size|mix_strategy|"
        "interleave_probs|tokenized_path|default_system|tool_format|(enable|preserve)_thinking"
    ),
)
OWN_LOOP = LearningKeys(
    fields={}, measured="", harmless="", harmless_when_off="", harmless_at={}, of_rows="train_dataset|template"
)
"""A framework that does not build on Trainer has no key that is known to mean the same."""
