"""Making a training step give one gradient, however its rows are split, without hiding a term of its loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import Trainer

from autofit.models.backbones import find_whole_backbones
from autofit.models.noise import noise_rates
from autofit.techniques import gradient_caching
from autofit.trainers.held_models import models_of

_DRAWS = 2**13
"""The fewest numbers drawn at once. No row of the check is as long, so its noise does not depend on its padding."""


@contextlib.contextmanager
def repeatable(trainer: Trainer, keeps_noise: bool) -> Iterator[None]:
    """Remove the model's noise and move it off its initial values, and put weights and buffers back on exit.

    With `keeps_noise`, every row gets the same noise. A user's own loss may compare two noisy passes, as R-Drop does.
    """
    model = models_of(trainer)
    with contextlib.ExitStack() as stack:
        if keeps_noise:
            stack.enter_context(_noise_alike_for_every_row(model))
        stack.enter_context(mock.patch.object(gradient_caching, "IS_IN_GRADIENT_CHECK", True))
        stack.enter_context(without_dropout(model))
        stack.enter_context(_off_initial_values(trainer))
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            yield
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before.to(buffer.device)):  # FSDP moves them.
                    buffer.data.copy_(before)


def has_noise(trainer: Trainer) -> bool:
    """Return whether a backbone of the trainer's model draws random numbers in training."""
    parts = (part for backbone, _ in find_whole_backbones(trainer.model) for part in backbone.modules())
    return bool(noise_rates(parts) or trainer.args.neftune_noise_alpha)


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    configs = {}
    for module in model.modules():
        if config := vars(module).get("config"):
            configs[id(config)] = config
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(nn.functional, "dropout", lambda input, *_, **__: input))
        for owner, name in noise_rates((*model.modules(), *configs.values())):
            stack.enter_context(mock.patch.object(owner, name, 0.0))
        yield


@contextlib.contextmanager
def _noise_alike_for_every_row(model: nn.Module) -> Iterator[None]:
    """Make noise differ only by channel, and from one call to the next. The caller seeds each pass alike."""
    uniform = functools.partial(_by_channel, torch.rand)
    normal = functools.partial(_by_channel, torch.randn)

    def drop(rate: float, _: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor | None:
        if output.ndim > 3:  # Attention's weights have positions for channels, and those move with the padding.
            return None
        return output * (uniform(output) >= rate) / (1 - rate)

    def uniform_(tensor: torch.Tensor, low: float = 0, high: float = 1, **_: Any) -> torch.Tensor:
        return tensor.copy_(low + (high - low) * uniform(tensor))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch, rand_like=uniform, randn_like=normal))
        stack.enter_context(mock.patch.object(torch.Tensor, "uniform_", uniform_))
        for module in model.modules():
            if isinstance(module, nn.Dropout) and 0 < module.p < 1:
                stack.enter_context(module.register_forward_hook(functools.partial(drop, module.p)))
        yield


def _by_channel(draw: Callable[..., torch.Tensor], like: torch.Tensor, **options: Any) -> torch.Tensor:
    """Return noise of `like`'s shape that varies only along its last axis."""
    # One number is taken from torch's own generator, whatever the shape. Checkpointing replays that one.
    seed = int(torch.randint(2**31, ()))
    generator = torch.Generator().manual_seed(seed)
    width = like.shape[-1] if like.ndim else 1
    noise = draw(max(width, _DRAWS), generator=generator)[:width].reshape(like.shape[-1:])
    return noise.to(like.device, options.get("dtype") or like.dtype).expand_as(like).clone()


@contextlib.contextmanager
def _off_initial_values(trainer: Trainer) -> Iterator[None]:
    """Give random values to trained tensors that are zero, and move a model away from its reference.

    An adapter that starts at zero hides its partner's gradient. A model equal to its reference hides their ratio.
    """
    generator = torch.Generator().manual_seed(0)
    reference = getattr(trainer, "ref_model", None)
    frozen = set(reference.parameters()) if reference else set()
    trained = [tensor for tensor in models_of(trainer).parameters() if tensor.requires_grad and tensor not in frozen]
    zeros = [tensor for tensor in trained if not tensor.any()]
    scales = []
    if hasattr(trainer, "ref_model"):  # It is None where the reference is the model without its adapters.
        scales = [(tensor, tensor.data.clone()) for tensor in trained if tensor.ndim == 1]
    try:
        for tensor, _ in scales:
            tensor.data.mul_(1 + 0.2 * torch.randn(tensor.shape, generator=generator).to(tensor))
        for tensor in zeros:
            tensor.data.copy_(0.02 * torch.randn(tensor.shape, generator=generator))
        yield
    finally:
        for tensor in zeros:
            tensor.data.zero_()
        for tensor, before in scales:
            tensor.data.copy_(before)
