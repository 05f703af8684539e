"""LLaMA-Factory's config, as its release 0.9.5 reads it."""

import math
from collections.abc import Collection, Mapping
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
from autofit.configs.llama_factory import objective as llama_factory_objective
from autofit.configs.llama_factory.data import named_data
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
    name, title = "llama-factory", "LLaMA-Factory"
    data_keys = "dataset and template"
    pads_rows, row_multiple, fsdp_version = True, 8, 1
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
        objective = llama_factory_objective.read(keys, context)
        keys.refuse_any(_REFUSED | trainer_keys.REFUSED)
        if not keys.flag("do_train"):
            raise BadInput(
                f"{keys.where('do_train')} trains nothing, because do_train is not true. Add `do_train: true`."
            )
        if keys.has("adapter_name_or_path") and not keys.flag("create_new_adapter"):
            keys.refuse_unless("adapter_name_or_path", "a saved adapter, with settings of its own", "method=lora")
        if "vision_config" in context.config:
            _refuse_training_towers(keys)
        kind, is_gemma2 = _kind(keys), context.config.get("model_type") == "gemma2"
        is_nested = keys.flag("double_quantization", True)
        quantized, is_8bit = adapters.quantization(kind == "lora", _bits(keys, kind), is_nested, context)
        method = quantized["method"]
        has_liger = keys.flag("enable_liger_kernel") and context.has_liger_loss() and objective == "sft"
        basics = trainer_keys.read_basics(keys)
        basics["optim"] = next((name for key, name in _OPTIMIZER_FLAGS.items() if keys.flag(key)), basics["optim"])
        automatic = "eager" if is_gemma2 else "sdpa"  # There it takes flash attention if it can, which needs less.
        own = Candidate(
            **basics,
            **_precision(method, trainer_keys.read_autocast(keys), keys.flag("pure_bf16"), context)._asdict(),
            **_checkpointing(keys),
            **quantized,
            loss="chunked" if has_liger else "standard",
            attention=keys.knob("flash_attn", "attention", automatic, _ATTENTIONS | {"auto": automatic}),
        )
        packs = (keys.flag("packing", keys.word("stage") == "pt") | keys.flag("neat_packing")) and objective == "sft"
        settings = {
            "objective": objective,
            "upcasts_trained": not keys.flag("pure_bf16"),
            "seq": padded(keys.setting("cutoff_len", "seq", 2048), self.row_multiple),
            "packing": packs,
            "load_in_8bit": is_8bit,
            "quantize_experts": False,
            "adapts_experts": False,
            "unfrozen_parameters": frozen.read_llama_factory(keys, context) if kind == "freeze" else (),
            **(_adapter_settings(keys) if method != "full" else {}),
        }
        if kind == "freeze" and context.config and not settings["unfrozen_parameters"]:
            keys.refuse_unless("finetuning_type", "freezing that leaves no layer to train", "method=full", "full")
        if keys.flag("enable_liger_kernel"):
            keys.notes.append(
                "The stock kernels stand in for Liger's others. They need at least as much memory."
                if has_liger or objective != "sft"
                else "LLaMA-Factory may pass over Liger for this model, so the stock kernels and loss are measured."
            )
        if kind == "lora" and keys.flag("use_llama_pro"):
            keys.notes.append("LLaMA Pro adapts only some layers. The trials adapt all, which needs more.")
        kept = [*["attention"] * packs, *["checkpointing"] * keys.is_on("use_unsloth_gc")]
        kept += ["loss"] * any(map(keys.is_on, _READ_THE_LOGITS))
        parsed = Parsed(
            settings=settings,
            own=own,
            data=named_data(keys, has_pairs=objective != "sft"),
            keeps_split=_check_projection(keys, own.optim, context),
            eval_batch=trainer_keys.read_eval_batch(keys),
            row_multiple=self.row_multiple,
            unclear=("double_quant",) * keys.is_left_empty("double_quantization"),
            kept=tuple(kept),
            low_memory_loss="Liger's fused loss" if has_liger else None,
            notes=(_FREEZE_NOTE,) * (kind == "freeze" and own.dtype != context.saved_dtype),
        )
        llama_factory_objective.add_pair_keys(parsed, keys)
        return parsed

    def allocator(self, context: Context) -> str:
        """It sets it where it starts torchrun."""
        return "expandable" if context.is_gpu and context.processes > 1 else "default"

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        nearest = super().cannot_say(workload, methods, context, own)
        modules, parameters = adapters.modules_and_parameters(workload.lora_targets)
        if parameters and {"lora", "qlora"} & set(methods):
            nearest["lora_targets"] = modules or ALL_LINEAR
        return nearest

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        kinds = (("none", False), ("bf16", False), ("fp16", False), ("none", True), ("bf16", True))
        return list(dict.fromkeys(_precision(method, *kind, context) for kind in kinds))

    def carried_over(self, own: Candidate, method: str) -> Precision:
        return Precision(own.autocast, "fp32") if method == "full" and own.has_adapters else Precision.of(own)

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        is_quantized, is_on = candidate.method == "qlora", candidate.checkpointing != "none"
        targets = "all" if workload.lora_targets == ALL_LINEAR else ",".join(workload.lora_targets)
        lora = adapters.write_adapters(workload, {"lora_target": targets}, "lora_rank")
        lora["modules_to_save"] = {"additional_target": ",".join(workload.modules_to_save) or None}
        checkpointing: Changes = {"disable_gradient_checkpointing": not is_on}
        checkpointing |= {"use_reentrant_gc": candidate.checkpointing == "reentrant"} if is_on else {}
        if keys.is_on("gradient_checkpointing"):
            checkpointing |= trainer_keys.write_checkpointing(candidate, keys, context)
        is_pure = candidate.method == "full" and candidate.dtype != "fp32"
        whole = "freeze" if workload.unfrozen_parameters else "full"
        method = {
            "finetuning_type": "lora" if candidate.has_adapters else whole,
            "quantization_bit": (8 if workload.load_in_8bit else 4) if is_quantized else None,
        }
        basics = trainer_keys.write_basics(candidate, keys)
        basics["optim"] |= keys.present(dict.fromkeys(_OPTIMIZER_FLAGS, False))
        attention = next((key for key, value in _ATTENTIONS.items() if value == candidate.attention), "auto")
        return {
            **self.model_groups(workload, keys),
            "seq": {"cutoff_len": workload.seq},
            "packing": {"packing": workload.packing} | keys.present({"neat_packing": False}),
            **dict.fromkeys(("method", "load_in_8bit", "unfrozen_parameters"), method),
            "double_quant": {"double_quantization": candidate.double_quant} if is_quantized else {},
            **(lora if candidate.has_adapters else {}),
            **basics,
            "loss": {"enable_liger_kernel": candidate.loss == "chunked"},
            "dtype": {"pure_bf16": is_pure} if candidate.method == "full" else {},
            "attention": {"flash_attn": attention},
            "checkpointing": checkpointing,
        }

    def new_file_keys(self, workload: Workload, device: DeviceType) -> Changes:
        stage = llama_factory_objective.stage_of(workload.objective)
        return {"stage": stage, "do_train": True} | super().new_file_keys(workload, device)

    def token_keys(self, folder: Path, keys: Keys) -> Changes:
        # It insists on a data set's name, and then reads only the tokens.
        return {"dataset": "searched", "template": "empty", "tokenized_path": str(folder)}

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes:
        if workload.assistant_only:
            return {"train_on_prompt": False} | keys.present({"mask_history": False})
        return {"train_on_prompt": True} if learns_every_turn(workload) and not has_own_rows else {}

    def differences(self, workload: Workload, candidate: Candidate, context: Context) -> list[str]:
        notes = super().differences(workload, candidate, context)
        packing = "LLaMA-Factory packs rows to the full length. Full rows, with a mask in the confirmation, stand in."
        notes += [packing] * workload.packing
        notes += ["Liger needs a GPU, and `pip install liger-kernel`."] * (candidate.loss == "chunked")
        if context.has_experts and candidate.has_adapters and (workload.adapts_experts or workload.targets_leaves):
            notes.append("LLaMA-Factory puts no adapters on fused experts. The trials may have, which needs more.")
        return notes


