"""Which gradient checks a search asks for, and what it rules out by them.

Before the trials, a *probe* checks each kind of change against the plain step. At the end, the winner is checked whole.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.searching.comparisons import Compare, Comparisons
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, SIZE_KNOBS, Candidate, Value
from autofit.spec.knobs.precision import BYTES
from autofit.spec.knobs.request import Request
from autofit.values import format_setting

Change = tuple[str, Value]
"""A knob and its value."""

_PROBED = [name for name in RECIPE_KNOBS if name not in EXTRA_KNOBS and not KNOBS[name].needs_reload]
"""The knobs that are probed. Any other costs a load or may never be tried, so only a winner pays for its check."""
_ROOMY = 0.8
"""A recipe whose weights and optimizer state take no more than this share of the budget has room for a probe."""


class Exactness:
    def __init__(
        self,
        compare: Compare,
        own: Candidate | None,
        earlier: Sequence[GradientCheck] = (),
        on_check: Callable[[], object] = lambda: None,
    ) -> None:
        """`earlier` are the `checks` of an earlier run in the same folder. `on_check` is called after each new one."""
        self._comparisons = Comparisons(compare, earlier, on_check)
        self._own_accumulation = own.accumulation if own else 1
        self._chosen: set[Change] = set(own.knobs().items()) if own else set()
        """What the user has or names. It needs no check to be allowed."""
        self._inexact_split: GradientCheck | None = None
        """The probe of another split, if that did not pass."""
        self.probes: list[GradientCheck] = []
        self.notes: list[str] = []
        self.batchings: list[str] = []
        """The kinds of dynamic batching that are exact."""

    @property
    def checks(self) -> list[GradientCheck]:
        """Every comparison so far, the winners' and the earlier runs' too."""
        return self._comparisons.made

    def narrow(
        self, request: Request, space: Space, batchings: Sequence[str] = (), like: Candidate | None = None
    ) -> tuple[Request, SearchContext]:
        """Probe each kind of change, and rule out those that are not exact.

        Only another split of the batch is ever allowed without being exact, and only if the user names it. The probes
        run on the weights that `like` loads, so that its trial can share them.
        """
        context = space.context
        workload = context.workload
        self._chosen |= {(knob, values[0]) for knob, values in request.named.items() if len(values) == 1}
        plain = (like or _recipe_to_probe(space)).plain(workload).with_knobs(parallel=None)
        changes = _changes_to_probe(space, plain)

        is_split_already = self._own_accumulation > 1 or workload.processes > 1
        if is_split_already or batchings or space.choices["micro_batch"] != (workload.process_batch,):
            # One probe usually clears the split and checkpointing together. The chunked loss cannot come along:
            # it replaces the model's own, and so would hide how that one takes a split.
            alongside = next((change for change in changes if change[0] == "checkpointing"), None)
            if alongside and self._probe_split(context, plain, alongside=dict([alongside])).is_exact:
                changes.remove(alongside)
            else:
                context = self._settle_split(context, plain)
        self._probe_batchings(context, plain, batchings)
        names_split = "micro_batch" in request.named or "accumulation" in request.named
        if self._inexact_split and not names_split:
            request = self._keeping_the_split(request, context, self._inexact_split)
        return request, self._without_inexact(context, plain, changes)

    def of_winner(self, context: SearchContext, winner: Candidate) -> GradientCheck:
        """Check all of a candidate's changes together, as its confirmation begins."""
        is_own_split = context.workload.processes == 1 and winner.accumulation == self._own_accumulation
        keeps_split = self._plain_step_keeps_split(context, winner, is_own_split=is_own_split)
        changes = _changes_from_plain(context, winner)
        if not keeps_split:
            changes["micro_batch"] = winner.micro_batch

        check = GradientCheck(is_exact=True)  # With no changes, it is the plain step.
        if changes:
            check = self._comparisons.check(context, winner, changes, keeps_split=keeps_split)
        if check.is_exact is None:
            cleared = _cleared_by(self.probes)
            unchecked = [change for change in changes.items() if change not in cleared]
            withheld = {knob: value for knob, value in unchecked if self._needs_a_check(context, knob, value)}
            check = check.model_copy(update={"withheld": withheld})
        if self._inexact_split and not is_own_split:
            is_measured = self._inexact_split.is_exact is False and self._inexact_split.difference
            verdict = "Not exact" if is_measured else "Not known to be exact"
            accepted = f"{verdict}, as you asked: another split of the batch {self._inexact_split.finding()}."
            check = check.model_copy(update={"accepted": accepted})
        return check

    def _plain_step_keeps_split(self, context: SearchContext, winner: Candidate, *, is_own_split: bool) -> bool:
        """Return whether the plain step splits its rows as the winner does, so that the split is not under test."""
        if winner.batching != "fixed":
            return False
        is_whole_batch = context.workload.processes == 1 and winner.accumulation == 1
        # The correction is not installed where the user's own split stays.
        stays_uncorrected = is_own_split and context.workload.owner.splitting == "corrected"
        return is_whole_batch or stays_uncorrected or self._inexact_split is not None

    def _without_inexact(self, context: SearchContext, plain: Candidate, changes: list[Change]) -> SearchContext:
        """Probe the changes, and return the context with those that failed ruled out."""
        # A collator may take only as many rows at once as the user gives it.
        rows = max(context.workload.effective_batch // self._own_accumulation, 1)
        plain = plain.with_knobs(micro_batch=rows, accumulation=self._own_accumulation if self._inexact_split else 1)
        for (knob, value), check in self._probe_changes(context, plain, changes).items():
            if check.is_exact is False or (check.is_exact is None and self._needs_a_check(context, knob, value)):
                reason = f"{format_setting(knob, value)} {check.finding()}, so it is ruled out"
                self.notes.append(f"{reason}.")
                context = replace(context, inexact=(*context.inexact, (knob, value, reason)))
        return context

    def _needs_a_check(self, context: SearchContext, knob: str, value: Value) -> bool:
        """Return whether a change is made only once a check has cleared it, because it depends on the user's code.

        torch's own non-reentrant checkpointing does not, nor does the number of layers that it covers.
        """
        if not context.workload.runs_users_code or (knob, value) in self._chosen:
            return False
        return bool(KNOBS[knob].options) and not KNOBS[knob].is_size and value != "non-reentrant"

    def _settle_split(self, context: SearchContext, plain: Candidate) -> SearchContext:
        """Probe another split of the batch, and return the context with how it must be weighed."""
        workload = context.workload
        check = self._probe_split(context, plain, alongside={})
        # The libraries' own code is known to split soundly, so there only a measured difference counts against it.
        if check.is_exact or (check.is_exact is None and not workload.runs_users_code):
            return context
        is_correctable = check.is_exact is False and workload.trainer_kind.uses_model_loss
        if is_correctable and (corrected := self._with_exact_weighing(context, plain)):
            if self._own_accumulation > 1:
                self.notes.append("Your own accumulation does not give the whole batch's gradient. Any other does.")
            return corrected
        self._inexact_split = check
        return _with_splitting(context, "inexact")

    def _with_exact_weighing(self, context: SearchContext, plain: Candidate) -> SearchContext | None:
        for splitting in context.workload.owner.splittings_to_try:
            corrected = _with_splitting(context, splitting)
            if self._probe_split(corrected, plain, alongside={}).is_exact:
                return corrected
        return None

    def _keeping_the_split(self, request: Request, context: SearchContext, check: GradientCheck) -> Request:
        kept = self._own_accumulation
        rows = context.workload.process_batch // kept
        sentences = [f"Another split of the batch {check.finding()}, so it stays {rows} x {kept}."]
        sentences += context.workload.owner.advice_on_splitting
        sentences.append('micro_batch="any" accepts the change.')
        self.notes.append(" ".join(sentences))
        named = request.named | {"accumulation": (kept,)}
        choices = request.choices | {"micro_batch": (rows,)}
        return replace(request, named=named, choices=choices)

    def _probe_split(self, context: SearchContext, plain: Candidate, alongside: dict[str, Value]) -> GradientCheck:
        split = _changed(_split_to_probe(context, plain), alongside)
        return self._probe(context, split, {"micro_batch": split.micro_batch} | alongside, keeps_split=False)

    def _probe_batchings(self, context: SearchContext, plain: Candidate, batchings: Sequence[str]) -> None:
        if batchings and self._inexact_split:
            self.notes.append("Dynamic batching is not used, as it would split the batch in other ways.")
            return
        for batching in batchings:
            dynamic = _split_to_probe(context, plain).with_knobs(batching=batching, micro_tokens=context.workload.seq)
            check = self._probe(context, dynamic, {"batching": batching}, keeps_split=False)
            if check.is_exact:
                self.batchings.append(batching)
            else:
                self.notes.append(f"batching={batching} {check.finding()}, so it is ruled out.")

    def _probe_changes(
        self, context: SearchContext, plain: Candidate, changes: list[Change]
    ) -> dict[Change, GradientCheck]:
        """Probe one value of each knob together, and each by itself only if they fail together."""

        def probe(together: dict[str, Value]) -> GradientCheck:
            return self._probe(context, _changed(plain, together), together, keeps_split=True)

        found: dict[Change, GradientCheck] = {}
        while left := [change for change in changes if change not in found]:
            together = dict(left)
            check = probe(together)
            if check.is_exact is None and check.difference is None:  # With no plain step, none can be checked.
                return found | dict.fromkeys(left, check)
            for knob, value in together.items():
                found[knob, value] = check if check.is_exact or len(together) == 1 else probe({knob: value})
        return {change: found[change] for change in changes}

    def _probe(
        self, context: SearchContext, candidate: Candidate, changes: dict[str, Value], *, keeps_split: bool
    ) -> GradientCheck:
        alone = replace(context, workload=context.workload.model_copy(update={"processes": 1}))
        self.probes.append(self._comparisons.check(alone, candidate, changes, keeps_split=keeps_split))
        return self.probes[-1]


def inexact_trial(winner: Candidate, check: GradientCheck, probes: Sequence[GradientCheck]) -> Trial:
    """Return a failed confirmation. It blames the changes that no probe had cleared, or else all of them together."""
    cleared = _cleared_by(probes)
    unprobed = {
        knob: value for knob, value in check.changes.items() if (knob, value) not in cleared and knob not in SIZE_KNOBS
    }
    blamed = check.withheld or unprobed or {"method": winner.method} | check.changes
    reason = f"{' '.join(itertools.starmap(format_setting, blamed.items()))} {check.finding()}"
    return Trial(
        knobs=winner.knobs(),
        kind="confirmation",
        outcome=Outcome.UNSUPPORTED,
        phase="comparison",
        reason=reason,
        gradient=check,
        inexact=blamed,
    )


def _cleared_by(probes: Sequence[GradientCheck]) -> set[Change]:
    return {change for probe in probes if probe.is_exact for change in probe.changes.items()}


def _recipe_to_probe(space: Space) -> Candidate:
    """Return the recipe that trains the most tensors among those with room, in the dtype that is quickest here."""
    floor = space.formula.floor_bytes
    is_faster_in_half = space.context.device.type.costs.is_faster_in_half

    def rank(recipe: Candidate) -> tuple[object, ...]:
        slowness = BYTES[recipe.dtype] if is_faster_in_half else not recipe.computes_in_fp32
        return recipe.change_rank()[0], slowness, recipe.change_rank(), recipe.attention != "sdpa"

    roomy = [recipe for recipe in space.recipes if floor(recipe) <= _ROOMY * space.context.budget_bytes]
    return min(roomy, key=rank) if roomy else min(space.recipes, key=floor)


def _split_to_probe(context: SearchContext, plain: Candidate) -> Candidate:
    workload = context.workload
    rows = workload.effective_batch
    micro_batch = workload.owner.check_shape(rows, workload.processes).micro_batch
    return plain.with_knobs(micro_batch=micro_batch, accumulation=rows // micro_batch)


def _changed(plain: Candidate, changes: dict[str, Value]) -> Candidate:
    return plain.changed(checkpoint_layers="all", offload=False, **changes)


def _changes_to_probe(space: Space, plain: Candidate) -> list[Change]:
    """Return each searched value that changes the plain step, and should leave its gradient as it is."""
    changes = []
    for knob in _PROBED:
        if not KNOBS[knob].shapes_gradient:
            continue
        for value in dict.fromkeys(getattr(recipe, knob) for recipe in space.recipes):
            changed = _changed(plain, {knob: value})
            if value is not None and changed != plain and changed.plain(space.context.workload) == plain:
                changes.append((knob, value))
    return changes


def _changes_from_plain(context: SearchContext, candidate: Candidate) -> dict[str, Value]:
    plain = candidate.plain(context.workload)
    changes = {}
    for name, value in candidate.knobs().items():
        knob = KNOBS[name]
        if knob.shapes_gradient and value != getattr(plain, name) and (knob.is_size or value != knob.stock):
            changes[name] = value
    return changes


def _with_splitting(context: SearchContext, splitting: str) -> SearchContext:
    return replace(context, workload=context.workload.with_splitting(splitting))
