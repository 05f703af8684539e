"""Rank 0 writes a checkpoint alone, and Trainer lets the other ranks go on meanwhile."""

import sys

import pytest
import tiny

from autofit.api.context import search_context
from autofit.runner.local import LocalRunner
from autofit.spec.knobs.candidate import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.settings import resolve_workload

SLOW_DISK = """
import os, pathlib, time, transformers
saving = pathlib.Path({marker!r})
own_save = transformers.Trainer.save_model
def save(self, *args, **kwargs):
    if self.model.config.num_hidden_layers > 1:  # Not the warm-up's model.
        # The next step would begin by gathering a count. That holds a rank back under gloo, and not under NCCL.
        self.args.average_tokens_across_devices = False
        if os.environ["RANK"] == "1":
            saving.touch()
        else:
            while not saving.exists():
                time.sleep(0.05)
            time.sleep(4)
            saving.rename(saving.with_name("saved"))
    return own_save(self, *args, **kwargs)
transformers.Trainer.save_model = save
"""


@pytest.mark.slow
def test_a_save_that_outlasts_a_steps_time_limit_does_not_time_out_the_other_ranks(tmp_path, monkeypatch):
    saving = tmp_path / "saving"
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK.format(marker=str(saving)))
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    own_patience = LocalRunner._patience

    def patience(*arguments):
        """While rank 0 is saving, any other phase gets less time than that takes."""
        return 1 if saving.exists() and "save" not in arguments else own_patience(*arguments)

    monkeypatch.setattr(LocalRunner, "_patience", patience)
    settings = read_request({"model": tiny.folder(tmp_path), "seq": 32, "processes": 2, "batch": 8}).settings
    with LocalRunner("cpu", cards=2) as runner:
        context = search_context(runner.probe(resolve_workload(settings)), 200 * tiny.MIB, allow_spill=False)
        trial = runner.measure(context, Candidate(micro_batch=2, accumulation=2, parallel="ddp"), "confirmation")
    assert trial.confirmed, trial.reason
    assert (tmp_path / "saved").exists()
