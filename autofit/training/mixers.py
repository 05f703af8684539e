"""What state-space, linear-attention and convolution layers need, read from their own code."""

import functools
import importlib.util
import inspect
import re
import sys

from torch import nn
from transformers.integrations import hub_kernels

from autofit.training.layers import LINEAR_TYPES

_HAS_FALLBACK = re.compile(r"""use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)".*?\bdef (\w+)""", re.DOTALL)
_READS_WEIGHT = re.compile(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))")


def missing_kernel_packages(model: nn.Module) -> list[str]:
    """As pip names them. Without one, transformers runs a reference implementation."""
    packages = {
        package
        for kind in _mixer_classes(model)
        for package, function in _HAS_FALLBACK.findall(_source(sys.modules[kind.__module__]))
        if f"{function}(" in _source(kind) and importlib.util.find_spec(package) is None
    }
    names = getattr(hub_kernels, "_PACKAGE_TO_DISTRIBUTION", {})
    return sorted(names.get(package, package).replace("_", "-") for package in packages)


def uncalled_linears(model: nn.Module) -> list[str]:
    """Those whose weight a mixer hands straight to a kernel, which would skip an adapter and misread 4 bits."""
    kinds = _mixer_classes(model)
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if type(module) in kinds
        for name, child in module.named_children()
        if isinstance(child, LINEAR_TYPES) and name in _READS_WEIGHT.findall(_source(type(module)))
    ]


def _mixer_classes(model: nn.Module) -> set[type]:
    """Each has a short convolution."""
    return {type(module) for module in model.modules() if any(isinstance(c, nn.Conv1d) for c in module.children())}


@functools.cache
def _source(code: type) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # Defined in a notebook.
        return ""
