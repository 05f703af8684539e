"""Which candidates are left out before any trial, and why: the knobs' own rules, and what the machine lacks."""

import functools
import itertools
from collections.abc import Collection, Iterator

from autofit.knobs import KNOBS, Candidate, Value
from autofit.knobs.knob import Rule
from autofit.knobs.precision import BYTES
from autofit.values import format_bytes, format_setting
from autofit.workload.facts import SearchContext


def rules_for(context: SearchContext, named: Collection[str]) -> list[Rule]:
    fixed = context.workload.script.fixed if context.workload.script else {}
    knobs = [knob for knob in KNOBS.values() if knob.name not in fixed]
    rules = [*_device_rules(context, fixed), *(rule for knob in knobs for rule in knob.rules(context))]
    for knob, value, reason in context.inexact:
        rules.append(Rule(reason, functools.partial(_has_any, [(knob, value)]), binds_tuning=True))
    if context.workload.script:
        keeping = Rule("the model stays as it is", lambda c: any(getattr(c, k) != v for k, v in fixed.items()))
        rules = [keeping, *(rule for rule in rules if rule.binds_tuning)]
    return [rule for rule in (*rules, *_host_rules(context)) if not any(knob in named for knob in rule.unless_named)]


def _has_any(settings: list[tuple[str, Value]], candidate: Candidate) -> bool:
    return any(getattr(candidate, knob) == value for knob, value in settings)


def _device_rules(context: SearchContext, fixed: Collection[str]) -> Iterator[Rule]:
    options = [(knob.name, option) for knob in KNOBS.values() if knob.name not in fixed for option in knob.options]
    if not context.device.type.is_gpu:
        settings = [(name, option.value) for name, option in options if option.needs_gpu]
        reason = f"{', '.join(itertools.starmap(format_setting, settings))} need CUDA"
        yield Rule(reason, functools.partial(_has_any, settings), binds_tuning=True)
    for name, option in options:
        if option.package and option.package not in context.device.packages:
            reason = f"{format_setting(name, option.value)} needs the {option.package} package"
            yield Rule(reason, functools.partial(_has_any, [(name, option.value)]))


def _host_rules(context: SearchContext) -> Iterator[Rule]:
    """A confirmation saves, and a rank of FSDP loads the whole model. On a CPU, host memory is within the budget."""
    device, model, workload = context.device, context.model, context.workload
    saves = workload.script is None or workload.script.saves
    adapters = sum(layer.adapter_parameters for layer in model.layers) + model.adapter_parameters_outside_layers
    for kind in itertools.product((False, True), BYTES, {False, workload.processes > 1}):
        has_adapters, dtype, is_sharded = kind
        weights = model.parameters * BYTES[dtype]
        trained = 4 * (adapters + model.saved_module_parameters) if has_adapters else weights
        # FSDP writes the weights twice, and gathers the frozen ones and Adam's moments too. A trial discards the last.
        written, copied = (2 * trained, max(weights, 2 * trained)) if is_sharded else (trained, trained)
        for size, free, what in (
            (written * saves, device.disk_bytes, "disk to save (out= chooses the disk)"),
            (copied * saves, device.host_bytes, "host memory to save"),
            (weights * workload.processes * is_sharded, device.host_bytes, "host memory, as every rank loads it"),
        ):
            if free is not None and size > free:
                which = "a model with adapters" if has_adapters else "a whole model (full, LISA)"
                which += f" in {dtype}" + " under FSDP" * is_sharded
                reason = f"{which} needs {format_bytes(size)} of {what}, and {format_bytes(free)} is free"
                yield Rule(reason, functools.partial(_is_of_kind, kind))


def _is_of_kind(kind: tuple[bool, str, bool], candidate: Candidate) -> bool:
    return (candidate.has_adapters, candidate.dtype, candidate.parallel == "fsdp") == kind
