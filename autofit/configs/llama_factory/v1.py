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
"""Some of LLaMA-Factory's own examples have this spelling."""
_DDP_NOTE = (
    "The v1 trainer shards and reduces in its own way, so parallel=ddp stands in for FSDP. Each rank then holds the "
    "whole model. FSDP needs less, and may fit where no trial does."
)


class LlamaFactoryV1(ConfigFormat):
    name = LlamaFactory.name
    title = "LLaMA-Factory's v1 trainer"
    model_key = "model"
    data_keys = "train_dataset"
    pads_rows = True
    has_use_cpu = False
    has_ddp_keys = False
    writes = tuple(knob for knob in ConfigFormat.writes if knob != "compile")
    own_loop = "has its own loop, with a second loss on the logits. The trials take that too."
    launching = LlamaFactory.launching
    learning_keys = OWN_LOOP
    unmodelled = "kernel_config|save_ckpt_as_hf"
    irrelevant = (
        f"{trainer_keys.IRRELEVANT}|template|init_config|eval_dataset|batching_workers|sample_backend|max_new_tokens"
    )

    def read(self, keys: Keys, context: Context) -> Parsed:
        if context.objective and not self.reads_objective(context.objective):
            raise BadInput(f"autofit reads only supervised training from {self.title}. Leave objective out.")
        if keys.word("model_class", "llm") != "llm":
            keys.refuse_unless("model_class", "a model other than a language model", "task=causal-lm", off="llm")
        if keys.has("optim_config"):
            keys.refuse_unless("optim_config", "an optimizer from a plugin", "optim=adamw_torch")

        finetuning = _finetuning_type(keys)
        has_adapters = finetuning == "lora"
        is_sharded = _asks_for_fsdp(keys) and context.processes > 1
        is_nested = keys.flag("quant_config.double_quantization", True)
        method_knobs, is_8bit = adapters.quantization(has_adapters, _bits(keys, finetuning), is_nested, context)
        own = _own_candidate(keys, method_knobs, is_sharded, context)
        settings = {
            "seq": keys.setting("cutoff_len", "seq", 2048),
            "load_in_8bit": is_8bit,
            "quantize_experts": False,
            "adapts_experts": False,
            "whole_logits": True,
            "unfrozen_parameters": (),
        }
        if finetuning == "freeze":
            settings["unfrozen_parameters"] = frozen.read_llama_factory(keys, context, prefix="peft_config.")
        if has_adapters:
            settings |= _adapter_settings(keys)

        parsed = Parsed(
            settings=settings,
            own=own,
            limits={"checkpointing": ("none", "non-reentrant"), "optim": ("adamw_torch",), "autocast": (own.autocast,)},
        )
        _read_batching(parsed, keys)
        if source := keys.get("train_dataset"):
            parsed.data = NamedData(str(source), obstacle="LLaMA-Factory formats the rows with its own template")
        if is_sharded:
            parsed.notes.append(_DDP_NOTE)
        if keys.word("flash_attn") == _MISSPELT_FLASH:
            parsed.unclear.append("attention")
            parsed.notes.append(
                f"LLaMA-Factory refuses {_MISSPELT_FLASH}. It was read as {FLASH}, as an export has it."
            )
        return parsed

    def allocator(self, context: Context) -> str:
        return LlamaFactory().allocator(context)

    def cannot_say(
        self, workload: Workload, methods: Collection[object], context: Context, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        return LlamaFactory().cannot_say(workload, methods, context, own)

    def masking_keys(self, workload: Workload, keys: Keys, has_own_rows: bool) -> Changes:
        return {}  # Its converters give the assistant's turns a weight, and the others none.

    def own_precisions(self, method: str, attention: str, context: Context) -> list[Precision]:
        options = [_precision(method, "none", is_sharded=False, context=context)]
        if context.processes > 1:
            options += [_precision(method, autocast, is_sharded=True, context=context) for autocast in ("bf16", "none")]
        return options

    def write(self, workload: Workload, candidate: Candidate, keys: Keys, context: Context) -> Groups:
        groups = self.model_groups(workload, keys)
        groups["revision"] = {}
        groups["seq"] = {"cutoff_len": workload.seq}
        method = _method_keys(workload, candidate, keys)
        groups |= dict.fromkeys(("method", "load_in_8bit", "unfrozen_parameters"), method)
        if candidate.method == "qlora":
            groups["double_quant"] = {"quant_config.double_quantization": candidate.double_quant}
        if candidate.has_adapters:
            groups |= _adapter_groups(workload)
        split = {"micro_batch_size": candidate.micro_batch, "global_batch_size": workload.effective_batch}
        groups |= dict.fromkeys(("micro_batch", "accumulation"), split)
        groups["attention"] = {"flash_attn": candidate.attention}
        groups["checkpointing"] = {"enable_activation_checkpointing": candidate.checkpointing != "none"}
        return groups


def _method_keys(workload: Workload, candidate: Candidate, keys: Keys) -> Changes:
    changes: Changes = {}
    if candidate.has_adapters:
        changes["peft_config.name"] = "lora"
    elif workload.unfrozen_parameters:
        changes["peft_config.name"] = "freeze"
    else:
        changes |= keys.present({"peft_config": None})
    if candidate.method == "qlora":
        changes["quant_config.name"] = "bnb"
        changes["quant_config.quantization_bit"] = 8 if workload.load_in_8bit else 4
    else:
        changes |= keys.present({"quant_config": None})
    return changes


def _adapter_groups(workload: Workload) -> Groups:
    targets = "all" if workload.lora_targets == ALL_LINEAR else list(workload.lora_targets)
    groups = adapters.write_adapters(workload, {"target_modules": targets}, rank_key="r")
    groups["modules_to_save"] = {"modules_to_save": list(workload.modules_to_save) or None}
    return {name: {f"peft_config.{key}": value for key, value in changes.items()} for name, changes in groups.items()}


def _own_candidate(keys: Keys, method_knobs: dict[str, Any], is_sharded: bool, context: Context) -> Candidate:
    # Only its FSDP mixes precisions, and without bf16 that computes in fp32.
    autocast = "bf16" if keys.flag("bf16", True) and is_sharded else "none"
    micro_batch = keys.count("micro_batch_size", 1)
    checkpoints = keys.flag("enable_activation_checkpointing", True)
    return Candidate(
        **method_knobs,
        **_precision(method_knobs["method"], autocast, is_sharded, context)._asdict(),
        **trainer_keys.checkpointing_knobs(checkpoints, is_reentrant=False),
        micro_batch=micro_batch,
        accumulation=_accumulation(keys, micro_batch * context.processes),
        optim="adamw_torch",
        attention=keys.knob("flash_attn", "attention", "sdpa", spellings={_MISSPELT_FLASH: FLASH}),
    )


def _read_batching(parsed: Parsed, keys: Keys) -> None:
    key = "batching_strategy"
    batching = keys.word(key, "normal")
    if batching not in ("normal", "padding_free", "dynamic_batching", "dynamic_padding_free"):
        keys.refuse(key, "an unknown way to batch")
    if batching.endswith("padding_free"):
        if parsed.own.attention != FLASH:
            keys.refuse_unless(key, "rows end to end with no flash attention", "attention=sdpa", off="normal")
        parsed.kept.append("attention")
    if batching.startswith("dynamic"):
        parsed.fills_rows = True
        parsed.keeps_split = f"Under {batching}, the split decides a step's rows"


def _plugin(keys: Keys, key: str) -> str:
    """Return the name in one of the file's mappings. JSON in a string is refused, since its keys would go unread."""
    if trainer_keys.options_of(keys, key) and not keys.has(f"{key}.name"):
        raise BadInput(f"{keys.where(key)}: {key} has no name. Add one, as LLaMA-Factory needs.")
    return keys.word(f"{key}.name")


def _finetuning_type(keys: Keys) -> str:
    saved_adapter = "peft_config.adapter_name_or_path"
    if keys.has(saved_adapter):
        keys.refuse_unless(saved_adapter, "a saved adapter, with settings of its own", "method=lora")
    finetuning = _plugin(keys, "peft_config") or "full"
    if finetuning in ("full", "lora", "freeze"):
        return finetuning
    keys.refuse_unless("peft_config.name", "adapters other than LoRA", "method=lora", off="lora")
    return "lora"


def _asks_for_fsdp(keys: Keys) -> bool:
    name = _plugin(keys, "dist_config")
    if name not in ("", "fsdp2") or keys.count("dist_config.cp_size", 1) > 1:
        keys.refuse_unless("dist_config", "DeepSpeed, or a model that is split over devices", "parallel=ddp")
        return False
    resharding = "dist_config.reshard_after_forward"
    if not keys.flag(resharding, True):
        keys.refuse_unless(resharding, "whole weights beside their shards", "parallel=ddp", off=True)
    return name == "fsdp2"


def _bits(keys: Keys, finetuning: str) -> int | None:
    name = _plugin(keys, "quant_config")
    if not name or (name == "auto" and not keys.has("quant_config.quantization_bit")):
        return None
    bits = keys.count("quant_config.quantization_bit", 4)
    if bits in (4, 8) and finetuning == "lora" and name in ("auto", "bnb"):
        return bits
    keys.refuse_unless("quant_config", "quantized weights other than 4 or 8 bits under LoRA", "method=qlora")
    return None


def _accumulation(keys: Keys, rows_at_once: int) -> int:
    """Return the accumulation that gives the batch of all the processes, or 0 if none does."""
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
