"""Predicting a batch again after an OOM: a few rows at a time, or whole, with its backbone and generation in groups.

The outputs and their order stay the same, except that generation that samples draws other tokens. Where the batch stays
whole, all of its logits must still fit.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from autofit.data.examples.shapes import IGNORED
from autofit.devices.out_of_memory import ran_out
from autofit.devices.own_process import free_bytes, give_back_memory
from autofit.devices.types import DEVICE_TYPES
from autofit.hf.trl import MetricsSoFar
from autofit.spec.fallbacks import CACHING, SPLIT
from autofit.step.cutting.pairs import PairCutter
from autofit.step.cutting.protocol import Cutter
from autofit.step.cutting.slicing import Slicer
from autofit.step.evaluation import Prediction
from autofit.step.metrics import metrics_weighed_by_labels
from autofit.step.modalities import placeholders_of
from autofit.step.recovery.collectives import RecordedCollectives
from autofit.step.recovery.ladder import Rung
from autofit.step.recovery.rewind import RandomState, copy_of
from autofit.step.recovery.training import Recovery
from autofit.step.users_code import own_loss_of
from autofit.step.weighting import count_labels, first_dimension, has_labels, trainer_shifts_labels
from autofit.values import counted

Predict = Callable[[Any], Prediction]
_ROOM_FOR_JOINING = 4
"""Joining copies all that was collected, and pads it to the widest batch."""
_NEEDING_THE_WHOLE_BATCH = (
    *("prefix_allowed_tokens_fn", "logits_processor", "stopping_criteria", "streamer"),
    *("encoder_outputs", "past_key_values", "return_dict_in_generate"),
)


class RecoveringEvaluation:
    """One for each evaluation. Once a batch has failed, the later ones begin with as few rows as it ended with."""

    def __init__(self, trainer: Any, recovery: Recovery) -> None:
        self._trainer = trainer
        self._recovery = recovery
        self._rows: int | None = None
        self._collected_bytes = 0
        self._earlier_error = sys.exc_info()[1]
        self._may_group = SPLIT in recovery.fallbacks or CACHING in recovery.fallbacks
        self._generates = getattr(trainer.args, "predict_with_generate", False) and hasattr(trainer.model, "generate")
        self._can_retry = (self._may_group or self._generates) and not trainer.is_fsdp_enabled
        # A prediction on several ranks counts the labels of all of them, once.
        is_stock = not (recovery.runs_users_code or own_loss_of(trainer))
        self._may_split = SPLIT in recovery.fallbacks and is_stock and trainer.args.world_size == 1

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Put back, after Trainer's loop, the argument that `_keep_on_host` changes."""
        args = self._trainer.args
        return mock.patch.object(args, "eval_accumulation_steps", args.eval_accumulation_steps)

    def predict(self, predict: Predict, inputs: Any, is_loss_only: bool) -> Prediction:
        prediction = self._predict_until_it_fits(predict, inputs, is_loss_only) if self._can_retry else predict(inputs)
        self._note_collected(prediction[1:])
        return prediction

    def _note_collected(self, outputs: Sequence[Any]) -> None:
        """Trainer joins the outputs on the card, where no OOM could be retried. Move them well before they fill it."""
        args = self._trainer.args
        if not DEVICE_TYPES[args.device.type].has_own_memory or args.eval_accumulation_steps == 1:
            return
        tensors = [leaf for leaf in tree_flatten(list(outputs))[0] if isinstance(leaf, Tensor)]
        self._collected_bytes += args.world_size * sum(tensor.nbytes for tensor in tensors)
        if tensors and _ROOM_FOR_JOINING * self._collected_bytes > free_bytes(args.device):
            self._keep_on_host()

    def _keep_on_host(self) -> None:
        """Trainer reads this after each batch."""
        self._trainer.args.eval_accumulation_steps = 1

    def _predict_until_it_fits(self, predict: Predict, inputs: Any, is_loss_only: bool) -> Prediction:
        trainer = self._trainer
        device = trainer.args.device
        device_type = DEVICE_TYPES[device.type]
        random_state = RandomState(device)
        metrics = MetricsSoFar(trainer, "eval")
        collectives = RecordedCollectives() if trainer.args.world_size > 1 else None
        rows_before = self._rows
        while True:
            try:
                with collectives.installed() if collectives else contextlib.nullcontext():
                    prediction = self._attempt(predict, inputs, is_loss_only)
                break
            except Exception as error:
                rows = min(self._rows or first_dimension(inputs), first_dimension(inputs))
                can_rewind = collectives is None or collectives.rewind()
                if not (ran_out(error, device_type, since=self._earlier_error) and rows > 1 and can_rewind):
                    raise
            give_back_memory(device)
            random_state.restore()
            metrics.restore()
            self._rows = rows // 2
            if device_type.has_own_memory:
                self._keep_on_host()
        if self._rows and self._rows != rows_before:
            self._recovery.note_recovery("an evaluation", f"{counted(self._rows, 'row')} at a time")
        return prediction

    def _attempt(self, predict: Predict, inputs: Any, is_loss_only: bool) -> Prediction:
        if self._rows is None or self._rows >= first_dimension(inputs):
            return predict(copy.copy(inputs) if self._may_split else copy_of(inputs))
        if pieces := self._pieces_of(inputs, is_loss_only, self._rows):
            return self._predict_pieces(predict, pieces)
        rung = Rung(rows=self._rows, caching=self._rows)
        model = self._trainer.model
        with contextlib.ExitStack() as stack:
            if self._may_group:
                stack.enter_context(self._recovery.setter.backbones_run_by(lambda run: run(rung)))
            if self._generates:  # A backbone that fills a cache cannot run in groups.
                in_pieces = functools.partial(self._generate_in_pieces, model.generate, self._rows)
                stack.enter_context(mock.patch.dict(vars(model), generate=in_pieces))
            return predict(copy_of(inputs))

    def _generate_in_pieces(self, generate: Callable[..., Any], size: int, /, *args: Any, **kwargs: Any) -> Any:
        """Generate for `size` rows at a time, unless the call has a part that knows a row by its place."""
        options = _generation_options(self._trainer.model, kwargs)
        cutter = self._slicer()
        rows = cutter.rows_of([{name: value for name, value in kwargs.items() if isinstance(value, Tensor)}])
        if args or not rows or any(options.get(name, False) is not False for name in _NEEDING_THE_WHOLE_BATCH):
            return generate(*args, **kwargs)
        joined = _JoinedOutputs(len(rows), _padding_of_generated(options))
        for start in range(0, len(rows), size):
            piece = rows[start : start + size]
            joined.add([generate(**kwargs | dict(cutter.padded(piece)))], len(piece))
        return joined.outputs()[0]

    def _slicer(self) -> Slicer:
        return Slicer(placeholders_of(getattr(self._trainer.model, "config", None)).values())

    def _pieces_of(self, inputs: Any, is_loss_only: bool, sequences: int) -> list[Any]:
        """Cut the batch with its padding as it is, so that the outputs keep their shape. Return none if it can't be."""
        per_row = self._recovery.splitter.sequences
        if not self._may_split or (per_row > 1 and not is_loss_only):  # Pairs' outputs would be in another order.
            return []
        cutter: Cutter = self._slicer()
        if per_row > 1:
            cutter = PairCutter(cutter)
        rows = cutter.rows_of([inputs]) or []
        size = max(sequences // per_row, 1)
        return [cutter.padded(rows[start : start + size]) for start in range(0, len(rows), size)]

    def _predict_pieces(self, predict: Predict, pieces: list[Any]) -> Prediction:
        weights = list(map(self._weight_of, pieces))
        padding = _padding_of_generated(_generation_options(self._trainer.model, {}))
        joined = _JoinedOutputs(sum(map(first_dimension, pieces)), padding)
        losses = []
        with metrics_weighed_by_labels(self._trainer, "eval") as note_batch:
            for piece, weight in zip(pieces, weights, strict=True):
                note_batch(piece)
                loss, *outputs = predict(piece)
                joined.add(outputs, first_dimension(piece))
                del outputs
                if loss is not None and (weight or not any(weights)):  # A mean over no labels is NaN.
                    losses.append(loss * (weight / (sum(weights) or 1)))
        logits, labels = joined.outputs()
        return (functools.reduce(torch.add, losses) if losses else None), logits, labels

    def _weight_of(self, batch: Any) -> int:
        """A stock loss is a mean over the batch's labels, where it has one for each token or row."""
        if has_labels(batch):
            return int(
                count_labels(batch, trainer_shifts_labels(self._trainer) or self._recovery.splitter.shifts_labels)
            )
        return first_dimension(batch)


def _generation_options(model: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is set for a call of `generate` with these keywords."""
    configs = (getattr(model, "generation_config", None), keywords.get("generation_config"))
    sources = [*(vars(config) for config in configs if config is not None), keywords]
    return {name: value for source in sources for name, value in source.items() if value is not None}


def _padding_of_generated(options: Mapping[str, Any]) -> int:
    """Return the token with which `generate` fills a row that has ended: the pad token, or else the first end token."""
    for name in ("pad_token_id", "eos_token_id"):
        if name in options:
            return int(torch.as_tensor(options[name]).flatten()[0])
    return IGNORED


class _JoinedOutputs:
    """The outputs of a batch's pieces, each copied to its place as it comes, so that they are never held twice."""

    def __init__(self, rows: int, padding: int) -> None:
        self._rows = rows
        self._padding = padding
        self._filled = 0
        self._leaves: list[Any] = []
        self._structure: Any = None

    def add(self, outputs: Sequence[Any], rows: int) -> None:
        leaves, self._structure = tree_flatten(list(outputs))
        if not self._filled:
            self._leaves = [self._room_for(leaf, rows) for leaf in leaves]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.ndim:
                self._leaves[index] = self._with(self._leaves[index], leaf, lines_per_row=len(leaf) // rows)
        self._filled += rows

    def outputs(self) -> list[Any]:
        return tree_unflatten(self._leaves, self._structure)

    def _room_for(self, leaf: Any, rows: int) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.ndim):
            return leaf
        return leaf.new_full((len(leaf) // rows * self._rows, *leaf.shape[1:]), self._padding)

    def _with(self, whole: Tensor, piece: Tensor, lines_per_row: int) -> Tensor:
        """Generated rows differ in length, and are padded to the longest, as they would be together."""
        start = self._filled * lines_per_row
        if piece.ndim == 2 and piece.shape[1] != whole.shape[1]:
            width = max(piece.shape[1], whole.shape[1])
            whole, piece = (
                torch.nn.functional.pad(each, (0, width - each.shape[1]), value=self._padding)
                for each in (whole, piece)
            )
        whole[start : start + len(piece)] = piece
        return whole
