"""Trainer builds the optimizer from the arguments, so it is only checked."""

import torch

from autofit.techniques.applier import Applier, Builder, Trainer, expect
from autofit.techniques.lisa import unwrap_optimizer


class Optimizer(Applier):
    def verify_step(self, builder: Builder, trainer: Trainer) -> None:
        built, wanted = unwrap_optimizer(trainer.optimizer), builder.candidate.optimizer
        expect(built.state, "the optimizer holds no state")
        if wanted.is_bitsandbytes:
            found = getattr(built, "is_paged", None), getattr(getattr(built, "args", None), "optim_bits", None)
            ran_as_asked = found == (wanted.is_paged, wanted.bits)
        else:
            ran_as_asked = isinstance(built, torch.optim.AdamW) and bool(built.defaults.get("fused")) == wanted.is_fused
        expect(ran_as_asked, f"optim={builder.candidate.optim} did not take effect")
