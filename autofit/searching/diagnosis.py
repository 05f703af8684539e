"""When nothing fits: how far off it is, what holds the memory, and the nearest change that would fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.predict.formula.recipe_costs import Memory
from autofit.records.ranking import failures
from autofit.records.run import Diagnosis, Remedy
from autofit.records.trial import Breakdown, Trial
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import ANY, METHODS, Candidate, Value
from autofit.spec.knobs.request import Request, request_for
from autofit.spec.knobs.strategy import read_strategy
from autofit.values import GIB, MIB, format_bytes

Screen = Callable[[SearchContext, Candidate], Trial]

MAX_SCREENS = 5
MAX_SCREEN_SECONDS = 10.0
"""For one micro-batch. A slower change is offered on its estimate."""
SHORTEST_SEQ = 16


class Change(NamedTuple):
    settings: dict[str, Value]
    context: SearchContext
    candidate: Candidate

    @property
    def estimate(self) -> int:
        return int(Formula(self.context).memory(self.candidate).total)


def diagnose(request: Request, space: Space, trials: Sequence[Trial], screen: Screen) -> Diagnosis:
    """No trial here goes past the user's budget, so a shortfall is measured only if a trial ended over it."""
    context, formula = space.context, space.formula
    ran_out = [trial for trial in failures(trials) if trial.ran_out]
    closest = min(ran_out, key=lambda trial: formula.memory(trial.candidate).total, default=None)
    candidate = closest.candidate if closest else _smallest(space)

    verifier, changes = _Verifier(screen), other_knobs(request, context)
    remedies = [verifier.first_that_fits(iter(changes))]
    saver = None if remedies[0] else most_saving(changes, formula.memory(candidate).total)
    remedies.append(verifier.first_that_fits(_shorter_rows(space, candidate)))

    if closest and closest.peak_bytes and closest.breakdown:
        evidence, needed, breakdown = "measured", closest.peak_bytes, closest.breakdown
    else:
        breakdown = _as_breakdown(formula.memory(candidate), context)
        # It did run out, whatever the estimate says.
        evidence, needed = "estimated", max(sum(breakdown.parts().values()), int(1.02 * context.budget_bytes))
    remedies.append(_more_memory(request, needed))

    device = context.device
    is_crowded = device.others_bytes > 256 * MIB and request.settings.memory is None
    holders = f": {device.other_processes}" if device.other_processes else ""
    return Diagnosis(
        knobs=candidate.knobs(),
        phase=closest.phase if closest and closest.phase else _phase_by_arithmetic(breakdown, context),
        evidence=evidence,  # type: ignore[arg-type]
        needed_bytes=needed,
        shortfall_bytes=needed - context.budget_bytes,
        breakdown=breakdown,
        remedies=tuple(remedy for remedy in remedies if remedy),
        helps_most=saver and Remedy(settings=saver.settings, evidence="estimated", peak_bytes=saver.estimate),
        other_processes=f"Other processes hold {format_bytes(device.others_bytes)} of this card{holders}."
        if is_crowded
        else None,
    )


class _Verifier:
    def __init__(self, screen: Screen) -> None:
        self._screen, self._screens_left = screen, MAX_SCREENS

    def first_that_fits(self, changes: Iterator[Change]) -> Remedy | None:
        for settings, context, candidate in changes:
            formula = Formula(context)
            estimate = int(formula.memory(candidate).total)
            is_quick = formula.seconds(candidate).total / candidate.accumulation < MAX_SCREEN_SECONDS
            # A search that was turned down without a trial stays that quick, and takes no memory.
            if not is_quick or not self._screens_left or _is_large_for_the_host(context):
                if estimate <= 0.9 * context.budget_bytes:
                    return Remedy(settings=settings, evidence="estimated", peak_bytes=estimate)
            elif estimate <= 1.05 * context.budget_bytes:
                self._screens_left -= 1
                trial = self._screen(context, candidate)
                if trial.fits and trial.peak_bytes is not None:
                    return Remedy(settings=settings, evidence="measured", peak_bytes=trial.peak_bytes)
        return None


def _is_large_for_the_host(context: SearchContext) -> bool:
    return context.device.type.is_fallback and context.model.parameters > 10**9


def _smallest(space: Space) -> Candidate:
    formula = space.formula
    return min(
        map(space.leanest, space.workable),
        key=lambda candidate: (formula.memory(candidate).total, formula.seconds(candidate).total),
    )


def other_knobs(request: Request, context: SearchContext) -> list[Change]:
    """The same method first, then the fewest settings, the least change to learning and the least memory."""

    def rank(change: Change) -> tuple[object, ...]:
        return "method" in change.settings, len(change.settings), change.candidate.change_rank(), change.estimate

    return sorted({str(each.settings): each for each in _released(request, context)}.values(), key=rank)


