"""Whose model and trainer a run measures, and what follows from that. `workload.owner` gives one.

In a search, autofit builds both from the settings. `tune` measures a user's model and arguments, and `tune_trainer`
their trainer. Each of these is also of some kind: see trainer_kinds.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from autofit.errors import BadInput
from autofit.spec.optimizers import STOCK

if TYPE_CHECKING:
    from autofit.spec.knobs.knob import Knob, Rule
    from autofit.spec.workload import ScriptFacts


class CheckShape(NamedTuple):
    """How the gradient check runs its step."""

    rows: int
    tokens: int
    """Each row is cut to this length."""
    micro_batch: int
    """The split of the effective batch that is probed."""
    keeps_noise: bool
    """Whether dropout and the like stay on."""


class Owner:
    """The defaults describe a search, in which autofit builds the model and the trainer."""

    builder: str | None = None
    """The class that builds its trials. None leaves it to the kind of trainer."""
    can_be_rebuilt = True
    """Whether the saved run is enough to build them again, and so to measure more of it."""
    trainer_class: str | None = None
    """None leaves it to the kind of trainer."""
    fixed_knobs: Mapping[str, Any] = {}
    optim: str = STOCK
    """The optimizer against which another counts as a change to learning."""
    suggested_knobs: tuple[str, ...] = ()
    """Knobs that stay as they are because they change learning. A faster value is measured, and only offered."""
    own_loss: str | None = None
    """The part of the trainer through which the user shapes the loss."""
    users_code: str | None = None
    """A part of the step that is the user's own, and so must be called with the user's own batches."""
    kept_micro_batch: int | None = None
    """The micro-batch that the loader keeps, whatever the candidate's is. None if the loader takes the candidate's."""
    watches_micro_batches = False
    """Whether a callback runs after each micro-batch. Trials have no such callback, and must split as if they did."""
    finds_unused_weights: bool | None = None
    """Whether DDP looks for weights that a pass has not used. None leaves it to the task."""
    other_models_bytes: int | None = None
    """What a reference or a teacher takes. None leaves it to the estimate."""
    caches_gradients = False
    caching_choices: tuple[bool | int, ...] = ()
    """See `ScriptFacts` for these two."""
    evaluation_batch: int | None = None
    """The one that was asked for."""
    saves = True
    epochs: float = 1
    max_steps: int | None = None
    splitting: str | None = None
    """What the gradient check found of another split, where that is recorded. See `ScriptFacts.splitting`."""
    can_weigh_by_labels = False
    """Whether a split that is not exact as it is can be tried with each pass weighed by its labels."""
    advice_on_splitting: tuple[str, ...] = ()
    """Sentences for when the split must stay as it is."""

    @property
    def keeps_loader(self) -> bool:
        """Whether a step is split inside, so that the loader's batches stay as they are."""
        return self.kept_micro_batch is not None

    @property
    def weighs_by_labels(self) -> bool:
        return self.splitting in ("corrected", "approximate")

    def is_bound_by(self, rule: Rule) -> bool:
        return rule.binds_search

    def can_carry(self, knob: Knob) -> bool:
        """Whether what the user gets back can hold any value of this knob."""
        return True

    def certain_bytes(self, estimated_floor: float) -> float:
        """Return how much of the estimate for weights, gradients and optimizer state is sure to be needed."""
        return estimated_floor

    def check_shape(self, effective_batch: int, processes: int) -> CheckShape:
        rows = min(max(4, 2 * processes), effective_batch)
        return CheckShape(rows=rows, tokens=16, micro_batch=1, keeps_noise=False)

    def require_rebuilding(self, run_name: str, advice: str) -> None:
        """Refuse a command that has to build the run's model again, if it cannot be."""

    def advice_for_batch(self, effective_batch: int) -> str:
        """Return how to have another effective batch measured."""
        return f"search again with batch={effective_batch}"


class _User(Owner):
    builder = "autofit.trainers.own:OwnBuilder"
    can_be_rebuilt = False

    def __init__(self, facts: ScriptFacts) -> None:
        self.trainer_class = facts.trainer_class
        self.fixed_knobs = facts.fixed
        self.optim = facts.optim
        self.own_loss = facts.own_loss
        self.users_code = facts.users_code
        self.kept_micro_batch = facts.kept_micro_batch
        self.watches_micro_batches = facts.watches_micro_batches
        self.finds_unused_weights = facts.finds_unused_weights
        self.other_models_bytes = facts.other_models_bytes
        self.evaluation_batch = facts.evaluation_batch if facts.evaluates else None
        self.caches_gradients = facts.caches_gradients
        self.caching_choices = facts.caching_choices
        self.saves = facts.saves
        self.epochs = facts.epochs
        self.max_steps = facts.max_steps
        self.splitting = facts.splitting
        self.suggested_knobs = tuple(knob for knob in ("autocast", "optim") if knob not in facts.fixed)
        if facts.users_code or facts.splitting in ("inexact", "approximate"):
            self.suggested_knobs += ("micro_batch",)

    def is_bound_by(self, rule: Rule) -> bool:
        return rule.binds_tuning

    def certain_bytes(self, estimated_floor: float) -> float:
        """The estimate cannot know what a user's own model has frozen, or what their optimizer keeps."""
        return 0

    def check_shape(self, effective_batch: int, processes: int) -> CheckShape:
        """A user's loss may take the hardest few of a batch, or weigh any of its classes, so it gets many rows."""
        batch = effective_batch // processes
        rows = min(64, batch)
        tokens = min(max(512 // rows, 16), 64)
        if self.kept_micro_batch is None:
            micro_batch = max(batch // 4, 1)
        elif self.kept_micro_batch > 1:  # Any other than the loader's.
            micro_batch = 1
        else:
            micro_batch = batch
        keeps_noise = not self.caches_gradients  # Each of that loss's mini-batches would draw its own.
        return CheckShape(rows=rows * processes, tokens=tokens, micro_batch=micro_batch, keeps_noise=keeps_noise)

    def require_rebuilding(self, run_name: str, advice: str) -> None:
        raise BadInput(f"{run_name} tuned a model that lived in a script. {advice}")

    def advice_for_batch(self, effective_batch: int) -> str:
        return "tune again"


class UsersArguments(_User):
    advice_on_splitting = ("autofit.tune_trainer can save memory inside the step, and keeps your gradient.",)

    def can_carry(self, knob: Knob) -> bool:
        return not knob.needs_trainer and knob.name not in ("batching", "cudnn_attention")


class UsersTrainer(_User):
    can_weigh_by_labels = True
