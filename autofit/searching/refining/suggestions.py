"""After tuning: faster settings that would change learning. They are measured and offered, and never taken."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from autofit.records.ranking import speed
from autofit.records.run import Suggestion
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate, Value
from autofit.spec.optimizers import EIGHT_BIT, STOCK, UNFUSED

WORTH_A_TRIAL = 1.1
"""A change is screened if the formula says that it is so many times as fast as the winner."""
WORTH_A_SUGGESTION = 1.05
"""A change is offered if its screen was so many times as fast as the winner."""


class _Change(NamedTuple):
    knob: str
    effect: str
    """What it does to learning, in words."""
    candidates: list[Candidate]


def find_suggestions(space: Space, best: Trial, screen: Callable[[Candidate], Trial | None]) -> Iterator[Suggestion]:
    formula = space.formula
    winner = best.candidate
    # The limit is in the formula's terms: its figure for the winner, and the room that the winner really left.
    spare_bytes = 0.97 * space.context.budget_bytes - (best.needed_bytes or 0)
    limit = spare_bytes + formula.memory(winner).total
    for change in _changes(space, winner):
        fitting = [candidate for candidate in change.candidates if formula.memory(candidate).total <= limit]
        fastest = min(fitting, key=lambda candidate: formula.seconds(candidate).total, default=winner)
        if formula.seconds(winner).total <= WORTH_A_TRIAL * formula.seconds(fastest).total:
            continue
        trial = screen(fastest)
        if trial and trial.fits and is_worth_offering(speed(trial), best):
            settings = {change.knob: trial.knobs[change.knob]}
            yield Suggestion(settings=settings, change=change.effect, tokens_per_second=speed(trial))


def is_worth_offering(tokens_per_second: float, best: Trial) -> bool:
    return tokens_per_second > WORTH_A_SUGGESTION * speed(best)


def _changes(space: Space, winner: Candidate) -> Iterator[_Change]:
    context = space.context
    knobs_to_try = context.workload.owner.suggested_knobs
    recipes = {winner.recipe}
    if "none" in space.choices["checkpointing"]:
        recipes.add(winner.recipe.changed(checkpointing="none"))

    def sizes(**knobs: Value) -> list[Candidate]:
        return [size for recipe in recipes for size in space.sizes(recipe.with_knobs(**knobs))]

    if "micro_batch" in knobs_to_try and len(space.choices["micro_batch"]) == 1:
        batch = context.workload.process_batch
        divisors = [rows for rows in range(1, batch + 1) if batch % rows == 0]
        resplit = [
            each.with_knobs(micro_batch=rows, accumulation=batch // rows)
            for each in sizes(gradient_caching=False)
            for rows in divisors
            if rows != winner.micro_batch
        ]
        change = "another split changes this model's gradient"
        if code := context.workload.owner.users_code:
            change = f"{code} is then called on other batches than yours"
        yield _Change("micro_batch", change, resplit)
    if winner.autocast == "none" and "autocast" in knobs_to_try and context.device.supports_bf16:
        yield _Change("autocast", "bf16 rounds more coarsely", sizes(autocast="bf16"))
    if winner.optim in (STOCK, UNFUSED) and "optim" in knobs_to_try:
        yield _Change("optim", "the optimizer's state is kept in 8 bits", sizes(optim=EIGHT_BIT))
