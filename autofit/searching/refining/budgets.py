"""How many tokens should fit at each depth of checkpointing, beside a winner. Only trials say that they do."""

import bisect
import math

from autofit.data.sample import Sample
from autofit.records.trial import Trial
from autofit.searching.rules import HostRoom
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.step.grouping import Grouper, fixed_groups, typical_steps

Budget = tuple[int, int]
"""A depth and its tokens."""

_MOST_BUDGETS = 6
"""Each costs the confirmation a few passes."""
_OF_THE_ROOM = 0.93
_TIMES_THE_FLOOR = 30
"""A larger pass gains under 3%."""
_PREDICTED_STEPS = 12


class Budgets:
    def __init__(
        self, space: Space, winner: Trial, sample: Sample, budget_bytes: int, floor: float | None = None
    ) -> None:
        """`floor` is that of a search that is resumed. The estimate rests on a timing, and would move the budgets."""
        self._space, self._fixed, workload = space, winner.candidate, space.context.workload
        self.depths = self._allowed_depths()
        seconds = space.formula.seconds(self._fixed.with_knobs(checkpointing="non-reentrant", checkpoint_layers="all"))
        positions = workload.process_batch * workload.seq * workload.typical_share(self._fixed.micro_batch)
        floor = floor or seconds.launch / self._fixed.accumulation / (seconds.compute + seconds.recompute) * positions
        self._blank = DynamicBatching(
            budgets=(),
            safest_depth=self.depths[-1],
            longest=workload.seq,
            longest_target=(workload.target_seq or 0) * workload.task_type.has_target,
            floor_tokens=floor,
            overlap=space.context.device.type.overlap,
            layer_cost=seconds.recompute / seconds.compute / max(space.layers, 1),
        )
        self._lengths = sample.lengths_under(self._blank)
        large_step = 1.5 * workload.process_batch * sum(self._lengths) / len(self._lengths)
        self.useful_tokens = max(workload.seq, int(min(large_step, _TIMES_THE_FLOOR * floor)))
        self._most_pinned = self._most_tokens_for_the_host()
        self.known = self._fixed.checkpointed(space.layers), self._fixed.micro_batch * workload.seq
        """What the winner has shown to fit."""

        parts = winner.breakdown
        passing = parts.activations_bytes + parts.logits_bytes if parts else 0
        self._held = sum(parts.parts().values()) - passing if parts else 0
        self._room = _OF_THE_ROOM * (budget_bytes - self._held)
        by_formula = self._passing_bytes(self.known[0]) * self.known[1]
        self._correction = max(passing / by_formula, 0.5) if passing else 1

    def first_guess(self) -> int:
        """For the least depth."""
        return self._within_use(self._room / (self._correction * self._passing_bytes(self.depths[0])))

    def next_guess(self, tokens: int, needed_bytes: int) -> int:
        return self._within_use(tokens * min(self._room / max(needed_bytes - self._held, 1), 3))

    def plan(self, *budgets: Budget) -> DynamicBatching:
        return self._blank.model_copy(update={"budgets": budgets})

    def ladder(self, least_tokens: int | None, deep_tokens: int | None = None, share: float = 1) -> DynamicBatching:
        """A token's memory falls in a straight line with the depth, from the least one's budget to the winner's."""
        (depth, tokens), least, longest = self.known, self.depths[0], self._blank.longest
        tokens = max(tokens, deep_tokens or 0)
        if least_tokens and least_tokens >= tokens:
            return self.plan((least, self._within_use(share * least_tokens)))
        if least_tokens is None or least == depth:
            return self.plan((depth, self._within_use(share * tokens)))
        budgets: list[Budget] = []
        for each in self.depths:
            inverse = 1 / least_tokens + (1 / tokens - 1 / least_tokens) * (each - least) / (depth - least)
            fitting = self._within_use(share / max(inverse, 1e-12))
            fitting = fitting if each <= depth else min(fitting, longest)  # The line bends toward the last layer.
            budgets += [(each, fitting)] * (not budgets or fitting > budgets[-1][1])
        places = {round(n * (len(budgets) - 1) / (_MOST_BUDGETS - 1)) for n in range(_MOST_BUDGETS)}
        return self.plan(*(budgets[place] for place in sorted(places)))

    def predicted_gain(self, plan: DynamicBatching, batching: str) -> float:
        grouper, rows = Grouper(plan, batching == "flat", plan.budgets[-1][1]), self._fixed.micro_batch
        drawn = typical_steps(self._lengths, self._space.context.workload.process_batch, rows)[:_PREDICTED_STEPS]
        steps = [[self._lengths[place] for place in step] for step in drawn]
        fixed = sum(grouper.cost(fixed_groups(step, rows, self.known[0])) for step in steps)
        return fixed / sum(grouper.cost(grouper.groups(step)) for step in steps)

    def _within_use(self, tokens: float) -> int:
        return int(max(min(round(tokens), self.useful_tokens, self._most_pinned), 2))

    def _most_tokens_for_the_host(self) -> float:
        """Return the largest micro-batch whose offloaded checkpoints the host can pin, at the greatest depth."""
        if not self._fixed.offload:
            return math.inf
        host, workload = HostRoom(self._space.context), self._space.context.workload
        deepest = self._fixed.with_knobs(checkpoint_layers=self.depths[-1])
        sizes = range(1, workload.process_batch * workload.seq + 1)
        return bisect.bisect(sizes, False, key=lambda tokens: not host.holds(deepest, tokens))

    def _passing_bytes(self, depth: int) -> float:
        """For each token, by the formula, on so many rows that the optimizer's moment is not the peak."""
        mode = "non-reentrant" if depth else "none"
        sizes = {"micro_batch": 16, "accumulation": 2, "checkpoint_layers": depth}
        memory = self._space.formula.memory(self._fixed.changed(checkpointing=mode, **sizes))
        return max(memory.activations + memory.logits + memory.working, 1) / (16 * self._blank.longest)

    def _allowed_depths(self) -> list[int]:
        space, fixed = self._space, self._fixed
        others = [fixed.changed(checkpointing="none")]
        deep = (
            fixed if fixed.checkpointing != "none" else fixed.with_knobs(checkpointing="non-reentrant", offload=False)
        )
        others += [deep.with_knobs(checkpoint_layers=count) for count in space.choices["checkpoint_layers"]]
        allowed = filter(space.holds, others) if space.context.model.can_checkpoint_single_layers else ()
        return sorted({each.checkpointed(space.layers) for each in (fixed, *allowed)})
