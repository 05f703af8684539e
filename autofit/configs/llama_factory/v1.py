"""The config of LLaMA-Factory 0.9.5's second trainer, which USE_V1=1 turns on. It has a loop of its own."""

from collections.abc import Collection, Mapping
from typing import Any

from autofit.configs.common import adapters, frozen, trainer_keys
from autofit.configs.common.learning_keys import OWN_LOOP
from autofit.configs.format import ALL_LINEAR, FLASH, ConfigFormat, Context, Groups, NamedData, Parsed, Precision
from autofit.configs.llama_factory.format import LlamaFactory
from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate
from autofit.spec.workload import Workload

_MISSPELT_FLASH = "flash_attention2"
"""As some of its own examples have it."""
_DDP_NOTE = (
    "The v1 trainer shards and reduces in its own way, so parallel=ddp stands in for FSDP. Each rank then holds the "
    "whole model. FSDP needs less, and may fit where no trial does."
)


class LlamaFactoryV1(ConfigFormat):
    name, title = LlamaFactory.name, "LLaMA-Factory's v1 trainer"
    model_key, data_keys = "model", "train_dataset"
    pads_rows, has_use_cpu, has_ddp_keys = True, False, False
    writes = tuple(knob for knob in ConfigFormat.writes if knob != "compile")
    own_loop = "has its own loop, with a second loss on the logits. The trials take that too."
    launching = LlamaFactory.launching
    learning_keys = OWN_LOOP
    unmodelled = "kernel_config|save_ckpt_as_hf"
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|template|init_config|eval_dataset|batching_workers|sample_backend|max_new_tokens"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        if context.has_pairs:
            raise BadInput(f"autofit reads only supervised training from {self.title}. Leave objective out.")
        if keys.word("model_class", "llm") != "llm":
            keys.refuse_unless("model_class", "a model other than a language model", "task=causal-lm", "llm")
        if keys.has("optim_config"):
            keys.refuse_unless("optim_config", "an optimizer from a plugin", "optim=adamw_torch")
        kind, is_sharded = _kind(keys), _asks_for_fsdp(keys) and context.processes > 1
        is_nested = keys.flag("quant_config.double_quantization", True)
        quantized, is_8bit = adapters.quantization(kind == "lora", _bits(keys, kind), is_nested, context)
        # Only its FSDP mixes precisions, and without bf16 that computes in fp32.
        autocast = "bf16" if keys.flag("bf16", True) and is_sharded else "none"
        micro_batch = keys.count("micro_batch_size", 1)
        own = Candidate(
            **quantized,
            **_precision(quantized["method"], autocast, is_sharded, context)._asdict(),
            **trainer_keys.checkpointing_knobs(keys.flag("enable_activation_checkpointing", True), False),
            micro_batch=micro_batch,
            accumulation=_accumulation(keys, micro_batch * context.processes),
            optim="adamw_torch",
            attention=keys.knob("flash_attn", "attention", "sdpa", {_MISSPELT_FLASH: FLASH}),
        )
        settings = {
            "seq": keys.setting("cutoff_len", "seq", 2048),
            "load_in_8bit": is_8bit,
            "quantize_experts": False,
            "adapts_experts": False,
            "whole_logits": True,
            "unfrozen_parameters": frozen.read_llama_factory(keys, context, "peft_config.") if kind == "freeze" else (),
            **(_adapter_settings(keys) if kind == "lora" else {}),
        }
        batching, is_misspelt = keys.word("batching_strategy", "normal"), keys.word("flash_attn") == _MISSPELT_FLASH
        if batching not in ("normal", "padding_free", "dynamic_batching", "dynamic_padding_free"):
            keys.refuse("batching_strategy", "an unknown way to batch")
        is_flat, source = batching.endswith("padding_free"), keys.get("train_dataset")
        if is_flat and own.attention != FLASH:
            keys.refuse_unless(
                "batching_strategy", "rows end to end with no flash attention", "attention=sdpa", "normal"
            )
        notes = [_DDP_NOTE] * is_sharded
        notes += [
            f"LLaMA-Factory refuses {_MISSPELT_FLASH}. It was read as {FLASH}, as an export has it."
        ] * is_misspelt
        modes = ("none", "non-reentrant")
        return Parsed(
            settings=settings,
            own=own,
            data=source and NamedData(str(source), obstacle="LLaMA-Factory formats the rows with its own template"),
            fills_rows=batching.startswith("dynamic"),
            kept=("attention",) * is_flat,
            limits={"checkpointing": modes, "optim": ("adamw_torch",), "autocast": (autocast,)},
            keeps_split=f"Under {batching}, the split decides a step's rows"
            if batching.startswith("dynamic")
            else None,
            unclear=("attention",) * is_misspelt,
            notes=tuple(notes),
        )

    def allocator(self, context: Context) -> str:
        return LlamaFactory().allocator(context)

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        return LlamaFactory().cannot_say(workload, methods, context, own)

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes:
        """Its converters give the assistant's turns a weight, and the others none."""
        return {}

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        kinds = (("none", False), *(("bf16", True), ("none", True)) * (context.processes > 1))
        return list(dict.fromkeys(_precision(method, *kind, context) for kind in kinds))

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        is_quantized = candidate.method == "qlora"
        kind = "lora" if candidate.has_adapters else "freeze" if workload.unfrozen_parameters else None
        method: Changes = {"peft_config.name": kind} if kind else keys.present({"peft_config": None})
        bits = {"quant_config.name": "bnb", "quant_config.quantization_bit": 8 if workload.load_in_8bit else 4}
        method |= bits if is_quantized else keys.present({"quant_config": None})
        targets = {"target_modules": "all" if workload.lora_targets == ALL_LINEAR else list(workload.lora_targets)}
        lora = adapters.write_adapters(workload, targets, "r") if candidate.has_adapters else {}
        lora |= {"modules_to_save": {"modules_to_save": list(workload.modules_to_save) or None}} if lora else {}
        split = {"micro_batch_size": candidate.micro_batch, "global_batch_size": workload.effective_batch}
        return {
            **self.model_groups(workload, keys),
            "revision": {},
            "seq": {"cutoff_len": workload.seq},
            **dict.fromkeys(("method", "load_in_8bit", "unfrozen_parameters"), method),
            "double_quant": {"quant_config.double_quantization": candidate.double_quant} if is_quantized else {},
            **{name: {f"peft_config.{key}": value for key, value in own.items()} for name, own in lora.items()},
            **dict.fromkeys(("micro_batch", "accumulation"), split),
            "attention": {"flash_attn": candidate.attention},
            "checkpointing": {"enable_activation_checkpointing": candidate.checkpointing != "none"},
        }


