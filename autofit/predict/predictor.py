"""A candidate's predicted trial."""

from collections.abc import Sequence

from autofit.devices.gpus import Gpu
from autofit.knobs import Candidate
from autofit.predict.cards import family_of
from autofit.predict.memory import History, workspaces
from autofit.predict.timeline import Pass, distinct, layer_states, stretch
from autofit.predict.timing import gradient_sizes, place_seconds, step_seconds
from autofit.predict.trace import Trace
from autofit.predict.tracer import Tracer
from autofit.records.prediction import MEMORY_BAND, SPEED_BAND, Prediction
from autofit.records.trial import Breakdown, Outcome, Trial
from autofit.values import MIB, format_bytes

KERNELS_STILL_TO_LOAD = 64 * MIB
"""A trial keeps this out of the allocator's reach, so a prediction of it does too."""
_FULL_ROW_STEPS = 2

Runs = dict[object, tuple[Trace, Pass, History]]


def predict(
    tracer: Tracer,
    candidate: Candidate,
    gpu: Gpu | None,
    budget_bytes: int,
    allow_spill: bool = False,
    earlier: Runs | None = None,
) -> Trial:
    """With no `gpu` it is for the CPU: tensor memory alone, and no speed. `earlier` keeps what cards can share."""
    workload, earlier = tracer.workload, {} if earlier is None else earlier
    if (key := (candidate, family_of(gpu), *workspaces(gpu))) not in earlier:
        runs = [_run(tracer, candidate, gpu, draw) for draw in _draws(tracer, candidate)]
        earlier[key] = max(runs, key=lambda run: run[2].peak_allocated())
    trace, whole, history = earlier[key]
    allocated, paged = history.peak_allocated(_FULL_ROW_STEPS), history.optimizer.paged_bytes
    counted, context = 0 if allow_spill else paged, gpu.context_bytes if gpu else 0
    outside = context + counted

    def reserved_within(limit: float) -> list[int] | None:
        if gpu:
            return history.reserved(limit - outside - KERNELS_STILL_TO_LOAD)
        peaks = [history.peak_allocated(steps + 1) for steps in range(len(history.step_ends))]
        return peaks if peaks[-1] <= limit else None

    within_budget = reserved_within(budget_bytes)
    reserved = within_budget or reserved_within(float("inf")) or []
    if within_budget:
        margin = budget_bytes / (1 + MEMORY_BAND)
        is_uncertain = reserved[-1] + outside + KERNELS_STILL_TO_LOAD * bool(gpu) > margin and not reserved_within(
            margin
        )
    else:
        is_uncertain = (history.peak_allocated() + outside) * (1 - MEMORY_BAND) <= budget_bytes

    phases = history.phases(_FULL_ROW_STEPS)
    highest = max(phases, key=lambda phase: sum(phases[phase].values()))
    parts = phases[highest] | {"optimizer": phases[highest]["optimizer"] + counted, "context": context}
    speed = None
    if gpu:
        places = place_seconds(trace, gpu, candidate.micro_batch) @ whole.repeats
        gradients = gradient_sizes(whole.sizes, whole.holds)
        seconds = step_seconds(places, gradients, history.optimizer, gpu, candidate.accumulation)
        speed = workload.tokens_per_step / float(seconds)
    return Trial(
        knobs=candidate.knobs(),
        evidence="predicted",
        outcome=Outcome.FITS if within_budget else Outcome.OVER_BUDGET,
        phase=None if within_budget else highest,
        reason=None if within_budget else _shortfall(history, outside, budget_bytes),
        peak_bytes=reserved[_FULL_ROW_STEPS - 1] + outside,
        peak_allocated_bytes=allocated,
        peak_reserved_bytes=reserved[_FULL_ROW_STEPS - 1] if gpu else None,
        padded_peak_bytes=reserved[-1] + outside if len(reserved) > _FULL_ROW_STEPS else None,
        tokens_per_second=speed,
        context_bytes=context,
        paged_bytes=counted,
        spilled_bytes=paged - counted,
        breakdown=Breakdown(**{f"{name}_bytes": size for name, size in parts.items()}),
        prediction=Prediction(
            card=gpu.name if gpu else "cpu",
            budget_bytes=budget_bytes,
            memory_band=MEMORY_BAND,
            speed_band=SPEED_BAND,
            is_uncertain=is_uncertain,
            phases=phases,
        ),
    )


def _shortfall(history: History, outside: int, budget_bytes: int) -> str:
    if (over := history.peak_allocated() + outside - budget_bytes) <= 0:
        return "its tensors would fit, but not with the gaps that the allocator leaves between them"
    is_padding = history.peak_allocated(_FULL_ROW_STEPS) + outside <= budget_bytes
    return f"{format_bytes(over)} over the budget" + " with a padded batch" * is_padding


def _run(
    tracer: Tracer, candidate: Candidate, gpu: Gpu | None, draw: Sequence[int] | None
) -> tuple[Trace, Pass, History]:
    workload = tracer.workload
    states = layer_states(tracer.layers(candidate.attention), candidate, workload.has_uniform_layers, draw)
    trace = tracer.trace(candidate, distinct(states), family_of(gpu))
    passes = [stretch(trace, states)] * _FULL_ROW_STEPS
    is_masked = tracer.pads and workload.needs_mask(candidate.micro_batch)
    if is_masked and candidate.attention in ("sdpa", "sdpa-repeat"):  # The others hold no more then.
        passes.append(stretch(tracer.trace(candidate, distinct(states), family_of(gpu), padded=True), states))
    batch_bytes = trace.row_bytes * workload.effective_batch
    return trace, passes[0], History(passes, candidate, gpu, batch_bytes, candidate.micro_batch)


def _draws(tracer: Tracer, candidate: Candidate) -> list[Sequence[int] | None]:
    """LISA's costliest draws. The last layers' gradients come while all activations are held, if none are there yet."""
    if not candidate.lisa_layers:
        return [None]
    states = layer_states(tracer.layers(candidate.attention), candidate, tracer.workload.has_uniform_layers)
    sizes = tracer.trainable_elements(candidate)

    def cost(index: int) -> tuple[int, bool]:
        state = states[index]
        return -sizes[state.stack, state.build], state.is_checkpointed

    drawable = [index for index in range(len(states)) if cost(index)[0]]
    worst = sorted(drawable, key=cost)[: candidate.lisa_layers]
    return [worst, *[drawable[-candidate.lisa_layers :]] * (candidate.accumulation == 1)]
