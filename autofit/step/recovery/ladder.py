"""The ever safer settings for a step, which are called rungs, and which of them to try for the next one."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from autofit.spec.fallbacks import CACHING, CHECKPOINTING, OFFLOAD, SPLIT
from autofit.spec.knobs import Candidate
from autofit.values import MIB, counted

_TOKEN_SHARES = (0.5, 0.25, 0)
_CHECKPOINTED_SHARE = 0.1
"""About what a checkpointed layer keeps, of what another does."""
_FAR_SMALLER = 0.75
"""A failure says nothing of a step whose rows are under this share as long."""
_FIRST_WAIT = 4
_LONGEST_WAIT = 1024
"""A rung that failed is tried again after so many steps. The wait doubles with each failure."""
_MORE_ROOM = 1.1
"""It is tried again at once if this many times as much memory is free."""


class Rung(NamedTuple):
    rows: int
    """The most rows in a pass of a fixed split."""
    token_share: float = 1
    """The share of dynamic batching's budgets that a pass may take."""
    depth: int = 0
    """How many layers are checkpointed, besides any that the winner has."""
    caching: int = 0
    """How many sequences gradient caching runs at once, or 0 to leave that as the winner has it."""
    offload: bool = False

    def changes_from(self, winner: "Rung") -> str:
        changes = []
        if 0 < self.token_share < 1:
            changes.append(f"groups of {self.token_share:.0%} of the tokens")
        elif self.rows < winner.rows or not self.token_share:
            changes.append(f"{counted(self.rows, 'row')} at a time")
        if self.depth:
            changes.append(f"{counted(self.depth, 'layer')} checkpointed")
        if self.caching:
            changes.append(f"gradient caching in groups of {self.caching}")
        if self.offload:
            changes.append("checkpoints offloaded")
        return ", ".join(changes)


def rungs_for(
    winner: Candidate, fallbacks: Collection[str], *, layers: int, sequences: int, has_noise: bool = False
) -> list[Rung]:
    """Return the winner's own rung, and then each safer one that these fallbacks allow.

    Smaller groups cost least, and come first. But they draw other dropout, so a model that `has_noise` has them last.
    """
    groups = _smaller_groups(winner, fallbacks)
    depths = _deeper_checkpointing(winner, layers) if CHECKPOINTING in fallbacks else []
    rungs = [Rung(rows=winner.micro_batch)]

    def add(**changes: Any) -> None:
        rungs.append(rungs[-1]._replace(**changes))

    for changes in depths + groups if has_noise else groups + depths:
        add(**changes)
    at_once = winner.gradient_caching or rungs[-1].rows * sequences
    while CACHING in fallbacks and at_once > 1:
        at_once //= 2
        add(caching=at_once)
    if OFFLOAD in fallbacks and not (winner.offload or rungs[-1].caching):
        add(depth=layers, offload=True)
    return rungs


def _smaller_groups(winner: Candidate, fallbacks: Collection[str]) -> list[dict[str, Any]]:
    if winner.regroups:
        return [{"token_share": share, "rows": max(int(share * winner.micro_batch), 1)} for share in _TOKEN_SHARES]
    halvings = range(1, winner.micro_batch.bit_length()) if SPLIT in fallbacks else ()
    return [{"rows": winner.micro_batch // 2**count} for count in halvings]


def _deeper_checkpointing(winner: Candidate, layers: int) -> list[dict[str, Any]]:
    own = winner.checkpointed(layers)
    halfway = (own + layers) // 2
    depths = [halfway] if own < halfway and not winner.regroups else []
    # Dynamic batching chooses each group's depth, and some modes keep more than a layer's input.
    may_keep_more = winner.recompute not in (None, "layer") or winner.checkpoint_tower_layers is not None
    if own < layers or winner.regroups or may_keep_more:
        depths.append(layers)
    return [{"depth": depth} for depth in depths]


def activation_shares(rungs: list[Rung], winner: Candidate, *, layers: int, sequences: int) -> list[float]:
    """Estimate the activations that each rung holds, as a share of the winner's."""

    def held(rung: Rung) -> float:
        depth = max(rung.depth, winner.checkpointed(layers))
        at_once = min(rung.rows * sequences, rung.caching or winner.gradient_caching or rung.rows * sequences)
        return at_once * (layers - depth + 1 + _CHECKPOINTED_SHARE * depth)

    return [held(rung) / held(rungs[0]) for rung in rungs]


class _Failure(NamedTuple):
    width: int
    free_bytes: int
    step: int
    wait: int


class Ladder:
    def __init__(self, rungs: list[Rung], widest: list[float], free_bytes: Callable[[], int]) -> None:
        """`widest` has the longest rows that each rung is expected to hold."""
        self.rungs = rungs
        self._widest = widest
        self._free_bytes = free_bytes
        self._failures: dict[int, _Failure] = {}

    def first_to_try(self, width: int, step: int) -> int:
        """Return the index of the fastest rung that may hold a step whose longest row has this width."""
        for index in range(len(self.rungs) - 1):
            if width <= self._widest[index] and not self._would_fail(index, width, step):
                return index
        return len(self.rungs) - 1

    def note_failure(self, index: int, width: int, step: int) -> None:
        """Call this once the attempt's memory is free again."""
        earlier = self._failures.get(index)
        wait = min(2 * earlier.wait, _LONGEST_WAIT) if earlier else _FIRST_WAIT
        self._failures[index] = _Failure(width, self._free_bytes(), step, wait)

    def note_success(self, index: int, width: int) -> None:
        for each, failure in list(self._failures.items()):
            if each >= index and width >= failure.width:
                del self._failures[each]

    def _would_fail(self, index: int, width: int, step: int) -> bool:
        failure = self._failures.get(index)
        if failure is None or width < _FAR_SMALLER * failure.width or step > failure.step + failure.wait:
            return False
        if self._free_bytes() > _MORE_ROOM * failure.free_bytes + MIB:
            del self._failures[index]
            return False
        return True
