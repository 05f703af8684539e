"""Scripts for sentence-transformers on a tiny random BERT, and giving one a winner without a search."""

import contextlib
import functools
import gc
import importlib.util
import io
import os
import random
import resource
import tempfile
import warnings

import capped
import numpy as np
import tiny

MIB = 2**20
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HUNGRY = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
"""With `LARGE_BATCH` and texts of up to 256 words, its activations take over 100 MiB."""
QUICK_SEARCH = {"gradient_caching": [4, 2], "checkpointing": "none", "batching": "flat", "trials": 2}
"""Keywords that keep a search of that script short."""
LARGE_BATCH = 16
CAP_BYTES = {"cpu": 85 * MIB, "cuda": 140 * MIB}
"""On a card, cuBLAS's workspaces take about half."""


@functools.cache
def _saved(model_type, auto_class, shape):
    folder = tempfile.TemporaryDirectory(prefix="autofit-encoder-")
    tiny.model(model_type, auto_class, num_labels=1, **dict(shape)).save_pretrained(folder.name)
    tiny.tokenizer().save_pretrained(folder.name)
    return folder


def encoder(model_type="bert", device="cpu", **changes):
    import sentence_transformers

    folder = _saved(model_type, "AutoModel", tuple((SHAPE | changes).items()))
    return sentence_transformers.SentenceTransformer(folder.name, device=device, local_files_only=True)


def cross_encoder(**changes):
    import sentence_transformers

    folder = _saved("bert", "AutoModelForSequenceClassification", tuple((SHAPE | changes).items()))
    return sentence_transformers.CrossEncoder(folder.name, device="cpu", local_files_only=True)


def texts(count, longest, seed):
    """Mostly short, as real ones are. The first has the greatest length."""
    draw = random.Random(seed)
    lengths = [longest, *(1 + int((longest - 1) * draw.random() ** 2) for _ in range(count - 1))]
    return [tiny.words(length, draw.randrange(300)) for length in lengths]


def table(count=84, labels=None, **longest):
    """Each keyword is a column, with the words in its longest text."""
    import datasets

    columns = {name: texts(count, words, seed) for seed, (name, words) in enumerate(longest.items())}
    if labels:
        columns["label"] = [labels[number % len(labels)] for number in range(count)]
    return datasets.Dataset.from_dict(columns)


def build(model, loss, data, more=None, **fields):
    import sentence_transformers
    import transformers
    from sentence_transformers import cross_encoder

    warnings.simplefilter("ignore")
    gc.freeze()  # Or each collection takes a tenth of a second.
    kind = sentence_transformers.SentenceTransformerTrainer
    if isinstance(model, cross_encoder.CrossEncoder):
        kind = cross_encoder.CrossEncoderTrainer
    usual = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 10, "logging_strategy": "steps", "logging_steps": 1}
    usual |= {"per_device_train_batch_size": 8, "output_dir": tempfile.mkdtemp(), "use_cpu": model.device.type == "cpu"}
    args = kind.training_args_class(**capped.QUIET | usual | fields)
    trainer = kind(model=model, args=args, train_dataset=data, loss=loss, **more or {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def with_winner(trainer, fallbacks=("checkpointing", "gradient_caching"), **knobs):
    """Give the trainer these knobs as a winner, as if a search had found it and cleared these fallbacks."""
    from autofit.api.script_data import ScriptData
    from autofit.models.layers import find_layers
    from autofit.spec.dynamic_batching import DynamicBatching
    from autofit.spec.knobs import Candidate
    from autofit.spec.settings import Settings
    from autofit.trainers.builder import builder_for
    from autofit.trainers.script import BuiltScript
    from autofit.tuning.changing import change_tuned_trainer
    from autofit.tuning.workload import workload_of

    args, script = trainer.args, BuiltScript.of(trainer)
    data = ScriptData(script, {"train_dataset": trainer.train_dataset}, workload_of(script, Settings()), Settings())
    workload, _ = data.finish(None, None)
    split = {"micro_batch": args.per_device_train_batch_size, "accumulation": args.gradient_accumulation_steps}
    candidate = Candidate(**split, optim=args.optim.value, **knobs)
    facts = script.facts(candidate, workload.process_batch, has_evaluation_set=False)
    layers = len(find_layers(trainer.model))
    budgets = DynamicBatching(budgets=[(0, 1024)], safest_depth=layers, longest=workload.seq, floor_tokens=0)
    builder = builder_for(
        workload=workload.model_copy(update={"script": facts}),
        candidate=candidate,
        device=args.device.type,
        layers=layers,
        dynamic_batching=budgets if "batching" in knobs else None,
        fallbacks=fallbacks,
    )
    change_tuned_trainer(builder, None, trainer)
    return trainer


def weights_of(trainer):
    """Those of the model, and of any head in its losses."""
    import torch

    losses = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
    weights = torch.nn.ModuleList([trainer.model, *losses]).parameters()
    return torch.cat([weight.detach().cpu().flatten() for weight in weights]).numpy()


def hungry(device="cpu", caches=False, **fields):
    """In-batch negatives, on a batch whose activations are over `CAP_BYTES`."""
    from sentence_transformers.sentence_transformer import losses

    model = encoder(device=device, **HUNGRY)
    loss = losses.MultipleNegativesRankingLoss(model)
    if caches:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=LARGE_BATCH)
    data = table(4 * LARGE_BATCH, anchor=32, positive=256)
    return build(model, loss, data, per_device_train_batch_size=LARGE_BATCH, **fields)


def _under_the_cap(device, **fields):
    """Cap this process, and return the cap and the hungry script."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # On a CPU, its threads' stacks would count.
    hungry(device, max_steps=1).train()  # Nor are the library's imports training's memory.
    return capped.Cap(CAP_BYTES[device], device), hungry(device, **fields)


def train_untuned(device, **fields):
    """Return whether the script runs out of memory, and its weights before and after a run with no cap."""
    import torch

    _, trainer = _under_the_cap(device, **fields)
    try:
        trainer.train()
        ran_out = False
    except RuntimeError as error:
        ran_out = "memory" in str(error)
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)
    trainer = hungry(device, **fields)
    start = weights_of(trainer)
    trainer.train()
    return ran_out, start, weights_of(trainer)


def train_tuned(device, tuning, **fields):
    import autofit

    cap, trainer = _under_the_cap(device, **fields)
    with contextlib.redirect_stderr(io.StringIO()):
        result = autofit.tune_trainer(trainer, **tuning)
    cap.reset_peak()
    trainer.train()
    report = {"knobs": result.best.knobs, "environment": result.environment.model_dump()}
    report |= {"confirmed_mib": round(result.best.peak_bytes / MIB), "trained_mib": round(cap.peak() / MIB)}
    return report | {"steps": trainer.state.global_step, "recovered": capped.has_recovered(trainer)}, weights_of(
        trainer
    )


def rescue(device, elsewhere, tuning, **fields):
    """Run the hungry script under the cap, as it is and with the one line, which gets the keywords in `tuning`."""
    ran_out, start, expected = elsewhere(train_untuned, device, **fields)
    report, weights = elsewhere(train_tuned, device, tuning, **fields)
    apart = float(np.linalg.norm(weights - expected) / np.linalg.norm(expected - start))
    is_rescued = ran_out and not report["recovered"] and apart < 1e-3
    return report | {"cap_mib": CAP_BYTES[device] // MIB, "weights_difference": apart, "rescued": bool(is_rescued)}


def is_installed():
    return importlib.util.find_spec("sentence_transformers") is not None
