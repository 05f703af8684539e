"""From the user's keys and values to settings and knob choices. Quick: it reads no model and no device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autofit import values
from autofit.errors import BadInput, nearest
from autofit.spec.knobs import ANY, KNOBS, Candidate, Choices, Value
from autofit.spec.knobs.strategy import read_strategy
from autofit.spec.origin import Origin
from autofit.spec.settings import KEYS as SETTINGS
from autofit.spec.settings import Settings

ALIASES = {
    "batch": "effective_batch",
    "max_length": "seq",
    "max_seq_length": "seq",
    "model_name_or_path": "model",
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
    "gradient_checkpointing": "checkpointing",
    "optimizer": "optim",
    "attn_implementation": "attention",
    "lora_target_modules": "lora_targets",
    "bf16": "autocast",
    "bfloat16": "autocast",
    "fp16": "autocast",
    "global_batch_size": "effective_batch",
    "micro_batch_size": "micro_batch",
    "sequence_len": "seq",
    "cutoff_len": "seq",
    "dataset": "data",
    "num_train_epochs": "epochs",
    "num_epochs": "epochs",
    "num_gpus": "processes",
    "num_processes": "processes",
    "nproc_per_node": "processes",
    "lora_rank": "lora_r",
}
_OTHER_MEANINGS = {
    "batch_size": "Use batch= for the rows in an optimizer step, or micro_batch= to pin those in one pass.",
    "gpus": "Use processes= for how many cards train, or gpu= to name the cards of a plan.",
    "cards": "Use gpu= to name the cards of a plan, or processes= for how many train.",
    "max_steps": "For the run's time, give rows= as the steps times the batch.",
    "deepspeed": "autofit does not measure DeepSpeed. To shard the model, use processes=N parallel=fsdp.",
    "fsdp": "Use processes=N parallel=fsdp.",
    "learning_rate": "It changes neither memory nor speed. Give it to the trainer that you build from the result.",
    "lr": "It changes neither memory nor speed. Give it to the trainer that you build from the result.",
    "output_dir": "Use out= for the search's own folder.",
}
"""Names that people type, and that stand for no one key."""
KEYS = (*SETTINGS, *KNOBS, *ALIASES)
_LIKE_A_TYPO = 0.65


@dataclass(frozen=True, kw_only=True)
class Request:
    settings: Settings
    named: Choices
    """The knobs that the user gave, which override the strategy."""
    choices: Choices
    """The values to search, for every knob but accumulation, which follows from the micro-batch."""
    own: Candidate | None = None
    """The settings that the user has now. They are the first trial."""
    origin: Origin | None = None
    finds_longest: bool = False
    """Whether seq=max was given. Until that is found, `settings.seq` is the shortest that is tried."""
    longer: tuple["Request", ...] = ()
    """The same request at each of the other lengths, if several were given."""
    on_more_cards: tuple["Request", ...] = ()
    """The same request with each of the other numbers of processes, if several were given."""
    first: Candidate | None = None
    """A candidate that is known to fit, and is screened before the sampler's."""

    @property
    def optimizers(self) -> tuple[Value, ...]:
        """The names of the optimizers that its trials may run."""
        own = (self.own.optim,) if self.own else ()
        return (*self.choices["optim"], *own)

    def at_length(self, seq: int) -> "Request":
        return replace(self, settings=self.settings.changed(seq=seq), finds_longest=False, longer=())


def read_request(given: Mapping[str, object]) -> Request:
    read = read_keys(given)
    for key, example in (("model", "mistral-7b"), ("seq", "2048")):
        if key not in read:
            raise BadInput(f"{key} is missing. Add it, as in {key}={example}.")
    settings = Settings(**{key: value for key, value in read.items() if key in SETTINGS})
    _check_data_keys(settings)
    settings.trainer_kind.check_settings(settings)
    if settings.memory is not None:
        settings.budget_within(settings.memory)
    request = request_for(settings, {key: value for key, value in read.items() if key in KNOBS})
    refuse_unmeasurable_values(request.choices)
    return request


def refuse_unmeasurable_values(choices: Choices) -> None:
    """Refuse a value that its knob knows, and that a saved run may hold, but that cannot be measured here."""
    for name, given in choices.items():
        for value in given:
            if obstacle := KNOBS[name].obstacle(value):
                raise BadInput(f"{values.format_setting(name, value)} {obstacle}.")


def _check_data_keys(settings: Settings) -> None:
    for key in ("subset", "split"):
        if getattr(settings, key) and settings.data is None:
            raise BadInput(f"{key} chooses a part of the data. Add data=, or leave {key} out.")
    if settings.columns and settings.data is None and settings.eval_data is None:
        raise BadInput("columns says how the data is read. Add data=, or leave columns out.")


