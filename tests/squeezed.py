"""Training under a real cap that a callback lowers and raises, as a neighbour on the card would."""

import ctypes
import gc
import resource
import tempfile
import warnings

import psutil
import tiny
import torch
import transformers
from capped import QUIET

from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.knobs import Candidate
from autofit.spec.workload import ScriptFacts, Workload
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import KeptSplit, builder_for
from autofit.trainers.user_run import equip_users_trainer

MIB = 2**20
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32}
"""8 rows of 128 tokens take about 70 MiB, and one row with every layer checkpointed about 4."""


def leave(mebibytes):
    """Let the process take only so much more. None lifts the cap."""
    limit = resource.RLIM_INFINITY
    if mebibytes is not None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        limit = psutil.Process().memory_info().data + int(mebibytes * MIB)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


class Squeeze(transformers.TrainerCallback):
    def __init__(self, left_by_step, event="on_step_begin"):
        """Maps a step, counted from 1, to the MiB that are left from then on."""

        def change(args, state, control, **_):
            if state.global_step + 1 in left_by_step:
                leave(left_by_step[state.global_step + 1])

        setattr(self, event, change)


class WeighsClasses(transformers.Trainer):
    calls = 0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        self.calls += 1
        labels = inputs.pop("labels")
        self.log({"rows": len(labels)})
        output = model(**inputs)
        loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], 1.0 + torch.arange(320) % 4)
        return (loss, output) if return_outputs else loss


def rows(count=64, longest=128):
    return tiny.token_rows([longest - 5 * number % 40 for number in range(count)])


def build(kind=transformers.Trainer, data=None, model=None, more=None, **fields):
    warnings.simplefilter("ignore")
    gc.freeze()  # Or each collection takes a tenth of a second.
    usual = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 4, "logging_strategy": "steps", "logging_steps": 1}
    usual |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "output_dir": tempfile.mkdtemp()}
    args = transformers.TrainingArguments(use_cpu=True, **QUIET | usual | fields)
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    trainer = kind(model or tiny.model(**SHAPE), args, collator, data or rows(), **more or {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def recovering(trainer, fallbacks=None, objective="sft", seq=128, **knobs):
    """Give the trainer its own settings as a winner, as if a search had cleared these fallbacks."""
    args, own_code = trainer.args, users_code_in(trainer)
    split = KeptSplit(args.per_device_train_batch_size, args.gradient_accumulation_steps)
    script = ScriptFacts(trainer_class="Trainer", is_built=True, users_code=own_code, kept_micro_batch=split[0])
    batch = split.micro_batch * split.accumulation
    workload = Workload(model="tiny", seq=seq, effective_batch=batch, task="causal-lm", script=script)
    usual = ("checkpointing", "gradient_caching") if own_code else ("split", "checkpointing")
    budgets = DynamicBatching(budgets=[(0, 1024)], spare_sizes=[0.1], safest_depth=4, longest=seq, floor_tokens=500)
    builder = builder_for(
        workload=workload.model_copy(update={"objective": objective}),
        candidate=Candidate(micro_batch=split.micro_batch, accumulation=split.accumulation, optim="sgd", **knobs),
        device="cpu",
        layers=4,
        kept_split=split,
        dynamic_batching=budgets if "batching" in knobs else None,
        fallbacks=usual if fallbacks is None else fallbacks,
    )
    equip_users_trainer(builder, trainer)
    return trainer


def outcome(trainer, **keywords):
    """Train, and return the weights and the logs."""
    try:
        trainer.train(**keywords)
    finally:
        leave(None)
    weights = torch.cat([weight.detach().flatten() for weight in trainer.model.state_dict().values()])
    return weights.numpy(), trainer.state.log_history
