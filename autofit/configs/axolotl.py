"""axolotl's config, as its release 0.21 reads it."""

from typing import Any

from autofit.configs import trainer_keys
from autofit.configs.editing import Changes
from autofit.configs.format import ALL_LINEAR, FLASH, ConfigFormat, Context, Groups, NamedData, Parsed, Precision
from autofit.configs.keys import Keys, padded
from autofit.devices.types import DeviceType
from autofit.errors import BadInput
from autofit.knobs import Candidate
from autofit.workload.workload import Workload

_ROW_MULTIPLE = 64
_DATA_TYPES = {"text": "completion", "alpaca": "alpaca", "messages": "chat_template", "input_ids": None}
_ATTENTION_FLAGS = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": FLASH,
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
"""The first that is on counts."""
_REFUSED = {
    "(process_)?reward_model": "a reward model",
    "kd_trainer": "distillation",
    "diffusion|diffusion_lm": "a diffusion model",
    "processor_type|is_multimodal|image_size": "training on images or audio",
    "qat": "quantization-aware training",
    "gptq|model_quantization_config|quantize_moe_experts|use_onebitllms": "a quantization other than NF4 linear layers",
    "unfrozen_parameters|spectrum_.*": "a partly frozen model",
    "lora_model_dir": "a saved adapter, with settings of its own",
    "lora_rank_pattern|peft_layer_replication|peft_trainable_token_indices|peft": "adapters other than plain LoRA",
    "selective_checkpointing": "selective checkpointing",
    "trainer_cls": "a trainer of its own",
}
_LISA_NOTE = (
    "axolotl's LISA keeps the optimizer state of every layer that it has drawn, so it grows to that of full "
    "training. The trials measure full training, which bounds its memory and is slower."
)


