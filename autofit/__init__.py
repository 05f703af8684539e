"""autofit finds the fastest fine-tuning configuration that fits your device, by running real trials."""

import importlib
from typing import TYPE_CHECKING, Any

from autofit.errors import AutofitError, NothingFits

if TYPE_CHECKING:
    from autofit.api.plan import plan
    from autofit.api.saved import load
    from autofit.api.search import search
    from autofit.api.tuning import tune, tune_trainer
    from autofit.result import Result
    from autofit.techniques.lisa import LisaCallback

__all__ = ["AutofitError", "LisaCallback", "NothingFits", "Result", "load", "plan", "search", "tune", "tune_trainer"]

# Imported on first use, so that `autofit --help` does not wait for torch.
_HOMES = {
    "load": "api.saved",
    "plan": "api.plan",
    "search": "api.search",
    "tune": "api.tuning",
    "tune_trainer": "api.tuning",
    "Result": "result",
    "LisaCallback": "techniques.lisa",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autofit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autofit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
