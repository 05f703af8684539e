"""Where another micro-batch in the arguments would put other rows in a step. A built trainer keeps its loader."""

import math
from typing import Any

import torch
from transformers import TrainingArguments


def other_rows(args: TrainingArguments, dataset: Any, micro_batch: int) -> str | None:
    """Say why steps would get other rows if `args` had this micro-batch at the same effective batch, or return None."""
    own = args.per_device_train_batch_size
    if micro_batch == own:
        return None
    if args.world_size > 1 and (change := _other_rows_in_a_job(args, dataset, micro_batch)):
        return change
    if isinstance(dataset, torch.utils.data.IterableDataset):  # Trainer drops nothing from a stream.
        if args.dataloader_num_workers > 1:
            return "steps get other rows, as a stream's loader workers take turns by the micro-batch"
        return None
    if args.dataloader_drop_last and not hasattr(dataset, "__len__"):
        return "dataloader_drop_last drops a partial micro-batch, so the last step of an epoch may differ"
    if args.dataloader_drop_last:
        batch = own * args.gradient_accumulation_steps
        before = _rows_per_rank(len(dataset), own, args.world_size)
        after = _rows_per_rank(len(dataset), micro_batch, args.world_size)
        if before != after:
            return (
                f"dataloader_drop_last drops a partial micro-batch, so an epoch has {after * args.world_size:,} rows "
                f"in {math.ceil(after / batch):,} steps, where it had {before * args.world_size:,} in "
                f"{math.ceil(before / batch):,}"
            )
    return None


def _other_rows_in_a_job(args: TrainingArguments, dataset: Any, micro_batch: int) -> str | None:
    """Ranks take micro-batches in turn, and rows are repeated until the last turn is full."""
    if not args.average_tokens_across_devices:
        return "ranks get other rows, and each divides by its own labels (average_tokens_across_devices=False)"
    if dataset is None or args.dataloader_drop_last:
        return None
    if not hasattr(dataset, "__len__"):
        return "the end of a stream is filled up with other rows"
    own_turn = args.per_device_train_batch_size * args.world_size
    before = -len(dataset) % own_turn
    after = -len(dataset) % (micro_batch * args.world_size)
    if before != after:
        return f"an epoch repeats {after:,} rows to give every rank a batch, where it repeated {before:,}"
    return None


def _rows_per_rank(rows: int, micro_batch: int, ranks: int) -> int:
    """Count the rows that one rank trains on in an epoch, when a partial micro-batch is dropped."""
    micro_batches = rows // (micro_batch * ranks)
    return micro_batches * micro_batch
