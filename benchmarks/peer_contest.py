"""The measuring behind peers.py: on each workload, who picks what, whether it trains, and how fast."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import RanOut, Report, in_child, in_children, say
from peer_rules import RULES, Rule, divisor_at_most, mean_against_best, worst_ratio
from real_finders import LIGHTNING_VERSION, accelerate_finder, lightning_tuner
from whole_steps import budgeted_context, peak_of, search_settings, time_in_rounds
from workloads import CASES, Case

import autofit
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate

ROUNDS, SHORT_ROUNDS = 11, 3
HEADROOM = 0.05
OFF_AND_ON = (False, True)
Finder = Callable[[SearchContext, Candidate], int | None]
Row = dict[str, Any]


class Contest:
    """One workload under one cap. Each candidate's fit is measured once, for whoever asks."""

    def __init__(self, case: Case, context: SearchContext) -> None:
        self._case, self._context, self._device = case, context, context.device.kind
        self._peaks: dict[Candidate, int] = {}
        self._winner_peak: int | None = None
        self._seconds: dict[Candidate, list[float]] = {}

    def sized(self, micro_batch: int, checkpointed: bool) -> Candidate:
        return self._case.candidate(self._device, divisor_at_most(micro_batch, self._case.batch), checkpointed)

    def measure(self, winner: Candidate | None, rounds: int) -> None:
        """The winner, and all that a peer can pick or would time on its way: their fit, then the speed of those."""
        sizes = [self.sized(size, on) for on in OFF_AND_ON for size in range(1, self._case.batch + 1)]
        candidates = list(dict.fromkeys(sizes))
        calls = [partial(peak_of, self._context, each) for each in candidates]
        with_headroom = replace(self._context, budget_bytes=int(self._context.budget_bytes / (1 - HEADROOM)))
        peaks = in_children(self._device, calls + ([partial(peak_of, with_headroom, winner)] if winner else []))
        if winner and not isinstance(peak := peaks.pop(), RanOut) and peak.total <= with_headroom.budget_bytes:
            self._winner_peak = peak.total
        self._peaks = {c: peak.total for c, peak in zip(candidates, peaks, strict=True) if not isinstance(peak, RanOut)}
        if fitting := list(dict.fromkeys([*filter(self.fits, candidates), *([winner] if self._winner_peak else [])])):
            self._seconds = in_child(self._device, time_in_rounds, self._context, fitting, rounds)

    def fits(self, candidate: Candidate) -> bool:
        """Whether it trained at the effective batch under the cap, judged as a search's trial is."""
        return candidate in self._peaks and self._peaks[candidate] <= self._context.budget_bytes

    def step_seconds(self, candidate: Candidate) -> float:
        return statistics.median(self._seconds[candidate])

    def outcome(self, pick: Candidate | None, *, is_winner: bool = False) -> Row:
        fits = pick is not None and (self._winner_peak is not None if is_winner else self.fits(pick))
        return {
            "knobs": pick and pick.knobs(),
            "fits": fits,
            "peak_bytes": self._winner_peak if is_winner else self._peaks.get(pick),
            "step_seconds": self.step_seconds(pick) if fits else None,
            "steps": self._seconds.get(pick, []),
            "problem": None if fits else "its pick does not train under the cap" if pick else "found nothing",
        }

    def by_finder(self, finder: Finder) -> list[Row]:
        calls = [partial(finder, self._context, self.sized(self._case.batch, on)) for on in OFF_AND_ON]
        return [
            self.outcome(None) | {"problem": "ran out of memory in a way that it does not catch"}
            if isinstance(size, RanOut)
            else self.outcome(self.sized(size, on) if size else None)
            for on, size in zip(OFF_AND_ON, in_children(self._device, calls), strict=True)
        ]

    def by_rule(self, rule: Rule, checkpointed: bool) -> Row:
        size = rule(
            self._case.batch,
            lambda size: self.fits(self.sized(size, checkpointed)),
            lambda size: self.step_seconds(self.sized(size, checkpointed)),
        )
        return self.outcome(self.sized(size, checkpointed) if size else None)


def _credited(tuner: str, source: str, attempts: list[Row]) -> Row:
    """The better of a tuner's attempts, with checkpointing off and on."""
    best = min(attempts, key=lambda attempt: (not attempt["fits"], attempt["step_seconds"] or 0, not attempt["knobs"]))
    return {"tuner": tuner, "source": source, **best, "attempts": attempts}


def _peers(contest: Contest) -> list[Row]:
    finders = {"accelerate": accelerate_finder} | ({"Lightning": lightning_tuner} if LIGHTNING_VERSION else {})
    return [
        *(_credited(name, "real", contest.by_finder(finder)) for name, finder in finders.items()),
        *(
            _credited(name, "re-implemented", [contest.by_rule(r, on) for on in OFF_AND_ON])
            for name, r in RULES.items()
        ),
        _credited("micro-batch 1, checkpointed", "fixed", [contest.outcome(contest.sized(1, True))]),
    ]


def _compare(case: Case, device: str, rounds: int, folder: Path) -> tuple[Row, autofit.Result]:
    say(f"{case.name}: measuring the two peaks that set its budget")
    context = budgeted_context(case, device, folder)
    try:
        result = autofit.search(**search_settings(case, context, folder))
    except autofit.NothingFits as error:
        result = error.result
    if result.budget_bytes != context.budget_bytes:
        raise RuntimeError(f"The search had {result.budget_bytes} bytes, and its peers {context.budget_bytes}.")

    say(f"{case.name}: training whole steps")
    contest, winner = Contest(case, context), result.best.candidate if result.best else None
    contest.measure(winner, rounds)
    say(f"{case.name}: running the peers")
    ours, peers = contest.outcome(winner, is_winner=True), _peers(contest)
    for peer in peers:
        # A winner that does not train has no speed, and loses to every peer that does.
        ratio = peer["step_seconds"] / ours["step_seconds"] if peer["fits"] and ours["fits"] else 0.0
        peer["ratio"] = ratio if peer["fits"] else None
    return {
        "name": case.name,
        "parameters": context.model.parameters,
        "layers": len(context.model.layers),
        "tightness": case.tightness,
        "has_prompts": bool(case.prompt),
        "budget_bytes": context.budget_bytes,
        "needs_checkpointing": not contest.fits(contest.sized(1, False)),
        "autofit": ours | {"trials": len(result.trials), "complete": result.complete},
        "peers": peers,
    }, result


def _ratios(workload: Row) -> list[float]:
    return [peer["ratio"] for peer in workload["peers"] if peer["fits"]]


def measure(device: str, short: bool, folder: Path) -> Report:
    cases, rounds = (CASES[device][:1], SHORT_ROUNDS) if short else (CASES[device], ROUNDS)
    workloads, results = zip(*(_compare(case, device, rounds, folder) for case in cases), strict=True)
    environment = results[0].environment.model_dump(mode="json")
    if LIGHTNING_VERSION:
        environment["versions"]["lightning"] = LIGHTNING_VERSION
    return {
        "environment": environment,
        "rounds": rounds,
        "skipped": [] if LIGHTNING_VERSION else ["Lightning was skipped: it is not installed (pip install lightning)."],
        "workloads": workloads,
        "worst_ratio": worst_ratio(map(_ratios, workloads)),
        "mean_ratio": mean_against_best(
            _ratios(each) for each in workloads if each["needs_checkpointing"] and not each["has_prompts"]
        ),
        "prompt_ratio": mean_against_best(_ratios(each) for each in workloads if each["has_prompts"]),
    }
