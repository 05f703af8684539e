"""From the trace of a few layers to the whole model: each real layer repeats the events of the one that stands for it.

The events are repeated, not the peak, so the peak is free to move to another phase as the model grows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autofit.predict.trace import Array, Category, LayerState, Place, Trace, Weight

_PLACE_SPAN = 2**32
"""A moment is its place in the step times this, plus the count of events."""
NEVER = 2**62


class Pass(NamedTuple):
    """One micro-batch through the whole model. The arrays have a row for each block."""

    sizes: Array
    holds: Array
    born: Array
    died: Array
    added: Array
    backward_begins: int
    repeats: Array
    """How often each place of the trace runs."""
    weights: list[Weight]
    """Trainable only where this draw of layers trains them."""

    @property
    def gradient_sizes(self) -> Array:
        return self.sizes[self.holds == Category.GRADIENTS, 0]

    def events(self, accumulates: bool) -> tuple[Array, Array, Array]:
        """In order: each event's block, +1 or -1, and its moment. Added to an earlier gradient, a new one is freed."""
        died = np.where(self.holds == Category.GRADIENTS, self.added, self.died) if accumulates else self.died
        freed = np.flatnonzero(died != NEVER)
        moments = np.concatenate([self.born, np.maximum(died[freed], self.born[freed])])
        order = np.argsort(moments, kind="stable")
        blocks = np.concatenate([np.arange(len(self.born)), freed])[order]
        return blocks, np.where(order < len(self.born), 1, -1), moments[order]


def distinct(states: Sequence[LayerState]) -> list[LayerState]:
    """The layers to trace, in one order whatever the order they came in, so that more candidates share a trace.

    Builds keep the model's order: a layer may use the keys of an earlier one.
    """
    return sorted(set(states), key=lambda s: (s.stack, not s.is_first, s.is_last, s.build, not s.is_checkpointed, s))


def extrapolate(trace: Trace, states: Sequence[LayerState]) -> Pass:
    stands_for = [trace.layers.index(state) for state in states]
    slots = _slots(trace, stands_for)
    layer_of = np.array([-1 if place.layer is None else place.layer for place in (*trace.places, Place(None, True))])
    is_backward = np.array([place.is_backward for place in (*trace.places, Place(None, True))], dtype=int)
    real_of: dict[int | None, int] = {traced: real for real, traced in enumerate(stands_for)}
    # Where a place of the trace falls when nothing says which of its repeats is meant. The last entry is for `never`.
    usual = np.array(
        [slots.get((index, real_of.get(place.layer)), -1) for index, place in enumerate(trace.places)] + [-1]
    )
    own_slots = np.zeros((len(states), 2), dtype=int)
    for (index, real), slot in slots.items():
        if real is not None:
            own_slots[real, is_backward[index]] = slot

    def moments(when: Array, blocks: Array, reals: Array) -> Array:
        places, counts = when[blocks, 0], when[blocks, 1]
        is_own = (reals >= 0) & (layer_of[places] == layer_of[trace.born[blocks, 0]])
        slot = np.where(is_own, own_slots[reals, is_backward[places]], usual[places])
        return np.where(places < 0, NEVER, slot * _PLACE_SPAN + counts)

    born_in = layer_of[trace.born[:, 0]]
    of_layer = {traced: np.flatnonzero(born_in == traced) for traced in {-1, *stands_for}}
    groups = [of_layer[traced] for traced in (-1, *stands_for)]
    blocks, reals = np.concatenate(groups), np.repeat(np.arange(-1, len(states)), list(map(len, groups)))
    born, died, added = (moments(when, blocks, reals) for when in (trace.born, trace.died, trace.added))

    # What a layer hands to its neighbour dies when the real neighbour is done with it, whichever layer that is.
    dies_in = layer_of[trace.died[:, 0]]
    is_handed = (born_in >= 0) & (dies_in >= 0) & (np.abs(dies_in - born_in) == 1)
    ends = {
        (dies_in[block], dies_in[block] - born_in[block], *trace.sizes[block]): trace.died[block]
        for block in np.flatnonzero(is_handed)
    }
    for index in np.flatnonzero(is_handed[blocks]).tolist():
        block = blocks[index]
        step = dies_in[block] - born_in[block]
        taker = min(max(reals[index] + step, 0), len(states) - 1)
        place, count = ends.get((stands_for[taker], step, *trace.sizes[block]), trace.died[block])
        died[index] = own_slots[taker, is_backward[place]] * _PLACE_SPAN + count

    weights = list(trace.outer_weights)
    for state, traced in zip(states, stands_for, strict=True):
        own = trace.layer_weights[traced]
        weights += own if state.trains else (weight._replace(is_trainable=False) for weight in own)
    repeats = np.bincount([index for index, _ in slots], minlength=len(trace.places))
    backward_begins = len(slots) // 2 * _PLACE_SPAN
    return Pass(trace.sizes[blocks], trace.holds[blocks], born, died, added, backward_begins, repeats, weights)


def _slots(trace: Trace, stands_for: list[int]) -> dict[tuple[int, int | None], int]:
    """Numbers the whole model's places in order, each known by its place in the trace and its real layer."""
    forward = trace.places[: len(trace.places) // 2]
    index_of = {place.layer: index for index, place in enumerate(forward)}
    order: list[tuple[int, int | None]] = []
    for index, place in enumerate(forward):
        if place.layer is None:
            order.append((index, None))
        elif (state := trace.layers[place.layer]).is_first:
            in_stack = (real for real, traced in enumerate(stands_for) if trace.layers[traced].stack == state.stack)
            order += [(index_of[stands_for[real]], real) for real in in_stack]
    order += [(len(trace.places) - 1 - index, real) for index, real in reversed(order)]
    return {key: slot for slot, key in enumerate(order)}
