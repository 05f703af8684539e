"""Reaching into transformers' Trainer: its batches, its loaders, and copying one that is already built."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

TRAIN_SAMPLER_METHOD = "_get_train_sampler"
"""The method that a user overrides to change the order of the rows."""

_RUN_STATE = {
    "_created_lr_scheduler",
    "_eval_dataloaders",
    "_memory_tracker",
    "_tr_loss",
    "_train_batch_size",
    "_trial",
    "accelerator",
    "args",
    "callback_handler",
    "control",
    "deepspeed",
    "eval_dataset",
    "gather_function",
    "hub_model_id",
    "is_fsdp_enabled",
    "is_in_train",
    "lr_scheduler",
    "model",
    "model_init",
    "model_wrapped",
    "neftune_hook_handle",
    "optimizer",
    "push_in_progress",
    "state",
    "train_dataset",
}
"""The attributes that belong to one run, which a copy of a Trainer makes for itself."""


def copyable_attributes(trainer: Trainer) -> dict[str, Any]:
    """Return what `rebuild` needs of a built trainer, which includes whatever a subclass has set."""
    return {name: value for name, value in vars(trainer).items() if name not in _RUN_STATE}


def rebuild(trainer: Trainer, attributes: dict[str, Any], **keywords: Any) -> None:
    """Make an emptied trainer a copy of the one that had these attributes. `keywords` go to Trainer's constructor.

    A subclass's constructor cannot be called again, since nothing has kept its arguments.
    """
    vars(trainer).update(attributes)  # The constructor calls methods that a subclass may override.
    Trainer.__init__(
        trainer,
        processing_class=attributes.get("processing_class"),
        compute_metrics=attributes.get("compute_metrics"),
        **keywords,
    )
    vars(trainer).update(attributes)


def collator_of(trainer: Trainer) -> Callable[[list[Any]], Any]:
    """Return the trainer's collator, which first drops the columns that the trainer would."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def prepared_batch(trainer: Trainer, rows: list[Any]) -> Any:
    """Collate rows and move them to the device, as the trainer does before it computes a loss."""
    return trainer._prepare_inputs(collator_of(trainer)(rows))


def moved_to_device(trainer: Trainer, batch: Any) -> Any:
    return trainer._prepare_input(batch)


def columns_kept_by(trainer: Trainer) -> set[str]:
    """Return the columns that `remove_unused_columns` leaves in a row."""
    trainer = copy.copy(trainer)  # It caches the answer.
    trainer._set_signature_columns_if_needed()
    return set(trainer._signature_columns)


def columns_kept_for(model: nn.Module, label_names: Sequence[str]) -> set[str]:
    """Return the columns that a plain Trainer would keep for this model, without building one."""
    trainer = object.__new__(Trainer)
    vars(trainer).update(model=model, label_names=label_names, _signature_columns=None)
    return columns_kept_by(trainer)


def train_on(trainer: Trainer, rows: Any) -> None:
    """Have the trainer train on these rows, in order. The user's code may read `train_dataset`, so that stays."""

    def get_train_dataloader() -> Any:
        return trainer._get_dataloader(rows, "Training", trainer._train_batch_size, is_training=True)

    trainer.get_train_dataloader = get_train_dataloader


def evaluate_in_order(trainer: Trainer) -> None:
    """Take away the evaluation's sampler. One of the user's would index their whole set, not a trial's rows."""
    trainer._get_eval_sampler = lambda *_: None


def reread_batch_sizes(trainer: Trainer) -> None:
    """Make a built trainer follow batch sizes that have changed in its arguments."""
    trainer._train_batch_size = trainer.args.train_batch_size
    vars(trainer).pop("_eval_dataloaders", None)


def guesses_shifted_labels(trainer: Trainer) -> bool:
    """Return whether Trainer takes the model's loss for one that shifts its labels."""
    return getattr(trainer, "_loss_shifts_labels", False)


def ranks_split_the_model(trainer: Trainer) -> bool:
    """Return whether ranks hold parts of the weights or of a row, and so must all make the same passes."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    has_parts = config is not None and config.non_data_parallel_size > 1
    return bool(has_parts or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def loss_to_log(trainer: Trainer, loss: Tensor) -> Tensor:
    """Do what `logging_nan_inf_filter` does, without reading the loss: put the mean since the last log for a NaN."""
    steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
    return loss.where(loss.isfinite(), trainer._tr_loss / steps)


@contextlib.contextmanager
def neftune_paused(embeddings: nn.Module) -> Iterator[float]:
    """Make Trainer's NEFTune hook add nothing inside this block. Yields the alpha that it had."""
    alpha = embeddings.neftune_noise_alpha
    embeddings.neftune_noise_alpha = 0
    try:
        yield alpha
    finally:
        embeddings.neftune_noise_alpha = alpha
