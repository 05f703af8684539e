"""Where a method fits, when it fits on none of a plan's cards: a larger card, or more of them."""

from collections.abc import Callable, Sequence

from autofit.api.plan_cards import planned_card
from autofit.devices.gpus import Gpu, gpu_catalogue
from autofit.records.queries import has_room, need_of
from autofit.records.run import CardCount
from autofit.records.trial import Trial
from autofit.spec.settings import Settings

COUNTS = (2, 4, 8)
"""Communication is estimated for the cards of one machine."""
_LEANER_FORMS_LEAVE = 0.25
"""A misfit is predicted without offload and tiling. They are taken to leave at least this share of its activations."""

FitsOn = Callable[[Sequence[Gpu], int], Sequence[Trial]]
"""Predicts the method on so many of each card in turn, up to the first that has room. Returns the fits."""


def offers_for(misfit: Trial, own: Gpu, settings: Settings, fits_on: FitsOn) -> list[CardCount]:
    """Return the smallest larger card, and the fewest of the user's `own`, that fit. Failing both, several larger."""
    budget = planned_card(own, settings).budget_bytes
    by_size = sorted(gpu_catalogue().values(), key=lambda gpu: gpu.memory_bytes)
    larger = [gpu for gpu in by_size if planned_card(gpu, settings).budget_bytes > budget]
    more = [count for count in COUNTS if count > settings.processes and settings.effective_batch % count == 0]

    def first_fit(gpus: Sequence[Gpu], counts: Sequence[int]) -> list[CardCount]:
        found = []
        for count in counts:
            least = _least_need(misfit, shards=count / settings.processes)
            hopeful = [gpu for gpu in gpus if least <= planned_card(gpu, settings).budget_bytes]
            for fit in fits_on(hopeful, count) if hopeful else ():
                assert fit.prediction
                card = fit.prediction.card
                found.append(CardCount(card=card, processes=count, effective_batch=settings.effective_batch, best=fit))
                if has_room(fit):
                    return found[-1:]
        return found[:1]

    offers = first_fit(larger, [settings.processes]) + first_fit([own], more)
    return offers or first_fit(larger, more)


def _least_need(misfit: Trial, shards: float) -> float:
    """Return a floor under what the method needs with its model split further, so that no hopeless card is traced."""
    if misfit.breakdown is None:
        return 0
    parts = misfit.breakdown
    state = parts.weights_bytes + parts.gradients_bytes + parts.optimizer_bytes
    return state / shards + _LEANER_FORMS_LEAVE * (need_of(misfit) - state)
