"""What a predicted trial and a plan hold beyond a measured one."""

from autofit.records.record import Record

MEMORY_BAND = 0.05
SPEED_BAND = 0.25
"""How far a prediction may be off, either way. docs/plan.md gives the errors that these were set by."""


class Prediction(Record):
    card: str
    budget_bytes: int
    memory_band: float = MEMORY_BAND
    speed_band: float = SPEED_BAND
    is_uncertain: bool = False
    """An error within the memory band would change whether it fits."""
    phases: dict[str, dict[str, int]] = {}
    """The bytes in torch's allocator at the highest point of each phase, by what they hold."""
    pinned_bytes: int = 0
    """The host memory that each process pins for offloaded checkpoints, on full rows."""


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
