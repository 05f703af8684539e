"""The passes of a trial that judges whether a plan fits: the worst that it can make, and a spread of other sizes."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from autofit.data.sample import Batch
from autofit.errors import KnobHadNoEffect
from autofit.hf.trainer import collator_of
from autofit.runner.messages import Job
from autofit.searching.schedule import Shape, Step, lisa_draws
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.step.dynamic_batching import DynamicBatcher, Pass
from autofit.step.regrouping import Row
from autofit.worker.trial.rows import SampledRows

FEW_TOKENS = 8
_SIZE_RATIO = 1.15
"""Between one varied pass and the next in size."""


class DynamicRows(SampledRows):
    """Trainer reads a typical batch, and the batcher runs a step's own passes in its place."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        assert job.inputs.sample is not None
        collate = collator_of(trainer)
        super().__init__(job.inputs.sample, job.candidate.micro_batch, job.context.workload, collate, job.kind)
        self._job, self._is_flat = job, job.candidate.batching == "flat"
        self.batcher: DynamicBatcher = trainer.dynamic_batcher
        self.lengths = self.sample.lengths_under(self.batcher.plan)
        self.rows_of([self.collated([self.sample.shortest, self.sample.longest[0]])])  # Shows how it pads.
        self._longest = self.rows_of([self.collated(self.sample.longest[:1])])[0]

    def collated(self, batch: Batch) -> Any:
        return self._collate([kept.row for kept in batch])

    def rows_of(self, batches: list[Any]) -> list[Row]:
        if (rows := self.batcher.regrouper.rows_of(batches)) is None:
            raise KnobHadNoEffect("its batches cannot be taken apart into rows of tokens")
        return rows

    def serve(self, step: Step, micro_batches: int) -> None:
        super().serve(step, micro_batches)
        self.force(step.shapes)

    def force(self, shapes: tuple[Shape, ...]) -> None:
        passes = [Pass(list(map(self._row_of, lengths)), depth) for lengths, depth in shapes]
        vars(self.batcher)["passes"] = lambda *_: passes

    def steps(self) -> list[Step]:
        """A screen tries the first budget alone."""
        plan, candidate, model = self.batcher.plan, self._job.candidate, self._job.context.model
        # The audit expects the fixed split's depth. A worst pass comes on top of this one's gradients.
        small = Shape((min(FEW_TOKENS, plan.longest),), candidate.checkpointed(len(model.layers)))

        def at(depth: int, shapes: list[Shape], every_draw: bool) -> Iterator[Step]:
            chosen = checkpointed_layers(depth, len(model.layers), self._job.context.workload.has_uniform_layers)
            for draw in lisa_draws(candidate, model, chosen)[: None if every_draw else 1]:
                yield from [Step(draw=draw, shapes=(small,))] * bool(draw)  # Makes the drawn layers' state.
                yield Step(draw=draw, shapes=(small, *shapes))

        first = Step(draw=lisa_draws(candidate, model, [])[0], shapes=(small,))
        if self._job.kind != "confirmation":
            return [first, *at(plan.budgets[0][0], self._fullest(*plan.budgets[0], True), False)]
        ends = plan.budgets[0], plan.budgets[-1]
        worst: list[Step] = []
        again: list[Step] = []
        for rung in plan.budgets:
            worst += at(rung[0], self._fullest(*rung, rung in ends), rung in ends)
            again += at(rung[0], self._fullest(*rung, False)[:1], False) if rung in ends else ()
        if plan.longest > plan.budgets[-1][1]:
            alone = list(at(plan.safest_depth, [Shape((plan.longest,), plan.safest_depth)], True))
            worst, again = worst + alone, again + alone[-1:]
        varied = first._replace(shapes=self._varied())
        return [first, varied, *worst, first._replace(evaluates_and_saves=True), *again]

    def _fullest(self, depth: int, tokens: int, with_short_rows: bool) -> list[Shape]:
        """Attention makes the longest rows the worst for a number of tokens. Each row may also cost by itself."""
        longest, batch = self.batcher.plan.longest, self._job.context.workload.process_batch
        together = min(tokens, self._job.candidate.micro_tokens)
        whole, rest = divmod(together, longest)
        if whole >= batch:
            fullest = [[longest] * batch]
        elif self._is_flat:
            fullest = [[longest] * whole + [rest] if whole else [together - 1, 1]]
        else:
            count = max(whole + 1, 2)
            fullest = [[together // count] * count] * bool(rest or whole < 2) + [[longest] * whole] * (whole > 1)
        many = max(min(batch, together // 2), 1)
        fullest += [[min(together // many, longest)] * many] * (with_short_rows and many > whole + 2)
        if not self._is_flat:  # Only a batch that has padding gets a full mask.
            fullest = [[*lengths[:-1], max(lengths[-1] - 1, 1)] for lengths in fullest]
        fullest += [[min(tokens, longest)]] * (whole < 1 if self._is_flat else whole < 2)
        return [Shape(tuple(filter(None, lengths)), depth) for lengths in fullest]

    def _varied(self) -> tuple[Shape, ...]:
        """Passes of every size leave memory in pieces, as a long run does."""
        plan, grouper, draw = self.batcher.plan, self.batcher.grouper, random.Random(0)
        top = min(plan.budgets[-1][1], self._job.candidate.micro_tokens)
        sizes = itertools.takewhile(FEW_TOKENS.__le__, (int(top / _SIZE_RATIO**n) for n in itertools.count(1)))
        shapes = []
        for size in dict.fromkeys(sizes):
            length = min(max(draw.choice(self.lengths), FEW_TOKENS), plan.longest)
            count = min(-(-size // length), self._job.context.workload.process_batch)
            lengths = [min(size // count, plan.longest)] * count
            lengths[-1] -= count > 1
            shapes.append(Shape(tuple(lengths), grouper.group(list(range(count)), lengths).depth))
        return tuple(draw.sample(shapes, len(shapes))) or (Shape((min(top, plan.longest),), plan.safest_depth),)

    def _row_of(self, length: int) -> Row:
        plan = self.batcher.plan
        target = self._longest.target_tokens and max(length * plan.longest_target // plan.longest, 1)
        return self.batcher.regrouper.fullest(self._longest, length, target)
