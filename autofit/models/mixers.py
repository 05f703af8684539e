"""What a layer's mixers (state-space, linear attention or convolution) need, read from their own code.

A search measures whichever implementation runs. A plan always traces the reference one.
"""

import functools
import importlib.util
import inspect
import re
import sys
from typing import Any

from torch import nn

from autofit.hf.models import pip_name
from autofit.models.layers import LINEAR_TYPES, find_layers

_KERNELS_PACKAGE = re.compile(r"""use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)""")
_READS_WEIGHT = re.compile(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))")


def notes_on_kernels(model: nn.Module) -> list[str]:
    """Say what to install, if some layers lack their fast kernels."""
    if not (packages := missing_kernel_packages(model)):
        return []
    return [
        "Some layers run on a reference implementation, which is much slower and larger than their CUDA kernels. "
        f"The figures are for that. On a GPU, first run `pip install {' '.join(packages)}`."
    ]


def missing_kernel_packages(model: nn.Module) -> list[str]:
    """Name the packages to install, as pip knows them. Without one, transformers runs a reference implementation."""
    files = {sys.modules[type(mixer).__module__] for mixer in _mixers(model).values()}
    packages = {package for file in files for package in _KERNELS_PACKAGE.findall(_source(file))}
    return sorted(pip_name(package) for package in packages if not importlib.util.find_spec(package))


def uncalled_linears(model: nn.Module) -> list[str]:
    """Name the linear modules whose weight a mixer hands straight to a kernel.

    The kernel would skip an adapter, and misread 4 bits.
    """
    return [
        f"{path}.{name}"
        for path, mixer in _mixers(model).items()
        for name, child in mixer.named_children()
        if isinstance(child, LINEAR_TYPES) and name in _READS_WEIGHT.findall(_source(mixer.__class__))
    ]


def keeps_a_recurrent_state(model: nn.Module) -> bool:
    """Return whether the model generates from a state that is more than keys and values."""
    return bool(_mixers(model))


def _mixers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the mixers by name. Every kind of them has a short convolution."""
    parts = {part for layer in find_layers(model) for part in layer.modules()}
    mixers = {part for part in parts if any(isinstance(child, nn.Conv1d) for child in part.children())}
    return {path: module for path, module in model.named_modules() if module in mixers}


@functools.cache
def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # Defined in a notebook.
        return ""
