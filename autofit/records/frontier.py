"""The trials that no other beats on both memory and speed."""

from collections.abc import Sequence

from autofit.records.ranking import card_of, speed, standing
from autofit.records.trial import Trial


def frontier(trials: Sequence[Trial], method: str | None = None) -> list[Trial]:
    """Return the frontier, from the least memory to the most. Memory is the allocated figure: see `Trial.needed_bytes`.

    A plan's cards each have their own frontier, and those come one after the other.
    """
    fitted = [trial for trial in standing(trials) if trial.needed_bytes is not None and trial.tokens_per_second]
    confirmed = {trial.candidate for trial in fitted if trial.confirmed}  # These take the place of their screens.
    points = [trial for trial in fitted if trial.confirmed or trial.candidate not in confirmed]
    points = [trial for trial in points if method in (None, trial.candidate.method)]
    by_card: dict[str | None, list[Trial]] = {card_of(trial): [] for trial in points}
    for trial in sorted(points, key=_place):
        kept = by_card[card_of(trial)]
        if not kept or speed(trial) > speed(kept[-1]) or _place(trial) == _place(kept[-1]):
            kept.append(trial)
    return [trial for kept in by_card.values() for trial in kept]


def _place(trial: Trial) -> tuple[int, float]:
    return trial.needed_bytes or 0, -speed(trial)
