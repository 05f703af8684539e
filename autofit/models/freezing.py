"""Which weights train, for code that must undo what a pass has done to that."""

from collections.abc import Callable, Iterable

from torch import Tensor


def remember_what_trains(weights: Iterable[Tensor]) -> Callable[[], None]:
    """Return a function that freezes or thaws each of these weights, to be as it is now."""
    flags = [(weight, weight.requires_grad) for weight in weights]

    def restore() -> None:
        for weight, trains in flags:
            if weight.requires_grad != trains:
                weight.requires_grad_(trains)

    return restore
