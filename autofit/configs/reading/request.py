"""A request made from a training config, under the keys that the user gave beside it."""

import contextlib
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autofit.configs.common.objectives import judged_at_full_length
from autofit.configs.format import FLASH, ConfigFormat, Context, NamedData, Parsed
from autofit.configs.formats import format_of, key_notes, keys_by_kind, read_config
from autofit.configs.reading.limits import within_limits
from autofit.configs.reading.mirrored import MIRRORED
from autofit.configs.text.document import Document, read_document
from autofit.configs.text.keys import FLASH_LIKE, Keys, padded
from autofit.devices.types import expected_type
from autofit.errors import BadInput
from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs import KNOBS, Choices
from autofit.spec.knobs.request import Request, read_keys, read_request
from autofit.spec.origin import Origin
from autofit.spec.settings import KEYS, resolve_workload
from autofit.spec.workload import Workload
from autofit.values import data_source, format_setting

TryData = Callable[[NamedData, Workload], str | None]
"""Says why the trials cannot make rows of the data, if they cannot."""
_UNKEYED = ("packing", "packs_without_mask", "adapts_experts", *MIRRORED)
"""Settings that the command line cannot give, or not with the stock Trainer."""


@dataclass(frozen=True, kw_only=True)
class ConfigRequest(Request):
    """A config's request, until the machine is known. Its `named` is still the user's own."""

    document: Document
    format: ConfigFormat
    workload: Workload
    overridden: tuple[str, ...]
    """The keys that the user gave beside the file."""
    overriding: tuple[str, ...]
    """The keys in `overridden`, and the knobs that follow from them."""
    asks_for_flash: bool


def request_from_config(given: Mapping[str, object], say: Callable[[str], None], try_data: TryData) -> Request:
    typed = read_keys(given)
    document = read_document(typed["from_config"])
    format = format_of(document, typed.get("trainer"), typed.get("objective"))
    overriding = _overriding(typed)

    # Once without the model, so that whatever is wrong with the file is said before the model is looked for.
    early = Context(objective=typed.get("objective"), processes=typed.get("processes", 1))
    parsed, keys = read_config(format, document, early, overriding)
    _check_processes_are_known(parsed, keys, typed)
    request = _merged(format, parsed, given)
    kinds = keys_by_kind(format, keys, _overridden_in_the_file(parsed, typed))
    say(f"Read {document.name} as a config for {format.title}, with the batch of one process. Its keys:")
    for kind, names in kinds.items():
        say(textwrap.fill(f"  {kind}: {names}", 80, subsequent_indent="    "))
    _check_named_knobs(format, parsed, request)

    # And again with the model's config.
    context = Context.of(resolve_workload(request.settings), device=expected_type(request.settings.device))
    parsed, _ = read_config(format, document, context, overriding)
    request = _merged(format, parsed, given)
    workload = resolve_workload(request.settings)
    _refuse_unwritable(format, workload, request.named.get("method", (parsed.own.method,)), context, parsed)
    data, data_notes = _data_settings(format, parsed, typed, workload, try_data)
    if "columns" in typed and not (data.get("data", request.settings.data) or request.settings.eval_data):
        why = f"columns says how data is read, and none is. {' '.join(data_notes)}".strip()
        raise BadInput(f"{why} Add data=, or leave columns out.")

    origin = Origin(
        path=os.path.abspath(os.path.expanduser(document.name)),
        format=format.name,
        sha256=document.sha256,
        working_folder=os.getcwd(),
        notes=(*parsed.notes, *data_notes, *_notes_on_keys(keys, kinds, workload)),
        typed=tuple(typed),
    )
    return ConfigRequest(
        settings=request.settings.changed(**data, epochs=request.settings.epochs or _epochs(keys)),
        named=request.named,
        choices=request.choices,
        origin=origin,
        document=document,
        format=format,
        workload=workload,
        overridden=tuple(typed),
        overriding=overriding,
        asks_for_flash=parsed.own.attention == FLASH or bool(FLASH_LIKE.fullmatch(parsed.own.attention)),
    )


def _check_processes_are_known(parsed: Parsed, keys: Keys, typed: dict[str, Any]) -> None:
    if parsed.own.parallel and "processes" not in typed and "processes" not in parsed.settings:
        raise BadInput(
            f"{keys.where(keys.first('fsdp', 'fsdp_config'))}: the file asks for FSDP, and does not say over how many "
            "devices. Add that, as in processes=8, or processes=1 to measure without FSDP."
        )


