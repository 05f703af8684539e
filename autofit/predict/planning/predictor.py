"""A candidate's predicted trial."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autofit.devices.gpus import HOST_RANGE, Gpu
from autofit.devices.types import CUDA
from autofit.predict.cards import device_type_of, family_of
from autofit.predict.formula.pinned import pinned_block_bytes
from autofit.predict.optimizer import optimizer_costs
from autofit.predict.replay.memory import Allocations, workspaces
from autofit.predict.replay.timeline import Pass, extrapolate
from autofit.predict.replay.timing import place_seconds, step_seconds
from autofit.predict.replay.weights import trained_among
from autofit.predict.trace import LayerState, Trace, Unit
from autofit.predict.tracing.tracer import Tracer
from autofit.probing.optimizers import learn_optimizer
from autofit.records.prediction import MEMORY_BAND, Prediction
from autofit.records.trial import Breakdown, Outcome, Trial
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.knobs.method import extreme_draws
from autofit.spec.lengths import DataFacts
from autofit.values import format_bytes

_FULL_ROW_STEPS = 2
"""A run has so many steps on full rows, and then perhaps one on a padded batch."""
_HOST_MATTERS = 1.15
"""A range of speeds is given if a fast host would be this much faster than a slow one."""


class _Run(NamedTuple):
    trace: Trace
    whole: Pass
    allocations: Allocations


Runs = dict[object, _Run]
"""A cache of runs, which the cards of one family share."""


class _Fit(NamedTuple):
    fits: bool
    is_uncertain: bool
    """Whether an error within `MEMORY_BAND` would change the verdict."""
    reserved: list[int]
    """The most that is reserved by the end of each step: under the budget if it fits, and with no cap otherwise."""


def predict(
    tracer: Tracer,
    candidate: Candidate,
    gpu: Gpu | None,
    budget_bytes: int,
    allow_spill: bool = False,
    earlier: Runs | None = None,
    data: DataFacts | None = None,
) -> Trial:
    """Predict a candidate's trial. With no `gpu` it is for the CPU, with tensor memory alone and no speed.

    Memory is for the tracer's full rows. Speed is too, unless there is `data`.
    """
    if earlier is None:
        earlier = {}
    trace, whole, allocations = _worst_run(tracer, candidate, gpu, earlier)
    context_bytes = gpu.context_bytes if gpu else 0
    paged_bytes = 0 if allow_spill else allocations.optimizer.paged_bytes
    outside = context_bytes + paged_bytes  # Part of the budget, but not in torch's allocator.
    margin = CUDA.margin_bytes if gpu else 0  # A trial's cap keeps this back too.
    fit = _judge_fit(allocations, budget_bytes, outside, margin)
    reserved = fit.reserved[_FULL_ROW_STEPS - 1]
    has_padded_step = len(fit.reserved) > _FULL_ROW_STEPS

    phases = allocations.phases(_FULL_ROW_STEPS)
    highest = max(phases, key=lambda phase: sum(phases[phase].values()))
    parts = {f"{name}_bytes": size for name, size in phases[highest].items()}
    parts["optimizer_bytes"] += paged_bytes
    parts["context_bytes"] = context_bytes

    speed = None
    speed_range = None
    if gpu:
        speed = predict_speed(tracer, candidate, gpu, earlier, data)
        speed_range = _speed_range(tracer, candidate, gpu, earlier, data)
    return Trial(
        knobs=candidate.knobs(),
        evidence="predicted",
        outcome=Outcome.FITS if fit.fits else Outcome.OVER_BUDGET,
        phase=None if fit.fits else highest,
        reason=None if fit.fits else _shortfall(allocations, outside, budget_bytes),
        peak_bytes=reserved + outside,
        peak_allocated_bytes=allocations.peaks[_FULL_ROW_STEPS - 1],
        peak_reserved_bytes=reserved if gpu else None,
        padded_peak_bytes=fit.reserved[-1] + outside if has_padded_step else None,
        tokens_per_second=speed,
        speed_range=speed_range,
        context_bytes=context_bytes,
        paged_bytes=paged_bytes,
        spilled_bytes=allocations.optimizer.paged_bytes - paged_bytes,
        breakdown=Breakdown(**parts),
        prediction=Prediction(
            card=gpu.name if gpu else "cpu",
            budget_bytes=budget_bytes,
            is_uncertain=fit.is_uncertain,
            is_near_budget=fit.is_uncertain,
            phases=phases,
            pinned_bytes=_pinned_bytes(trace, whole, candidate.micro_batch),
        ),
    )


def predict_speed(tracer: Tracer, candidate: Candidate, gpu: Gpu, earlier: Runs, data: DataFacts | None) -> float:
    """Return the real tokens a second."""
    trace, whole, allocations = _worst_run(tracer, candidate, gpu, earlier)
    workload = tracer.workload.model_copy(update={"data": data})
    share = min(workload.typical_share(candidate.micro_batch), 1)
    places = place_seconds(trace, gpu, candidate.micro_batch, share) @ whole.repeats
    seconds = step_seconds(places, whole.gradient_sizes, allocations.optimizer, gpu, candidate.accumulation)
    return workload.tokens_per_step / float(seconds)


def at_other_speed(trial: Trial, change: Callable[[float], float]) -> Trial:
    """Return the trial with `change` applied to its speed, and to both ends of its range."""
    speed_range = None
    if trial.speed_range:
        speed_range = tuple(map(change, trial.speed_range))
    speed = change(trial.tokens_per_second or 0)
    return trial.model_copy(update={"tokens_per_second": speed, "speed_range": speed_range})


def _judge_fit(allocations: Allocations, budget_bytes: int, outside: int, margin: int) -> _Fit:
    def reserved_within(limit: float) -> list[int] | None:
        return allocations.reserved(limit - outside - margin)

    if reserved := reserved_within(budget_bytes):
        sure_limit = budget_bytes / (1 + MEMORY_BAND)
        is_sure = reserved[-1] + outside + margin <= sure_limit or bool(reserved_within(sure_limit))
        return _Fit(fits=True, is_uncertain=not is_sure, reserved=reserved)
    may_fit = (allocations.peaks[-1] + outside) * (1 - MEMORY_BAND) <= budget_bytes
    return _Fit(fits=False, is_uncertain=may_fit, reserved=reserved_within(math.inf) or [])


def _speed_range(
    tracer: Tracer, candidate: Candidate, gpu: Gpu, earlier: Runs, data: DataFacts | None
) -> tuple[float, float] | None:
    """Return the speeds on a slow host and on a fast one, if the host is unknown and it matters."""
    if gpu.knows_host:
        return None
    cards = [replace(gpu, host_slowness=host) for host in HOST_RANGE]
    slow, fast = (predict_speed(tracer, candidate, card, earlier, data) for card in cards)
    return (slow, fast) if fast > _HOST_MATTERS * slow else None


def _worst_run(tracer: Tracer, candidate: Candidate, gpu: Gpu | None, earlier: Runs) -> _Run:
    """Return the candidate's run. For LISA, it is that of the draw with the highest peak."""
    key = candidate, family_of(gpu), *workspaces(gpu)
    if key not in earlier:
        runs = [_run(tracer, candidate, gpu, states) for states in _layer_states(tracer, candidate)]
        earlier[key] = max(runs, key=lambda run: run.allocations.peaks[-1])
    return earlier[key]


