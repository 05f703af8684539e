"""What a candidate changes about learning, in words and as a rank."""

import functools

from autofit.space.candidate import Candidate
from autofit.space.knobs import KNOBS, METHODS, Effect


def effects(candidate: Candidate) -> list[Effect]:
    found = (knob.effect(candidate) for knob in KNOBS.values() if getattr(candidate, knob.name) is not None)
    return [effect for effect in found if effect is not None]


@functools.lru_cache(maxsize=2**16)
def change_rank(candidate: Candidate) -> tuple[int, int, int]:
    """Lower is less change: by method, then by the number of numerics changes, then by more LISA layers."""
    numerics = sum(effect.kind == "numerics" and effect.counts for effect in effects(candidate))
    method = METHODS.index(candidate.method) if candidate.method in METHODS else len(METHODS)  # From a later release.
    return method, numerics, -(candidate.lisa_layers or 0)


def describe_change(candidate: Candidate) -> str:
    found = effects(candidate)
    if not found:
        return "Exact: the same gradients as plain fp32 training."
    groups = {kind: [effect.words for effect in found if effect.kind == kind] for kind in ("method", "numerics")}
    return " ".join(f"{kind.capitalize()}: {'; '.join(words)}." for kind, words in groups.items() if words)
