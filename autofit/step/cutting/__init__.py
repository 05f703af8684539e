"""Cutting the batches that a collator made into smaller ones. Each module knows one layout of a batch."""

from torch import nn

from autofit.spec.workload import Workload
from autofit.step.cutting.flat import FlatCutter
from autofit.step.cutting.media import MediaCutter
from autofit.step.cutting.pairs import PairCutter
from autofit.step.cutting.protocol import Cutter
from autofit.step.cutting.slicing import Slicer
from autofit.step.cutting.tokens import TrimmingCutter
from autofit.step.modalities import placeholders_of
from autofit.step.pair_regrouping import PairRegrouper
from autofit.step.regrouping import Regrouper


def cutters_for(first: Regrouper, workload: Workload, model: nn.Module) -> list[Cutter]:
    """Return the cutters to try on a step's batches, in order. `first` is the trainer's own, for tables of tokens."""
    config = getattr(model, "config", None)
    placeholders = placeholders_of(config)
    media = MediaCutter(workload.task_type, placeholders)
    slicer = Slicer(placeholders.values())
    if isinstance(first, PairRegrouper):  # Any other cutter would part a chosen answer from its rejected one.
        return [first, PairCutter(media), PairCutter(slicer)]
    return [FlatCutter(workload, config), TrimmingCutter(first), media, slicer]
