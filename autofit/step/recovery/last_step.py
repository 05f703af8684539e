"""Saving the last finished step of a run that is about to end, with weights that no optimizer has half changed."""

import collections
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from autofit.devices.out_of_memory import find_in_error
from autofit.hf.checkpoints import add_random_state_to, checkpoint_folder, save_checkpoint_alone
from autofit.step.recovery.rewind import RandomState

_STATE_BYTES = 8
"""AdamW's for each weight that gets its first gradient."""


class _Progress(NamedTuple):
    """What a checkpoint holds that a step changes before its optimizer does."""

    step: int
    random_state: RandomState
    flos: float
    tokens_seen: int


class LastFinishedStep(TrainerCallback):  # type: ignore[misc]
    """The trainer's last callback for the length of one `train()`."""

    def __init__(self, trainer: Any, free_bytes: Callable[[], int]) -> None:
        self._trainer = trainer
        self._free_bytes = free_bytes
        self._first_step: int | None = None
        self._starts: collections.deque[_Progress] = collections.deque(maxlen=2)
        """As the last two steps began. This rank may be a step ahead of the one that fails."""
        self._changed_at: int | None = None
        self._saved_at: int | None = None
        self._weights_with_state: set[int] = set()
        self._enough_bytes: float = torch.inf
        """The least free memory with which the optimizer has stepped, after its new state."""
        self._precaution: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = state.global_step

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A run that resumes here restores the random state before its loader draws from it."""
        self._starts.append(self._progress())

    def note_fetched_batches(self) -> None:
        """A run that resumes inside an epoch restores the random state at this point."""
        if not self._start_of(self._trainer.state.global_step):
            self._starts.append(self._progress())

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Save first if the optimizer may run out of memory. Once it has begun, the weights are of no step."""
        groups = self._trainer.optimizer.param_groups
        weights = [weight for group in groups for weight in group["params"] if weight.grad is not None]
        new = [weight for weight in weights if id(weight) not in self._weights_with_state]
        free = self._free_bytes() - _STATE_BYTES * sum(weight.numel() for weight in new)
        if free < 0.9 * self._enough_bytes:
            if free < _most_temporary_bytes(weights):
                self._precaution = self._save_aside()
            if free > 0:
                self._enough_bytes = free
        self._weights_with_state.update(map(id, new))
        self.note_changed_weights()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.drop_precaution()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.save_only_model:
            self._saved_at = state.global_step

    @property
    def is_half_changed(self) -> bool:
        return self._changed_at == self._trainer.state.global_step

    def note_changed_weights(self) -> None:
        self._changed_at = self._trainer.state.global_step

    def drop_precaution(self) -> None:
        if self._precaution:
            shutil.rmtree(self._precaution.parent, ignore_errors=True)
            self._precaution = None

    def save(self) -> Path | None:
        """Return the checkpoint of the last finished step, or None if there can be none."""
        usual = checkpoint_folder(self._trainer)
        if self._saved_at == self._trainer.state.global_step:
            return usual
        if self.is_half_changed:
            aside, self._precaution = self._precaution, None
        else:
            aside = self._save_aside()
        if aside is None or usual.exists():  # That one is an earlier run's, or a save that broke off.
            return aside
        aside.rename(usual)
        aside.parent.rmdir()
        return usual

    def how_to_go_on(self, saved: Path | None) -> str:
        if saved:
            step = self._trainer.state.global_step
            return f"Step {step} is saved. Go on with trainer.train(resume_from_checkpoint={str(saved)!r})."
        why = "Nothing was saved"
        if self.is_half_changed:
            why = "Nothing was saved, as the weights are half changed"
        folder = checkpoint_folder(self._trainer).parent
        last = get_last_checkpoint(folder) if folder.is_dir() else None
        return f"{why}. The last checkpoint in output_dir is {last}." if last else f"{why}."

    def add_own_random_state(self, step: int, saved: Path) -> None:
        """Complete another rank's checkpoint, so that this one resumes with its own dropout."""
        if saved.is_dir():  # It may be on another machine.
            with self._as_at(step):
                add_random_state_to(saved, self._trainer)

    def _save_aside(self) -> Path | None:
        """Save in a folder of its own, where Trainer neither resumes from it nor counts it towards its limit."""
        trainer = self._trainer
        step = trainer.state.global_step
        # A sharded model's ranks could save only together.
        if self._first_step in (None, step) or self._saved_at == step or trainer.is_fsdp_enabled:
            return None
        usual = checkpoint_folder(trainer)
        parent = None
        try:
            usual.parent.mkdir(parents=True, exist_ok=True)
            parent = Path(tempfile.mkdtemp(prefix="rescued-", dir=usual.parent))
            with self._as_at(step):
                save_checkpoint_alone(trainer, parent)
        except Exception as error:
            if parent:
                shutil.rmtree(parent, ignore_errors=True)
            if not (isinstance(error, OSError) or find_in_error(error)):
                raise
            return None
        return parent / usual.name

    @contextlib.contextmanager
    def _as_at(self, step: int) -> Iterator[None]:
        """Take back what has happened since this step finished, for a while."""
        now = self._progress()
        total_flos = self._trainer.state.total_flos
        self._set_progress(self._start_of(step) or now)
        try:
            yield
        finally:
            self._set_progress(now)
            self._trainer.state.total_flos = total_flos

    def _start_of(self, step: int) -> _Progress | None:
        return next((start for start in reversed(self._starts) if start.step == step), None)

    def _progress(self) -> _Progress:
        trainer = self._trainer
        state = trainer.state
        random_state = RandomState(trainer.args.device)
        return _Progress(state.global_step, random_state, trainer.current_flos, state.num_input_tokens_seen)

    def _set_progress(self, progress: _Progress) -> None:
        self._trainer.current_flos = progress.flos
        self._trainer.state.num_input_tokens_seen = progress.tokens_seen
        progress.random_state.restore()


def _most_temporary_bytes(weights: Iterable[torch.Tensor]) -> int:
    """Bound what an optimizer takes for a moment: a copy of all the weights, or two of one, in fp32."""
    sizes = [4 * weight.numel() for weight in weights]
    return sum(sizes) + max(sizes, default=0)
