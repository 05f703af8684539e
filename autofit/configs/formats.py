"""Which framework a file is for, and what each of its keys comes to."""

import re
from collections.abc import Collection
from dataclasses import replace

from autofit.configs.arguments_file import ArgumentsFile
from autofit.configs.axolotl.format import Axolotl
from autofit.configs.common import fsdp, pairs, trainer_keys
from autofit.configs.format import ConfigFormat, Context, Parsed
from autofit.configs.llama_factory.format import LlamaFactory
from autofit.configs.llama_factory.v1 import LlamaFactoryV1
from autofit.configs.text.document import Document
from autofit.configs.text.keys import Keys
from autofit.configs.trl.format import Trl
from autofit.configs.trl.objective import command_in_name
from autofit.errors import BadInput
from autofit.spec.knobs import KNOBS
from autofit.spec.optimizers import stand_in_for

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
    "loss_type|precompute_ref_log_probs|center_rewards_coefficient",
    "json": "model_name_or_path|output_dir|learning_rate|per_device_train_batch_size|gradient_accumulation_steps",
}
_V1_SIGNS = "(dist|peft|kernel|quant|init)_config|train_dataset|global_batch_size"


def is_for_v1(document: Document) -> bool:
    """LLaMA-Factory has a second trainer, with other keys."""
    return "model" in document.values and any(re.fullmatch(_V1_SIGNS, key) for key in document.values)


def format_named(name: str, document: Document) -> ConfigFormat:
    """Return the format of a file that a run began from, by the name that the run has for it."""
    if name not in FORMATS:
        raise BadInput(f"This run began from a file of the format {name[:40]!a}, which autofit does not read.")
    return LlamaFactoryV1() if name == LlamaFactoryV1.name and is_for_v1(document) else FORMATS[name]


def format_of(document: Document, trainer: str | None, objective: str | None = None) -> ConfigFormat:
    """`trainer` and `objective` decide between TRL and transformers, whose files can look alike."""

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, key) for key in document.values)

    if other := next((what for pattern, what in _OTHER_FILES.items() if has(pattern)), None):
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
    if objective not in (None, "sft"):
        return FORMATS["trl"]
    if trainer:
        return FORMATS["trl" if trainer == "trl" else "json"]
    return FORMATS[name if document.is_json and command_in_name(document) in (None, "sft") else "trl"]


def read_config(
    format: ConfigFormat, document: Document, context: Context, overridden: Collection[str]
) -> tuple[Parsed, Keys]:
    keys = Keys(document, overridden)
    parsed = format.read(keys, context)
    context = replace(context, objective=parsed.settings.setdefault("objective", "sft"))
    keys.refuse_degrees(trainer_keys.DEGREES)
    option = parsed.own.optimizer.option_that_resizes(keys.peek("optim_args"))
    if option and not stand_in_for(parsed.own.optim):
        keys.refuse_unless("optim_args", f"an optimizer's {option}", f"optim={parsed.own.optim}")
    if fsdp.is_asked_for(keys, format.fsdp_needs_switch):
        _add_fsdp(parsed, keys, 1 if format.name == "axolotl" and keys.is_on("fsdp") else format.fsdp_version)
    else:
        keys.refuse_degrees("dp_shard_size")
    revision = keys.setting(keys.first(*format.revision_keys), "revision")
    parsed.settings["revision"] = None if revision == "main" else revision
    parsed.settings["model"] = keys.setting(format.model_key, "model")
    parsed.settings |= {"device": "cpu"} if format.has_use_cpu and keys.flag("use_cpu") else {}
    unwritten = (knob for name, knob in KNOBS.items() if name not in format.writes and context.has_knob(name))
    applying = (knob for knob in unwritten if knob.searched and knob.applies(parsed.own))
    unset = (knob for knob in applying if getattr(parsed.own, knob.name) is None)
    parsed.own = parsed.own.with_knobs(**{knob.name: knob.stock for knob in unset})
    if not context.has_knob(pairs.PRECOMPUTE):
        parsed.notes += (pairs.NOT_PRECOMPUTED,) * bool(parsed.own.precompute_ref_log_probs)
        parsed.own = parsed.own.with_knobs(precompute_ref_log_probs=None)
    if parsed.keeps_split:
        parsed.notes += (f"{parsed.keeps_split}, so no other split of the batch is searched.",)
    parsed.own = parsed.own.with_knobs(allocator=format.allocator(context))
    parsed.notes += tuple(keys.notes)
    return parsed, keys


def _add_fsdp(parsed: Parsed, keys: Keys, default_version: int) -> None:
    parsed.fsdp_notes = tuple(fsdp.read(keys, default_version))
    parsed.own = parsed.own.with_knobs(parallel="fsdp")
    if fsdp.checkpoints(keys) and parsed.own.checkpointing == "none":
        parsed.own = parsed.own.with_knobs(**trainer_keys.checkpointing_knobs(True, is_reentrant=False))
    if (shards := keys.count("dp_shard_size", 1)) > 1:
        parsed.settings["processes"] = shards


_USED, _IRRELEVANT = "used", "do not affect memory"
_UNMODELLED, _UNKNOWN = "affect memory, not modelled", "unknown, not modelled"


def keys_by_kind(format: ConfigFormat, keys: Keys, overridden: Collection[str] = ()) -> dict[str, str]:
    """Every key that has a value, listed under what becomes of it."""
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
        else:
            kind = _IRRELEVANT if re.fullmatch(format.irrelevant, key) else _UNKNOWN
        kinds[kind].append(key[:60] if key.isprintable() else ascii(key[:60]))
    return {kind: ", ".join(names) for kind, names in kinds.items() if names}


def key_notes(kinds: dict[str, str], name: str) -> list[str]:
    troubles = {_UNMODELLED: "change memory, and were not modelled", _UNKNOWN: "are unknown to autofit"}
    return [f"These keys of {name} {trouble}: {kinds[kind]}." for kind, trouble in troubles.items() if kind in kinds]
