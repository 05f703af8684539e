"""A request made from a training config, under the keys that the user gave beside it."""

import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autofit.configs.document import Document, read_document
from autofit.configs.format import FLASH, ConfigFormat, Context, NamedData, Parsed
from autofit.configs.formats import format_of, key_notes, keys_by_kind, read_config
from autofit.configs.keys import padded
from autofit.configs.limits import precision_choices, remedy_limits, within_limits
from autofit.devices.types import DeviceFacts
from autofit.errors import BadInput
from autofit.knobs import KNOBS, Candidate, Choices
from autofit.knobs.request import Request, read_keys, read_request, request_for
from autofit.knobs.strategy import read_strategy
from autofit.values import data_source
from autofit.workload.facts import ModelFacts
from autofit.workload.origin import Origin
from autofit.workload.settings import Settings, resolve_workload
from autofit.workload.workload import MAX_BATCH, Workload

TryData = Callable[[NamedData, Workload], str | None]
"""Says why the trials cannot make rows of the data, if they cannot."""


@dataclass(frozen=True, kw_only=True)
class _ConfigRequest(Request):
    """Until the machine is known. Its `named` is still the user's own."""

    document: Document
    format: ConfigFormat
    workload: Workload
    overridden: tuple[str, ...]
    asks_for_flash: bool


def request_from_config(given: Mapping[str, object], say: Callable[[str], None], try_data: TryData) -> Request:
    typed = read_keys(given)
    document = read_document(typed["from_config"])
    format = format_of(document, typed.get("trainer"))
    # Once without the model, so that whatever is wrong with the file is said before the model is looked for.
    parsed, keys = read_config(format, document, Context(), typed)
    request = _merged(format, parsed, given)
    say(f"Read {document.name} as a config for {format.title}, with the batch of one process. Its keys:")
    overridden = [k for k in typed if k in KNOBS or k == "effective_batch" or parsed.settings.get(k) is not None]
    kinds = keys_by_kind(format, keys, overridden)
    for kind, names in kinds.items():
        say(textwrap.fill(f"  {kind}: {names}", 80, subsequent_indent="    "))
    within_limits(format, Context(), request.choices, request.named)
    parsed, _ = read_config(format, document, Context.of(resolve_workload(request.settings)), typed)
    request = _merged(format, parsed, given)
    workload = resolve_workload(request.settings)
    data, data_notes = _data_settings(format, parsed, typed, workload, try_data)
    notes = [*parsed.notes, *data_notes, *key_notes(kinds, Path(document.name).name)]
    if keys.is_on("trust_remote_code") and "auto_map" in workload.config and not workload.trust_remote_code:
        notes.append("The model's own code was not run. autofit does so only with trust_remote_code=true.")
    origin = Origin(
        path=os.path.abspath(os.path.expanduser(document.name)),
        format=format.name,
        sha256=document.sha256,
        working_folder=os.getcwd(),
        notes=tuple(notes),
    )
    return _ConfigRequest(
        settings=request.settings.changed(**data),
        named=request.named,
        choices=request.choices,
        origin=origin,
        document=document,
        format=format,
        workload=workload,
        overridden=tuple(typed),
        asks_for_flash=parsed.own.attention == FLASH,
    )


def keys_beside_config(request: Request) -> tuple[str, ...] | None:
    """None for a request that has no config."""
    return request.overridden if isinstance(request, _ConfigRequest) else None


def asks_for_flash(request: Request) -> bool:
    in_the_file = isinstance(request, _ConfigRequest) and request.asks_for_flash
    return in_the_file or FLASH in request.named.get("attention", ())


def _merged(format: ConfigFormat, parsed: Parsed, given: Mapping[str, object]) -> Request:
    """The file's settings, under the user's."""
    typed = read_keys(given)
    for key in ("trainer", "task"):
        if (fixed := getattr(format, key)) and typed.get(key, fixed) != fixed:
            raise BadInput(
                f"{key}={typed[key]}, but a file for {format.title} trains with {key}={fixed}. Leave it out."
            )
    if (seq := typed.get("seq")) != (whole := padded(seq, parsed.row_multiple)):
        raise BadInput(f"{format.title} pads rows of seq={seq} to {whole} tokens. Use seq={whole}.")
    batch = parsed.own.micro_batch * parsed.own.accumulation
    split = (*typed.get("micro_batch", ()), *typed.get("accumulation", ()))
    if "micro_batch" in typed and "accumulation" in typed and len(split) == 2 and "any" not in split:
        batch = split[0] * split[1]
    batch *= typed.get("processes", 1)
    if batch > MAX_BATCH and "effective_batch" not in typed:
        raise BadInput(f"The file's batch comes to {batch:,}, and autofit measures up to {MAX_BATCH:,}. Add batch=32.")
    from_file = {key: value for key, value in parsed.settings.items() if value not in (None, ())}
    if "model" in typed:
        from_file.pop("revision", None)
    from_file |= {"effective_batch": batch, "trainer": format.trainer, "task": format.task}
    merged = {key: value for key, value in from_file.items() if key not in typed}
    merged |= {key: value for key, value in given.items() if value is not None}
    if not format.pads_rows:
        return read_request(merged)
    # It packs in the stock Trainer, which the `packing` key alone cannot ask for.
    request = read_request({key: value for key, value in merged.items() if key.lower() != "packing"})
    packing = typed.get("packing", from_file["packing"])
    return replace(request, settings=request.settings.changed(packing=packing, pads_rows=True))


