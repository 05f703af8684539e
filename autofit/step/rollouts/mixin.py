"""The step's mixin, for a trainer that generates.

At a step's first micro-batch, TRL makes all of them. Their rows then run in the winner's passes. At the last, TRL's own
`training_step` runs on each micro-batch with the scores that the passes found, and without the model. So the logs,
the loss and every exchange between ranks are TRL's.
"""

import functools
import operator
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import Trainer

from autofit.hf import rollouts as trl
from autofit.hf.trainer import moved_to_device
from autofit.hf.trl import DeferredGathers
from autofit.step.evaluation import Prediction
from autofit.step.mixin import StepMixin
from autofit.step.rollouts.completions import Completions
from autofit.step.rollouts.making import RolloutMaker
from autofit.step.users_code import watches_micro_batches

_TrainerBase = Trainer if TYPE_CHECKING else object
_NUMBER = "micro_batch"
"""The one entry of a batch that stands for a micro-batch of TRL's, which nothing may cut."""

ROLLOUT_STATE = (
    *("maker", "make_micro_batches", "keeps_micro_batches"),
    *("_loaded", "_micro_batches", "_completions", "_first_number", "_began"),
)
"""The mixin's attributes that a copy of a trainer makes for itself."""


class _Passes(_TrainerBase):  # type: ignore[misc, valid-type]
    """Stands between `StepMixin` and TRL's class, where `training_step` is one pass."""

    _micro_batches: Sequence[trl.MicroBatch] = ()
    _completions: Completions | None = None
    """None while TRL runs the model on its micro-batches itself."""
    _first_number = 0

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if _NUMBER in inputs:
            number = inputs[_NUMBER]
            if number == 0:
                trl.forget_entropy_of_step(self)
            scores = self._completions.scores_of(number) if self._completions else None
            with trl.training_on(self, self._micro_batches[number], number=self._first_number + number, scores=scores):
                return super().training_step(model, inputs, *args, **kwargs)

        assert self._completions is not None
        batch = moved_to_device(self, inputs)
        with self.compute_loss_context_manager():
            with self.accelerator.autocast():
                scores = trl.score_labels(model, batch)
            loss = self._completions.loss_of(batch, scores)
        self.accelerator.backward(loss)
        return torch.zeros((), device=self.args.device)


class RolloutMixin(StepMixin, _Passes):
    maker: RolloutMaker
    make_micro_batches: Callable[[Any, Sequence[Any]], list[trl.MicroBatch]] = staticmethod(trl.micro_batches_of)
    """Takes the trainer and a step's loaded batches. A trial puts a recorded rollout in its place."""
    keeps_micro_batches = False
    """Whether TRL runs the model on each micro-batch as it is: for a loss that needs them whole, or the user's own."""

    _loaded: Sequence[Any] = ()
    """What the loader gave for this step, until its micro-batches are made."""
    _began = 0.0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Nothing is generated yet: callbacks come first, and so does a resumed run's random state."""
        self._batches = self._pools = ()
        batches, count = self._fetch_step(*args, **kwargs)
        self._loaded = batches
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._loaded:
            self._begin_step(model)
        if not self._batches:  # The user calls it, outside Trainer's loop.
            return super(_Passes, self).training_step(model, inputs, *args, **kwargs)
        loss = self._run_micro_batch(model, self._batches[self._next_place], *args, **kwargs)
        if self._batches:
            return loss
        if self._completions:
            loss = self._log_step(model, *args, **kwargs)
        self._micro_batches = ()
        self._completions = None
        return loss

    def _begin_step(self, model: nn.Module) -> None:
        """Make the step's micro-batches, and give `StepMixin` the batches and pools that stand for them."""
        self._began = time.perf_counter()
        loaded, self._loaded = self._loaded, ()
        model.train()  # TRL tells training from evaluation by this.
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        stay_whole = self.keeps_micro_batches or trl.has_wrapped_loss(self)  # It may have been wrapped since tuning.
        with self.maker.running():
            self._micro_batches = self.make_micro_batches(self, loaded)
            self._completions = None if stay_whole else Completions(self, self._micro_batches)
            if self._completions:
                self._completions.score_the_others(functools.partial(self.maker.score, self.model, has_entropy=True))
        self._first_number = trl.micro_batches_so_far(self)

        batches: list[Any]
        is_watched = watches_micro_batches(self)  # Such a callback must find each micro-batch's own gradient.
        if self._completions:
            batches = self._completions.batches_to_train(for_each=is_watched)
        else:
            batches = [{_NUMBER: number} for number in range(len(loaded))]
            trl.add_to_step_time(self, time.perf_counter() - self._began)
        pools = [[batch] for batch in batches]
        if self.splitter and self._completions and not is_watched:
            pools = self.splitter.pools(batches, weigh_alike=True)
        # Micro-batches with nothing to train come first, so that the step's last has a pass, in which ranks can sync.
        idle = len(loaded) - len(batches)
        self._batches = [*[{}] * idle, *batches]
        self._pools = [*[[]] * idle, *pools]
        self._next_place = 0
        self._gathers = DeferredGathers(self)

    def _log_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Run TRL's own step on each micro-batch's scores, and return the sum of their losses."""
        trl.add_to_step_time(self, time.perf_counter() - self._began)
        count = len(self._micro_batches)
        losses = []
        for number in range(count):
            with self._syncing(model, is_last=number == count - 1):
                losses.append(self._run_pass(model, {_NUMBER: number}, *args, **kwargs))
        return functools.reduce(operator.add, losses)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Prediction:
        """Go past `StepMixin`, whose second attempt at a batch would call the reward functions again."""
        with self.maker.running():
            return super(_Passes, self).prediction_step(model, inputs, *args, **kwargs)


def with_rollout_mixin(trainer: Trainer) -> RolloutMixin:
    """Put the mixin in front of the trainer's own class, once, and return the trainer."""
    if not isinstance(trainer, RolloutMixin):
        own_class = type(trainer)
        trainer.__class__ = type(own_class.__name__, (RolloutMixin, own_class), {"__module__": __name__})
    return cast(RolloutMixin, trainer)
