"""Finding where the user's own code or choice takes part in a step."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from autofit.hf.origin import is_library_code, library_of, users_classes
from autofit.hf.rollouts import has_router_loss
from autofit.models.hooks import has_users_gradient_hooks, has_users_hooks
from autofit.spec.trainer_kinds import loss_over_the_batch

_STEP_METHODS = ("compute_loss", "training_step", "prediction_step")
_AROUND_THE_STEP = ("train", "log", "log_metrics")
_OTHER_SUBJECTS = {
    *("dataloader", "sampler", "dataset", "columns", "optimizer", "scheduler", "decay", "callback"),
    *("evaluate", "evaluation", "predict", "prediction", "save", "load", "checkpoint", "hub", "card"),
}
"""A trainer's method with one of these words in its name takes no part in a forward or backward pass."""


def own_loss_of(trainer: Any) -> str | None:
    """Name the part of a trainer through which the user shapes the loss, or return None if the loss is stock."""
    if setting := loss_over_the_batch(trainer.args):
        return setting
    if has_router_loss(trainer):
        return "router_aux_loss_coef"
    for name in ("compute_loss_func", "label_smoother"):
        function = getattr(trainer, name)
        # Before transformers 5.19, TRL puts a string there, to keep Trainer from scaling the loss.
        if callable(function) and library_of(function) is None:
            return name
    for name in _STEP_METHODS:
        if name in vars(trainer):
            return f"trainer.{name}"
    for kind in users_classes(type(trainer)):
        for name in _STEP_METHODS:
            if name in vars(kind):
                return f"{kind.__name__}.{name}"
    return None


def users_code_in(trainer: Any) -> str | None:
    """Name a part of a built trainer's training step that is the user's, or return None if it is all a library's."""
    own_loss = own_loss_of(trainer)
    if own_loss and not own_loss.endswith(".prediction_step"):
        return own_loss
    return _overridden_method(trainer) or users_code_in_model(trainer.model)


def users_code_in_model(model: nn.Module) -> str | None:
    """Name a forward, a loss function or a hook of the user's in this model, or return None."""
    for name, module in model.named_modules():
        if not is_library_code(module.forward):
            return f"{type(module).__name__}.forward"
        if not all(map(is_library_code, _loss_functions_of(module))):
            return f"{type(module).__name__}.loss_function"
        if has_users_hooks([module]):
            return f"a hook on {name or 'the model'}"
    for name, weight in model.named_parameters():
        if has_users_gradient_hooks([weight]):
            return f"a hook on {name}"
    return None


def has_own_training_step(trainer: Any) -> bool:
    """Whether the user's code runs the backward pass, and so may read gradients or change weights inside a step."""
    return any("training_step" in vars(kind) for kind in users_classes(type(trainer)))


def watches_micro_batches(trainer: Any) -> bool:
    """Whether a callback of the user's runs after each micro-batch, and so may read that one's gradient."""
    return watch_micro_batches(trainer.callback_handler.callbacks)


def watch_micro_batches(callbacks: Iterable[Any]) -> bool:
    return not all(is_library_code(callback.on_substep_end) for callback in callbacks)


def sees_micro_batches(trainer: Any) -> bool:
    """Whether a callback or a wrapper of the user's gets each micro-batch. It is quick enough to ask in every step."""
    wrappers = [vars(trainer).get(name) for name in ("training_step", "compute_loss")]
    return watches_micro_batches(trainer) or not all(map(is_library_code, wrappers))


def _loss_functions_of(module: nn.Module) -> list[Any]:
    """Return a transformers model's `loss_function`, and the functions set on it, among which a new one would be."""
    on_class = getattr(type(module), "loss_function", None)
    if on_class is None:
        return []
    set_on_it = [value for value in vars(module).values() if callable(value)]
    return [getattr(on_class, "fget", on_class), *set_on_it]


def _overridden_method(trainer: Any) -> str | None:
    """Find a method that a library's trainer defines and the user has replaced. Any may be called in a step."""
    library_classes = [kind for kind in type(trainer).__mro__ if library_of(kind)]
    for name in sorted({name for kind in library_classes for name in vars(kind)}):
        if name.startswith("__") or name in _AROUND_THE_STEP or _OTHER_SUBJECTS.intersection(name.split("_")):
            continue
        # Past the mixin, which stands in front of the user's class.
        owners = [vars(trainer), *map(vars, type(trainer).__mro__)]
        if any(inspect.isroutine(own := owner.get(name)) and not is_library_code(own) for owner in owners):
            return f"{type(trainer).__name__}.{name}"
    return None
