"""Asking for the gradient check: of each kind of change before a search, and of the winner at its end."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, SIZE_KNOBS, Candidate, Value
from autofit.spec.knobs.precision import BYTES
from autofit.spec.knobs.request import Request
from autofit.values import format_setting

Compare = Callable[[SearchContext, Candidate], Trial]
Change = tuple[str, Value]
"""A knob and its value."""

_PROBED = [name for name in RECIPE_KNOBS if name not in EXTRA_KNOBS and not KNOBS[name].needs_reload]
"""The others cost a load or a worker, or may never be tried, so only a winner that has them pays for their check."""
_ROOMY = 0.8


class Exactness:
    def __init__(
        self,
        compare: Compare,
        own: Candidate | None,
        earlier: Sequence[GradientCheck] = (),
        on_check: Callable[[], object] = lambda: None,
    ) -> None:
        """`earlier` are the `checks` of an earlier run in the same folder. `on_check` is called after each new one."""
        self._checks = _Checks(compare, earlier, on_check)
        self._own_accumulation = own.accumulation if own else 1
        self._chosen: set[Change] = set(own.knobs().items()) if own else set()
        """What the user has or names. It needs no check to be allowed."""
        self._inexact_split: GradientCheck | None = None
        self.probes: list[GradientCheck] = []
        self.notes: list[str] = []
        self.batchings: list[str] = []
        """The kinds of dynamic batching that are exact."""

    @property
    def checks(self) -> list[GradientCheck]:
        """Every comparison so far, the winners' and the earlier runs' too."""
        return self._checks.made

    def narrow(
        self, request: Request, space: Space, batchings: Sequence[str] = (), like: Candidate | None = None
    ) -> tuple[Request, SearchContext]:
        """Rules out what is not exact. Only another split is ever allowed, and only if the user names it.

        The probes run on the weights that `like` loads, so that its trial can share them.
        """
        context, workload, kept = space.context, space.context.workload, self._own_accumulation
        self._chosen |= {(knob, values[0]) for knob, values in request.named.items() if len(values) == 1}
        plain = (like or _recipe_to_probe(space)).plain(workload).with_knobs(parallel=None)
        changes = _changes_to_probe(space, plain)

        may_split = max(kept, workload.processes) > 1 or space.choices["micro_batch"] != (workload.process_batch,)
        if may_split or batchings:
            # Not the chunked loss: it replaces the model's own, and so would hide how that one takes a split.
            alongside = next((change for change in changes if change[0] == "checkpointing"), None)
            if alongside and self._probe_split(context, plain, dict([alongside])).is_exact:
                changes.remove(alongside)
            else:
                context = self._settle_split(context, plain)
        self._probe_batchings(context, plain, batchings)
        if self._inexact_split and not {"micro_batch", "accumulation"} & request.named.keys():
            request = self._keeping_the_split(request, context, self._inexact_split)

        # A collator may take only as many rows at once as the user gives it.
        rows, accumulation = max(workload.effective_batch // kept, 1), kept if self._inexact_split else 1
        plain = plain.with_knobs(micro_batch=rows, accumulation=accumulation)
        for (knob, value), check in self._probe_changes(context, plain, changes).items():
            if check.is_exact is False or (check.is_exact is None and self._needs_a_check(context, knob, value)):
                reason = f"{format_setting(knob, value)} {check.finding()}, so it is ruled out"
                self.notes.append(f"{reason}.")
                context = replace(context, inexact=(*context.inexact, (knob, value, reason)))
        return request, context

    def of_winner(self, context: SearchContext, winner: Candidate) -> GradientCheck:
        is_alone = context.workload.processes == 1
        is_own_split = is_alone and winner.accumulation == self._own_accumulation
        # The correction is not installed where the user's own split stays.
        stays_uncorrected = is_own_split and context.workload.owner.splitting == "corrected"
        keeps_split = (is_alone and winner.accumulation == 1) or stays_uncorrected or self._inexact_split is not None
        keeps_split = keeps_split and winner.batching == "fixed"
        changes = _changes_from_plain(context, winner)
        if not keeps_split:
            changes["micro_batch"] = winner.micro_batch

        check = GradientCheck(is_exact=True)  # With no changes, it is the plain step.
        if changes:
            check = self._checks.of(context, winner, changes, keeps_split=keeps_split)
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

    def _needs_a_check(self, context: SearchContext, knob: str, value: Value) -> bool:
        """Whether a change is made only once a check has cleared it, because it depends on the user's code.

        torch's own non-reentrant checkpointing does not, nor does the number of layers that it covers.
        """
        if not context.workload.runs_users_code or (knob, value) in self._chosen:
            return False
        return bool(KNOBS[knob].options) and not KNOBS[knob].is_size and value != "non-reentrant"

    def _settle_split(self, context: SearchContext, plain: Candidate) -> SearchContext:
        workload = context.workload
        check = self._probe_split(context, plain, {})
        # The libraries' own code is known to split soundly, so there only a measured difference counts against it.
        if check.is_exact or (check.is_exact is None and not workload.runs_users_code):
            return context
        if check.is_exact is False and workload.trainer_kind.uses_model_loss:
            for splitting in workload.owner.splittings_to_try:
                corrected = _with_splitting(context, splitting)
                if self._probe_split(corrected, plain, {}).is_exact:
                    if self._own_accumulation > 1:
                        self.notes.append(
                            "Your own accumulation does not give the whole batch's gradient. Any other does."
                        )
                    return corrected
        self._inexact_split = check
        return _with_splitting(context, "inexact")

    def _keeping_the_split(self, request: Request, context: SearchContext, check: GradientCheck) -> Request:
        kept = self._own_accumulation
        rows = context.workload.process_batch // kept
        sentences = [f"Another split of the batch {check.finding()}, so it stays {rows} x {kept}."]
        sentences += context.workload.owner.advice_on_splitting
        sentences.append('micro_batch="any" accepts the change.')
        self.notes.append(" ".join(sentences))
        named, choices = request.named | {"accumulation": (kept,)}, request.choices | {"micro_batch": (rows,)}
        return replace(request, named=named, choices=choices)

    def _probe_split(self, context: SearchContext, plain: Candidate, alongside: dict[str, Value]) -> GradientCheck:
        split = _changed(_split_to_probe(context, plain), alongside)
        return self._probe(context, split, {"micro_batch": split.micro_batch} | alongside, keeps_split=False)

    def _probe_batchings(self, context: SearchContext, plain: Candidate, batchings: Sequence[str]) -> None:
        if batchings and self._inexact_split:
            self.notes.append("Dynamic batching is not used, as it would split the batch in other ways.")
            return
        for batching in batchings:
            planned = _split_to_probe(context, plain).with_knobs(batching=batching, micro_tokens=context.workload.seq)
            if (check := self._probe(context, planned, {"batching": batching}, keeps_split=False)).is_exact:
                self.batchings.append(batching)
            else:
                self.notes.append(f"batching={batching} {check.finding()}, so it is ruled out.")

    def _probe_changes(
        self, context: SearchContext, plain: Candidate, changes: list[Change]
    ) -> dict[Change, GradientCheck]:
        """One value of each knob together, and each by itself only if they then differ."""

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
        self.probes.append(self._checks.of(alone, candidate, changes, keeps_split=keeps_split))
        return self.probes[-1]


class _Checks:
    """Runs each comparison once. `made` holds them all, with those of the folder's earlier runs."""

    def __init__(self, compare: Compare, earlier: Sequence[GradientCheck], on_check: Callable[[], object]) -> None:
        self._compare, self._on_check = compare, on_check
        self._not_in_fp32: set[tuple[object, ...]] = set()
        self.made = [check for check in earlier if check.fingerprint]

    def of(
        self, context: SearchContext, candidate: Candidate, changes: dict[str, Value], *, keeps_split: bool
    ) -> GradientCheck:
        # Some of the knobs that play no part would cost a worker.
        idle = {name: knob.stock for name, knob in KNOBS.items() if not knob.shapes_gradient}
        context, candidate = replace(context, keeps_split=keeps_split), candidate.with_knobs(**idle)
        fingerprint = _fingerprint(context, candidate)
        for check in self.made:
            if check.fingerprint == fingerprint:
                return check.model_copy(update={"changes": changes})

        trials = self._attempts(context, candidate)
        facts = {
            "changes": changes,
            "seconds": sum(trial.seconds for trial in trials),
            "fingerprint": None if trials[-1].worker_lost else fingerprint,  # That is no verdict.
        }
        check = _verdict(trials[-1]).model_copy(update=facts)
        self.made.append(check)
        self._on_check()
        return check

    def _attempts(self, context: SearchContext, candidate: Candidate) -> list[Trial]:
        """A user's code may insist on half precision, and a step in fp32 takes more memory."""
        in_own_precision = replace(context, own_precision=True)
        if candidate.loading in self._not_in_fp32:
            return [self._compare(in_own_precision, candidate)]
        first = self._compare(context, candidate)
        is_the_same_step = candidate.computes_in_fp32 and not context.workload.runs_users_code
        if first.gradient or first.phase == "load" or first.outcome is Outcome.UNSUPPORTED or is_the_same_step:
            return [first]
        if first.phase == "plain step" and not first.worker_lost:
            self._not_in_fp32.add(candidate.loading)
        return [first, self._compare(in_own_precision, candidate)]


