"""Giving a model the chunked loss."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from autofit.models.layers import base_model
from autofit.models.patching import patch
from autofit.techniques.applier import Applier, Builder, expect
from autofit.techniques.chunked_loss import chunked_forward
from autofit.techniques.whole_logits import with_a_second_loss


class Loss(Applier):
    checks_tuning = True
    sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        model = base_model(model)
        patch(model, chunked_forward(type(model).forward) if builder.candidate.loss == "chunked" else None)
        if builder.workload.whole_logits and builder.workload.trainer_kind.uses_model_loss:
            patch(model, with_a_second_loss(type(model).forward))

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        if builder.candidate.loss != "chunked":
            yield
            return
        saw_whole_rows: list[bool] = []

        def see(head: nn.Module, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> None:
            hidden = inputs[0]
            # The model's own forward hands the head a tensor with a history. A chunk has none.
            saw_whole_rows.append(hidden.shape[-2] > 1 and not hidden.is_leaf)

        with model.get_output_embeddings().register_forward_hook(see):
            yield
        expect(saw_whole_rows and not any(saw_whole_rows), "the full logits were computed")
