"""torch's Muon for the layers' matrices and AdamW for every other weight, as one optimizer that Trainer can drive.

Adapters count as matrices. Fused experts do not, since torch's Muon takes only two dimensions. Muon keeps torch's own
momentum, and the arguments' `adam_*` fields and `optim` describe the AdamW part. So a run that resumes from a
checkpoint must build its trainer in the same way again.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from autofit.models.weight_shapes import shapes_of
from autofit.spec.optimizer_facts import WeightKind


def muon_for(args: TrainingArguments, model: nn.Module) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """Return the class and its keywords, as Trainer's `get_optimizer_cls_and_kwargs` does."""
    matrices = {weight for weight, shape in shapes_of(model).items() if shape.kind is WeightKind.LAYER_MATRIX}
    betas = (args.adam_beta1, args.adam_beta2)
    return MuonWithAdamW, {"matrices": matrices, "lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}


class MuonWithAdamW(torch.optim.Optimizer):
    """Splits each group into its `matrices`, for Muon, and the rest, for AdamW. `betas` and `eps` are AdamW's.

    Both parts share one state and one list of groups, so schedulers, checkpoints and LISA see an ordinary optimizer.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrices: Collection[nn.Parameter],
        lr: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        # This gives Muon's update the size of AdamW's, so that one learning rate and one weight decay suit both.
        for_muon = {"uses_muon": True, "adjust_lr_fn": "match_rms_adamw"}
        for_adamw = {"uses_muon": False, "betas": betas, "eps": eps, "fused": True}
        split = []
        for group in groups:
            split.append(group | for_muon | {"params": [each for each in group["params"] if each in matrices]})
            split.append(group | for_adamw | {"params": [each for each in group["params"] if each not in matrices]})
        super().__init__([group for group in split if group["params"]], {"lr": lr, "weight_decay": 0.0})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = closure() if closure else None
        for group in self.param_groups:
            # A part is made for one step, because loading a checkpoint replaces both the groups and the state.
            kind = torch.optim.Muon if group["uses_muon"] else torch.optim.AdamW
            part = kind([dict(group)])
            part.state = self.state
            part.step()
        return loss
