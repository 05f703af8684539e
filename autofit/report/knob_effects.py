"""What each knob is worth, read from pairs of trials that differ in it alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from autofit.records.ranking import screens_standing, speed
from autofit.report.trial_rows import Row, knob_names, value_order, value_text
from autofit.report.wording.settings import settings_text
from autofit.spec.knobs import KNOBS

_COUNTS = [name for name, knob in KNOBS.items() if not knob.options]
_MOST_OPTIONS = 8
_Key = tuple[Any, ...]


@dataclass(frozen=True)
class KnobEffect:
    knob: str
    before: Row
    after: Row

    @property
    def speed_ratio(self) -> float:
        batching = self.after.trial.plan
        if batching and batching.gains and self.after.trial.fixed_split == self.before.candidate:
            return batching.gain  # These two ran the same steps in turns. Their own speeds were timed differently.
        return speed(self.after.trial) / speed(self.before.trial)

    @property
    def memory_change_bytes(self) -> int:
        return (self.after.trial.needed_bytes or 0) - (self.before.trial.needed_bytes or 0)

    @property
    def values(self) -> tuple[str, str]:
        return value_text(self.before.trial.knobs[self.knob]), value_text(self.after.trial.knobs[self.knob])

    @property
    def brought_along(self) -> str:
        """The knobs that apply on one side only, such as `checkpoint_layers` once checkpointing is on."""
        before, after = self.before.trial.knobs, self.after.trial.knobs
        one_sided = {knob: value for knob, value in (before | after).items() if (knob in before) != (knob in after)}
        return settings_text({knob: value for knob, value in one_sided.items() if value is not False})


class _Family(NamedTuple):
    """What a group of trials has in common."""

    evidence: str
    card: str
    knobs: frozenset[str]
    """The names of the knobs that apply."""


def knob_effects(rows: list[Row]) -> list[KnobEffect]:
    """Return every such pair. Screens are compared with screens, and a prediction with another for the same card."""
    compared = _latest_screens(rows)
    varied = [knob for knob in knob_names(compared) if len({row.trial.knobs.get(knob) for row in compared}) > 1]
    families: dict[_Family, list[Row]] = defaultdict(list)
    for row in compared:
        knobs = frozenset(row.trial.knobs) - {"accumulation"}  # That follows from the micro-batch.
        families[_Family(row.trial.evidence, row.card, knobs)].append(row)

    found: list[KnobEffect] = []
    for one, other in itertools.combinations_with_replacement(families, 2):
        if (one.evidence, one.card) == (other.evidence, other.card):
            shared = [knob for knob in varied if knob in one.knobs and knob in other.knobs]
            found += _effects_between(families[one], families[other], shared)

    def place(effect: KnobEffect) -> _Key:
        return varied.index(effect.knob), _order(effect.knob, effect.before), _order(effect.knob, effect.after)

    return sorted(found, key=place)


def _latest_screens(rows: list[Row]) -> list[Row]:
    """Return the last screen of each candidate on each card, if it stands and has its figures."""
    screens = {id(trial) for trial in screens_standing([row.trial for row in rows])}
    latest = {}
    for row in rows:
        if id(row.trial) in screens and row.has_figures:
            latest[row.trial.evidence, row.card, frozenset(row.trial.knobs.items())] = row
    return list(latest.values())


def _effects_between(ones: list[Row], others: list[Row], shared: list[str]) -> Iterator[KnobEffect]:
    """Yield the pairs of a row from each list that differ in one of the shared knobs. The lists may be the same."""
    for knob in shared:
        rest = [name for name in shared if name != knob]
        our_groups = _grouped(ones, rest, knob)
        their_groups = our_groups if ones is others else _grouped(others, rest, knob)
        for setting, ours in our_groups.items():
            theirs = their_groups.get(setting, {})
            for lower, higher in _values_to_compare(knob, sorted({*ours, *theirs})):
                pairs = list(itertools.product(ours.get(lower, ()), theirs.get(higher, ())))
                if ones is not others:
                    pairs += itertools.product(theirs.get(lower, ()), ours.get(higher, ()))
                for before, after in pairs:
                    yield KnobEffect(knob, before, after)


def _values_to_compare(knob: str, values: list[_Key]) -> Iterable[tuple[_Key, _Key]]:
    """Pair each value with each other. On a scale, pair only neighbours: the rest follow, and would bury them."""
    if knob in _COUNTS or len(values) > _MOST_OPTIONS:
        return itertools.pairwise(values)
    return itertools.combinations(values, 2)


def _grouped(rows: list[Row], rest: list[str], knob: str) -> dict[_Key, dict[_Key, list[Row]]]:
    """Return the rows by their values for the `rest` of the knobs, and within that by their value for `knob`."""
    groups: dict[_Key, dict[_Key, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[tuple(map(row.trial.knobs.get, rest))][_order(knob, row)].append(row)
    return groups


def _order(knob: str, row: Row) -> _Key:
    """Return a sort key that puts the knob's stock value first, so that a change reads `fp32 to bf16`."""
    value = row.trial.knobs[knob]
    stock = KNOBS[knob].stock if knob in KNOBS and knob not in _COUNTS else None
    return value != stock, *value_order(value)
