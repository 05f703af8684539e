"""A Trainer that runs each step as its plan says.

Trainer still counts its own micro-batches, so steps, schedule, logs, checkpoints and resuming do not change. All of a
step's passes run when its last micro-batch comes up.
"""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autofit.data.shapes import IGNORED
from autofit.training.accumulation import LabelWeighting
from autofit.training.step_planner import Pass, StepPlanner
from autofit.workload.objectives import loss_over_the_batch

_OF_LIBRARIES = ("transformers.", "trl.", "autofit.")


class PlannedSteps:
    """A Trainer mixin."""

    accelerator: Any
    args: Any
    label_names: list[str]
    model_accepts_loss_kwargs: bool
    current_gradient_accumulation_steps: float
    step_planner: StepPlanner | None = None
    _step_batches: Sequence[Any] = ()
    _batches_seen = 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, label_count = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._step_batches, self._batches_seen = batches if self.step_planner else (), 0
        return batches, label_count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        planner, batches = self.step_planner, self._step_batches
        if planner is None or not batches or inputs is not batches[self._batches_seen]:
            return super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        loss = torch.zeros((), device=self.args.device)
        self._batches_seen += 1
        if self._batches_seen < len(batches):
            return loss
        self._step_batches = ()
        passes = planner.passes(batches, self.accelerator)
        labels: list[int] = []
        with self._logging_as_one_batch("train", labels):
            for index in range(count := len(passes or batches)):
                with contextlib.ExitStack() as stack:
                    if index < count - 1 and self.accelerator.num_processes > 1:
                        stack.enter_context(self.accelerator.no_sync(model))
                    batch = stack.enter_context(planner.running(passes[index])) if passes else batches[index]
                    if passes:
                        self._weigh_by_rows(passes[index], passes)
                        labels += [int(self._labels_in(batch))] if self._logs_by_pass else []
                    loss += super().training_step(model, batch, *args, **kwargs)  # type: ignore[misc]
        self.current_gradient_accumulation_steps = len(batches)
        return loss

    @property
    def _logs_by_pass(self) -> bool:
        return any(kind.__module__.startswith("trl.") for kind in type(self).__mro__)

    @contextlib.contextmanager
    def _logging_as_one_batch(self, mode: str, labels: list[int]) -> Iterator[None]:
        """TRL gives each pass's metrics the same weight. With sorted rows, that would favour the short ones."""
        logged = vars(self)["_metrics"][mode] if self._logs_by_pass else {}
        earlier = {name: len(values) for name, values in logged.items()}
        yield
        for name, values in logged.items() if sum(labels) else ():
            if name != "num_tokens" and len(new := values[(start := earlier.get(name, 0)) :]) == len(labels):
                values[start:] = [statistics.fmean(new, labels)]

    def _weigh_by_rows(self, each: Pass, passes: list[Pass]) -> None:
        """Trainer divides a mean loss by this. A loss that is weighed by its labels needs nothing."""
        if not isinstance(self, LabelWeighting):
            self.current_gradient_accumulation_steps = sum(len(rows) for rows, _ in passes) / len(each.rows)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        def predict(batch: Any) -> tuple[Any, Any, Any]:
            step = super(PlannedSteps, self).prediction_step  # type: ignore[misc]
            return step(model, batch, prediction_loss_only, *args, **kwargs)

        planner = self.step_planner if self._evaluation_adds_up(inputs, prediction_loss_only) else None
        rows = planner.rows_of([inputs]) if planner else []
        if not (planner and rows) or len(groups := planner.for_evaluation(rows)) < 2:
            return predict(inputs)
        batches = [planner.regrouper.padded([rows[place] for place in group.rows]) for group in groups]
        counts = torch.stack([self._labels_in(batch) for batch in batches]).to(self.args.device)
        with self._logging_as_one_batch("eval", counts.tolist()):
            losses, logits, _ = zip(*map(predict, batches), strict=True)
        loss = (torch.stack(losses).where(counts > 0, 0) * counts).sum() / counts.sum()
        if prediction_loss_only:
            return loss, None, None
        if not all(torch.is_tensor(each) and each.ndim == 2 for each in logits):  # Hidden states came along, say.
            return predict(inputs)
        order = torch.tensor([place for group in groups for place in group.rows]).argsort()
        return loss, torch.cat(logits)[order], inputs["labels"].to(self.args.device)

    def _evaluation_adds_up(self, inputs: Any, is_loss_only: bool) -> bool:
        """For a stock loss, which is a mean over the labels, and for predictions of which each row has one."""
        if self.accelerator.num_processes > 1 or self.label_names != ["labels"]:
            return False
        if not torch.is_tensor(inputs.get("labels")):
            return False
        weighs_labels = isinstance(self, LabelWeighting) or self.model_accepts_loss_kwargs or inputs["labels"].ndim == 1
        return weighs_labels and not own_loss_of(self) and (is_loss_only or inputs["labels"].ndim == 1)

    def _labels_in(self, batch: Any) -> torch.Tensor:
        if "labels" not in batch:  # Each pair counts alike.
            return torch.tensor(len(batch["input_ids"]))
        shifts = getattr(self, "shifts_labels", getattr(self, "_loss_shifts_labels", False))
        return (batch["labels"][..., 1:] if shifts else batch["labels"]).ne(IGNORED).sum()


def own_loss_of(trainer: Any) -> str | None:
    """The part of a trainer through which the user's own code or choice shapes the loss."""
    if chosen := loss_over_the_batch(trainer.args):
        return chosen
    function = trainer.compute_loss_func
    if function and not str(getattr(function, "__module__", "")).startswith(_OF_LIBRARIES):
        return "compute_loss_func"
    own = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith(_OF_LIBRARIES))
    methods = ("compute_loss", "training_step", "prediction_step")
    replaced = [f"trainer.{name}" for name in methods if name in vars(trainer)]
    return next(iter(replaced + [f"{kind.__name__}.{n}" for kind in own for n in methods if n in vars(kind)]), None)


def install_planner(trainer: Trainer, planner: StepPlanner | None) -> None:
    if planner and not isinstance(trainer, PlannedSteps):
        trainer.__class__ = type(type(trainer).__name__, (PlannedSteps, type(trainer)), {"__module__": __name__})
    if isinstance(trainer, PlannedSteps):
        trainer.step_planner = planner
