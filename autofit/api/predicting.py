"""A plan's predictions, for every card and length. It needs torch, and so is imported only when no plan is cached."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from importlib import metadata

from autofit.api import plan_notes
from autofit.api.plan_cards import calibrated, planned_card
from autofit.api.requests import asks_for_flash, on_this_machine, without_untraced_knobs
from autofit.api.scanning import with_data
from autofit.devices.gpus import Gpu
from autofit.errors import BadInput
from autofit.predict.cards import device_like, family_of
from autofit.predict.planning.job import Job
from autofit.predict.planning.planner import Planner
from autofit.predict.tracing.tracer import Tracer, isolated
from autofit.probing.probe import probe_model
from autofit.records.prediction import MEMORY_BAND
from autofit.records.queries import best_by_card, best_of_plan
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.run import Diagnosis, Environment, Length, Remedy, Run
from autofit.records.trial import Breakdown, Trial
from autofit.report.accounts.plan_tables import need_of
from autofit.report.terminal.progress import Progress
from autofit.searching.diagnosis import Change, most_saving, other_knobs
from autofit.searching.longest import (
    CONFIG_STEP,
    Longest,
    at_length,
    check_lengths,
    leanest_of,
    lengths_from,
    longest_fit,
    narrowed,
)
from autofit.searching.space import Space
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate, Value
from autofit.spec.knobs.request import Request
from autofit.spec.settings import resolve_workload

FRONTIER_POINTS = 3
"""For each method, below its best fit, in a plan for one card."""
MOST_CHANGES = 4
"""That are traced when nothing fits."""


def predict_run(request: Request) -> Run:
    with Progress().working("tracing the model"):
        gpus, notes = calibrated(request.settings)
    if request.finds_longest:
        run = _at_the_longest(request, gpus)
    else:
        run = _compared([_Plan(each, gpus).run(explains=each is request) for each in (request, *request.longer)])
    return run.model_copy(update={"notes": (*notes, *run.notes)})


def _compared(runs: Sequence[Run]) -> Run:
    """That of the longest length that fits."""
    lengths = tuple(
        Length(
            seq=run.workload.seq,
            row_tokens=run.workload.source_row_tokens,
            card=card.name,
            best=best_by_card(run.trials, run.prefer).get(card.name),
        )
        for run in runs
        for card in run.cards
    )
    chosen = next((run for run in reversed(runs) if run.best), runs[0])
    return chosen.model_copy(update={"lengths": lengths}) if len(runs) > 1 else chosen


def _at_the_longest(request: Request, gpus: Sequence[Gpu]) -> Run:
    full_rows = dataclasses.replace(request, settings=request.settings.changed(data=None, eval_data=None))
    shortest = _Plan(full_rows, gpus)
    check_lengths(shortest.workload, request.settings)
    with Progress().working("looking for the longest context"):
        found = {gpu.name: shortest.longest_on(gpu, request.settings.seq) for gpu in shortest.spaces}
    seq = max(each.seq for each in found.values())
    known = {name: each.fit.candidate for name, each in found.items() if each.fit and each.seq == seq}
    run = _Plan(request.at_length(seq), gpus).run(known)
    lengths = (Length(seq=each.seq, card=name, best=each.fit, too_long=each.too_long) for name, each in found.items())
    return run.model_copy(update={"lengths": tuple(lengths), "finds_longest": True})


class _Plan:
    """At one length."""

    def __init__(self, request: Request, gpus: Sequence[Gpu]) -> None:
        self._request, settings = request, request.settings
        self._cards = {gpu: planned_card(gpu, settings) for gpu in gpus}
        with Progress().working("tracing the model"), isolated():
            workload, self._model, self._notes = probe_model(resolve_workload(settings))
        with isolated():
            self.workload, self._inputs = with_data(workload, settings)
        self._full_rows = self.workload.at_its_longest().model_copy(update={"data": None})
        self._tracer = Tracer(self._full_rows.of_one_process())
        self._tracer_at = functools.cache(self._tracer.at_length)
        self._left_out: list[str] = []
        self._narrowed: dict[Space, tuple[Request, Candidate]] = {}
        self.spaces = self._spaces()

    def _spaces(self) -> dict[Gpu, tuple[Request, Space]]:
        """Cards of one family share theirs. One that cannot run the request has none."""
        spaces: dict[Gpu, tuple[Request, Space]] = {}
        refusals = []
        for family in dict.fromkeys(map(family_of, self._cards)):
            alike = [gpu for gpu in self._cards if family_of(gpu) == family]
            # The flash-attn package may not be on the machine that trains, so it counts only when it is asked for.
            device = device_like(alike[-1], frozenset({"flash-attn"} if asks_for_flash(self._request) else ()))
            facts = {"workload": self._full_rows, "model": self._model, "device": device}
            context = SearchContext(**facts, budget_bytes=2**62, allow_spill=self._request.settings.allow_spill)  # type: ignore[arg-type]
            try:
                settled = without_untraced_knobs(on_this_machine(self._request, self._model, device))
                spaces |= dict.fromkeys(alike, (settled, Space(settled, context)))
            except BadInput as error:
                refusals.append(error)
                self._left_out.append(f"{', '.join(gpu.name for gpu in alike)}: {error}")
        if not spaces:
            raise refusals[-1]
        return {gpu: spaces[gpu] for gpu in self._cards if gpu in spaces}

    def run(self, known_fits: Mapping[str, Candidate] = {}, explains: bool = True) -> Run:
        """`explains` says whether to look for a change that would fit, if nothing does."""
        settings = self._request.settings
        with Progress().working("tracing the model"):
            trials, notes = self._trials(known_fits)
            best = best_of_plan(trials, settings.prefer)
            home = next((gpu for gpu in self.spaces if best and gpu.name == card_of(best)), list(self.spaces)[-1])
            diagnosis = self._diagnosis(home, trials) if explains and not best else None
        settled, space = self.spaces[home]
        notes = [*self._notes, *notes, *plan_notes.limits_of_the_trace(self.workload)]
        if best and self._inputs.sample:
            on_data = Space(settled, dataclasses.replace(space.context, workload=self.workload.at_its_longest()))
            notes += plan_notes.on_dynamic_batching(settled, on_data, self._inputs.sample, best)
        versions = {name: metadata.version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")}
        return Run(
            evidence="predicted",
            complete=True,
            budget_bytes=self._cards[home].budget_bytes,
            workload=self.workload,
            environment=Environment(device="cuda", versions=versions),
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
        )

    def _trials(self, known_fits: Mapping[str, Candidate]) -> tuple[list[Trial], list[str]]:
        trials: list[Trial] = []
        own_trials: list[Trial] = []
        planners: dict[Space, Planner] = {}
        notes: dict[str, list[str]] = {}
        for gpu, (settled, space) in self.spaces.items():
            if space not in planners:
                planners[space] = Planner(Job(self._tracer, space, self.workload.data), gpu, settled.settings.prefer)
                self._left_out += [*planners[space].left_out, *plan_notes.methods_ruled_out(space)]
            planner, budget = planners[space], self._cards[gpu].budget_bytes
            found = list(planner.trials(gpu, budget, FRONTIER_POINTS if len(self._cards) == 1 else 0))
            if (known := known_fits.get(gpu.name)) and not any(map(is_sure_fit, found)):
                found = [trial for trial in found if trial.candidate.method != known.method]
                found.append(planner.predict(known, gpu, budget))
            trials += found
            if settled.own is not None and _is_traced(settled.own):
                own_trials.append(planner.predict(settled.own, gpu, budget))
            for note in settled.origin.notes if settled.origin else ():
                notes.setdefault(note, []).append(gpu.name)
        remarks = [n if len(names) == len(self.spaces) else f"{', '.join(names)}: {n}" for n, names in notes.items()]
        remarks += plan_notes.on_own_settings([plan_notes.with_uncertainty(t, self.workload) for t in own_trials])
        return [plan_notes.with_uncertainty(trial, self.workload) for trial in trials], remarks

    def longest_on(self, gpu: Gpu, shortest: int, limit: int | None = None) -> Longest:
        (settled, space), budget = self.spaces[gpu], self._cards[gpu].budget_bytes

        if space not in self._narrowed:
            self._narrowed[space] = narrowed(settled, space.context, _is_traced)
        request, lean = self._narrowed[space]

        def attempt(seq: int) -> Trial:
            longer = Space(request, at_length(space.context, seq))
            return Job(self._tracer_at(seq), longer).predict(leanest_of(longer, _is_traced), gpu, budget)

        surely = dataclasses.replace(space.context, budget_bytes=int(budget / (1 + MEMORY_BAND)))
        lengths = lengths_from(shortest, limit or self._model.max_seq)
        found = longest_fit(lengths, surely, lean, attempt)
        return found._replace(fit=found.fit and plan_notes.with_uncertainty(found.fit, self.workload))

    def _diagnosis(self, gpu: Gpu, trials: Sequence[Trial]) -> Diagnosis:
        (settled, space), budget = self.spaces[gpu], self._cards[gpu].budget_bytes
        closest = min((trial for trial in trials if card_of(trial) == gpu.name), key=need_of)
        context = dataclasses.replace(space.context, budget_bytes=budget)
        changes = [change for change in other_knobs(settled, context) if _is_traced(change.candidate)]

        def remedy(change: Change) -> tuple[bool, Remedy]:
            trial = Job(self._tracer, space).predict(change.candidate, gpu, budget)
            return is_sure_fit(trial), _remedy(change.settings, plan_notes.with_uncertainty(trial, self.workload))

        hopeful = [change for change in changes if change.estimate <= 1.15 * budget][:MOST_CHANGES]
        remedies = [next((each for fits, each in map(remedy, hopeful) if fits), None)]
        saver = None if remedies[0] else most_saving(changes, space.formula.memory(closest.candidate).total)
        may_shorten = self._full_rows.seq > CONFIG_STEP and not self._model.pixel_bytes
        if may_shorten and space.formula.floor_bytes(leanest_of(space)) < budget:
            shorter = self.longest_on(gpu, CONFIG_STEP, (self._full_rows.seq - 1) // CONFIG_STEP * CONFIG_STEP)
            remedies += [_remedy({"seq": shorter.seq}, shorter.fit)] if shorter.fit else []
        return Diagnosis(
            knobs=closest.knobs,
            phase=closest.phase or "",
            evidence="predicted",
            needed_bytes=need_of(closest),
            shortfall_bytes=need_of(closest) - budget,
            breakdown=closest.breakdown or Breakdown(),
            remedies=tuple(filter(None, remedies)),
            helps_most=saver and remedy(saver)[1],
        )


def _remedy(settings: dict[str, Value], trial: Trial) -> Remedy:
    doubt = not is_sure_fit(trial)
    return Remedy(settings=settings, evidence="predicted", peak_bytes=need_of(trial), is_uncertain=doubt)


def _is_traced(candidate: Candidate) -> bool:
    return all(option.is_traced for option in candidate.options())
