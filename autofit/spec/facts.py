"""What a worker finds out about the model and the device before any trial, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from autofit.devices.types import DeviceFacts
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.optimizer_facts import OptimizerFacts, TrainedWeights
from autofit.spec.optimizers import STOCK, Optimizer, optimizer_named
from autofit.spec.workload import Workload


@dataclass(frozen=True, kw_only=True)
class LayerFacts:
    parameters: int
    active_parameters: int
    """The parameters that one token passes through: fewer than all in a mixture of experts."""
    adapter_parameters: int
    input_width: int
    """The inputs of the layer's linear maps, summed. With the next two, it sizes the activations."""
    output_width: int
    widest: int
    reads_target: bool = False
    """A decoder layer of an encoder-decoder model."""
    frozen_parameters: int = 0
    expert_parameters: int = 0
    """The parameters of its fused experts."""
    positions: int = 0
    span: int = 0
    """A tower's layer has `positions` patches in the fullest row, and this many of them attend to each other."""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    architecture: str
    parameters: int
    embedding_parameters: int
    layers: tuple[LayerFacts, ...]
    hidden: int
    heads: int
    logits_width: int
    """The vocabulary, or 0 when the model predicts a class."""
    repeated_key_width: int | None = None
    """How much wider keys grow when a mask makes attention repeat the grouped ones. None leaves padding unestimated."""
    cached_width: int = 0
    """The entries that one token adds to a layer's cache while generating: its keys and its values."""
    max_seq: int | None = None
    """The positions that it has or was trained for, if its config says."""
    attention_window: int | None = None
    """Set when even eager attention stays inside a window, as in LED."""
    attention: tuple[str, ...] = ("sdpa", "eager")
    can_checkpoint: bool = True
    can_checkpoint_single_layers: bool = True
    can_chunk_loss: bool = False
    can_tile_mlp: bool = False
    has_plain_lora: bool = True
    has_backbone: bool = False
    """Its layers are in a transformers model that gradient caching can run in groups."""
    has_code_in_backbone: bool = False
    """The user has hooks, or a forward of their own, on modules inside that."""
    has_gradient_hooks: bool = False
    """The user has hooks on its weights."""
    adapter_problem: str | None = None
    adapter_parameters_outside_layers: int = 0
    saved_module_parameters: int = 0
    has_towers: bool = False
    tower_layers: tuple[LayerFacts, ...] = ()
    tower_trains: bool = False
    pixel_bytes: int = 0
    """The pixels of one row, where a plan assumes images."""
    frozen_parameters: int = 0
    """The parameters that full training leaves alone."""
    quantizable_parameters: int = 0
    fused_expert_parameters: int = 0
    has_quantizable_experts: bool = False
    has_adapted_experts: bool = False
    trained_in_full: TrainedWeights = TrainedWeights()
    trained_with_adapters: TrainedWeights = TrainedWeights()
    optimizers: Mapping[str, OptimizerFacts] = field(default_factory=dict, hash=False)
    """What each optimizer that the search may try does with such weights, by its name."""

    def optimizers_to_learn(self, names: Iterable[object]) -> list[str]:
        """Return the named optimizers that have no facts yet, and that can run here."""
        optimizers = dict.fromkeys(optimizer_named(str(name)) for name in names)
        return [each.name for each in optimizers if each.name not in self.optimizers and not each.obstacle()]

    def with_optimizers(self, learned: Mapping[str, OptimizerFacts]) -> "ModelFacts":
        return replace(self, optimizers={**self.optimizers, **learned})

    def facts_of(self, optimizer: Optimizer) -> OptimizerFacts:
        """Return what was learned of it. AdamW stands in for a user's own that runs only with their arguments."""
        return self.optimizers.get(optimizer.name) or self.optimizers[STOCK]


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """Everything that decides which candidates can work."""

    workload: Workload
    model: ModelFacts
    device: DeviceFacts
    budget_bytes: int
    allow_spill: bool = False
    inexact: tuple[tuple[str, bool | int | str, str], ...] = ()
    """What the gradient check ruled out: a knob, its value, and the reason."""
    keeps_split: bool = False
    """Whether that check's plain step splits its rows as the candidate does."""
    own_precision: bool = False
    """Whether that check computes as training will, because the step cannot run in fp32."""
    dynamic_batching: DynamicBatching | None = None
    """How to regroup the rows, for a candidate whose batching is not fixed."""
    evaluation_batch: int | None = None
    """A smaller one than the user's, after theirs has run out of memory in a group."""
