"""What each knob is worth, read from pairs of trials that differ in it alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from autofit.knobs import KNOBS
from autofit.records.ranking import screens_standing, speed
from autofit.report import words
from autofit.report.rows import Row, knob_names, value_order, value_text

_COUNTS = [name for name, knob in KNOBS.items() if not knob.options]
"""Compared between neighbouring values only: the other pairs follow from those, and would bury them."""


@dataclass(frozen=True)
class KnobEffect:
    knob: str
    before: Row
    after: Row

    @property
    def speed_ratio(self) -> float:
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
        return words.settings_text({knob: value for knob, value in one_sided.items() if value is not False})


def knob_effects(rows: list[Row]) -> list[KnobEffect]:
    """Screens are compared with screens, and a prediction only with another for the same card."""
    screens = set(map(id, screens_standing([row.trial for row in rows])))
    latest = {
        (row.trial.evidence, row.card, frozenset(row.trial.knobs.items())): row
        for row in rows
        if id(row.trial) in screens and row.has_figures
    }
    compared = list(latest.values())
    by_shape: dict[tuple[str, frozenset[str]], list[Row]] = defaultdict(list)
    for row in compared:
        by_shape[row.trial.evidence + row.card, _shape(row)].append(row)
    varied = [knob for knob in knob_names(compared) if len({row.trial.knobs.get(knob) for row in compared}) > 1]
    found: list[KnobEffect] = []
    for one, other in itertools.combinations_with_replacement(by_shape, 2):
        if one[0] == other[0]:
            shared = [knob for knob in varied if knob in one[1] and knob in other[1]]
            found += _effects_between(by_shape[one], by_shape[other], shared)
    return sorted(found, key=lambda e: (varied.index(e.knob), _order(e.knob, e.before), _order(e.knob, e.after)))


def _effects_between(ones: list[Row], others: list[Row], shared: list[str]) -> Iterator[KnobEffect]:
    """Each list holds trials with the same knobs. Pairs are found by hashing all the shared knobs but one."""
    for knob in shared:
        rest = [name for name in shared if name != knob]
        groups, key = defaultdict(list), itemgetter(*rest) if rest else lambda _: ()
        for row in ones if ones is others else ones + others:
            groups[key(row.trial.knobs)].append(row)
        for group in (group for group in groups.values() if len(group) > 1):
            group.sort(key=lambda row: _order(knob, row))
            are_neighbours = ones is others and knob in _COUNTS
            for one, other in itertools.pairwise(group) if are_neighbours else itertools.combinations(group, 2):
                is_across = ones is others or _shape(one) != _shape(other)
                if is_across and _order(knob, one) != _order(knob, other):
                    yield KnobEffect(knob, one, other)


def _shape(row: Row) -> frozenset[str]:
    return frozenset(row.trial.knobs) - {"accumulation"}  # That follows from the micro-batch.


def _order(knob: str, row: Row) -> tuple[object, ...]:
    """A change is told from the knob's stock value, so that it reads `fp32 to bf16`."""
    value = row.trial.knobs[knob]
    stock = KNOBS[knob].stock if knob in KNOBS and knob not in _COUNTS else None
    return value != stock, *value_order(value)
