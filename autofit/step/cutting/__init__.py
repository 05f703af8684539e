"""Cutting the batches that a collator made into smaller ones. Each module knows one layout of a batch."""

from torch import nn

from autofit.spec.workload import Workload
from autofit.step.cutting.protocol import Cutter
from autofit.step.regrouping import Regrouper


def cutters_for(first: Regrouper, workload: Workload, model: nn.Module) -> list[Cutter]:
    """Return the cutters to try on a step's batches, in order. `first` is the trainer's own, for tables of tokens."""
    return [first]
