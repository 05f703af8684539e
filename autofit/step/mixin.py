"""The one Trainer mixin that autofit adds. It decides which passes a step makes and what each weighs, and recovers.

Trainer still loads and counts its own micro-batches, so rows, steps, schedule, logs, checkpoints and resuming do not
change. When one of them comes up, the mixin runs the passes that stand for it.
"""

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import Trainer

from autofit.hf.checkpointing import checkpointing_kept
from autofit.hf.trainer import loss_to_log, ranks_split_the_model
from autofit.hf.trl import DeferredGathers
from autofit.models.freezing import remember_what_trains
from autofit.models.layers import base_model, list_modules
from autofit.step.balancing import RankBalancer
from autofit.step.evaluation import Prediction, can_regroup_evaluation, predict_in_groups
from autofit.step.host_work import (
    ParameterCounts,
    count_labels_on_host,
    count_labels_together,
    needless_train_skipped,
)
from autofit.step.lockstep import ranks_split_alike
from autofit.step.metrics import metrics_as_if_not_split
from autofit.step.recovery.evaluation import RecoveringEvaluation
from autofit.step.recovery.training import RecoveringRun, Recovery
from autofit.step.savings import Savings
from autofit.step.splitting import Pass, Splitter, as_it_is
from autofit.step.users_code import has_own_training_step, sees_micro_batches
from autofit.step.weighting import LabelWeighting, trainer_shifts_labels, weighed
from autofit.techniques.backward import backward_trimmed, with_a_backward_pass

_TrainerBase = Trainer if TYPE_CHECKING else object

STEP_STATE = (
    *("splitter", "balancer", "_batches", "_pools", "_next_place", "_splits_step", "_gathers", "_pass_weighting"),
    *("recovery", "_recovering_run", "_recovering_evaluation"),
    *("savings", "_parameter_counts", "_batches_in_loop", "_owes_loss_filter"),
)
"""The mixin's attributes that a copy of a trainer makes for itself."""


