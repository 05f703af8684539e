"""Clearing the card of a user's tensors while the trials need it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from autofit.errors import AutofitError


class _Moved(NamedTuple):
    storage: torch.UntypedStorage
    content: torch.UntypedStorage
    """The storage's copy on the host."""
    tensors: list[torch.Tensor]


@contextlib.contextmanager
def moved_to_host(tensors: Iterable[torch.Tensor], kind: str = "cuda") -> Iterator[None]:
    """Empty the tensors' storage and later fill it again, so that every object, view and tie stays what it was."""
    sharing: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.device.type == kind and tensor.untyped_storage().resizable():
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    moved: list[_Moved] = []
    try:
        for views in sharing.values():
            storage = views[0].untyped_storage()
            content = torch.UntypedStorage(storage.nbytes()).copy_(storage)
            moved.append(_Moved(storage, content, views))
            storage.resize_(0)
        if torch.cuda.is_initialized():
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        yield
    finally:
        _put_back(moved)


def _put_back(moved: list[_Moved]) -> None:
    """Fill every storage again. A second Ctrl-C waits until the weights are whole."""
    problem: BaseException | None = None
    while moved:
        try:
            while moved:
                try:
                    _refill(moved[-1])
                except RuntimeError as error:  # There is no room on the card.
                    _leave_on_host(moved[-1])
                    message = f"Part of the model could not go back on the card, and is whole in host memory: {error}"
                    problem = problem or AutofitError(message)
                moved.pop()
        except KeyboardInterrupt as interrupt:
            problem = problem or interrupt
    if problem:
        raise problem


def _refill(moved: _Moved) -> None:
    moved.storage.resize_(moved.content.nbytes())
    moved.storage.copy_(moved.content)


def _leave_on_host(moved: _Moved) -> None:
    for tensor in moved.tensors:
        on_host = torch.empty(0, dtype=tensor.dtype)
        tensor.data = on_host.set_(moved.content, tensor.storage_offset(), tensor.shape, tensor.stride())
