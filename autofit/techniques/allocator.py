"""Expandable segments, for the whole process."""

from typing import Any

import torch
from torch import nn

from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect


class Allocator(Applier):
    def before_loading(self, builder: Builder) -> dict[str, Any]:
        if builder.candidate.allocator == "expandable":
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        return {}

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        self.before_loading(builder)

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        if builder.candidate.allocator == "expandable":
            is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            expect(is_expandable, "this platform has no expandable segments")
