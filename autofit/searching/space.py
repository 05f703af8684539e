"""The candidates of one search: the chosen values, less what the rules remove."""

import functools
from collections.abc import Iterable, Iterator

from autofit.errors import BadInput
from autofit.predict.formula import Formula
from autofit.searching.rules import HostRoom, rules_for
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import ANY, EXTRA_KNOBS, KNOBS, RECIPE_KNOBS, Candidate, Value
from autofit.spec.knobs.request import Request
from autofit.values import format_bytes, format_setting


class Space:
    """Too large to list on a GPU, so it is held as recipes, each of which comes in every size.

    `recipes` keeps the extra knobs at their first value that works. `variations` reaches their other values.
    """

    def __init__(self, request: Request, context: SearchContext) -> None:
        self.context = context
        self.formula = Formula(context)
        self.named = request.named
        self.choices = request.choices | {name: (knob.stock,) for name, knob in KNOBS.items() if knob.follows_winner}
        self.layers = len(context.model.layers)
        self._rules = rules_for(context, request.named)
        self._settle_checkpointing()
        self._host = HostRoom(context, request.settings.workers)
        self._rules += self._host.rules(self.choices)
        self._reasons: dict[str, set[str]] = {}
        """Each with the methods that it took candidates from."""
        self.sizes, self.leanest = functools.cache(self._sizes), functools.cache(self._leanest)
        self.variations, self.ladders = functools.cache(self._variations), functools.cache(self._ladders)

        self.workable = list(self._workable_recipes())
        """Also those that cannot fit, for the diagnosis."""
        self._refuse_unusable_choices()
        self.recipes = [recipe for recipe in self.workable if self._has_room_for(recipe)]
        self.methods = list(dict.fromkeys(recipe.method for recipe in self.recipes))

    @property
    def left_out(self) -> list[str]:
        """Why candidates were removed, a line for each reason."""
        budget = format_bytes(self.context.budget_bytes)
        obvious = {rule.reason for rule in self._rules if rule.is_obvious}
        lines = [reason for reason in self._reasons if reason not in obvious]
        for method in self.choices["method"]:
            floors = [self._certain_bytes(recipe) for recipe in self.workable if recipe.method == method]
            if floors and max(floors) > self.context.budget_bytes:
                which = f"some {method} candidates" if method in self.methods else f"method={method}"
                lines.append(f"{which}: weights, gradients and optimizer state alone exceed {budget}")
        return lines

    @property
    def missed(self) -> list[str]:
        """Of `left_out`, what a user would miss: a method, a knob that they named, or what lacks room."""
        lost = set(self.choices["method"]) - {recipe.method for recipe in self.workable}
        words = (*self.named, " is free")
        return [
            line
            for line in self.left_out
            if line not in self._reasons or self._reasons[line] & lost or any(word in line for word in words)
        ]

    def _sizes(self, recipe: Candidate) -> list[Candidate]:
        """The recipe at each micro-batch and number of checkpointed layers, the least memory first."""
        batch = self.context.workload.process_batch
        depths = (None,) if recipe.checkpointing == "none" else self.choices["checkpoint_layers"]
        sizes = (
            recipe.with_knobs(micro_batch=rows, accumulation=batch // int(rows), checkpoint_layers=depth)
            for rows in self.choices["micro_batch"]
            for depth in depths
        )
        return list(filter(self._host.holds, sizes))

    def _ladders(self, recipe: Candidate) -> list[list[Candidate]]:
        """For each micro-batch, the recipe from the most recomputation to the least, which may be none."""
        modes, plain = self.choices["checkpointing"], recipe.changed(checkpointing="none")
        recipes = [recipe] if recipe != plain else self.variations(recipe, "checkpointing")[:1]
        recipes = [each for each in recipes if each.changed(checkpointing="none") == plain]
        sizes = [size for each in (*recipes, *[plain] * ("none" in modes)) for size in self.sizes(each)]
        return [[size for size in sizes if size.micro_batch == rows] for rows in self.choices["micro_batch"]]

    def baseline(self, like: Candidate) -> Candidate:
        """Micro-batch 1 with every layer checkpointed, learning as `like` does, and otherwise near to stock."""
        exact = [knob for knob in like.declarations() if knob.options and not (knob.needs_reload or knob.effect(like))]
        knobs = {
            knob.name: knob.stock for knob in exact if knob.stock in self.choices[knob.name] or knob.cost(like).warm_up
        }
        knobs |= {"micro_batch": 1, "accumulation": self.context.workload.process_batch}
        is_inexact = any(value == "non-reentrant" for _, value, _ in self.context.inexact)
        if self.context.model.can_checkpoint and not is_inexact:
            knobs |= {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}
            knobs |= {"recompute": "layer"}
        if towers := self.choices.get("checkpoint_tower_layers"):
            knobs["checkpoint_tower_layers"] = towers[0]
        return like.with_knobs(**knobs)

    def _leanest(self, recipe: Candidate) -> Candidate:
        """The recipe at its smallest estimated size. A whole batch at once can be it: it holds no earlier gradients."""
        batch, micro_batches = self.context.workload.process_batch, self.choices["micro_batch"]
        depth = None if recipe.checkpointing == "none" else self.choices["checkpoint_layers"][0]
        smallest, largest = (
            recipe.with_knobs(micro_batch=rows, accumulation=batch // int(rows), checkpoint_layers=depth)
            for rows in (micro_batches[0], micro_batches[-1])
        )
        ends = (smallest, largest) if self._host.holds(largest) else (smallest,)
        return min(ends, key=lambda candidate: self.formula.memory(candidate).total)

    def leaner_forms(self, recipe: Candidate) -> list[Candidate]:
        """Each other value of a knob that may save memory, then together those that the estimate says do."""
        savers = [name for name in RECIPE_KNOBS if KNOBS[name].may_save_memory]
        together = recipe
        for knob in savers:
            forms = (together, *self.variations(together, knob))
            together = min(forms, key=lambda form: self.formula.memory(self.leanest(form)).total)
        return list(dict.fromkeys([*(each for knob in savers for each in self.variations(recipe, knob)), together]))

    def holds(self, candidate: Candidate) -> bool:
        knobs = candidate.knobs()
        is_listed = all(knobs[knob] in values for knob, values in self.choices.items() if knob in knobs)
        return is_listed and self._host.holds(candidate) and self.broken_rule(candidate.recipe) is None

    def candidates(self) -> Iterator[Candidate]:
        for recipe in sorted(self.recipes, key=lambda recipe: str(recipe.loading)):
            for extended in self._extend([recipe], EXTRA_KNOBS):
                if self.broken_rule(extended) is None:
                    yield from self.sizes(extended)

    def _variations(self, recipe: Candidate, knob: str) -> list[Candidate]:
        """For each other value of the knob, the nearest recipe that has it. Some values pull other knobs along."""
        current = getattr(recipe, knob)
        if current is None and recipe.checkpointing == "none" and KNOBS[knob].is_implied:  # It may apply one step away.
            deeper = self.variations(recipe, "checkpointing")[:1]
            return [near for each in deeper for near in self.variations(each, knob)]
        others = [value for value in self.choices.get(knob, ()) if current is not None and value != current]
        if knob in EXTRA_KNOBS:
            return [
                found for value in others if (found := self._made_to_work(recipe.with_knobs(**{knob: value}), knob))
            ]
        # The recipes are listed with their extras at the first value, so those are carried over.
        extras = {name: value for name in EXTRA_KNOBS if (value := getattr(recipe, name)) is not None}
        nearest = filter(None, (self._nearest_with(recipe, knob, value) for value in others))
        return [each for found in nearest if (each := self._made_to_work(found.changed(**extras), knob))]

    def _made_to_work(self, recipe: Candidate, kept: str) -> Candidate | None:
        """As it is, or with one other knob changed: an extra may replace what that knob did, or need another mode."""
        resets = (
            recipe.changed(**{knob.name: value})
            for knob in recipe.declarations()
            if knob.name not in (kept, "method") and not knob.needs_reload and knob.options
            if not knob.effect(recipe)
            for value in self.choices[knob.name]
            if not knob.effect(recipe.with_knobs(**{knob.name: value}))
        )
        alike = (each for each in (recipe, *resets) if getattr(each, kept) == getattr(recipe, kept))
        return next((each for each in alike if self.broken_rule(each) is None), None)

    def _nearest_with(self, recipe: Candidate, knob: str, value: Value) -> Candidate | None:
        method = value if knob == "method" else recipe.method
        having = (other for other in self.recipes if getattr(other, knob) == value and other.method == method)
        return min(having, key=lambda other: sum(a != b for a, b in zip(other, recipe, strict=True)), default=None)

    def _settle_checkpointing(self) -> None:
        """Turn `any`, `all` and 0 into this model's counts, the most layers first, and match the modes to them."""
        model, given = self.context.model, self.choices["checkpoint_layers"]
        possible = range(1, self.layers) if model.can_checkpoint_single_layers else range(0)
        counts = {self.layers if value == "all" else int(value) for value in given if value != ANY}
        if "checkpoint_layers" in self.named and (wrong := counts - {0, self.layers, *possible}):
            limit = f"has {self.layers} layers" if max(wrong) > self.layers else "checkpoints all its layers or none"
            raise BadInput(f"checkpoint_layers={max(wrong)}, but the model {limit}. Use checkpoint_layers=all.")
        depths: list[Value] = [count for count in reversed(possible) if ANY in given or count in counts]
        if ANY in given or "all" in given or max(counts) >= max(self.layers, 1):
            depths.insert(0, "all")
        self.choices["checkpoint_layers"] = tuple(depths)

        asks_for_layers = "checkpoint_layers" in self.named and ANY not in given and 0 not in given
        # Asking for a number of layers, or a way to keep them, asks for checkpointing, unless `none` is asked for too.
        none_is_out = asks_for_layers or self.named.get("offload") == (True,)
        none_is_out |= "layer" not in self.named.get("recompute", ("layer",))
        none_is_out = none_is_out and "none" not in self.named.get("checkpointing", ())
        modes = self.choices["checkpointing"]
        self.choices["checkpointing"] = tuple(m for m in modes if (not none_is_out if m == "none" else bool(depths)))
        if not self.choices["checkpointing"]:
            both = f"{format_setting('checkpointing', modes)} and {format_setting('checkpoint_layers', given)}"
            raise BadInput(f"{both} contradict each other. Change one.")

    def _extend(self, recipes: Iterable[Candidate], knobs: Iterable[str]) -> list[Candidate]:
        extended = list(recipes)
        for name in knobs:
            applies, choices = KNOBS[name].applies, self.choices.get(name, (None,))
            extended = [
                recipe.with_knobs(**{name: value})
                for recipe in extended
                for value in (choices if applies(recipe) else (None,))
            ]
        return extended

    def _workable_recipes(self) -> Iterator[Candidate]:
        fixed = {knob: value for knob, value in self.context.workload.owner.fixed_knobs.items() if knob in EXTRA_KNOBS}
        start = Candidate().recipe.with_knobs(**{knob: fixed[knob] for knob in fixed if not KNOBS[knob].is_optional})
        for recipe in self._extend([start], (k for k in RECIPE_KNOBS if k not in EXTRA_KNOBS)):
            if reason := self.broken_rule(recipe):
                self._reasons.setdefault(reason, set()).add(recipe.method)
                continue
            for knob in EXTRA_KNOBS:
                options = [(option, self.broken_rule(option)) for option in self._extend([recipe], [knob])]
                self._reasons.update({why: set() for _, why in options if why and why not in self._reasons})
                working = [option for option, reason in options if reason is None]
                if not working:
                    break
                recipe = working[0]
            else:
                yield recipe

    def broken_rule(self, recipe: Candidate) -> str | None:
        return next((rule.reason for rule in self._rules if rule.breaks(recipe)), None)

    def _has_room_for(self, recipe: Candidate) -> bool:
        return self._certain_bytes(recipe) <= self.context.budget_bytes

    def _certain_bytes(self, recipe: Candidate) -> float:
        return self.context.workload.owner.certain_bytes(self.formula.floor_bytes(recipe))

    def _refuse_unusable_choices(self) -> None:
        if not self.workable:
            raise BadInput(f"No candidate can run: {self._blocking_reasons()}.")
        for knob, given in self.named.items():
            is_idle = knob in RECIPE_KNOBS and all(getattr(recipe, knob) is None for recipe in self.workable)
            is_idle |= knob == "checkpoint_layers" and self.choices["checkpointing"] == ("none",) and 0 not in given
            if is_idle and given != (KNOBS[knob].is_implied and KNOBS[knob].stock,):
                searched = " ".join(format_setting(k, self.choices[k]) for k in ("method", "checkpointing"))
                raise BadInput(f"{format_setting(knob, given)} has no effect with {searched}. Leave it out.")

    def _blocking_reasons(self) -> str:
        """The rules that the nearest candidates break, rather than every rule that removed something."""
        recipes = self._extend([Candidate().recipe], (k for k in RECIPE_KNOBS if k not in EXTRA_KNOBS))
        extras = {knob: self.choices[knob][0] for knob in EXTRA_KNOBS}
        broken = ([r for r in self._rules if r.breaks(recipe.with_knobs(**extras))] for recipe in recipes)
        fewest = min(broken, key=len)
        return "; ".join(
            r.reason + (f" (name {r.unless_named[0]} to insist)" if r.unless_named else "") for r in fewest
        )
