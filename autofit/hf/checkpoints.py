"""Saving one of Trainer's checkpoints at a moment, and from a rank, that Trainer did not choose."""

import contextlib
from pathlib import Path
from unittest import mock

from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import SaveStrategy


def checkpoint_folder(trainer: Trainer) -> Path:
    """Return where Trainer would save the last finished step."""
    return Path(trainer._get_output_dir(trainer._trial), f"checkpoint-{trainer.state.global_step}")


def save_checkpoint_alone(trainer: Trainer, parent: Path) -> None:
    """Save all that resuming needs under `parent`, from this rank alone. Nothing is deleted, and nothing is pushed."""
    fields = {"save_only_model": False, "push_to_hub": False, "save_strategy": SaveStrategy.NO}

    def store_own_flos() -> None:
        """Trainer would add up the ranks' counts, in a collective."""
        trainer.state.total_flos += trainer.current_flos * trainer.args.world_size

    with (
        mock.patch.dict(vars(trainer.args), fields),
        mock.patch.dict(vars(trainer), store_flos=store_own_flos, _get_output_dir=lambda trial: str(parent)),
        mock.patch.object(type(trainer.args), "should_save", True),
        mock.patch.object(trainer.accelerator, "wait_for_everyone", lambda: None),
        _weights_saved_on_any_rank(),
    ):
        trainer._save_checkpoint(trainer.model, trainer._trial)


def add_random_state_to(checkpoint: Path, trainer: Trainer) -> None:
    trainer._save_rng_state(str(checkpoint))


def _weights_saved_on_any_rank() -> contextlib.AbstractContextManager[object]:
    """`save_pretrained` silently writes nothing on any rank but the first."""
    return mock.patch.object(PreTrainedModel, "should_save_on_this_rank", lambda *_: True, create=True)
