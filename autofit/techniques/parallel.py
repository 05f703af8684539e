"""Where each rank loads its model, and the check that DDP or FSDP then ran."""

import os
from typing import Any

from torch import nn

from autofit.devices.ranks import local_bytes, rank_count
from autofit.techniques.applier import Applier, Builder, Call, Trainer, expect


class Parallel(Applier):
    checks_tuning = True

    def before_loading(self, builder: Builder) -> dict[str, Any]:
        if builder.candidate.parallel == "fsdp":
            # FSDP moves each layer to the card as it shards it, so the whole model never has to fit there.
            return {"device_map": {"": "cpu"}}
        card = int(os.environ.get("LOCAL_RANK", 0)) if builder.candidate.parallel else 0
        return {"device_map": {"": builder.device_type.torch_device(card)}}

    def verify(self, builder: Builder, trainer: Trainer, calls: list[Call]) -> None:
        """Asked for FSDP where it has none, Trainer runs DDP without a word."""
        processes = builder.workload.processes
        expect(rank_count() == processes, f"{rank_count()} processes ran, not {processes}")
        if builder.candidate.parallel == "fsdp":
            weights = list(trainer.model.parameters())
            whole_bytes = sum(weight.numel() * weight.element_size() for weight in weights)
            share = sum(map(local_bytes, weights)) / whole_bytes
            expect(share <= 1.1 / processes, f"FSDP did not shard: a rank holds {share:.0%} of the weights")
        elif builder.candidate.parallel == "ddp":
            wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)  # Inside torch.compile.
            expect(isinstance(wrapped, nn.parallel.DistributedDataParallel), "DDP did not take effect")
