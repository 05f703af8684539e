"""Forwards that hold as many logits as another framework's trainer does, where those of the trials would hold fewer.

None changes a loss or a gradient.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from autofit.data.examples.shapes import IGNORED
from autofit.hf.trl import fused_head_replaced
from autofit.models.layers import base_model
from autofit.models.patching import patch


class _LogProbs(NamedTuple):
    """What DPOTrainer reads from its fused head. All but the first two are only logged."""

    log_probs: torch.Tensor
    aux_loss: torch.Tensor | None
    entropy: torch.Tensor
    mean_logits: torch.Tensor
    is_top1: torch.Tensor
    logits: torch.Tensor
    """The frameworks keep the policy's while the reference runs."""


@contextlib.contextmanager
def building_pair_trainer(model: Any, is_scored: bool, has_gradient_buckets: bool) -> Iterator[list[torch.Tensor]]:
    """Make TRL's trainer for pairs that is built inside this block take the memory that a framework's would.

    `is_scored` is for a reward model, and `has_gradient_buckets` for DDP with every weight training. Yields tensors
    for the trainer to hold, which stand for the language model's head that a framework leaves in a reward model.
    """
    held = []
    if is_scored:
        held = _stand_ins_for_head(model, has_gradient_buckets)
        _replace_forward(base_model(model), _scoring_beside(weakref.ref(held[0])))
    adapters = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
    with fused_head_replaced(_add_whole_head):
        yield held
    for parameter, data in adapters.items():
        if parameter.dtype != data.dtype:  # TRL has cast QLoRA's to bf16, which LLaMA-Factory does not.
            parameter.data = data.to(parameter.device)


def _stand_ins_for_head(model: Any, has_gradient_buckets: bool) -> list[torch.Tensor]:
    """Return the head's weight, and then DDP's bucket for its gradient. A tied head takes no memory of its own."""
    embeddings = model.get_input_embeddings().weight
    if model.config.tie_word_embeddings:
        return [embeddings]
    copies = 2 if has_gradient_buckets else 1
    return [torch.zeros_like(embeddings) for _ in range(copies)]


def _replace_forward(model: nn.Module, forward: Callable[..., Any]) -> None:
    vars(model).pop("forward", None)  # That of an earlier trial's trainer.
    patch(model, forward)


def _add_whole_head(model: nn.Module, **_: Any) -> None:
    """Compute all the logits in fp32, and their whole log-softmax, as LLaMA-Factory does. axolotl holds no more."""

    def forward(self: nn.Module, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return type(self).forward(self, *args, **inputs)
        labels = inputs.pop("labels")[:, 1:]
        outputs = type(self).forward(self, *args, **inputs)
        logits = outputs.logits.float()
        aux_loss = outputs.get("aux_loss")
        del outputs
        shifted = logits[:, :-1]
        has_label = labels != IGNORED
        # In one expression, so that the log-softmax is freed at once.
        log_probs = shifted.log_softmax(-1).gather(2, labels.clamp(min=0).unsqueeze(2)).squeeze(2) * has_label
        unknown = torch.full_like(log_probs, torch.nan)  # The entropy would take another copy of the logits.
        return _LogProbs(
            log_probs=log_probs,
            aux_loss=aux_loss,
            entropy=unknown,
            mean_logits=shifted.detach().mean(-1),
            is_top1=shifted.argmax(-1) == labels,
            logits=logits,
        )

    _replace_forward(model, forward)


def _scoring_beside(head: Callable[[], torch.Tensor | None]) -> Callable[..., Any]:
    """Return a reward model's forward that also computes a language model's loss on `head()`, and drops it.

    LLaMA-Factory's does, since its reward model is a language model with a value head.
    """

    def forward(self: Any, *args: Any, **inputs: Any) -> Any:
        if (weight := head()) is None:  # The trainer is gone.
            return type(self).forward(self, *args, **inputs)
        outputs = type(self).forward(self, *args, **inputs | {"output_hidden_states": True})
        last = outputs.hidden_states[-1]
        logits = functional.linear(last, weight.to(last.device))
        if getattr(self.config.get_text_config(), "final_logit_softcapping", None):
            logits = logits.tanh().clone()
        logits.float().log_softmax(-1)  # Only for the memory that it takes.
        return type(outputs)(loss=outputs.loss, logits=outputs.logits)

    return forward


def with_a_second_loss(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    """LLaMA-Factory's v1 trainer takes its loss from the logits, while the model's own loss is still held."""

    def forward(self: nn.Module, *args: Any, **inputs: Any) -> Any:
        outputs = own_forward(self, *args, **inputs)
        if inputs.get("labels") is not None:
            logits = outputs.logits.float()
            logits[:, :-1].contiguous().log_softmax(-1)  # Only for the memory that it takes.
        return outputs

    vars(forward)["__wrapped__"] = own_forward  # Trainer reads the signature.
    return forward
