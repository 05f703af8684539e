"""A confirmation's evaluation: the largest batch that fits, with room for what the whole set would leave behind."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from autofit.devices.out_of_memory import ran_out, unless_out_of_memory
from autofit.devices.protocol import Device
from autofit.devices.ranks import rank_count
from autofit.records.trial import Evaluation
from autofit.runner.failures import EvaluationDoesNotFit
from autofit.values import format_bytes

_ENDLESS = 10**9


class EvaluationSet(NamedTuple):
    rows: int
    worst_batches: Callable[[int], list[list[Any]]]
    """Takes a batch size, and returns the batches that may need the most memory."""


class Evaluator:
    def __init__(
        self,
        device: Device,
        *,
        budget_bytes: int,
        sets: list[EvaluationSet],
        largest_batch: int,
        may_shrink: bool = True,
    ) -> None:
        """The sets are tried one by one, since Trainer evaluates one at a time and keeps only its metrics."""
        self._device = device
        self._budget_bytes = budget_bytes
        self._sets = sets
        self._largest_batch = largest_batch
        self._may_shrink = may_shrink
        self._rows = 0
        """The rows of the set that is being evaluated."""
        self._batch_bytes = 0
        """The predictions that one of its batches leaves."""
        self.chosen: Evaluation | None = None

    def run(self, trainer: transformers.Trainer) -> None:
        """Set `chosen` to the first setting that fits, and leave the device's peak at that setting's."""
        args = trainer.args
        keeps_predictions = trainer.compute_metrics is not None and not args.batch_eval_metrics
        steps_to_try = [args.eval_accumulation_steps]
        # Moving the predictions to the host after each batch helps only where the host is other memory.
        if keeps_predictions and self._device.type.has_own_memory and args.eval_accumulation_steps != 1:
            steps_to_try.append(1)
        for batch in self._batches_to_try():
            for steps in steps_to_try:
                args.per_device_eval_batch_size = batch
                args.eval_accumulation_steps = steps
                predictions_bytes = self._try_every_set(trainer, batch, keeps_predictions)
                if predictions_bytes is not None:
                    self.chosen = Evaluation(batch=batch, accumulation_steps=steps, predictions_bytes=predictions_bytes)
                    return
        if not self._may_shrink:
            raise EvaluationDoesNotFit(
                f"its batch of {self._largest_batch} runs out of memory, and a smaller one would change its loss. "
                "Lower per_device_eval_batch_size"
            )
        raise EvaluationDoesNotFit(_why_not(self._whole_set_bytes(1) if keeps_predictions else 0, self._rows))

    def findings(self) -> dict[str, Any]:
        return {"evaluation": self.chosen}

    def _batches_to_try(self) -> list[int]:
        """Return the largest batch, its half, and so on down to 1."""
        batches = [self._largest_batch]
        # Ranks cannot try again: the others are still waiting for the one that ran out.
        if rank_count() > 1 or not self._may_shrink:
            return batches
        while batches[-1] > 1:
            batches.append(batches[-1] // 2)
        return batches

    def _try_every_set(self, trainer: transformers.Trainer, batch: int, keeps_predictions: bool) -> int | None:
        """Return the most bytes of predictions that any set leaves, or None if one of them does not fit."""
        self._device.reset_peak()
        most_bytes = 0
        for each in self._sets:
            self._rows = each.rows
            if not self._fits(trainer, each.worst_batches(batch), keeps_predictions):
                return None
            predictions_bytes = self._whole_set_bytes(batch) if keeps_predictions else 0
            self._check_host(predictions_bytes)
            most_bytes = max(most_bytes, predictions_bytes)
        return most_bytes

    def _fits(self, trainer: transformers.Trainer, batches: list[list[Any]], keeps_predictions: bool) -> bool:
        def peak_bytes() -> int:
            with self._sizing_predictions(trainer):
                self._evaluate(trainer, batches, keeps_predictions)
            return self._device.peak().total

        self._batch_bytes = 0
        can_retry = rank_count() == 1
        peak = unless_out_of_memory(peak_bytes, self._device.type, can_retry=can_retry)
        if not can_retry or (peak is not None and peak <= self._budget_bytes):
            return True
        self._device.release()
        return False

    def _evaluate(self, trainer: transformers.Trainer, batches: list[list[Any]], keeps_predictions: bool) -> None:
        for rows in batches:
            # A set of several batches still holds one batch's outputs while the next runs.
            copies = 2 if self._rows > len(rows) else 1
            _stock_evaluate(trainer, rows * copies * rank_count())
        if keeps_predictions and self._rows > 2 * trainer.args.eval_batch_size:
            self._evaluate_as_last_batch(trainer, batches[-1])

    def _evaluate_as_last_batch(self, trainer: transformers.Trainer, rows: list[Any]) -> None:
        """Evaluate these rows while as much memory is held as the rest of the set's predictions would take."""
        args = trainer.args
        held_bytes = self._whole_set_bytes(args.eval_batch_size)
        if args.eval_accumulation_steps and self._device.type.has_own_memory:  # The rest waits on the host.
            held_bytes = min(held_bytes, args.eval_accumulation_steps * self._batch_bytes)
        earlier_batches = torch.ones(held_bytes, dtype=torch.uint8, device=self._device.kind)
        _stock_evaluate(trainer, rows)
        if args.eval_do_concat_batches:  # Each batch is appended by copying all the earlier ones.
            _last_batch = torch.ones(self._batch_bytes, dtype=torch.uint8, device=self._device.kind)
            earlier_batches.clone()

    @contextlib.contextmanager
    def _sizing_predictions(self, trainer: transformers.Trainer) -> Iterator[None]:
        """Wrap `compute_metrics`, to learn how many bytes of predictions one batch leaves."""
        compute_metrics = trainer.compute_metrics

        def watched(prediction: transformers.EvalPrediction, **more: Any) -> dict[str, Any]:
            arrays = torch.utils._pytree.tree_leaves(list(prediction))
            batches = math.ceil(len(trainer.callback_handler.eval_dataloader.dataset) / trainer.args.eval_batch_size)
            size = sum(getattr(array, "nbytes", 0) for array in arrays) // batches
            self._batch_bytes = max(self._batch_bytes, size)
            try:
                return compute_metrics(prediction, **more)
            except Exception as error:
                if ran_out(error, self._device.type):
                    raise
                traceback.print_exc()  # A metric may well refuse a few repeated rows.
                return {}

        if compute_metrics:
            trainer.compute_metrics = watched
        try:
            yield
        finally:
            trainer.compute_metrics = compute_metrics

    def _whole_set_bytes(self, batch: int) -> int:
        return self._batch_bytes * math.ceil(self._rows / batch)

    def _check_host(self, predictions_bytes: int) -> None:
        if self._device.type.has_own_memory and 2 * predictions_bytes > psutil.virtual_memory().available:
            raise EvaluationDoesNotFit(_why_not(predictions_bytes, self._rows, where=" in the host's memory"))


def _stock_evaluate(trainer: transformers.Trainer, rows: list[Any]) -> None:
    """Call the library's `evaluate`, because a subclass's own may need the very rows of its evaluation set."""
    if not isinstance(trainer, transformers.Seq2SeqTrainer):
        transformers.Trainer.evaluate(trainer, rows)
    elif trainer.args.predict_with_generate:
        # With no end token allowed, generation runs to its limit, as it does for the worst real row.
        transformers.Seq2SeqTrainer.evaluate(trainer, rows, min_length=_ENDLESS)
    else:
        transformers.Seq2SeqTrainer.evaluate(trainer, rows)


def _why_not(predictions_bytes: int, rows: int, where: str = "") -> str:
    if not predictions_bytes:
        return "evaluation runs out of memory even at a batch of 1. Shorten its rows, or what it generates"
    return (
        f"the predictions for compute_metrics come to {format_bytes(predictions_bytes)} over {rows:,} rows, and "
        f"Trainer holds them twice{where}. Reduce them with preprocess_logits_for_metrics, or set "
        "batch_eval_metrics=True"
    )