class StepMixin(_TrainerBase):  # type: ignore[misc, valid-type]
    """Each part is off until it is set, and until then the trainer behaves as its own class does."""

    splitter: Splitter | None = None
    balancer: RankBalancer | None = None
    label_weighting: LabelWeighting | None = None
    """Gives a step the whole batch's gradient. Only a trainer whose split autofit chose has it."""
    has_reference = False
    """Whether the loss runs a reference model, after which each layer's checkpointing must be restored."""
    savings = Savings()
    recovery: Recovery | None = None

    _batches: Sequence[Any] = ()
    """The step's micro-batches, until the last has come up."""
    _pools: Sequence[list[Any]] = ()
    """The pool that each of them completes."""
    _next_place = 0
    _splits_step = True
    _recovering_run: RecoveringRun | None = None
    _recovering_evaluation: RecoveringEvaluation | None = None
    _pass_weighting: LabelWeighting | None = None
    _parameter_counts: ParameterCounts
    _batches_in_loop: frozenset[int] = frozenset()
    """The ids of the micro-batches that Trainer's loop has fetched, and has yet to run."""
    _owes_loss_filter = False
    """Whether `logging_nan_inf_filter` is off for the moment in which Trainer would apply it."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.recovery is None:
            return super().train(*args, **kwargs)
        self._recovering_run = RecoveringRun(self, self.recovery, has_own_training_step=has_own_training_step(self))
        try:
            with self._recovering_run.guarding():
                return super().train(*args, **kwargs)
        finally:
            self._recovering_run = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._recovering_run and self._recovering_run.was_logged_already():
            return
        if self.recovery:
            logs.update(self.recovery.logs())
        super().log(logs, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Trainer calls this once at the start of each step, for all of its micro-batches."""
        self._batches = self._pools = ()
        batches, label_count = self._fetch_step(*args, **kwargs)
        if self.savings.counts_labels_ahead and self.splitter is None:
            count_labels_together(batches)
        if self.splitter or self._recovering_run:
            self._batches = batches
            self._pools = [[batch] for batch in batches]
            if self.splitter:
                self._pools = self.splitter.pools(batches, weigh_alike=self.label_weighting is not None)
            self._splits_step = True
            if self.splitter and self.is_fsdp_enabled:
                self._splits_step = ranks_split_alike(self.splitter, self._pools, self.args.device)
            if not self._splits_step:
                self._pools = [[batch] for batch in batches]
            self._next_place = 0
            self._gathers = DeferredGathers(self)
        share = None
        if self.balancer:
            share = self.balancer.share_of(batches, self.splitter, self._weight_of_a_row(label_count))
        if self.splitter:
            self.splitter.share = share
        if self.label_weighting is None:
            return batches, label_count
        self.label_weighting.begin_step(batches, self.accelerator)
        return batches, None  # With no count, Trainer divides each loss by the number of micro-batches.

    def _fetch_step(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Return the loader's batches for a step, and Trainer's count of their labels."""
        self._restore_loss_filter()
        batches, label_count = super().get_batch_samples(*args, **kwargs)
        self._batches_in_loop = frozenset(map(id, batches))
        if self._recovering_run:
            self._recovering_run.note_fetched_batches()
        if self.savings.skips_repeats:
            self._parameter_counts.begin_step()
        return batches, label_count

    def _weight_of_a_row(self, label_count: Any) -> Hashable | None:
        """Return what must be the same on another rank for this step's rows to run there, or None if they cannot."""
        weighs_alike = self.label_weighting is not None
        divides_by_own_labels = label_count is not None and not self.args.average_tokens_across_devices
        if self.splitter is None or (divides_by_own_labels and not weighs_alike):
            return None
        if sees_micro_batches(self) or ranks_split_the_model(self):
            return None
        return self.splitter.common_weight(self._pools, weigh_alike=weighs_alike)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Trainer calls this for each micro-batch, to run its forward and backward pass."""
        is_in_loop = self.is_in_train and id(inputs) in self._batches_in_loop
        self._batches_in_loop -= {id(inputs)}
        loss = self._run_micro_batch(model, inputs, *args, **kwargs)
        is_wrapped = "training_step" in vars(self)  # The wrapper would see the filtered loss.
        if self.savings.filters_loss and self.args.logging_nan_inf_filter and is_in_loop and not is_wrapped:
            loss = loss_to_log(self, loss)
            # Trainer reads this next, and then calls `floating_point_ops`. No callback runs in between.
            self.args.logging_nan_inf_filter = False
            self._owes_loss_filter = True
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer calls this after each micro-batch, once it has added up the loss."""
        self._restore_loss_filter()
        if not self.savings.skips_repeats:
            return super().floating_point_ops(inputs)
        with self._parameter_counts.remembered(self.model):
            return super().floating_point_ops(inputs)

    def _restore_loss_filter(self) -> None:
        if self._owes_loss_filter:
            self.args.logging_nan_inf_filter = True
            self._owes_loss_filter = False

    def _run_pass(self, model: nn.Module, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run the trainer's own `training_step` on one batch."""
        with contextlib.ExitStack() as savings:
            if self.savings.skips_repeats:
                savings.enter_context(needless_train_skipped(model))
            if self.savings.trims_backward:
                modules = list_modules(self.model)
                savings.enter_context(backward_trimmed(modules, is_needed=self.savings.needs_trimming))
            return super().training_step(model, batch, *args, **kwargs)

    def _run_micro_batch(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run the passes that stand for one of Trainer's micro-batches, and return the sum of their losses."""
        place = self._next_place
        if place >= len(self._batches) or inputs is not self._batches[place]:
            return self._run_pass(model, inputs, *args, **kwargs)
        self._next_place += 1

        def run_pool(pool: list[Any], is_repeat: bool) -> Tensor:
            with self._syncing(model, is_last=not is_repeat):
                return self._run_pool(model, pool, *args, **kwargs)

        if self._recovering_run:
            loss = self._recovering_run.run_micro_batch(model, place, self._batches, self._pools, run_pool)
        else:
            loss = run_pool(self._pools[place], False)
        if self._next_place == len(self._batches):
            self._batches = self._pools = ()
            self._gathers.finish()
        return loss

    def _run_pool(self, model: nn.Module, pool: list[Any], *args: Any, **kwargs: Any) -> Tensor:
        """Run the passes that stand for these micro-batches, and return the sum of their losses."""
        if not pool:
            return torch.zeros((), device=self.args.device)
        run = self._recovering_run
        splitter = run.splitter_for_rung(self.splitter) if run else self.splitter
        passes = splitter.passes(pool) if splitter and self._splits_step else [as_it_is(pool[0])]
        # peft thaws every adapter after a reference's pass. A whole batch's own pass would have come before that.
        may_thaw = self.has_reference and len(passes) > 1
        restore_what_trains = remember_what_trains(self.model.parameters() if may_thaw else ())
        losses = []
        with metrics_as_if_not_split(self, passes, len(pool)) as note_batch:
            for number, each in enumerate(passes, start=1):
                restore_what_trains()
                with (
                    self._syncing(model, is_last=number == len(passes)),
                    self._weighing(each, splitter),
                    each.running() as batch,
                    run.at_rung() if run else contextlib.nullcontext(),
                    self._gathers.running(batch),
                ):
                    note_batch(batch)
                    if splitter and self.savings.counts_labels_ahead:
                        count_labels_on_host(batch, self.args.device)
                    losses.append(self._run_pass(model, batch, *args, **kwargs))
        return functools.reduce(operator.add, losses)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weighting = self.label_weighting or self._pass_weighting
        share = None
        if weighting is not None and torch.is_grad_enabled():  # An evaluation is not weighed.
            share = weighting.share_of(inputs)  # Before the loss, which may pop the labels.
        with checkpointing_kept(base_model(self.model)) if self.has_reference else contextlib.nullcontext():
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        if self.savings.trims_backward and torch.is_grad_enabled():
            loss = with_a_backward_pass(loss)
        return loss if share is None else weighed(loss, share)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Prediction:
        own_step = super().prediction_step

        def predict(batch: Any) -> Prediction:
            return own_step(model, batch, prediction_loss_only, *args, **kwargs)

        def predict_regrouped(batch: Any) -> Prediction:
            batcher = self.splitter.batcher if self.splitter else None
            if batcher is None or not can_regroup_evaluation(self, batch, prediction_loss_only):
                return predict(batch)
            return predict_in_groups(self, predict, batch, prediction_loss_only)

        if self._recovering_evaluation is None:
            return predict_regrouped(inputs)
        return self._recovering_evaluation.predict(predict_regrouped, inputs, prediction_loss_only)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer calls this for each `evaluate` and `predict`."""
        loop = functools.partial(super().evaluation_loop, *args, **kwargs)
        if self.recovery is None:
            return loop()
        self._recovering_evaluation = RecoveringEvaluation(self, self.recovery)
        try:
            with self._recovering_evaluation.running():
                return loop()
        finally:
            self._recovering_evaluation = None

    @contextlib.contextmanager
    def _syncing(self, model: nn.Module, is_last: bool) -> Iterator[None]:
        """Leave `sync_gradients`, and the ranks' reducing of gradients, to the last pass of a micro-batch."""
        if is_last:
            yield
            return
        syncs = self.accelerator.sync_gradients
        self.accelerator.sync_gradients = False
        try:
            # Without its reduction, FSDP would hold the whole gradient.
            with contextlib.nullcontext() if self.is_fsdp_enabled else self.accelerator.no_sync(model):
                yield
        finally:
            self.accelerator.sync_gradients = syncs

    @contextlib.contextmanager
    def _weighing(self, current: Pass, splitter: Splitter | None) -> Iterator[None]:
        """Give a pass its share of a micro-batch's weight. A loss that divides by the step's labels needs none."""
        accumulation: float = self.current_gradient_accumulation_steps
        if self.label_weighting is None and splitter is not None and current.rows:
            if current.batch_labels is None:  # Trainer divides a mean loss by this.
                self.current_gradient_accumulation_steps: float = accumulation / current.row_share
            elif current.batch_labels > 0:
                self._pass_weighting = LabelWeighting(splitter.shifts_labels, current.batch_labels)
        try:
            yield
        finally:
            self.current_gradient_accumulation_steps = accumulation
            self._pass_weighting = None


def with_step_mixin(trainer: Trainer) -> StepMixin:
    """Put the mixin in front of the trainer's own class, once, and return the trainer."""
    if not isinstance(trainer, StepMixin):
        own_class = type(trainer)
        trainer.__class__ = type(own_class.__name__, (StepMixin, own_class), {"__module__": __name__})
    return cast(StepMixin, trainer)


def install_label_weighting(trainer: Trainer, shifts_labels: bool | None = None) -> None:
    """By default, Trainer's own guess says whether the model shifts its labels."""
    if shifts_labels is None:
        shifts_labels = trainer_shifts_labels(trainer)
    step = with_step_mixin(trainer)
    if step.label_weighting is None:
        step.label_weighting = LabelWeighting(shifts_labels)


def install_splitter(trainer: Trainer, splitter: Splitter | None) -> None:
    """None removes the one that an earlier winner gave it."""
    if splitter is not None or isinstance(trainer, StepMixin):
        with_step_mixin(trainer).splitter = splitter


def install_balancer(trainer: Trainer, balancer: RankBalancer | None) -> None:
    """None removes the one that an earlier winner gave it."""
    if balancer is not None or isinstance(trainer, StepMixin):
        with_step_mixin(trainer).balancer = balancer


def install_savings(trainer: Trainer, savings: Savings) -> None:
    """Give the trainer these savings, in place of any that an earlier winner gave it."""
    if any(savings) or isinstance(trainer, StepMixin):
        step = with_step_mixin(trainer)
        step.savings = savings
        step._parameter_counts = ParameterCounts()
