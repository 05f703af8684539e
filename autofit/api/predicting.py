"""A plan's predictions, for every card and length. It needs torch, and so is imported only when no plan is cached."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

from autofit.api import plan_notes
from autofit.api.plan_cards import calibrated, planned_card
from autofit.api.plan_groundwork import Groundwork
from autofit.api.plan_offers import offers_for
from autofit.api.requests import asks_for_flash, on_this_machine, without_untraced_knobs
from autofit.devices.gpus import Gpu
from autofit.errors import BadInput
from autofit.predict.cards import device_like, family_of
from autofit.predict.planning.job import Job
from autofit.predict.planning.planner import Planner
from autofit.predict.trace import Untraceable
from autofit.probing.optimizers import learn_optimizers
from autofit.records.options import main_methods
from autofit.records.prediction import MEMORY_BAND
from autofit.records.queries import best_by_card, best_of_plan, each_method_on, has_room, need_of
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import CardCount, Diagnosis, Environment, Length, Remedy, Run
from autofit.records.trial import Breakdown, Trial
from autofit.report.terminal.progress import Progress
from autofit.searching.diagnosis import with_remedies
from autofit.searching.longest import CONFIG_STEP, LengthSearch, Longest, check_lengths, leanest_of, lengths_from
from autofit.searching.remedies import Change
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import METHODS, RECIPE_KNOBS, Candidate, Value
from autofit.spec.knobs.request import Request, request_for
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload

FRONTIER_POINTS = 3
"""How many smaller fits a plan for one card predicts for each method, below its best."""
MOST_CHANGES = 4
"""How many changes are traced when nothing fits."""
_ROUGH_STRIDE = 4
"""A rough search for the longest context tries one length in so many, which are then about 10% apart."""
_WORTH_A_TRACE = 1.15
"""A change is traced only if its estimate is within this many budgets."""
_ANY_BUDGET = 2**62
"""A space serves cards of every size, so it must leave nothing out for lack of memory."""
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")


class Predictor:
    """Predicts a request on any number of cards. What does not depend on that number is done once."""

    def __init__(self, settings: Settings) -> None:
        with Progress().working("tracing the model"):
            self._gpus, self._notes = calibrated(settings)
        self._groundwork = Groundwork()

    def run(self, request: Request, *, diagnoses: bool) -> Run:
        """Return the plan. With `diagnoses`, it says what would help the methods that do not fit."""
        if request.finds_longest:
            run = _at_the_longest(request, self._gpus)
        else:
            run = _Plan(request, self._gpus, self._groundwork).run(diagnoses=diagnoses)
        if request.longer:
            longer = [_Plan(each, self._gpus, Groundwork()).run(diagnoses=False) for each in request.longer]
            run = _compared([run, *longer])
        return run.model_copy(update={"notes": (*self._notes, *run.notes)})


def _compared(runs: Sequence[Run]) -> Run:
    """Return the run of the longest length that fits, with each card's best at every length."""
    lengths = []
    for run in runs:
        best = best_by_card(run.trials, run.prefer)
        row_tokens = run.workload.source_row_tokens
        for card in run.cards:
            length = Length(
                seq=run.workload.seq,
                row_tokens=row_tokens,
                card=card.name,
                best=best.get(card.name),
                by_method=each_method_on(card.name, run),
            )
            lengths.append(length)
    longest = next((run for run in reversed(runs) if run.best), runs[0])
    return longest.model_copy(update={"lengths": tuple(lengths), "elsewhere": longest.elsewhere or ()})


def _at_the_longest(request: Request, gpus: Sequence[Gpu]) -> Run:
    """Find each method's longest context on each card, and plan at the longest of those."""
    full_rows = dataclasses.replace(request, settings=request.settings.changed(data=None, eval_data=None))
    shortest = _Plan(full_rows, gpus, Groundwork())
    check_lengths(shortest.workload, request.settings)
    with Progress().working("looking for the longest context"):
        by_card = [shortest.longest_of_each_method(gpu, request.settings.seq) for gpu in shortest.families]
    # Of the methods that reach a card's longest, the last changes learning most, and is the leanest.
    lengths = [max(reversed(found), key=lambda length: (length.seq, bool(length.best))) for found in by_card]
    seq = max(length.seq for length in lengths)
    known_fits = {each.card: each.best.candidate for each in lengths if each.card and each.best and each.seq == seq}
    at_longest = request.at_length(seq)
    reaching = [each.method for found in by_card for each in found if each.method and each.best and each.seq == seq]
    if reaching and not (request.settings.data or request.origin):  # The other methods are known not to fit.
        space = list(shortest.families.values())[-1].space
        at_longest = _narrowed(at_longest, space, *dict.fromkeys(reaching))
    run = _Plan(at_longest, gpus, Groundwork()).run(known_fits, diagnoses=not known_fits)
    return run.model_copy(
        update={
            "lengths": tuple(length.model_copy(update={"method": None}) for length in lengths),
            "longest_by_method": tuple(_as_planned(length, run) for found in by_card for length in found),
            "finds_longest": True,
            "elsewhere": run.elsewhere or (),
        }
    )


