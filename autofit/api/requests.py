"""From the user's keys to a request, by way of their training config if they name one."""

import hashlib
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from autofit.api.config_data import data_settings
from autofit.configs.dialect import Context, Dialect, Reading, padded
from autofit.configs.dialects import Account, account_for, dialect_of, read_config
from autofit.configs.document import Document, read_document
from autofit.configs.narrowing import precision_choices, remedy_limits, within_limits
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.knobs import KNOBS, Candidate, Choices
from autofit.knobs.request import Request, read_keys, read_request, request_for
from autofit.knobs.strategy import read_strategy
from autofit.workload.facts import ModelFacts
from autofit.workload.origin import Origin
from autofit.workload.settings import Settings, resolve_workload
from autofit.workload.workload import MAX_BATCH, Workload

_FLASH = "flash_attention_2"


@dataclass(frozen=True, kw_only=True)
class _ConfigRequest(Request):
    """Until the machine is known. Its `named` is still the user's own."""

    document: Document
    dialect: Dialect
    workload: Workload
    overridden: tuple[str, ...]
    attention: str
    """The file's."""


def request_from(given: Mapping[str, object]) -> Request:
    typed = read_keys(given)
    if "from_config" not in typed:
        return read_request(given)
    document = read_document(typed["from_config"])
    dialect = dialect_of(document, typed.get("trainer"))
    # Once without the model, so that whatever is wrong with the file is said before the model is looked for.
    reading, keys = read_config(dialect, document, Context(), typed)
    request = _merged(dialect, reading, given)
    account = account_for(dialect, keys)
    _print_account(dialect, document, account, [key for key in typed if _is_in(reading, key)])
    within_limits(dialect, Context(), request.choices, request.named)
    reading, _ = read_config(dialect, document, Context.of(resolve_workload(request.settings)), typed)
    request = _merged(dialect, reading, given)
    workload = resolve_workload(request.settings)
    data, data_notes = data_settings(dialect, reading, typed, workload)
    notes = [*reading.notes, *data_notes, *account.notes(Path(document.name).name)]
    if keys.is_on("trust_remote_code") and "auto_map" in workload.config and not workload.trust_remote_code:
        notes.append("The model's own code was not run. autofit does so only with trust_remote_code=true.")
    origin = Origin(
        path=os.path.abspath(os.path.expanduser(document.name)),
        format=dialect.name,
        sha256=digest(document),
        working_folder=os.getcwd(),
        notes=tuple(notes),
    )
    return _ConfigRequest(
        settings=request.settings.changed(**data),
        named=request.named,
        choices=request.choices,
        origin=origin,
        document=document,
        dialect=dialect,
        workload=workload,
        overridden=tuple(typed),
        attention=reading.own.attention,
    )


def keys_beside_config(request: Request) -> tuple[str, ...] | None:
    """None for a request that has no config."""
    return request.overridden if isinstance(request, _ConfigRequest) else None


def asks_for_flash(request: Request) -> bool:
    in_the_file = isinstance(request, _ConfigRequest) and request.attention == _FLASH
    return in_the_file or _FLASH in request.named.get("attention", ())


def digest(document: Document) -> str:
    return hashlib.sha256(document.text.encode()).hexdigest()


def _is_in(reading: Reading, key: str) -> bool:
    return key in KNOBS or key == "effective_batch" or reading.settings.get(key) is not None


def _merged(dialect: Dialect, reading: Reading, given: Mapping[str, object]) -> Request:
    """The file's settings, under the user's."""
    typed = read_keys(given)
    for key in ("trainer", "task"):
        if (fixed := getattr(dialect, key)) and typed.get(key, fixed) != fixed:
            raise BadInput(
                f"{key}={typed[key]}, but a file for {dialect.title} trains with {key}={fixed}. Leave it out."
            )
    if (seq := typed.get("seq")) != (whole := padded(seq, reading.row_multiple)):
        raise BadInput(f"{dialect.title} pads rows of seq={seq} to {whole} tokens. Use seq={whole}.")
    batch = reading.own.micro_batch * reading.own.accumulation
    split = (*typed.get("micro_batch", ()), *typed.get("accumulation", ()))
    if "micro_batch" in typed and "accumulation" in typed and len(split) == 2 and "any" not in split:
        batch = split[0] * split[1]
    batch *= typed.get("processes", 1)
    if batch > MAX_BATCH and "effective_batch" not in typed:
        raise BadInput(f"The file's batch comes to {batch:,}, and autofit measures up to {MAX_BATCH:,}. Add batch=32.")
    from_file = {key: value for key, value in reading.settings.items() if value not in (None, ())}
    if "model" in typed:
        from_file.pop("revision", None)
    from_file |= {"effective_batch": batch, "trainer": dialect.trainer, "task": dialect.task}
    merged = {key: value for key, value in from_file.items() if key not in typed}
    merged |= {key: value for key, value in given.items() if value is not None}
    if dialect.name not in ("axolotl", "llama-factory"):
        return read_request(merged)
    # These two pack in the stock Trainer, which the `packing` key alone cannot ask for.
    request = read_request({key: value for key, value in merged.items() if key.lower() != "packing"})
    packing = typed.get("packing", from_file["packing"])
    return replace(request, settings=request.settings.changed(packing=packing, pads_rows=True))


