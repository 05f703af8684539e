"""Which of the step's own savings a trainer gets.

Only a Trainer that autofit builds or changes can have them, while a trial also answers for bare arguments and exported
configs. So a trial has a saving only if its candidate needs such a Trainer anyway. The user's trainer has them all.
"""

import warnings
from typing import Any, NamedTuple

from autofit.spec.knobs import Candidate


class Savings(NamedTuple):
    trims_backward: bool = False
    """The backward pass ends at the lowest weight that trains."""
    needs_trimming: bool = False
    """Its trials had that too, so it may not fit without."""
    skips_repeats: bool = False
    """`model.train()` and the count of parameters run only when their outcome could differ."""
    filters_loss: bool = False
    """`logging_nan_inf_filter` is applied on the device."""
    counts_labels_ahead: bool = False
    """The chunked loss is told the number of its labels."""


def measured_savings(trainer: Any, candidate: Candidate, users_code: str | None) -> Savings:
    """Return the savings for a trial's trainer, which has its splitter already if it gets one."""
    trims_backward = candidate.backward == "trimmed"
    if not trims_backward and getattr(trainer, "splitter", None) is None:
        return Savings()
    return _savings(candidate, users_code, trims_backward=trims_backward)


def users_savings(candidate: Candidate, users_code: str | None, measured_code: str | None) -> Savings:
    """Return the savings for the user's trainer. Its step has `users_code`, where the trials had `measured_code`."""
    if candidate.backward is None:
        # It was not measured, so it must be sure to cost nothing. A compiled layer would compile once more, and FSDP
        # frees a layer's weights when that layer's input gets its gradient.
        trims_backward = not (users_code or candidate.compile or candidate.parallel == "fsdp")
    else:
        trims_backward = candidate.backward == "trimmed"
    if trims_backward and users_code and users_code != measured_code:
        trims_backward = False
        warnings.warn(
            f"Backward passes go down to the embeddings, as backward=trimmed was not checked with {users_code}. "
            "They may take more memory than was measured. Call autofit.tune_trainer on this trainer.",
            stacklevel=5,
        )
    return _savings(candidate, users_code, trims_backward=trims_backward)


def _savings(candidate: Candidate, users_code: str | None, *, trims_backward: bool) -> Savings:
    # A user's code may add up the loss in a loop of its own, or change the labels without torch's knowing.
    is_stock = users_code is None
    return Savings(
        trims_backward=trims_backward,
        needs_trimming=candidate.backward == "trimmed",
        skips_repeats=True,
        filters_loss=is_stock,
        counts_labels_ahead=is_stock and candidate.loss == "chunked",
    )
