"""GRPO on two ranks, untuned and then tuned, in one job. Its arguments are a folder, and any settings for a search."""

import json
import sys
from pathlib import Path

import rollouts
from leaving import leave_the_job

import autofit


def new_trainer():
    # A step has three groups: one on each rank, and one that they share.
    return rollouts.build(per_device_train_batch_size=3, max_steps=4, shuffle_dataset=False, ddp_timeout=120)


def main(folder, settings=None):
    their_weights, their_logs = rollouts.outcome(new_trainer())
    trainer = new_trainer()
    if settings:
        autofit.tune_trainer(trainer, out=f"{folder}/runs", **json.loads(settings))
    else:
        rollouts.tuned(trainer, parallel="ddp", **rollouts.SHARED)
    weights, logs = rollouts.outcome(trainer)
    report = {"apart": float(abs(weights - their_weights).max()), "logs": logs, "their_logs": their_logs}
    report["asked"] = trainer.reward_funcs[0].asked
    Path(folder, f"rank-{trainer.args.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
    leave_the_job()
