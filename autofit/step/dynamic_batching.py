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
    rows: list[Row]
    depth: int


class DynamicBatcher:
    def __init__(
        self,
        *,
        plan: DynamicBatching,
        candidate: Candidate,
        workload: Workload,
        trainer: Trainer,
        regrouper_class: type[Regrouper],
    ) -> None:
        self.plan = plan
        self._candidate = candidate
        self._is_uniform = workload.has_uniform_layers
        self._layers = find_layers(trainer.model)
        self._noisy_embeddings = trainer.model.get_input_embeddings() if trainer.neftune_noise_alpha else None
        self.regrouper = regrouper_class(workload.task_type, _pad_token_id(trainer))
        self._has_warned = False

    @property
    def grouper(self) -> Grouper:
        return Grouper(self.plan, self._candidate.batching == "flat", self._candidate.micro_tokens)

    def lengths(self, rows: Sequence[Row]) -> list[int]:
        return [self.plan.length_of(row.tokens, row.target_tokens) for row in rows]

    def rows_of(self, batches: Sequence[Any]) -> list[Row]:
        """No rows, if they cannot be regrouped."""
        rows = self.regrouper.rows_of(batches) or []
        return rows if self.plan.padding is None or self.regrouper.padding <= set(self.plan.padding) else []

    def passes(self, batches: Sequence[Any], accelerator: Any) -> list[Pass] | None:
        """None leaves the step as it is."""
        rows = self.rows_of(batches)
        if not (rows or self._has_warned):
            self._has_warned = True
            why = "A step's batches are not rows of tokens, padded as those that were measured"
            warnings.warn(f"{why}, so it keeps its fixed split. autofit.tune_trainer measures yours.", stacklevel=2)
        grouper, lengths = self.grouper, self.lengths(rows)
        groups = grouper.groups(lengths) if rows else []
        if accelerator.num_processes > 1:  # A loss may gather from all the ranks in each pass, as SFTTrainer's does.
            counts = accelerator.gather(torch.tensor([[len(groups), len(rows)]], device=accelerator.device))
            most_groups, fewest_rows = int(counts[:, 0].max()), int(counts[:, 1].min())
            groups = grouper.split_into(most_groups, groups, lengths) if most_groups <= fewest_rows else []
        return [Pass([rows[place] for place in group.rows], group.depth) for group in groups] or None

    def for_evaluation(self, rows: Sequence[Row]) -> list[Group]:
        """Nothing is kept for backward there, and no part of a batch needs more than the batch."""
        lengths = self.lengths(rows)
        whole = len(rows) * max(lengths)
        if max(lengths) > self.plan.longest:  # Nothing is known of the model at such a length.
            return []
        plan = self.plan.model_copy(update={"budgets": ((0, whole),)})
        return Grouper(plan, False, whole).groups(lengths)

    @contextlib.contextmanager
    def running(self, each: Pass) -> Iterator[Any]:
        """Yields the batch."""
        is_flat = self._candidate.batching == "flat" and len(each.rows) > 1
        batch = self.regrouper.flat(each.rows) if is_flat else self.regrouper.padded(each.rows)
        apart = rows_kept_apart(self._candidate.attention, batch, [row.tokens for row in each.rows])
        with (
            apart if is_flat else contextlib.nullcontext(),
            self._checkpointing(each.depth),
            self._noise(each.rows, batch["input_ids"].shape),
            _cudnn_attention(self.plan.cudnn_attention),
        ):
            yield batch

    def _noise(self, rows: Sequence[Row], shape: torch.Size) -> contextlib.AbstractContextManager[None]:
        if self._noisy_embeddings is None or not getattr(self._noisy_embeddings, "neftune_noise_alpha", None):
            return contextlib.nullcontext()
        counts = torch.tensor([row.tokens if shape[0] == 1 else shape[1] for row in rows])
        widths = torch.tensor([row.width for row in rows]).repeat_interleave(counts)
        return noise_as_at(widths.view(shape), self._noisy_embeddings)

    @contextlib.contextmanager
    def _checkpointing(self, depth: int) -> Iterator[None]:
        if depth == self._candidate.checkpointed(len(self._layers)):
            yield
            return
        chosen = checkpointed_layers(depth, len(self._layers), self._is_uniform)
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
    """cuDNN builds a graph for each new shape, in up to a second, so a plan uses it only where that was faster."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(is_enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _pad_token_id(trainer: Trainer) -> int:
    """The model's comes first: a decoder that classifies finds each row's end by it."""
    config = getattr(trainer.model, "config", None)
    text_config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
    for owner in (text_config, trainer.processing_class):
        token = getattr(owner, "pad_token_id", None)
        if isinstance(token, int) and token >= 0:
            return token
    return 0
