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

_NEVER = 10**9


class EvaluationSet(NamedTuple):
    rows: int
    worst_batches: Callable[[int], list[list[Any]]]


class Evaluator:
    def __init__(self, device: Device, budget_bytes: int, sets: list[EvaluationSet], batch: int) -> None:
        """`batch` is the largest that is wanted. Trainer evaluates one set at a time, and keeps only its metrics."""
        self._device, self._budget_bytes, self._sets, self._batch = device, budget_bytes, sets, batch
        self._rows = self._batch_bytes = 0  # Of the set that is being evaluated.
        self.chosen: Evaluation | None = None

    def run(self, trainer: transformers.Trainer) -> None:
        """Leaves the device's peak at that of the setting that fitted."""
        args, own_steps = trainer.args, trainer.args.eval_accumulation_steps
        piles_up = trainer.compute_metrics is not None and not args.batch_eval_metrics
        # Ranks cannot try again: the others are still waiting for the one that ran out.
        sizes = [self._batch >> halvings for halvings in range(self._batch.bit_length() if rank_count() == 1 else 1)]
        # Moving the predictions to the host after each batch helps only where the host is other memory.
        steps_to_try = [own_steps]
        if piles_up and self._device.type.has_own_memory and own_steps != 1:
            steps_to_try.append(1)
        for batch in sizes:
            for steps in steps_to_try:
                args.per_device_eval_batch_size, args.eval_accumulation_steps = batch, steps
                if (whole := self._largest_pile(trainer, batch, piles_up)) is not None:
                    self.chosen = Evaluation(batch=batch, accumulation_steps=steps, predictions_bytes=whole)
                    return
        raise EvaluationDoesNotFit(self._why(self._whole_bytes(1) if piles_up else 0))

    def _largest_pile(self, trainer: transformers.Trainer, batch: int, piles_up: bool) -> int | None:
        """The most bytes of predictions that any set leaves. None if one of them does not fit."""
        self._device.reset_peak()
        piles = []
        for each in self._sets:
            self._rows = each.rows
            if not self._fits(trainer, each.worst_batches(batch), piles_up):
                return None
            piles.append(self._whole_bytes(batch) if piles_up else 0)
            self._check_host(piles[-1])
        return max(piles)

    def _fits(self, trainer: transformers.Trainer, batches: list[list[Any]], piles_up: bool) -> bool:
        def peak_bytes() -> int:
            with self._watching(trainer):
                self._evaluate(trainer, batches, piles_up)
            return self._device.peak().total

        self._batch_bytes = 0
        can_retry = rank_count() == 1
        peak = unless_out_of_memory(peak_bytes, self._device.type, can_retry=can_retry)
        if not can_retry or (peak is not None and peak <= self._budget_bytes):
            return True
        self._device.release()
        return False

    def _evaluate(self, trainer: transformers.Trainer, batches: list[list[Any]], piles_up: bool) -> None:
        # The stock method: a subclass's own may need the very rows of its evaluation set.
        is_seq2seq = isinstance(trainer, transformers.Seq2SeqTrainer)
        evaluate = (transformers.Seq2SeqTrainer if is_seq2seq else transformers.Trainer).evaluate
        # With no end token allowed, generation runs to its limit, as it does for the worst real row.
        to_the_limit = {"min_length": _NEVER} if is_seq2seq and trainer.args.predict_with_generate else {}
        for rows in batches:
            # Twice, because one batch's outputs are still held while the next runs.
            evaluate(trainer, rows * (1 + (self._rows > len(rows))) * rank_count(), **to_the_limit)
        batch, steps = trainer.args.eval_batch_size, trainer.args.eval_accumulation_steps
        if piles_up and self._rows > 2 * batch:
            held = self._whole_bytes(batch)
            if steps and self._device.type.has_own_memory:  # The rest waits on the host.
                held = min(held, steps * self._batch_bytes)
            pile = torch.ones(held, dtype=torch.uint8, device=self._device.kind)
            evaluate(trainer, batches[-1], **to_the_limit)
            if trainer.args.eval_do_concat_batches:  # Each batch is appended by copying all the earlier ones.
                _last_batch = torch.ones(self._batch_bytes, dtype=torch.uint8, device=self._device.kind)
                pile.clone()

    @contextlib.contextmanager
    def _watching(self, trainer: transformers.Trainer) -> Iterator[None]:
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

        trainer.compute_metrics = compute_metrics and watched
        try:
            yield
        finally:
            trainer.compute_metrics = compute_metrics

    def _whole_bytes(self, batch: int) -> int:
        return self._batch_bytes * math.ceil(self._rows / batch)

    def _check_host(self, whole_bytes: int) -> None:
        if self._device.type.has_own_memory and 2 * whole_bytes > psutil.virtual_memory().available:
            raise EvaluationDoesNotFit(self._why(whole_bytes, " in the host's memory"))

    def _why(self, whole_bytes: int, where: str = "") -> str:
        if not whole_bytes:
            return "evaluation runs out of memory even at a batch of 1. Shorten its rows, or what it generates"
        return (
            f"the predictions for compute_metrics come to {format_bytes(whole_bytes)} over {self._rows:,} rows, and "
            f"Trainer holds them twice{where}. Reduce them with preprocess_logits_for_metrics, or set "
            "batch_eval_metrics=True"
        )
