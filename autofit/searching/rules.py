"""Which candidates are left out before any trial, and why: the knobs' own rules, and what the machine lacks."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from autofit.predict.formula.pinned import ALL_LENGTHS_FACTOR, pinned_bytes
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import KNOBS, Candidate, Value
from autofit.spec.knobs.knob import Choices, Rule
from autofit.spec.knobs.precision import BYTES
from autofit.values import format_bytes, format_setting


class _Kind(NamedTuple):
    """What decides the size of a save."""

    has_adapters: bool
    dtype: str
    is_sharded: bool


def rules_for(context: SearchContext, named: Collection[str]) -> list[Rule]:
    """Return every rule that holds here. Naming a knob lifts those that only say that it is not worth a trial."""
    owner = context.workload.owner
    fixed = owner.fixed_knobs

    def changes_a_fixed_knob(candidate: Candidate) -> bool:
        return any(getattr(candidate, knob) != value for knob, value in fixed.items())

    rules = list(_device_rules(context, fixed))
    for (knob, value), reason in context.workload.trainer_kind.ruled_out().items():
        if knob not in fixed:
            rules.append(Rule(reason, functools.partial(_has_any, [(knob, value)]), binds_tuning=True))
    for declared in KNOBS.values():
        if declared.name not in fixed:
            rules += declared.rules(context)
    for knob, setting, reason in context.inexact:
        rules.append(Rule(reason, functools.partial(_has_any, [(knob, setting)]), binds_tuning=True))
    keeping_the_model = Rule("the model stays as it is", changes_a_fixed_knob)
    rules = [keeping_the_model, *filter(owner.is_bound_by, rules), *_host_rules(context)]
    return [rule for rule in rules if not any(knob in named for knob in rule.unless_named)]


def _has_any(settings: list[tuple[str, Value]], candidate: Candidate) -> bool:
    return any(getattr(candidate, knob) == value for knob, value in settings)


def _device_rules(context: SearchContext, fixed: Collection[str]) -> Iterator[Rule]:
    options = [(knob.name, option) for knob in KNOBS.values() if knob.name not in fixed for option in knob.options]
    settings = [(name, option.value) for name, option in options if not context.device.type.supports(option.feature)]
    if settings:
        reason = f"{', '.join(itertools.starmap(format_setting, settings))} need CUDA"
        yield Rule(reason, functools.partial(_has_any, settings), binds_tuning=True)
    for name, option in options:
        if option.package and option.package not in context.device.packages:
            reason = f"{format_setting(name, option.value)} needs the {option.package} package"
            yield Rule(reason, functools.partial(_has_any, [(name, option.value)]))


def _host_rules(context: SearchContext) -> Iterator[Rule]:
    """Rule out what the disk or the host's memory has no room to save or load. A CPU's budget covers its host."""
    device = context.device
    workload = context.workload
    shardings = (False, True) if workload.processes > 1 else (False,)
    for has_adapters, dtype, is_sharded in itertools.product((False, True), BYTES, shardings):
        kind = _Kind(has_adapters, dtype, is_sharded)
        save = _save_of(context, kind)
        needs = [
            (save.disk_bytes, device.disk_bytes, "disk to save (out= chooses the disk)"),
            (save.host_bytes, device.host_bytes, "host memory to save"),
        ]
        which = "a model with adapters" if has_adapters else "a whole model (full, LISA)"
        which += f" in {dtype}"
        if is_sharded:
            which += " under FSDP"
            loaded = context.model.parameters * BYTES[dtype] * workload.processes
            needs.append((loaded, device.host_bytes, "host memory, as every rank loads it"))
        for size, free, what in needs:
            if free is not None and size > free:
                reason = f"{which} needs {format_bytes(size)} of {what}, and {format_bytes(free)} is free"
                yield Rule(reason, functools.partial(_is_of_kind, kind))


class _Save(NamedTuple):
    disk_bytes: int
    host_bytes: int


def _save_of(context: SearchContext, kind: _Kind) -> _Save:
    """Estimate what saving a checkpoint writes, and what it copies to the host first."""
    model = context.model
    if not context.workload.owner.saves:
        return _Save(0, 0)
    weights = model.parameters * BYTES[kind.dtype]
    adapters = sum(layer.adapter_parameters for layer in model.layers) + model.adapter_parameters_outside_layers
    trained = 4 * (adapters + model.saved_module_parameters) if kind.has_adapters else weights
    if kind.is_sharded:
        # FSDP writes the weights twice, and gathers the frozen ones and Adam's moments too. A trial discards the last.
        return _Save(disk_bytes=2 * trained, host_bytes=max(weights, 2 * trained))
    return _Save(disk_bytes=trained, host_bytes=trained)


def _kind_of(candidate: Candidate) -> _Kind:
    return _Kind(candidate.has_adapters, candidate.dtype, is_sharded=candidate.parallel == "fsdp")


def _is_of_kind(kind: _Kind, candidate: Candidate) -> bool:
    return _kind_of(candidate) == kind


class HostRoom:
    """Says whether the host can pin a candidate's offloaded checkpoints. Unlike a rule, that depends on its sizes."""

    def __init__(self, context: SearchContext, workers: int = 1) -> None:
        """So many `workers` run their trials side by side, and may share one host."""
        self._context = context
        self._processes = (context.device.ranks_on_host or context.workload.processes) * workers

    def holds(self, candidate: Candidate, tokens: int | None = None) -> bool:
        """Judge the candidate's own micro-batch, or else one of so many `tokens`."""
        free = self._context.device.host_bytes
        if not candidate.offload or free is None:
            return True
        # The blocks stay pinned while a checkpoint is saved.
        saving = _save_of(self._context, _kind_of(candidate)).host_bytes
        return self._pinned_bytes(candidate, tokens) + saving <= free

    def rules(self, choices: Choices) -> Iterator[Rule]:
        """Rule out offload where even the size that a search falls back on is too much for the host."""
        free = self._context.device.host_bytes
        if free is None or not choices["checkpoint_layers"]:
            return
        smallest = {"micro_batch": choices["micro_batch"][0], "checkpoint_layers": choices["checkpoint_layers"][0]}
        example = Candidate(dtype="bf16", checkpointing="non-reentrant", offload=True, **smallest)
        where = f"at micro_batch={example.micro_batch}"
        if self._processes > 1:
            where += f" in {self._processes} processes"
        reason = (
            f"offload=true pins up to {format_bytes(self._pinned_bytes(example))} of host memory {where}, or twice "
            f"that in fp32, beside what a save needs, and {format_bytes(free)} is free"
        )
        yield Rule(reason, lambda c: c.offload and not self.holds(c.with_knobs(**smallest)), binds_tuning=True)

    def _pinned_bytes(self, candidate: Candidate, tokens: int | None = None) -> int:
        return self._processes * ALL_LENGTHS_FACTOR * pinned_bytes(candidate, self._context, tokens)
