"""The gradient check: a candidate's step against the plain step, on the same few rows."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import Trainer, set_seed

from autofit.data.sample import Sample
from autofit.devices.out_of_memory import ran_out, unless_out_of_memory
from autofit.devices.ranks import rank_count
from autofit.errors import KnobHadNoEffect
from autofit.hf.trainer import collator_of
from autofit.records.gradient import GradientCheck
from autofit.runner.messages import Job
from autofit.spec.knobs import Candidate
from autofit.step.dynamic_batching import DynamicBatcher, RowGroup
from autofit.step.regrouping import Row
from autofit.techniques import chunked_loss
from autofit.trainers.builder import KeptSplit
from autofit.trainers.held_models import models_of
from autofit.worker.check.fp32 import computing_in_fp32
from autofit.worker.check.gradient import Gradient, gradient_of, rounded_differently
from autofit.worker.check.judging import MOST_TOLERANCE, Rounding, distances, is_as_close_as_fp32_allows, judge
from autofit.worker.check.lean_lora import check_lean_layers
from autofit.worker.check.repeatable import has_noise
from autofit.worker.check.rows import CheckRows, beginning_alike, unlike_rows
from autofit.worker.trial.job import builder_of
from autofit.worker.trial.precomputing import with_reference

# When the plain step runs out of memory, it falls back on a few short rows, and then on the fewest.
_FEW_ROWS = 4
_FEWEST_ROWS = 2
_SHORT_ROW_TOKENS = 16
_RANDOM_ROW_TOKENS = 64
_CHUNK_TOKENS = 24
"""The chunked loss would take all of these short rows at once, and so never add two chunks up."""
_LOG_TOLERANCE = 1e-3

TrainerFor = Callable[[Job, Candidate, KeptSplit | None], Trainer]


@dataclasses.dataclass(kw_only=True)
class _PlainStep:
    """The step that candidates are compared with."""

    key: object
    rows: CheckRows
    gradient: Gradient
    rounding: Rounding | None = None
    """It takes another step, so it is measured when first needed."""


class Comparer:
    """Keeps the last plain gradient, which a search's probes share, and its winner too if it has their weights."""

    def __init__(self, trainer_for: TrainerFor) -> None:
        """`trainer_for` builds a trainer around the job's model, as it was loaded."""
        self._trainer_for = trainer_for
        self._plain: dict[int, _PlainStep] = {}
        """By the place of its data set."""

    def compare(self, job: Job, enter_phase: Callable[[str], None]) -> GradientCheck:
        """Check each data set, since it may have a loss of its own. Return the first failure, or the last check."""
        for place, sample in enumerate(job.inputs.sample.sets() if job.inputs.sample else [None]):
            steps = _Steps(job, sample, self._trainer_for, enter_phase)
            if place not in self._plain or self._plain[place].key != steps.plain_key:
                self._plain[place] = steps.plain()
            check = self._compare_with(self._plain[place], job, steps)
            if not check.is_exact:
                break
        return check

    def _compare_with(self, plain: _PlainStep, job: Job, steps: "_Steps") -> GradientCheck:
        # A knob that needs its own worker may patch the whole process, or have ranks that must all take the same
        # steps. So the rounding is measured before it acts, whether or not it turns out to be needed.
        needs_own_worker = any(option.needs_own_worker for option in job.candidate.options())
        if plain.rounding is None and needs_own_worker:
            plain.rounding = steps.rounding(plain)

        changed = steps.changed(plain.rows)
        if is_as_close_as_fp32_allows(changed, plain.gradient):
            check = judge(changed, plain.gradient, rounding=None)
        else:
            plain.rounding = plain.rounding or steps.rounding(plain)
            check = judge(changed, plain.gradient, plain.rounding)
        if check.is_exact and job.candidate.batching == "flat" and not job.candidate.regroups:
            steps.refuse_other_logs(plain, changed)
        hidden_terms = plain.gradient.hidden_terms
        if check.is_exact and hidden_terms and not job.context.keeps_split:
            return GradientCheck(problem=f"its loss {hidden_terms[0]}, which may show only later")
        return check


