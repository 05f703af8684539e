"""How many tokens should fit in a micro-batch at each depth, judging by a winner. Only trials say that they do.

A depth is a number of checkpointed layers.
"""

import bisect
import math
from typing import NamedTuple

from autofit.data.sample import Sample
from autofit.records.trial import Trial
from autofit.searching.rules import HostRoom
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.step.grouping import Grouper, fixed_groups, typical_steps

_MOST_BUDGETS = 6
"""Each budget costs the confirmation a few passes."""
_OF_THE_ROOM = 0.93
"""A guess aims at this share of the memory that is left for activations and logits."""
_TIMES_THE_FLOOR = 30
"""A pass that is over so many times its fixed cost gains under 3% by growing."""
_PREDICTED_STEPS = 12
_MANY_ROWS = 16


class Budget(NamedTuple):
    depth: int
    tokens: int


class Budgets:
    def __init__(
        self, space: Space, winner: Trial, sample: Sample, budget_bytes: int, floor: float | None = None
    ) -> None:
        """`floor` is the fixed cost of a pass, in tokens, that a search used before it was resumed.

        Estimating it again would rest on a new timing, and so move the budgets.
        """
        workload = space.context.workload
        self._space = space
        self._fixed = winner.candidate
        self.depths = self._allowed_depths()
        self.known = Budget(self._fixed.checkpointed(space.layers), self._fixed.micro_batch * workload.seq)
        """What the winner has shown to fit."""
        self._blank = self._without_budgets(floor)
        self._lengths = sample.lengths_under(self._blank)
        large_step = 1.5 * workload.process_batch * sum(self._lengths) / len(self._lengths)
        self.useful_tokens = max(workload.seq, int(min(large_step, _TIMES_THE_FLOOR * self._blank.floor_tokens)))
        """No larger budget is tried."""
        self._most_pinned = self._most_tokens_for_the_host()

        self._held_bytes = 0
        """What the winner holds whatever its batch."""
        self._correction = 1.0
        """How much memory the winner's tokens took, over what the formula says."""
        if parts := winner.breakdown:
            for_tokens = parts.activations_bytes + parts.logits_bytes
            self._held_bytes = sum(parts.parts().values()) - for_tokens
            if for_tokens:
                by_formula = self._bytes_per_token(self.known.depth) * self.known.tokens
                self._correction = max(for_tokens / by_formula, 0.5)
        self._room = _OF_THE_ROOM * (budget_bytes - self._held_bytes)

    def first_guess(self) -> int:
        """Return the tokens that should fit at the least depth."""
        return self._within_use(self._room / (self._correction * self._bytes_per_token(self.depths[0])))

    def next_guess(self, tokens: int, needed_bytes: int) -> int:
        """Return the tokens that should fit, given what so many needed at the same depth."""
        growth = self._room / max(needed_bytes - self._held_bytes, 1)
        return self._within_use(tokens * min(growth, 3))

    def with_budgets(self, *budgets: Budget) -> DynamicBatching:
        return self._blank.model_copy(update={"budgets": tuple(map(tuple, budgets))})

    def ladder(self, least_tokens: int | None, deep_tokens: int | None = None, share: float = 1) -> DynamicBatching:
        """Return a budget for each of several depths, at `share` of what should fit.

        `least_tokens` fitted at the least depth, and `deep_tokens` at the winner's. Either may be unknown.
        """
        deep = Budget(self.known.depth, max(self.known.tokens, deep_tokens or 0))
        least_depth = self.depths[0]
        if least_tokens and least_tokens >= deep.tokens:
            return self.with_budgets(Budget(least_depth, self._within_use(share * least_tokens)))
        if least_tokens is None or least_depth == deep.depth:
            return self.with_budgets(Budget(deep.depth, self._within_use(share * deep.tokens)))

        rising = self._interpolated(Budget(least_depth, least_tokens), deep, share)
        evenly_spaced = {round(n * (len(rising) - 1) / (_MOST_BUDGETS - 1)) for n in range(_MOST_BUDGETS)}
        return self.with_budgets(*(rising[index] for index in sorted(evenly_spaced)))

    def predicted_gain(self, dynamic: DynamicBatching, batching: str) -> float:
        """Return how many times as fast as the winner's fixed split it should be, on typical steps."""
        _, most_tokens = dynamic.budgets[-1]
        grouper = Grouper(dynamic, batching == "flat", most_tokens)
        rows = self._fixed.micro_batch
        drawn = typical_steps(self._lengths, self._space.context.workload.process_batch, rows)[:_PREDICTED_STEPS]
        steps = [[self._lengths[index] for index in step] for step in drawn]
        fixed_cost = sum(grouper.cost(fixed_groups(step, rows, self.known.depth)) for step in steps)
        dynamic_cost = sum(grouper.cost(grouper.groups(step)) for step in steps)
        return fixed_cost / dynamic_cost

    def _interpolated(self, least: Budget, deep: Budget, share: float) -> list[Budget]:
        """Return each depth that holds more tokens than the one before. A token's memory is linear in the depth."""
        budgets: list[Budget] = []
        for depth in self.depths:
            saving = (1 / deep.tokens - 1 / least.tokens) * (depth - least.depth) / (deep.depth - least.depth)
            room_per_token = 1 / least.tokens + saving
            tokens = self._within_use(share / max(room_per_token, 1e-12))
            if depth > deep.depth:  # The line bends toward the last layer, so it is trusted for one row at most.
                tokens = min(tokens, self._blank.longest)
            if not budgets or tokens > budgets[-1].tokens:
                budgets.append(Budget(depth, tokens))
        return budgets

    def _without_budgets(self, floor: float | None) -> DynamicBatching:
        """Return the limits and the constants of time, which every ladder shares."""
        space = self._space
        workload = space.context.workload
        seconds = space.formula.seconds(self._fixed.with_knobs(checkpointing="non-reentrant", checkpoint_layers="all"))
        if not floor:
            step_tokens = workload.process_batch * workload.seq * workload.typical_share(self._fixed.micro_batch)
            launching_one_pass = seconds.launch / self._fixed.accumulation
            floor = launching_one_pass / (seconds.compute + seconds.recompute) * step_tokens
        longest_target = workload.target_seq if workload.task_type.has_target else None
        return DynamicBatching(
            budgets=(),
            safest_depth=self.depths[-1],
            longest=workload.seq,
            longest_target=longest_target or 0,
            floor_tokens=floor,
            overlap=space.context.device.type.overlap,
            layer_cost=seconds.recompute / seconds.compute / max(space.layers, 1),
        )

    def _within_use(self, tokens: float) -> int:
        return int(max(min(round(tokens), self.useful_tokens, self._most_pinned), 2))

    def _most_tokens_for_the_host(self) -> float:
        """Return the largest micro-batch whose offloaded checkpoints the host can pin, at the greatest depth."""
        if not self._fixed.offload:
            return math.inf
        host = HostRoom(self._space.context)
        workload = self._space.context.workload
        deepest = self._fixed.with_knobs(checkpoint_layers=self.depths[-1])
        sizes = range(1, workload.process_batch * workload.seq + 1)
        return bisect.bisect(sizes, False, key=lambda tokens: not host.holds(deepest, tokens))

    def _bytes_per_token(self, depth: int) -> float:
        """Return the formula's figure, on so many rows that the optimizer's step is not the peak."""
        mode = "non-reentrant" if depth else "none"
        large = self._fixed.changed(checkpointing=mode, checkpoint_layers=depth, micro_batch=_MANY_ROWS, accumulation=2)
        memory = self._space.formula.memory(large)
        return max(memory.activations + memory.logits + memory.working, 1) / (_MANY_ROWS * self._blank.longest)

    def _allowed_depths(self) -> list[int]:
        """Return the winner's depth and the others that its search allowed, the least first."""
        space = self._space
        depths = {self._fixed.checkpointed(space.layers)}
        if space.context.model.can_checkpoint_single_layers:
            checkpointed = self._fixed
            if checkpointed.checkpointing == "none":
                checkpointed = checkpointed.with_knobs(checkpointing="non-reentrant", offload=False)
            others = [checkpointed.with_knobs(checkpoint_layers=count) for count in space.choices["checkpoint_layers"]]
            others.append(self._fixed.changed(checkpointing="none"))
            depths.update(each.checkpointed(space.layers) for each in others if space.holds(each))
        return sorted(depths)
