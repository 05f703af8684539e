"""LLaMA-Factory's config, as its release 0.9.5 reads it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.configs.common import adapters, frozen, trainer_keys
from autofit.configs.common.learning_keys import LLAMA_FACTORY
from autofit.configs.format import (
    ALL_LINEAR,
    FLASH,
    ConfigFormat,
    Context,
    Groups,
    Parsed,
    Precision,
    learns_every_turn,
)
from autofit.configs.llama_factory.data import named_data
from autofit.configs.llama_factory.objective import STAGES, read_objective
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys, padded
from autofit.devices.types import DeviceType
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_ATTENTIONS = {"sdpa": "sdpa", "disabled": "eager", "fa2": FLASH, "fa3": "flash_attention_3"}
_REFUSED: dict[str, str | tuple[str, str]] = {
    "export_dir": "an export, and no training",
    "infer_backend": "inference, and no training",
    "(image|video)_(max|min)_pixels|video_(fps|maxlen)|audio_sampling_rate": "training on images, video or audio",
    "use_unsloth": ("Unsloth", "kernels=stock"),
    "use_kt": ("KTransformers", "kernels=stock"),
    "use_mca|use_hyper_parallel": ("a model that is split over devices", "parallel=ddp"),
    "use_asft_loss": ("a reference model", "loss=standard"),
    "mixture_of_depths": "a mixture of depths",
    "shift_attn": ("shifted attention", "attention=sdpa"),
}
_OPTIMIZER_FLAGS = {f"use_{name}": name for name in ("galore", "apollo", "badam", "muon", "adam_mini")}
_READ_THE_LOGITS = ("use_dft_loss", "use_eaft_loss", "compute_accuracy", "label_smoothing_factor")
_FREEZE_NOTE = "LLaMA-Factory leaves frozen weights as they were saved. The trials hold them in fp32, which needs more."


class LlamaFactory(ConfigFormat):
    name = "llama-factory"
    title = "LLaMA-Factory"
    data_keys = "dataset and template"
    objectives = STAGES
    pads_rows = True
    row_multiple = 8
    writes = (*ConfigFormat.writes, "loss")
    launching = "llama-factory starts one for each GPU in CUDA_VISIBLE_DEVICES."
    learning_keys = LLAMA_FACTORY
    unmodelled = (
        f"{trainer_keys.UNMODELLED}|use_unsloth_gc|use_v1_kernels|upcast_.*|moe_aux_loss_coef|"
        "compute_accuracy|add_(special_)?tokens|resize_vocab|pissa_.*|use_(dft|eaft)_loss|ray_num_workers"
    )
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|template|eval_dataset|val_size|plot_loss|dataset_dir|media_dir|train_on_prompt|"
        "mask_history|streaming|buffer_size|mix_strategy|interleave_probs|tokenized_path|default_system|tool_format|"
        "(enable|preserve)_thinking|disable_shuffling|train_from_scratch|rope_scaling|quantization_(type|method)|"
        "double_quantization|lora_.*|eval_on_each_dataset|print_param_status|eaft_alpha|freeze_.*|"
        "(galore|apollo|badam)_.*|pref_(beta|ftx)|dpo_label_smoothing|simpo_gamma|ld_alpha"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        objective_name = read_objective(keys, context)
        stage = STAGES[objective_name]
        context = replace(context, objective=objective_name)
        _refuse_other_training(keys, context)

        finetuning = _finetuning_type(keys)
        has_adapters = finetuning == "lora"
        bits = _bits(keys, finetuning)
        double_quant = keys.flag("double_quantization", True)
        method_knobs, is_8bit = adapters.quantization(has_adapters, bits, double_quant, context)
        own = _own_candidate(keys, method_knobs, context)
        settings = self._settings(keys, context, finetuning)
        settings.update(objective=objective_name, load_in_8bit=is_8bit)
        _note_stand_ins(keys, own, context)

        parsed = Parsed(
            settings=settings,
            own=own,
            data=named_data(keys, stage),
            keeps_split=_check_projection(keys, own.optim, context),
            eval_batch=trainer_keys.read_eval_batch(keys),
            row_multiple=self.row_multiple,
            kept=_kept_knobs(keys, packs=settings["packing"]),
            low_memory_loss="Liger's fused loss" if own.loss == "chunked" else None,
        )
        if keys.is_left_empty("double_quantization"):
            parsed.unclear.append("double_quant")
        if finetuning == "freeze" and own.dtype != context.saved_dtype:
            parsed.notes.append(_FREEZE_NOTE)
        stage.finish_reading(parsed, keys)
        return parsed

    def _settings(self, keys: Keys, context: Context, finetuning: str) -> dict[str, Any]:
        """Return the search's settings for the rows' length, their packing and what trains."""
        packs = keys.flag("packing", default=keys.word("stage") == "pt")
        packs_neatly = keys.flag("neat_packing")
        settings: dict[str, Any] = {
            "upcasts_trained": not keys.flag("pure_bf16"),
            "seq": padded(keys.setting("cutoff_len", "seq", 2048), self.row_multiple),
            "packing": (packs or packs_neatly) and context.implied_kind.can_pack,
            "quantize_experts": False,
            "adapts_experts": False,
            "unfrozen_parameters": _unfrozen_parameters(keys, context) if finetuning == "freeze" else (),
        }
        if finetuning == "lora":
            settings |= _adapter_settings(keys)
        return settings

    def default_fsdp_version(self, keys: Keys) -> int:
        return 1

    def allocator(self, context: Context) -> str:
        starts_torchrun = context.processes > 1  # Only then does it set the allocator.
        return "expandable" if starts_torchrun and context.device.supports("expandable-segments") else "default"

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        nearest = super().cannot_say(workload, methods, context, own)
        modules, parameters = adapters.modules_and_parameters(workload.lora_targets)
        if parameters and {"lora", "qlora"} & set(methods):
            nearest["lora_targets"] = modules or ALL_LINEAR
        return nearest

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        sayable = (("none", False), ("bf16", False), ("fp16", False), ("none", True), ("bf16", True))
        return [_precision(method, autocast, is_pure, context) for autocast, is_pure in sayable]

    def carried_over(self, own: Candidate, method: str) -> Precision:
        return Precision(own.autocast, "fp32") if method == "full" and own.has_adapters else Precision.of(own)

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        groups = self.model_groups(workload, keys)
        groups["seq"] = {"cutoff_len": workload.seq}
        groups["packing"] = {"packing": workload.packing} | keys.present({"neat_packing": False})
        groups |= dict.fromkeys(("method", "load_in_8bit", "unfrozen_parameters"), _method_keys(workload, candidate))
        if candidate.method == "qlora":
            groups["double_quant"] = {"double_quantization": candidate.double_quant}
        if candidate.has_adapters:
            targets = "all" if workload.lora_targets == ALL_LINEAR else ",".join(workload.lora_targets)
            groups |= adapters.write_adapters(workload, {"lora_target": targets}, rank_key="lora_rank")
            groups["modules_to_save"] = {"additional_target": ",".join(workload.modules_to_save) or None}
        groups |= trainer_keys.write_basics(candidate, keys)
        groups["optim"] |= keys.present(dict.fromkeys(_OPTIMIZER_FLAGS, False))
        groups["loss"] = {"enable_liger_kernel": candidate.loss == "chunked"}
        if candidate.method == "full":
            groups["dtype"] = {"pure_bf16": candidate.dtype != "fp32"}
        attention = next((key for key, value in _ATTENTIONS.items() if value == candidate.attention), "auto")
        groups["attention"] = {"flash_attn": attention}
        groups["checkpointing"] = _checkpointing_keys(candidate, keys, context)
        return groups

    def new_file_keys(self, workload: Workload, device: DeviceType) -> Changes:
        return self.objective_keys(workload).switches | {"do_train": True} | super().new_file_keys(workload, device)

    def token_keys(self, folder: Path, keys: Keys) -> Changes:
        # It insists on a data set's name, and then reads only the tokens.
        return {"dataset": "searched", "template": "empty", "tokenized_path": str(folder)}

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes:
        if workload.assistant_only:
            return {"train_on_prompt": False} | keys.present({"mask_history": False})
        return {"train_on_prompt": True} if learns_every_turn(workload) and not has_own_rows else {}

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        notes = super().differences(workload, candidate, context)
        if workload.packing:
            notes.append(
                "LLaMA-Factory packs rows to the full length. Full rows, with a mask in the confirmation, stand in."
            )
        if candidate.loss == "chunked":
            notes.append("Liger needs a GPU, and `pip install liger-kernel`.")
        if context.has_experts and candidate.has_adapters and (workload.adapts_experts or workload.targets_leaves):
            notes.append("LLaMA-Factory puts no adapters on fused experts. The trials may have, which needs more.")
        return notes


def _refuse_other_training(keys: Keys, context: Context) -> None:
    keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
    if not keys.flag("do_train"):
        raise BadInput(f"{keys.where('do_train')} trains nothing, because do_train is not true. Add `do_train: true`.")
    if keys.has("adapter_name_or_path") and not keys.flag("create_new_adapter"):
        keys.refuse_unless("adapter_name_or_path", "a saved adapter, with settings of its own", "method=lora")
    if "vision_config" in context.config:
        _refuse_training_towers(keys)


def _finetuning_type(keys: Keys) -> str:
    finetuning = keys.word("finetuning_type", "lora")
    if finetuning in ("full", "lora", "freeze"):
        return finetuning
    keys.refuse_unless("finetuning_type", f"{finetuning[:20].upper()} adapters", "method=lora", off="lora")
    return "lora"


def _own_candidate(keys: Keys, method_knobs: dict[str, Any], context: Context) -> Candidate:
    has_liger = keys.flag("enable_liger_kernel") and context.has_liger_loss() and context.implied_kind.uses_model_loss
    basics = trainer_keys.read_basics(keys)
    basics["optim"] = next((name for key, name in _OPTIMIZER_FLAGS.items() if keys.flag(key)), basics["optim"])
    precision = _precision(method_knobs["method"], trainer_keys.read_autocast(keys), keys.flag("pure_bf16"), context)
    # For Gemma 2 it takes flash attention if it can, which needs less.
    automatic = "eager" if context.config.get("model_type") == "gemma2" else "sdpa"
    return Candidate(
        **basics,
        **precision._asdict(),
        **_checkpointing(keys),
        **method_knobs,
        loss="chunked" if has_liger else "standard",
        attention=keys.knob("flash_attn", "attention", automatic, spellings=_ATTENTIONS | {"auto": automatic}),
    )


def _unfrozen_parameters(keys: Keys, context: Context) -> tuple[str, ...]:
    patterns = frozen.read_llama_factory(keys, context)
    if context.config and not patterns:
        keys.refuse_unless("finetuning_type", "freezing that leaves no layer to train", "method=full", off="full")
    return patterns


def _note_stand_ins(keys: Keys, own: Candidate, context: Context) -> None:
    if keys.flag("enable_liger_kernel"):
        if context.has_liger_loss() or not context.implied_kind.uses_model_loss:
            keys.notes.append("The stock kernels stand in for Liger's others. They need at least as much memory.")
        else:
            keys.notes.append(
                "LLaMA-Factory may pass over Liger for this model, so the stock kernels and loss are measured."
            )
    if own.has_adapters and keys.flag("use_llama_pro"):
        keys.notes.append("LLaMA Pro adapts only some layers. The trials adapt all, which needs more.")


def _kept_knobs(keys: Keys, packs: bool) -> list[str]:
    kept = []
    if packs:
        kept.append("attention")
    if keys.is_on("use_unsloth_gc"):
        kept.append("checkpointing")
    if any(map(keys.is_on, _READ_THE_LOGITS)):
        kept.append("loss")
    return kept


def _method_keys(workload: Workload, candidate: Candidate) -> Changes:
    if not candidate.has_adapters:
        return {"finetuning_type": "freeze" if workload.unfrozen_parameters else "full", "quantization_bit": None}
    if candidate.method != "qlora":
        return {"finetuning_type": "lora", "quantization_bit": None}
    return {"finetuning_type": "lora", "quantization_bit": 8 if workload.load_in_8bit else 4}


def _checkpointing_keys(candidate: Candidate, keys: Keys, context: Context) -> Changes:
    is_on = candidate.checkpointing != "none"
    changes: Changes = {"disable_gradient_checkpointing": not is_on}
    if is_on:
        changes["use_reentrant_gc"] = candidate.checkpointing == "reentrant"
    if keys.is_on("gradient_checkpointing"):
        changes |= trainer_keys.write_checkpointing(candidate, keys, context)
    return changes


def _check_projection(keys: Keys, optim: str, context: Context) -> str | None:
    """Refuse GaLore or APOLLO at a rank whose state AdamW's does not bound. Return why the split is kept, if so."""
    if optim not in ("galore", "apollo"):
        return None
    if 4 * keys.count(f"{optim}_rank", 16) > context.text_config.get("hidden_size", math.inf):
        keys.refuse_unless(f"use_{optim}", "a rank above a quarter of the model's width", "optim=adamw_torch_fused")
    return f"{optim}_layerwise cannot accumulate gradients" if keys.flag(f"{optim}_layerwise") else None