def _verdict(trial: Trial) -> GradientCheck:
    if trial.gradient:
        return trial.gradient
    is_broken = trial.phase == "comparison" and trial.outcome in (Outcome.CRASHED, Outcome.UNSUPPORTED)
    if is_broken and not trial.worker_lost:
        return GradientCheck(is_exact=False, problem=trial.reason)
    return GradientCheck(problem=trial.reason)


def _fingerprint(context: SearchContext, candidate: Candidate) -> str:
    """What can differ between two checks in one folder. A folder holds one workload, on one kind of machine."""
    plan = context.dynamic_batching
    facts = {
        "knobs": candidate.knobs(),
        "keeps_split": context.keeps_split,
        "processes": context.workload.processes,
        "splitting": context.workload.owner.splitting,
        "depths": (plan.budgets[0][0], plan.safest_depth) if plan else None,
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def inexact_trial(winner: Candidate, check: GradientCheck, probes: Sequence[GradientCheck]) -> Trial:
    """A failed confirmation. The blame goes to the changes that no probe had cleared, or else to all together."""
    cleared = _cleared_by(probes)
    unprobed = {
        knob: value for knob, value in check.changes.items() if (knob, value) not in cleared and knob not in SIZE_KNOBS
    }
    blamed = check.withheld or unprobed or {"method": winner.method} | check.changes
    reason = f"{' '.join(itertools.starmap(format_setting, blamed.items()))} {check.finding()}"
    about = {"kind": "confirmation", "outcome": "unsupported", "phase": "comparison", "reason": reason}
    return Trial.model_validate({"knobs": winner.knobs(), "gradient": check, "inexact": blamed, **about})


def _cleared_by(probes: Sequence[GradientCheck]) -> set[Change]:
    return {change for probe in probes if probe.is_exact for change in probe.changes.items()}


def _recipe_to_probe(space: Space) -> Candidate:
    """The one that trains the most tensors among those with room to load, in the dtype that is quickest here."""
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
    changes = []
    for knob in (name for name in _PROBED if KNOBS[name].shapes_gradient):
        for value in dict.fromkeys(getattr(recipe, knob) for recipe in space.recipes):
            changed = _changed(plain, {knob: value})
            if value is not None and changed != plain and changed.plain(space.context.workload) == plain:
                changes.append((knob, value))
    return changes


def _changes_from_plain(context: SearchContext, candidate: Candidate) -> dict[str, Value]:
    plain, changes = candidate.plain(context.workload), {}
    for name, value in candidate.knobs().items():
        knob = KNOBS[name]
        if knob.shapes_gradient and value != getattr(plain, name) and (knob.is_size or value != knob.stock):
            changes[name] = value
    return changes


def _with_splitting(context: SearchContext, splitting: str) -> SearchContext:
    return replace(context, workload=context.workload.with_splitting(splitting))