class _Steps:
    """Runs the steps of one job's comparison."""

    def __init__(
        self, job: Job, sample: Sample | None, trainer_for: TrainerFor, enter_phase: Callable[[str], None]
    ) -> None:
        self._job = job
        self._sample = sample
        self._trainer_for = trainer_for
        self._enter_phase = enter_phase
        self._workload = job.context.workload
        self._keeps_split = job.context.keeps_split
        self._shape = self._workload.owner.check_shape(self._workload.effective_batch, self._workload.processes)
        plain = job.candidate.plain(self._workload)
        self._own_split = builder_of(job).with_owners_split().kept_split
        own = self._own_split
        if own is None and (not self._keeps_split or plain.accumulation == 1):
            plain = plain.with_knobs(micro_batch=1, accumulation=1)
        elif own is not None and (not self._keeps_split or plain.micro_batch == own.micro_batch):
            plain = plain.with_knobs(micro_batch=own.micro_batch, accumulation=own.accumulation)
        self._plain_candidate = plain
        self._in_fp32 = not (job.context.own_precision or _checks_flash_attention(job.candidate, plain))
        self._plain_is_split = self._keeps_split or own is not None
        """Whether the ranks share the plain step's rows, as the loader of a user's trainer has them do."""
        self._phase = "plain step"

    @property
    def plain_key(self) -> object:
        """Everything that the plain gradient depends on."""
        plain = self._plain_candidate
        if self._in_fp32:
            plain = plain.with_knobs(autocast="none")
        splits_over_ranks = self._plain_is_split and rank_count() > 1
        job = self._job
        shapes_rows = (job.candidate.compile, bool(job.candidate.share_prefixes))
        return self._workload, job.inputs.script, plain, self._in_fp32, splits_over_ranks, shapes_rows

    def plain(self) -> _PlainStep:
        """Run the plain step: on fewer rows if it runs out of memory, and on uncut rows if it fails otherwise."""
        self._phase = "plain step"
        count = self._shape.rows
        tokens: int | None = self._shape.tokens
        device = self._job.context.device.type
        is_alone = rank_count() == 1  # Ranks cannot try again: the others are still waiting for the one that failed.

        def attempt() -> _PlainStep:
            return self._plain_on(self._rows(count, tokens))

        while True:
            try:
                plain = unless_out_of_memory(attempt, device, can_retry=is_alone and count > _FEWEST_ROWS)
            except Exception as error:
                if ran_out(error, device) or tokens is None or not is_alone:
                    raise
                traceback.print_exc()
                tokens = None  # The user's code may need its rows just as they are.
                continue
            if plain is not None:
                return plain
            count = _FEW_ROWS if count > _FEW_ROWS else _FEWEST_ROWS
            if tokens is not None:
                tokens = _SHORT_ROW_TOKENS

    def rounding(self, plain: _PlainStep) -> Rounding:
        """Run the plain step again, rounded differently, and return how far its gradient moves."""
        self._phase = "plain step"
        trainer, batches = self._prepare(self._plain_candidate, plain.rows, is_split=self._plain_is_split)
        with rounded_differently(trainer) as epsilons:
            rounded = self._gradient(trainer, batches)
        return Rounding(moves=distances(rounded, plain.gradient), epsilon=max(rounded.epsilon, *epsilons))

    def changed(self, rows: CheckRows) -> Gradient:
        """Return the gradient of the candidate's own step."""
        self._phase = "comparison"
        trainer, batches = self._prepare(self._job.candidate, rows, is_split=True)
        self._refuse_shared_noise(trainer)
        check_lean_layers(trainer, self._job.candidate)
        with mock.patch.object(chunked_loss, "chunk_tokens", lambda *_: _CHUNK_TOKENS):
            gradient = self._gradient(trainer, batches)
        if not gradient.projections.isfinite().all():
            raise FloatingPointError("the gradient is not finite")
        splitter = getattr(trainer, "splitter", None)
        if self._own_split and not self._keeps_split and splitter and not splitter.has_regrouped:
            raise KnobHadNoEffect("its batches cannot be taken apart, or cannot be joined")
        if self._job.candidate.balance_ranks and not trainer.balancer.has_moved_rows:
            raise KnobHadNoEffect("its loss would weigh a row differently on another rank")
        if splitter and splitter.distinct:
            splitter.distinct.verify()
            if self._job.candidate.share_prefixes and not splitter.distinct.seen.shared:
                raise KnobHadNoEffect("its tokens see later ones, or depend on more than their ids")
        return gradient

    def refuse_other_logs(self, plain: _PlainStep, changed: Gradient) -> None:
        """Dropped padding holds other tokens' values. A statistic that counts those has no gradient to show it."""
        tolerance = _LOG_TOLERANCE if self._in_fp32 else MOST_TOLERANCE

        def differing(step: Gradient) -> set[str]:
            pairs = zip(plain.gradient.logged, step.logged, strict=False)
            return {name for (name, one), (_, other) in pairs if abs(one - other) > tolerance * abs(one) + 1e-6}

        if names := differing(changed):
            names -= differing(self._plain_gradient(plain.rows))  # Such as a time.
        if names:
            raise KnobHadNoEffect(f"your logged {min(names)} reads padded positions")

    def _refuse_shared_noise(self, trainer: Trainer) -> None:
        """Shared tokens share their dropout. Only a sum over single rows has the same mean either way."""
        kind = self._workload.trainer_kind
        is_sum_over_rows = (kind.uses_model_loss or kind.generates) and not self._workload.owner.users_code
        if self._job.candidate.share_prefixes and not is_sum_over_rows and has_noise(trainer):
            raise KnobHadNoEffect("rows would share their dropout, and the loss may compare them")

    def _rows(self, count: int, tokens: int | None) -> CheckRows:
        trainer = self._trainer(self._plain_candidate)
        config = getattr(trainer.model, "config", None)
        sample = self._sample or self._random_sample(config, count)
        picked = unlike_rows(sample.drawn, count=count, tokens=tokens, classes=getattr(config, "num_labels", None))
        if len(picked) > rank_count():  # A loss that gathers the ranks' rows needs as many on each.
            del picked[len(picked) - len(picked) % rank_count() :]
        candidate = self._job.candidate
        if candidate.share_prefixes:
            picked = beginning_alike(picked)
        compiles_each_shape = candidate.compile and candidate.batching != "flat"
        return CheckRows(picked, collator_of(trainer), one_shape=compiles_each_shape)

    def _random_sample(self, config: Any, count: int) -> Sample:
        """Return short random rows, for a workload that has no data."""
        workload = self._workload
        lengths = {"seq": workload.seq, "target_seq": workload.target_seq}
        short = {name: min(length, _RANDOM_ROW_TOKENS) for name, length in lengths.items() if length}
        builder = dataclasses.replace(builder_of(self._job), workload=workload.model_copy(update=short))
        return builder.full_length_sample(config, count)

    def _plain_on(self, rows: CheckRows) -> _PlainStep:
        gradient = self._plain_gradient(rows)
        if not (gradient.projections.isfinite().all() and gradient.projections.any()):
            raise FloatingPointError("the plain step's gradient is zero or not finite")
        if self._workload.owner.fixed_knobs.get("compile") and not self._keeps_split:
            with torch.compiler.set_stance("force_eager"):  # Hidden terms cannot be seen in compiled code.
                trainer, batches = self._prepare(self._plain_candidate, rows, is_split=False)
                eager = gradient_of(trainer, batches, keeps_noise=True, in_fp32=self._in_fp32)
            gradient = gradient._replace(hidden_terms=eager.hidden_terms)
        return _PlainStep(key=self.plain_key, rows=rows, gradient=gradient)

    def _plain_gradient(self, rows: CheckRows) -> Gradient:
        trainer, batches = self._prepare(self._plain_candidate, rows, is_split=self._plain_is_split)
        return self._gradient(trainer, batches)

    def _gradient(self, trainer: Trainer, batches: list[Any]) -> Gradient:
        keeps_noise = self._shape.keeps_noise and not self._job.candidate.compile
        return gradient_of(trainer, batches, keeps_noise=keeps_noise, in_fp32=self._in_fp32)

    def _prepare(self, candidate: Candidate, rows: CheckRows, *, is_split: bool) -> tuple[Trainer, list[Any]]:
        """Return a trainer and its step's batches. Unless the step is split, every rank takes all the rows."""
        own_rows = range(rows.count)
        if is_split and rank_count() > 1:
            own_rows = own_rows[torch.distributed.get_rank() :: rank_count()]
        own = self._own_split
        size = _micro_batch_for(own or candidate, len(own_rows))
        set_seed(0)
        batches = [rows.batch(tuple(own_rows[start : start + size])) for start in range(0, len(own_rows), size)]
        if own is None:
            trainer = self._trainer(candidate.with_knobs(micro_batch=size, accumulation=len(batches)))
        else:
            pass_rows = _pass_rows_for(candidate, own, size)
            kept = own._replace(micro_batch=size, accumulation=len(batches))
            trainer = self._trainer(candidate.with_knobs(micro_batch=pass_rows, accumulation=len(batches)), kept)
        if candidate.precompute_ref_log_probs:
            with computing_in_fp32(models_of(trainer)) if self._in_fp32 else contextlib.nullcontext():
                batches = [with_reference(trainer, batch) for batch in batches]
        if candidate.regroups:
            _regroup_unevenly(trainer.splitter.batcher)
        if candidate.balance_ranks:
            vars(trainer.balancer)["deals"] = _uneven_deal
        if candidate.batching == "flat":
            trainer.splitter.distinct.least_saving = trainer.splitter.distinct.least_narrowing = 0
        return trainer, batches

    def _trainer(self, candidate: Candidate, kept: KeptSplit | None = None) -> Trainer:
        """Build a trainer. That may have to load the model, which is given far longer than a step."""
        self._enter_phase("load")
        try:
            return self._trainer_for(self._job, candidate, kept)
        finally:
            self._enter_phase(self._phase)


