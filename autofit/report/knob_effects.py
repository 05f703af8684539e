"""What each knob is worth, read from pairs of trials that differ in it alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autofit.records.ranking import screens_standing, speed
from autofit.report.trial_rows import Row, knob_names, value_order, value_text
from autofit.report.wording.settings import settings_text
from autofit.spec.knobs import KNOBS

_COUNTS = [name for name, knob in KNOBS.items() if not knob.options]
"""Compared between neighbouring values only: the other pairs follow from those, and would bury them."""
_MOST_OPTIONS = 8
"""A knob with more values than this is compared in that way too."""
_Key = tuple[Any, ...]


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
        return settings_text({knob: value for knob, value in one_sided.items() if value is not False})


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
    """Yield the pairs of a row from each list that differ in one of the shared knobs. The lists may be the same."""
    for knob in shared:
        rest = [name for name in shared if name != knob]
        our_groups = _grouped(ones, rest, knob)
        their_groups = our_groups if ones is others else _grouped(others, rest, knob)
        for setting, ours in our_groups.items():
            theirs = their_groups.get(setting, {})
            values = sorted({*ours, *theirs})
            is_a_scale = knob in _COUNTS or len(values) > _MOST_OPTIONS
            for lower, higher in itertools.pairwise(values) if is_a_scale else itertools.combinations(values, 2):
                pairs = list(itertools.product(ours.get(lower, ()), theirs.get(higher, ())))
                if ones is not others:
                    pairs += itertools.product(theirs.get(lower, ()), ours.get(higher, ()))
                for before, after in pairs:
                    yield KnobEffect(knob, before, after)


def _grouped(rows: list[Row], rest: list[str], knob: str) -> dict[_Key, dict[_Key, list[Row]]]:
    """Return the rows by their values for the `rest` of the knobs, and within that by their value for `knob`."""
    groups: dict[_Key, dict[_Key, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[tuple(map(row.trial.knobs.get, rest))][_order(knob, row)].append(row)
    return groups


def _shape(row: Row) -> frozenset[str]:
    return frozenset(row.trial.knobs) - {"accumulation"}  # That follows from the micro-batch.


def _order(knob: str, row: Row) -> tuple[object, ...]:
    """A change is told from the knob's stock value, so that it reads `fp32 to bf16`."""
    value = row.trial.knobs[knob]
    stock = KNOBS[knob].stock if knob in KNOBS and knob not in _COUNTS else None
    return value != stock, *value_order(value)
