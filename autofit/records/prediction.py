"""What a predicted trial and a plan hold beyond a measured one."""

from autofit.records.record import Record

MEMORY_BAND = 0.05
"""How far predicted memory may be off, either way."""
SPEED_BAND = 0.22
"""The worst error in speed of any screen on an H100, by benchmarks/predictions.py.

That is 18% on the held-out screens, 21% on those that set the constants, and 22% after a calibration.
"""


class Generation(Record):
    """A plan's estimate for generating GRPO's completions. No trace follows that."""

    completions: int
    """Those that one process makes together."""
    at_once: int
    """Fewer, if they do not all fit."""
    cache_bytes: int
    """The keys and values of `at_once` completions and their prompts, at the last token."""
    needed_bytes: dict[str, int]
    """What the card holds at the peak of generation, of scoring and of training."""
    seconds: float
    training_seconds: float
    """Generation's part of one optimizer step, and the part of scoring and training."""
    waits_for_host: bool
    """Whether launching a token's kernels takes longer than the card does to run them."""


class Prediction(Record):
    card: str
    budget_bytes: int
    memory_band: float = MEMORY_BAND
    speed_band: float = SPEED_BAND
    is_uncertain: bool = False
    """It is near the budget, or part of its memory is estimated by a formula that no measurement has checked."""
    is_near_budget: bool | None = None
    """An error within the memory band would change whether it fits. Older plans do not say."""
    phases: dict[str, dict[str, int]] = {}
    """The bytes in torch's allocator at the highest point of each phase, by what they hold."""
    pinned_bytes: int = 0
    """The host memory that each process pins for offloaded checkpoints, on full rows."""
    generation: Generation | None = None


class PlannedCard(Record):
    name: str
    memory_bytes: int
    budget_bytes: int
    source: str = ""
    """Where the card's figures come from."""
    price: float | None = None
    """What the user pays for an hour of it."""
    has_flash: bool = True
    """Whether it runs flash kernels, and so bf16 too."""
    command: str | None = None
    """The search that would confirm this card's best prediction."""
