"""Rough memory and time of a candidate, from the model's dimensions.

These figures order the trials, bound the wait for one, and explain a failure. They never declare a fit.
"""

import functools

from autofit.predict import Expectation
from autofit.predict.formula.optimizer import OptimizerFormula
from autofit.predict.formula.recipe_costs import Memory, RecipeCosts, Seconds
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.gradient_caching import rows_at_once
from autofit.spec.knobs.precision import BYTES

_NVLINK_BYTES_PER_SECOND = 150e9
_USUALLY_ON_NVLINK = ("v100", "a100", "h100", "h200", "b200")


class Formula:
    def __init__(self, context: SearchContext) -> None:
        self._context = context
        optimizer = OptimizerFormula(context)
        self._costs = functools.cache(lambda recipe: RecipeCosts(recipe, context, optimizer.totals(recipe)))

    def expect(self, candidate: Candidate) -> Expectation:
        return Expectation(self.memory(candidate).total, self.seconds(candidate).total)

    def memory(self, candidate: Candidate) -> Memory:
        memory = self._costs(candidate.recipe).memory(candidate)
        if candidate.parallel is None:
            return memory
        if candidate.parallel == "ddp":
            return memory._replace(gradients=memory.gradients + self.parallel_bytes(candidate))
        ranks = self._context.workload.processes
        shard = memory._replace(
            weights=memory.weights / ranks, gradients=memory.gradients / ranks, optimizer=memory.optimizer / ranks
        )
        # Whatever of the total is not a shard counts as working memory.
        return shard._replace(working=shard.working + memory.total + self.parallel_bytes(candidate) - shard.total)

    def seconds(self, candidate: Candidate) -> Seconds:
        seconds = self._costs(candidate.recipe).seconds(candidate)
        return seconds._replace(launch=seconds.launch + self.exchange_seconds(candidate, self._context.device.name))

    def floor_bytes(self, candidate: Candidate) -> float:
        """Return what every optimizer step holds at once, whatever the sizes: weights, gradients and their state."""
        costs = self._costs(candidate.recipe)
        shards = self._context.workload.processes if candidate.parallel == "fsdp" else 1
        own_model = (costs.weights + costs.gradients + costs.optimizer) / shards
        return own_model + costs.other_models + self._context.device.context_bytes

    def parallel_bytes(self, candidate: Candidate) -> float:
        """Return what a rank holds beyond what it would alone, less what it saves by shards. `memory` includes it."""
        if candidate.parallel is None:
            return 0
        costs = self._costs(candidate.recipe)
        buffers = self._context.device.type.costs.communication_bytes
        if candidate.parallel == "ddp":
            return buffers + costs.gradients  # Its buckets are a second copy.

        sharded = costs.weights + costs.optimizer
        if candidate.accumulation > 1:  # Only then are gradients sure to be part of the peak.
            sharded += costs.gradients
        return buffers + self.gathered_bytes(candidate) - sharded * self._share_of_other_ranks

    def gathered_bytes(self, candidate: Candidate) -> float:
        """Return what FSDP holds whole at one time, beside its shards. `parallel_bytes` includes it."""
        if candidate.parallel != "fsdp":
            return 0
        # One unit in use and the next on its way; for those that train, also a gradient and the buffer that reduces it.
        units = 2 if candidate.has_adapters else 4
        return self._costs(candidate.recipe).largest_fsdp_unit * units

    def exchange_seconds(self, candidate: Candidate, device_name: str) -> float:
        """Return what communication adds to a step, if none overlaps with the arithmetic. `seconds` includes it."""
        if candidate.parallel is None:
            return 0
        costs = self._costs(candidate.recipe)
        moved: float
        if candidate.parallel == "ddp":
            moved = 2 * costs.gradients
        else:  # Each micro-batch gathers the weights for forward and for backward, and scatters the gradients.
            moved = candidate.accumulation * (2 * costs.weights + costs.gradients)
            if candidate.autocast != "none" and candidate.dtype == "fp32":  # They travel in half precision.
                moved /= 2
        name = device_name.lower()
        has_nvlink = any(card in name for card in _USUALLY_ON_NVLINK) and "pcie" not in name
        rate = _NVLINK_BYTES_PER_SECOND if has_nvlink else self._context.device.type.costs.link_bytes_per_second
        return moved * self._share_of_other_ranks / rate

    def padding_bytes(self, candidate: Candidate) -> float:
        """Return what a padded batch adds: each layer keeps a mask, and keys and values for every head."""
        model = self._context.model
        workload = self._context.workload
        needs_mask = workload.needs_mask(candidate.micro_batch, self._context.device.has_flash)
        if not needs_mask or candidate.attention not in ("sdpa", "sdpa-repeat") or model.repeated_key_width is None:
            return 0
        if self._costs(candidate.recipe).uses_math_kernel:  # With a mask it leaves that kernel, and needs less.
            return 0
        widening = model.repeated_key_width if candidate.attention == "sdpa" else 0
        entry_bytes = BYTES[candidate.dtype] if candidate.autocast == "none" else 2
        per_layer_and_token = entry_bytes * (workload.seq + 2 * widening)

        layers = len(model.layers)
        recomputed = 0 if candidate.recompute == "pointwise" else candidate.checkpointed(layers)
        keeping = min(layers - recomputed + 1, layers)  # One of the recomputed layers is live at a time.
        tokens = rows_at_once(candidate, candidate.micro_batch * workload.trainer_kind.sequences) * workload.seq
        return tokens * keeping * per_layer_and_token

    def paged_bytes(self, candidate: Candidate) -> int:
        return int(self._costs(candidate.recipe).paged)

    @property
    def _share_of_other_ranks(self) -> float:
        return 1 - 1 / self._context.workload.processes