def _print_account(dialect: Dialect, document: Document, account: Account, overridden: list[str]) -> None:
    from autofit.report.progress import plain_console

    rows = {
        "used": account.used,
        "overridden": overridden,
        "do not matter": account.irrelevant,
        "affect memory, not modelled": account.unmodelled,
        "unknown, not modelled": account.unknown,
    }
    lines = [f"Read {document.name} as a config for {dialect.title}, with the batch of one process. Its keys:"]
    for title, keys in rows.items():
        if keys:
            lines += textwrap.wrap(f"{title}: {', '.join(keys)}", 80, initial_indent="  ", subsequent_indent="    ")
    plain_console(stderr=True).print("\n".join(lines), soft_wrap=True)


def on_this_machine(request: Request, model: ModelFacts, device: DeviceFacts) -> Request:
    """Settles what the file leaves to the model and the device, and keeps the search to what the file can say."""
    if not isinstance(request, _ConfigRequest):
        return request
    assert request.origin is not None
    dialect, settings = request.dialect, request.settings
    context = Context.of(request.workload, layers=len(model.layers), supports_bf16=device.supports_bf16)
    if not model.can_checkpoint_single_layers or any(layer.reads_target for layer in model.layers):
        context = replace(context, has_uniform_layers=False)
    reading, keys = read_config(dialect, request.document, context, request.overridden)
    own, notes = _as_it_can_run(reading.own, model, device)
    said = (_of_the_strategy(settings) if "strategy" in request.overridden else {}) | request.named
    kept = _kept(own, reading, said, settings, model)
    choices = request_for(settings, request.named).choices | kept
    choices |= within_limits(dialect, context, choices, request.named)
    tied = precision_choices(dialect, context, own, choices, said)
    choices |= tied
    if own.attention != reading.own.attention and not keys.unreadable:
        alike: Choices = {"method": (own.method,), "attention": (own.attention,)}
        own = own.with_knobs(**{k: v[0] for k, v in precision_choices(dialect, context, own, alike, {}).items()})
    named = _held(choices, (*kept, *tied, *dialect.limits, *["compile"] * own.compile))
    leader = own.with_knobs(**{knob: values[0] for knob, values in choices.items() if getattr(own, knob) not in values})
    notes += dialect.differences(request.workload, leader, context)
    group: Choices = {"parallel": ("ddp",)} if settings.processes > 1 else {}
    if group and request.named.get("parallel", ("ddp",)) != ("ddp",):
        raise BadInput("autofit does not write FSDP into a config. Use parallel=ddp, or search without from_config.")
    limits = remedy_limits(dialect, context, leader, tied) | group
    origin = request.origin.model_copy(
        update={"supports_bf16": device.supports_bf16, "limits": limits, "notes": (*request.origin.notes, *notes)}
    )
    process_batch = settings.effective_batch // settings.processes
    accumulation, rest = divmod(process_batch, own.micro_batch)
    can_run = not (keys.unreadable or rest or (own.autocast == "bf16" and not device.supports_bf16))
    first = own.with_knobs(accumulation=accumulation, parallel="ddp" if group else None) if can_run else None
    return Request(settings=settings, named=named | request.named, choices=choices | group, own=first, origin=origin)


def _held(choices: Choices, knobs: tuple[str, ...]) -> Choices:
    """As if the user had named them: that lifts the rules which only spare a trial, and holds them in a diagnosis."""
    idle = {"double_quant"} if "qlora" not in choices["method"] else set()
    idle |= {"attention"} if len(choices["attention"]) > 1 else set()
    counts = ["checkpoint_layers"] * (0 in choices["checkpoint_layers"])
    return {knob: choices[knob] for knob in (*knobs, *counts) if knob not in idle}


def _as_it_can_run(own: Candidate, model: ModelFacts, device: DeviceFacts) -> tuple[Candidate, list[str]]:
    notes = []
    plain = "sdpa" if "sdpa" in model.attention else "eager"
    if own.attention == _FLASH and not (
        "flash-attn" in device.packages and device.type.is_gpu and device.supports_bf16 and _FLASH in model.attention
    ):
        notes.append(f"The file asks for flash attention, which cannot run here, so attention={plain} stands in.")
        own = own.with_knobs(attention=plain)
    if own.kernels == "liger" and not ("liger-kernel" in device.packages and device.type.is_gpu):
        notes.append("The file asks for Liger, which autofit cannot use here, so kernels=stock stands in.")
        own = own.with_knobs(kernels="stock")
    return own.with_knobs(attention=plain) if own.attention == "sdpa" else own, notes


def _of_the_strategy(settings: Settings) -> Choices:
    """What a strategy that the user chose says: its methods, and wherever it departs from `auto`."""
    chosen, usual = read_strategy(settings.strategy), read_strategy("auto")
    return {knob: values for knob, values in chosen.items() if values != usual[knob] or knob == "method"}


def _kept(own: Candidate, reading: Reading, said: Choices, settings: Settings, model: ModelFacts) -> Choices:
    """Whatever would change learning stays as the file has it, unless the user says otherwise."""
    names = ["method", "optim", "double_quant", *reading.kept]
    names += ["attention"] * (own.attention == "eager")  # Some models are exact in no other.
    kept: Choices = {knob: (getattr(own, knob) or False,) for knob in names}
    if own.optim == "adamw_torch":
        kept["optim"] += ("adamw_torch_fused",)
    # Trainer scales the gradient of other tasks by the accumulation.
    is_causal = "CausalLM" in model.architecture or "LMHead" in model.architecture
    if (
        not is_causal
        and "accumulation" not in said
        and own.micro_batch * own.accumulation * settings.processes == settings.effective_batch
    ):
        kept["micro_batch"] = (own.micro_batch,)
    return {knob: values for knob, values in kept.items() if knob not in said}
