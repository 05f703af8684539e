"""What generation and scoring make of a predicted training step: perhaps a higher peak, and always a longer step."""

import math
from dataclasses import replace

from autofit.devices.gpus import HOST_RANGE, Gpu
from autofit.devices.types import CUDA
from autofit.predict.formula.generation import GenerationFormula
from autofit.records.prediction import MEMORY_BAND, Generation
from autofit.records.trial import Breakdown, Outcome, Trial
from autofit.spec.facts import SearchContext
from autofit.values import format_bytes


def with_rollouts(trained: Trial, context: SearchContext, gpu: Gpu, *, step_tokens: int) -> Trial:
    """Add the estimates to the trial of a step's training. `step_tokens` are the tokens that its speed counts."""
    assert trained.prediction and trained.tokens_per_second
    workload = context.workload
    candidate = trained.candidate
    formula = GenerationFormula(candidate, context)
    between_steps = _held_between_steps(trained)
    held = sum(between_steps.parts().values())
    budget = trained.prediction.budget_bytes - CUDA.margin_bytes

    completions = workload.completions_made_together
    if isinstance(candidate.generation_batch, int):
        at_once = min(candidate.generation_batch, completions)
    else:
        at_once = _most_that_fit(formula, completions, budget / (1 + MEMORY_BAND) - held)
    calls_in_a_step = math.ceil(completions / at_once) * workload.process_batch / completions

    def generation_seconds(card: Gpu) -> float:
        return calls_in_a_step * formula.seconds(at_once, card)

    def speed_on(card: Gpu, training_speed: float) -> float:
        return step_tokens / (step_tokens / training_speed + generation_seconds(card))

    speed_range = None
    waits_for_host = _waits_for_host(formula, at_once, gpu)
    if trained.speed_range or (waits_for_host and not gpu.knows_host):
        speeds = trained.speed_range or (trained.tokens_per_second, trained.tokens_per_second)
        cards = [replace(gpu, host_slowness=host) for host in HOST_RANGE]
        speed_range = tuple(map(speed_on, cards, speeds))

    needed = {
        "generation": held + formula.generation_bytes(at_once),
        "scoring": held + formula.scoring_bytes(candidate.micro_batch),
        "training": trained.needed_bytes or 0,
    }
    generation = Generation(
        completions=completions,
        at_once=at_once,
        cache_bytes=formula.cache_bytes(at_once, workload.seq),
        needed_bytes=needed,
        seconds=generation_seconds(gpu),
        training_seconds=step_tokens / trained.tokens_per_second,
        waits_for_host=waits_for_host,
    )
    trial = trained.model_copy(
        update={
            "tokens_per_second": speed_on(gpu, trained.tokens_per_second),
            "speed_range": speed_range,
            "prediction": trained.prediction.model_copy(update={"generation": generation}),
        }
    )
    phase = max(needed, key=needed.__getitem__)
    if phase == "training":
        return trial
    breakdown = between_steps.model_copy(update={"activations_bytes": needed[phase] - held})
    return _with_peak_in(phase, trial, breakdown, budget)


def _held_between_steps(trained: Trial) -> Breakdown:
    """Return the weights, the optimizer's state and the context. DDP also keeps its buckets, which are gradients."""
    assert trained.breakdown
    freed = {"activations_bytes": 0, "logits_bytes": 0}
    if trained.candidate.parallel is None:
        freed["gradients_bytes"] = 0
    return trained.breakdown.model_copy(update=freed)


def _most_that_fit(formula: GenerationFormula, rows: int, room_bytes: float) -> int:
    """Halve the completions until they fit, as a search's confirmation does."""
    while rows > 1 and formula.generation_bytes(rows) > room_bytes:
        rows = math.ceil(rows / 2)
    return rows


def _waits_for_host(formula: GenerationFormula, rows: int, gpu: Gpu) -> bool:
    seconds = formula.token_seconds(rows, gpu)
    return seconds.host > seconds.card


def _with_peak_in(phase: str, trial: Trial, breakdown: Breakdown, budget_bytes: int) -> Trial:
    """Return the trial with the peak and the verdict of a phase that needs more than training does."""
    assert trial.prediction
    needed = sum(breakdown.parts().values())
    allocated = needed - trial.context_bytes - trial.paged_bytes
    update: dict[str, object] = {
        "breakdown": breakdown,
        "peak_bytes": max(trial.peak_bytes or 0, needed),
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": max(trial.peak_reserved_bytes or 0, allocated),
    }
    is_near = abs(needed - budget_bytes) < MEMORY_BAND * needed
    is_uncertain = trial.prediction.is_uncertain or is_near
    if needed > budget_bytes:
        reason = f"{format_bytes(needed - budget_bytes)} over the budget"
        update |= {"outcome": Outcome.OVER_BUDGET, "phase": phase, "reason": reason}
    # The trace's phases no longer hold the peak.
    changed = {"is_uncertain": is_uncertain, "is_near_budget": is_uncertain, "phases": {}}
    update["prediction"] = trial.prediction.model_copy(update=changed)
    return trial.model_copy(update=update)
