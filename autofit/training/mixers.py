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
        for kind in set(map(type, model.modules()))
        if kind.__module__.startswith("transformers.models.")
        for package, function in _kernels_in(kind.__module__)
        if f"{function}(" in _source(kind) and importlib.util.find_spec(package) is None
    }
    names = getattr(hub_kernels, "_PACKAGE_TO_DISTRIBUTION", {})
    return sorted(names.get(package, package).replace("_", "-") for package in packages)


@functools.cache
def _kernels_in(module: str) -> list[tuple[str, str]]:
    return _HAS_FALLBACK.findall(_source(sys.modules[module]))


def uncalled_linears(model: nn.Module) -> list[str]:
    """Those whose weight a mixer hands straight to a kernel, which would skip an adapter and misread 4 bits."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())  # Every mixer has a short convolution.
        for name, child in module.named_children()
        if isinstance(child, LINEAR_TYPES) and name in _READS_WEIGHT.findall(_source(type(module)))
    ]


@functools.cache
def _source(code: type) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # Defined in a notebook.
        return ""
