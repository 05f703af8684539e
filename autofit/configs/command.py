"""The search whose winner a format can say, for a run whose winner it cannot."""

import os
import shlex
from typing import Any

from autofit.configs.dialect import LORA_SETTINGS, Dialect, Precision, padded
from autofit.configs.narrowing import depths, limits_of, nearest_precision, precision_choices
from autofit.configs.rewriting import context_of
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.values import MIB, format_setting
from autofit.workload.workload import Workload

_WITHOUT_LISA = {"lisa": "full", "lisa-lora": "lora"}


def search_for(dialect: Dialect, run: Run, winner: Trial) -> str:
    knobs = _knobs(dialect, run, winner)
    settings = _settings(run, has_adapters=knobs["method"] != "full")
    if dialect.trainer == "trl":
        is_same = run.workload.trainer == "trl"
        settings |= {
            "trainer": "trl",
            "packing": run.workload.packing,
            "padding_free": is_same and run.workload.padding_free,
        }
    settings["seq"] = padded(run.workload.seq, dialect.row_multiple)
    given = {key: value for key, value in settings.items() if value not in (None, False, ())} | knobs
    return shlex.join(["autofit", "search", *(format_setting(key, value) for key, value in given.items())])


def _settings(run: Run, has_adapters: bool) -> dict[str, Any]:
    workload, usual = run.workload, Workload(model="", seq=0)
    settings = {"model": workload.location if os.path.isabs(workload.location) else workload.model, "seq": workload.seq}
    settings |= {"batch": workload.effective_batch}
    others = ("processes", "revision", "trust_remote_code", "target_seq", "num_labels", *LORA_SETTINGS * has_adapters)
    settings |= {key: getattr(workload, key) for key in others if getattr(workload, key) != getattr(usual, key)}
    if workload.task != "causal-lm":
        settings["task"] = workload.task
    if data := workload.data:
        settings |= {"data": data.source, "subset": data.subset, "split": data.split}
    settings["eval_data"] = workload.eval_data and workload.eval_data.source
    settings["device"] = "cpu" if run.environment.device == "cpu" else None
    memory = run.memory_bytes or run.budget_bytes
    settings |= {"memory": f"{memory // MIB}MiB", "allow_spill": run.allow_spill}
    if abs(run.budget_bytes - 0.95 * memory) > 1:
        settings["headroom"] = f"{100 - 100 * run.budget_bytes / memory:.3g}%"
    return settings


def _knobs(dialect: Dialect, run: Run, winner: Trial) -> dict[str, Any]:
    candidate, context = winner.candidate, context_of(run)
    method = _WITHOUT_LISA.get(candidate.method, candidate.method)
    method = method if method in dialect.limits["method"] else "full"
    # Some precisions can be said only with flash attention.
    sayable = limits_of(dialect)["attention"]
    nearest = candidate.attention if candidate.attention in sayable else "sdpa"
    usable = dict.fromkeys([nearest, *["flash_attention_2"] * (run.environment.device == "cuda")])
    exact: dict[Precision, str] = {}
    for attention in usable:
        for each in dialect.precisions(method, attention, context):
            if not dialect.is_only_a_bound(method, attention, each):
                exact.setdefault(each, attention)
    precision = nearest_precision(list(exact), Precision.of(candidate))
    own = candidate.with_knobs(**precision._asdict(), attention=exact[precision])
    searched = (attention for attention in run.choices.get("attention", ()) if attention in sayable)
    attentions = tuple(dict.fromkeys([*searched, own.attention]))
    tied = precision_choices(dialect, context, own, {"method": (method,), "attention": attentions}, {})
    if set(tied["attention"]) >= set(sayable):
        del tied["attention"]
    on_cpu = ("attention", "kernels", "offload", "allocator") if run.environment.device == "cpu" else ()
    limits = {knob: allowed for knob, allowed in limits_of(dialect).items() if knob not in on_cpu}
    limits |= {"parallel": ("ddp",)} if candidate.parallel else {}
    return limits | {"method": method, "checkpoint_layers": depths(dialect, context)} | tied
