"""TRL logs the untuned run's metrics when two ranks cut their batches into different numbers of passes."""

import copy
import datetime
import tempfile

import capped
import datasets
import own_trainers
import pytest
import tiny
import torch
import trl

from autofit.hf.trl import DeferredGathers
from autofit.step.metrics import metrics_weighed_by_labels


def trainer_of(case):
    if case != "sft":
        return own_trainers.build(case, rows=own_trainers.pairs(12, 24))
    rows = datasets.Dataset.from_list(tiny.token_rows([5, 30, 9, 17, 28, 4, 12, 21, 3, 8, 25, 6]))
    args = trl.SFTConfig(tempfile.gettempdir(), use_cpu=True, bf16=False, **capped.QUIET)
    return trl.SFTTrainer(tiny.model(), args, train_dataset=rows, processing_class=tiny.tokenizer())


def compare_on_a_rank(case, rank):
    trainer = trainer_of(case)
    assert trainer.accelerator.num_processes == 2
    trainer.model.train()
    rows = list(trainer.train_dataset)[rank::2]
    micro_batches = [rows[:3], rows[3:]]

    for batch in micro_batches:
        trainer.compute_loss(trainer.model, trainer.data_collator(batch))
    untuned = copy.deepcopy(trainer._metrics["train"])
    trainer._metrics["train"].clear()

    gathers = DeferredGathers(trainer)
    for batch in micro_batches:
        parts = [batch[:2], batch[2:]] if rank else [[row] for row in batch]
        with metrics_weighed_by_labels(trainer, "train") as note_batch:
            for part in map(trainer.data_collator, parts):
                with gathers.running(part):
                    note_batch(part)
                    trainer.compute_loss(trainer.model, part)
    with gathers.running(part):
        assert trainer.accelerator.gather_for_metrics(torch.tensor([rank])).tolist() == [0, 1]  # As a user's loss may.
    gathers.finish()

    untuned["num_tokens"][0] *= 2  # It counts on from the first run.
    assert trainer._metrics["train"].keys() == untuned.keys() and len(untuned) > 2
    for name, values in untuned.items():
        assert trainer._metrics["train"][name] == pytest.approx(values, rel=1e-4, abs=1e-5), (case, name)


def run_rank(rank, store):
    environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for name, value in environment.items():
            patch.setenv(name, str(value))
        torch.distributed.init_process_group(
            "gloo", timeout=datetime.timedelta(seconds=60), init_method=f"file://{store}", rank=rank, world_size=2
        )
        for case in ("sft", "dpo-second-model", "reward"):
            compare_on_a_rank(case, rank)
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_with_different_numbers_of_passes_log_the_untuned_metrics(tmp_path):
    torch.multiprocessing.spawn(run_rank, args=(tmp_path / "store",), nprocs=2)


def test_a_trainer_that_is_not_trls_is_left_alone():
    gathers = DeferredGathers(object())
    with gathers.running({}):
        pass
    gathers.finish()
