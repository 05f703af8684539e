"""Which framework a file is for, and what each of its keys comes to."""

import re
from collections.abc import Collection
from dataclasses import replace

from autofit.configs.arguments_file import ArgumentsFile
from autofit.configs.axolotl.format import Axolotl
from autofit.configs.common import fsdp, objectives, trainer_keys
from autofit.configs.format import ConfigFormat, Context, Parsed
from autofit.configs.llama_factory.format import LlamaFactory
from autofit.configs.llama_factory.v1 import LlamaFactoryV1
from autofit.configs.text.document import Document
from autofit.configs.text.keys import Keys
from autofit.configs.trl.format import Trl
from autofit.configs.trl.objective import may_be_for_plain_trainer
from autofit.errors import BadInput
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.optimizers import stand_in_for
from autofit.spec.trainer_kinds import SUPERVISED, TrainerKind, kind_for

FORMATS: dict[str, ConfigFormat] = {each.name: each for each in (ArgumentsFile(), Trl(), Axolotl(), LlamaFactory())}

_OTHER_FILES = {
    "zero_optimization|train_micro_batch_size_per_gpu": "a DeepSpeed config",
    "compute_environment|distributed_type": "a config of accelerate's launcher",
    "architectures|hidden_size": "a model's config.json, for model=",
    "peft_type": "a saved adapter's config",
}
_SIGNS = {
    "axolotl": "base_model|sequence_len|micro_batch_size",
    "llama-factory": "stage|finetuning_type|cutoff_len|template|dataset|lora_(rank|target)",
    "trl": "max_length|use_peft|packing|padding_free|datasets|dataset_(text_field|train_split)|load_in_4bit|beta|"
    "loss_type|precompute_ref_log_probs|center_rewards_coefficient|num_generations|reward_funcs|"
    "max_completion_length",
    "json": "model_name_or_path|output_dir|learning_rate|per_device_train_batch_size|gradient_accumulation_steps",
}
_V1_SIGNS = "(dist|peft|kernel|quant|init)_config|train_dataset|global_batch_size"


def is_for_v1(document: Document) -> bool:
    """Say whether a file is for LLaMA-Factory's second trainer, which has other keys."""
    return "model" in document.values and any(re.fullmatch(_V1_SIGNS, key) for key in document.values)


def native_format(kind: TrainerKind) -> ConfigFormat:
    """Return the format of the library that has this kind of trainer. Both TRL and transformers read JSON."""
    return FORMATS[kind.config_format]


def format_named(name: str, document: Document) -> ConfigFormat:
    """Return the format of a file that a run began from, by the name that the run has for it."""
    if name not in FORMATS:
        raise BadInput(f"This run began from a file of the format {name[:40]!a}, which autofit does not read.")
    return LlamaFactoryV1() if name == LlamaFactoryV1.name and is_for_v1(document) else FORMATS[name]


def format_of(document: Document, trainer: str | None, objective: str | None = None) -> ConfigFormat:
    """Return a file's format. `trainer` and `objective` decide between TRL and transformers, which can look alike."""

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, key) for key in document.values)

    for pattern, other in _OTHER_FILES.items():
        if has(pattern):
            raise BadInput(f"{document.name} is {other}, which from_config does not read. Name a training config.")
    if is_for_v1(document):
        return LlamaFactoryV1()
    name = next((name for name, pattern in _SIGNS.items() if has(pattern)), None)
    if name is None:
        raise BadInput(
            f"{document.name} has no key of an axolotl, LLaMA-Factory, TRL or transformers config, such as "
            "base_model or model_name_or_path."
        )
    if name not in ("trl", "json"):
        return FORMATS[name]
    if trainer:
        return native_format(kind_for(objective or SUPERVISED.objective, trainer))
    return FORMATS[name if may_be_for_plain_trainer(document, objective) else "trl"]