def most_saving(changes: Sequence[Change], estimate: float) -> Change | None:
    """Of those that are one setting, if it saves enough to name."""
    savers = (change for change in changes if len(change.settings) == 1 and change.estimate < 0.97 * estimate)
    return min(savers, key=lambda change: change.estimate, default=None)


def _released(request: Request, context: SearchContext) -> Iterator[Change]:
    """Letting go of one pinned knob or of all of them, and each other method."""
    every_value = read_strategy("auto")
    pinned = [knob for knob, values in request.choices.items() if knob != "method" and values != every_value[knob]]
    # A micro-batch always differs from `any` once the divisors are listed.
    is_free = "micro_batch" not in request.named and "accumulation" not in request.named
    pinned = [knob for knob in pinned if not (knob == "micro_batch" and is_free)]
    attempts = [[knob] for knob in pinned] + ([pinned] if len(pinned) > 1 else [])
    for released in attempts:
        if change := _change(request, context, released, None):
            yield change
    for method in METHODS:
        if method not in request.choices["method"]:
            for released in ([], pinned) if pinned else ([],):
                if change := _change(request, context, released, method):
                    yield change


def _change(request: Request, context: SearchContext, released: list[str], method: str | None) -> Change | None:
    """The smallest candidate with those knobs let go, and the settings to type for it."""
    every_value = read_strategy("auto")
    named = {knob: values for knob, values in request.named.items() if knob not in released}
    if "micro_batch" in released:
        named |= {"micro_batch": (ANY,), "accumulation": (ANY,)}
    if method:
        named["method"] = (method,)
    try:
        wider = request_for(request.settings, named)
        wider.choices.update({knob: every_value[knob] for knob in released if knob != "micro_batch"})
        for knob, allowed in request.origin.limits.items() if request.origin else ():
            wanted = wider.choices[knob]
            wider.choices[knob] = tuple(value for value in allowed if value in wanted or ANY in wanted)
        if not all(wider.choices.values()):
            return None
        space = Space(wider, context)
    except BadInput:
        return None
    formula = space.formula
    lean = [space.leanest(recipe) for recipe in space.recipes or space.workable]
    roomy = [each for each in lean if formula.memory(each).total <= 0.85 * context.budget_bytes]

    def to_type(candidate: Candidate) -> dict[str, Value]:
        knobs = candidate.knobs()
        changed = {k: knobs[k] for k in (*released, "method") if k in knobs and knobs[k] not in request.choices[k]}
        if "micro_batch" in changed and "accumulation" in request.named:
            changed["accumulation"] = candidate.accumulation
        return changed

    best = min(roomy, key=lambda each: (len(to_type(each)), formula.seconds(each).total), default=None)
    best = best or min(lean, key=lambda each: formula.memory(each).total, default=None)
    return Change(to_type(best), context, best) if best and to_type(best) else None


def _shorter_rows(space: Space, candidate: Candidate) -> Iterator[Change]:
    workload = space.context.workload
    seq = workload.seq
    while (seq := 2 ** math.ceil(math.log2(seq) - 1)) >= SHORTEST_SEQ:
        lengths: dict[str, Value] = {"seq": seq}
        if (workload.target_seq or 0) > seq:
            lengths["target_seq"] = seq
        yield Change(lengths, replace(space.context, workload=workload.model_copy(update=lengths)), candidate)


def _more_memory(request: Request, needed: int) -> Remedy:
    """Rounded up, with a tenth to spare for the estimate."""
    step = GIB if needed > 4 * GIB else 10 * MIB
    headroom = request.settings.headroom
    memory = 1.1 * needed + headroom if isinstance(headroom, int) else 1.1 * needed / (1 - headroom.fraction)
    rounded = math.ceil(memory / step) * step
    typed = f"{rounded // GIB}GiB" if step == GIB else f"{rounded // MIB}MiB"
    return Remedy(settings={"memory": typed}, evidence="estimated", peak_bytes=needed)


def _as_breakdown(memory: Memory, context: SearchContext) -> Breakdown:
    outside = context.device.context_bytes
    return Breakdown(
        weights_bytes=int(memory.weights),
        gradients_bytes=int(memory.gradients),
        optimizer_bytes=int(memory.optimizer),
        activations_bytes=int(memory.activations + memory.working + memory.overhead - outside),
        logits_bytes=int(memory.logits),
        **{context.device.type.context_part: outside},
    )


def _phase_by_arithmetic(breakdown: Breakdown, context: SearchContext) -> str:
    held = context.device.context_bytes + breakdown.weights_bytes
    if held > context.budget_bytes:
        return "load"
    return "backward" if held + breakdown.gradients_bytes > context.budget_bytes else "optimizer"
