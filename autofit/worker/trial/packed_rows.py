"""The batches by which a trial judges whether flat batching fits, where each of the user's batches stays whole."""

from transformers import Trainer

from autofit.data.sample import Batch, Sample
from autofit.hf.trainer import collator_of
from autofit.runner.messages import Job
from autofit.searching.schedule import Step
from autofit.spec.dynamic_batching import LEAST_SAVING
from autofit.worker.trial.rows import SampledRows


class PackedRows(SampledRows):
    """The fixed split's batches, and the fullest one that is packed. The worst run with nothing shared."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        assert job.inputs.sample is not None
        super().__init__(
            job.inputs.sample,
            micro_batch=job.candidate.micro_batch,
            workload=job.context.workload,
            collate=collator_of(trainer),
            kind=job.kind,
        )
        self._distinct = trainer.splitter.distinct
        self._shares_prefixes = self._distinct.shares_prefixes
        for sample in self.sample.sets():
            self.worst += self._fullest_packed_batches(sample)
        longest = self.sample.worst_batches(self._micro_batch)[0]
        if self._shares_prefixes:
            self.varied.append(longest)
        if longest not in self.worst:  # It was taken for a typical one.
            self.worst.append(longest)

    def serve(self, step: Step, micro_batches: int) -> None:
        super().serve(step, micro_batches)
        self._distinct.shares_prefixes = self._shares_prefixes and step.worst is None

    def _fullest_packed_batches(self, sample: Sample) -> list[Batch]:
        """Return the longest row, beside the longest others that leave just enough padding for it to be dropped."""
        longest = sample.longest[0]
        others = self._micro_batch - 1
        most_tokens = (1 - LEAST_SAVING) * self._micro_batch * longest.size.length - longest.size.tokens
        known = [*sample.longest, *sample.drawn]
        short_enough = [kept for kept in known if others * kept.size.tokens <= most_tokens]
        if not (others and short_enough):
            return []
        return [[longest, *[max(short_enough, key=lambda kept: kept.size.tokens)] * others]]
