"""Which gradient checks a search asks for, and what it rules out by them.

Before the trials, a *probe* checks each kind of change against the plain step. At the end, the winner is checked whole.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome, Trial
from autofit.searching.comparisons import Compare, Comparisons
from autofit.searching.refining.ways import is_required, must_regroup, must_share
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import Way
from autofit.spec.facts import SearchContext
from autofit.spec.fallbacks import CACHING, OFFLOAD, SPLIT, possible_fallbacks
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, SIZE_KNOBS, Candidate, Value
from autofit.spec.knobs.batch import own_accumulation_note
from autofit.spec.knobs.gradient_caching import group_sizes
from autofit.spec.knobs.precision import BYTES
from autofit.spec.knobs.request import Request
from autofit.spec.workload import Workload
from autofit.values import format_setting

Change = tuple[str, Value]
"""A knob and its value."""

_PROBED = [name for name in RECIPE_KNOBS if name not in EXTRA_KNOBS and not KNOBS[name].needs_reload]
"""The knobs that are probed. Any other costs a load or may never be tried, so only a winner pays for its check."""
_CACHING = "gradient_caching"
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
        self._split_cause = "as you asked"
        """Why a winner may have another split than the user's, although that is not known to be exact."""
        self.probes: list[GradientCheck] = []
        self.notes: list[str] = []
        self.ways: list[Way] = []
        """The kinds of dynamic batching that are exact."""
        self.why_not_more_ways = ""
        """Why the last kind of dynamic batching was ruled out."""

    @property
    def checks(self) -> list[GradientCheck]:
        """Every comparison so far, the winners' and the earlier runs' too."""
        return self._comparisons.made

    def narrow(
        self, request: Request, space: Space, ways: Sequence[Way] = (), like: Candidate | None = None
    ) -> tuple[Request, SearchContext]:
        """Probe each kind of change, and rule out those that are not exact.

        Only another split of the batch is ever allowed without being exact, and only if the user names it. The probes
        run on the weights that `like` loads, so that its trial can share them.
        """
        context = space.context
        workload = context.workload
        self._chosen |= {(knob, values[0]) for knob, values in request.named.items() if len(values) == 1}
        plain = (like or _recipe_to_probe(space)).plain(workload)
        changes = _changes_to_probe(space, plain)

        reason_to_keep = _reason_to_keep_the_split(request, workload)
        is_split_already = self._own_accumulation > 1 or (workload.processes > 1 and not workload.is_users_job)
        regroups = any(way.regroups for way in ways)
        may_split = not reason_to_keep and (regroups or space.choices["micro_batch"] != (workload.process_batch,))
        if (is_split_already or may_split) and not workload.trainer_kind.keeps_batches_whole:
            # One probe usually clears the split and checkpointing together. The chunked loss cannot come along:
            # it replaces the model's own, and so would hide how that one takes a split.
            alongside = next((change for change in changes if change[0] == "checkpointing"), None)
            if alongside and self._probe_split(context, plain, alongside=dict([alongside])).is_exact:
                changes.remove(alongside)
            else:
                context = self._settle_split(context, plain)

        if ways:
            self._probe_ways(request, context, plain, ways, may_regroup=not (reason_to_keep or self._inexact_split))
        if self._inexact_split and not (reason_to_keep or _names_split(request)):
            reason_to_keep = f"Another split of the batch {self._inexact_split.finding()}"
        if reason_to_keep:
            request = self._keeping_the_split(request, context, reason_to_keep)
        elif not _names_split(request):
            request = self._without_impossible_merges(request, context, plain)
        return request, self._without_inexact(context, plain, changes)

    def split_as_last_resort(self, asked: Request, narrowed: Request, space: Space) -> tuple[Request, SearchContext]:
        """Open the smaller micro-batches that were `asked` for, if only the user's code kept them out.

        The request comes back as it is unless a split passes the gradient check.
        """
        context = space.context
        workload = context.workload
        own_rows = workload.process_batch // self._own_accumulation
        smaller = tuple(rows for rows in asked.choices["micro_batch"] if int(rows) < own_rows)
        was_kept_for_code = workload.owner.users_code and not (_names_split(asked) or _names_caching(asked))
        if not (was_kept_for_code and smaller and workload.owner.keeps_loader and space.recipes):
            return narrowed, context
        if self._inexact_split is None:
            context = self._settle_split(context, _recipe_to_probe(space).plain(workload))
        if self._inexact_split:
            self.notes.append(f"Nothing fits at your split, and another one {self._inexact_split.finding()}.")
            return narrowed, context
        self._split_cause = "because nothing fits with your batch whole"
        self.notes.append(f"Nothing fits with {own_rows} rows at once, so smaller passes are tried.")
        choices = narrowed.choices | {"micro_batch": smaller, _CACHING: (False,)}
        return replace(narrowed, named=asked.named, choices=choices), context

    def of_winner(self, context: SearchContext, winner: Candidate) -> GradientCheck:
        """Check all of a candidate's changes together, as its confirmation begins."""
        has_own_ranks = context.workload.processes == 1 or context.workload.is_users_job
        is_own_split = has_own_ranks and winner.accumulation == self._own_accumulation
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
        has_other_passes = not is_own_split or winner.regroups
        if has_other_passes and not check.is_refused and (doubt := self._doubt_about_splitting(context)):
            check = check.model_copy(update={"is_exact": None, "accepted": doubt})
        return check

    def fallbacks_of(self, context: SearchContext, winner: Candidate) -> tuple[str, ...]:
        """Return the savings that leave the winner's gradient as it is, however far they go."""
        possible = possible_fallbacks(context, winner)
        if self._inexact_split:
            possible.pop(SPLIT, None)

        def are_exact(names: Sequence[str]) -> bool:
            knobs = {knob: value for name in names for knob, value in possible[name].items()}
            return self._is_as_exact(context, winner, winner.changed(**knobs))

        # At one row, gradient caching has nothing left to group. It also keeps what offloading would move.
        usual = list(possible)
        if CACHING in possible:
            needless = CACHING if SPLIT in possible else OFFLOAD
            usual = [name for name in possible if name != needless]
        if are_exact(usual):
            return tuple(usual)
        return tuple(name for name in possible if are_exact([name]))

    def still_holds(self, context: SearchContext, winner: Trial, fallbacks: Sequence[str]) -> bool:
        """Repeat the checks that a saved winner and its fallbacks have passed, and return whether they still do."""
        earlier = winner.gradient
        if earlier is None:
            return False
        if earlier.changes:
            batched = replace(context, dynamic_batching=winner.plan)
            keeps_split = "micro_batch" not in earlier.changes
            check = self._comparisons.check(batched, winner.candidate, earlier.changes, keeps_split=keeps_split)
            was_never_checked = check.is_exact is None and earlier.problem is not None
            if not (check.is_exact or was_never_checked):
                return False
        return not fallbacks or set(fallbacks) <= set(self.fallbacks_of(context, winner.fixed_split))

    def _is_as_exact(self, context: SearchContext, winner: Candidate, safer: Candidate) -> bool:
        if safer == winner:
            return True
        fixed = context.workload.owner.fixed_knobs
        safer = safer.changed(compile=fixed.get("compile", False), parallel=fixed.get("parallel"))
        changes = _changes_from_plain(context, safer)
        keeps_split = safer.micro_batch in (winner.micro_batch, context.workload.owner.kept_micro_batch)
        if not keeps_split:
            changes["micro_batch"] = safer.micro_batch
        return not changes or bool(self._comparisons.check(context, safer, changes, keeps_split=keeps_split).is_exact)

    def _doubt_about_splitting(self, context: SearchContext) -> str | None:
        """Say why a winner with another split than the user's is not called exact, or return None if it may be."""
        if self._inexact_split:
            is_measured = self._inexact_split.is_exact is False and self._inexact_split.difference
            verdict = "Not exact" if is_measured else "Not known to be exact"
            return f"{verdict}, {self._split_cause}: another split of the batch {self._inexact_split.finding()}."
        if code := context.workload.owner.users_code:
            return (
                f"Not known to be exact, {self._split_cause}: {code} is called on other batches than yours. "
                "One step's gradient was the same, but a later step's may not be."
            )
        return None

    def _plain_step_keeps_split(self, context: SearchContext, winner: Candidate, *, is_own_split: bool) -> bool:
        """Return whether the plain step splits its rows as the winner does, so that the split is not under test."""
        if winner.regroups:
            return False
        if self._inexact_split is not None:
            return True
        if context.workload.owner.keeps_loader or context.workload.is_users_job:  # The plain step is the user's own.
            return is_own_split
        return context.workload.processes == 1 and winner.accumulation == 1

    def _without_inexact(self, context: SearchContext, plain: Candidate, changes: list[Change]) -> SearchContext:
        """Probe the changes, and return the context with those that failed ruled out."""
        plain = self._at_own_split(context, plain)
        for (knob, value), check in self._probe_changes(context, plain, changes).items():
            if check.is_exact is False or (check.is_exact is None and self._needs_a_check(context, knob, value)):
                reason = f"{format_setting(knob, value)} {check.finding()}, so it is ruled out"
                self.notes.append(f"{reason}.")
                context = replace(context, inexact=(*context.inexact, (knob, value, reason)))
        return context

    def _at_own_split(self, context: SearchContext, plain: Candidate) -> Candidate:
        """A collator may take only as many rows at once as the user gives it."""
        rows = max(context.workload.process_batch // self._own_accumulation, 1)
        return plain.with_knobs(micro_batch=rows, accumulation=self._own_accumulation if self._inexact_split else 1)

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
        splitting = "inexact"
        can_weigh = workload.owner.can_weigh_by_labels and workload.trainer_kind.uses_model_loss
        if can_weigh and check.is_exact is False:
            corrected = _with_splitting(context, "corrected")
            weighed = self._probe_split(corrected, plain, alongside={})
            if weighed.is_exact:
                if self._own_accumulation > 1:
                    rows = workload.process_batch // self._own_accumulation
                    self.notes.append(own_accumulation_note(rows, self._own_accumulation))
                return corrected
            if weighed.difference is not None and weighed.difference < (check.difference or 0):
                check = weighed
                splitting = "approximate"
        self._inexact_split = check
        return _with_splitting(context, splitting)

    def _keeping_the_split(self, request: Request, context: SearchContext, reason: str) -> Request:
        """Pin the user's split, and search gradient caching in its place."""
        owner = context.workload.owner
        kept = self._own_accumulation
        rows = context.workload.process_batch // kept
        if not (_names_caching(request) or context.workload.trainer_kind.keeps_batches_whole):
            sentences = [f"{reason}, so the split stays {rows} x {kept}.", *owner.advice_on_splitting]
            if not (context.workload.trainer_kind.generates and owner.users_code):  # Those cannot be cut at all.
                sentences.append('micro_batch="any" accepts another.')
            self.notes.append(" ".join(sentences))
        choices = request.choices | {"micro_batch": (rows,)}
        # A config's framework has no gradient caching.
        if _CACHING not in request.named and owner.can_carry(KNOBS[_CACHING]) and request.origin is None:
            choices[_CACHING] = owner.caching_choices or (False, *group_sizes(rows))
        return replace(request, named=request.named | {"accumulation": (kept,)}, choices=choices)

    def _without_impossible_merges(self, request: Request, context: SearchContext, plain: Candidate) -> Request:
        """Leave out passes that are larger than the loader's micro-batch, unless its batches can be joined."""
        workload = context.workload
        own_rows = workload.owner.kept_micro_batch
        if own_rows is None or all(int(rows) <= own_rows for rows in request.choices["micro_batch"]):
            return request
        whole = plain.with_knobs(micro_batch=workload.process_batch, accumulation=1)
        if self._probe(context, whole, {"micro_batch": whole.micro_batch}, keeps_split=False).is_exact:
            return request
        sizes = tuple(rows for rows in request.choices["micro_batch"] if int(rows) <= own_rows)
        return replace(request, choices=request.choices | {"micro_batch": sizes or (own_rows,)})

    def _probe_split(self, context: SearchContext, plain: Candidate, alongside: dict[str, Value]) -> GradientCheck:
        split = _changed(_split_to_probe(context, plain), alongside)
        return self._probe(context, split, {"micro_batch": split.micro_batch} | alongside, keeps_split=False)

    def _probe_ways(
        self, request: Request, context: SearchContext, plain: Candidate, ways: Sequence[Way], *, may_regroup: bool
    ) -> None:
        """Keep each kind of dynamic batching that is exact, or else as much of it as is."""
        workload = context.workload
        if not may_regroup:
            is_padded = workload.has_several_sequences(workload.process_batch // self._own_accumulation)
            can_be_inside = is_padded and workload.owner.can_carry(KNOBS["batching"]) and not must_regroup(request)
            ways = [way._replace(regroups=False) for way in ways if way.batching == "flat" and can_be_inside]
            if not ways and (self._inexact_split or is_required(request)):
                self._rule_out_way("Dynamic batching is not used, as it would split the batch in other ways.")
        for way in ways:
            check = self._probe_way(context, plain, way)
            ruled_out = f"batching={way.batching}"
            if not check.is_exact and way.shares_prefixes:
                unshared = way._replace(shares_prefixes=False)
                if (alone := self._probe_way(context, plain, unshared)).is_exact:
                    ruled_out = "share_prefixes=true"
                    self.ways += [] if must_share(request) else [unshared]
                else:
                    check = alone
            if check.is_exact:
                self.ways.append(way)
            else:
                self._rule_out_way(f"{ruled_out} {check.finding()}, so it is ruled out.")

    def _rule_out_way(self, note: str) -> None:
        self.notes.append(note)
        self.why_not_more_ways = note

    def _probe_way(self, context: SearchContext, plain: Candidate, way: Way) -> GradientCheck:
        split = _split_to_probe(context, plain) if way.regroups else self._at_own_split(context, plain)
        changes: dict[str, Value] = {"batching": way.batching}
        if way.shares_prefixes:
            changes["share_prefixes"] = True
        candidate = split.with_knobs(**way.knobs(micro_tokens=context.workload.seq))
        return self._probe(context, candidate, changes, keeps_split=not way.regroups)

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
        workload = context.workload.of_probes()
        if workload.processes == 1:
            candidate = candidate.with_knobs(parallel=None)
        self.probes.append(
            self._comparisons.check(replace(context, workload=workload), candidate, changes, keeps_split=keeps_split)
        )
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


def _names_split(request: Request) -> bool:
    return "micro_batch" in request.named or "accumulation" in request.named


def _names_caching(request: Request) -> bool:
    return any(request.named.get(_CACHING, ()))


def _reason_to_keep_the_split(request: Request, workload: Workload) -> str | None:
    """Say why the user's split stays whatever the gradient check finds, or return None."""
    if _names_split(request):
        return None
    if _names_caching(request):
        return "Gradient caching keeps a batch whole"
    names_regrouping = "sorted" in request.named.get("batching", ()) or must_regroup(request)
    if workload.owner.users_code and not names_regrouping:
        return f"The step runs your own code ({workload.owner.users_code})"
    return None


def _cleared_by(probes: Sequence[GradientCheck]) -> set[Change]:
    return {change for probe in probes if probe.is_exact for change in probe.changes.items()}


def _recipe_to_probe(space: Space) -> Candidate:
    """Return the recipe that trains the most tensors among those with room, in the dtype that is quickest here."""
    floor = space.formula.floor_bytes
    is_faster_in_half = space.context.device.type.costs.is_faster_in_half

    def rank(recipe: Candidate) -> tuple[object, ...]:
        slowness = BYTES[recipe.dtype] if is_faster_in_half else not recipe.computes_in_fp32
        return recipe.change_rank().method, slowness, recipe.change_rank(), recipe.attention != "sdpa"

    roomy = [recipe for recipe in space.recipes if floor(recipe) <= _ROOMY * space.context.budget_bytes]
    return min(roomy, key=rank) if roomy else min(space.recipes, key=floor)


def _split_to_probe(context: SearchContext, plain: Candidate) -> Candidate:
    workload = context.workload.of_probes()
    micro_batch = workload.owner.check_shape(workload.effective_batch, workload.processes).micro_batch
    return plain.with_knobs(micro_batch=micro_batch, accumulation=workload.process_batch // micro_batch)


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
