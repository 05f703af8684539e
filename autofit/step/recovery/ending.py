"""When no rung is left: saving the last finished step, and saying what would have fitted."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import get_last_checkpoint

from autofit.devices.out_of_memory import find_in_error
from autofit.errors import AutofitError
from autofit.hf.trainer import checkpoint_folder, save_checkpoint_alone
from autofit.step.recovery.rewind import RandomState, width_of
from autofit.values import MIB, format_bytes

_STATE_BYTES = 8
"""AdamW's for each weight that gets its first gradient."""


class TrainingOutOfMemory(AutofitError, torch.OutOfMemoryError):
    """A run is out of memory, with nothing left to try."""


class LastFinishedStep:
    """Saves a checkpoint that resumes at the step that is running, as long as no optimizer has begun to apply that."""

    def __init__(self, trainer: Any, free_bytes: Callable[[], int], may_save: Callable[[int], bool]) -> None:
        """`may_save` is asked with the step, so that only one of several ranks does."""
        self._trainer = trainer
        self._free_bytes = free_bytes
        self._may_save = may_save
        self._first_step: int | None = None
        self._began: tuple[int, RandomState, float, int] | None = None
        self._changed_at: int | None = None
        self._weights_with_state: set[int] = set()
        self._enough_bytes: float = torch.inf
        """The least free memory with which the optimizer has stepped, after its new state."""
        self._precaution: Path | None = None

    def begin_step(self, random_state: RandomState) -> None:
        trainer = self._trainer
        step = trainer.state.global_step
        if self._first_step is None:
            self._first_step = step
        self._began = (step, random_state, trainer.current_flos, trainer.state.num_input_tokens_seen)
        self.drop_precaution()

    @property
    def is_half_changed(self) -> bool:
        return self._changed_at == self._trainer.state.global_step

    def note_changed_weights(self) -> None:
        self._changed_at = self._trainer.state.global_step

    def before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Save first if the optimizer may run out of memory. Once it has begun, the weights are of no step."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        new = [weight for weight in weights if id(weight) not in self._weights_with_state]
        free = self._free_bytes() - _STATE_BYTES * sum(weight.numel() for weight in new)
        if free < 0.9 * self._enough_bytes:
            if free < _most_temporary_bytes(weights):
                self._precaution = self._save_now()
            self._enough_bytes = free if free > 0 else self._enough_bytes
        self._weights_with_state.update(map(id, new))
        self.note_changed_weights()

    def drop_precaution(self) -> None:
        """Delete what was saved before an optimizer's step that then fitted. Another rank may still need it."""
        if self._precaution and not self.is_half_changed:
            if self._trainer.args.world_size == 1:
                shutil.rmtree(self._precaution, ignore_errors=True)
            self._precaution = None

    def save(self) -> str:
        """Save it if that can be done, and return a sentence on how to go on."""
        self._save_now()
        step = self._trainer.state.global_step
        folder = checkpoint_folder(self._trainer)
        if folder.is_dir():
            return f"Step {step} is saved. Go on with trainer.train(resume_from_checkpoint={str(folder)!r})."
        why = "Nothing was saved"
        if self.is_half_changed:
            why = "Nothing was saved, as the weights are half changed"
        last = get_last_checkpoint(folder.parent) if folder.parent.is_dir() else None
        return f"{why}. The last checkpoint is {last}." if last else f"{why}."

    def _save_now(self) -> Path | None:
        """Return the folder, if it was written now."""
        trainer = self._trainer
        step = trainer.state.global_step
        folder = checkpoint_folder(trainer)
        has_nothing_to_save = self._first_step in (None, step) or folder.exists()
        if has_nothing_to_save or self.is_half_changed or not self._may_save(step):
            return None
        now = (step, RandomState(trainer.args.device), trainer.current_flos, trainer.state.num_input_tokens_seen)
        total_flos = trainer.state.total_flos
        self._set_progress(self._began if self._began and self._began[0] == step else now)
        try:
            save_checkpoint_alone(trainer)
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)  # Resuming would take a part of one for the latest.
            if not (isinstance(error, OSError) or find_in_error(error)):
                raise
            return None
        finally:
            self._set_progress(now)
            trainer.state.total_flos = total_flos
        return folder

    def _set_progress(self, progress: tuple[int, RandomState, float, int]) -> None:
        _, random_state, self._trainer.current_flos, self._trainer.state.num_input_tokens_seen = progress
        random_state.restore()


def _most_temporary_bytes(weights: Iterable[torch.Tensor]) -> int:
    """Bound what an optimizer takes for a moment: a copy of all the weights, or two of one, in fp32."""
    sizes = [4 * weight.numel() for weight in weights]
    return sum(sizes) + max(sizes, default=0)


class Shortage(NamedTuple):
    """What was known of the memory when an allocation failed."""

    asked_bytes: int | None
    free_bytes: int

    def in_words(self) -> str:
        if self.asked_bytes is None:
            return f"{format_bytes(self.free_bytes)} was free."
        short = self.asked_bytes - self.free_bytes
        asked = f"It asked for {format_bytes(self.asked_bytes)} with {format_bytes(self.free_bytes)} free"
        return f"{asked}, so it is at least {format_bytes(short)} short." if short > 0 else f"{asked}, in pieces."


def longest_row_in_words(batches: Sequence[Any]) -> str:
    """Say where a step's longest row is, or nothing if it has no rows of tokens."""
    number = max(range(len(batches)), key=lambda index: width_of(batches[index]), default=None)
    if number is None or not width_of(batches[number]):
        return ""
    batch: Mapping[str, Any] = batches[number]
    mask = batch.get("attention_mask")
    lengths = mask.sum(-1).tolist() if isinstance(mask, torch.Tensor) and mask.ndim == 2 else [width_of(batch)]
    row = lengths.index(max(lengths))
    return f"Its longest row has {int(lengths[row]):,} tokens, and is row {row + 1} of micro-batch {number + 1}."


def what_would_fit(*, width: int, widest_finished: int, lost_bytes: int) -> str:
    """`lost_bytes` is how much less memory is free between steps than early in the run."""
    remedies = []
    if 0 < widest_finished < width:
        remedies.append(f"rows of up to {widest_finished:,} tokens have fitted")
    if lost_bytes >= MIB:
        remedies.append(f"earlier steps fitted with {format_bytes(lost_bytes)} more free memory")
    if not remedies:
        return "It needs more memory, shorter rows or fewer weights that train."
    return f"What would fit: {', and '.join(remedies)}."
