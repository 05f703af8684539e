"""Estimating, from the configuration, what a row's images come to in a vision tower and in the language model."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from autofit.errors import BadInput
from autofit.models.layers import find_tower_layers, find_towers
from autofit.spec.facts import ModelFacts
from autofit.spec.workload import Workload
from autofit.values import counted

USUAL_SIDE = 1024
_PIXEL_BYTES = 3 * 4
"""Three channels in fp32."""
_MERGES = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")
"""The keys under which a configuration says how many patches along a side become one token."""


def with_images(facts: ModelFacts, model: nn.Module, workload: Workload) -> tuple[ModelFacts, str]:
    """Return the facts with the cost of a row's images in them, and a note on what was assumed."""
    vision = getattr(model.config, "vision_config", None)
    towers = [tower for tower in find_towers(model).values() if type(getattr(tower, "config", None)) is type(vision)]
    patch_side = getattr(vision, "patch_size", None)
    if not towers or not isinstance(patch_side, int):
        raise BadInput(
            f"model={workload.model} has no vision tower that reads patches. Leave images and image_size out."
        )

    tile_side = _fixed_side(towers[0], vision)
    default_side = tile_side or USUAL_SIDE
    width, height = workload.image_size or (default_side, default_side)
    if tile_side:
        tiles = math.ceil(width / tile_side) * math.ceil(height / tile_side)
        tile_patches = (tile_side // patch_side) ** 2
        how_cut = f"{counted(tiles, 'tile')} of {tile_side}x{tile_side}, the only size that its tower takes"
    else:
        tiles = 1
        tile_patches = math.ceil(width / patch_side) * math.ceil(height / patch_side)
        how_cut = "not resized"

    images = workload.images or 1
    image_patches = tiles * tile_patches
    image_tokens = tiles * _tokens_of(tile_patches, model.config, vision)
    if images * image_tokens >= workload.seq:
        raise BadInput(
            f"images={images} of {width}x{height} come to {images * image_tokens:,} tokens, which seq={workload.seq} "
            "must hold beside the text. Raise seq, or give a smaller image_size."
        )

    in_vision_tower = set(towers[0].modules())
    layers = tuple(
        replace(layer_facts, positions=images * image_patches, span=tile_patches)
        for layer_facts, layer in zip(facts.tower_layers, find_tower_layers(model), strict=True)
        if layer in in_vision_tower
    )
    pixels = images * image_patches * patch_side**2
    assumed = (
        f"Each row is assumed to have {counted(images, 'image')} of {width}x{height} pixels ({how_cut}). Each is "
        f"{image_patches:,} patches and {image_tokens:,} of the row's {workload.seq:,} tokens. The tower is taken to "
        "be frozen, and its cost is estimated, not traced, so no fit is sure. autofit.tune_trainer measures real "
        "images."
    )
    return replace(facts, tower_layers=layers, pixel_bytes=_PIXEL_BYTES * pixels), assumed


def _fixed_side(tower: nn.Module, vision: Any) -> int | None:
    """Return the only side of an image that the tower takes, or None if it takes any.

    Such a tower has learnt a position for each patch, and perhaps one for a class token.
    """
    side = getattr(vision, "image_size", None)
    if not isinstance(side, int):
        return None
    places = (side // vision.patch_size) ** 2
    tables = (weight for name, weight in tower.named_parameters() if "pos" in name and weight.dim() > 1)
    return side if any(table.shape[-2] in (places, places + 1) for table in tables) else None


def _tokens_of(patches: int, config: Any, vision: Any) -> int:
    """Return how many of the language model's tokens a tile of this many patches becomes."""
    if stated := getattr(config, "mm_tokens_per_image", None):
        return int(stated)
    return math.ceil(patches / _merged_side(config, vision) ** 2)


def _merged_side(config: Any, vision: Any) -> float:
    for owner in (config, vision):
        for key in _MERGES:
            if side := getattr(owner, key, None):
                return side
    return 1 / getattr(vision, "pixel_shuffle_ratio", 1)
