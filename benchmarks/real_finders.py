"""The batch size finders of accelerate and Lightning themselves, each run under the cap in a fork of its own.

Both are given the whole effective batch as one micro-batch, and return the size that they settle on.
"""

import tempfile
from typing import Any

import torch
from torch import nn
from whole_steps import STEPS_TO_PEAK, Training, capped, warmed_device

from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.trainers.random_rows import RandomRows

try:
    import lightning
except ImportError:
    lightning = None

LIGHTNING_VERSION: str | None = lightning and lightning.__version__
_LIGHTNING_STEPS = 3
"""Its default for each size."""


def accelerate_finder(context: SearchContext, whole_batch: Candidate) -> int | None:
    """Trainer's `auto_find_batch_size`, which is accelerate's `find_executable_batch_size`."""
    with tempfile.TemporaryDirectory() as folder, capped(warmed_device(context), context.budget_bytes):
        trainer = Training(context, whole_batch).trainer(STEPS_TO_PEAK, folder, auto_find_batch_size=True)
        try:
            trainer.train()
        except RuntimeError as error:
            if "No executable batch size" in str(error):
                return None
            raise
    return int(trainer._train_batch_size)


def lightning_tuner(context: SearchContext, whole_batch: Candidate) -> int | None:
    """`Tuner.scale_batch_size` in its default mode, which doubles."""
    device, batch = warmed_device(context), whole_batch.micro_batch
    # What Lightning loads on first use belongs to the idle process, as the Trainer's does.
    _scale(_Toy(), [{"inputs": torch.ones(1)}] * 8, context, whole_batch)
    with capped(device, context.budget_bytes):
        model = Training(context, whole_batch).model.train()
        model.config.use_cache = False
        if whole_batch.checkpointing != "none":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        rows = RandomRows(context.workload, model.config, _LIGHTNING_STEPS * batch)
        try:
            return _scale(model, rows, context, whole_batch)
        except ValueError as error:
            if "batch_size=0" in str(error):  # It halves a size of 1 too, which the data loader refuses.
                return None
            raise


class _Toy(nn.Linear):
    def __init__(self) -> None:
        super().__init__(1, 1)

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(inputs).sum()}


def _scale(model: nn.Module, rows: Any, context: SearchContext, whole_batch: Candidate) -> int | None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size, self.strict_loading = model, whole_batch.micro_batch, False

        def train_dataloader(self) -> torch.utils.data.DataLoader:
            return torch.utils.data.DataLoader(rows, batch_size=self.batch_size)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=5e-5, fused=True)

        def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
            # The tuner restores the weights through host memory, which on a CPU would count against its cap.
            checkpoint["state_dict"] = {}

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator=context.device.kind,
            devices=1,
            precision="bf16-mixed" if whole_batch.autocast == "bf16" else "32-true",
            default_root_dir=folder,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # It returns `max_val` untried, so that is set one doubling past the largest size of any use.
        limits = {"steps_per_trial": _LIGHTNING_STEPS, "max_val": 2 * whole_batch.micro_batch}
        return lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(Module(), **limits)
