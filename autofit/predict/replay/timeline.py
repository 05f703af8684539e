"""From the trace of a few layers to the whole model: each real layer repeats the events of the one that stands for it.

The events are repeated, not the peak, so the peak is free to move to another phase as the model grows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autofit.predict.trace import Array, Category, LayerState, Place, Trace, Weight

_SLOT_SPAN = 2**32
"""A moment in the whole model's pass is its slot times this, plus the count of events."""
NEVER = 2**62
_NO_LAYER = -1


class Pass(NamedTuple):
    """One micro-batch through the whole model. The arrays are those of `Trace`, with each time as one moment."""

    sizes: Array
    holds: Array
    born: Array
    died: Array
    added: Array
    backward_begins: int
    repeats: Array
    """How often each place of the trace runs."""
    weights: list[Weight]
    """All of the model's weights. They are trainable only where this draw of layers trains them."""

    @property
    def gradient_sizes(self) -> Array:
        return self.sizes[self.holds == Category.GRADIENTS, 0]

    def events(self, accumulates: bool) -> tuple[Array, Array, Array]:
        """Return every allocation and free, in order, as three arrays: the block, +1 or -1, and the moment.

        If the pass `accumulates`, each new gradient is freed once it has been added to the earlier one.
        """
        died = self.died
        if accumulates:
            died = np.where(self.holds == Category.GRADIENTS, self.added, died)
        count = len(self.born)
        freed = np.flatnonzero(died != NEVER)
        blocks = np.concatenate([np.arange(count), freed])
        moments = np.concatenate([self.born, np.maximum(died[freed], self.born[freed])])
        order = np.argsort(moments, kind="stable")
        signs = np.where(order < count, 1, -1)
        return blocks[order], signs, moments[order]


def distinct(states: Sequence[LayerState]) -> list[LayerState]:
    """Return the layers to trace, in one order whatever order they came in, so that more candidates share a trace."""

    def order(state: LayerState) -> tuple[object, ...]:
        # Builds keep the model's order: a layer may use the keys of an earlier one.
        return state.stack, not state.is_first, state.is_last, state.build, not state.is_checkpointed, state

    return sorted(set(states), key=order)


def extrapolate(trace: Trace, states: Sequence[LayerState]) -> Pass:
    """Return the pass of the whole model, which has one real layer in each of `states`."""
    stand_ins = [trace.layers.index(state) for state in states]
    timeline = _Timeline(trace, stand_ins)
    died = timeline.moments(trace.died)
    timeline.correct_handovers(died)

    weights = list(trace.outer_weights)
    for state, stand_in in zip(states, stand_ins, strict=True):
        if state.trains:
            weights += trace.layer_weights[stand_in]
        else:
            weights += [weight._replace(is_trainable=False) for weight in trace.layer_weights[stand_in]]
    return Pass(
        sizes=trace.sizes[timeline.blocks],
        holds=trace.holds[timeline.blocks],
        born=timeline.moments(trace.born),
        died=died,
        added=timeline.moments(trace.added),
        backward_begins=len(timeline.slots) // 2 * _SLOT_SPAN,
        repeats=np.bincount([place for place, _ in timeline.slots], minlength=len(trace.places)),
        weights=weights,
    )


class _Timeline:
    """Lays out the whole model's pass. A slot is one run of a place of the trace, for one real layer or for none."""

    def __init__(self, trace: Trace, stand_ins: list[int]) -> None:
        """`stand_ins` has, for each real layer, the index of the traced layer that stands for it."""
        self._trace = trace
        self._stand_ins = stand_ins
        self.slots = _number_slots(trace, stand_ins)

        # Arrays by place have one more entry at the end, for the place -1 of something that never happens.
        places = (*trace.places, Place(None, True))
        self._layer_of = np.array([_NO_LAYER if place.layer is None else place.layer for place in places])
        self._is_backward = np.array([place.is_backward for place in places], dtype=int)
        last_real: dict[int | None, int] = {stand_in: real for real, stand_in in enumerate(stand_ins)}
        usual = [self.slots.get((index, last_real.get(place.layer)), -1) for index, place in enumerate(trace.places)]
        self._usual_slots = np.array([*usual, -1])
        """Where each place falls when nothing says which of its repeats is meant."""
        self._own_slots = np.zeros((len(stand_ins), 2), dtype=int)
        """Each real layer's slot in forward, and in backward."""
        for (place, real), slot in self.slots.items():
            if real is not None:
                self._own_slots[real, self._is_backward[place]] = slot

        self._born_in = self._layer_of[trace.born[:, 0]]
        born_by_layer = {layer: np.flatnonzero(self._born_in == layer) for layer in {_NO_LAYER, *stand_ins}}
        groups = [born_by_layer[layer] for layer in (_NO_LAYER, *stand_ins)]
        self.blocks = np.concatenate(groups)
        """For each block of the whole model, the block of the trace that it copies."""
        self._owners = np.repeat(np.arange(_NO_LAYER, len(stand_ins)), [len(group) for group in groups])
        """For each block of the whole model, the real layer that made it."""

    def moments(self, times: Array) -> Array:
        """Turn the trace's times, one for each of its blocks, into moments for the whole model's blocks."""
        places = times[self.blocks, 0]
        counts = times[self.blocks, 1]
        is_in_own_layer = (self._owners != _NO_LAYER) & (self._layer_of[places] == self._born_in[self.blocks])
        own_slots = self._own_slots[self._owners, self._is_backward[places]]
        slots = np.where(is_in_own_layer, own_slots, self._usual_slots[places])
        return np.where(places < 0, NEVER, slots * _SLOT_SPAN + counts)

    def correct_handovers(self, died: Array) -> None:
        """Make what a layer hands to its neighbour die when the real neighbour is done with it, in place."""
        trace = self._trace
        dies_in = self._layer_of[trace.died[:, 0]]
        directions = dies_in - self._born_in  # +1 for the next layer, and -1 for the one before.
        is_handed = (self._born_in != _NO_LAYER) & (dies_in != _NO_LAYER) & (np.abs(directions) == 1)
        # When each traced layer is done with a block of some size that came from one side.
        done_with = {}
        for block in np.flatnonzero(is_handed):
            done_with[dies_in[block], directions[block], *trace.sizes[block]] = trace.died[block]

        last_layer = len(self._stand_ins) - 1
        for index in np.flatnonzero(is_handed[self.blocks]).tolist():
            block = self.blocks[index]
            taker = min(max(self._owners[index] + directions[block], 0), last_layer)
            key = self._stand_ins[taker], directions[block], *trace.sizes[block]
            place, count = done_with.get(key, trace.died[block])
            died[index] = self._own_slots[taker, self._is_backward[place]] * _SLOT_SPAN + count


def _number_slots(trace: Trace, stand_ins: list[int]) -> dict[tuple[int, int | None], int]:
    """Number the whole model's slots in order. Each is known by its place in the trace and its real layer."""
    forward_places = trace.places[: len(trace.places) // 2]
    place_of_layer = {place.layer: index for index, place in enumerate(forward_places)}
    forward: list[tuple[int, int | None]] = []
    for index, place in enumerate(forward_places):
        if place.layer is None:
            forward.append((index, None))
        elif trace.layers[place.layer].is_first:  # The whole stack runs here.
            stack = trace.layers[place.layer].stack
            for real, stand_in in enumerate(stand_ins):
                if trace.layers[stand_in].stack == stack:
                    forward.append((place_of_layer[stand_in], real))
    backward = [(len(trace.places) - 1 - index, real) for index, real in reversed(forward)]
    return {key: slot for slot, key in enumerate(forward + backward)}
