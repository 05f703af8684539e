"""The gradient that a trainer's real loop takes in one step, small enough to keep."""

import contextlib
import copy
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, set_seed

from autofit.devices.own_process import multiplies_in_tf32
from autofit.devices.ranks import rank_count
from autofit.step.splitting import Pass, Splitter
from autofit.step.users_code import own_loss_of
from autofit.trainers.held_models import models_of
from autofit.worker.check.fp32 import batch_in_fp32, computing_in_fp32, training_in_fp32
from autofit.worker.check.hidden_terms import noticing_hidden_terms
from autofit.worker.check.repeatable import repeatable
from autofit.worker.check.sketch import Sketcher
from autofit.worker.check.widened import Widened

_MIDDLE_STEP = 10_000
_FP16_LOSS_SCALE = 256.0
"""The check's loss scale. The usual first one, 2**16, overflows by design."""
_TF32_EPSILON = 2**-10


class Gradient(NamedTuple):
    names: list[str]
    projections: torch.Tensor
    """A row for each trainable tensor. Norms and distances are about those of the tensors themselves."""
    elements: torch.Tensor
    """The number of elements in each tensor."""
    epsilon: float
    """The last bit of the coarsest dtype that a gradient was kept in."""
    hidden_terms: list[str]
    """What the loss did that may depend on the whole micro-batch, in words."""
    logged: tuple[tuple[str, float], ...] = ()
    """The numbers that the step's own code has logged, by name and in order."""


class _Taken(Exception):
    """Ends the step before the optimizer makes any state."""


class _OneStep(TrainerCallback):
    def __init__(self, begin: Callable[[], None]) -> None:
        self._begin = begin

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Pretend to be halfway through a long run, because a term of the loss may be zero at either end."""
        state.global_step = _MIDDLE_STEP
        state.max_steps = 2 * _MIDDLE_STEP
        state.epoch = args.num_train_epochs / 2
        self._begin()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        raise _Taken


class _Collector:
    """Sketches a model's gradient. That of a widened weight is dropped as it arrives: all would not fit in fp32."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._sketcher = Sketcher(device)
        self._trained: dict[str, nn.Parameter] = {}
        self._arrived: dict[str, torch.Tensor] = {}

    def note_what_trains(self) -> None:
        self._trained = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}

    def take_from_widened_weights(self) -> None:
        for name, weight in self._model.named_parameters():
            if isinstance(weight, Widened) and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(functools.partial(self._take, name))

    def _take(self, name: str, weight: torch.Tensor) -> None:
        self._arrived[name] = self._sketch_so_far(name, weight)
        weight.grad = None

    def _sketch_so_far(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return self._arrived.get(name, 0) + self._sketcher.of(weight.grad)

    def gradient(self, hidden_terms: list[str]) -> Gradient:
        trained = self._trained
        sketches = [self._sketch_so_far(name, weight) for name, weight in trained.items()]
        dtypes = {weight.grad.dtype for weight in trained.values() if weight.grad is not None}
        return Gradient(
            names=list(trained),
            projections=torch.stack(sketches).cpu(),
            elements=torch.tensor([weight.numel() for weight in trained.values()]),
            epsilon=max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)),
            hidden_terms=hidden_terms,
        )


def gradient_of(trainer: Trainer, batches: list[Any], *, keeps_noise: bool, in_fp32: bool) -> Gradient:
    """Run one step on these batches, and return its gradient. The trainer's accumulation must be their number."""
    reads_gradients = rank_count() > 1 or own_loss_of(trainer) is not None
    if in_fp32:
        batches = [batch_in_fp32(batch) for batch in batches]
    _set_up_one_step(trainer, batches)
    collector = _Collector(trainer.model, trainer.args.device)
    stack = contextlib.ExitStack()

    def begin() -> None:
        """By now the model is on its device and wrapped, and LISA has drawn its layers."""
        collector.note_what_trains()
        if in_fp32:
            stack.enter_context(computing_in_fp32(models_of(trainer)))
            collector.take_from_widened_weights()

    trainer.add_callback(_OneStep(begin))
    with stack:
        stack.enter_context(repeatable(trainer, keeps_noise))
        hidden_terms = stack.enter_context(noticing_hidden_terms()) if keeps_noise else []
        if in_fp32 and reads_gradients:
            stack.enter_context(training_in_fp32(trainer))
        with contextlib.suppress(_Taken):
            trainer.train()
        return collector.gradient(hidden_terms)._replace(logged=_numbers_logged_by(trainer))


def _numbers_logged_by(trainer: Trainer) -> tuple[tuple[str, float], ...]:
    entries = [entry for logs in trainer.state.log_history for entry in logs.items()]
    return tuple(
        (name, float(value))
        for name, value in entries
        if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
    )


def _set_up_one_step(trainer: Trainer, batches: list[Any]) -> None:
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)  # A loss may pop labels.
    trainer.get_train_dataloader = lambda: loader
    trainer.args.max_grad_norm = 0
    trainer.neftune_noise_alpha = None
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = _FP16_LOSS_SCALE
    training_step = trainer.training_step

    def seeded_step(*args: Any, **kwargs: Any) -> Any:
        set_seed(0)
        return training_step(*args, **kwargs)

    trainer.training_step = seeded_step
    if splitter := getattr(trainer, "splitter", None):
        _seed_each_pass(splitter)


def _seed_each_pass(splitter: Splitter) -> None:
    """Give every part of a micro-batch the noise that the whole of it would have had."""
    passes_of = splitter.passes

    def seeded(own: Pass) -> Pass:
        def running() -> contextlib.AbstractContextManager[Any]:
            set_seed(0)
            return own.running()

        return own._replace(running=running)

    vars(splitter)["passes"] = lambda pool: [seeded(each) for each in passes_of(pool)]


@contextlib.contextmanager
def rounded_differently(trainer: Trainer) -> Iterator[list[float]]:
    """Move every module's output by up to its last bit, as another kernel or shape would. Yield those bits' sizes.

    Putting the rows in another order would show only how the last sum rounds, and would break a loss over pairs.
    """
    generator = torch.Generator().manual_seed(0)
    epsilons = [0.0]

    def move(_: nn.Module, __: object, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return None
        epsilon = torch.finfo(output.dtype).eps
        if multiplies_in_tf32(output.device):
            epsilon = max(epsilon, _TF32_EPSILON)
        epsilons.append(epsilon)
        # One draw for each channel is enough to make everything after it round anew.
        shifts = epsilon * (2 * torch.rand(output.shape[-1:], generator=generator) - 1)
        return output + output * shifts.to(output)

    with contextlib.ExitStack() as hooks:
        for module in models_of(trainer).modules():
            has_own_weights = next(module.parameters(recurse=False), None) is not None
            if has_own_weights:
                hooks.enter_context(module.register_forward_hook(move))
        yield epsilons
