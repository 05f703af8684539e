"""Rough memory and time of a candidate, from the model's dimensions.

These figures order the trials, bound the wait for one, and explain a failure. They never declare a fit.
"""

import functools

from autofit.predict import Expectation
from autofit.predict.formula.optimizer import OptimizerFormula
from autofit.predict.formula.recipe_costs import Memory, RecipeCosts, Seconds
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.precision import BYTES

_NVLINK_BYTES_PER_SECOND, _USUALLY_ON_NVLINK = 150e9, ("v100", "a100", "h100", "h200", "b200")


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
        shares = self._context.workload.processes
        shard = memory._replace(
            **{part: getattr(memory, part) / shares for part in ("weights", "gradients", "optimizer")}
        )
        return shard._replace(working=shard.working + memory.total + self.parallel_bytes(candidate) - shard.total)

    def seconds(self, candidate: Candidate) -> Seconds:
        seconds = self._costs(candidate.recipe).seconds(candidate)
        return seconds._replace(launch=seconds.launch + self.exchange_seconds(candidate, self._context.device.name))

    def floor_bytes(self, candidate: Candidate) -> float:
        """Weights, gradients and optimizer state: held at once in every optimizer step, whatever the sizes."""
        costs = self._costs(candidate.recipe)
        shares = self._context.workload.processes if candidate.parallel == "fsdp" else 1
        return (
            (costs.weights + costs.gradients + costs.optimizer) / shares
            + costs.other_models
            + self._context.device.context_bytes
        )

    def parallel_bytes(self, candidate: Candidate) -> float:
        """What one process holds beyond what it would hold alone, or saves by sharding. It is part of `memory`."""
        if candidate.parallel is None:
            return 0
        costs = self._costs(candidate.recipe)
        if candidate.parallel == "ddp":
            return costs.device.communication_bytes + costs.gradients  # Its buckets are a second copy.
        # Gradients are sure to be part of the peak only when earlier ones are being added to.
        sharded = costs.weights + costs.optimizer + costs.gradients * (candidate.accumulation > 1)
        # One unit in use and the next on its way; for those that train, also a gradient and the buffer that reduces it.
        gathered = costs.largest_fsdp_unit * (2 if candidate.has_adapters else 4)
        return costs.device.communication_bytes + gathered - sharded * (1 - 1 / self._context.workload.processes)

    def exchange_seconds(self, candidate: Candidate, device_name: str) -> float:
        """What communication adds to a step, if none of it overlaps with the arithmetic. It is part of `seconds`."""
        if candidate.parallel is None:
            return 0
        costs, name = self._costs(candidate.recipe), device_name.lower()
        if candidate.parallel == "ddp":
            moved = 2 * costs.gradients
        else:  # Each micro-batch gathers the weights for forward and for backward, and scatters the gradients.
            moved = candidate.accumulation * (2 * costs.weights + costs.gradients)
            moved /= 2 if candidate.autocast != "none" and candidate.dtype == "fp32" else 1
        has_nvlink = any(card in name for card in _USUALLY_ON_NVLINK) and "pcie" not in name
        rate = _NVLINK_BYTES_PER_SECOND if has_nvlink else costs.device.link_bytes_per_second
        return moved * (1 - 1 / self._context.workload.processes) / rate

    def padding_bytes(self, candidate: Candidate) -> float:
        """What a padded batch adds: each layer keeps a mask, and keys and values for every head."""
        model, seq = self._context.model, self._context.workload.seq
        needs_mask = self._context.workload.needs_mask(candidate.micro_batch, self._context.device.has_flash)
        if not needs_mask or candidate.attention not in ("sdpa", "sdpa-repeat") or model.repeated_key_width is None:
            return 0
        if self._costs(candidate.recipe).uses_math_kernel:  # With a mask it leaves that kernel, and needs less.
            return 0
        widening = model.repeated_key_width if candidate.attention == "sdpa" else 0
        size = BYTES[candidate.dtype] if candidate.autocast == "none" else 2
        whole = 0 if candidate.recompute == "pointwise" else candidate.checkpointed(len(model.layers))
        keeping = len(model.layers) - max(whole - 1, 0)
        sequences = candidate.micro_batch * self._context.workload.trainer_kind.sequences
        return sequences * seq * size * keeping * (seq + 2 * widening)

    def paged_bytes(self, candidate: Candidate) -> int:
        return int(self._costs(candidate.recipe).paged)
