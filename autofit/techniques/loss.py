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
    checks_tuning = sets_up_tuning = True

    def set_up(self, builder: Builder, model: nn.Module) -> None:
        model = base_model(model)
        patch(model, chunked_forward(type(model).forward) if builder.candidate.loss == "chunked" else None)
        if builder.workload.whole_logits and builder.workload.trainer_kind.uses_model_loss:
            patch(model, with_a_second_loss(type(model).forward))

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        calls: list[tuple[torch.Size, bool]] = []
        is_chunked = builder.candidate.loss == "chunked"
        head = model.get_output_embeddings() if is_chunked else nn.Identity()
        # The model's own forward hands the head a tensor with a history. A chunk has none.
        with head.register_forward_hook(lambda _, inputs, __: calls.append((inputs[0].shape, inputs[0].is_leaf))):
            yield
        is_whole = any(shape[-2] > 1 and not is_chunk for shape, is_chunk in calls)
        expect(not is_chunked or (calls and not is_whole), "the full logits were computed")
