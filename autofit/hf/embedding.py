"""Reaching into sentence-transformers: its losses, its loaders and its model card. Nothing here imports it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers import Trainer

LOADER_METHODS = ("get_train_dataloader", "_build_dataloader")
"""A trainer that overrides one of these makes its own batches."""
RUN_STATE = ("_train_dataloader", "evaluator")
"""The trainer's attributes that hold whole data sets, and that a trial does without."""
LOSS_PARTS = "accum_loss_components"
"""The trainer's attribute in which it adds up, for its logs, the parts of a loss that returns several."""


def losses_in(loss: Any) -> dict[str, nn.Module]:
    """Return a trainer's losses by the name of their data set. One for all the sets has an empty name."""
    return dict(loss) if isinstance(loss, Mapping) else {"": loss}


def parts_of_losses(loss: Any, model: nn.Module) -> list[nn.Module]:
    """Return every module of a trainer's losses that is not part of the model."""
    in_model = set(model.modules())
    parts = nn.ModuleList(losses_in(loss).values()).modules()
    return [part for part in list(parts)[1:] if part not in in_model]


def caching_parts(loss: Any, model: nn.Module) -> list[Any]:
    """Return the losses that cache gradients themselves. Matryoshka's says that it does, and has no mini-batch."""
    parts = parts_of_losses(loss, model)
    return [part for part in parts if getattr(part, "uses_gradient_cache", False) and hasattr(part, "mini_batch_size")]


def gathers(loss: nn.Module) -> bool:
    """Whether a loss takes negatives from the other ranks."""
    return any(getattr(part, "gather_across_devices", False) for part in loss.modules())


def mini_batch_of(part: Any) -> int | None:
    """Return the rows that a caching loss runs at once, or None if it counts tokens instead."""
    return None if getattr(part, "mini_batch_num_tokens", None) else part.mini_batch_size


def set_mini_batch(part: Any, rows: int) -> None:
    part.mini_batch_size = rows
    if getattr(part, "mini_batch_num_tokens", None):
        part.mini_batch_num_tokens = None


def remember_losses(loss: Any, model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes what a run does to the losses.

    The trainer puts its wrapper for DDP in the place of each loss's model, and would not replace that wrapper again.
    """
    holders = [part for part in parts_of_losses(loss, model) if part._modules.get("model") is model]
    sizes = [
        (part, {name: value for name, value in vars(part).items() if name.startswith("mini_batch_")})
        for part in caching_parts(loss, model)
    ]

    def restore() -> None:
        for holder in holders:
            holder.model = model
        for part, own in sizes:
            vars(part).update(own)
        for each in losses_in(loss).values():
            each.zero_grad()

    return restore


def remember_loss_parts(trainer: Any) -> Callable[[], None]:
    """Return a function that puts back the sums of the loss's parts in training. Other trainers have none."""
    sums = getattr(trainer, LOSS_PARTS, {}).get("train", {})
    before = {name: value.clone() for name, value in sums.items()}

    def restore() -> None:
        sums.clear()
        sums.update({name: value.clone() for name, value in before.items()})

    return restore


def load_as_trainer_does(trainer: Trainer) -> None:
    """Let a trial's trainer take plain lists of rows, which the library's loaders and samplers refuse."""
    trainer.args.remove_unused_columns = False  # Its own loaders never remove any.
    trainer.evaluator = None
    setattr(trainer, LOSS_PARTS, {"train": {}, "eval": {}})
    trainer.get_eval_dataloader = lambda rows: trainer._get_dataloader(rows, "Evaluation", trainer.args.eval_batch_size)


def keep_card_offline(model: Any) -> None:
    """Each save writes a model card, for which the library would look the model and its data up on the hub."""
    model.model_card_data.local_files_only = True


def own_samplers(args: Any) -> list[str]:
    """Name the arguments that hold a sampler of the user's, where the library's are named by an enum."""
    return [name for name in ("batch_sampler", "multi_dataset_batch_sampler") if callable(getattr(args, name))]


def batch_sizes(trainer: Any) -> Iterator[int]:
    """Yield the size of each batch of one epoch, from samplers that are made for the purpose."""
    loader = trainer._build_dataloader(trainer.train_dataset, trainer.args.train_batch_size, dataset_kind="train")
    return map(len, loader.batch_sampler)


def column_lengths(batch: Mapping[str, Any], column: str) -> list[int] | None:
    """Return the tokens in each row of a collated column, or None if the collator has not tokenized it."""
    if (ends := batch.get(f"{column}_cu_seq_lens_q")) is not None:
        return list(ends.diff().tolist())
    if (mask := batch.get(f"{column}_attention_mask")) is not None:
        return list(mask.sum(-1).tolist())
    if (ids := batch.get(f"{column}_input_ids")) is not None:
        return [ids.shape[-1]] * len(ids)
    return None


def pair_width(model: Any, batch: Mapping[str, Any], first: str, second: str) -> int:
    """Return the tokens that a cross-encoder makes of two texts, with the prompt of a collated batch."""
    features = model.preprocess([(first, second)], prompt=batch.get("prompt"), task=batch.get("task"))
    return int(features["input_ids"].shape[-1])
