"""The causal language-model loss, a slice of tokens at a time, so that the full logits never exist."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from autofit.data.shapes import IGNORED
from autofit.knobs.loss import LOSS_CHUNKS, chunk_tokens
from autofit.training.knobs.applier import Applier, Builder, expect
from autofit.training.layers import base_model

Transform = Callable[[torch.Tensor, Any], torch.Tensor]


def _unchanged(logits: torch.Tensor, config: Any) -> torch.Tensor:
    return logits


def _soft_capped(logits: torch.Tensor, config: Any) -> torch.Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else torch.tanh(logits / cap) * cap


VERIFIED: dict[str, Transform] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _unchanged),
    **dict.fromkeys(("phi3", "gemma", "olmo2", "smollm3", "gpt2", "gpt_neox"), _unchanged),
    **dict.fromkeys(("gemma2", "gemma3_text"), _soft_capped),
    "cohere": lambda logits, config: logits * config.logit_scale,
    "granite": lambda logits, config: logits / config.logits_scaling,
}
"""What each model type does to its logits after the head. The tests hold every entry to the model's own loss."""


class Loss(Applier):
    def set_up(self, builder: Builder, model: nn.Module) -> None:
        if builder.candidate.loss == "chunked":
            use_chunked_loss(base_model(model))

    @contextlib.contextmanager
    def watch(self, builder: Builder, model: nn.Module) -> Iterator[None]:
        shapes: list[torch.Size] = []
        head = model.get_output_embeddings() if builder.candidate.loss == "chunked" else nn.Identity()
        with head.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
            yield
        expect(all(len(shape) < 3 or shape[1] == 1 for shape in shapes), "the full logits were computed")


def can_chunk(model: nn.Module) -> bool:
    """Remote code may reuse a known model type for something else."""
    return model.config.model_type in VERIFIED and type(model).__module__.startswith("transformers.models.")


def use_chunked_loss(model: nn.Module) -> None:
    """From now on, a call with labels returns the loss and no logits. Without labels it is as before."""
    own_forward = type(model).forward

    @functools.wraps(own_forward)
    def forward(self: nn.Module, *args: Any, labels: torch.Tensor | None = None, **kwargs: Any) -> Any:
        if labels is None:
            return own_forward(self, *args, **kwargs)
        hidden: list[torch.Tensor] = []
        with self.base_model.register_forward_hook(lambda _, __, output: hidden.append(output[0])):
            outputs = own_forward(self, *args, **kwargs | {"logits_to_keep": 1, "return_dict": True})
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
        count = kwargs.get("num_items_in_batch")
        loss = _summed_loss(self, hidden.pop(), targets) / (targets.ne(IGNORED).sum() if count is None else count)
        if outputs.get("aux_loss") is not None:
            loss = loss + self.router_aux_loss_coef * outputs["aux_loss"]
        return type(outputs)(**{**outputs, "loss": loss, "logits": None})

    model.forward = MethodType(forward, model)


def _summed_loss(model: nn.Module, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    head, transform = model.get_output_embeddings(), VERIFIED[model.config.model_type]

    def loss_of(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        logits = transform(head(states), model.config).float()
        return nn.functional.cross_entropy(logits, wanted, ignore_index=IGNORED, reduction="sum")

    hidden, targets = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
    size = chunk_tokens(len(targets), model.config.vocab_size)
    if not torch.is_grad_enabled():
        return torch.stack(list(map(loss_of, hidden.split(size), targets.split(size)))).sum()
    trainable = [parameter for parameter in head.parameters() if parameter.requires_grad]
    return _LossWithGradients.apply(loss_of, size, targets, hidden, *trainable)


class _LossWithGradients(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so nothing is computed twice. Backward only scales them."""

    @staticmethod
    def forward(
        context: Any,
        loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        size: int,
        targets: torch.Tensor,
        hidden: torch.Tensor,
        *parameters: nn.Parameter,
    ) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        sums: list[torch.Tensor] = []
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            with torch.enable_grad():
                states = hidden[rows].detach().requires_grad_()
                loss = loss_of(states, targets[rows])
            hidden_gradient[rows], *gradients = torch.autograd.grad(loss, [states, *parameters])
            # Summing many chunks in half precision would round more than the model's own loss does.
            if not sums and len(targets) > LOSS_CHUNKS * size:
                gradients = [gradient.float() for gradient in gradients]
            sums = list(map(torch.Tensor.add_, sums, gradients)) if sums else gradients
            total += loss.detach()
            del gradients
        context.gradients = [hidden_gradient, *sums]
        return total

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, None, *(gradient.mul_(scale) for gradient in gradients)
