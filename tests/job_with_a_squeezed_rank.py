"""Run by torchrun. Rank 1 alone loses most of its memory in mid-run."""

import os
import sys
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers
from leaving import leave_the_job
from squeezed import SHAPE, Squeeze, build, outcome, recovering, rows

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
        loss = model(**inputs).loss
        loss.backward()
        if self.accelerator.sync_gradients:
            gradient = self.model.lm_head.weight.grad
            gradient /= gradient.norm()
        return loss.detach()


def recovers(folder):
    for kind in (transformers.Trainer, Contrasts, ReadsTheGradient):
        expected, _ = outcome(build(kind, output_dir=folder, max_steps=3))
        trainer = recovering(build(kind, output_dir=folder, max_steps=3))
        trainer.add_callback(Squeeze({2: 30} if RANK else {}))
        found, logs = outcome(trainer)
        np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)
        assert logs[-1]["oom_recoveries"] >= 1
        print(f"rank {RANK}, {kind.__name__}: same\n", end="", flush=True)


def fails(trainer, folder):
    trainer.add_callback(Squeeze({3: 30} if RANK else {}))
    try:
        outcome(trainer)
    except autofit.AutofitError as error:
        Path(folder, f"error-{RANK}").write_text(str(error))


def ends(folder):
    def noisy():
        trainer = build(model=tiny.model(**SHAPE, attention_dropout=0.2), data=rows(128), output_dir=folder)
        torch.manual_seed(RANK)  # So that each rank has its own dropout.
        return trainer

    expected, _ = outcome(noisy())
    fails(recovering(noisy(), ()), folder)
    torch.distributed.barrier()
    found, _ = outcome(noisy(), resume_from_checkpoint=True)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    print("resumed to the same weights\n", end="", flush=True)


def sharded(folder):
    def build_sharded(*parts):
        allow_fsdp_on_cpus()
        return transformers.Trainer(*parts)

    fails(recovering(build(build_sharded, output_dir=folder, fsdp=True, fsdp_config={"version": 2}), ()), folder)
    os._exit(0)  # So that torchrun leaves the other rank the time to write.


globals()[sys.argv[1]](sys.argv[2])
leave_the_job()
