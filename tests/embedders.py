"""Scripts for sentence-transformers on a tiny random BERT, and giving one a winner without a search."""

import contextlib
import functools
import io
import random
import tempfile
import warnings

import capped
import numpy as np
import tiny

MIB = 2**20
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HUNGRY = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
"""With `LARGE_BATCH` and texts of up to 256 words, its activations take over 100 MiB."""
LARGE_BATCH = 16
CAP_BYTES = 70 * MIB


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


def train(memory_bytes, device="cpu", out=None, tuning=None, **fields):
    """Run the hungry script under a cap, in a process of its own. With `out`, it has the one line."""
    import autofit

    with contextlib.redirect_stderr(io.StringIO()):
        hungry(device, max_steps=1).train()  # The library's imports and the tokenizer's threads are not training's.
    cap = capped.Cap(memory_bytes, device)
    trainer = hungry(device, **fields)
    report = {"start": weights_of(trainer), "ran_out": False}
    if out:
        with contextlib.redirect_stderr(io.StringIO()):
            result = autofit.tune_trainer(trainer, out=out, **tuning or {})
        report |= {"knobs": result.best.knobs, "environment": result.environment.model_dump()}
        report["confirmed_mib"] = round(result.best.peak_bytes / MIB)
    cap.reset_peak()
    try:
        trainer.train()
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or "memory" in str(error)):
            raise
        return report | {"ran_out": True}
    report |= {"ran_out": capped.has_recovered(trainer), "trained_mib": round(cap.peak() / MIB)}
    return report | {"steps": trainer.state.global_step, "weights": weights_of(trainer)}


def rescue(device, elsewhere, out, tuning=None, **fields):
    """Run the script with no cap, under the cap, and under it with the one line. Return what became of the last."""
    cap_bytes = CAP_BYTES if device == "cpu" else CAP_BYTES + 64 * MIB  # For cuBLAS's workspaces.
    original = elsewhere(train, 4096 * MIB, device, **fields)
    as_it_is = elsewhere(train, cap_bytes, device, **fields)
    tuned = elsewhere(train, cap_bytes, device, out, tuning, **fields)
    moved = np.linalg.norm(original["weights"] - tuned.pop("start"))
    apart = float(np.linalg.norm(tuned.pop("weights", np.inf) - original["weights"]) / moved)
    is_rescued = as_it_is["ran_out"] and not tuned["ran_out"] and apart < 1e-3
    return tuned | {"cap_mib": cap_bytes // MIB, "weights_difference": apart, "rescued": bool(is_rescued)}
