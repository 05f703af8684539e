"""What keeps a measurement from holding for a trainer that the user has built."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from autofit.errors import BadInput
from autofit.hf.origin import library_of
from autofit.models.layers import find_layers
from autofit.trainers.field_checks import TUNE_MEASURES_IT
from autofit.trainers.script import BuiltScript

if TYPE_CHECKING:
    from autofit.trainers.builder import Builder


def refuse_own_optimizer(builder: Builder, trainer: Trainer) -> None:
    if trainer.model_init is not None or BuiltScript.of(trainer).owns_optimizer:
        raise BadInput(
            "This trainer has its own model_init or optimizer, or has trained already, and the search measured "
            f"optim={builder.candidate.optim} on a new one. Build it without, or use autofit.tune_trainer."
        )


def refuse_other_sharding(builder: Builder, trainer: Trainer) -> None:
    if (builder.candidate.parallel == "fsdp") != trainer.is_fsdp_enabled:
        raise BadInput(
            "A Trainer takes FSDP when it is built. Build it with result.training_arguments(), or use result.trainer()."
        )


def refuse_other_depth(builder: Builder, trainer: Trainer) -> None:
    layers = len(find_layers(trainer.model))
    if layers != builder.layers:
        raise BadInput(f"This model has {layers} layers, and the one that was measured {builder.layers}.")


def refuse_other_field(key: str, own: Any, measured: Any) -> None:
    """Refuse a field that can no longer be changed, because the trainer has prepared its rows by it."""
    has_shorter_rows = key == "max_length" and own and own < measured
    if own != measured and not has_shorter_rows:
        raise BadInput(f"This trainer was built with {key}={own}. Build it with the measured {key}={measured}.")


def readers_of_logits(trainer: Trainer) -> list[str]:
    readers = [name for name in ("compute_metrics", "compute_loss_func") if getattr(trainer, name)]
    defining_class = next(each for each in type(trainer).__mro__ if "compute_loss" in vars(each))
    if library_of(defining_class) is None:
        readers.append(f"{defining_class.__name__}.compute_loss")
    return readers


def check_use_of_logits(builder: Builder, readers: list[str]) -> None:
    """Refuse these readers of the logits under the chunked loss, and otherwise warn of their memory."""
    in_training = [reader for reader in readers if reader != "compute_metrics"]  # An evaluation can be given less.
    if in_training and builder.candidate.loss == "chunked":
        raise BadInput(
            f"{in_training[0]} needs the logits, and the chunked loss was measured without them. "
            "Use trial=result.best_for(loss='standard'), or search with loss=standard."
        )
    if readers:
        warnings.warn(
            f"The memory that {readers[0]} holds in logits was not measured. {TUNE_MEASURES_IT}", stacklevel=4
        )