def _data_settings(
    format: ConfigFormat, parsed: Parsed, typed: dict[str, Any], workload: Workload, try_data: TryData
) -> tuple[dict[str, Any], list[str]]:
    """The settings to add, and notes."""
    if typed.get("data") == "none":
        return {"data": None}, []
    is_full_anyway = parsed.fills_rows or (workload.packing and format.pads_rows)
    if given := [key for key in ("data", "eval_data") if key in typed]:
        if is_full_anyway:
            raise BadInput(
                f"This file packs or pads every row to its full length, whatever the data. Leave {given[0]} out."
            )
        is_alike = workload.is_sft and not (parsed.data and parsed.data.obstacle)
        if "data" in typed:
            return {}, [] if is_alike else [format.formatting_note()]
    if (named := parsed.data) is None or is_full_anyway:
        return {}, [f"Full-length rows stand in for {named.source}, as every row is filled."] if named else []
    if obstacle := named.obstacle or try_data(named, workload):
        return {}, [
            f"Full-length rows stand in for {named.source}, because {obstacle}. Shorter rows need less memory; "
            "data= measures on rows as autofit formats them."
        ]
    return {"data": data_source("data", named.source), "subset": named.subset, "split": named.split}, []


def on_this_machine(request: Request, model: ModelFacts, device: DeviceFacts) -> Request:
    """Settles what the file leaves to the model and the device, and keeps the search to what the file can say."""
    if not isinstance(request, _ConfigRequest):
        return request
    assert request.origin is not None
    format, settings = request.format, request.settings
    context = Context.of(request.workload, layers=len(model.layers), supports_bf16=device.supports_bf16)
    if not model.can_checkpoint_single_layers or any(layer.reads_target for layer in model.layers):
        context = replace(context, has_uniform_layers=False)
    parsed, keys = read_config(format, request.document, context, request.overridden)
    own, notes = _as_it_can_run(parsed.own, model, device)
    said = (_of_the_strategy(settings) if "strategy" in request.overridden else {}) | request.named
    kept = _kept(own, parsed, said, settings, model)
    choices = request_for(settings, request.named).choices | kept
    choices |= {} if "compile" in said else {"compile": (False, True)}  # A file cannot ask for regional compiling.
    choices |= within_limits(format, context, choices, request.named)
    tied = precision_choices(format, context, own, choices, said)
    choices |= tied
    if own.attention != parsed.own.attention and not keys.unreadable:
        alike: Choices = {"method": (own.method,), "attention": (own.attention,)}
        own = own.with_knobs(**{k: v[0] for k, v in precision_choices(format, context, own, alike, {}).items()})
    limited = [knob for knob in format.limits(context) if knob != "compile" or own.compile]
    named = _held(choices, (*kept, *tied, *limited))
    leader = own.with_knobs(**{knob: values[0] for knob, values in choices.items() if getattr(own, knob) not in values})
    notes += format.differences(request.workload, leader, context)
    group: Choices = {"parallel": ("ddp",)} if settings.processes > 1 else {}
    if group and request.named.get("parallel", ("ddp",)) != ("ddp",):
        raise BadInput("autofit does not write FSDP into a config. Use parallel=ddp, or search without from_config.")
    limits = remedy_limits(format, context, leader, tied) | group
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
    idle |= {"checkpoint_layers"} if 0 not in choices["checkpoint_layers"] else set()
    return {knob: choices[knob] for knob in knobs if knob not in idle}


def _as_it_can_run(own: Candidate, model: ModelFacts, device: DeviceFacts) -> tuple[Candidate, list[str]]:
    notes = []
    plain = "sdpa" if "sdpa" in model.attention else "eager"
    if own.attention == FLASH and not (
        "flash-attn" in device.packages and device.type.is_gpu and device.supports_bf16 and FLASH in model.attention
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


def _kept(own: Candidate, parsed: Parsed, said: Choices, settings: Settings, model: ModelFacts) -> Choices:
    """Whatever would change learning stays as the file has it, unless the user says otherwise."""
    names = ["method", "optim", "double_quant", *parsed.kept]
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
