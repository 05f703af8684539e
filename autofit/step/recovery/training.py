"""Recovery at work in one call of `train()`: it runs each micro-batch, and the step so far again after an OOM."""

import contextlib
import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autofit.devices.out_of_memory import asked_bytes, find_in_error
from autofit.devices.own_process import free_bytes, give_back_memory
from autofit.devices.types import DEVICE_TYPES
from autofit.models.hooks import has_users_gradient_hooks
from autofit.step.recovery.collectives import RecordedCollectives, collectives_so_far
from autofit.step.recovery.ending import Shortage, TrainingOutOfMemory, longest_row_in_words, what_would_fit
from autofit.step.recovery.ladder import Ladder, Rung
from autofit.step.recovery.last_step import LastFinishedStep
from autofit.step.recovery.ranks import DeferredReduction, Ending, Meeting, deferrable_ddp
from autofit.step.recovery.rewind import Buffers, RandomState, StepStart, copy_of, width_of
from autofit.step.recovery.rungs import RungSetter
from autofit.step.splitting import Share, Splitter
from autofit.techniques.gradient_caching import is_in_backward
from autofit.values import counted

RunPool = Callable[[list[Any], bool], Tensor]
"""Runs the passes of a pool of micro-batches, and returns their loss. It is told if it only repeats earlier work."""


class Recovery:
    """What a trainer may do after an OOM, and how often it has."""

    def __init__(
        self,
        *,
        rungs: list[Rung],
        widest: list[float],
        setter: RungSetter,
        splitter: Splitter,
        models: Sequence[nn.Module],
        fallbacks: Sequence[str],
        runs_users_code: bool,
    ) -> None:
        """`widest` has the longest rows that each rung is expected to hold. `splitter` makes the smaller passes."""
        self.rungs = rungs
        self.widest = widest
        self.setter = setter
        self.splitter = splitter
        self.models = models
        self.fallbacks = fallbacks
        self.runs_users_code = runs_users_code
        self.recoveries = 0
        """The steps and evaluation batches of this process that ran out of memory, and then finished."""
        self.recoveries_elsewhere = 0
        self.slowed_steps = 0

    def note_recovery(self, what: str, how: str) -> None:
        self.recoveries += 1
        if self.recoveries == 1:
            line = f"autofit: {what} ran out of memory, and ran again with {how}. It speeds up again when it can."
            print(line, file=sys.stderr, flush=True)

    def logs(self) -> dict[str, int]:
        """Return the counts for Trainer's logs, which a run with no OOM is spared."""
        recoveries = self.recoveries + self.recoveries_elsewhere
        return {"oom_recoveries": recoveries, "oom_slowed_steps": self.slowed_steps} if recoveries else {}


class _Step(NamedTuple):
    number: int
    batches: Sequence[Any]
    pools: Sequence[list[Any]]
    width: int
    start: StepStart
    collectives: RecordedCollectives | None


