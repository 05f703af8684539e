"""Running a step again on one rank, after the step has already exchanged tensors with the others.

They will not send those again. So what each collective returned is kept, and a later attempt gets that.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, distributed

_WRITING_THEIR_FIRST_ARGUMENT = (
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "broadcast"),
    *("reduce_scatter_tensor", "reduce_scatter_single"),
)


class RecordedCollectives:
    def __init__(self) -> None:
        self._results: list[list[Tensor]] = []
        self._next = 0
        self._is_inside = False
        self._expected_count = 0
        self._has_missed_one = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Record those of one attempt. Trainer's own, between two micro-batches, are not repeated and need none."""
        names = [name for name in _WRITING_THEIR_FIRST_ARGUMENT if hasattr(distributed, name)]
        recorded: dict[str, Any] = {name: self._recorded(getattr(distributed, name)) for name in names}
        self._expected_count = collectives_so_far()
        try:
            with mock.patch.multiple(distributed, **recorded):
                yield
        finally:
            self._has_missed_one |= collectives_so_far() != self._expected_count

    @property
    def position(self) -> int:
        """How many this attempt has called so far, whether they were sent or repeated."""
        return self._next

    def rewind(self) -> bool:
        """Begin the step's collectives anew. Return False if any has not been recorded."""
        self._next = 0
        return not self._has_missed_one

    def _recorded(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(collective).bind(*args, **kwargs).arguments
            if arguments.get("async_op") or self._is_inside:
                return collective(*args, **kwargs)
            first = next(iter(arguments.values()))
            outputs = first if isinstance(first, list) else [first]
            if self._next == len(self._results):
                self._run(lambda: collective(*args, **kwargs), outputs)
            else:
                for output, result in zip(outputs, self._results[self._next], strict=True):
                    output.detach().copy_(result)
            self._next += 1
            return None

        return call

    def _run(self, collective: Callable[[], object], outputs: list[Tensor]) -> None:
        copies = [output.detach().clone() for output in outputs]  # First, since no OOM may come after the exchange.
        before = collectives_so_far()
        self._is_inside = True
        try:
            collective()
        finally:
            self._is_inside = False
        self._results.append([copy.copy_(output.detach()) for copy, output in zip(copies, outputs, strict=True)])
        self._expected_count += collectives_so_far() - before


def collectives_so_far() -> int:
    return distributed.group.WORLD._get_sequence_number_for_group()
