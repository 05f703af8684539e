"""The rows that a trial's Trainer reads. The measuring changes them before each step."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autofit.data.cutting import last_tokens
from autofit.data.sample import Batch, Kept, Sample, Size, keep
from autofit.data.sizes import Collate
from autofit.records.trial import Kind
from autofit.searching.schedule import SHORTER_ROWS, Step
from autofit.spec.workload import Workload
from autofit.trainers.random_rows import RandomRows

_SIZE_RATIOS = {"confirmation": 1.12, "screen": 2.0}
"""The ratio of one varied batch's size to the next one's."""
_SHORT_ROW_TOKENS = 8


class FullRows(RandomRows):
    """Random rows of the greatest length, for a workload that has no data."""

    relative_size = 1.0

    def __init__(self, workload: Workload, config: Any, micro_batch: int) -> None:
        super().__init__(workload, config, micro_batch)
        self._micro_batch = micro_batch
        self._full_length = workload
        self._short_rows = 0

    def serve(self, step: Step, micro_batches: int) -> None:
        """Become the rows of this step."""
        self._rows = micro_batches * self._micro_batch * self._workload.processes
        self.padded = step.is_padded
        share = 1 if step.varied is None else SHORTER_ROWS[step.varied]
        seq = max(int(share * self._full_length.seq), 2)
        self._workload = self._full_length.model_copy(update={"seq": seq})
        self._short_rows = step.short_passes * self._micro_batch

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = super().__getitem__(index)
        if index < self._short_rows:
            return {name: column[:_SHORT_ROW_TOKENS] for name, column in row.items()}
        return row

    def for_evaluation(self, batch: int) -> list[list[Any]]:
        self.padded = False
        return [[self[index] for index in range(batch)]]

    def batch_bytes(self) -> int:
        """Return the size of one micro-batch."""
        full_row = self[self._short_rows]
        return self._micro_batch * sum(column.nbytes for column in full_row.values())


class SampledRows(torch.utils.data.Dataset):
    """Rows from the sample of the user's data: a typical batch, the worst ones, and some of other sizes."""

    def __init__(self, sample: Sample, *, micro_batch: int, workload: Workload, collate: Collate, kind: Kind) -> None:
        self.sample = sample
        self._micro_batch = micro_batch
        self._collate = collate
        self._processes = workload.processes
        self._seq = workload.seq
        longest = sample.facts.inputs.longest // sample.facts.sequences
        self._cuts_rows = workload.seq < longest  # A shorter `seq` is being tried as a remedy.

        self._typical = sample.typical_batch(micro_batch)
        self._served = self._typical
        self.relative_size = sample.relative_size(self._typical)
        self.worst = [batch for batch in self._worst_of(sample, micro_batch) if _sizes(batch) != _sizes(self._typical)]
        self.varied = sample.varied_batches(micro_batch, _SIZE_RATIOS.get(kind, _SIZE_RATIOS["screen"]))

    def serve(self, step: Step, micro_batches: int) -> None:
        """Become the rows of this step. Its own batch comes last, on top of the gradients of a typical one."""
        earlier = self._typical * (micro_batches - 1)
        # Ranks take batches in turn, so each batch is there once for every rank.
        self._served = earlier * self._processes + self._batch_of(step) * self._processes

    def _batch_of(self, step: Step) -> Batch:
        if step.is_padded:
            longest = self.sample.worst_batches(self._micro_batch)[0]
            return [_ending_in_padding(kept) for kept in longest]
        if step.varied is not None:
            return self.varied[step.varied]
        if step.worst is not None:
            return self.worst[step.worst]
        return self._typical

    def for_evaluation(self, batch: int, sample: Sample | None = None) -> list[list[Any]]:
        """Return the worst batches of an evaluation set's sample. With none, the training rows stand in."""
        sample = sample or self.sample
        batches = self._worst_of(sample, min(batch, sample.facts.rows))
        return [[self._cut_to_seq(kept.row) for kept in each] for each in batches]

    def batch_bytes(self) -> int:
        """Return the size of the largest micro-batch, as it is collated."""
        return max(self._collated_bytes(batch) for batch in (self._typical, *self.worst))

    def _collated_bytes(self, batch: Batch) -> int:
        collated = self._collate([self._cut_to_seq(kept.row) for kept in batch])
        return sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(dict(collated)))

    def _worst_of(self, sample: Sample, rows: int) -> list[Batch]:
        batches = sample.worst_batches(rows)
        if rows == 1:
            padded = self._largest_padded_row(sample)
            if padded is not None and padded is not sample.longest[0]:
                return [*batches, [padded]]
        return batches

    def _largest_padded_row(self, sample: Sample) -> Kept | None:
        """Find the largest row that needs a full mask even alone, since it comes padded or the collator pads it."""
        mask_sizes = {}
        for kept in (sample.longest[0], *sample.odd_ones, sample.shortest):
            mask = self._collate([kept.row]).get("attention_mask")
            if torch.is_tensor(mask) and not mask.all():
                mask_sizes[kept] = mask.numel()
        return max(mask_sizes, key=lambda kept: mask_sizes[kept], default=None)

    def __len__(self) -> int:
        return len(self._served)

    def __getitem__(self, index: int) -> Any:
        return self._cut_to_seq(self._served[index].row)

    def _cut_to_seq(self, row: Any) -> Any:
        return last_tokens(row, self._seq) if self._cuts_rows else row


def _ending_in_padding(kept: Kept) -> Kept:
    return keep(kept.size, kept.row | {"attention_mask": [1] * (kept.size.length - 1) + [0]})


def _sizes(batch: Batch) -> list[Size]:
    return sorted(kept.size for kept in batch)
