"""Dynamic batching at work in one trainer: which passes a step makes, and the model's state for each."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from autofit.hf.checkpointing import set_checkpoint_function
from autofit.models.layers import find_layers
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.workload import Workload
from autofit.step.flat_attention import rows_kept_apart
from autofit.step.grouping import Group, Grouper
from autofit.step.neftune import noise_as_at
from autofit.step.regrouping import Regrouper, Row
from autofit.techniques.recompute import NON_REENTRANT


class Pass(NamedTuple):
    """One forward and backward pass."""

    rows: list[Row]
    depth: int
    """How many layers are checkpointed."""


class DynamicBatcher:
    def __init__(
        self,
        batching: DynamicBatching,
        *,
        candidate: Candidate,
        workload: Workload,
        trainer: Trainer,
        regrouper_class: type[Regrouper],
    ) -> None:
        self.batching = batching
        self._candidate = candidate
        self._is_flat = candidate.batching == "flat"
        self._has_uniform_layers = workload.has_uniform_layers
        self._layers = find_layers(trainer.model)
        self._noisy_embeddings = trainer.model.get_input_embeddings() if trainer.neftune_noise_alpha else None
        self.regrouper = regrouper_class(workload.task_type, _pad_token_id(trainer))
        self._has_warned = False

    @property
    def grouper(self) -> Grouper:
        return Grouper(self.batching, is_flat=self._is_flat, micro_tokens=self._candidate.micro_tokens)

    def lengths(self, rows: Sequence[Row]) -> list[int]:
        return [self.batching.length_of(row.tokens, row.target_tokens) for row in rows]

    def rows_of(self, batches: Sequence[Any]) -> list[Row]:
        """Take the batches apart. Return no rows if that fails, or if they are padded in a way that was not checked."""
        rows = self.regrouper.rows_of(batches) or []
        checked_padding = self.batching.padding
        if checked_padding is not None and not self.regrouper.padding.issubset(checked_padding):
            return []
        return rows

    def passes(self, batches: Sequence[Any], accelerator: Any) -> list[Pass] | None:
        """Regroup a step's batches into passes, or return None if the step must keep its fixed split."""
        rows = self.rows_of(batches)
        if not rows and not self._has_warned:
            self._has_warned = True
            why = "A step's batches are not rows of tokens, padded as those that were measured"
            warnings.warn(f"{why}, so it keeps its fixed split. autofit.tune_trainer measures yours.", stacklevel=2)
        lengths = self.lengths(rows)
        groups = self.grouper.groups(lengths) if rows else []
        if accelerator.num_processes > 1:
            groups = self._as_many_as_every_rank(groups, lengths, accelerator)
        if not groups:
            return None
        return [Pass([rows[place] for place in group.rows], group.depth) for group in groups]

    def _as_many_as_every_rank(self, groups: list[Group], lengths: list[int], accelerator: Any) -> list[Group]:
        """Split groups until all ranks have the same number, or return none if some rank has too few rows for that.

        A loss may gather from all the ranks in each pass, as SFTTrainer's does.
        """
        counts = accelerator.gather(torch.tensor([[len(groups), len(lengths)]], device=accelerator.device))
        most_groups = int(counts[:, 0].max())
        fewest_rows = int(counts[:, 1].min())
        if most_groups > fewest_rows:
            return []
        return self.grouper.split_into(most_groups, groups, lengths)

    def for_evaluation(self, rows: Sequence[Row]) -> list[Group]:
        """Group an evaluation batch's rows, or return no groups if it must stay whole."""
        lengths = self.lengths(rows)
        if max(lengths) > self.batching.longest:  # Nothing is known of the model at such a length.
            return []
        # Nothing is kept for backward, and no part of a batch needs more than the batch. So that is the one budget.
        whole_batch = len(rows) * max(lengths)
        batching = self.batching.model_copy(update={"budgets": ((0, whole_batch),)})
        return Grouper(batching, is_flat=False, micro_tokens=whole_batch).groups(lengths)

    @contextlib.contextmanager
    def running(self, each: Pass) -> Iterator[Any]:
        """Set the model up for a pass, and yield the pass's batch."""
        attention: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self._is_flat and len(each.rows) > 1:
            batch = self.regrouper.flat(each.rows)
            attention = rows_kept_apart(self._candidate.attention, batch, [row.tokens for row in each.rows])
        else:
            batch = self.regrouper.padded(each.rows)
        with (
            attention,
            self._checkpointing(each.depth),
            self._noise(each.rows, batch["input_ids"].shape),
            _cudnn_attention(self.batching.cudnn_attention),
        ):
            yield batch

    def _noise(self, rows: Sequence[Row], shape: torch.Size) -> contextlib.AbstractContextManager[None]:
        """Keep NEFTune's noise for each row as strong as it was at the width of the row's own batch."""
        if self._noisy_embeddings is None or not getattr(self._noisy_embeddings, "neftune_noise_alpha", None):
            return contextlib.nullcontext()
        sequences, width = shape[:2]
        is_end_to_end = sequences == 1
        positions_per_row = torch.tensor([row.tokens if is_end_to_end else width for row in rows])
        own_widths = torch.tensor([row.width for row in rows]).repeat_interleave(positions_per_row)
        return noise_as_at(own_widths.view(shape), self._noisy_embeddings)

    @contextlib.contextmanager
    def _checkpointing(self, depth: int) -> Iterator[None]:
        """Checkpoint this many layers, in place of the number that the fixed split has."""
        if depth == self._candidate.checkpointed(len(self._layers)):
            yield
            return
        chosen = checkpointed_layers(depth, len(self._layers), self._has_uniform_layers)
        before = [layer.gradient_checkpointing for layer in self._layers]
        for index, layer in enumerate(self._layers):
            layer.gradient_checkpointing = index in chosen
            if self._candidate.checkpointing == "none":  # Otherwise Trainer has given it the winner's mode.
                set_checkpoint_function(layer, NON_REENTRANT)
        try:
            yield
        finally:
            for layer, was_on in zip(self._layers, before, strict=True):
                layer.gradient_checkpointing = was_on


@contextlib.contextmanager
def _cudnn_attention(is_enabled: bool) -> Iterator[None]:
    """Turn cuDNN's attention on or off. It takes up to a second for each new shape, so it is on only if that paid."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(is_enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _pad_token_id(trainer: Trainer) -> int:
    """Prefer the model's padding token to the tokenizer's: a decoder that classifies finds each row's end by it."""
    config = getattr(trainer.model, "config", None)
    text_config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
    for owner in (text_config, trainer.processing_class):
        token = getattr(owner, "pad_token_id", None)
        if isinstance(token, int) and token >= 0:
            return token
    return 0
