"""Run by torchrun. Rank 1 alone loses most of its memory in mid-run."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from squeezed import Squeeze, build, outcome, recovering

import autofit
from autofit.hf.accelerator import allow_fsdp_on_cpus

RANK = int(os.environ["RANK"])


class Contrasts(transformers.Trainer):
    """Its gradient depends on what it gathers from the other rank, between two passes of the model."""

    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            own = self.model(input_ids=inputs["input_ids"][:1, :8]).logits.mean()
        return model(**inputs).loss * (1 + self.accelerator.gather(own[None]).abs().sum())


class ReadsTheGradient(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        loss = super().training_step(model, inputs, *args)
        if self.accelerator.sync_gradients:
            gradient = self.model.lm_head.weight.grad
            gradient /= gradient.norm()
        return loss


def recovers(folder):
    for kind in (transformers.Trainer, Contrasts, ReadsTheGradient):
        expected, _ = outcome(build(kind, output_dir=folder, max_steps=3))
        trainer = recovering(build(kind, output_dir=folder, max_steps=3))
        trainer.add_callback(Squeeze({2: 30} if RANK else {}))
        found, logs = outcome(trainer)
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)
        assert logs[-1]["oom_recoveries"] >= 1
        print(f"rank {RANK}, {kind.__name__}: same\n", end="", flush=True)


def ends(folder, fallbacks=("checkpointing",), **fields):
    trainer = recovering(build(output_dir=folder, **fields), fallbacks)
    trainer.add_callback(Squeeze({3: 12} if RANK else {}))
    try:
        outcome(trainer)
    except autofit.AutofitError as error:
        Path(folder, f"error-{RANK}").write_text(str(error))
    os._exit(0)  # So that torchrun leaves the other rank the time to write.


def sharded(folder):
    def build_sharded(*parts):
        allow_fsdp_on_cpus()
        return transformers.Trainer(*parts)

    ends(folder, (), kind=build_sharded, fsdp=True, fsdp_config={"version": 2})


globals()[sys.argv[1]](sys.argv[2])
