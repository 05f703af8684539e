"""The changes to a command that might make its workload fit. The formula proposes them, and a diagnosis judges them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.records.run import Remedy
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import ANY, METHODS, Candidate, Value
from autofit.spec.knobs.checkpointing import CheckpointTowerLayers
from autofit.spec.knobs.request import Request, request_for
from autofit.spec.knobs.strategy import read_strategy
from autofit.values import GIB, MIB

SHORTEST_SEQ = 16
_ROOMY = 0.85
"""A candidate whose estimate is within this share of the budget is likely to fit."""
_WORTH_NAMING = 0.97
"""A change that still does not fit is named only if it needs less than this share of the memory."""


class Change(NamedTuple):
    settings: dict[str, Value]
    """What the user would type."""
    context: SearchContext
    candidate: Candidate
    """A lean candidate that those settings allow."""

    @property
    def estimated_bytes(self) -> int:
        return int(Formula(self.context).memory(self.candidate).total)


def other_knobs(request: Request, context: SearchContext) -> list[Change]:
    """Return changes of knobs: the same method first, then the fewest settings, least change and least memory."""

    def rank(change: Change) -> tuple[object, ...]:
        changes_method = "method" in change.settings
        return changes_method, len(change.settings), change.candidate.change_rank(), change.estimated_bytes

    distinct = {}
    for released, method in _ways_to_widen(request):
        if context.workload.trainer_kind.keeps_batches_whole and "micro_batch" in released:
            continue
        if change := _leanest_change(request, context, released, method):
            distinct[str(change.settings)] = change
    return sorted(distinct.values(), key=rank)


def most_saving(changes: Sequence[Change], estimated_bytes: float) -> Change | None:
    """Return the change of one setting that saves the most, if it saves enough to name."""
    single = [change for change in changes if len(change.settings) == 1]
    savers = [change for change in single if change.estimated_bytes < _WORTH_NAMING * estimated_bytes]
    return min(savers, key=lambda change: change.estimated_bytes, default=None)


def shorter_rows(context: SearchContext, candidate: Candidate) -> Iterator[Change]:
    """Yield the candidate at each power of two below its length, from the longest down."""
    workload = context.workload
    if workload.data and workload.data.widest_sequence:  # Columns of text, which a trial cannot cut.
        return
    seq = 2 ** math.ceil(math.log2(workload.seq) - 1)
    while seq >= SHORTEST_SEQ:
        lengths: dict[str, Value] = {"seq": seq}
        longest_target = seq // 2 if workload.trainer_kind.generates else seq  # A completion leaves room for a prompt.
        if (workload.target_seq or 0) > longest_target:
            lengths["target_seq"] = longest_target
        yield Change(lengths, replace(context, workload=workload.model_copy(update=lengths)), candidate)
        seq //= 2


def more_memory(request: Request, needed_bytes: int) -> Remedy:
    """Return the `memory=` that holds this much, rounded up, with a tenth to spare. No trial has run in it."""
    headroom = request.settings.headroom
    budget = 1.1 * needed_bytes
    memory = budget + headroom if isinstance(headroom, int) else budget / (1 - headroom.fraction)
    whole_gib = f"{math.ceil(memory / GIB)}GiB"
    tens_of_mib = f"{10 * math.ceil(memory / (10 * MIB))}MiB"
    typed = whole_gib if needed_bytes > 4 * GIB else tens_of_mib
    return Remedy(settings={"memory": typed}, evidence="estimated", peak_bytes=needed_bytes, is_uncertain=True)


def _ways_to_widen(request: Request) -> Iterator[tuple[list[str], str | None]]:
    """Yield the pinned knobs to release, with another method to take or None."""
    pinned = _pinned_knobs(request)
    for knob in pinned:
        yield [knob], None
    if len(pinned) > 1:
        yield pinned, None
    for method in METHODS:
        if method not in request.choices["method"]:
            yield [], method
            if pinned:
                yield pinned, method


def _pinned_knobs(request: Request) -> list[str]:
    every_value = read_strategy("auto")
    searchable = [knob for knob in request.choices if knob in every_value and knob != "method"]
    pinned = [knob for knob in searchable if request.choices[knob] != every_value[knob]]
    if "micro_batch" in request.named or "accumulation" in request.named:
        return pinned
    # Its choices list the batch's divisors, so they differ from `any` although nobody pinned them.
    return [knob for knob in pinned if knob != "micro_batch"]


def _leanest_change(request: Request, context: SearchContext, released: list[str], method: str | None) -> Change | None:
    """Return the least that must be typed for a candidate with room to spare, or else for the smallest one."""
    space = _wider_space(request, context, released, method)
    if space is None:
        return None
    formula = space.formula

    def to_type(candidate: Candidate) -> dict[str, Value]:
        knobs = candidate.knobs()
        changed = {
            knob: knobs[knob]
            for knob in (*released, "method")
            if knob in knobs and knobs[knob] not in request.choices[knob]
        }
        if "micro_batch" in changed and "accumulation" in request.named:
            changed["accumulation"] = candidate.accumulation
        return changed

    lean = [space.leanest(recipe) for recipe in space.recipes or space.workable]
    roomy = [each for each in lean if formula.memory(each).total <= _ROOMY * context.budget_bytes]
    if roomy:
        best = min(roomy, key=lambda each: (len(to_type(each)), formula.seconds(each).total))
    else:
        best = min(lean, key=lambda each: formula.memory(each).total)
    settings = to_type(best)
    return Change(settings, context, best) if settings else None


def _wider_space(request: Request, context: SearchContext, released: list[str], method: str | None) -> Space | None:
    """Return the space with those knobs released, or None if nothing in it can run."""
    named = {knob: values for knob, values in request.named.items() if knob not in released}
    if "micro_batch" in released:
        named |= {"micro_batch": (ANY,), "accumulation": (ANY,)}
    if method:
        named["method"] = (method,)
    every_value = read_strategy("auto")
    limits_of_the_config = request.origin.limits if request.origin else {}
    tower = CheckpointTowerLayers.name
    try:
        wider = request_for(request.settings, named, exists=dict.fromkeys(request.choices, True))
        wider.choices.update({knob: every_value[knob] for knob in released if knob != "micro_batch"})
        if tower in wider.choices:
            wider.choices[tower] = CheckpointTowerLayers.depths(wider.choices[tower], len(context.model.tower_layers))
        for knob, wanted in wider.choices.items():
            if knob in limits_of_the_config:
                allowed = limits_of_the_config[knob]
                wider.choices[knob] = tuple(value for value in allowed if value in wanted or ANY in wanted)
        return Space(wider, context) if all(wider.choices.values()) else None
    except BadInput:
        return None
