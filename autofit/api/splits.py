"""Keeping the user's split of the batch, where another one changes training in a way that no gradient check shows."""

from collections.abc import Callable
from dataclasses import replace

from autofit.errors import BadInput
from autofit.spec.knobs.batching import rope_depends_on_the_split
from autofit.spec.knobs.request import Request
from autofit.spec.workload import Workload

OtherRows = Callable[[int], str | None]
"""Says how the rows of a step would change at this micro-batch, or None if they would not."""


def with_safe_splits(
    request: Request, workload: Workload, other_rows: OtherRows | None = None
) -> tuple[Request, tuple[str, ...]]:
    """Return the request less the splits that change training, and a note that says why. A named split is kept."""
    if workload.owner.keeps_loader:  # Its loader, and each batch's rope, stay as they are.
        return request, ()
    sizes = [int(size) for size in request.choices["micro_batch"]]
    names_split = "micro_batch" in request.named or "accumulation" in request.named
    if names_split or len(sizes) == 1:
        return request, ()
    rope = rope_depends_on_the_split(workload)
    if request.own is None:
        if rope:
            raise BadInput(f"Name the split to train with, as in micro_batch=1: {rope}.")
        return request, ()
    own = request.own.micro_batch
    why_unsafe = {}
    for size in sizes:
        if size == own:
            continue
        if rope:
            why_unsafe[size] = rope
        elif other_rows and (change := other_rows(size)):
            why_unsafe[size] = change
    if not why_unsafe:
        return request, ()
    safe = tuple(size for size in sizes if size not in why_unsafe) or (own,)
    unsafe, reason = next(iter(why_unsafe.items()))
    note = (
        f"The micro-batch is held to {' or '.join(map(str, safe))}. At {unsafe}, {reason}. "
        'micro_batch="any" accepts the change.'
    )
    return replace(request, choices=request.choices | {"micro_batch": safe}), (note,)
