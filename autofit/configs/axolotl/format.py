"""axolotl's config, as its release 0.21 reads it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.configs.axolotl.adapters import (
    leaves_all_linear_to_peft,
    nearest_adapter_settings,
    read_adapter_settings,
    read_method,
    write_adapters,
)
from autofit.configs.axolotl.loss import has_another_loss, read_loss, write_loss
from autofit.configs.axolotl.objective import OBJECTIVES, AxolotlObjective, read_objective
from autofit.configs.axolotl.precision import (
    PLAIN,
    attention_keys,
    has_varlen,
    precision_of,
    read_attention,
    read_autocast,
)
from autofit.configs.common import adapters, frozen, trainer_keys
from autofit.configs.common.learning_keys import AXOLOTL
from autofit.configs.common.objectives import PRECOMPUTE
from autofit.configs.format import FLASH, ConfigFormat, Context, Groups, NamedData, Parsed, Precision, learns_every_turn
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys, padded
from autofit.devices.types import DeviceType
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate, Choices
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload

_ROW_MULTIPLE = 64
_DATA_TYPES = {"text": "completion", "messages": "chat_template"}
_REFUSED: dict[str, str | tuple[str, str]] = {
    "process_reward_model": "a process reward model",
    "kd_trainer": "distillation",
    "diffusion|diffusion_lm": "a diffusion model",
    "processor_type|is_multimodal|image_size": "training on images or audio",
    "qat": ("quantization-aware training", "method=full"),
    "gptq|use_onebitllms": ("a quantization other than bitsandbytes'", "model=ANOTHER"),
    "spectrum_.*": "layers that Spectrum picks",
    "lora_model_dir": ("a saved adapter, with settings of its own", "method=lora"),
    "lora_rank_pattern": ("ranks that differ between modules", "lora_r=16"),
    "peft_layer_replication|peft_trainable_token_indices": ("adapters other than LoRA and DoRA", "method=lora"),
    "selective_checkpointing": ("selective checkpointing", "checkpointing=non-reentrant"),
    "trainer_cls": "a trainer of its own",
}
_LISA_NOTE = (
    "axolotl's LISA keeps the optimizer state of every layer that it has drawn, so it grows to that of full "
    "training. The trials measure full training, which bounds its memory and is slower."
)


class Axolotl(ConfigFormat):
    name = "axolotl"
    title = "axolotl"
    objectives = OBJECTIVES
    model_key = "base_model"
    revision_keys = ("revision_of_model", "model_revision")
    data_keys = "datasets"
    eval_batch_key = "eval_batch_size"
    pads_rows = True
    has_use_cpu = False
    fsdp_needs_switch = False
    writes = (*ConfigFormat.writes, "loss", PRECOMPUTE)
    why_not_lisa = " Its LISA keeps every drawn layer's optimizer state, and autofit's does not; method=full bounds it."
    launching = "axolotl starts one for each GPU in CUDA_VISIBLE_DEVICES."
    learning_keys = AXOLOTL
    unmodelled = (
        f"{trainer_keys.UNMODELLED}|plugins|liger_.*|(cut|chunked)_cross_entropy.*|lora_.*_kernel|tiled_mlp.*|"
        "flash_attn_.*|use_kernels|use_scattermoe|experts_implementation|(overrides_of_)?model_(config|kwargs)|"
        "base_model_config|layer_offloading|batch_flattening|eval_sequence_len|tokens|resize_token_embeddings_to_32x|"
        "peft_layers_.*|lora_(exclude_modules|on_cpu|fp32_gradients)|do_(causal_lm|trial_runner)_eval|generate_samples|"
        "gpu_memory_limit|max_memory|device_map|use_ray|ray_num_workers|use_(dft|eaft)|"
        "fused_attn_kernel|relora.*|use_sonicmoe|ple_cpu_offload|gemma4_hybrid_attn_impl|moe_dequant_chunk_size"
    )
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|tokenizer_.*|dataset_.*|test_datasets|val_set_size|(eval|save)s_per_epoch|strict|"
        "special_tokens|eot_tokens|chat_template.*|default_system_message|train_on_inputs|loss_watchdog_.*|debug|"
        "eval_(sample_packing|table_size|max_new_tokens)|sample_packing_.*|shuffle_.*|auto_resume_from_checkpoints|"
        "embedding_lr.*|hf_.*|is_.*_derived_model|gc_.*|embeddings_skip_upcast|lisa_.*|lora_.*|streaming.*|"
        "(use_)?otel_.*|excess_length_strategy|skip_prepare_dataset|jagged_restart_.*|eaft_.*|eval_causal_lm_metrics|"
        "sdpa_varlen|freeze_mm_modules|flex_attn_compile_kwargs|experimental_skip_move_to_device|dp_replicate_size|"
        "(rl|dpo)_beta|dpo_(label_smoothing|loss_weights|ld_alpha|padding_free|use_weighting)|num_labels|"
        "center_rewards_coefficient"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        objective_name = read_objective(keys, context)
        objective = OBJECTIVES[objective_name]
        context = replace(context, objective=objective_name)
        objective.check_head(keys)
        _refuse_other_training(keys)

        is_nested = keys.flag("bnb_config_kwargs.bnb_4bit_use_double_quant", True)
        has_adapters, bits = read_method(keys)
        method_knobs, is_8bit = adapters.quantization(has_adapters, bits, is_nested, context)
        low_memory_loss = read_loss(keys, context)
        own = _own_candidate(keys, method_knobs, objective, context)
        own = own.with_knobs(loss="chunked" if low_memory_loss else "standard")

        packs = objective.read_packing(keys)
        if packs and own.attention in PLAIN and not keys.flag("multipack_real_batches", True):
            keys.refuse_unless("multipack_real_batches", "one mask over a whole micro-batch", "micro_batch=1")
        is_padded = keys.flag("pad_to_sequence_len", True)
        multiple = _row_multiple(keys, is_padded, objective)
        seq = keys.setting("sequence_len", "seq", 512)
        evaluates = keys.is_on("val_set_size") or keys.has("test_datasets")
        pads_evaluation = evaluates and not keys.flag("eval_sample_packing", True)
        settings: dict[str, Any] = {
            "seq": padded(seq, multiple),
            "packing": packs,
            "packs_without_mask": packs and not pads_evaluation and has_varlen(keys, own, context),
            "load_in_8bit": is_8bit,
            # Linearized experts are linear layers, which bitsandbytes quantizes.
            "quantize_experts": keys.any_flag("quantize_moe_experts", "llama4_linearized_experts"),
            "adapts_experts": leaves_all_linear_to_peft(keys),
            "targets_leaves": True,
            "objective": objective_name,
            "unfrozen_parameters": () if has_adapters else frozen.read_axolotl(keys),
        }
        if has_adapters:
            settings |= read_adapter_settings(keys, context)

        eval_batch = keys.count("eval_batch_size", own.micro_batch)
        parsed = Parsed(
            settings=settings,
            own=own,
            data=_named_data(keys, objective),
            eval_batch=eval_batch if evaluates else None,
            row_multiple=multiple,
            fills_rows=keys.flag("pad_to_sequence_len") and objective.obeys_pad_to_sequence_len,
            kept=_kept_knobs(keys, packs),
            low_memory_loss=low_memory_loss,
            unclear=_unclear_settings(keys, has_adapters),
            notes=_notes(keys, own, seq, padded_seq=settings["seq"]),
        )
        objective.finish_reading(parsed, keys)
        return parsed

    def default_fsdp_version(self, keys: Keys) -> int:
        return 1 if keys.is_on("fsdp") else 2

    def allocator(self, context: Context) -> str:
        return "expandable" if context.device.supports("expandable-segments") else "default"

    def limits_under(self, methods: Collection[object], context: Context) -> Choices:
        # axolotl keeps a second model that has been precomputed, and the trials would not.
        return {PRECOMPUTE: (False,)} if "full" in methods else {}

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        return nearest_adapter_settings(workload, methods, context)

    def reads_as(self, name: str, value: Any) -> Any:
        if name != "unfrozen_parameters":
            return value
        return tuple(frozen.from_axolotl(frozen.to_axolotl(pattern)) for pattern in value)

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        sayable = (("none", False), ("bf16", False), ("bf16", True), ("fp16", False))
        return [
            precision_of(method, attention, autocast, half_adapters, context) for autocast, half_adapters in sayable
        ]

    def is_only_a_bound(self, precision: Precision) -> bool:
        return precision.dtype == "fp32" and precision.autocast != "none"

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        groups = self.model_groups(workload, keys)
        groups["seq"] = {"sequence_len": workload.seq}
        groups["packing"] = {"sample_packing": workload.packing}
        groups |= self.objective_keys(workload).write(candidate)
        groups |= write_adapters(workload, candidate, keys, context)
        if not candidate.has_adapters:
            patterns = [frozen.to_axolotl(pattern) for pattern in workload.unfrozen_parameters]
            groups["unfrozen_parameters"] = {"unfrozen_parameters": patterns or None}
        groups["loss"] = write_loss(candidate.loss, keys)
        if candidate.method == "lora":
            groups["adapter_dtype"] = {"peft_autocast_adapter_dtype": candidate.adapter_dtype == "fp32"}
        groups["micro_batch"] = {"micro_batch_size": candidate.micro_batch}
        if keys.has("batch_size"):
            groups["accumulation"] = {"batch_size": workload.process_batch}
        else:
            groups["accumulation"] = {"gradient_accumulation_steps": candidate.accumulation}
        groups["optim"] = {"optimizer": candidate.optim}
        groups["autocast"] = {"bf16": candidate.autocast == "bf16", "fp16": candidate.autocast == "fp16"}
        groups["autocast"] |= keys.present({"bfloat16": False, "float16": False})
        groups["attention"] = attention_keys(candidate.attention, keys)
        groups["compile"] = {"torch_compile": candidate.compile}
        groups["checkpointing"] = _checkpointing_keys(candidate, keys)
        return groups

    def new_file_keys(self, workload: Workload, device: DeviceType) -> Changes:
        # axolotl has no default learning rate, so this is Trainer's.
        changes: Changes = {"output_dir": "trained", "learning_rate": 5e-5}
        if workload.data or workload.seq % _ROW_MULTIPLE:
            changes["pad_to_sequence_len"] = False
        return changes

    def source_keys(self, data: DataFacts, keys: Keys) -> Changes | None:
        if data.shape not in _DATA_TYPES or data.truncated_rows:  # It splits or drops the rows that the search cut.
            return None
        entry = {"path": data.source, "name": data.subset, "split": data.split, "type": _DATA_TYPES[data.shape]}
        return {"datasets": [{key: value for key, value in entry.items() if value}]}

    def token_keys(self, folder: Path, keys: Keys) -> Changes:
        return {"datasets": [{"path": str(folder)}]}

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes | None:
        if workload.assistant_only:
            return None if _trains_other_roles(keys) else {"train_on_inputs": False}
        if learns_every_turn(workload) and not has_own_rows:
            return {"train_on_inputs": True}
        return {}

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        notes = super().differences(workload, candidate, context)
        has_flash = context.device.supports("flash-attention") and context.supports_bf16
        if (workload.packs_without_mask and has_flash) or (workload.packing and candidate.attention == FLASH):
            notes.append("axolotl's packed rows need no mask here. The trials hold as many tokens, in full rows.")
        elif workload.packing:
            notes.append("axolotl's packed rows need a mask. Full rows, with a mask in the confirmation, stand in.")
        is_bound = self.is_only_a_bound(Precision.of(candidate))
        if is_bound and context.is_sharded:
            notes.append(
                "Under FSDP, axolotl trains weights in half precision. The trials hold them in fp32, which needs more."
            )
        elif is_bound:
            notes.append(
                "Without flash attention, axolotl trains the embeddings and norms in fp32 and the layers in half "
                "precision. The trials hold every weight in fp32, which needs more memory."
            )
        if candidate.upcast:
            notes.append(
                "Without quantize_moe_experts, axolotl's QLoRA turns fused experts to fp32. The trials turn the "
                "embeddings too. Add quantize_experts=true to a search to quantize the experts."
            )
        return notes


def _refuse_other_training(keys: Keys) -> None:
    keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
    if keys.word("nf4_backend", "bitsandbytes") != "bitsandbytes":
        keys.refuse_unless("nf4_backend", "4-bit weights other than bitsandbytes'", "method=qlora", off="bitsandbytes")
    # autofit dequantizes such checkpoints as they load.
    dequantize = "model_quantization_config_kwargs.dequantize"
    if keys.get("model_quantization_config") and not keys.flag(dequantize):
        keys.refuse_unless("model_quantization_config", "weights that stay in MXFP4 or FP8", "dtype=bf16")
        del keys.replaced["model_quantization_config"]
        keys.replaced[dequantize] = True


def _own_candidate(
    keys: Keys, method_knobs: dict[str, Any], objective: AxolotlObjective, context: Context
) -> Candidate:
    method = method_knobs["method"]
    attention = read_attention(keys)
    micro_batch, accumulation = _batch(keys)
    if _has_lisa(keys) and method != "full":
        keys.refuse_unless("lisa_n_layers", "LISA over adapters, which thaws the frozen weights too", "method=lora")
    if keys.has("unfrozen_parameters") and method != "full":
        frozen.check_beside_adapters(keys, method)
    half_adapters = not keys.flag("peft_autocast_adapter_dtype", True)
    checkpointing = _read_checkpointing(keys, objective)
    optim = keys.knob("optimizer", "optim", "adamw_torch_fused")
    compiles = keys.word("torch_compile") == "auto" or keys.flag("torch_compile")
    precision = precision_of(method, attention, read_autocast(keys, method, context), half_adapters, context)
    return Candidate(
        micro_batch=micro_batch,
        accumulation=accumulation,
        optim=optim,
        attention=attention,
        compile=compiles,
        **method_knobs,
        **precision._asdict(),
        **checkpointing,
    )


def _has_lisa(keys: Keys) -> bool:
    return bool(keys.get("lisa_n_layers") and keys.get("lisa_step_interval"))


def _read_checkpointing(keys: Keys, objective: AxolotlObjective) -> dict[str, Any]:
    is_on = _offloads(keys) or keys.flag("gradient_checkpointing")
    # Where axolotl fills in no mode, any other option leaves it to torch's default, which is reentrant.
    sets_mode = objective.sets_checkpointing_mode and not keys.has("unfrozen_parameters")
    has_torchs_default = keys.has("gradient_checkpointing_kwargs") and not sets_mode
    is_reentrant = keys.flag("gradient_checkpointing_kwargs.use_reentrant", has_torchs_default)
    return trainer_keys.checkpointing_knobs(is_on, is_reentrant)


def _checkpointing_keys(candidate: Candidate, keys: Keys) -> Changes:
    if candidate.checkpointing == "none":
        return {"gradient_checkpointing": False} | keys.present({"activation_offloading": False})
    mode = {"gradient_checkpointing_kwargs.use_reentrant": candidate.checkpointing == "reentrant"}
    if _offloads(keys):  # The switch says so, and stays as it is.
        return mode
    return {"gradient_checkpointing": True} | mode


def _row_multiple(keys: Keys, is_padded: bool, objective: AxolotlObjective) -> int:
    if not objective.obeys_pad_to_sequence_len:
        return keys.count("pad_to_multiple_of", 1)
    return keys.count("pad_to_multiple_of", _ROW_MULTIPLE) if is_padded else 1


def _kept_knobs(keys: Keys, packs: bool) -> list[str]:
    kept = []
    if packs:
        kept.append("attention")
    if _offloads(keys) or keys.is_on("activation_offloading"):
        kept.append("checkpointing")
    if has_another_loss(keys):
        kept.append("loss")
    return kept


def _unclear_settings(keys: Keys, has_adapters: bool) -> list[str]:
    unclear = []
    if keys.is_left_empty("bf16"):
        unclear.append("autocast")
    if keys.has("unfrozen_parameters") and has_adapters:
        unclear.append("method")  # Writing it takes out the key with which axolotl would train nothing.
    return unclear


def _notes(keys: Keys, own: Candidate, seq: int | None, padded_seq: int | None) -> list[str]:
    notes = []
    if _has_lisa(keys):
        notes.append(_LISA_NOTE)
    if _offloads(keys):
        notes.append("The file offloads its checkpoints. The trials keep them on the device, which needs more.")
    if keys.is_on("fsdp"):
        notes.append("axolotl 0.21 refuses `fsdp` as a list. Its docs say how to move to FSDP2.")
    if padded_seq != seq:
        notes.append(f"axolotl pads rows of {seq} tokens to {padded_seq}.")
    if keys.is_left_empty("bf16") and own.autocast == "bf16":
        notes.append("An empty bf16 was read as auto. axolotl takes it for off, so an export fills it in.")
    return notes


def _trains_other_roles(keys: Keys) -> bool:
    entries = keys.peek("datasets")
    if not isinstance(entries, list):
        return False
    roles = [entry.get("roles_to_train") for entry in entries if isinstance(entry, dict)]
    return any(each not in (None, ["assistant"], ["gpt"]) for each in roles)


def _offloads(keys: Keys) -> bool:
    return keys.word("gradient_checkpointing").startswith(("offload", "unsloth"))


def _batch(keys: Keys) -> tuple[int, int]:
    """Return the micro-batch and the accumulation."""
    micro_batch = keys.count("micro_batch_size", 1)
    if not keys.has("batch_size"):
        return micro_batch, keys.count("gradient_accumulation_steps", 1)
    if keys.has("gradient_accumulation_steps"):
        raise BadInput(
            f"{keys.where('batch_size')}: axolotl takes batch_size or gradient_accumulation_steps. Keep one."
        )
    return micro_batch, max(keys.count("batch_size", 1) // micro_batch, 1)


def _named_data(keys: Keys, objective: AxolotlObjective) -> NamedData | None:
    entries = keys.get(keys.first("datasets", "pretraining_dataset"))
    if not entries:
        return None
    if not isinstance(entries, list):
        entries = [entries]
    return objective.named_data(entries[0], len(entries))
