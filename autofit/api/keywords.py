"""The keywords of the public functions, for `inspect.signature`. Type checkers read keyword_types.pyi."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from autofit.spec.knobs import KNOBS
from autofit.spec.settings import KEYS
from autofit.tuning.request import TUNED_KNOBS, TUNED_SETTINGS

SEARCH_KEYS = tuple(key for key in (*KEYS, *KNOBS) if key != "model")
TUNING_KEYS = tuple(key for key in SEARCH_KEYS if key in TUNED_SETTINGS or key in TUNED_KNOBS)
TRAINER_KEYS = (
    "train_dataset",
    "eval_dataset",
    "data_collator",
    "processing_class",
    "callbacks",
    "compute_loss_func",
    "compute_metrics",
    "preprocess_logits_for_metrics",
    "optimizer_cls_and_kwargs",
    "peft_config",
    "formatting_func",
)
Function = TypeVar("Function", bound=Callable[..., Any])


def takes(keys: Iterable[str]) -> Callable[[Function], Function]:
    """Show `keys` in a function's signature, as unset by default. Its `**` parameter stays, for aliases."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        named = [inspect.Parameter(key, rest.KEYWORD_ONLY, default=None) for key in keys]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *named, rest.replace(annotation=object)])
        function.__annotations__[rest.name] = object  # The stub's names do not exist at run time.
        return function

    return decorate
