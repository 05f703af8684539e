"""Finding where the user's own code or choice takes part in a step."""

from typing import Any

from autofit.hf.origin import library_of, users_classes
from autofit.spec.trainer_kinds import loss_over_the_batch

_STEP_METHODS = ("compute_loss", "training_step", "prediction_step")


def own_loss_of(trainer: Any) -> str | None:
    """Name the part of a trainer through which the user shapes the loss, or return None if the loss is stock."""
    if setting := loss_over_the_batch(trainer.args):
        return setting
    function = trainer.compute_loss_func
    if function and library_of(function) is None:
        return "compute_loss_func"
    for name in _STEP_METHODS:
        if name in vars(trainer):
            return f"trainer.{name}"
    for kind in users_classes(type(trainer)):
        for name in _STEP_METHODS:
            if name in vars(kind):
                return f"{kind.__name__}.{name}"
    return None