def _micro_batch_for(split: Candidate | KeptSplit, rows: int) -> int:
    """Return a micro-batch that divides the rows. If the split accumulates, it makes at least two of them."""
    if split.accumulation == 1:
        return rows
    largest = min(split.micro_batch, max(rows // 2, 1))
    return max(size for size in range(1, largest + 1) if rows % size == 0)


def _pass_rows_for(candidate: Candidate, own: KeptSplit, size: int) -> int:
    """Return the rows in a pass, where the loader's micro-batch is shrunk to `size`, on the same side of it."""
    if candidate.micro_batch == own.micro_batch:
        return size
    if candidate.micro_batch > own.micro_batch or size == 1:
        return 2 * size
    return min(size // 2 + 1, size - 1)  # Passes of unequal size show a wrong weight.


def _checks_flash_attention(candidate: Candidate, plain: Candidate) -> bool:
    """Whether flash attention itself must run, where in fp32 eager attention would stand in for it.

    It must if it is what the candidate changes, or if it keeps the rows of a flat batch apart.
    """
    return "flash" in candidate.attention and (plain.attention != candidate.attention or candidate.batching == "flat")


def _regroup_unevenly(batcher: DynamicBatcher) -> None:
    """Force groups of unlike sizes, out of order and at the extreme depths, which show a wrongly weighed loss."""
    least_depth, _ = batcher.batching.budgets[0]
    safest_depth = batcher.batching.safest_depth

    def groups(batches: list[Any], **_: Any) -> list[RowGroup]:
        rows = batcher.regrouper.rows_of(batches)
        if rows is None:
            raise KnobHadNoEffect("its batches cannot be taken apart into rows of tokens")
        return groups_of(rows, stays_whole=len(rows) == len(batches) == 2)

    def groups_of(rows: list[Row], stays_whole: bool = False, **_: Any) -> list[RowGroup]:
        rows = sorted(rows, key=lambda row: -row.tokens)
        if len(rows) == 1 or stays_whole:
            return [RowGroup(rows, safest_depth)]
        second_longest = rows.pop(1)
        return [RowGroup([second_longest], least_depth), RowGroup(rows, safest_depth)]

    vars(batcher).update(groups=groups, groups_of=groups_of)


def _uneven_deal(sizes: object, drawn_by: np.ndarray, grouper: object) -> list[np.ndarray]:
    """Pass each rank's rows to the next, but for one that stays. Ranks with unlike shares show a wrong weight."""
    deal = (drawn_by + 1) % rank_count()
    if (drawn_by == 0).sum() > 1:
        deal[0] = 0
    return [deal]
