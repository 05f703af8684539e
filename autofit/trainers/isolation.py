"""Calling the user's collator, data set or hook in their own process, without moving its state."""

import io
import pickle
from typing import Any

import cloudpickle
import datasets
import numpy as np
import torch
import transformers

_NEVER_COPIED = (
    type,
    torch.nn.Module,
    datasets.Dataset,
    transformers.PreTrainedTokenizerBase,
    transformers.ProcessorMixin,
)
_MOST_COPIED_ITEMS = 1000
"""A larger container is taken for data, which is only read, and not for state."""


def isolated(original: Any) -> Any:
    """Return a copy with its own counters, generators and closures. It shares models, tokenizers and data.

    What cannot be copied is returned as it is.
    """
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            if not (isinstance(item, _NEVER_COPIED) or _is_large(item)):
                return None
            shared.append(item)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(original)
        return Unpickler(io.BytesIO(buffer.getvalue())).load()
    except Exception:  # It holds an open file, say.
        return original


def _is_large(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.size > _MOST_COPIED_ITEMS
    if torch.is_tensor(item):
        return item.numel() > _MOST_COPIED_ITEMS
    if isinstance(item, list | tuple | dict):
        return len(item) > _MOST_COPIED_ITEMS
    return type(item).__module__.startswith(("pandas.", "pyarrow."))
