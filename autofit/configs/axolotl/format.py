"""axolotl's config, as its release 0.21 reads it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.configs.axolotl import adapters as axolotl_adapters
from autofit.configs.axolotl import loss as axolotl_loss
from autofit.configs.axolotl import objective as axolotl_objective
from autofit.configs.axolotl.precision import (
    PLAIN,
    attention_keys,
    has_varlen,
    precision_of,
    read_attention,
    read_autocast,
)
from autofit.configs.common import adapters, frozen, pairs, trainer_keys
from autofit.configs.common.learning_keys import AXOLOTL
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
    name = title = "axolotl"
    model_key, revision_keys = "base_model", ("revision_of_model", "model_revision")
    data_keys, eval_batch_key = "datasets", "eval_batch_size"
    pads_rows, has_use_cpu, fsdp_needs_switch = True, False, False
    writes = (*ConfigFormat.writes, "loss", pairs.PRECOMPUTE)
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
        objective = axolotl_objective.read(keys, context)
        context = replace(context, objective=objective)
        _refuse_other_training(keys)
        is_nested = keys.flag("bnb_config_kwargs.bnb_4bit_use_double_quant", True)
        quantized, is_8bit = adapters.quantization(*axolotl_adapters.read_method(keys), is_nested, context)
        method, attention, loss = quantized["method"], read_attention(keys), axolotl_loss.read_loss(keys, context)
        micro_batch, accumulation = _batch(keys)
        has_lisa = bool(keys.get("lisa_n_layers") and keys.get("lisa_step_interval"))
        if has_lisa and method != "full":
            keys.refuse_unless("lisa_n_layers", "LISA over adapters, which thaws the frozen weights too", "method=lora")
        if keys.has("unfrozen_parameters") and method != "full":
            frozen.check_beside_adapters(keys, method)
        half_adapters = not keys.flag("peft_autocast_adapter_dtype", True)
        offloads = _offloads(keys)
        checkpoints = offloads or keys.flag("gradient_checkpointing")
        # Where axolotl fills in no mode, any other option leaves it to torch's default.
        is_torchs = keys.has("gradient_checkpointing_kwargs") and (
            objective == "dpo" or keys.has("unfrozen_parameters")
        )
        is_reentrant = keys.flag("gradient_checkpointing_kwargs.use_reentrant", is_torchs)
        own = Candidate(
            **quantized,
            micro_batch=micro_batch,
            accumulation=accumulation,
            optim=keys.knob("optimizer", "optim", "adamw_torch_fused"),
            attention=attention,
            compile=keys.word("torch_compile") == "auto" or keys.flag("torch_compile"),
            loss="chunked" if loss else "standard",
            **precision_of(method, attention, read_autocast(keys, method, context), half_adapters, context)._asdict(),
            **trainer_keys.checkpointing_knobs(checkpoints, is_reentrant),
        )
        if context.has_pairs and keys.flag("sample_packing") and "sample_packing" not in keys.replaced:
            keys.refuse_unless("sample_packing", "packed pairs", "packing=false")
        packs = keys.flag("sample_packing") and not context.has_pairs
        if packs and attention in PLAIN and not keys.flag("multipack_real_batches", True):
            keys.refuse_unless("multipack_real_batches", "one mask over a whole micro-batch", "micro_batch=1")
        is_padded = keys.flag("pad_to_sequence_len", True)
        multiple = keys.count("pad_to_multiple_of", _ROW_MULTIPLE) if is_padded else 1
        multiple = keys.count("pad_to_multiple_of", 1) if objective == "dpo" else multiple
        seq = keys.setting("sequence_len", "seq", 512)
        evaluates = keys.is_on("val_set_size") or keys.has("test_datasets")
        pads_evaluation = evaluates and not keys.flag("eval_sample_packing", True)
        settings = {
            "seq": padded(seq, multiple),
            "packing": packs,
            "packs_without_mask": packs and not pads_evaluation and has_varlen(keys, own, context),
            "load_in_8bit": is_8bit,
            # Linearized experts are linear layers, which bitsandbytes quantizes.
            "quantize_experts": keys.flag("quantize_moe_experts") | keys.flag("llama4_linearized_experts"),
            "adapts_experts": axolotl_adapters.leaves_all_linear_to_peft(keys),
            "targets_leaves": True,
            "objective": objective,
            "unfrozen_parameters": frozen.read_axolotl(keys) if method == "full" else (),
        }
        settings |= axolotl_adapters.read_settings(keys, context) if method != "full" else {}
        notes = [_LISA_NOTE] * has_lisa
        notes += ["The file offloads its checkpoints. The trials keep them on the device, which needs more."] * offloads
        notes += ["axolotl 0.21 refuses `fsdp` as a list. Its docs say how to move to FSDP2."] * keys.is_on("fsdp")
        notes += [f"axolotl pads rows of {seq} tokens to {settings['seq']}."] * (settings["seq"] != seq)
        notes += ["An empty bf16 was read as auto. axolotl takes it for off, so an export fills it in."] * (
            keys.is_left_empty("bf16") and own.autocast == "bf16"
        )
        kept = [*["attention"] * packs, *["checkpointing"] * (offloads or keys.is_on("activation_offloading"))]
        eval_batch = keys.count("eval_batch_size", micro_batch)
        unclear = ["autocast"] if keys.is_left_empty("bf16") else []
        if keys.has("unfrozen_parameters") and method != "full":
            unclear.append("method")  # Writing it takes out the key with which axolotl would train nothing.
        parsed = Parsed(
            settings=settings,
            own=own,
            data=_named_data(keys, context),
            eval_batch=eval_batch if evaluates else None,
            row_multiple=multiple,
            fills_rows=keys.flag("pad_to_sequence_len") and objective != "dpo",
            kept=(*kept, *["loss"] * axolotl_loss.has_another_loss(keys)),
            low_memory_loss=loss,
            unclear=tuple(unclear),
            notes=tuple(notes),
        )
        axolotl_objective.add_pair_keys(parsed, keys)
        return parsed

    def allocator(self, context: Context) -> str:
        return "expandable" if context.is_gpu else "default"

    def limits_under(self, methods: Collection[object], context: Context) -> Choices:
        """It keeps a second model that has been precomputed, and the trials would not."""
        return {pairs.PRECOMPUTE: (False,)} if "full" in methods else {}

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        return axolotl_adapters.cannot_say(workload, methods, context)

    def reads_as(self, name: str, value: Any) -> Any:
        if name != "unfrozen_parameters":
            return value
        return tuple(frozen.from_axolotl(frozen.to_axolotl(pattern)) for pattern in value)

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        kinds = (("none", False), ("bf16", False), ("bf16", True), ("fp16", False))
        return list(dict.fromkeys(precision_of(method, attention, *kind, context) for kind in kinds))

    def is_only_a_bound(self, precision: Precision) -> bool:
        return precision.dtype == "fp32" and precision.autocast != "none"

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        unfrozen = {"unfrozen_parameters": [*map(frozen.to_axolotl, workload.unfrozen_parameters)] or None}
        precision = {"bf16": candidate.autocast == "bf16", "fp16": candidate.autocast == "fp16"}
        is_on = candidate.checkpointing != "none"
        checkpointing: Changes = {} if is_on and _offloads(keys) else {"gradient_checkpointing": is_on}
        if is_on:
            checkpointing["gradient_checkpointing_kwargs.use_reentrant"] = candidate.checkpointing == "reentrant"
        else:
            checkpointing |= keys.present({"activation_offloading": False})
        batch = {"gradient_accumulation_steps": candidate.accumulation}
        adapter_dtype = {"peft_autocast_adapter_dtype": candidate.adapter_dtype == "fp32"}
        return {
            **self.model_groups(workload, keys),
            "seq": {"sequence_len": workload.seq},
            "packing": {"sample_packing": workload.packing},
            **axolotl_objective.write(workload, candidate),
            **axolotl_adapters.write(workload, candidate, keys, context),
            "unfrozen_parameters": {} if candidate.has_adapters else unfrozen,
            "loss": axolotl_loss.write_loss(candidate.loss, keys),
            "adapter_dtype": adapter_dtype if candidate.method == "lora" else {},
            "micro_batch": {"micro_batch_size": candidate.micro_batch},
            "accumulation": keys.present({"batch_size": workload.process_batch}) or batch,
            "optim": {"optimizer": candidate.optim},
            "autocast": precision | keys.present({"bfloat16": False, "float16": False}),
            "attention": attention_keys(candidate.attention, keys),
            "compile": {"torch_compile": candidate.compile},
            "checkpointing": checkpointing,
        }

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
        if not workload.assistant_only:
            return {"train_on_inputs": True} if learns_every_turn(workload) and not has_own_rows else {}
        entries = keys.peek("datasets")
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict) and entry.get("roles_to_train") not in (None, ["assistant"], ["gpt"]):
                return None
        return {"train_on_inputs": False}

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        notes = super().differences(workload, candidate, context)
        has_kernel = workload.packs_without_mask and context.is_gpu and context.supports_bf16
        if has_kernel or (workload.packing and candidate.attention == FLASH):
            notes.append("axolotl's packed rows need no mask here. The trials hold as many tokens, in full rows.")
        elif workload.packing:
            notes.append("axolotl's packed rows need a mask. Full rows, with a mask in the confirmation, stand in.")
        if self.is_only_a_bound(Precision.of(candidate)):
            notes.append(
                "Under FSDP, axolotl trains weights in half precision. The trials hold them in fp32, which needs more."
                if context.is_sharded
                else "Without flash attention, axolotl trains the embeddings and norms in fp32 and the layers in half "
                "precision. The trials hold every weight in fp32, which needs more memory."
            )
        return notes + axolotl_adapters.differences(workload, candidate, context)


def _refuse_other_training(keys: Keys) -> None:
    keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
    if keys.word("nf4_backend", "bitsandbytes") != "bitsandbytes":
        keys.refuse_unless("nf4_backend", "4-bit weights other than bitsandbytes'", "method=qlora", "bitsandbytes")
    # autofit dequantizes such checkpoints as they load.
    if keys.get("model_quantization_config") and not keys.flag(key := "model_quantization_config_kwargs.dequantize"):
        keys.refuse_unless("model_quantization_config", "weights that stay in MXFP4 or FP8", "dtype=bf16")
        del keys.replaced["model_quantization_config"]
        keys.replaced[key] = True


def _offloads(keys: Keys) -> bool:
    return keys.word("gradient_checkpointing").startswith(("offload", "unsloth"))


def _batch(keys: Keys) -> tuple[int, int]:
    micro_batch = keys.count("micro_batch_size", 1)
    if not keys.has("batch_size"):
        return micro_batch, keys.count("gradient_accumulation_steps", 1)
    if keys.has("gradient_accumulation_steps"):
        raise BadInput(
            f"{keys.where('batch_size')}: axolotl takes batch_size or gradient_accumulation_steps. Keep one."
        )
    return micro_batch, max(keys.count("batch_size", 1) // micro_batch, 1)


def _named_data(keys: Keys, context: Context) -> NamedData | None:
    entries = keys.get(keys.first("datasets", "pretraining_dataset"))
    if not entries:
        return None
    entry = entries[0] if isinstance(entries, list) else entries
    source = entry.get("path") if isinstance(entry, dict) else entry
    if context.has_pairs:
        files = entry.get("data_files") if isinstance(entry, dict) else None
        files = files if isinstance(files, list) else [files or source]
        return pairs.local_data(str(files[0]), len(files) * len(entries) if isinstance(entries, list) else len(files))
    return NamedData(str(source), obstacle="axolotl formats and pads the rows in its own way")
