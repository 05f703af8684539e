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
"""Between one varied batch and the next in size."""
_SHORT_ROW_TOKENS = 8


class FullRows(RandomRows):
    """With no data: every row is as long as can be."""

    relative_size = 1.0

    def __init__(self, workload: Workload, config: Any, micro_batch: int) -> None:
        super().__init__(workload, config, micro_batch)
        self._micro_batch, self._full = micro_batch, workload
        self._short_rows = 0

    def serve(self, step: Step, micro_batches: int) -> None:
        self._rows, self.padded = micro_batches * self._micro_batch * self._workload.processes, step.is_padded
        share = 1 if step.varied is None else SHORTER_ROWS[step.varied]
        self._workload = self._full.model_copy(update={"seq": max(int(share * self._full.seq), 2)})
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
        return self._micro_batch * sum(column.nbytes for column in self[self._short_rows].values())


class SampledRows(torch.utils.data.Dataset):
    def __init__(self, sample: Sample, micro_batch: int, workload: Workload, collate: Collate, kind: Kind) -> None:
        seq, self._processes = workload.seq, workload.processes
        self.sample, self._seq = sample, seq
        self._shortens = (
            seq < sample.facts.inputs.longest // sample.facts.sequences
        )  # To try a shorter `seq` as a remedy.
        self._micro_batch, self._collate = micro_batch, collate
        self._typical = self._served = sample.typical_batch(micro_batch)
        self.relative_size = sample.relative_size(self._typical)
        self.worst = [batch for batch in self._worst_of(sample, micro_batch) if _sizes(batch) != _sizes(self._typical)]
        self.varied = sample.varied_batches(micro_batch, _SIZE_RATIOS.get(kind, _SIZE_RATIOS["screen"]))

    def serve(self, step: Step, micro_batches: int) -> None:
        """The step's own batch comes last, on top of the gradients of a typical one. Ranks take batches in turn."""
        last = self._typical if step.worst is None else self.worst[step.worst]
        if step.varied is not None:
            last = self.varied[step.varied]
        if step.is_padded:
            last = [_ending_in_padding(kept) for kept in self.sample.worst_batches(self._micro_batch)[0]]
        self._served = self._typical * (micro_batches - 1) * self._processes + last * self._processes

    def for_evaluation(self, batch: int, sample: Sample | None = None) -> list[list[Any]]:
        """With no evaluation set, the training rows stand in."""
        sample = sample or self.sample
        batches = self._worst_of(sample, min(batch, sample.facts.rows))
        return [[self._fitted(kept.row) for kept in each] for each in batches]

    def batch_bytes(self) -> int:
        """Of the largest micro-batch, as it is collated."""
        batches = (self._collate([self._fitted(kept.row) for kept in batch]) for batch in (self._typical, *self.worst))
        return max(sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(dict(batch))) for batch in batches)

    def _worst_of(self, sample: Sample, rows: int) -> list[Batch]:
        """A single row needs a full mask too, if it comes padded, or the collator pads it to some length."""
        batches, padded = sample.worst_batches(rows), {}
        for kept in (sample.longest[0], *sample.odd_ones, sample.shortest) if rows == 1 else ():
            mask = self._collate([kept.row]).get("attention_mask")
            if torch.is_tensor(mask) and not mask.all():
                padded[kept] = mask.numel()
        largest = max(padded, key=padded.__getitem__, default=sample.longest[0])
        return batches if largest is sample.longest[0] else [*batches, [largest]]

    def __len__(self) -> int:
        return len(self._served)

    def __getitem__(self, index: int) -> Any:
        return self._fitted(self._served[index].row)

    def _fitted(self, row: Any) -> Any:
        return last_tokens(row, self._seq) if self._shortens else row


def _ending_in_padding(kept: Kept) -> Kept:
    return keep(kept.size, kept.row | {"attention_mask": [1] * (kept.size.length - 1) + [0]})


def _sizes(batch: Batch) -> list[Size]:
    return sorted(kept.size for kept in batch)
