"""After tuning: faster settings that would change learning. They are measured and offered, and never taken."""

from collections.abc import Callable, Iterator

from autofit.records.ranking import speed
from autofit.records.run import Suggestion
from autofit.records.trial import Trial
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate, Value
from autofit.spec.optimizers import EIGHT_BIT, STOCK, UNFUSED

WORTH_A_TRIAL = 1.1
WORTH_A_SUGGESTION = 1.05


def find_suggestions(space: Space, best: Trial, screen: Callable[[Candidate], Trial | None]) -> Iterator[Suggestion]:
    formula, winner = space.formula, best.candidate
    room = 0.97 * space.context.budget_bytes - (best.needed_bytes or 0) + formula.memory(winner).total
    for knob, change, candidates in _changes(space, winner):
        fitting = [candidate for candidate in candidates if formula.memory(candidate).total <= room]
        fastest = min(fitting, key=lambda candidate: formula.seconds(candidate).total, default=winner)
        if formula.seconds(winner).total > WORTH_A_TRIAL * formula.seconds(fastest).total:
            trial = screen(fastest)
            if trial and trial.fits and speed(trial) > WORTH_A_SUGGESTION * speed(best):
                yield Suggestion(settings={knob: trial.knobs[knob]}, change=change, tokens_per_second=speed(trial))


def _changes(space: Space, winner: Candidate) -> Iterator[tuple[str, str, list[Candidate]]]:
    context = space.context
    knobs_to_try = context.workload.owner.suggested_knobs
    batch = context.workload.effective_batch

    def sizes(**knobs: Value) -> list[Candidate]:
        plain = winner.recipe.changed(checkpointing="none")
        recipes = {winner.recipe, *[plain] * ("none" in space.choices["checkpointing"])}
        return [size for recipe in recipes for size in space.sizes(recipe.with_knobs(**knobs))]

    if "micro_batch" in knobs_to_try and len(space.choices["micro_batch"]) == 1:
        splits = [(rows, batch // rows) for rows in range(1, batch + 1) if batch % rows == 0]
        resplit = [each.with_knobs(micro_batch=m, accumulation=a) for each in sizes() for m, a in splits]
        yield "micro_batch", "another split changes this model's gradient", resplit
    if winner.autocast == "none" and "autocast" in knobs_to_try and context.device.supports_bf16:
        yield "autocast", "bf16 rounds more coarsely", sizes(autocast="bf16")
    if winner.optim in (STOCK, UNFUSED) and "optim" in knobs_to_try:
        yield "optim", "the optimizer's state is kept in 8 bits", sizes(optim=EIGHT_BIT)