def _plugin(keys: Keys, key: str) -> str:
    """The name in one of its mappings. They may also be JSON in a string, whose keys would go unread."""
    if trainer_keys.options_of(keys, key) and not keys.has(f"{key}.name"):
        raise BadInput(f"{keys.where(key)}: {key} has no name. Add one, as LLaMA-Factory needs.")
    return keys.word(f"{key}.name")


def _kind(keys: Keys) -> str:
    if keys.has(key := "peft_config.adapter_name_or_path"):
        keys.refuse_unless(key, "a saved adapter, with settings of its own", "method=lora")
    if (kind := _plugin(keys, "peft_config") or "full") in ("full", "lora", "freeze"):
        return kind
    keys.refuse_unless("peft_config.name", "adapters other than LoRA", "method=lora", "lora")
    return "lora"


def _asks_for_fsdp(keys: Keys) -> bool:
    name = _plugin(keys, "dist_config")
    if name not in ("", "fsdp2") or keys.count("dist_config.cp_size", 1) > 1:
        keys.refuse_unless("dist_config", "DeepSpeed, or a model that is split over devices", "parallel=ddp")
        return False
    if not keys.flag(key := "dist_config.reshard_after_forward", True):
        keys.refuse_unless(key, "whole weights beside their shards", "parallel=ddp", True)
    return name == "fsdp2"


def _bits(keys: Keys, kind: str) -> int | None:
    name = _plugin(keys, "quant_config")
    if not name or (name == "auto" and not keys.has("quant_config.quantization_bit")):
        return None
    if (
        (bits := keys.count("quant_config.quantization_bit", 4)) in (4, 8)
        and kind == "lora"
        and name in ("auto", "bnb")
    ):
        return bits
    keys.refuse_unless("quant_config", "quantized weights other than 4 or 8 bits under LoRA", "method=qlora")
    return None


def _accumulation(keys: Keys, rows_at_once: int) -> int:
    """Its batch is that of all the processes."""
    steps, rest = divmod(keys.count("global_batch_size", rows_at_once), rows_at_once)
    if rest:
        why = f"it is no multiple of the {rows_at_once} rows in all the processes' micro-batches"
        keys.cannot_measure("global_batch_size", "effective_batch", why, (steps + 1) * rows_at_once)
    return 0 if rest else steps


def _precision(method: str, autocast: str, is_sharded: bool, context: Context) -> Precision:
    if method == "full":
        return Precision(autocast, "fp32")
    dtype = "fp32" if is_sharded and autocast == "none" else context.loaded_as_saved(autocast)
    return Precision(autocast, dtype, "fp32", upcast=False if method == "qlora" else None)


def _adapter_settings(keys: Keys) -> dict[str, Any]:
    targets = keys.modules("peft_config.target_modules", "lora_targets", ("all",))
    return {
        "lora_r": keys.setting("peft_config.r", "lora_r", 8),
        "lora_alpha": keys.setting("peft_config.lora_alpha", "lora_alpha", 16),
        "lora_dropout": keys.setting("peft_config.lora_dropout", "lora_dropout", 0.05),
        "use_dora": keys.flag("peft_config.use_dora"),
        "lora_targets": ALL_LINEAR if targets == ("all",) else targets,
        "modules_to_save": keys.modules("peft_config.modules_to_save", "modules_to_save", ()),
    }