def _kind(keys: Keys) -> str:
    kind = keys.word("finetuning_type", "lora")
    if kind in ("full", "lora", "freeze"):
        return kind
    keys.refuse_unless("finetuning_type", f"{kind[:20].upper()} adapters", "method=lora", "lora")
    return "lora"


def _check_projection(keys: Keys, optim: str, context: Context) -> str | None:
    """AdamW's state bounds GaLore's and APOLLO's only at a low rank. Returns why the split is kept, if it is."""
    if optim not in ("galore", "apollo"):
        return None
    if 4 * keys.count(f"{optim}_rank", 16) > context.text_config.get("hidden_size", math.inf):
        keys.refuse_unless(f"use_{optim}", "a rank above a quarter of the model's width", "optim=adamw_torch_fused")
    return f"{optim}_layerwise cannot accumulate gradients" if keys.flag(f"{optim}_layerwise") else None


def _bits(keys: Keys, kind: str) -> int | None:
    if not keys.is_on("quantization_bit"):
        return None
    if keys.word("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        keys.refuse_unless("quantization_method", "a quantization other than bitsandbytes'", "method=qlora", "bnb")
    if (bits := keys.count("quantization_bit", 4)) in (4, 8) and kind == "lora":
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
    """It loads weights as they were saved, and turns those that train to fp32 unless `pure_bf16` is on."""
    loaded = context.loaded_as_saved(autocast)
    if method == "full":
        return Precision(autocast, loaded if is_pure else "fp32")
    return Precision(autocast, loaded, "fp32", upcast=False if method == "qlora" else None)


def _checkpointing(keys: Keys) -> dict[str, Any]:
    is_on, is_reentrant = not keys.flag("disable_gradient_checkpointing"), keys.flag("use_reentrant_gc", True)
    if keys.flag("gradient_checkpointing"):  # Then Trainer turns it on again, with its own options.
        return trainer_keys.checkpointing_knobs(True, keys.flag("gradient_checkpointing_kwargs.use_reentrant", is_on))
    return trainer_keys.checkpointing_knobs(is_on, is_reentrant)


def _adapter_settings(keys: Keys) -> dict[str, Any]:
    rank, targets = keys.setting("lora_rank", "lora_r", 8), keys.modules("lora_target", "lora_targets", ("all",))
    resized = ("embed_tokens", "lm_head") if keys.is_on("resize_vocab") or keys.has("add_special_tokens") else ()
    return {
        "lora_r": rank,
        "lora_alpha": keys.setting("lora_alpha", "lora_alpha", rank and 2 * rank),
        "lora_dropout": keys.setting("lora_dropout", "lora_dropout", 0.0),
        "use_dora": keys.flag("use_dora"),
        "lora_targets": ALL_LINEAR if targets == ("all",) else targets,
        "modules_to_save": keys.modules("additional_target", "modules_to_save", resized),
    }