def _bits(keys: Keys, finetuning: str) -> int | None:
    if not keys.is_on("quantization_bit"):
        return None
    if keys.word("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        keys.refuse_unless("quantization_method", "a quantization other than bitsandbytes'", "method=qlora", off="bnb")
    bits = keys.count("quantization_bit", 4)
    if bits in (4, 8) and finetuning == "lora":
        return bits
    keys.refuse_unless("quantization_bit", "quantized weights other than 4 or 8 bits under LoRA", "method=qlora")
    return None


def _refuse_training_towers(keys: Keys) -> None:
    for key in ("freeze_vision_tower", "freeze_multi_modal_projector"):
        if not keys.flag(key, True):
            keys.refuse(key, "training the parts that read images")
    if keys.flag("freeze_language_model"):
        keys.refuse("freeze_language_model", "training the parts that read images")


def _precision(method: str, autocast: str, is_pure: bool, context: Context) -> Precision:
    """Return the precision. Weights load as they were saved, and those that train turn to fp32 unless `is_pure`."""
    loaded = context.loaded_as_saved(autocast)
    if method == "full":
        return Precision(autocast, loaded if is_pure else "fp32")
    return Precision(autocast, loaded, "fp32", upcast=False if method == "qlora" else None)


def _checkpointing(keys: Keys) -> dict[str, Any]:
    is_on = not keys.flag("disable_gradient_checkpointing")
    is_reentrant = keys.flag("use_reentrant_gc", True)
    if keys.flag("gradient_checkpointing"):  # Then Trainer turns it on again, with its own options.
        is_reentrant = keys.flag("gradient_checkpointing_kwargs.use_reentrant", default=is_on)
        is_on = True
    return trainer_keys.checkpointing_knobs(is_on, is_reentrant)


def _adapter_settings(keys: Keys) -> dict[str, Any]:
    rank = keys.setting("lora_rank", "lora_r", 8)
    targets = keys.modules("lora_target", "lora_targets", ("all",))
    resized = ("embed_tokens", "lm_head") if keys.is_on("resize_vocab") or keys.has("add_special_tokens") else ()
    return {
        "lora_r": rank,
        "lora_alpha": keys.setting("lora_alpha", "lora_alpha", rank and 2 * rank),
        "lora_dropout": keys.setting("lora_dropout", "lora_dropout", 0.0),
        "use_dora": keys.flag("use_dora"),
        "lora_targets": ALL_LINEAR if targets == ("all",) else targets,
        "modules_to_save": keys.modules("additional_target", "modules_to_save", resized),
    }
