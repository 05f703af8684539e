"""The search whose winner a format can say, for a run whose winner it cannot."""

import os
from typing import Any

from autofit.configs.format import FLASH, LORA_SETTINGS, ConfigFormat, Context, Precision
from autofit.configs.reading.limits import nearest_precision, precision_choices
from autofit.configs.text.keys import padded
from autofit.records.run import Run
from autofit.records.trust import is_trusted
from autofit.shell_text import search_command
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.workload import Workload
from autofit.values import MIB

_WITHOUT_LISA = {"lisa": "full", "lisa-lora": "lora"}


def search_for(format: ConfigFormat, run: Run, candidate: Candidate, context: Context) -> str:
    if run.workload.has_pairs and format.pads_rows:  # Only a file has the trials do as its trainer does.
        return "autofit search from_config=FILE"
    knobs = _knobs(format, run, candidate, context)
    settings = _settings(run, knobs["method"])
    if format.trainer == "trl":
        settings |= {"trainer": "trl", "packing": run.workload.packing}
        settings["padding_free"] = run.workload.is_sft and run.workload.padding_free
    settings["seq"] = padded(run.workload.seq, format.row_multiple)
    nearest = format.cannot_say(run.workload, [knobs["method"]], context, {})
    given = {key: value for key, value in (settings | nearest).items() if value not in (None, False, ())}
    if knobs["method"] == "qlora" and context.has_experts:
        given["quantize_experts"] = nearest.get("quantize_experts", run.workload.quantize_experts)
    given |= knobs
    return search_command(given)


def _settings(run: Run, method: str) -> dict[str, Any]:
    workload, usual = run.workload, Workload(model="", seq=0)
    settings = {"model": workload.location if os.path.isabs(workload.location) else workload.model, "seq": workload.seq}
    settings |= {"batch": workload.effective_batch}
    others: tuple[str, ...] = ("processes", "revision", "target_seq", "num_labels")
    others += ("tokenizer", "assistant_only", "columns")
    others += (
        ("unfrozen_parameters",) if method == "full" else (*LORA_SETTINGS, *["load_in_8bit"] * (method == "qlora"))
    )
    settings |= {key: getattr(workload, key) for key in others if getattr(workload, key) != getattr(usual, key)}
    settings["trust_remote_code"] = is_trusted(workload)
    if workload.has_pairs:
        settings["objective"] = workload.objective
    elif not workload.task_type.is_causal:
        settings["task"] = workload.task
    if data := workload.data:
        settings |= {"data": data.source, "subset": data.subset, "split": data.split}
    settings["eval_data"] = workload.eval_data and workload.eval_data.source
    settings["device"] = None if run.environment.type.is_gpu else run.environment.device
    memory = run.memory_bytes or run.budget_bytes
    settings |= {"memory": f"{memory // MIB}MiB", "allow_spill": run.allow_spill}
    if abs(run.budget_bytes - 0.95 * memory) > 1:
        settings["headroom"] = f"{100 - 100 * run.budget_bytes / memory:.3g}%"
    return settings


def _knobs(format: ConfigFormat, run: Run, candidate: Candidate, context: Context) -> dict[str, Any]:
    limits, is_gpu = format.limits(context), run.environment.type.is_gpu
    method = _WITHOUT_LISA.get(candidate.method, candidate.method)
    method = method if method in format.methods else "full"
    # Some precisions can be said only with flash attention.
    writable = limits["attention"]
    nearest = candidate.attention if candidate.attention in writable else "sdpa"
    usable = dict.fromkeys([nearest, *[FLASH] * is_gpu])
    exact: dict[Precision, str] = {}
    for attention in usable:
        for each in format.precisions(method, attention, context):
            if not format.is_only_a_bound(each):
                exact.setdefault(each, attention)
    precision = nearest_precision(list(exact), Precision.of(candidate))
    own = candidate.with_knobs(**precision._asdict(), attention=exact[precision])
    searched = (attention for attention in run.choices.get("attention", ()) if attention in writable)
    attentions = tuple(dict.fromkeys([*searched, own.attention]))
    tied = precision_choices(format, context, own, {"method": (method,), "attention": attentions}, {})
    if set(tied["attention"]) >= set(writable):
        del tied["attention"]
    for knob, allowed in list(limits.items()):
        others = [option for option in KNOBS[knob].options if option.value not in allowed]
        if KNOBS[knob].follows_winner:
            del limits[knob]  # The winner keeps a fixed split beside its plan.
        elif not KNOBS[knob].searched and getattr(own, knob) is None:
            del limits[knob]  # It did not matter in this run.
        elif not is_gpu and (knob == "attention" or (others and all(option.feature for option in others))):
            del limits[knob]  # A search on a CPU leaves the others out by itself.
    limits |= {"parallel": ("ddp",)} if candidate.parallel else {}
    return limits | {"method": method} | tied