def _overridden_in_the_file(parsed: Parsed, typed: dict[str, Any]) -> list[str]:
    """Return the user's keys for which the file has a value too."""
    return [key for key in typed if key in KNOBS or key == "effective_batch" or parsed.settings.get(key) is not None]


def _check_named_knobs(format: ConfigFormat, parsed: Parsed, request: Request) -> None:
    """Refuse a knob's value that no such file can say, whatever the model."""
    settings = request.settings
    stand_ins: Choices = {"attention": ("sdpa-repeat",)} if settings.packs_without_mask else {}
    context = replace(_context_of(parsed), processes=settings.processes, kept=stand_ins, limits=parsed.limits)
    within_limits(format, context, request.choices, request.named)


def _context_of(parsed: Parsed) -> Context:
    """Return all that a file says of its own context, which is its objective."""
    return Context(objective=parsed.settings["objective"])


def _notes_on_keys(keys: Keys, kinds: dict[str, str], workload: Workload) -> list[str]:
    notes = key_notes(kinds, Path(keys.document.name).name)
    if keys.replaced:
        notes.append(f"Your keys take the place of the file's {', '.join(keys.replaced)}, in an export too.")
    if keys.is_on("trust_remote_code") and "auto_map" in workload.config and not workload.trust_remote_code:
        notes.append("The model's own code was not run. autofit does so only with trust_remote_code=true.")
    return notes


def _epochs(keys: Keys) -> float | None:
    """Return the file's number of epochs, from which the run's time is estimated."""
    for key in ("num_epochs", "num_train_epochs"):
        with contextlib.suppress(BadInput):  # Nothing that is measured depends on it.
            return float(KEYS["epochs"].read(key, keys.peek(key)))
    return None


def _overriding(typed: dict[str, Any]) -> tuple[str, ...]:
    names = list(typed)
    if typed.get("processes") == 1:  # That leaves nothing to choose about it.
        names.append("parallel")
    if "strategy" in typed:  # It names its methods.
        names.append("method")
    return tuple(names)


def _refuse_unwritable(
    format: ConfigFormat, workload: Workload, methods: tuple[object, ...], context: Context, parsed: Parsed
) -> None:
    for name, nearest in format.cannot_say(workload, methods, context, parsed.settings).items():
        advice = f"Leave {name} out" if nearest == () else f"Use {format_setting(name, nearest)}"
        raise BadInput(
            f"A file for {format.title} cannot say {format_setting(name, getattr(workload, name))} with these "
            f"settings. {advice}, or search without from_config."
        )


def keys_beside_config(request: Request) -> tuple[str, ...] | None:
    """Return the keys that the user gave beside a config, or None for a request that has no config."""
    return request.overridden if isinstance(request, ConfigRequest) else None


def asks_for_flash(request: Request) -> bool:
    in_the_file = isinstance(request, ConfigRequest) and request.asks_for_flash
    return in_the_file or FLASH in request.named.get("attention", ())


def _merged(format: ConfigFormat, parsed: Parsed, given: Mapping[str, object]) -> Request:
    """Return the request that the file's settings make, under the user's."""
    typed = read_keys(given)
    _check_typed_settings(format, parsed, typed)
    from_file = _settings_of_the_file(format, parsed, typed)
    merged = {key: value for key, value in from_file.items() if key not in typed}
    merged |= {key: value for key, value in given.items() if value is not None}
    if parsed.keeps_split:
        split = _typed_split(typed)
        if "any" in split or any(len(typed.get(knob, ())) > 1 for knob in ("micro_batch", "accumulation")):
            raise BadInput(f"{parsed.keeps_split}, so splits cannot be compared. Name one micro_batch, or none.")
        if not split:
            merged["micro_batch"] = parsed.own.micro_batch

    # These settings are added once the request is checked. columns= may be for the file's data, which is settled later.
    names = _UNKEYED if format.pads_rows else tuple(MIRRORED)
    request = read_request({key: value for key, value in merged.items() if key.lower() not in (*names, "columns")})
    unkeyed = {key: typed.get(key, from_file[key]) for key in names if key in from_file}
    unkeyed["packs_without_mask"] = unkeyed.get("packs_without_mask", False) and _keeps_the_kernel(parsed, typed)
    if "columns" in typed:
        unkeyed["columns"] = typed["columns"]
    return replace(request, settings=request.settings.changed(**unkeyed, pads_rows=format.pads_rows))