class RecoveringRun:
    def __init__(self, trainer: Any, recovery: Recovery, *, has_own_training_step: bool) -> None:
        self._trainer = trainer
        self._recovery = recovery
        self._has_own_training_step = has_own_training_step
        self._may_change_weights = has_own_training_step
        self._device: torch.device = trainer.args.device
        self._ladder = Ladder(recovery.rungs, recovery.widest, self._free_bytes)
        self._meeting = Meeting(trainer.args.ddp_timeout) if trainer.args.world_size > 1 else None
        self._last_finished = LastFinishedStep(trainer, self._free_bytes)
        self._reduction: DeferredReduction | None = None
        self._buffers = Buffers(None)
        self._weights: list[Tensor] = []
        self._has_begun = False
        self._earlier_error = sys.exc_info()[1]
        # A compiled model would compile again for each new function in its backbone.
        is_compiled = trainer.args.torch_compile or hasattr(trainer.model, "_orig_mod")
        self._retries_in_backbone = recovery.runs_users_code and not is_compiled

        self._step: _Step | None = None
        self._index = 0
        """The rung of the step that is running."""
        self._has_failed = False
        self._is_in_pass = False
        self._why_not_again = ""
        self._shortage: Shortage | None = None
        self._logs_made = 0
        self._logs_to_skip = 0
        self._widest_finished = 0
        self._early_free_bytes: int | None = None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Turn an OOM that ends the training into a checkpoint, and an error that says what to do."""
        self._trainer.add_callback(self._last_finished)
        try:
            yield
        except Exception as error:
            if self._is_out_of_memory(error):
                raise TrainingOutOfMemory(self._end(error)) from error
            # The others' collectives break when a rank has gone.
            if self._meeting and (theirs := self._meeting.ending()):
                raise TrainingOutOfMemory(self._end_with(theirs)) from None
            raise
        finally:
            self._trainer.pop_callback(self._last_finished)
            self._last_finished.drop_precaution()

    def note_fetched_batches(self) -> None:
        self._last_finished.note_fetched_batches()

    def splitter_for_rung(self, own: Splitter | None) -> Splitter | None:
        """Return what makes the passes at the step's rung, given the winner's own."""
        rung = self._ladder.rungs[self._index]
        if rung[:2] == self._ladder.rungs[0][:2]:
            return own
        return (own or self._recovery.splitter).narrowed(rung.rows, rung.token_share)

    @contextlib.contextmanager
    def at_rung(self) -> Iterator[None]:
        """Set the models up for one pass."""
        rung = self._ladder.rungs[self._index]
        setter = self._recovery.setter
        with contextlib.ExitStack() as stack:
            if rung.depth:
                stack.enter_context(setter.checkpointing(rung))
            if rung.caching or self._retries_in_backbone:
                stack.enter_context(setter.backbones_run_by(self._run_backbone))
            yield

    def was_logged_already(self) -> bool:
        """Count a call of `log`, and return whether an earlier attempt at this step has made it."""
        if not self._is_in_pass:
            return False
        self._logs_made += 1
        return self._logs_made <= self._logs_to_skip

    def run_micro_batch(
        self, model: nn.Module, place: int, batches: Sequence[Any], pools: Sequence[list[Any]], run_pool: RunPool
    ) -> Tensor:
        """Run the step's micro-batch at this place. After an OOM, run those before it again too."""
        if place == 0:
            self._begin_step(model, batches, pools)
        step = self._step
        assert step is not None
        first = place
        while True:
            had_read_padding = self._has_read_padding()
            has_run_out = False
            try:
                with self._attempt(step):
                    for earlier in range(first, place):
                        run_pool(self._pool_at(earlier), True)
                    loss = run_pool(self._pool_at(place), False)
                if self._has_read_padding() == had_read_padding or self._rewind_or_why_not(step):
                    break
            except Exception as error:
                if not self._can_run_again(error):
                    raise
                has_run_out = True
            # Only now has the error gone, and with it the tensors in its frames.
            step.start.restore(self._recovery.models)
            if has_run_out:
                self._go_down()
            self._logs_to_skip = max(self._logs_to_skip, self._logs_made)
            self._logs_made = first = 0
        if place == len(batches) - 1:
            self._finish_step(step)
        return loss

    def _begin_step(self, model: nn.Module, batches: Sequence[Any], pools: Sequence[list[Any]]) -> None:
        trainer = self._trainer
        if not self._has_begun:
            self._begin_run(model)
        elif self._early_free_bytes is None:  # By the second step, the optimizer has its state.
            self._early_free_bytes = self._free_bytes()
        if self._reduction:
            self._reduction.begin_step()
        start = StepStart(trainer, self._buffers, self._weights, may_change_weights=self._may_change_weights)
        number = trainer.state.global_step + 1
        width = max(width_of(batch, trainer.args.per_device_train_batch_size) for batch in batches)
        if share := self._share():
            width = max(row.tokens for row in share.rows)
        collectives = RecordedCollectives() if self._reduction else None
        self._step = _Step(number, batches, pools, width, start, collectives)
        self._index = self._ladder.first_to_try(width, number)
        self._has_failed = False
        self._logs_made = self._logs_to_skip = 0

    def _share(self) -> Share | None:
        """Return the rows that this rank runs in place of its own, if the ranks have exchanged this step's."""
        splitter: Splitter | None = self._trainer.splitter
        return splitter.share if splitter else None

    def _begin_run(self, model: nn.Module) -> None:
        """By the first step, Trainer has wrapped the model."""
        self._has_begun = True
        self._weights = list(self._trainer.model.parameters())
        self._may_change_weights |= has_users_gradient_hooks(self._weights)
        if not self._trainer.is_fsdp_enabled:
            self._buffers = Buffers(self._trainer.model)
        if self._meeting and (ddp := deferrable_ddp(model)):
            self._reduction = DeferredReduction(ddp, self._meeting, self._buffers)

    def _finish_step(self, step: _Step) -> None:
        recovery = self._recovery
        rungs = self._ladder.rungs
        if self._reduction and not self._has_own_training_step:
            self._reduce()
        if self._has_failed:
            recovery.note_recovery(f"step {step.number}", rungs[self._index].changes_from(rungs[0]))
        recovery.slowed_steps += self._index > 0
        self._ladder.note_success(self._index, step.width)
        self._widest_finished = max(self._widest_finished, step.width)
        self._step = None

    def _reduce(self) -> None:
        assert self._reduction is not None
        own = self._recovery.recoveries + self._has_failed
        self._recovery.recoveries_elsewhere = self._reduction.reduce(own) - own

    def _pool_at(self, place: int) -> list[Any]:
        assert self._step is not None
        pool = self._step.pools[place]
        return list(map(copy_of, pool)) if self._recovery.runs_users_code else list(map(copy.copy, pool))

    @contextlib.contextmanager
    def _attempt(self, step: _Step) -> Iterator[None]:
        """Under DDP, keep an attempt from any exchange that another attempt could not leave out."""
        with contextlib.ExitStack() as stack:
            if self._reduction and step.collectives:
                if self._has_own_training_step:
                    stack.enter_context(self._reduction.wherever_ddp_would(self._reduce))
                else:
                    stack.enter_context(self._reduction.ddp.no_sync())
                stack.enter_context(step.collectives.installed())
            self._is_in_pass = True
            try:
                yield
            finally:
                self._is_in_pass = False

    def _run_backbone(self, run: Callable[[Rung], Any]) -> Any:
        """Retry a backbone's forward pass by itself, where a user's code cannot tell. No gradient has changed in it."""
        random_state = RandomState(self._device)
        restore_buffers = self._buffers.remembered()
        exchanges = self._exchanges_so_far()
        while True:
            try:
                return run(self._ladder.rungs[self._index])
            except Exception as error:
                can_help = self._is_out_of_memory(error) and torch.is_grad_enabled() and self._next_rung_is_inside
                # In backward, a loss that caches gradients needs the dropout of its first pass, and so the same groups.
                if not can_help or is_in_backward() or self._exchanges_so_far() != exchanges:
                    raise
            random_state.restore()
            restore_buffers()
            self._go_down()

    def _exchanges_so_far(self) -> int:
        """Return a number that grows with each collective that the step calls."""
        if self._meeting is None or self._step is None:
            return 0
        return collectives_so_far() + (self._step.collectives.position if self._step.collectives else 0)

    @property
    def _next_rung_is_inside(self) -> bool:
        """Whether there is another rung, and it makes the same passes."""
        this, *later = self._ladder.rungs[self._index :]
        return bool(later) and later[0][:2] == this[:2]

    def _can_run_again(self, error: Exception) -> bool:
        step = self._step
        assert step is not None
        if not self._is_out_of_memory(error):
            return False
        self._shortage = Shortage(asked_bytes(error), self._free_bytes())
        traceback.clear_frames(error.__traceback__)
        rungs = self._ladder.rungs
        self._why_not_again = self._rewind_or_why_not(step)
        if not self._why_not_again and self._index == len(rungs) - 1:
            changes = rungs[-1].changes_from(rungs[0])
            self._why_not_again = f", even with {changes}" if changes else ", and no safer setting is exact"
        return not self._why_not_again

    def _rewind_or_why_not(self, step: _Step) -> str:
        """Make the step's collectives ready for another attempt, or return why there can be none."""
        if not step.start.has_same_weights():
            self._last_finished.note_changed_weights()
            return ", after your code had changed the weights"
        if self._meeting and not self._reduction:
            return f", and one rank cannot run a step again {self._why_not_deferred()}"
        if step.collectives and not step.collectives.rewind():
            return ", after an exchange with other ranks that cannot be repeated"
        return ""

    def _has_read_padding(self) -> bool:
        """A loss may switch on a term that reads positions which the backbone has dropped."""
        splitter = self._trainer.splitter
        return bool(splitter and splitter.distinct and splitter.distinct.has_read_padding)

    def _why_not_deferred(self) -> str:
        if self._trainer.is_fsdp_enabled:
            return "under FSDP"
        return "where DDP has a communication hook, a static graph or gradients in its buckets"

    def _go_down(self) -> None:
        assert self._step is not None
        give_back_memory(self._device)
        self._ladder.note_failure(self._index, self._step.width, self._step.number)
        self._index += 1
        self._has_failed = True
        self._shortage = None

    def _is_out_of_memory(self, error: BaseException) -> bool:
        """The host's counts too at a rung that offloads to it."""
        found = find_in_error(error, since=self._earlier_error)
        offloads = self._step is not None and self._ladder.rungs[self._index].offload
        return found is not None and (offloads or found.counts_against(DEVICE_TYPES[self._device.type]))

    def _end(self, error: Exception) -> str:
        """Free what the step holds, save, and return the error's text. The other ranks get the same."""
        trainer = self._trainer
        step = self._step
        shortage = self._shortage or Shortage(asked_bytes(error), self._free_bytes())
        traceback.clear_frames(error.__traceback__)
        if step and not self._last_finished.is_half_changed:
            step.start.restore(self._recovery.models)
        trainer.model.zero_grad()
        give_back_memory(self._device)
        if self._meeting and not self._meeting.is_first_to_fail() and (theirs := self._meeting.ending(waits=True)):
            return self._end_with(theirs)

        finished = trainer.state.global_step
        row = longest_row_in_words(step.batches) if step else ""
        if step and self._share():
            row = f"Its longest row has {step.width:,} tokens, and may have been drawn by another rank."
        if step:
            opening = [f"Step {step.number} ran out of memory{self._why_not_again}.", row]
        elif self._last_finished.is_half_changed:
            opening = [f"Step {finished + 1} ran out of memory in the optimizer."]
        else:
            opening = [f"Training ran out of memory outside a pass, with {counted(finished, 'step')} finished."]
        if self._meeting:
            opening.insert(1, f"That was on rank {trainer.args.process_index}.")
        lost_bytes = (self._early_free_bytes or 0) - self._free_bytes()
        width = step.width if step and row else 0
        remedy = what_would_fit(width=width, widest_finished=self._widest_finished, lost_bytes=lost_bytes)
        saved = self._last_finished.save()
        sentences = [*opening, shortage.in_words(), remedy, self._last_finished.how_to_go_on(saved)]
        text = " ".join(filter(None, sentences))
        if self._meeting:
            self._meeting.end(Ending(text, finished, str(saved) if saved else None))
        return text

    def _end_with(self, theirs: Ending) -> str:
        if theirs.checkpoint:
            self._last_finished.add_own_random_state(theirs.finished_steps, Path(theirs.checkpoint))
        return theirs.error

    def _free_bytes(self) -> int:
        return free_bytes(self._device)
