"""What it takes to regroup a step's rows, as it is saved with a winner."""

import math
import statistics
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

LEAST_SAVING = 0.12
"""A batch that stays whole is packed only if that drops this share of its positions. Packing takes memory too."""


class Way(NamedTuple):
    """A kind of dynamic batching that a search may try."""

    batching: str
    regroups: bool = True
    """Whether it may put a step's rows in other groups. Flat batching also works on the fixed ones."""
    shares_prefixes: bool = False
    balances_ranks: bool = False

    def knobs(self, micro_tokens: int) -> dict[str, Any]:
        return {
            "batching": self.batching,
            "micro_tokens": micro_tokens if self.regroups else None,
            "share_prefixes": self.shares_prefixes if self.batching == "flat" else None,
            "balance_ranks": self.balances_ranks or None,  # It is implied where it applies.
        }


class MicroBatch(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    lengths: tuple[NonNegativeInt, ...]
    """The lengths of its rows, without padding."""
    tokens: NonNegativeInt
    """The positions that its layers compute: with padding, unless that is dropped, and less those that are shared."""
    depth: NonNegativeInt


class StepWork(BaseModel):
    """Where a step's time goes."""

    model_config = ConfigDict(frozen=True, extra="allow")

    padding: float
    """The share of the computed positions that are padding."""
    shared: float = 0
    """The share that repeat the beginning of another row of their step."""
    micro_batches: float
    recomputed: float
    """The share of the forward pass that runs again in backward."""
    example: tuple[MicroBatch, ...] = ()
    """The first step that was timed, which is the most typical."""

    @property
    def distinct(self) -> float:
        return 1 - self.padding - self.shared


class DynamicBatching(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    budgets: tuple[tuple[NonNegativeInt, PositiveInt], ...]
    """A depth, which is a number of checkpointed layers, and the most tokens that fit at it. Both rise."""
    safest_depth: NonNegativeInt
    """The depth for a row that is over every budget, or longer than `longest`."""
    spare_sizes: tuple[PositiveFloat, ...] = ()
    """For each budget, the share of a token's memory that a spare position takes. With none, it takes as much.

    A position is spare if the layers skip it, as padding or as shared. The code above them still holds it.
    """
    longest: PositiveInt
    longest_target: NonNegativeInt = 0
    """The longest target among the rows that were measured, as `longest` is the longest input."""
    floor_tokens: NonNegativeFloat
    """What any micro-batch costs, as the number of tokens that would take as long."""
    overlap: PositiveFloat = 1
    """The norm that joins the floor and the tokens: 1 where they add up, and more where the larger sets the pace."""
    layer_cost: NonNegativeFloat = 0
    """The share of a pass's time that each checkpointed layer adds."""
    spare_cost: NonNegativeFloat = 0
    """The share of a token's time that a spare position takes."""
    cudnn_attention: bool = False
    """Whether a group may use cuDNN's attention, which prepares each new shape for up to a second."""
    fixed_knobs: dict[str, bool | int | str] = {}
    """The values that the confirmed fixed split has, of knobs that were changed along with the batching."""

    padding: tuple[str, ...] | None = None
    """The unusual kinds of padding that its batches had. Others were not checked. None while it is being measured."""
    gains: tuple[PositiveFloat, ...] = ()
    """The speed of each real step that was timed, over the fixed split's on the same rows."""
    example_step: NonNegativeInt = 0
    """Which of those steps `before` and `after` have as their example: the one with the median gain."""
    sharing_gains: tuple[PositiveFloat, ...] = ()
    """The speed of the same steps with shared beginnings computed once, over that without."""
    balancing_gains: tuple[PositiveFloat, ...] = ()
    """Their speed with the rows dealt out to the ranks anew, over that with each rank keeping its own."""
    compiling_gains: tuple[PositiveFloat, ...] = ()
    """Their speed with compiled layers, over that without."""
    before: StepWork | None = None
    after: StepWork | None = None
    after_unshared: StepWork | None = None
    """What `after` is with no beginning shared, if sharing was timed."""

    @property
    def gain(self) -> float:
        return statistics.median(self.gains or [1.0])

    def spare_size(self, index: int) -> float:
        """Return the share of a token's memory that a spare position takes, under the budget at this index."""
        return self.spare_sizes[index] if index < len(self.spare_sizes) else 1.0

    def length_of(self, tokens: int, target_tokens: int) -> int:
        """A target counts as the input that is the same share of the longest one, so that one budget bounds both."""
        if not self.longest_target:
            return tokens
        return max(tokens, math.ceil(target_tokens * self.longest / self.longest_target))