def _check_typed_settings(format: ConfigFormat, parsed: Parsed, typed: dict[str, Any]) -> None:
    """Refuse a setting of the user's with which the framework would not train this file."""
    context = _context_of(parsed)
    fixed: dict[str, Any] = format.trainer_and_task(context)
    if not format.trainer_kind(context).can_pack:
        fixed["packing"] = False
    for key, value in fixed.items():
        if value is not None and typed.get(key, value) != value:
            theirs = format_setting(key, typed[key])
            own = format_setting(key, value)
            raise BadInput(f"{theirs}, but this file for {format.title} trains with {own}. Leave it out.")
    seq = typed.get("seq")
    whole = padded(seq, parsed.row_multiple)
    if seq != whole:
        raise BadInput(f"{format.title} pads rows of seq={seq} to {whole} tokens. Use seq={whole}.")


def _settings_of_the_file(format: ConfigFormat, parsed: Parsed, typed: dict[str, Any]) -> dict[str, Any]:
    """Return the file's settings, less those that belong to a model or a method that the user has replaced."""
    settings = {key: value for key, value in parsed.settings.items() if value not in (None, ())}
    if "model" in typed:
        settings.pop("revision", None)
    for setting, method in (("load_in_8bit", "qlora"), ("unfrozen_parameters", "full")):
        if "method" in typed and method not in typed["method"]:
            settings.pop(setting, None)
    settings["effective_batch"] = _batch_of_all_processes(parsed, typed)
    return settings | format.trainer_and_task(_context_of(parsed))


def _batch_of_all_processes(parsed: Parsed, typed: dict[str, Any]) -> int:
    batch = parsed.own.micro_batch * parsed.own.accumulation
    split = _typed_split(typed)
    if "micro_batch" in typed and "accumulation" in typed and len(split) == 2 and "any" not in split:
        micro_batch, accumulation = split
        batch = micro_batch * accumulation
    batch *= typed.get("processes", parsed.settings.get("processes", 1))
    if batch > MAX_BATCH and "effective_batch" not in typed:
        raise BadInput(f"The file's batch comes to {batch:,}, and autofit measures up to {MAX_BATCH:,}. Add batch=32.")
    return int(batch)


def _typed_split(typed: dict[str, Any]) -> tuple[Any, ...]:
    return (*typed.get("micro_batch", ()), *typed.get("accumulation", ()))


def _keeps_the_kernel(parsed: Parsed, typed: dict[str, Any]) -> bool:
    """Whether the kernel that packs with no mask still runs under the user's keys."""
    half = ("bf16", "fp16")
    allowed: Choices = {"attention": (FLASH, "sdpa-repeat"), "autocast": half, "dtype": half}
    allowed["method"] = (parsed.own.method, "lora", "qlora")
    is_alike = all(value in values for knob, values in allowed.items() for value in typed.get(knob, ()))
    return is_alike and typed.get("packing", True) and "strategy" not in typed


def _data_settings(
    format: ConfigFormat, parsed: Parsed, typed: dict[str, Any], workload: Workload, try_data: TryData
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that say which data the trials read, and notes on that."""
    if typed.get("data") == "none":
        return {"data": None}, []
    named = parsed.data
    is_full_anyway = parsed.fills_rows or (workload.packing and format.pads_rows)
    for key in ("data", "eval_data"):
        if key in typed and is_full_anyway:
            raise BadInput(f"This file packs or pads every row to its full length, whatever the data. Leave {key} out.")

    notes = []
    if format.objective_keys(workload).is_judged_at_full_length:
        notes.append(judged_at_full_length(format.title))
    if "data" in typed:
        is_alike = format.reads_rows_as_autofit and not (named and named.obstacle)
        if not (notes or is_alike):
            notes.append(format.formatting_note())
        return {}, notes

    if named is None:
        return {}, []
    if is_full_anyway:
        return {}, [f"Full-length rows stand in for {named.source}, as every row is filled."]
    if obstacle := named.obstacle or try_data(named, workload):
        return {}, [
            f"Full-length rows stand in for {named.source}, because {obstacle}. Shorter rows need less memory; "
            "data= measures on rows as autofit formats them."
        ]
    return {"data": data_source("data", named.source), "subset": named.subset, "split": named.split}, notes
