"""The search that would confirm a prediction, as a line for a shell."""

import math
from collections.abc import Collection

from autofit import shell_text
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.settings import KEYS, Settings
from autofit.values import GIB, MIB, Share

_OF_THE_PLAN_ALONE = ("gpu", "calibration", "out", "images", "image_size")
_SIZE_UNITS = {"GiB": GIB, "GB": 10**9, "MiB": MIB, "MB": 10**6}


def search_command(request: Request, candidate: Candidate, typed: Collection[str] | None = None) -> str:
    """Return a search with the user's own settings, and the candidate's knobs pinned.

    `typed` holds the keys that were given beside a config. They overrule it even at their default values.
    """
    return shell_text.search_command(_own_settings(request.settings, typed) | _pinned_knobs(request, candidate))


def _own_settings(settings: Settings, typed: Collection[str] | None) -> dict[str, object]:
    if typed is None:
        typed = [key for key in KEYS if key in settings.model_fields_set]
    elif "accumulation" in typed:  # With micro_batch it may have set the batch, and it is not pinned.
        typed = [*typed, "effective_batch"]
    left_out = {*KNOBS, *_OF_THE_PLAN_ALONE}
    if not settings.price:
        left_out.add("price")
    return {key: _as_typed(key, getattr(settings, key)) for key in typed if key not in left_out}


def _pinned_knobs(request: Request, candidate: Candidate) -> dict[str, object]:
    """Return the knobs to pin. An extra at its stock value stays free, unless the user named it."""
    pinned: dict[str, object] = {}
    for knob, value in candidate.knobs().items():
        stays_free = knob in EXTRA_KNOBS and knob not in request.named and value == KNOBS[knob].stock
        if knob != "accumulation" and not stays_free:
            pinned[knob] = value
    return pinned


def _as_typed(key: str, value: object) -> object:
    """Return a setting's value in a form that the command line reads back."""
    if value is None or value == math.inf:
        return "none"
    if key in ("data", "eval_data") and not isinstance(value, str):
        return "FILE"
    if isinstance(value, float) and key in ("epochs", "price"):
        return f"{value:.10g}"
    if isinstance(value, Share):
        return f"{100 * value.fraction:g}%"
    if key in ("memory", "headroom") and isinstance(value, int) and value:
        for unit, size in _SIZE_UNITS.items():
            if value % size == 0:
                return f"{value // size}{unit}"
    return value
