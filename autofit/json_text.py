"""JSON as every reader here takes it: no key with two values, and a fault named by its cause."""

import json
from typing import Any

MAX_DEPTH = 64
"""Pydantic cannot write 256 levels, and no configuration has a tenth of that."""


class Unusable(ValueError):
    """It is JSON, but not to be relied on."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a key that has two different values."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise Unusable(f"the key {key[:80]!r} is given twice; keep one")
    return found


def strict_decoder(**options: Any) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_object, **options)


def read_document(content: bytes, most_depth: int = MAX_DEPTH, **options: Any) -> Any:
    try:
        document = json.loads(content, object_pairs_hook=_object, **options)
    except RecursionError as error:
        raise Unusable(cause_of(error)) from None
    level = [document]
    for _ in range(most_depth):
        level = _values_within(level)
    if level:
        raise Unusable(f"it is nested too deeply, over {most_depth} levels")
    return document


def _values_within(values: list[Any]) -> list[Any]:
    """Return the values that are one level deeper than these."""
    within: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            within += value.values()
        elif isinstance(value, list):
            within += value
    return within


def cause_of(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return getattr(error, "msg", str(error))