class Axolotl(ConfigFormat):
    name = title = "axolotl"
    model_key, revision_keys = "base_model", ("revision_of_model", "model_revision")
    data_keys, eval_batch_key = "datasets", "eval_batch_size"
    pads_rows, has_use_cpu = True, False
    why_not_lisa = " Its LISA keeps every drawn layer's optimizer state, and autofit's does not; method=full bounds it."
    launching = "axolotl starts one for each GPU in CUDA_VISIBLE_DEVICES."
    unmodelled = (
        f"{trainer_keys.UNMODELLED}|plugins|liger_.*|(cut|chunked)_cross_entropy.*|lora_.*_kernel|tiled_mlp.*|"
        "flash_attn_.*|use_kernels|use_scattermoe|experts_implementation|(overrides_of_)?model_(config|kwargs)|"
        "base_model_config|layer_offloading|batch_flattening|eval_sequence_len|tokens|resize_token_embeddings_to_32x|"
        "peft_layers_.*|lora_(exclude_modules|on_cpu|fp32_gradients)|do_(causal_lm|trial_runner)_eval|generate_samples|"
        "gpu_memory_limit|max_memory|device_map|use_ray|ray_num_workers|use_(dft|eaft)|sdpa_varlen|"
        "fused_attn_kernel|relora.*"
    )
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|tokenizer_.*|dataset_.*|test_datasets|val_set_size|(eval|save)s_per_epoch|strict|"
        "special_tokens|eot_tokens|chat_template.*|default_system_message|train_on_inputs|loss_watchdog_.*|debug|"
        "eval_(sample_packing|table_size|max_new_tokens)|sample_packing_.*|shuffle_.*|auto_resume_from_checkpoints|"
        "embedding_lr.*|hf_.*|is_.*_derived_model|gc_.*|embeddings_skip_upcast|lisa_.*|lora_.*|streaming.*|"
        "(use_)?otel_.*|excess_length_strategy|skip_prepare_dataset|jagged_restart_.*|eaft_.*|eval_causal_lm_metrics"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        _refuse_other_training(keys)
        method, attention = _method(keys), _attention(keys)
        micro_batch, accumulation = _batch(keys)
        has_lisa = bool(keys.get("lisa_n_layers") and keys.get("lisa_step_interval"))
        if has_lisa and method != "full":
            keys.refuse("lisa_n_layers", "LISA over adapters, where axolotl also thaws the frozen weights")
        half_adapters = not keys.flag("peft_autocast_adapter_dtype", True)
        offloads = keys.word("gradient_checkpointing").startswith(("offload", "unsloth"))
        checkpoints = offloads or keys.flag("gradient_checkpointing")
        is_reentrant = keys.flag("gradient_checkpointing_kwargs.use_reentrant")
        own = Candidate(
            method=method,
            micro_batch=micro_batch,
            accumulation=accumulation,
            optim=keys.knob("optimizer", "optim", "adamw_torch_fused"),
            attention=attention,
            compile=keys.word("torch_compile") == "auto" or keys.flag("torch_compile"),
            double_quant=keys.flag("bnb_config_kwargs.bnb_4bit_use_double_quant", True) if method == "qlora" else None,
            **_precision(method, attention, _autocast(keys, context), half_adapters, context)._asdict(),
            **trainer_keys.checkpointing_knobs(checkpoints, is_reentrant),
        )
        packs = keys.flag("sample_packing")
        if packs and attention != FLASH and not keys.flag("multipack_real_batches", True):
            keys.refuse("multipack_real_batches", "one mask over a whole micro-batch")
        is_padded = keys.flag("pad_to_sequence_len", True)
        multiple = keys.count("pad_to_multiple_of", _ROW_MULTIPLE) if is_padded else 1
        seq = keys.setting("sequence_len", "seq", 512)
        settings = {"seq": padded(seq, multiple), "packing": packs}
        settings |= _adapter_settings(keys) if method != "full" else {}
        notes = [_LISA_NOTE] * has_lisa
        notes += [f"axolotl pads rows of {seq} tokens to {settings['seq']}."] * (settings["seq"] != seq)
        notes += ["An empty bf16 was read as auto. axolotl takes it for off, so an export fills it in."] * (
            keys.is_left_empty("bf16") and own.autocast == "bf16"
        )
        evaluates = keys.is_on("val_set_size") or keys.has("test_datasets")
        eval_batch = keys.count("eval_batch_size", micro_batch)
        return Parsed(
            settings=settings,
            own=own,
            data=_named_data(keys),
            eval_batch=eval_batch if evaluates else None,
            row_multiple=multiple,
            fills_rows=keys.flag("pad_to_sequence_len"),
            kept=(*["attention"] * packs, *["checkpointing"] * keys.is_on("activation_offloading")),
            unclear=("autocast",) * keys.is_left_empty("bf16"),
            notes=tuple(notes),
        )

    def precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        pairs = (("none", False), ("bf16", False), ("bf16", True), ("fp16", False))
        return list(dict.fromkeys(_precision(method, attention, *pair, context) for pair in pairs))

    def is_only_a_bound(self, precision: Precision) -> bool:
        return precision.dtype == "fp32" and precision.autocast != "none"

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        is_quantized, is_linear = candidate.method == "qlora", workload.lora_targets == ALL_LINEAR
        method = {"adapter": candidate.method if candidate.has_adapters else None, "load_in_4bit": is_quantized}
        targets = {
            "lora_target_linear": is_linear,
            "lora_target_modules": None if is_linear else [*workload.lora_targets],
        }
        precision = {"bf16": candidate.autocast == "bf16", "fp16": candidate.autocast == "fp16"}
        checkpointing: Changes = {"gradient_checkpointing": candidate.checkpointing != "none"}
        if candidate.checkpointing != "none":
            checkpointing["gradient_checkpointing_kwargs.use_reentrant"] = candidate.checkpointing == "reentrant"
        else:
            checkpointing |= keys.present({"activation_offloading": False})
        batch = {"gradient_accumulation_steps": candidate.accumulation}
        nesting = {"bnb_config_kwargs.bnb_4bit_use_double_quant": candidate.double_quant}
        adapter_dtype = {"peft_autocast_adapter_dtype": candidate.adapter_dtype == "fp32"}
        return {
            **self.model_groups(workload, keys),
            "seq": {"sequence_len": workload.seq},
            "packing": {"sample_packing": workload.packing},
            "method": method | keys.present({"lisa_n_layers": None, "lisa_step_interval": None}),
            "double_quant": nesting if is_quantized else {},
            **(trainer_keys.write_adapters(workload, targets) if candidate.has_adapters else {}),
            "adapter_dtype": adapter_dtype if candidate.method == "lora" else {},
            "micro_batch": {"micro_batch_size": candidate.micro_batch},
            "accumulation": keys.present({"batch_size": workload.process_batch}) or batch,
            "optim": {"optimizer": candidate.optim},
            "autocast": precision | keys.present({"bfloat16": False, "float16": False}),
            "attention": _attention_keys(candidate.attention, keys),
            "compile": {"torch_compile": candidate.compile},
            "checkpointing": checkpointing,
        }

    def new_file_keys(self, workload: Workload, device: DeviceType) -> Changes:
        # axolotl has no default learning rate, so this is Trainer's.
        changes: Changes = {"output_dir": "trained", "learning_rate": 5e-5}
        if workload.data or workload.seq % _ROW_MULTIPLE:
            changes["pad_to_sequence_len"] = False
        if workload.data and workload.data.source and workload.data.shape in _DATA_TYPES:
            entry = {"path": workload.data.source, "name": workload.data.subset, "split": workload.data.split}
            entry["type"] = _DATA_TYPES[workload.data.shape]
            changes["datasets"] = [{key: value for key, value in entry.items() if value}]
        return changes

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        opening, *experts = super().differences(workload, candidate, context)
        notes = [opening]
        if workload.packing and candidate.attention == FLASH:
            notes.append("axolotl packs a micro-batch into one row. The trials hold as many tokens, in full rows.")
        elif workload.packing:
            notes.append("axolotl's packed rows need a mask. Full rows, with a mask in the confirmation, stand in.")
        if self.is_only_a_bound(Precision.of(candidate)):
            notes.append(
                "Without flash attention, axolotl trains the embeddings and norms in fp32 and the layers in half "
                "precision. The trials hold every weight in fp32, which needs more memory."
            )
        if candidate.upcast:
            notes.append("axolotl's QLoRA turns fused experts to fp32. The trials turn the embeddings too.")
        return notes + experts


