"""A candidate's predicted trial."""

from collections.abc import Callable
from dataclasses import replace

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
_HOST_MATTERS = 1.15

_Run = tuple[Trace, Pass, Allocations]
Runs = dict[object, _Run]


def predict(
    tracer: Tracer,
    candidate: Candidate,
    gpu: Gpu | None,
    budget_bytes: int,
    allow_spill: bool = False,
    earlier: Runs | None = None,
    data: DataFacts | None = None,
) -> Trial:
    """With no `gpu` it is for the CPU: tensor memory alone, and no speed. `earlier` keeps what cards can share.

    Memory is for the tracer's full rows. Speed is too, unless there is `data`.
    """
    earlier = {} if earlier is None else earlier
    trace, whole, allocations = _worst_run(tracer, candidate, gpu, earlier)
    allocated, paged = allocations.peaks[_FULL_ROW_STEPS - 1], allocations.optimizer.paged_bytes
    counted, context = 0 if allow_spill else paged, gpu.context_bytes if gpu else 0
    outside, margin = context + counted, CUDA.margin_bytes if gpu else 0  # A trial's cap keeps the margin back too.

    def reserved_within(limit: float) -> list[int] | None:
        return allocations.reserved(limit - outside - margin)

    within_budget = reserved_within(budget_bytes)
    reserved = within_budget or reserved_within(float("inf")) or []
    if within_budget:
        sure_limit = budget_bytes / (1 + MEMORY_BAND)
        is_uncertain = reserved[-1] + outside + margin > sure_limit and not reserved_within(sure_limit)
    else:
        is_uncertain = (allocations.peaks[-1] + outside) * (1 - MEMORY_BAND) <= budget_bytes

    phases = allocations.phases(_FULL_ROW_STEPS)
    highest = max(phases, key=lambda phase: sum(phases[phase].values()))
    parts = phases[highest] | {"optimizer": phases[highest]["optimizer"] + counted, "context": context}
    speed, speed_range = None, None
    if gpu:
        hosts = (gpu, *(replace(gpu, host_slowness=host) for host in HOST_RANGE))
        speed, slow, fast = (predict_speed(tracer, candidate, each, earlier, data) for each in hosts)
        speed_range = (slow, fast) if fast > _HOST_MATTERS * slow and not gpu.knows_host else None
    return Trial(
        knobs=candidate.knobs(),
        evidence="predicted",
        outcome=Outcome.FITS if within_budget else Outcome.OVER_BUDGET,
        phase=None if within_budget else highest,
        reason=None if within_budget else _shortfall(allocations, outside, budget_bytes),
        peak_bytes=reserved[_FULL_ROW_STEPS - 1] + outside,
        peak_allocated_bytes=allocated,
        peak_reserved_bytes=reserved[_FULL_ROW_STEPS - 1] if gpu else None,
        padded_peak_bytes=reserved[-1] + outside if len(reserved) > _FULL_ROW_STEPS else None,
        tokens_per_second=speed,
        speed_range=speed_range,
        context_bytes=context,
        paged_bytes=counted,
        spilled_bytes=paged - counted,
        breakdown=Breakdown(**{f"{name}_bytes": size for name, size in parts.items()}),
        prediction=Prediction(
            card=gpu.name if gpu else "cpu",
            budget_bytes=budget_bytes,
            is_uncertain=is_uncertain,
            phases=phases,
            pinned_bytes=_pinned_bytes(trace, whole, candidate.micro_batch),
        ),
    )


def predict_speed(tracer: Tracer, candidate: Candidate, gpu: Gpu, earlier: Runs, data: DataFacts | None) -> float:
    """Real tokens a second."""
    trace, whole, allocations = _worst_run(tracer, candidate, gpu, earlier)
    workload = tracer.workload.model_copy(update={"data": data})
    share = min(workload.typical_share(candidate.micro_batch), 1)
    places = place_seconds(trace, gpu, candidate.micro_batch, share) @ whole.repeats
    seconds = step_seconds(places, whole.gradient_sizes, allocations.optimizer, gpu, candidate.accumulation)
    return workload.tokens_per_step / float(seconds)


def at_other_speed(trial: Trial, change: Callable[[float], float]) -> Trial:
    speed, ends = change(trial.tokens_per_second or 0), trial.speed_range and tuple(map(change, trial.speed_range))
    return trial.model_copy(update={"tokens_per_second": speed, "speed_range": ends})


def _worst_run(tracer: Tracer, candidate: Candidate, gpu: Gpu | None, earlier: Runs) -> _Run:
    if (key := (candidate, family_of(gpu), *workspaces(gpu))) not in earlier:
        runs = [_run(tracer, candidate, gpu, states) for states in _layer_states(tracer, candidate)]
        earlier[key] = max(runs, key=lambda run: run[2].peaks[-1])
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
    if (over := allocations.peaks[-1] + outside - budget_bytes) <= 0:
        return "its tensors would fit, but not with the gaps that the allocator leaves between them"
    is_padding = allocations.peaks[_FULL_ROW_STEPS - 1] + outside <= budget_bytes
    return f"{format_bytes(over)} over the budget" + " with a padded batch" * is_padding


def _run(tracer: Tracer, candidate: Candidate, gpu: Gpu | None, states: list[LayerState]) -> _Run:
    workload = tracer.workload
    trace = tracer.trace(candidate, states, family_of(gpu))
    passes = [extrapolate(trace, states)] * _FULL_ROW_STEPS
    is_masked = tracer.pads and workload.needs_mask(candidate.micro_batch, family_of(gpu).has_flash)
    if is_masked and candidate.attention in ("sdpa", "sdpa-repeat"):  # The others hold no more then.
        passes.append(extrapolate(tracer.trace(candidate, states, family_of(gpu), padded=True), states))
    facts = learn_optimizer(candidate.optimizer.name)
    optimizer = optimizer_costs(trained_among(passes[0].weights), candidate.optimizer, facts, device_type_of(gpu))
    batch_bytes = trace.row_bytes * workload.effective_batch
    return trace, passes[0], Allocations(passes, candidate, gpu, batch_bytes, optimizer)


def _layer_states(tracer: Tracer, candidate: Candidate) -> list[list[LayerState]]:
    """Of the whole model: one list, or one for each of LISA's costliest draws."""
    layers, is_uniform = tracer.layers(candidate.attention), tracer.workload.has_uniform_layers
    checkpointed = checkpointed_layers(candidate.checkpointed(len(layers)), len(layers), is_uniform)
    states = [layer._replace(is_checkpointed=index in checkpointed) for index, layer in enumerate(layers)]
    if not candidate.lisa_layers:
        return [states]
    elements = tracer.reduced_model(candidate).trainable_elements()
    draws = extreme_draws([elements[state.stack, state.build] for state in states], checkpointed, candidate.lisa_layers)
    # The last layers' gradients come while all activations are held, if none are there yet.
    draws = draws[: 2 if candidate.accumulation == 1 else 1]
    return [[state._replace(trains=index in draw) for index, state in enumerate(states)] for draw in draws]