def _as_planned(length: Length, run: Run) -> Length:
    """Give a longest context the plan's own fit, if it has one at that length. That offloads only where it must."""
    if length.card and length.best and length.seq == run.workload.seq and not run.workload.data:
        for trial in each_method_on(length.card, run):
            if trial.candidate.method == length.method and has_room(trial):
                return length.model_copy(update={"best": trial})
    return length


def _narrowed(request: Request, space: Space, *methods: str) -> Request:
    """Return the request for some methods of its space, less the named knobs that only the others have."""
    recipes = [recipe for recipe in space.workable if recipe.method in methods]
    unused = [knob for knob in RECIPE_KNOBS if all(getattr(recipe, knob) is None for recipe in recipes)]
    named = {knob: values for knob, values in request.named.items() if knob not in unused}
    return dataclasses.replace(request, named=named, choices=request.choices | {"method": methods})


class _Family(NamedTuple):
    """What the cards that run the same kernels share."""

    request: Request
    """The user's request, as it is settled for such a card."""
    space: Space


class _Plan:
    """The predictions for every card, at one length."""

    def __init__(self, request: Request, gpus: Sequence[Gpu], groundwork: Groundwork) -> None:
        settings = request.settings
        self._request = request
        self._groundwork = groundwork
        self._cards = {gpu: planned_card(gpu, settings) for gpu in gpus}
        self.workload, self._model, self._notes, self._inputs = groundwork.probed(settings)
        self._full_rows = self.workload.at_its_longest().model_copy(update={"data": None})
        self._tracer = groundwork.tracer(self._full_rows)
        self._tracer_at = functools.cache(self._tracer.at_length)
        self._left_out: list[str] = []
        self._planners: dict[Space, Planner] = {}
        self._length_searches: dict[tuple[Space, str | None], LengthSearch] = {}
        self.families = self._families()
        """Each card that can run the request, from the smallest, with its family."""

    def _families(self) -> dict[Gpu, _Family]:
        families: dict[Gpu, _Family] = {}
        refusals = []
        for family in dict.fromkeys(map(family_of, self._cards)):
            alike = [gpu for gpu in self._cards if family_of(gpu) == family]
            try:
                families |= dict.fromkeys(alike, self._family_like(alike[-1]))
            except BadInput as error:
                refusals.append(error)
                self._left_out.append(f"{', '.join(gpu.name for gpu in alike)}: {error}")
        if not families:
            raise refusals[-1]
        return {gpu: families[gpu] for gpu in self._cards if gpu in families}

    def _family_like(self, gpu: Gpu) -> _Family:
        # The flash-attn package may not be on the machine that trains, so it counts only when it is asked for.
        packages = {"flash-attn"} if asks_for_flash(self._request) else set()
        device = device_like(gpu, frozenset(packages))
        settled = without_untraced_knobs(on_this_machine(self._request, self._model, device))
        learned = learn_optimizers(self._model.optimizers_to_learn(settled.optimizers))
        context = SearchContext(
            workload=self._full_rows,
            model=self._model.with_optimizers(learned),
            device=device,
            budget_bytes=_ANY_BUDGET,
            allow_spill=self._request.settings.allow_spill,
        )
        return _Family(settled, Space(settled, context))

    def run(self, known_fits: Mapping[str, Candidate] = {}, *, diagnoses: bool = True) -> Run:
        """Predict every card. `known_fits` holds a candidate for each card on which one is already known to fit."""
        settings = self._request.settings
        lower_points = FRONTIER_POINTS if len(self._cards) == 1 else 0
        with Progress().working("tracing the model"):
            trials = []
            for gpu in self.families:
                trials += self._trials_on(gpu, known_fits.get(gpu.name), lower_points)
            notes = [*self._notes, *self._notes_of_the_config(), *plan_notes.limits_of_the_trace(self.workload)]
            best = best_of_plan(trials, settings.prefer)
            gpu = self._card_to_report(best)
            diagnosis = self._diagnosis(gpu, trials) if diagnoses and not best else None
            elsewhere = self._elsewhere(trials) if diagnoses else None
        settled, space = self.families[gpu]
        if best and self._inputs.sample:
            on_data = Space(settled, dataclasses.replace(space.context, workload=self.workload.at_its_longest()))
            notes += plan_notes.on_dynamic_batching(settled, on_data, self._inputs.sample, best)
        return Run(
            evidence="predicted",
            complete=True,
            budget_bytes=self._cards[gpu].budget_bytes,
            workload=self.workload,
            environment=Environment(device="cuda", versions={name: metadata.version(name) for name in _LIBRARIES}),
            best=best,
            trials=tuple(trials),
            allow_spill=settings.allow_spill,
            prefer=settings.prefer,
            choices=space.choices,
            cards=tuple(self._cards.values()),
            layers=space.layers,
            left_out=tuple(dict.fromkeys(self._left_out)),
            notes=tuple(notes),
            diagnosis=diagnosis,
            elsewhere=elsewhere,
        )

    def _card_to_report(self, best: Trial | None) -> Gpu:
        """Return the card of the best prediction or, if nothing fits, the largest."""
        if best is None:
            return list(self.families)[-1]
        return next(gpu for gpu in self.families if gpu.name == card_of(best))

    def _planner_for(self, gpu: Gpu) -> Planner:
        settled, space = self.families[gpu]
        if space not in self._planners:
            planner = Planner(Job(self._tracer, space, self.workload.data), gpu, settled.settings.prefer)
            self._planners[space] = planner
            self._left_out += [*planner.left_out, *plan_notes.methods_ruled_out(space)]
        return self._planners[space]

    def _trials_on(self, gpu: Gpu, known_fit: Candidate | None, lower_points: int) -> list[Trial]:
        planner = self._planner_for(gpu)
        budget = self._cards[gpu].budget_bytes
        trials = list(planner.trials(gpu, budget, lower_points))
        if known_fit and not any(map(is_sure_fit, trials)):
            trials = [trial for trial in trials if trial.candidate.method != known_fit.method]
            trials.append(planner.predict(known_fit, gpu, budget))
        return [plan_notes.with_uncertainty(trial, self.workload) for trial in trials]

    def _elsewhere(self, trials: Sequence[Trial]) -> tuple[CardCount, ...]:
        """Return the other cards, and numbers of cards, for each method that fits on none of these."""
        largest = list(self.families)[-1]
        on_largest = [trial for trial in trials if card_of(trial) == largest.name]
        fitting = {trial.candidate.method for trial in trials if trial.fits}
        offers = []
        for method in main_methods(list(dict.fromkeys(trial.candidate.method for trial in on_largest))):
            if method not in fitting:
                misfit = min((trial for trial in on_largest if trial.candidate.method == method), key=need_of)
                fits_on = functools.partial(self._fits_of, method, self.families[largest].space)
                offers += offers_for(misfit, largest, self._request.settings, fits_on)
        return tuple(offers)

    def _fits_of(self, method: str, space: Space, gpus: Sequence[Gpu], processes: int) -> list[Trial]:
        """Return one method's best fit on so many of each card, up to the first that has room."""
        request = _narrowed(self._request, space, method)
        fits = []
        # A refusal means that the method cannot be sharded, or that a pinned knob does not run there.
        with contextlib.suppress(BadInput, Untraceable):
            if processes != request.settings.processes:
                if request.origin:  # A file's batch would grow with the cards.
                    return []
                named = {"parallel": ("fsdp",), **request.named, "method": (method,)}
                request = request_for(request.settings.changed(processes=processes), named)
            plan = _Plan(request, gpus, self._groundwork)
            for gpu in plan.families:
                trials = plan._trials_on(gpu, known_fit=None, lower_points=0)
                of_method = [trial for trial in trials if trial.candidate.method == method]
                if best := best_of_plan(of_method, request.settings.prefer):
                    fits.append(best)
                    if has_room(best):
                        break
        return fits

    def _notes_of_the_config(self) -> list[str]:
        """Return what reading the user's config noted on each card, and where its own settings would fit."""
        cards_by_note: dict[str, list[str]] = {}
        own_trials = []
        for gpu, (settled, _) in self.families.items():
            if settled.origin:
                for note in settled.origin.notes:
                    cards_by_note.setdefault(note, []).append(gpu.name)
            if settled.own is not None and _is_traced(settled.own):
                own = settled.own
                if self.workload.trainer_kind.generates:  # By itself, TRL never generates in pieces.
                    own = own.with_knobs(generation_batch=self.workload.completions_made_together)
                trial = self._planner_for(gpu).predict(own, gpu, self._cards[gpu].budget_bytes)
                own_trials.append(plan_notes.with_uncertainty(trial, self.workload))
        notes = []
        for note, cards in cards_by_note.items():
            is_of_every_card = len(cards) == len(self.families)
            notes.append(note if is_of_every_card else f"{', '.join(cards)}: {note}")
        return notes + plan_notes.on_own_settings(own_trials)

    def longest_of_each_method(self, gpu: Gpu, shortest: int) -> list[Length]:
        space = self.families[gpu].space
        methods = main_methods([method for method in METHODS if method in space.methods])
        lengths = []
        for method in methods:
            found = Longest(seq=shortest, fit=None, too_long=shortest)
            if min(map(space.formula.floor_bytes, space.recipes_of(method))) < self._cards[gpu].budget_bytes:
                # The last is the leanest, and its length is the result's.
                found = self.longest_on(gpu, shortest, method=method, is_rough=method != methods[-1])
            lengths.append(found.as_record(gpu.name).model_copy(update={"method": method}))
        return lengths

    def longest_on(
        self, gpu: Gpu, shortest: int, limit: int | None = None, *, method: str | None = None, is_rough: bool = False
    ) -> Longest:
        """Return the longest context of one method, or else of the leanest."""
        settled, space = self.families[gpu]
        budget = self._cards[gpu].budget_bytes
        if (space, method) not in self._length_searches:
            request = _narrowed(settled, space, method) if method else settled
            self._length_searches[space, method] = LengthSearch(request, space.context, allows=_is_traced)

        def predict(at_length: Space, candidate: Candidate) -> Trial:
            tracer = self._tracer_at(at_length.context.workload.seq)
            return Job(tracer, at_length).predict(candidate, gpu, budget)

        lengths = lengths_from(shortest, limit or self._model.max_seq)
        if is_rough:  # Counted from the model's limit, so that the limit is among them.
            lengths = sorted({shortest, *lengths[::-_ROUGH_STRIDE]})
        sure_budget = int(budget / (1 + MEMORY_BAND))
        found = self._length_searches[space, method].find(lengths, sure_budget, predict)
        if found.fit is None:
            return found
        return found._replace(fit=plan_notes.with_uncertainty(found.fit, self.workload))

    def _diagnosis(self, gpu: Gpu, trials: Sequence[Trial]) -> Diagnosis:
        settled, space = self.families[gpu]
        budget = self._cards[gpu].budget_bytes
        closest = min((trial for trial in trials if card_of(trial) == gpu.name), key=need_of)
        shortfall = Diagnosis(
            knobs=closest.knobs,
            phase=closest.phase or "",
            evidence="predicted",
            needed_bytes=need_of(closest),
            shortfall_bytes=need_of(closest) - budget,
            breakdown=closest.breakdown or Breakdown(),
        )
        judge = _TracingJudge(
            job=Job(self._tracer, space),
            workload=self.workload,
            gpu=gpu,
            budget_bytes=budget,
            longest_on=self.longest_on,
        )
        return with_remedies(shortfall, settled, dataclasses.replace(space.context, budget_bytes=budget), judge)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TracingJudge:
    """Judges the changes for a diagnosis by tracing them."""

    job: Job
    workload: Workload
    """The plan's own, with its data. The job's has full rows."""
    gpu: Gpu
    budget_bytes: int
    longest_on: Callable[[Gpu, int, int], Longest]

    def can_judge(self, candidate: Candidate) -> bool:
        return _is_traced(candidate)

    def first_that_fits(self, changes: Iterable[Change]) -> Remedy | None:
        hopeful = (change for change in changes if change.estimated_bytes <= _WORTH_A_TRACE * self.budget_bytes)
        for change in itertools.islice(hopeful, MOST_CHANGES):
            trial = self.job.predict(change.candidate, self.gpu, self.budget_bytes)
            if is_sure_fit(trial):
                return self._remedy(change.settings, trial)
        return None

    def shorter_rows_that_fit(self, closest: Candidate) -> Remedy | None:
        space = self.job.space
        seq = space.context.workload.seq
        if space.context.workload.trainer_kind.generates:  # Only the user knows whether the prompts may be shorter.
            return None
        has_images = bool(space.context.model.pixel_bytes)
        if seq <= CONFIG_STEP or has_images or space.formula.floor_bytes(leanest_of(space)) >= self.budget_bytes:
            return None
        next_shorter = (seq - 1) // CONFIG_STEP * CONFIG_STEP
        longest = self.longest_on(self.gpu, CONFIG_STEP, next_shorter)
        return self._remedy({"seq": longest.seq}, longest.fit) if longest.fit else None

    def as_remedy(self, change: Change) -> Remedy:
        return self._remedy(change.settings, self.job.predict(change.candidate, self.gpu, self.budget_bytes))

    def _remedy(self, settings: dict[str, Value], trial: Trial) -> Remedy:
        is_sure = is_sure_fit(plan_notes.with_uncertainty(trial, self.workload))
        return Remedy(settings=settings, evidence="predicted", peak_bytes=need_of(trial), is_uncertain=not is_sure)


def _is_traced(candidate: Candidate) -> bool:
    return all(option.is_traced for option in candidate.options())
