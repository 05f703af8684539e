"""The formula's part for a vision or audio tower: what one row's patches cost there."""

from typing import NamedTuple

from autofit.spec.facts import LayerFacts, ModelFacts
from autofit.spec.knobs import Candidate


class TowerCosts(NamedTuple):
    kept_bytes: float
    passing_bytes: float
    """Held while one layer runs."""
    flops: float


def tower_costs(model: ModelFacts, recipe: Candidate, size: int) -> TowerCosts:
    """`size` is the bytes of an entry. Where the knob has no value, Trainer checkpoints all the layers or none."""

    def hidden(layer: LayerFacts) -> float:
        return (layer.input_width - layer.widest) / 5  # Four maps of attention read it, and one or two of the MLP.

    def whole(layer: LayerFacts) -> float:
        scores = 6 * layer.span * hidden(layer) / 64 * (recipe.attention == "eager")
        return layer.positions * (size * (layer.input_width + layer.output_width) + scores)

    layers, count = model.tower_layers, recipe.checkpoint_tower_layers
    count = len(layers) * (recipe.checkpointing != "none") if count is None else count
    forward = [each.positions * (2 * each.active_parameters + 4 * each.span * hidden(each)) for each in layers]
    passing = max(map(whole, layers), default=0)
    if not model.tower_trains:
        return TowerCosts(0, passing, sum(forward))
    kept = sum(size * each.positions * hidden(each) for each in layers[:count]) + sum(map(whole, layers[count:]))
    return TowerCosts(kept, kept + passing, 3 * sum(forward) + sum(forward[:count]))
