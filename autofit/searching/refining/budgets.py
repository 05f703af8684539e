"""How many tokens should fit in a micro-batch at each depth, judging by a winner. Only trials say that they do.

A depth is a number of checkpointed layers.
"""

import bisect
import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

from autofit.data.prefixes import token_shares, trained_sequences
from autofit.data.sample import Batch, Sample
from autofit.records.trial import Trial
from autofit.searching.rules import HostRoom
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import LEAST_SAVING, DynamicBatching, Way
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.precision import BYTES
from autofit.step.grouping import Grouper, fixed_groups
from autofit.step.row_sizes import RowSizes

_MOST_BUDGETS = 6
"""Each budget costs the confirmation a few passes."""
_OF_THE_ROOM = 0.93
"""A guess aims at this share of the memory that is left for activations and logits."""
_TIMES_THE_FLOOR = 30
"""A pass that is over so many times its fixed cost gains under 3% by growing."""
_PREDICTED_STEPS = 12
_PREDICTED_RANKS = 8
_MANY_ROWS = 16
_COPIES_ABOVE_THE_LAYERS = 6
"""The hidden states in fp32 that a position takes outside the layers: its embedding, the last norm's, and gradients."""


class Budget(NamedTuple):
    depth: int
    tokens: int


class Budgets:
    def __init__(
        self, space: Space, winner: Trial, sample: Sample, budget_bytes: int, *, way: Way, floor: float | None = None
    ) -> None:
        """`floor` is the fixed cost of a pass, in tokens, that a search used before it was resumed.

        Estimating it again would rest on a new timing, and so move the budgets.
        """
        workload = space.context.workload
        self._space = space
        self._sample = sample
        self._fixed = winner.candidate
        self.way = way
        self._changes = self._changes_for_the_way()
        self.depths = self._allowed_depths()
        self.known = Budget(self._fixed.checkpointed(space.layers), self._fixed.micro_batch * workload.seq)
        """What the winner has shown to fit."""
        self.deep = self.depths[-1] if way.shares_prefixes else self.known.depth
        """The greater of the two depths that are measured. A beginning is shared by as many rows as one pass holds."""
        self._blank = self._without_budgets(floor)
        lengths = sample.lengths_under(self._blank)
        useful = 1.5 * workload.process_batch * sum(lengths) / len(lengths)  # A large step.
        if not way.shares_prefixes:  # Otherwise a larger group has more to share.
            useful = min(useful, _TIMES_THE_FLOOR * self._blank.floor_tokens)
        self.useful_tokens = max(workload.seq, int(useful))
        """No larger budget is tried."""
        self._most_pinned = self._most_tokens_for_the_host()

        self._held_bytes = 0
        """What the winner holds whatever its batch."""
        self._peak_bytes = winner.peak_bytes or budget_bytes
        self._correction = 1.0
        """How much memory the winner's tokens took, over what the formula says."""
        if parts := winner.breakdown:
            for_tokens = parts.activations_bytes + parts.logits_bytes
            self._held_bytes = sum(parts.parts().values()) - for_tokens
            if for_tokens:
                by_formula = self._bytes_per_token(self.known.depth, self._fixed) * self.known.tokens
                self._correction = max(for_tokens / by_formula, 0.5)
        self._room = _OF_THE_ROOM * (budget_bytes - self._held_bytes)

    def in_smaller_groups(self) -> Iterator["Budgets"]:
        """Yield these budgets with each size of gradient caching that should need less than the winner, largest first.

        A batch that stays whole has no tokens to give up, when packing it takes more than the winner has left.
        """
        space = self._space
        sizes = sorted(filter(None, space.context.workload.owner.caching_choices), reverse=True)
        for size in sizes:
            grouped = self._fixed.changed(checkpointing="none", gradient_caching=size)
            if space.holds(grouped) and space.formula.memory(grouped).total < space.formula.memory(self._fixed).total:
                changed = [name for name in KNOBS if getattr(grouped, name) != getattr(self._fixed, name)]
                smaller = copy.copy(self)
                smaller._changes = {name: getattr(grouped, name) for name in changed}
                smaller._blank = smaller._without_budgets(self._blank.floor_tokens)
                yield smaller

    def candidate(self, dynamic: DynamicBatching, most_tokens: float = math.inf) -> Candidate:
        """Return the winner with this dynamic batching."""
        _, largest_budget = dynamic.budgets[-1]
        return self._changed.with_knobs(**self.way.knobs(micro_tokens=int(min(largest_budget, most_tokens))))

    def first_guess(self) -> int:
        """Return the tokens that should fit at the least depth."""
        return self._within_use(self._room / (self._correction * self._bytes_per_token(self.depths[0], self._changed)))

    def deep_guess(self) -> int:
        """Return the tokens that should fit at the greater depth, given the winner's own peak."""
        leaner = self._bytes_per_token(self.known.depth, self._fixed) / self._bytes_per_token(self.deep, self._changed)
        return self.next_guess(Budget(self.deep, int(self.known.tokens * leaner)), self._peak_bytes)

    def next_guess(self, tried: Budget, needed_bytes: int) -> int:
        """Return the tokens that should fit, given what so many needed at the same depth."""
        for_tokens = max(needed_bytes - self._held_bytes, 1)
        tokens = tried.tokens * self._room / for_tokens
        if self.way.shares_prefixes and for_tokens < self._room:
            # Much of a small pass's memory may not grow with its tokens. Where rows share, that is worth finding out.
            more = (self._room - for_tokens) / self._bytes_per_token(tried.depth, self._changed)
            tokens = max(tokens, tried.tokens + more)
        return self._within_use(min(tokens, 3 * tried.tokens))

    def share_that_fits(self, peak_bytes: int) -> float:
        """Return the share of the token budgets to keep, after a trial of them peaked this high."""
        return self._room / (peak_bytes - self._held_bytes)

    def with_budgets(self, *budgets: Budget, spare_factor: float = 1) -> DynamicBatching:
        """Return dynamic batching with these budgets. A spare position counts for `spare_factor` times its estimate."""
        spare_sizes: tuple[float, ...] = ()
        if self.way.batching == "flat":
            spare_sizes = tuple(min(self._spare_size(depth) * spare_factor, 1) for depth, _ in budgets)
        return self._blank.model_copy(update={"budgets": tuple(map(tuple, budgets)), "spare_sizes": spare_sizes})

    def ladder(
        self, least_tokens: int | None, deep_tokens: int | None = None, share: float = 1, spare_factor: float = 1
    ) -> DynamicBatching:
        """Return a budget for each of several depths, at `share` of what should fit.

        `least_tokens` fitted at the least depth, and `deep_tokens` at the greater one. Either may be unknown.
        """
        deep = self.known
        if deep_tokens and deep_tokens > self.known.tokens:
            deep = Budget(self.deep, deep_tokens)
        least_depth = self.depths[0]
        if least_tokens and least_tokens >= deep.tokens:
            budgets = [Budget(least_depth, self._within_use(share * least_tokens))]
        elif least_tokens is None or least_depth == deep.depth:
            budgets = [Budget(deep.depth, self._within_use(share * deep.tokens))]
        else:
            rising = self._interpolated(Budget(least_depth, least_tokens), deep, share)
            evenly_spaced = {round(n * (len(rising) - 1) / (_MOST_BUDGETS - 1)) for n in range(_MOST_BUDGETS)}
            budgets = [rising[index] for index in sorted(evenly_spaced)]
        return self.with_budgets(*budgets, spare_factor=spare_factor)

    def predicted_gain(self) -> float:
        """Return how many times as fast as the winner's fixed split it should be, on typical steps."""
        if not self.way.regroups:
            return self._predicted_gain_of_whole_batches()
        dynamic = self.ladder(self.first_guess(), self.deep_guess() if self.way.shares_prefixes else None)
        _, most_tokens = dynamic.budgets[-1]
        grouper = Grouper(dynamic, self.way.batching == "flat", most_tokens)
        rows = self._fixed.micro_batch
        workload = self._space.context.workload
        ranks = min(workload.processes, _PREDICTED_RANKS) if self.way.balances_ranks else 1
        fixed_cost = dynamic_cost = 0.0
        for step in self._sample.typical_steps(ranks * workload.process_batch, rows, ranks)[:_PREDICTED_STEPS]:
            by_rank = [self._sizes_of(_drawn_by(rank, ranks, step, rows)) for rank in range(ranks)]
            fixed_cost += max(grouper.cost(fixed_groups(own, rows, self.known.depth)) for own in by_rank)
            dynamic_cost += sum(grouper.cost(grouper.groups(own)) for own in by_rank) / ranks
        return fixed_cost / dynamic_cost

    def _predicted_gain_of_whole_batches(self) -> float:
        rows = self._fixed.micro_batch
        shares = token_shares(self._sample, rows, rows)
        if shares is None:  # Only the collator makes the tokens.
            saving = self._sample.facts.padding_share(rows)
        else:
            saving = shares.padding + shares.shared if self.way.shares_prefixes else shares.padding
        return 1 / (1 - saving) if saving > LEAST_SAVING / 2 else 1

    def _sizes_of(self, step: Batch) -> RowSizes:
        sequences = list(map(trained_sequences, step))
        if self._blank.longest_target or not all(sequences):
            return RowSizes(self._sample.lengths_under(self._blank, step))
        lengths = [max(map(len, own)) for own in sequences]
        return RowSizes(lengths, sequences, shares_prefixes=self.way.shares_prefixes)

    def _changes_for_the_way(self) -> dict[str, str]:
        """Flat groups have many positions for their tokens. The chunked loss makes logits only for their labels."""
        is_stock_loss = self._space.context.workload.owner.own_loss is None
        is_worth_it = self.way.batching == "flat" and self.way.regroups and self._fixed.loss != "chunked"
        if is_stock_loss and is_worth_it and self._space.holds(self._fixed.with_knobs(loss="chunked")):
            return {"loss": "chunked"}
        return {}

    @property
    def _changed(self) -> Candidate:
        return self._fixed.with_knobs(**self._changes)

    @property
    def _has_logits_for_every_position(self) -> bool:
        workload = self._space.context.workload
        is_chunked = self._changed.loss == "chunked" or workload.trainer_kind.chunks_loss
        return bool(workload.owner.users_code or workload.whole_logits) or not is_chunked

    def _spare_size(self, depth: int) -> float:
        """Return the share of a token's memory that a position takes if the layers skip it."""
        model = self._space.context.model
        sequences = self._space.context.workload.trainer_kind.sequences
        key_width = max(model.hidden - (model.repeated_key_width or 0), model.hidden // 8)
        # Each layer that keeps its activations has a copy of a shared token's key and value for every row.
        layers_with_copies = self._space.layers - depth + 2
        copies = layers_with_copies * 2 * key_width * BYTES["fp32" if self._fixed.computes_in_fp32 else "bf16"]
        above = _COPIES_ABOVE_THE_LAYERS * model.hidden * BYTES["fp32"]
        logits = 0.0
        if self._has_logits_for_every_position:
            logits = self._space.formula.memory(self._many_rows(depth, self._changed)).logits / self._many_tokens
        spare = sequences * (copies + above) + logits
        if depth == self._space.layers:  # A layer then peaks in backward, when what lay above it has been freed.
            spare = max(sequences * copies, sequences * above + logits)
        return spare / self._bytes_per_token(depth, self._changed)

    def _spare_cost(self) -> float:
        """Return the share of a token's time that a position takes if the layers skip it."""
        model = self._space.context.model
        outside_the_layers = 0.01 + 0.1 / max(len(model.layers), 1)
        if not self._has_logits_for_every_position:
            return outside_the_layers
        head = model.logits_width * model.hidden
        return outside_the_layers + head / (head + sum(layer.active_parameters for layer in model.layers) + 1)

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
            spare_cost=self._spare_cost(),
            fixed_knobs={knob: getattr(self._fixed, knob) for knob in self._changes},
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

    def _bytes_per_token(self, depth: int, candidate: Candidate) -> float:
        memory = self._space.formula.memory(self._many_rows(depth, candidate))
        return max(memory.activations + memory.logits + memory.working, 1) / self._many_tokens

    def _many_rows(self, depth: int, candidate: Candidate) -> Candidate:
        """Return the candidate at this depth, on so many rows that the optimizer's step is not the peak."""
        mode = "non-reentrant" if depth else "none"
        return candidate.changed(checkpointing=mode, checkpoint_layers=depth, micro_batch=_MANY_ROWS, accumulation=2)

    @property
    def _many_tokens(self) -> int:
        return _MANY_ROWS * self._blank.longest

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


def _drawn_by(rank: int, ranks: int, step: Batch, micro_batch: int) -> Batch:
    """Return a rank's rows of a step. Ranks take its micro-batches in turn."""
    return [kept for place, kept in enumerate(step) if place // micro_batch % ranks == rank]
