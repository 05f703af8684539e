"""What transformers knows of its models and keeps private, and what one needs to survive pickling."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.utils import output_capturing

OUTPUT_HOOKS_MARK = "_output_capturing_hooks_installed"
"""Whoever removes a model's hooks must remove this attribute too, or its hidden states come back empty."""


def has_model_class(auto_class: str, config: Any) -> bool:
    """Return whether an auto class, such as "AutoModelForCausalLM", builds a model from this configuration."""
    return type(config) in getattr(transformers, auto_class)._model_mapping


def model_class(auto_class: str, config: Any) -> type[PreTrainedModel]:
    """Return the class that an auto class builds from this configuration. It imports the model's code."""
    return getattr(transformers, auto_class)._model_mapping[type(config)]


def modules_always_in_fp32(model: nn.Module) -> list[str]:
    """Name the modules that `from_pretrained` leaves in fp32, whatever dtype it is asked for."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def modules_never_in_fp16(model: nn.Module) -> list[str]:
    """Name the modules that `from_pretrained` neither casts to fp16 nor quantizes."""
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def pip_name(kernel_package: str) -> str:
    """Return what to install for a package of kernels that a model's code imports."""
    distributions = getattr(hub_kernels, "_PACKAGE_TO_DISTRIBUTION", {})
    return distributions.get(kernel_package, kernel_package).replace("_", "-")


def reduce_for_pickle(item: object) -> tuple[Any, ...] | None:
    """Return how to pickle a part of a model so that its copy still records hidden states. None is for as usual."""
    if item is output_capturing._active_collector:  # The hooks that record them hold it, and it cannot be pickled.
        return getattr, (output_capturing, "_active_collector")
    if isinstance(item, PreTrainedModel):
        return _new_model, *item.__reduce_ex__(2)[1:]
    return None


def _new_model(kind: type[PreTrainedModel]) -> PreTrainedModel:
    """Unpickling skips `__init__`, where a class says which outputs it records."""
    # The registry is a plain dict in transformers 5.17. Later its own `__setitem__` takes a model, not this key.
    dict.__setitem__(output_capturing._CAN_RECORD_REGISTRY, str(kind), kind._can_record_outputs)
    return object.__new__(kind)


def experts_implementation(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)
