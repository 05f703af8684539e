"""The candidates of one search: the chosen values, less what the rules remove."""

import functools
from collections.abc import Iterable, Iterator

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.searching.depths import checkpointing_choices
from autofit.searching.rules import HostRoom, rules_for
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, Candidate, Value
from autofit.spec.knobs.gradient_caching import caching_choices
from autofit.spec.knobs.request import Request
from autofit.values import format_bytes, format_setting

_MAIN_KNOBS = [knob for knob in RECIPE_KNOBS if knob not in EXTRA_KNOBS]


class Space:
    """A space is too large to list on a GPU, so it is held as *recipes*: candidates without their sizes.

    Each recipe comes in every size, which is a micro-batch and a number of checkpointed layers. The recipes cover
    every combination of the main knobs, with each extra knob at its first value that works. `variations` reaches the
    extras' other values.
    """

    def __init__(self, request: Request, context: SearchContext) -> None:
        self.context = context
        self.formula = Formula(context)
        self.named = request.named
        self.layers = len(context.model.layers)
        self.choices = request.choices | {name: (knob.stock,) for name, knob in KNOBS.items() if knob.follows_winner}
        self.choices |= checkpointing_choices(self.choices, self.named, context.model)
        most_rows = max(map(int, self.choices["micro_batch"])) * context.workload.trainer_kind.sequences
        self.choices["gradient_caching"] = caching_choices(self.choices["gradient_caching"], most_rows)
        self.host = HostRoom(context, request.settings.workers)
        self._rules = [*rules_for(context, request.named), *self.host.rules(self.choices)]
        self._methods_by_reason: dict[str, set[str]] = {}
        """Each reason for which candidates were removed, with the methods that it took recipes from."""

        # A search asks for these after every trial.
        self.sizes = functools.cache(self._sizes)
        self.ladders = functools.cache(self._ladders)
        self.leanest = functools.cache(self._leanest)
        self.variations = functools.cache(self._variations)

        self.workable = list(self._workable_recipes())
        """The recipes that break no rule. Those that cannot fit are here too, for the diagnosis."""
        self._refuse_unusable_choices()
        self.recipes = [recipe for recipe in self.workable if self._certain_bytes(recipe) <= context.budget_bytes]
        self.methods = list(dict.fromkeys(recipe.method for recipe in self.recipes))

    @property
    def left_out(self) -> list[str]:
        """Why candidates were removed, a line for each reason."""
        return [*self._reasons_of_rules(), *self._reasons_of_size()]

    @property
    def missed(self) -> list[str]:
        """The lines of `left_out` that a user would miss: a method, a knob that they named, or what lacks room."""
        lost_methods = set(self.choices["method"]) - {recipe.method for recipe in self.workable}

        def is_missed(reason: str) -> bool:
            if self._methods_by_reason[reason] & lost_methods:
                return True
            return " is free" in reason or any(knob in reason for knob in self.named)

        return [*filter(is_missed, self._reasons_of_rules()), *self._reasons_of_size()]

    def recipes_of(self, method: str) -> list[Candidate]:
        return [recipe for recipe in self.recipes if recipe.method == method]

    def sized(self, recipe: Candidate, micro_batch: Value, checkpoint_layers: Value | None) -> Candidate:
        """Return the recipe at this size, with the accumulation that makes up the batch."""
        accumulation = self.context.workload.process_batch // int(micro_batch)
        return recipe.with_knobs(
            micro_batch=micro_batch, accumulation=accumulation, checkpoint_layers=checkpoint_layers
        )

    def broken_rule(self, recipe: Candidate) -> str | None:
        return next((rule.reason for rule in self._rules if rule.breaks(recipe)), None)

    def holds(self, candidate: Candidate) -> bool:
        knobs = candidate.knobs()
        is_listed = all(knobs[knob] in values for knob, values in self.choices.items() if knob in knobs)
        return is_listed and self.host.holds(candidate) and self.broken_rule(candidate.recipe) is None

    def candidates(self) -> Iterator[Candidate]:
        """Yield every candidate. Those that share a loaded model come together."""
        for recipe in sorted(self.recipes, key=lambda recipe: str(recipe.loading)):
            for extended in self._combinations(recipe, EXTRA_KNOBS):
                if self.broken_rule(extended) is None:
                    yield from self.sizes(extended)

    def leaner_forms(self, recipe: Candidate) -> list[Candidate]:
        """Return the recipe with each other value of a knob that may save memory, and last with all that should."""
        savers = [name for name in RECIPE_KNOBS if KNOBS[name].may_save_memory]
        one_at_a_time = [form for knob in savers for form in self.variations(recipe, knob)]
        together = recipe
        for knob in savers:
            forms = (together, *self.variations(together, knob))
            together = min(forms, key=lambda form: self.formula.memory(self.leanest(form)).total)
        return list(dict.fromkeys([*one_at_a_time, together]))

    def _depths_of(self, recipe: Candidate) -> tuple[Value | None, ...]:
        """Return its values of `checkpoint_layers`, the most layers first."""
        return (None,) if recipe.checkpointing == "none" else self.choices["checkpoint_layers"]

    def _sizes(self, recipe: Candidate) -> list[Candidate]:
        """Return the recipe at each micro-batch and number of checkpointed layers, the least memory first."""
        depths = self._depths_of(recipe)
        sizes = (self.sized(recipe, rows, depth) for rows in self.choices["micro_batch"] for depth in depths)
        return list(filter(self.host.holds, sizes))

    def _ladders(self, recipe: Candidate) -> list[list[Candidate]]:
        """Return a list for each micro-batch: the recipe from the most recomputation to the least, or to none."""
        plain = recipe.changed(checkpointing="none")
        checkpointed = self.variations(recipe, "checkpointing")[:1] if recipe == plain else [recipe]
        # A variation may have pulled other knobs along, and is then another recipe.
        recipes = [each for each in checkpointed if each.changed(checkpointing="none") == plain]
        if "none" in self.choices["checkpointing"]:
            recipes.append(plain)
        sizes = [size for each in recipes for size in self.sizes(each)]
        return [[size for size in sizes if size.micro_batch == rows] for rows in self.choices["micro_batch"]]

    def _leanest(self, recipe: Candidate) -> Candidate:
        """Return the recipe at the size with the least estimated memory."""
        micro_batches = self.choices["micro_batch"]
        deepest = self._depths_of(recipe)[0]
        fewest_rows = self.sized(recipe, micro_batches[0], deepest)
        most_rows = self.sized(recipe, micro_batches[-1], deepest)
        if not self.host.holds(most_rows):
            return fewest_rows
        # A whole batch at once holds no earlier gradients, so it can be the smaller.
        return min(fewest_rows, most_rows, key=lambda candidate: self.formula.memory(candidate).total)

    def _variations(self, recipe: Candidate, knob: str) -> list[Candidate]:
        """Return the nearest recipe with each other value of the knob. Some values pull other knobs along."""
        current = getattr(recipe, knob)
        if current is None:
            if recipe.checkpointing != "none" or not KNOBS[knob].is_implied:
                return []
            # The knob may apply once checkpointing is on.
            checkpointed = self.variations(recipe, "checkpointing")[:1]
            return [near for each in checkpointed for near in self.variations(each, knob)]

        variations = []
        for value in self.choices.get(knob, ()):
            changed = None if value == current else self._nearest_with(recipe, knob, value)
            if changed and (working := self._made_to_work(changed, kept=knob)):
                variations.append(working)
        return variations

    def _nearest_with(self, recipe: Candidate, knob: str, value: Value) -> Candidate | None:
        if knob in EXTRA_KNOBS:
            return recipe.with_knobs(**{knob: value})
        method = value if knob == "method" else recipe.method
        having = [other for other in self.recipes if getattr(other, knob) == value and other.method == method]
        if not having:
            return None
        nearest = min(having, key=lambda other: knobs_apart(other, recipe))
        # The recipes are listed with their extras at the first value, so this one's are carried over.
        extras = {name: getattr(recipe, name) for name in EXTRA_KNOBS if getattr(recipe, name) is not None}
        return nearest.changed(**extras)

    def _made_to_work(self, recipe: Candidate, kept: str) -> Candidate | None:
        """Return the recipe, with one knob other than `kept` changed if it breaks a rule as it is.

        An extra may replace what that other knob did, or need another mode of it.
        """
        if self.broken_rule(recipe) is None:
            return recipe
        for changed in self._with_one_harmless_change(recipe, kept):
            if getattr(changed, kept) == getattr(recipe, kept) and self.broken_rule(changed) is None:
                return changed
        return None

    def _with_one_harmless_change(self, recipe: Candidate, kept: str) -> Iterator[Candidate]:
        """Yield each change of one knob that leaves the learning and the loaded model as they are."""
        for knob in recipe.declarations():
            if knob.name in (kept, "method") or knob.needs_reload or not knob.options or knob.effect(recipe):
                continue
            for value in self.choices[knob.name]:
                if not knob.effect(recipe.with_knobs(**{knob.name: value})):
                    yield recipe.changed(**{knob.name: value})

    def _combinations(self, recipe: Candidate, knobs: Iterable[str]) -> list[Candidate]:
        """Return the recipe with every combination of these knobs' values. A knob that does not apply gets None."""
        combinations = [recipe]
        for name in knobs:
            values = self.choices.get(name, (None,))
            extended = []
            for each in combinations:
                applying = values if KNOBS[name].applies(each) else (None,)
                extended += [each.with_knobs(**{name: value}) for value in applying]
            combinations = extended
        return combinations

    def _workable_recipes(self) -> Iterator[Candidate]:
        fixed = self.context.workload.owner.fixed_knobs
        fixed_extras = {knob: fixed[knob] for knob in EXTRA_KNOBS if knob in fixed and not KNOBS[knob].is_optional}
        for recipe in self._combinations(Candidate().recipe.with_knobs(**fixed_extras), _MAIN_KNOBS):
            if reason := self.broken_rule(recipe):
                self._methods_by_reason.setdefault(reason, set()).add(recipe.method)
            elif whole := self._with_first_working_extras(recipe):
                yield whole

    def _with_first_working_extras(self, recipe: Candidate) -> Candidate | None:
        for knob in EXTRA_KNOBS:
            working = []
            for option in self._combinations(recipe, [knob]):
                if reason := self.broken_rule(option):
                    self._methods_by_reason.setdefault(reason, set())
                else:
                    working.append(option)
            if not working:
                return None
            recipe = working[0]
        return recipe

    def _certain_bytes(self, recipe: Candidate) -> float:
        """Return the memory that the recipe is sure to need, at any size."""
        return self.context.workload.owner.certain_bytes(self.formula.floor_bytes(recipe))

    def _reasons_of_rules(self) -> list[str]:
        obvious = {rule.reason for rule in self._rules if rule.is_obvious}
        return [reason for reason in self._methods_by_reason if reason not in obvious]

    def _reasons_of_size(self) -> list[str]:
        budget = self.context.budget_bytes
        reasons = []
        for method in self.choices["method"]:
            if any(self._certain_bytes(recipe) > budget for recipe in self.workable if recipe.method == method):
                which = f"some {method} candidates" if method in self.methods else f"method={method}"
                reasons.append(f"{which}: weights, gradients and optimizer state alone exceed {format_bytes(budget)}")
        return reasons

    def _refuse_unusable_choices(self) -> None:
        if not self.workable:
            raise BadInput(f"No candidate can run: {self._blocking_reasons()}.")
        for knob, given in self.named.items():
            if self._has_no_effect(knob, given):
                searched = " ".join(format_setting(name, self.choices[name]) for name in ("method", "checkpointing"))
                raise BadInput(f"{format_setting(knob, given)} has no effect with {searched}. Leave it out.")

    def _has_no_effect(self, knob: str, given: tuple[Value, ...]) -> bool:
        """Return whether these values ask for something that no candidate has."""
        asks_for_nothing = (KNOBS[knob].stock,) if KNOBS[knob].is_implied else (False,)
        if given == asks_for_nothing or KNOBS[knob].follows_winner:
            return False
        if knob == "checkpoint_layers":
            return self.choices["checkpointing"] == ("none",) and 0 not in given
        return knob in RECIPE_KNOBS and all(getattr(recipe, knob) is None for recipe in self.workable)

    def _blocking_reasons(self) -> str:
        """Name the rules that the nearest candidate breaks, rather than every rule that removed something."""
        extras = {knob: self.choices[knob][0] for knob in EXTRA_KNOBS if knob in self.choices}
        recipes = [recipe.with_knobs(**extras) for recipe in self._combinations(Candidate().recipe, _MAIN_KNOBS)]
        broken = [[rule for rule in self._rules if rule.breaks(recipe)] for recipe in recipes]
        reasons = []
        for rule in min(broken, key=len):
            how_to_insist = f" (name {rule.unless_named[0]} to insist)" if rule.unless_named else ""
            reasons.append(rule.reason + how_to_insist)
        return "; ".join(reasons)


def knobs_apart(one: Candidate, other: Candidate) -> int:
    """Count the knobs in which two candidates differ."""
    return sum(ours != theirs for ours, theirs in zip(one, other, strict=True))
