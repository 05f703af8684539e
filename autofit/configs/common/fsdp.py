"""FSDP in a config. The trials shard every layer with FSDP2, and exchange gradients after each micro-batch."""

from autofit.configs.text.editing import Changes
from autofit.configs.text.keys import Keys

SYNC_KEY = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
_FULL = ["full_shard", "auto_wrap"]
_AS_MEASURED = {
    "reshard_after_forward": ("true", "full_shard"),
    "sharding_strategy": ("full_shard", "1"),
    "auto_wrap_policy": ("transformer_based_wrap",),
}


def is_asked_for(keys: Keys, needs_switch: bool) -> bool:
    """Say whether the file turns FSDP on. Trainer passes over fsdp_config unless `fsdp` is on; axolotl does not."""
    return keys.is_on("fsdp") or (keys.has("fsdp_config") and not needs_switch)


def read(keys: Keys, default_version: int) -> list[str]:
    """Refuse whatever shards less than the trials do, and return notes on the other differences."""
    keys.used |= {"fsdp", "fsdp_config", "fsdp_version"}
    instead = "parallel=fsdp"
    if isinstance(keys.peek("fsdp_config"), str):
        keys.refuse_unless("fsdp_config", "options in another file", instead)
    if isinstance(keys.peek("accelerator_config"), str):
        keys.refuse_unless("accelerator_config", "options in another file", instead)
    elif [*(keys.peek("accelerator_config") or ())] == ["gradient_accumulation_kwargs"]:
        keys.flag(SYNC_KEY)
    words = _words(keys)
    if words and (set(words) - {"offload"}) != set(_FULL):
        keys.refuse_unless("fsdp", "less than full sharding of each layer", instead, off=_FULL)
    for option, allowed in _AS_MEASURED.items():
        key = _option(keys, option)
        if keys.has(key) and keys.word(key) not in allowed:
            value = True if option == "reshard_after_forward" else allowed[0].upper()
            keys.refuse_unless(key, "less than full sharding of each layer", instead, off=value)
    if keys.count("dp_replicate_size", 1) > 1:
        keys.refuse_unless("dp_replicate_size", "sharding within groups of devices", instead, off=1)
    notes = []
    version = keys.count(keys.first("fsdp_version", _option(keys, "version")), default_version)
    if version == 1:
        notes.append("The file asks for FSDP1, which autofit does not run. It may need more than the trials did.")
    if "offload" in words or any(keys.flag(_option(keys, key)) for key in ("offload_params", "cpu_offload")):
        notes.append("The file offloads its shards to the host. The trials keep them on the device, which needs more.")
    return notes


def checkpoints(keys: Keys) -> bool:
    return keys.flag(_option(keys, "activation_checkpointing"))


def without_checkpointing(keys: Keys) -> Changes:
    return {_option(keys, "activation_checkpointing"): False} if checkpoints(keys) else {}


def as_measured(keys: Keys, processes: int) -> Changes:
    return {SYNC_KEY: True} | keys.present({"dp_shard_size": processes})


def turned_off(keys: Keys) -> Changes:
    return keys.present(dict.fromkeys(("fsdp", "fsdp_config", "fsdp_version", "dp_shard_size")))


def _option(keys: Keys, name: str) -> str:
    return keys.first(f"fsdp_config.{name}", f"fsdp_config.fsdp_{name}")


def _words(keys: Keys) -> list[str]:
    """Return the words of the older form, as in `fsdp: full_shard auto_wrap`."""
    if not keys.is_on("fsdp"):
        return []
    given = keys.peek("fsdp")
    text = " ".join(map(str, given)) if isinstance(given, list) else str(given)
    words = text.lower().split()
    return [] if words in (["true"], ["yes"], ["on"]) else words
