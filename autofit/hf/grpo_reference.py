"""Giving TRL's GRPOTrainer a reference model. It has no keyword for one, and would load it by the model's name."""

import contextlib
from unittest import mock

from torch import nn


def reference_given(reference: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Inside this block, a GRPOTrainer that is built around a loaded model takes this one as its reference."""
    return mock.patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: reference)
