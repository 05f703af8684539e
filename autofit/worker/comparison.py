"""The gradient check: a candidate's step against the plain step, on the same few rows."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Trainer, set_seed

from autofit.devices.ranks import rank_count
from autofit.errors import KnobHadNoEffect
from autofit.knobs import Candidate
from autofit.records.gradient import GradientCheck
from autofit.records.trial import Outcome
from autofit.runner.failures import read_error
from autofit.runner.messages import Job
from autofit.training.step_planner import Pass, StepPlanner
from autofit.worker.check_rows import CheckRows, unlike_rows
from autofit.worker.gradient import Gradient, gradient_of, rounded_differently
from autofit.worker.precomputing import with_reference
from autofit.worker.rows import full_length_sample

_ROWS, _TOKENS = 4, 64
_MOST_ROWS, _TOKENS_IN_ALL = 64, 512
"""For a user's own loss, which may take the hardest few of a batch, or weigh any of its classes."""
_FEWEST_ROWS, _FEWEST_TOKENS = 2, 16
_TIMES_ROUNDING = 4
_LEAST_TOLERANCE = 1e-4
"""For fp32, where a long sum in another order rounds more than any single output does."""
_FEW_ELEMENTS = 32


class _Plain(NamedTuple):
    key: object
    rows: CheckRows
    gradient: Gradient
    rounding: torch.Tensor
    """How far each tensor's gradient moves when everything is rounded differently."""
    epsilon: float
    """Of the coarsest dtype that the model computes in."""


