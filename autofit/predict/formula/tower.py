"""The formula's part for a vision or audio tower: what one row's patches cost there."""

from typing import NamedTuple

from autofit.spec.facts import LayerFacts, ModelFacts
from autofit.spec.knobs import Candidate

_USUAL_HEAD_WIDTH = 64


class TowerCosts(NamedTuple):
    kept_bytes: float
    passing_bytes: float
    """The most that is held while one layer runs."""
    flops: float


def tower_costs(model: ModelFacts, recipe: Candidate, entry_bytes: int) -> TowerCosts:
    def whole_bytes(layer: LayerFacts) -> float:
        """Return what a layer keeps if it is not checkpointed."""
        scores = 0.0
        if recipe.attention == "eager":
            scores = 6 * layer.span * _hidden(layer) / _USUAL_HEAD_WIDTH
        return layer.positions * (entry_bytes * (layer.input_width + layer.output_width) + scores)

    layers = model.tower_layers
    forward_flops = [_forward_flops(layer) for layer in layers]
    passing = max(map(whole_bytes, layers), default=0)
    if not model.tower_trains:
        return TowerCosts(kept_bytes=0, passing_bytes=passing, flops=sum(forward_flops))

    checkpointed = recipe.checkpoint_tower_layers
    if checkpointed is None:  # Trainer then checkpoints all the layers or none.
        checkpointed = 0 if recipe.checkpointing == "none" else len(layers)
    checkpoints = sum(entry_bytes * layer.positions * _hidden(layer) for layer in layers[:checkpointed])
    kept = checkpoints + sum(map(whole_bytes, layers[checkpointed:]))
    flops = 3 * sum(forward_flops) + sum(forward_flops[:checkpointed])
    return TowerCosts(kept_bytes=kept, passing_bytes=kept + passing, flops=flops)


def _hidden(layer: LayerFacts) -> float:
    """Estimate a layer's hidden size. Four maps of attention read that many channels, and one or two of the MLP."""
    return (layer.input_width - layer.widest) / 5


def _forward_flops(layer: LayerFacts) -> float:
    return layer.positions * (2 * layer.active_parameters + 4 * layer.span * _hidden(layer))