def read_config(
    format: ConfigFormat, document: Document, context: Context, overridden: Collection[str]
) -> tuple[Parsed, Keys]:
    """Read a file: its format's own keys, and then those that every format shares."""
    keys = Keys(document, overridden)
    parsed = format.read(keys, context)
    context = replace(context, objective=parsed.settings.setdefault("objective", "sft"))
    keys.refuse_degrees(trainer_keys.DEGREES)
    option = parsed.own.optimizer.option_that_resizes(keys.peek("optim_args"))
    if option and not stand_in_for(parsed.own.optim):
        keys.refuse_unless("optim_args", f"an optimizer's {option}", f"optim={parsed.own.optim}")
    if fsdp.is_asked_for(keys, format.fsdp_needs_switch):
        _add_fsdp(parsed, keys, format.default_fsdp_version(keys))
    else:
        keys.refuse_degrees("dp_shard_size")

    revision = keys.setting(keys.first(*format.revision_keys), "revision")
    parsed.settings["revision"] = None if revision == "main" else revision
    parsed.settings["model"] = keys.setting(format.model_key, "model")
    if format.has_use_cpu and keys.flag("use_cpu"):
        parsed.settings["device"] = "cpu"

    parsed.own = _with_stock_values(parsed.own, format, context)
    if not context.has_knob(objectives.PRECOMPUTE):
        if parsed.own.precompute_ref_log_probs:
            parsed.notes.append(objectives.NOT_PRECOMPUTED)
        parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=None)
    if parsed.keeps_split:
        parsed.notes.append(f"{parsed.keeps_split}, so no other split of the batch is searched.")
    parsed.own = parsed.own.with_knobs(allocator=format.allocator(context))
    parsed.notes += keys.notes
    return parsed, keys


def _with_stock_values(own: Candidate, format: ConfigFormat, context: Context) -> Candidate:
    """Give its stock value to each searched knob that applies, and that the format has no key for."""
    stock = {}
    for name, knob in KNOBS.items():
        if name in format.writes or not context.has_knob(name):
            continue
        if knob.searched and knob.applies(own) and getattr(own, name) is None:
            stock[name] = knob.stock
    return own.with_knobs(**stock)


def _add_fsdp(parsed: Parsed, keys: Keys, default_version: int) -> None:
    parsed.fsdp_notes = fsdp.read(keys, default_version)
    parsed.own = parsed.own.with_knobs(parallel="fsdp")
    if fsdp.checkpoints(keys) and parsed.own.checkpointing == "none":
        parsed.own = parsed.own.with_knobs(**trainer_keys.checkpointing_knobs(is_on=True, is_reentrant=False))
    shards = keys.count("dp_shard_size", 1)
    if shards > 1:
        parsed.settings["processes"] = shards


_USED = "used"
_IRRELEVANT = "do not affect memory"
_UNMODELLED = "affect memory, not modelled"
_UNKNOWN = "unknown, not modelled"


def keys_by_kind(format: ConfigFormat, keys: Keys, overridden: Collection[str] = ()) -> dict[str, str]:
    """List every key that has a value under what becomes of it."""
    kinds = {_USED: [], "overridden": list(overridden), _IRRELEVANT: [], _UNMODELLED: [], _UNKNOWN: []}
    for key, value in keys.document.values.items():
        if value in (None, [], {}):
            continue
        if key in keys.used:
            kind = _USED
        elif not keys.is_on(key) and "." not in key:
            kind = _IRRELEVANT
        elif re.fullmatch(format.unmodelled, key):
            kind = _UNMODELLED
        elif re.fullmatch(format.irrelevant, key):
            kind = _IRRELEVANT
        else:
            kind = _UNKNOWN
        kinds[kind].append(key[:60] if key.isprintable() else ascii(key[:60]))
    return {kind: ", ".join(names) for kind, names in kinds.items() if names}


def key_notes(kinds: dict[str, str], name: str) -> list[str]:
    troubles = {_UNMODELLED: "change memory, and were not modelled", _UNKNOWN: "are unknown to autofit"}
    return [f"These keys of {name} {trouble}: {kinds[kind]}." for kind, trouble in troubles.items() if kind in kinds]
