"""What `result.trainer()` holds beside the model: the tokenizer and the rows. On a CPU, that is part of the budget."""

import os
import tempfile

import transformers

from autofit.devices.cpu import Cpu
from autofit.knobs import Candidate
from autofit.training.builders import builder_for
from autofit.training.searched_data import searched_data
from autofit.training.weights import build_config
from autofit.workload.workload import Workload

_TOY = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_TOY |= {"num_labels": 1}  # RewardTrainer asks for that.


def data_bytes(workload: Workload) -> int:
    """Builds the user's trainer around a toy model, and draws its first batch."""
    del os.environ["TOKENIZERS_PARALLELISM"]  # Its threads run in the user's process.
    device, config = Cpu(), build_config(workload)
    builder = builder_for(workload=workload, candidate=Candidate(), device="cpu", layers=1)
    with tempfile.TemporaryDirectory() as scratch:
        args = builder.arguments(output_dir=scratch, report_to="none")
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TOY))
        transformers.Trainer(model, args)  # What it imports on first use belongs to the idle process.
        builder.trainer_class  # noqa: B018
        device.start_counting()
        device.reset_peak()
        trainer = builder.trainer(model, args, [], weigh_labels=False, **searched_data(workload, config, {}))
        _batches = [next(iter(trainer.get_train_dataloader()))]
        if trainer.eval_dataset is not None:
            _batches.append(next(iter(trainer.get_eval_dataloader())))
        return max(device.peak_allocated(), device.address_space())
