"""What differs between the supported releases of transformers: 5.23 renamed gradient checkpointing."""

from collections.abc import Mapping
from typing import Any

OLD_CHECKPOINTING = "gradient_checkpointing"
NEW_CHECKPOINTING = "activation_checkpointing"
CHECKPOINTING_NAMES = (OLD_CHECKPOINTING, NEW_CHECKPOINTING)
"""Each names a field of TrainingArguments, and begins the names of its options and of a model's switches."""


def has_renamed_checkpointing(transformers_version: str) -> bool:
    major_and_minor = transformers_version.split(".")[:2]
    return tuple(int(part) if part.isdigit() else 0 for part in major_and_minor) >= (5, 23)


def with_checkpointing_names(fields: Mapping[str, Any], *, renamed: bool) -> dict[str, Any]:
    """Return fields of TrainingArguments under the new names if `renamed`, and else under the old ones."""
    if renamed:
        return {name.replace(OLD_CHECKPOINTING, NEW_CHECKPOINTING): value for name, value in fields.items()}
    return {name.replace(NEW_CHECKPOINTING, OLD_CHECKPOINTING): value for name, value in fields.items()}