def _pinned_bytes(trace: Trace, whole: Pass, rows: int) -> int:
    """Sum the blocks of host memory that one micro-batch's offloaded checkpoints take."""
    is_copy = trace.units == Unit.HOST_COPY
    moved_bytes = trace.amounts[is_copy, 0] @ np.array([1, rows])
    repeats = whole.repeats[trace.work_places[is_copy]]
    # A copy is traced as twice its tensor, since it goes to the host and comes back.
    blocks = [pinned_block_bytes(round(moved / 2)) for moved in moved_bytes]
    return int(np.dot(blocks, repeats))


def _shortfall(allocations: Allocations, outside: int, budget_bytes: int) -> str:
    over = allocations.peaks[-1] + outside - budget_bytes
    if over <= 0:
        return "its tensors would fit, but not with the gaps that the allocator leaves between them"
    reason = f"{format_bytes(over)} over the budget"
    if allocations.peaks[_FULL_ROW_STEPS - 1] + outside <= budget_bytes:
        reason += " with a padded batch"
    return reason


def _run(tracer: Tracer, candidate: Candidate, gpu: Gpu | None, states: list[LayerState]) -> _Run:
    workload = tracer.workload
    family = family_of(gpu)
    trace = tracer.trace(candidate, states, family)
    whole = extrapolate(trace, states)
    passes = [whole] * _FULL_ROW_STEPS
    is_masked = tracer.pads and workload.needs_mask(candidate.micro_batch, family.has_flash)
    if is_masked and candidate.attention in ("sdpa", "sdpa-repeat"):  # The others hold no more then.
        padded = tracer.trace(candidate, states, family, padded=True)
        passes.append(extrapolate(padded, states))
    facts = learn_optimizer(candidate.optimizer.name)
    optimizer = optimizer_costs(trained_among(whole.weights), candidate.optimizer, facts, device_type_of(gpu))
    batch_bytes = trace.row_bytes * workload.effective_batch
    return _Run(trace, whole, Allocations(passes, candidate, gpu, batch_bytes, optimizer))


def _layer_states(tracer: Tracer, candidate: Candidate) -> list[list[LayerState]]:
    """Return the states of all the model's layers: one list, or one for each of LISA's costliest draws."""
    layers = tracer.layers(candidate.attention)
    count = candidate.checkpointed(len(layers))
    checkpointed = checkpointed_layers(count, len(layers), tracer.workload.has_uniform_layers)
    states = [layer._replace(is_checkpointed=index in checkpointed) for index, layer in enumerate(layers)]
    if not candidate.lisa_layers:
        return [states]
    elements = tracer.reduced_model(candidate).trainable_elements()
    draws = extreme_draws([elements[state.stack, state.build] for state in states], checkpointed, candidate.lisa_layers)
    # Without accumulation the second draw counts too: the last layers' gradients come while all activations are held.
    draws = draws[:2] if candidate.accumulation == 1 else draws[:1]
    return [[state._replace(trains=index in draw) for index, state in enumerate(states)] for draw in draws]
