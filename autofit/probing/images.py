"""For `plan`: what a row's images come to in a vision tower and in the language model, by the configuration."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from autofit.errors import BadInput
from autofit.models.layers import find_tower_layers, find_towers
from autofit.spec.facts import ModelFacts
from autofit.spec.workload import Workload

USUAL_SIDE = 1024
_MERGES = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")
"""Each says how many patches along a side become one token."""


def with_images(facts: ModelFacts, model: nn.Module, workload: Workload) -> tuple[ModelFacts, str]:
    """And what was assumed."""
    vision, count = getattr(model.config, "vision_config", None), workload.images or 1
    towers = [each for each in find_towers(model).values() if type(getattr(each, "config", None)) is type(vision)]
    if not towers or not isinstance(patch := getattr(vision, "patch_size", None), int):
        raise BadInput(
            f"model={workload.model} has no vision tower that reads patches. Leave images and image_size out."
        )
    tile = _fixed_side(towers[0], vision)
    width, height = workload.image_size or (tile or USUAL_SIDE,) * 2
    if tile:
        views, patches = math.ceil(width / tile) * math.ceil(height / tile), (tile // patch) ** 2
        cut = f"{views} tile{'s' * (views > 1)} of {tile}x{tile}, the only size that its tower takes"
    else:
        views, patches, cut = 1, math.ceil(width / patch) * math.ceil(height / patch), "not resized"
    tokens = views * _tokens_of(patches, model.config, vision)
    if count * tokens >= workload.seq:
        raise BadInput(
            f"images={count} of {width}x{height} come to {count * tokens:,} tokens, which seq={workload.seq} must hold "
            f"beside the text. Raise seq, or give a smaller image_size."
        )
    own = set(towers[0].modules())
    layers = tuple(
        replace(each, positions=count * views * patches, span=patches)
        for each, layer in zip(facts.tower_layers, find_tower_layers(model), strict=True)
        if layer in own
    )
    assumed = (
        f"Each row is assumed to have {count} image{'s' * (count > 1)} of {width}x{height} pixels ({cut}). Each is "
        f"{views * patches:,} patches and {tokens:,} of the row's {workload.seq:,} tokens. The tower is taken to be "
        "frozen, and its cost is estimated, not traced, so no fit is sure. autofit.tune_trainer measures real images."
    )
    return replace(facts, tower_layers=layers, pixel_bytes=4 * 3 * count * views * patches * patch**2), assumed


def _fixed_side(tower: nn.Module, vision: Any) -> int | None:
    """If it has learnt a position for each patch of one size, and perhaps one for a class token."""
    if not isinstance(side := getattr(vision, "image_size", None), int):
        return None
    places = (side // vision.patch_size) ** 2
    tables = (weight for name, weight in tower.named_parameters() if "pos" in name and weight.dim() > 1)
    return side if any(table.shape[-2] in (places, places + 1) for table in tables) else None


def _tokens_of(patches: int, config: Any, vision: Any) -> int:
    merge = next((side for each in (config, vision) for key in _MERGES if (side := getattr(each, key, None))), None)
    merge = merge or 1 / getattr(vision, "pixel_shuffle_ratio", 1)
    return int(getattr(config, "mm_tokens_per_image", None) or math.ceil(patches / merge**2))
