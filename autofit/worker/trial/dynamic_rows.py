"""The passes by which a trial judges whether dynamic batching fits: the worst possible, and some of other sizes."""

import itertools
import math
import random
from typing import Any

from transformers import Trainer

from autofit.data.sample import Batch
from autofit.errors import KnobHadNoEffect
from autofit.hf.trainer import collator_of
from autofit.runner.messages import Job
from autofit.searching.schedule import Shape, Step, lisa_draws
from autofit.spec.knobs.batching import most_rows_on_a_rank
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.step.dynamic_batching import DynamicBatcher, RowGroup
from autofit.step.regrouping import Row
from autofit.step.row_sizes import RowSizes
from autofit.worker.trial.rows import SampledRows

FEW_TOKENS = 8
_SIZE_RATIO = 1.15
"""The ratio of one varied pass's size to the next one's."""


class DynamicRows(SampledRows):
    """Trainer reads a typical batch, and the batcher runs a step's own passes in its place."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        assert job.inputs.sample is not None
        super().__init__(
            job.inputs.sample,
            micro_batch=job.candidate.micro_batch,
            workload=job.context.workload,
            collate=collator_of(trainer),
            kind=job.kind,
        )
        self._job = job
        self._is_flat = job.candidate.batching == "flat"
        self._layers = len(job.context.model.layers)
        self._step_rows = most_rows_on_a_rank(job.candidate, job.context.workload)
        self._splitter = trainer.splitter
        self.batcher: DynamicBatcher = trainer.splitter.batcher
        self.lengths = self.sample.lengths_under(self.batcher.batching)
        # From a batch of two unequal rows, the regrouper learns how the collator pads.
        self.rows_of([self._collated([self.sample.shortest, self.sample.longest[0]])])
        self._longest_row = self.rows_of([self._collated(self.sample.longest[:1])])[0]

    def _collated(self, batch: Batch) -> Any:
        return self._collate([kept.row for kept in batch])

    def rows_of(self, batches: list[Any]) -> list[Row]:
        rows = self.batcher.regrouper.rows_of(batches)
        if rows is None:
            raise KnobHadNoEffect("its batches cannot be taken apart into rows of tokens")
        return rows

    def serve(self, step: Step, micro_batches: int) -> None:
        super().serve(step, micro_batches)
        self.force(step.shapes)

    def force(self, shapes: tuple[Shape, ...]) -> None:
        """Make the batcher run passes of these shapes in every step, whatever the step's rows are."""
        self._splitter.forced = [RowGroup(self._rows_of_shape(shape), shape.depth) for shape in shapes]

    def stop_forcing(self) -> None:
        self._splitter.forced = None

    def steps(self) -> list[Step]:
        """Return the trial's steps. A screen tries only the first budget, and a confirmation tries all."""
        first_draw = lisa_draws(self._job.candidate, self._job.context.model, checkpointed=[])[0]
        small_step = Step(draw=first_draw, shapes=(self._small_pass(),))
        if self._job.kind == "confirmation":
            return self._confirmation_steps(small_step)
        depth, tokens = self.batcher.batching.budgets[0]
        shapes = self._fullest_passes(depth, tokens, with_short_rows=True)
        return [small_step, *self._steps_at(depth, shapes, every_draw=False)]

    def _confirmation_steps(self, small_step: Step) -> list[Step]:
        """Run each budget's fullest passes, evaluate and save, and repeat the extremes: a save can leave memory."""
        batching = self.batcher.batching
        worst: list[Step] = []
        after_saving: list[Step] = []
        for index, (depth, tokens) in enumerate(batching.budgets):
            is_first_or_last = index in (0, len(batching.budgets) - 1)
            shapes = self._fullest_passes(depth, tokens, with_short_rows=is_first_or_last)
            if self._is_flat:
                shapes += self._passes_with_most_spare(depth, tokens, batching.spare_size(index))
            if self._job.candidate.share_prefixes:
                shapes += self._half_shared_passes(depth, tokens, batching.spare_size(index))
            worst += self._steps_at(depth, shapes, every_draw=is_first_or_last)
            if is_first_or_last:
                after_saving += self._steps_at(depth, shapes[:1], every_draw=False)
        _, largest_budget = batching.budgets[-1]
        if batching.longest > largest_budget:
            longest_alone = Shape((batching.longest,), batching.safest_depth)
            worst += self._steps_at(batching.safest_depth, [longest_alone], every_draw=True)
            after_saving.append(worst[-1])
        varied = small_step._replace(shapes=self._varied_passes())
        return [small_step, varied, *worst, small_step._replace(evaluates_and_saves=True), *after_saving]

    def _small_pass(self) -> Shape:
        """Return the pass that every step begins with, so that a worst pass comes on top of existing gradients."""
        tokens = min(FEW_TOKENS, self.batcher.batching.longest)
        depth = self._job.candidate.checkpointed(self._layers)  # The audit expects the fixed split's.
        return Shape((tokens,), depth)

    def _steps_at(self, depth: int, shapes: list[Shape], *, every_draw: bool) -> list[Step]:
        """Return steps that run these passes, with the worst of LISA's draws or with all of its extreme ones."""
        context = self._job.context
        checkpointed = checkpointed_layers(depth, self._layers, context.workload.has_uniform_layers)
        draws = lisa_draws(self._job.candidate, context.model, checkpointed)
        if not every_draw:
            draws = draws[:1]
        small = self._small_pass()
        steps = []
        for draw in draws:
            if draw:
                steps.append(Step(draw=draw, shapes=(small,)))  # Makes the drawn layers' optimizer state.
            steps.append(Step(draw=draw, shapes=(small, *shapes)))
        return steps

    def _fullest_passes(self, depth: int, budget: int, *, with_short_rows: bool) -> list[Shape]:
        """Return the passes that may need the most memory under a budget of so many tokens.

        Attention makes the longest rows the worst. Many short rows are tried too, as each row may cost by itself.
        """
        longest = self.batcher.batching.longest
        tokens = min(budget, self._job.candidate.micro_tokens)
        longest_rows = tokens // longest
        passes = self._filled_with_long_rows(tokens)
        most_rows = max(min(self._step_rows, tokens // 2), 1)
        if with_short_rows and most_rows > longest_rows + 2:
            passes.append([min(tokens // most_rows, longest)] * most_rows)
        for lengths in passes:  # Only a batch that has padding gets a full mask.
            lengths[-1] = max(lengths[-1] - 1, 1)
        if longest_rows < 2:
            passes.append([min(budget, longest)])
        return [Shape(tuple(length for length in lengths if length > 0), depth) for lengths in passes]

    def _passes_with_most_spare(self, depth: int, budget: int, spare_size: float) -> list[Shape]:
        """Return the widest pass of all a step's rows that fills the budget, mostly with what the layers skip.

        But for attention's masks, a pass's memory is linear in its tokens and its spare positions. So this pass and the
        fullest bound the others.
        """
        sequences = self._job.context.workload.trainer_kind.sequences
        others = self._step_rows * sequences - 1
        room = budget * sequences
        # One sequence is all tokens, and the others are as wide as they could be with none.
        width = min(int(room / (1 + spare_size * others)), self.batcher.batching.longest)
        if width < 2 or spare_size >= 1:
            return []
        # What room is left turns some of each other sequence's spare positions into tokens.
        own_tokens = (room - width * (1 + spare_size * others)) / (others * (1 - spare_size))
        own_tokens = min(own_tokens, (self._job.candidate.micro_tokens * sequences - width) / others, width)
        own = max(int(own_tokens), 1)
        if self._job.candidate.share_prefixes:  # A shared position takes more than a padded one, for its keys.
            return [Shape((width,) * self._step_rows, depth, shared=width - own)]
        return [Shape((width, *[own] * (self._step_rows - 1)), depth)]

    def _half_shared_passes(self, depth: int, budget: int, spare_size: float) -> list[Shape]:
        """Return the longest rows that share their first half and fill the budget. They have the largest masks."""
        sequences = self._job.context.workload.trainer_kind.sequences
        longest = self.batcher.batching.longest
        shapes = []
        for rows in range(1, self._step_rows + 1):
            others = rows * sequences - 1
            within_budget = budget * sequences / (1 + others * (1 + spare_size) / 2)
            within_limit = self._job.candidate.micro_tokens * sequences / (1 + others / 2)
            width = int(min(within_budget, within_limit, longest))
            if others and width >= FEW_TOKENS:
                shapes.append(Shape((width,) * rows, depth, shared=math.ceil(width / 2)))
            if others and width < longest:
                break
        return shapes[-2:]

    def _filled_with_long_rows(self, tokens: int) -> list[list[int]]:
        """Return the rows' lengths for each way to fill a pass of several rows with the longest that it can have."""
        longest = self.batcher.batching.longest
        longest_rows, rest = divmod(tokens, longest)
        if longest_rows >= self._step_rows:
            return [[longest] * self._step_rows]
        ways = []
        if rest or longest_rows < 2:
            count = max(longest_rows + 1, 2)
            ways.append([tokens // count] * count)
        if longest_rows >= 2:
            ways.append([longest] * longest_rows)
        return ways

    def _varied_passes(self) -> tuple[Shape, ...]:
        """Return passes of every size in a random order, which leave memory in pieces as a long run does."""
        batching = self.batcher.batching
        grouper = self.batcher.grouper
        generator = random.Random(0)
        _, largest_budget = batching.budgets[-1]
        most_tokens = min(largest_budget, self._job.candidate.micro_tokens)
        shapes = []
        for tokens in _sizes_below(most_tokens):
            drawn_length = min(max(generator.choice(self.lengths), FEW_TOKENS), batching.longest)
            count = min(math.ceil(tokens / drawn_length), self._step_rows)
            lengths = [min(tokens // count, batching.longest)] * count
            if count > 1:
                lengths[-1] -= 1  # So that the batch has padding.
            depth = grouper.group(list(range(count)), RowSizes(lengths)).depth
            shapes.append(Shape(tuple(lengths), depth))
        if not shapes:
            return (Shape((min(most_tokens, batching.longest),), batching.safest_depth),)
        return tuple(generator.sample(shapes, len(shapes)))

    def _rows_of_shape(self, shape: Shape) -> list[Row]:
        rows = list(map(self._row_of, shape.lengths))
        if not self._job.candidate.share_prefixes:
            return rows
        # All are made from one real row. So each sequence gets its own number, in two ordinary tokens.
        base = max((self._job.context.workload.vocabulary or 0) // 4, 2)
        sequences = [sequence for row in rows for sequence in row.columns["input_ids"].view(row.tokens, -1).T]
        for number, ids in enumerate(sequences):
            digits = ids[shape.shared : shape.shared + 2]
            digits.copy_(base + ids.new_tensor([number % base, number // base % base])[: len(digits)])
        return rows

    def _row_of(self, length: int) -> Row:
        """Make a row of this length. If rows have targets, its own is the same share of the longest target."""
        batching = self.batcher.batching
        target = 0
        if self._longest_row.target_tokens:
            target = max(length * batching.longest_target // batching.longest, 1)
        return self.batcher.regrouper.fullest(self._longest_row, length, target)


def _sizes_below(most_tokens: int) -> list[int]:
    """Return distinct numbers of tokens that shrink by `_SIZE_RATIO`, down to `FEW_TOKENS`."""
    sizes = []
    for power in itertools.count(1):
        size = int(most_tokens / _SIZE_RATIO**power)
        if size < FEW_TOKENS:
            break
        if size not in sizes:
            sizes.append(size)
    return sizes
