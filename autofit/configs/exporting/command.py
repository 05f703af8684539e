"""The search whose winner a format can say, for a run whose winner it cannot."""

import os
from typing import Any

from autofit.configs.format import FLASH, LORA_SETTINGS, ConfigFormat, Context, Precision
from autofit.configs.reading.limits import nearest_precision, precision_choices
from autofit.configs.text.keys import padded
from autofit.devices.types import DeviceType
from autofit.records.run import Run
from autofit.records.trust import is_trusted
from autofit.shell_text import search_command
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.workload import Workload
from autofit.values import MIB

_WITHOUT_LISA = {"lisa": "full", "lisa-lora": "lora"}


def search_for(format: ConfigFormat, run: Run, candidate: Candidate, context: Context) -> str:
    """Return the command for a search like this run's, kept to what the format can say."""
    workload = run.workload
    if format.objective_keys(workload).is_judged_at_full_length:  # Only a file has the trials do as its trainer does.
        return "autofit search from_config=FILE"
    knobs = _knobs(format, run, candidate, context)
    method = knobs["method"]
    settings = _workload_settings(workload, method) | _machine_settings(run) | format.trainer_settings(workload)
    settings["seq"] = padded(workload.seq, format.row_multiple)
    nearest = format.cannot_say(workload, [method], context, own={})
    given = {key: value for key, value in (settings | nearest).items() if value not in (None, False, ())}
    if method == "qlora" and context.has_experts:  # It is on by default, so it is said even when it is off.
        given["quantize_experts"] = nearest.get("quantize_experts", workload.quantize_experts)
    return search_command(given | knobs)


def _workload_settings(workload: Workload, method: str) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "model": workload.location if os.path.isabs(workload.location) else workload.model,
        "seq": workload.seq,
        "batch": workload.effective_batch,
    }
    names = ["processes", "revision", "target_seq", "num_labels", "tokenizer", "assistant_only", "columns"]
    names += ["num_generations", "generation_batch_size", "beta"]
    names += ["unfrozen_parameters"] if method == "full" else LORA_SETTINGS
    if method == "qlora":
        names.append("load_in_8bit")
    defaults = Workload(model="", seq=0)
    settings |= {name: getattr(workload, name) for name in names if getattr(workload, name) != getattr(defaults, name)}
    settings["trust_remote_code"] = is_trusted(workload)

    kind = workload.trainer_kind
    if kind.task:  # The objective implies the task.
        settings["objective"] = kind.objective
    elif not workload.task_type.is_causal:
        settings["task"] = workload.task
    if data := workload.data:
        settings |= {"data": data.source, "subset": data.subset, "split": data.split}
    if workload.eval_data:
        settings["eval_data"] = workload.eval_data.source
    return settings


def _machine_settings(run: Run) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    device = run.environment.type.setting
    if device != "auto":
        settings["device"] = device
    memory = run.memory_bytes or run.budget_bytes
    settings["memory"] = f"{memory // MIB}MiB"
    settings["allow_spill"] = run.allow_spill
    has_default_headroom = abs(run.budget_bytes - 0.95 * memory) <= 1
    if not has_default_headroom:
        settings["headroom"] = f"{100 - 100 * run.budget_bytes / memory:.3g}%"
    return settings


def _knobs(format: ConfigFormat, run: Run, candidate: Candidate, context: Context) -> dict[str, Any]:
    """Return the knobs to name: the format's limits, and the method and precision nearest to the candidate's."""
    limits = format.limits(context)
    method = _WITHOUT_LISA.get(candidate.method, candidate.method)
    if method not in format.methods:
        method = "full"
    writable = limits["attention"]
    own = _in_an_exact_precision(format, candidate, method, writable, context)
    searched = [attention for attention in run.choices.get("attention", ()) if attention in writable]
    attentions = tuple(dict.fromkeys([*searched, own.attention]))
    tied = precision_choices(format, context, own, {"method": (method,), "attention": attentions}, said={})
    if set(tied["attention"]) >= set(writable):
        del tied["attention"]

    knobs: dict[str, Any] = {
        name: allowed for name, allowed in limits.items() if _is_worth_naming(name, allowed, own, context.device)
    }
    if candidate.parallel:
        knobs["parallel"] = ("ddp",)
    return knobs | {"method": method} | tied


def _in_an_exact_precision(
    format: ConfigFormat, candidate: Candidate, method: str, writable: tuple[Any, ...], context: Context
) -> Candidate:
    """Return the candidate in the nearest precision that the framework trains in, with an attention that allows it."""
    attentions = [candidate.attention if candidate.attention in writable else "sdpa"]
    if context.device.supports("flash-attention"):  # Some precisions can be said only with it.
        attentions.append(FLASH)
    attention_for: dict[Precision, str] = {}
    for attention in attentions:
        for precision in format.precisions(method, attention, context):
            if not format.is_only_a_bound(precision):
                attention_for.setdefault(precision, attention)
    nearest = nearest_precision(list(attention_for), Precision.of(candidate))
    return candidate.with_knobs(**nearest._asdict(), attention=attention_for[nearest])


def _is_worth_naming(name: str, allowed: tuple[Any, ...], own: Candidate, device: DeviceType) -> bool:
    """Say whether a search could go beyond this limit if it were not named."""
    knob = KNOBS[name]
    if knob.follows_winner:  # The winner keeps a fixed split beside its dynamic batching.
        return False
    if not knob.searched and getattr(own, name) is None:  # It did not matter in this run.
        return False
    if knob.options and knob.searched == allowed == (knob.stock,):  # Its other values are tried only when named.
        return False
    # A search leaves out by itself what the device cannot do.
    if name == "attention":
        return device.supports("flash-attention")
    others = [option for option in knob.options if option.value not in allowed]
    return not others or any(device.supports(option.feature) for option in others)