def request_for(settings: Settings, named: Choices, exists: Mapping[str, bool] = {}) -> Request:
    """Join the strategy and the named knobs. `exists` says which of the optional knobs a user's own trainer has."""
    choices = read_strategy(settings.strategy)
    if "micro_batch" in named or "accumulation" in named:
        choices |= {"micro_batch": (ANY,), "accumulation": (ANY,)}
    choices |= named
    batch = settings.effective_batch
    processes = settings.processes
    if batch % processes:
        raise BadInput(_cannot_share(batch, processes))
    for name, knob in KNOBS.items():
        if not exists.get(name, knob.exists(settings)):
            if name in named:
                raise BadInput(f"{name} is for {knob.is_for}, or leave it out.")
            del choices[name]
    choices["micro_batch"] = _micro_batches(batch, processes, choices, named)
    del choices["accumulation"]
    return Request(settings=settings, named=named, choices=choices)


def read_keys(given: Mapping[str, object]) -> dict[str, Any]:
    """Return each key under its own name, with its value read. A knob's value is a tuple."""
    read: dict[str, Any] = {}
    typed_as: dict[str, str] = {}
    for typed, value in given.items():
        key = _spelt(typed)
        name = _own_name(key)
        if value is None:
            continue
        value = _read_value(key, name, value)
        if name in read and read[name] != value:
            value = _only_precision(name, {typed_as[name]: read[name], key: value})
            if value is None:
                raise BadInput(f"{typed_as[name]} and {key} are the same setting, with different values. Keep one.")
        read[name] = value
        typed_as[name] = key
    return read


def _read_value(key: str, name: str, value: object) -> Any:
    """Read the value of a key, which is the setting's own `name` or an alias."""
    if name in SETTINGS:
        return SETTINGS[name].read(key, value)
    if name == "autocast" and key != name:  # bf16=true and fp16=true name the precision in the key.
        value = [key if values.boolean(key, item) else "none" for item in values.items(key, value)]
    if name == "checkpointing" and str(value).lower() in ("true", "on", "yes"):
        value = ["non-reentrant", "reentrant"]
    return KNOBS[name].read_all(key, value)


def _only_precision(name: str, by_key: Mapping[str, Any]) -> Any:
    """Return the precision of a pair like `bf16=true fp16=false`, or None if the two keys contradict each other."""
    if name != "autocast" or name in by_key or len(by_key) < 2:
        return None
    turned_on = [value for value in by_key.values() if value != ("none",)]
    return turned_on[0] if len(turned_on) == 1 else None


def is_spelling_of(name: str, typed: str) -> bool:
    return ALIASES.get(_spelt(typed), _spelt(typed)) == name


def _spelt(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


def _own_name(key: str) -> str:
    name = ALIASES.get(key, key)
    if name in SETTINGS or name in KNOBS:
        return name
    advice = "`autofit search --help` lists them."
    if key in _OTHER_MEANINGS:
        advice = _OTHER_MEANINGS[key]
    elif close := nearest(key, KEYS, cutoff=_LIKE_A_TYPO):
        advice = f"Did you mean {close}?"
    raise BadInput(f"{key[:80]} is not a setting. {advice}")


def _micro_batches(whole: int, processes: int, choices: Choices, named: Choices) -> tuple[Value, ...]:
    """Return the divisors of one process's batch that both the chosen micro-batches and accumulations allow."""
    batch = whole // processes
    divisors = [size for size in range(1, batch + 1) if batch % size == 0]
    allowed = set(divisors)
    for knob in ("micro_batch", "accumulation"):
        if ANY in choices[knob]:
            continue
        sizes = [int(size) for size in choices[knob]]
        misfits = [size for size in sizes if batch % size]
        # A strategy file serves many batches, so its sizes that do not divide this one are just passed over.
        if misfits and (knob in named or misfits == sizes):
            raise BadInput(_cannot_split(batch, processes, knob, misfits[0], divisors))
        fitting = {size for size in sizes if size not in misfits}
        allowed &= fitting if knob == "micro_batch" else {batch // steps for steps in fitting}
    if not allowed:
        micro = values.format_setting("micro_batch", choices["micro_batch"])
        steps = values.format_setting("accumulation", choices["accumulation"])
        product = int(choices["micro_batch"][0]) * int(choices["accumulation"][0]) * processes
        if processes > 1:
            steps += f" times processes={processes}"
        raise BadInput(f"{micro} times {steps} is not batch={whole}. Give one of the two, or use batch={product}.")
    return tuple(sorted(allowed))


def _cannot_share(batch: int, processes: int) -> str:
    below = batch - batch % processes
    batches = [size for size in (below, below + processes) if size]
    fewer = max(count for count in range(1, processes) if batch % count == 0)
    return (
        f"batch={batch} cannot be shared among {processes} processes. "
        f"Use batch={' or '.join(map(str, batches))}, or processes={fewer}."
    )


def _cannot_split(batch: int, processes: int, knob: str, size: int, divisors: list[int]) -> str:
    smaller = [divisor for divisor in divisors if divisor < size]
    larger = [divisor for divisor in divisors if divisor > size]
    around = smaller[-1:] + larger[:1]
    next_batch = math.ceil(batch / size) * size * processes
    parts = f"micro-batches of {size}" if knob == "micro_batch" else f"{size} accumulation steps"
    if processes > 1:
        parts += f" on {processes} processes"
    return (
        f"batch={batch * processes} cannot be split into {parts}. "
        f"Use {knob}={' or '.join(map(str, around))}, or batch={next_batch}."
    )
