"""Which columns of a batch hold images, videos or audio, and which token stands for each in the text."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Words in the names that transformers' processors give their outputs. Video is first, for `pixel_values_videos`.
_WORDS = {
    "video": ("video", "second_per_grid"),
    "audio": ("audio", "input_features", "input_values", "feature_attention_mask"),
    "image": ("image", "pixel", "spatial_shapes", "aspect_ratio"),
}


def media_in(batch: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """Map each modality that the batch holds to its columns: the pixels or features, and what describes them."""
    named: dict[str, dict[str, Tensor]] = {}
    for name, values in batch.items():
        modality = _modality_of(str(name))
        if modality and torch.is_tensor(values) and values.ndim > 0:
            named.setdefault(modality, {})[name] = values
    # A column such as `image_id` alone is only a number for each row.
    return {modality: columns for modality, columns in named.items() if any(each.ndim > 1 for each in columns.values())}


def placeholders_of(config: Any) -> dict[str, int]:
    """Map each modality to the token that the model replaces with its features, if the config names one."""
    tokens = {}
    for modality in _WORDS:
        for name in (f"{modality}_token_index", f"{modality}_token_id"):
            token = getattr(config, name, None)
            if isinstance(token, int):
                tokens[modality] = token
    return tokens


def _modality_of(column: str) -> str | None:
    for modality, words in _WORDS.items():
        if any(word in column for word in words):
            return modality
    return None
