"""Where another split of the batch puts other rows in a step, although it leaves each row's gradient as it is."""

import math
from typing import Any

import torch
from transformers import Trainer, TrainingArguments


def other_rows(args: TrainingArguments, dataset: Any, trainer_class: type, micro_batch: int) -> str | None:
    """What would change, if `args` were given this micro-batch at the same effective batch."""
    own = args.per_device_train_batch_size
    if micro_batch == own:
        return None
    if change := _change(args, dataset, trainer_class, micro_batch):
        return f"Steps get other rows at a micro-batch of {micro_batch}: {change}. micro_batch={own} keeps yours."
    return None


def _change(args: TrainingArguments, dataset: Any, trainer_class: Any, micro_batch: int) -> str | None:
    own, batch = args.per_device_train_batch_size, args.per_device_train_batch_size * args.gradient_accumulation_steps
    if isinstance(dataset, torch.utils.data.IterableDataset):  # Trainer drops nothing from a stream.
        return (args.dataloader_num_workers > 1) * (
            "a stream's loader workers take turns by the micro-batch. Resuming a run that had another split would "
            "repeat some rows and miss others"
        )
    if args.dataloader_drop_last and not hasattr(dataset, "__len__"):
        return "dataloader_drop_last drops a partial micro-batch, so the last step of an epoch may differ"
    if args.dataloader_drop_last:
        before, after = (len(dataset) // (size * args.world_size) * size for size in (own, micro_batch))
        if before != after:
            return (
                f"dataloader_drop_last drops a partial micro-batch, so an epoch has {after * args.world_size:,} rows "
                f"in {math.ceil(after / batch):,} steps, where it had {before * args.world_size:,} in "
                f"{math.ceil(before / batch):,}"
            )
    if trainer_class._get_train_sampler is not Trainer._get_train_sampler:
        return "that is, if your _get_train_sampler reads the batch size, which autofit cannot tell"
    return None
