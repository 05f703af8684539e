"""Generating, scoring and rewarding within the memory. TRL's own code does each, a piece at a time.

A piece is retried by itself, so whatever comes before or after it, such as a reward function, runs once.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from autofit.hf import rollouts as trl
from autofit.hf.checkpointing import turn_checkpointing_off
from autofit.records.trial import RolloutSizes
from autofit.step.rollouts.pieces import Pieces, Rows, even_pieces
from autofit.step.row_sizes import RowSizes


def reward_models_of(trainer: Any) -> list[nn.Module]:
    return [reward for reward in trainer.reward_funcs if isinstance(reward, nn.Module)]


class RolloutMaker:
    def __init__(self, trainer: Any, sizes: RolloutSizes | None, *, generation_batch: int | None, rows: int) -> None:
        """`generation_batch` is one that the user has named. `rows` at once are known to fit in training."""
        self._trainer = trainer
        self._sizes = sizes
        self._named_batch = generation_batch
        self._rows = rows
        device = trainer.args.device
        self._generation = Pieces("generation", device)
        self._scoring = Pieces("scoring", device)
        self._rewarding = Pieces("the reward model", device)
        self._has_told_of_pieces = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside this block, which is for work without a graph, the trainer generates and scores in pieces."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_checkpointing(trainer.model))
            stack.enter_context(trl.generation_replaced(trainer, self._generate))
            stack.enter_context(trl.scoring_replaced(trainer, self.score))
            for model in reward_models_of(trainer):
                stack.enter_context(mock.patch.object(model, "forward", functools.partial(self._reward, model.forward)))
            yield

    @torch.no_grad()
    def score(self, model: nn.Module, ids: Tensor, mask: Tensor, width: int, has_entropy: bool) -> trl.Scores:
        """Score the last `width` columns of these rows. Where the winner shares prefixes, a prompt runs once."""
        splitter = self._trainer.splitter
        distinct = splitter.distinct if splitter else None
        is_attended = mask.cpu().numpy() > 0
        # The gradient check has shown of such a winner that its rows may move to other columns.
        may_trim = bool(splitter and splitter.batcher)

        def work(rows: Rows) -> trl.Scores:
            start, stop = 0, ids.shape[1]
            if may_trim:
                columns = np.flatnonzero(is_attended[rows].any(axis=0))
                start, stop = int(columns[0]), max(int(columns[-1]) + 1, stop - width + 1)
            own_width = width - (ids.shape[1] - stop)
            with distinct.running() if distinct else contextlib.nullcontext():
                piece = (ids[rows, start:stop], mask[rows, start:stop])
                return trl.score(self._trainer, model, *piece, own_width, has_entropy)

        logps, entropies = torch.zeros((2, len(ids), width), device=ids.device)
        pieces = self._pieces_to_score(ids, is_attended)
        for rows, (own_logps, own_entropies) in self._scoring.run(pieces, work, self._trainer.recovery):
            logps[rows, : own_logps.shape[1]] = own_logps.float()
            entropies[rows, : own_logps.shape[1]] = own_entropies.float()
        return logps, entropies

    def _pieces_to_score(self, ids: Tensor, is_attended: np.ndarray) -> list[Rows]:
        """Return pieces of the scoring batch, or training's own groups if those are fewer."""
        most_rows = self._rows
        if self._sizes:
            most_rows = max(most_rows, self._sizes.scaled(self._sizes.scoring_batch, ids.shape[1]))
        splitter = self._trainer.splitter
        if not (splitter and splitter.distinct):
            return even_pieces(range(len(ids)), most_rows)

        tokens = [row[own, None] for row, own in zip(ids.cpu().numpy(), is_attended, strict=True)]
        sizes = RowSizes(list(map(len, tokens)), [[row] for row in tokens], shares_prefixes=splitter.shares_prefixes)
        pieces = even_pieces(sizes.by_beginning(range(len(ids))), most_rows)
        if splitter.batcher is None:
            return pieces
        groups = [group.rows for group in splitter.batcher.grouper.groups(sizes)]
        return min(pieces, groups, key=lambda way: (sum(map(sizes.distinct, way)), len(way)))

    def _generate(self, prompts: list[list[int]]) -> list[list[int]]:
        def work(rows: Rows) -> list[list[int]]:
            return trl.generate(self._trainer, [prompts[row] for row in rows])

        pieces = even_pieces(range(len(prompts)), self._most_to_generate(prompts))
        finished = self._generation.run(pieces, work, self._trainer.recovery)
        if len(finished) > 1 and not (self._has_told_of_pieces or self._named_batch):
            self._has_told_of_pieces = True
            line = f"autofit: {len(prompts)} completions do not fit at once, so they are generated in {len(finished)}"
            print(f"{line} pieces. The distribution is the same, and the samples differ.", file=sys.stderr, flush=True)
        return [completion for _, completions in finished for completion in completions]

    def _most_to_generate(self, prompts: list[list[int]]) -> float:
        """Shorter prompts than those that were measured may all fit at once."""
        if self._named_batch:
            return self._named_batch
        if self._sizes is None or self._sizes.generation_batch is None:
            return math.inf
        longest = max(map(len, prompts), default=1) + (trl.longest_completion(self._trainer) or 0)
        return self._sizes.scaled(self._sizes.generation_batch, longest)

    def _reward(self, forward: Callable[..., Any], **inputs: Tensor) -> SequenceClassifierOutput:
        count, width = inputs["input_ids"].shape
        most_rows: float = math.inf
        if self._sizes and self._sizes.reward_batch:
            most_rows = self._sizes.scaled(self._sizes.reward_batch, width)

        def work(rows: Rows) -> Tensor:
            return forward(**{name: values[rows] for name, values in inputs.items()}).logits

        finished = self._rewarding.run(even_pieces(range(count), most_rows), work, self._trainer.recovery)
        all_logits: Any = torch.cat([logits for _, logits in finished])
        return SequenceClassifierOutput(logits=all_logits)


@contextlib.contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """TRL would turn it off too, and then on again for every layer, or after an OOM for none."""
    were_on = turn_checkpointing_off(model)
    try:
        yield
    finally:
        for module in were_on:
            module.gradient_checkpointing = True
