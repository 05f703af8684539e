"""The search that would confirm a prediction, as a line for a shell."""

import math
import shlex
from collections.abc import Collection

from autofit.safe_text import without_secrets
from autofit.spec.knobs import EXTRA_KNOBS, KNOBS, Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.settings import KEYS
from autofit.values import GIB, MIB, Share, format_setting

_OF_THE_PLAN_ALONE = ("gpu", "calibration", "out", "images", "image_size")


def search_command(request: Request, candidate: Candidate, typed: Collection[str] | None = None) -> str:
    """The user's own settings, and the candidate's knobs pinned. Extras at stock stay free, unless they were named.

    `typed` holds the keys that were given beside a config. They overrule it even at their default values.
    """
    settings = request.settings
    if typed is None:
        typed = [key for key in KEYS if key in settings.model_fields_set]
    elif "accumulation" in typed:  # With micro_batch it may have set the batch, and it is not repeated below.
        typed = [*typed, "effective_batch"]
    given = {key: _as_typed(key, getattr(settings, key)) for key in typed if key not in (*KNOBS, *_OF_THE_PLAN_ALONE)}
    given = {key: value for key, value in given.items() if key != "price" or settings.price}
    knobs = {
        knob: value
        for knob, value in candidate.knobs().items()
        if knob != "accumulation" and (knob not in EXTRA_KNOBS or knob in request.named or value != KNOBS[knob].stock)
    }
    pairs = (format_setting(key, value) for key, value in (given | knobs).items())
    return shlex.join(["autofit", "search", *map(without_secrets, pairs)])


def _as_typed(key: str, value: object) -> object:
    if value is None or value == math.inf:
        return "none"
    if key in ("data", "eval_data") and not isinstance(value, str):
        return "FILE"
    if isinstance(value, float) and key in ("epochs", "price"):
        return f"{value:.10g}"
    if isinstance(value, Share):
        return f"{100 * value.fraction:g}%"
    if key in ("memory", "headroom") and isinstance(value, int) and value:
        units = ((GIB, "GiB"), (10**9, "GB"), (MIB, "MiB"), (10**6, "MB"))
        return next((f"{value // size}{unit}" for size, unit in units if value % size == 0), value)
    return value
