"""The gradient that a trainer's real loop takes in one step, small enough to keep."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, set_seed

from autofit.training.reference import models_of
from autofit.worker.hidden_terms import noticing_hidden_terms
from autofit.worker.repeatable import repeatable

_PROJECTED_SIZE, _SIGNS = 256, 2**20
_MIDDLE_STEP = 10_000
_FP16_LOSS_SCALE = 256.0
"""The first scale, 2**16, overflows by design."""


class Gradient(NamedTuple):
    names: list[str]
    projections: torch.Tensor
    """A row for each trainable tensor. Norms and distances are about those of the tensors themselves."""
    elements: torch.Tensor
    hidden_terms: list[str]


class _Taken(Exception):
    """Ends the step before the optimizer makes any state."""


class _TakeGradient(TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Halfway through a long run, because a term of the loss may be zero at the start or at the end."""
        state.global_step, state.max_steps, state.epoch = _MIDDLE_STEP, 2 * _MIDDLE_STEP, args.num_train_epochs / 2

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        raise _Taken


def gradient_of(trainer: Trainer, batches: list[Any], keeps_noise: bool) -> Gradient:
    """The trainer's accumulation must be the number of batches."""
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)  # A loss may pop labels.
    trainer.get_train_dataloader = lambda: loader
    trainer.args.max_grad_norm, trainer.neftune_noise_alpha = 0, None
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = _FP16_LOSS_SCALE
    training_step = trainer.training_step

    def seeded_step(*args: Any, **kwargs: Any) -> Any:
        set_seed(0)
        return training_step(*args, **kwargs)

    trainer.training_step = seeded_step
    trainer.add_callback(_TakeGradient)
    noticing = noticing_hidden_terms() if keeps_noise else contextlib.nullcontext(list[str]())
    with repeatable(trainer, keeps_noise), noticing as hidden_terms, contextlib.suppress(_Taken):
        trainer.train()
    tensors = {name: tensor for name, tensor in trainer.model.named_parameters() if tensor.requires_grad}
    signs = torch.randint(2, (_SIGNS,), generator=torch.Generator().manual_seed(0)).to(trainer.args.device) * 2.0 - 1
    projections = torch.stack([_projected(tensor.grad, signs) for tensor in tensors.values()]).cpu()
    return Gradient(
        list(tensors), projections, torch.tensor([tensor.numel() for tensor in tensors.values()]), hidden_terms
    )


def _projected(gradient: torch.Tensor | None, signs: torch.Tensor) -> torch.Tensor:
    """A count sketch."""
    total = signs.new_zeros(_PROJECTED_SIZE)
    if gradient is not None:
        for index, part in enumerate(getattr(gradient, "_local_tensor", gradient).to_dense().flatten().split(_SIGNS)):
            signed = nn.functional.pad(part * signs[: len(part)], (0, -len(part) % _PROJECTED_SIZE))
            total += signs[index] * signed.view(-1, _PROJECTED_SIZE).sum(0)
    return total


@contextlib.contextmanager
def rounded_differently(trainer: Trainer) -> Iterator[list[float]]:
    """Moves every module's output by up to its last bit, as another kernel or shape would. Yields those bits' sizes.

    Putting the rows in another order would show only how the last sum rounds, and would break a loss over pairs.
    """
    generator, epsilons = torch.Generator().manual_seed(0), [0.0]

    def move(_: nn.Module, __: object, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return None
        is_tf32 = output.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        epsilons.append(max(torch.finfo(output.dtype).eps, is_tf32 * 2**-10))
        # One draw for each channel is enough to make everything after it round anew.
        shifts = epsilons[-1] * (2 * torch.rand(output.shape[-1:], generator=generator) - 1)
        return output + output * shifts.to(output)

    with contextlib.ExitStack() as hooks:
        for module in models_of(trainer).modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(move))
        yield epsilons