class Comparer:
    """Keeps the last plain gradient, which most of a search's probes share."""

    def __init__(self, trainer_for: Callable[[Job, Candidate], Trainer]) -> None:
        """`trainer_for` builds one around the job's model, as it was loaded."""
        self._trainer_for = trainer_for
        self._plain: _Plain | None = None

    def compare(self, job: Job, enter_phase: Callable[[str], None]) -> GradientCheck:
        context, candidate = job.context, job.candidate
        plain, keeps_split = candidate.plain(context.workload), context.keeps_split
        if not keeps_split or plain.accumulation == 1:
            plain = plain.with_knobs(micro_batch=1, accumulation=1)
        # First, because a knob may patch the whole process.
        enter_phase("plain step")
        key = context.workload, job.inputs.script, plain, keeps_split and rank_count() > 1, candidate.compile
        if self._plain is None or self._plain.key != key:
            self._plain = self._plain_step(job, plain, key)
        enter_phase("comparison")
        check = _judge(self._step(job, candidate, self._plain.rows, is_split=True)[0], self._plain)
        if check.is_exact and not keeps_split and (terms := self._plain.gradient.hidden_terms):
            return GradientCheck(problem=f"its loss {terms[0]}, which may show only later")
        return check

    def _plain_step(self, job: Job, plain: Candidate, key: object) -> _Plain:
        workload = job.context.workload
        count = min(_MOST_ROWS if workload.script else max(_ROWS, 2 * workload.processes), workload.effective_batch)
        tokens: int | None = min(max(_TOKENS_IN_ALL // count, _FEWEST_TOKENS), _TOKENS)
        while True:
            try:
                return self._plain_on(job, plain, key, count, tokens)
            except Exception as error:
                verdict = read_error(error, job.context.device.kind)
                ran_out = verdict.outcome is Outcome.OOM
                can_retry = count > _FEWEST_ROWS and not verdict.spoils_worker if ran_out else tokens is not None
                if rank_count() > 1 or not can_retry:
                    raise
                traceback.print_exc()
            if ran_out:
                count, tokens = _ROWS if count > _ROWS else _FEWEST_ROWS, tokens and _FEWEST_TOKENS
            else:  # The user's code may need its rows just as they are.
                tokens = None

    def _plain_on(self, job: Job, plain: Candidate, key: object, count: int, tokens: int | None) -> _Plain:
        trainer, workload = self._trainer_for(job, plain), job.context.workload
        config = getattr(trainer.model, "config", None)
        short = {name: min(length, _TOKENS) for name in ("seq", "target_seq") if (length := getattr(workload, name))}
        sample = job.inputs.sample or full_length_sample(workload.model_copy(update=short), config, count)
        picked = unlike_rows(sample.drawn, count, tokens, getattr(config, "num_labels", None))
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
        rows = CheckRows(picked, collate, one_shape=job.candidate.compile)  # Each shape would be compiled.
        del trainer
        gradient, _ = self._step(job, plain, rows, job.context.keeps_split)
        if not (gradient.projections.isfinite().all() and gradient.projections.any()):
            raise FloatingPointError("the plain step's gradient is zero or not finite")
        rounded, epsilon = self._step(job, plain, rows, job.context.keeps_split, rounds_differently=True)
        return _Plain(key, rows, gradient, (rounded.projections - gradient.projections).norm(dim=1), epsilon)

    def _step(
        self, job: Job, candidate: Candidate, rows: CheckRows, is_split: bool, rounds_differently: bool = False
    ) -> tuple[Gradient, float]:
        """Unless it is split, every rank takes all the rows at once."""
        own = range(rows.count)
        if is_split and rank_count() > 1:
            own = own[torch.distributed.get_rank() :: rank_count()]
        most = len(own) if candidate.accumulation == 1 else min(candidate.micro_batch, max(len(own) // 2, 1))
        size = max(size for size in range(1, most + 1) if len(own) % size == 0)
        set_seed(0)
        batches = [rows.batch(tuple(own[start : start + size])) for start in range(0, len(own), size)]
        split, script = candidate.with_knobs(micro_batch=size, accumulation=len(batches)), job.context.workload.script
        trainer = self._trainer_for(job, split)
        if candidate.precompute_ref_log_probs:
            batches = [with_reference(trainer, batch) for batch in batches]
        if candidate.batching != "fixed":
            _regroup_unevenly(trainer.step_planner)
        with rounded_differently(trainer) if rounds_differently else contextlib.nullcontext([0.0]) as epsilons:
            gradient = gradient_of(trainer, batches, keeps_noise=script is not None and not job.candidate.compile)
        if script and script.fixed.get("compile") and not (is_split or rounds_differently):
            with torch.compiler.set_stance("force_eager"):  # Compiled code cannot be watched.
                terms = gradient_of(self._trainer_for(job, split), batches, keeps_noise=True).hidden_terms
            gradient = gradient._replace(hidden_terms=terms)
        return gradient, max(epsilons)


def _regroup_unevenly(planner: StepPlanner) -> None:
    """Groups of unlike sizes, out of order and at the plan's extreme depths, show a loss that is weighed wrongly."""

    def passes(batches: list[Any], _: object) -> list[Pass]:
        if (rows := planner.regrouper.rows_of(batches)) is None:
            raise KnobHadNoEffect("its batches cannot be taken apart into rows of tokens")
        rows.sort(key=lambda row: -row.tokens)
        alone = [] if len(rows) == len(batches) == 2 or len(rows) == 1 else [rows.pop(1)]
        return [*[Pass(alone, planner.plan.budgets[0][0])] * len(alone), Pass(rows, planner.plan.safest_depth)]

    vars(planner)["passes"] = passes


def _judge(changed: Gradient, plain: _Plain) -> GradientCheck:
    """Tensor by tensor, because a wrong router or adapter is lost in the whole gradient's norm."""
    names, projections, elements, _ = plain.gradient
    if not changed.projections.isfinite().all():
        raise FloatingPointError("the gradient is not finite")
    norms, apart = projections.norm(dim=1), (changed.projections - projections).norm(dim=1)
    difference, rounding = (float(each.norm() / norms.norm()) for each in (apart, plain.rounding))
    # Some gradients are zero but for rounding, as a key's bias is. A few elements can also cancel by chance.
    typical = norms.square().mean().sqrt()
    scale = norms.maximum(typical * torch.where(elements < _FEW_ELEMENTS, 1, 1e-3))
    least = max(plain.epsilon, _LEAST_TOLERANCE)
    excess = apart / (_TIMES_ROUNDING * plain.rounding.maximum(rounding * scale) + least * scale)
    # A model that changes from one step to the next would pass that off as rounding.
    is_exact, worst = bool(excess.max() <= 1) and difference <= 100 * least, int(excess.argmax())
    return GradientCheck(
        is_exact=is_exact,
        difference=difference,
        rounding=rounding,
        worst_tensor=None if is_exact else names[worst],
        worst_difference=None if is_exact else float(apart[worst] / scale[worst]),
    )
