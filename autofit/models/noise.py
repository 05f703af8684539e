"""Finding where a model draws random numbers in training."""

import re
from collections.abc import Iterable

_RATES = re.compile(r"drop|jitter")
"""Matches the names of noise rates: dropout, attn_pdrop, layerdrop, drop_path, a router's jitter_noise."""


def noise_rates(owners: Iterable[object]) -> list[tuple[object, str]]:
    """Return each attribute of these modules or configurations that is a rate of noise above zero."""
    rates = []
    for owner in owners:
        for name, rate in getattr(owner, "__dict__", {}).items():
            is_rate = _RATES.search(name) or (name == "p" and "Dropout" in type(owner).__name__)
            if is_rate and isinstance(rate, float) and rate:
                rates.append((owner, name))
    return rates
