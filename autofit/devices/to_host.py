"""Clearing the card of a user's tensors while the trials need it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from autofit.errors import AutofitError


class _Moved(NamedTuple):
    storage: torch.UntypedStorage
    content: torch.UntypedStorage
    tensors: list[torch.Tensor]


@contextlib.contextmanager
def moved_to_host(tensors: Iterable[torch.Tensor], kind: str = "cuda") -> Iterator[None]:
    """Empties the tensors' storage and fills it again, so that every object, view and tie stays what it was."""
    sharing: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.device.type == kind and tensor.untyped_storage().resizable():
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    moved: list[_Moved] = []
    try:
        for views in sharing.values():
            storage = views[0].untyped_storage()
            moved.append(_Moved(storage, torch.UntypedStorage(storage.nbytes()).copy_(storage), views))
            storage.resize_(0)
        if torch.cuda.is_initialized():
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        yield
    finally:
        _put_back(moved)


def _put_back(moved: list[_Moved]) -> None:
    """A second Ctrl-C waits until the weights are whole again. With no room on the card, they stay on the host."""
    problem: BaseException | None = None
    while moved:
        try:
            while moved:
                storage, content, tensors = moved[-1]
                try:
                    storage.resize_(content.nbytes())
                    storage.copy_(content)
                except RuntimeError as error:
                    for tensor in tensors:
                        on_host = torch.empty(0, dtype=tensor.dtype)
                        tensor.data = on_host.set_(content, tensor.storage_offset(), tensor.shape, tensor.stride())
                    problem = problem or AutofitError(
                        f"Part of the model could not go back on the card, and is whole in host memory: {error}"
                    )
                moved.pop()
        except KeyboardInterrupt as interrupt:
            problem = problem or interrupt
    if problem:
        raise problem