def _refuse_other_training(keys: Keys) -> None:
    if keys.is_on("rl"):
        keys.refuse("rl", f"{keys.word('rl')[:20].upper()} training")
    keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
    head = keys.first("model_type", "type_of_model")
    if not keys.word(head, "automodelforcausallm").endswith(("causallm", "lmheadmodel")):
        keys.refuse(head, "a model other than a causal language model")
    if keys.word("nf4_backend", "bitsandbytes") != "bitsandbytes":
        keys.refuse("nf4_backend", "4-bit weights other than bitsandbytes'")


def _method(keys: Keys) -> str:
    adapter = keys.word("adapter") if keys.is_on("adapter") else "full"
    if adapter not in ("full", "lora", "qlora"):
        keys.refuse("adapter", f"{adapter[:40]!r}, a kind other than lora and qlora")
    if keys.flag("load_in_4bit") != (adapter == "qlora"):
        where = keys.where(keys.first("load_in_4bit", "adapter"))
        raise BadInput(f"{where}: `adapter: qlora` and `load_in_4bit: true` go together. Write both, or neither.")
    return adapter


def _batch(keys: Keys) -> tuple[int, int]:
    micro_batch = keys.count("micro_batch_size", 1)
    if not keys.has("batch_size"):
        return micro_batch, keys.count("gradient_accumulation_steps", 1)
    if keys.has("gradient_accumulation_steps"):
        raise BadInput(
            f"{keys.where('batch_size')}: axolotl takes batch_size or gradient_accumulation_steps. Keep one."
        )
    return micro_batch, max(keys.count("batch_size", 1) // micro_batch, 1)


def _attention(keys: Keys) -> str:
    flags = [flag for flag in _ATTENTION_FLAGS if keys.flag(flag)]
    if keys.has("attn_implementation") or not flags:
        return str(keys.knob("attn_implementation", "attention", "sdpa"))
    return str(keys.knob(flags[0], "attention", "sdpa", {keys.word(flags[0]): _ATTENTION_FLAGS[flags[0]]}))


def _attention_keys(attention: str, keys: Keys) -> Changes:
    """axolotl refuses a file that has both the old flags and the new key."""
    flags = {flag: False for flag in _ATTENTION_FLAGS if keys.is_on(flag)}
    if not flags or keys.has("attn_implementation"):
        return flags | {"attn_implementation": attention}
    return flags | {flag: True for flag, meaning in _ATTENTION_FLAGS.items() if meaning == attention}


def _autocast(keys: Keys, context: Context) -> str:
    fp16, word = keys.flag("fp16"), keys.word("bf16", "auto")
    if keys.flag("bfloat16") or (context.supports_bf16 and not fp16 if word == "auto" else keys.flag("bf16")):
        return "bf16"
    if keys.flag("float16") and not fp16:
        keys.cannot_measure("float16", "autocast", "fp16 weights train with no loss scaling", "fp16")
        return "float16"
    return "fp16" if fp16 or (word == "auto" and not keys.has("fp16")) else "none"


def _precision(method: str, attention: str, autocast: str, half_adapters: bool, context: Context) -> Precision:
    dtype = "fp32" if autocast == "none" else autocast
    if method == "full":
        return Precision(autocast, dtype if attention == FLASH else "fp32")
    if method == "lora":
        return Precision(autocast, dtype, dtype if half_adapters else "fp32")
    # It runs peft's preparation, then turns the embeddings and norms back, which leaves only fused experts in fp32.
    return Precision(autocast, dtype, "fp32", upcast=context.has_experts and dtype != "fp32")


def _adapter_settings(keys: Keys) -> dict[str, Any]:
    named = keys.modules("lora_target_modules", "lora_targets", None)
    is_linear = keys.flag("lora_target_linear")
    if is_linear and any("embed" in module or "lm_head" in module for module in named or ()):
        keys.cannot_measure("lora_target_modules", "lora_targets", "it adds to lora_target_linear", "all-linear")
        is_linear = False
    settings = trainer_keys.read_adapters(keys, None, None, 0.0) | {"lora_targets": ALL_LINEAR if is_linear else named}
    for name, example in (("lora_r", 16), ("lora_alpha", 32), ("lora_targets", "all-linear")):
        if settings[name] is None and name not in keys.overridden:
            raise BadInput(f"{keys.where('adapter')}: the adapter has no {name}. Add one, as in {name}={example}.")
    return settings


def _named_data(keys: Keys) -> NamedData | None:
    entries = keys.get(keys.first("datasets", "pretraining_dataset"))
    if not entries:
        return None
    entry = entries[0] if isinstance(entries, list) else entries
    source = entry.get("path") if isinstance(entry, dict) else entry
    return NamedData(str(source), obstacle="axolotl formats and pads the rows in its own way")
