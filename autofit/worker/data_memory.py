"""What `result.trainer()` holds beside the model: the tokenizer and the rows. On a CPU, that is part of the budget."""

import os
import tempfile
from typing import Any

import datasets
import transformers

from autofit.devices.cpu import Cpu
from autofit.models.weights import build_config
from autofit.spec.knobs import Candidate
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload
from autofit.trainers.builder import Builder, builder_for
from autofit.trainers.searched_data import searched_data

_TOY_CONFIG = {
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_labels": 1,  # RewardTrainer asks for that.
}


def data_bytes(workload: Workload) -> int:
    """Build the user's trainer around a toy model, draw its first batches, and return the memory that this took."""
    del os.environ["TOKENIZERS_PARALLELISM"]  # Its threads run in the user's process.
    device = Cpu()
    config = build_config(workload)
    builder = builder_for(workload=workload, candidate=Candidate(), device="cpu", layers=1)
    with tempfile.TemporaryDirectory() as scratch:
        args = builder.arguments(output_dir=scratch, report_to="none")
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TOY_CONFIG))
        # What these two import on first use belongs to the idle process.
        transformers.Trainer(model, args)
        builder.trainer_class  # noqa: B018
        device.start_counting()
        device.reset_peak()
        trainer = builder.trainer(model, args, [], weigh_labels=False, **_data(builder, config))
        _batches = [next(iter(trainer.get_train_dataloader()))]
        if trainer.eval_dataset is not None:
            _batches.append(next(iter(trainer.get_eval_dataloader())))
        return max(device.peak_allocated(), device.address_space())


def _data(builder: Builder, config: Any) -> dict[str, Any]:
    """Return the trainer's keywords for its data. A worker does not reach the hub, so a set there gets a stand-in."""
    workload = builder.workload
    stand_ins = {}
    for name, facts in {"train_dataset": workload.data, "eval_dataset": workload.eval_data}.items():
        if facts and facts.source and not os.path.isabs(facts.source):
            stand_ins[name] = _rows_of_same_size(facts, builder)
    return searched_data(workload, config, given={}, stand_ins=stand_ins)


def _rows_of_same_size(facts: DataFacts, builder: Builder) -> Any:
    length = facts.inputs.median if facts.is_packed else round(facts.tokens_per_row / facts.sequences)
    row = builder.row_of([1] * max(length, 2))
    # A set that was only sampled is streamed, and a stream holds little more than a batch.
    count = builder.workload.effective_batch if facts.is_sampled else facts.rows
    return datasets.Dataset.from_list([row] * count)
