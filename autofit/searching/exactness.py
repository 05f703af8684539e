"""Asking for the gradient check: of each kind of change before a search, and of the winner at its end."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from autofit.knobs import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, SIZE_KNOBS, Candidate, Value
from autofit.knobs.precision import BYTES
from autofit.knobs.request import Request
from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.searching.space import Space
from autofit.values import format_setting
from autofit.workload.facts import SearchContext

_PROBED = [name for name in RECIPE_KNOBS if name not in EXTRA_KNOBS and not KNOBS[name].needs_reload]
"""The others cost a load or a worker, or may never be tried, so only a winner that has them pays for their check."""
_ROOMY = 0.8


class Exactness:
    def __init__(self, compare: Callable[[SearchContext, Candidate], Trial], own: Candidate | None) -> None:
        self._compare, self._own_accumulation = compare, own and own.accumulation
        self._inexact_split: GradientCheck | None = None
        self._tries_fp32 = True
        self.probes: list[GradientCheck] = []
        self.notes: list[str] = []
        self.batchings: list[str] = []
        """The kinds of planned step that are exact."""

    def narrow(self, request: Request, space: Space, batchings: Sequence[str] = ()) -> tuple[Request, SearchContext]:
        """Rules out what is not exact. Only another split is ever allowed, and only if the user names it."""
        context, batch = space.context, space.context.workload.process_batch
        plain, kept = _candidate_to_probe(space), self._own_accumulation or 1
        if max(kept, context.workload.processes) > 1 or space.choices["micro_batch"] != (batch,) or batchings:
            context = self._probe_split(context, plain)
        self._probe_batchings(context, plain, batchings)
        if self._inexact_split and not {"micro_batch", "accumulation"} & request.named.keys():
            choices = request.choices | {"micro_batch": (batch // kept,)}
            request = replace(request, named=request.named | {"accumulation": (kept,)}, choices=choices)
            can_correct = context.workload.script and not context.workload.script.is_built
            self.notes.append(
                f"Another split of the batch {self._inexact_split.finding()}, so it stays {batch // kept} x {kept}. "
                + "autofit.tune_trainer can usually correct that. " * bool(can_correct)
                + 'micro_batch="any" accepts the change.'
            )
        # A collator may take only as many rows at once as the user gives it.
        accumulation = kept if self._inexact_split else 1
        plain = plain.with_knobs(
            micro_batch=max(context.workload.effective_batch // kept, 1), accumulation=accumulation
        )
        for knob, value, candidate in _changes(space, plain):
            if (check := self._probe(context, candidate, {knob: value}, keeps_split=True)).is_exact is None:
                break
            if not check.is_exact:
                self.notes.append(reason := f"{format_setting(knob, value)} {check.finding()}, so it is ruled out.")
                context = replace(context, inexact=(*context.inexact, (knob, value, reason.removesuffix("."))))
        return request, context

    def of_winner(self, context: SearchContext, winner: Candidate) -> GradientCheck:
        script, is_alone = context.workload.script, context.workload.processes == 1
        is_own_split = is_alone and winner.accumulation == (self._own_accumulation or 1)
        # The correction is not installed where the user's own split stays.
        stays_uncorrected = is_own_split and script is not None and script.splitting == "corrected"
        keeps_split = (is_alone and winner.accumulation == 1) or stays_uncorrected or self._inexact_split is not None
        keeps_split = keeps_split and winner.batching == "fixed"
        plain = winner.plain(context.workload)
        changes = {k: v for k, v in winner.knobs().items() if v != getattr(plain, k) and KNOBS[k].shapes_gradient}
        changes = {k: v for k, v in changes.items() if KNOBS[k].is_size or v != KNOBS[k].stock}
        changes |= {} if keeps_split else {"micro_batch": winner.micro_batch}
        check = self._check(context, winner, changes, keeps_split)
        if not (changes or check.is_exact):  # The step does not repeat, which is no fault of the winner's.
            check = GradientCheck(is_exact=True, seconds=check.seconds)
        if self._inexact_split and not is_own_split:
            verdict = "Not exact" if self._inexact_split.difference else "Not known to be exact"
            accepted = f"{verdict}, as you asked: another split of the batch {self._inexact_split.finding()}."
            return check.model_copy(update={"accepted": accepted})
        return check

    def _probe_split(self, context: SearchContext, plain: Candidate) -> SearchContext:
        script = context.workload.script
        micro_batch = (split := _split_to_probe(context, plain)).micro_batch
        check = self._probe(context, split, {"micro_batch": micro_batch}, keeps_split=False)
        # The builder's own loop is known to split soundly, so there only a measured difference counts against it.
        if check.is_exact or (check.is_exact is None and script is None):
            return context
        if script and script.is_built and check.is_exact is False and context.workload.objective == "sft":
            corrected = _with_script(context, splitting="corrected")
            if self._probe(corrected, split, {"micro_batch": micro_batch}, keeps_split=False).is_exact:
                if (self._own_accumulation or 1) > 1:
                    self.notes.append("Your own accumulation does not give the whole batch's gradient. Any other does.")
                return corrected
        self._inexact_split = check
        return _with_script(context, splitting="inexact")

    def _probe_batchings(self, context: SearchContext, plain: Candidate, batchings: Sequence[str]) -> None:
        if batchings and self._inexact_split:
            self.notes.append("Steps are not planned, as that would split the batch in other ways.")
            return
        for batching in batchings:
            planned = _split_to_probe(context, plain).with_knobs(batching=batching, micro_tokens=context.workload.seq)
            if (check := self._probe(context, planned, {"batching": batching}, keeps_split=False)).is_exact:
                self.batchings.append(batching)
            else:
                self.notes.append(f"batching={batching} {check.finding()}, so it is ruled out.")

    def _probe(
        self, context: SearchContext, candidate: Candidate, changes: dict[str, Value], *, keeps_split: bool
    ) -> GradientCheck:
        """In fp32 where that works: in half precision, rounding alone moves a gradient by several percent."""
        context = replace(context, workload=context.workload.model_copy(update={"processes": 1}))
        if self._tries_fp32 and _can_cast_up(context, candidate):
            check = self._check(_in_fp32(context), candidate.with_knobs(autocast="none"), changes, keeps_split)
            self.probes.append(check)
            if check.is_exact is not None:
                return check
            self._tries_fp32 = False
        self.probes.append(self._check(context, candidate, changes, keeps_split))
        return self.probes[-1]

    def _check(
        self, context: SearchContext, candidate: Candidate, changes: dict[str, Value], keeps_split: bool
    ) -> GradientCheck:
        # Some of those that play no part would cost a worker.
        idle = {name: knob.stock for name, knob in KNOBS.items() if not knob.shapes_gradient}
        trial = self._compare(replace(context, keeps_split=keeps_split), candidate.with_knobs(**idle))
        fails = trial.phase == "comparison" and trial.outcome in (Outcome.CRASHED, Outcome.UNSUPPORTED)
        check = trial.gradient or GradientCheck(
            is_exact=False if fails and not trial.worker_lost else None, problem=trial.reason
        )
        return check.model_copy(update={"changes": changes, "seconds": trial.seconds})


def inexact_trial(winner: Candidate, check: GradientCheck, probes: Sequence[GradientCheck]) -> Trial:
    """A failed confirmation. The blame goes to the changes that no probe had cleared, or else to all together."""
    cleared = {knob for probe in probes for knob in probe.changes}
    unprobed = {knob: value for knob, value in check.changes.items() if knob not in (*cleared, *SIZE_KNOBS)}
    blamed = unprobed or {"method": winner.method} | check.changes
    reason = f"{' '.join(itertools.starmap(format_setting, blamed.items()))} {check.finding()}"
    about = {"kind": "confirmation", "outcome": "unsupported", "phase": "comparison", "reason": reason}
    return Trial.model_validate({"knobs": winner.knobs(), "gradient": check, "inexact": blamed, **about})


def _candidate_to_probe(space: Space) -> Candidate:
    """The one that trains the most tensors in the finest precision, among those with room to load."""
    floor = space.formula.floor_bytes
    roomy = [recipe for recipe in space.recipes if floor(recipe) <= _ROOMY * space.context.budget_bytes]
    recipe = min(
        roomy or [min(space.recipes, key=floor)],
        key=lambda each: (
            each.change_rank()[0],
            not each.computes_in_fp32,
            each.change_rank(),
            each.attention != "sdpa",
        ),
    )
    return recipe.plain(space.context.workload).with_knobs(parallel=None)


def _split_to_probe(context: SearchContext, plain: Candidate) -> Candidate:
    """Tuning's check has many rows, and each pass has its floor."""
    rows = context.workload.effective_batch
    micro_batch = max(rows // 4, 1) if context.workload.script else 1
    return plain.with_knobs(micro_batch=micro_batch, accumulation=rows // micro_batch)


def _changes(space: Space, plain: Candidate) -> Iterator[tuple[str, Value, Candidate]]:
    for knob in (name for name in _PROBED if KNOBS[name].shapes_gradient):
        for value in dict.fromkeys(getattr(recipe, knob) for recipe in space.recipes):
            changed = plain.changed(checkpoint_layers="all", offload=False, **{knob: value})
            if value is not None and changed != plain and changed.plain(space.context.workload) == plain:
                yield knob, value, changed


def _can_cast_up(context: SearchContext, candidate: Candidate) -> bool:
    needs_half = candidate.method == "qlora" or not candidate.attention.startswith(("sdpa", "eager"))
    with_gradients = context.model.parameters * BYTES["fp32"] * (1 if candidate.has_adapters else 2)
    return not (candidate.computes_in_fp32 or needs_half) and with_gradients <= _ROOMY * context.device.available_bytes


def _in_fp32(context: SearchContext) -> SearchContext:
    if script := context.workload.script:
        context = _with_script(context, fixed=script.fixed | {"autocast": "none"})
    return replace(context, in_fp32=True, budget_bytes=context.device.available_bytes)


def _with_script(context: SearchContext, **facts: object) -> SearchContext:
    if (script := context.workload.script) is None:
        return context
    script = script.model_copy(update=facts)
    return replace(context, workload=context.workload.model_copy(update={"script": script}))
