"""A step's completions as plain rows of tokens, which may run in any passes, and the loss of each such pass.

TRL's loss of a micro-batch is a sum over its rows, and what it divides by depends only on the masks. So it gives a
row's true gradient whatever the other rows' scores are, and a pass needs no weight for any type of loss.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autofit.data.examples.shapes import IGNORED
from autofit.errors import BadInput
from autofit.hf import rollouts as trl
from autofit.spec.tasks import Task
from autofit.step.regrouping import LEFT, Regrouper

_PLACE = "place"
"""The column that says which of the step's completions a row is."""
_NOWHERE = -1


class CompletionRegrouper(Regrouper):
    """Rows come padded on both sides, whichever the trials happened to see. A group is padded on the right."""

    def __init__(self, task: Task, pad_token_id: int) -> None:
        super().__init__(task, pad_token_id)
        self._pads_left["input_ids"] = False
        self.padding.add(LEFT)


class Completions:
    def __init__(self, trainer: Any, micro_batches: Sequence[trl.MicroBatch]) -> None:
        if any(batch.get("images") for batch in micro_batches):  # Rows of tokens would train without their pixels.
            raise BadInput(
                f"This step has images, from a prompt or a tool, and autofit runs {type(trainer).__name__} on text "
                "alone. Train without autofit, or leave the images out."
            )
        self._micro_batches = micro_batches
        self._loss = trl.SilentLoss(trainer)
        masks = [batch["completion_mask"] for batch in micro_batches]
        self._starts = [0, *itertools.accumulate(map(len, masks))]
        self._micro_batch_of = [number for number, mask in enumerate(masks) for _ in range(len(mask))]
        self._mask = _stacked(masks).bool()
        self._logps, self._entropies = torch.zeros((2, *self._mask.shape), device=self._mask.device)

        has_tokens = self._mask.any(dim=1)
        advantages = torch.cat([batch["advantages"] for batch in micro_batches])
        has_gradient = has_tokens if trl.learns_from_ties(trainer) else has_tokens & (advantages != 0)
        self._has_gradient, self._is_only_logged = torch.stack([has_gradient, has_tokens & ~has_gradient]).tolist()

    def batches_to_train(self, *, for_each: bool) -> list[dict[str, Tensor]]:
        """Return the rows that have a gradient, in a batch for each micro-batch that has any.

        With `for_each`, any other micro-batch gets a batch too, whose gradient is zero.
        """
        batches = []
        for start, stop, micro_batch in zip(self._starts, self._starts[1:], self._micro_batches, strict=False):
            if rows := [place - start for place in range(start, stop) if self._has_gradient[place]]:
                batches.append(_as_tokens(micro_batch, rows, first_place=start))
            elif for_each:
                batches.append(_two_tokens(micro_batch))
        # The optimizer still moves by its momentum and decay, but only weights whose gradient is there, as zero.
        return batches or [_two_tokens(self._micro_batches[0])]

    def score_the_others(self, score: Callable[[Tensor, Tensor, int], trl.Scores]) -> None:
        """Score the rows that have no gradient, for the logs. `score` takes ids, a mask and the completions' width."""
        numbered = enumerate(self._micro_batches)
        # A step may span two generations, whose prompts are padded to different widths.
        for _, alike in itertools.groupby(numbered, key=lambda each: each[1]["prompt_ids"].shape[1]):
            numbers, micro_batches = zip(*alike, strict=True)
            start, stop = self._starts[numbers[0]], self._starts[numbers[-1] + 1]
            places = [place for place in range(start, stop) if self._is_only_logged[place]]
            if not places:
                continue
            rows = [place - start for place in places]
            ids, mask = (_stacked([_whole(each, part) for each in micro_batches])[rows] for part in ("ids", "mask"))
            width = ids.shape[1] - micro_batches[0]["prompt_ids"].shape[1]
            self._logps[places, :width], self._entropies[places, :width] = score(ids, mask, width)

    def loss_of(self, batch: Mapping[str, Tensor], scores: trl.Scores) -> Tensor:
        """Return a loss with the gradient of this pass's rows. `scores` are those of its labelled tokens."""
        places = batch[_PLACE].tolist() if _PLACE in batch else [_NOWHERE]
        if _NOWHERE in places:
            return scores[0].sum() * 0
        index = batch[_PLACE]
        mask = self._mask[index]
        tables = []
        for known, own in zip((self._logps, self._entropies), scores, strict=True):
            rows = known.new_zeros(mask.shape).masked_scatter(mask, own.float())
            known[index] = rows.detach()
            tables.append(known.index_put((index,), rows))
        numbers = sorted({self._micro_batch_of[place] for place in places})
        losses = [self._loss(self._micro_batches[number], self._part_of(number, *tables)) for number in numbers]
        return torch.stack(losses).sum()

    def scores_of(self, number: int) -> trl.Scores:
        """Return a micro-batch's scores as its passes found them. A gradient ends at them."""
        logps, entropies = self._part_of(number, self._logps, self._entropies)
        return logps.clone().requires_grad_(), entropies

    def _part_of(self, number: int, logps: Tensor, entropies: Tensor) -> trl.Scores:
        rows = slice(self._starts[number], self._starts[number + 1])
        width = self._micro_batches[number]["completion_ids"].shape[1]
        return logps[rows, :width], entropies[rows, :width]


def _whole(micro_batch: trl.MicroBatch, part: str) -> Tensor:
    return torch.cat([micro_batch[f"prompt_{part}"], micro_batch[f"completion_{part}"]], dim=1)


def _stacked(tables: Sequence[Tensor]) -> Tensor:
    width = max(table.shape[1] for table in tables)
    return torch.cat([nn.functional.pad(table, (0, width - table.shape[1])) for table in tables])


def _as_tokens(micro_batch: trl.MicroBatch, rows: list[int], first_place: int) -> dict[str, Tensor]:
    """Return these rows in the columns that they have, since a model may count positions from the first."""
    ids = _whole(micro_batch, "ids")
    index = torch.tensor(rows, device=ids.device)
    ids, mask = ids[index], _whole(micro_batch, "mask")[index]
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, : micro_batch["prompt_ids"].shape[1]] = IGNORED
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, _PLACE: first_place + index}


def _two_tokens(micro_batch: trl.MicroBatch) -> dict[str, Tensor]:
    ids = micro_batch["prompt_ids"][:1, -1:].repeat(1, 2)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids,
        _PLACE: ids.new_full((1,), _NOWHERE),
    }
