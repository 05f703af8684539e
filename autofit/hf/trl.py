"""Reaching into TRL's trainers: the reference's pass, the fused head and the metrics. TRL need not be installed."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from autofit.hf.origin import library_of


def can_precompute_reference(trainer: Any) -> bool:
    """Return whether a built DPOTrainer's reference could still run once, before training."""
    if trainer.precompute_ref_logps or trainer._is_vision_dataset or trainer.args.sync_ref_model:
        return False
    evaluation = trainer.eval_dataset
    evaluation_sets = evaluation.values() if isinstance(evaluation, dict) else [evaluation]
    # TRL caches the result under a table's fingerprint, which a stream lacks.
    return all(hasattr(rows, "_fingerprint") for rows in (trainer.train_dataset, *filter(None, evaluation_sets)))


def precompute_reference(trainer: Any, batch: int) -> None:
    """Do for a built DPOTrainer what its constructor does under `precompute_ref_log_probs`."""
    from trl.trainer.utils import hash_module

    trainer._precompute_model_hash = hash_module(trainer.ref_model or trainer.model)
    training = trainer._precompute_ref_logps(trainer.train_dataset, "train", batch)
    evaluation = trainer.eval_dataset
    if isinstance(evaluation, dict):
        evaluation = {name: trainer._precompute_ref_logps(rows, name, batch) for name, rows in evaluation.items()}
    elif evaluation is not None:
        evaluation = trainer._precompute_ref_logps(evaluation, "eval", batch)
    trainer.train_dataset = training
    trainer.eval_dataset = evaluation
    trainer.precompute_ref_logps = True
    trainer.args.precompute_ref_log_probs = True
    trainer.args.precompute_ref_batch_size = batch


@contextlib.contextmanager
def precomputing_skipped(trainer_class: type) -> Iterator[None]:
    """A trainer that is built inside this block neither hashes nor runs its reference, whatever its arguments say."""

    def unchanged(trainer: Any, rows: Any, *_: Any) -> Any:
        return rows

    with (
        mock.patch.object(trainer_class, "_precompute_ref_logps", unchanged, create=True),
        mock.patch("trl.trainer.dpo_trainer.hash_module"),
    ):
        yield


@functools.cache
def taking_tokenized_pairs(trainer_class: Any) -> Any:
    """Return a trainer class that leaves rows that are tokens already as they are. Only DPOTrainer needs telling."""
    if trainer_class.__name__ != "DPOTrainer":
        return trainer_class

    def prepare_dataset(trainer: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if "chosen_ids" in next(iter(dataset)):
            return dataset
        return trainer_class._prepare_dataset(trainer, dataset, *args, **kwargs)

    return type(trainer_class.__name__, (trainer_class,), {"_prepare_dataset": prepare_dataset})


def fused_head_replaced(add_head: Callable[..., None]) -> contextlib.AbstractContextManager[object]:
    """A DPOTrainer that is built inside this block calls `add_head` on its models, in place of adding TRL's head."""
    return mock.patch("trl.trainer.dpo_trainer.add_fused_lm_head", add_head, create=True)


@contextlib.contextmanager
def metrics_logged_as_one_batch(
    trainer: Any, mode: str, weight_of: Callable[[Any], int]
) -> Iterator[Callable[[Any], None]]:
    """Replace what TRL logs for the passes inside this block by its weighted mean. `mode` is "train" or "eval".

    Yields a function to call with each pass's batch. For a trainer that is not TRL's, it does nothing.
    """
    if not any(library_of(kind) == "trl" for kind in type(trainer).__mro__):
        yield lambda batch: None
        return
    logged: dict[str, list[float]] = trainer._metrics[mode]
    earlier = {name: len(values) for name, values in logged.items()}
    weights: list[int] = []

    yield lambda batch: weights.append(weight_of(batch))

    if sum(weights) == 0:
        return
    for name, values in logged.items():
        start = earlier.get(name, 0)
        if name != "num_tokens" and len(values) - start == len(weights):
            values[start:] = [statistics.fmean(values[start:], weights)]
