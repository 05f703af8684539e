"""Reaching into TRL's trainers: the reference's pass, the fused head and the metrics. TRL need not be installed."""

import contextlib
import functools
import statistics
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from autofit.hf.origin import library_of, trl_class_names

_GATHERING_ONLY_METRICS = {
    "SFTTrainer": "trl.trainer.sft_trainer",
    "DPOTrainer": "trl.trainer.dpo_trainer",
    "RewardTrainer": "trl.trainer.reward_trainer",
}
"""The trainers whose losses gather nothing but metrics, and their modules. KTOTrainer's loss uses what it gathers."""
_TOKEN_COUNT = "num_tokens"
"""The one metric that is a running total. The others get a value for each call of the loss."""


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


def fused_scoring_wrapped(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """Inside this block, TRL's fused head calls `wrapper(score, hidden, labels)` in place of `score(hidden, labels)`.

    Both take a line for each token, and return a tuple of such tensors, with None for any that was not asked for.
    """
    utils: Any = sys.modules.get("trl.trainer.utils")
    if not hasattr(utils, "_ChunkedLogProbFunction"):
        return contextlib.nullcontext()
    function = utils._ChunkedLogProbFunction

    def apply(hidden: Any, weight: Any, bias: Any, labels: Any, *options: Any) -> Any:
        def score(hidden: Any, labels: Any) -> Any:
            return function.apply(hidden, weight, bias, labels, *options)

        has_more_for_each_token = any(getattr(option, "ndim", 0) for option in options)
        return score(hidden, labels) if has_more_for_each_token else wrapper(score, hidden, labels)

    return mock.patch.object(utils, "_ChunkedLogProbFunction", types.SimpleNamespace(apply=apply))


def reconnect_fused_head(model: Any) -> None:
    """Let `fused_scoring_wrapped` reach an unpickled model, whose fused forward came with a copy of TRL's globals."""
    utils: Any = sys.modules.get("trl.trainer.utils")
    for module in model.modules():
        names = getattr(vars(module).get("forward"), "__globals__", {})
        if "_ChunkedLogProbFunction" in names and names is not vars(utils):
            names["_ChunkedLogProbFunction"] = types.SimpleNamespace(
                apply=lambda *arguments: utils._ChunkedLogProbFunction.apply(*arguments)
            )


@contextlib.contextmanager
def metrics_logged_as_one_batch(
    trainer: Any, mode: str, weight_of: Callable[[Any], int]
) -> Iterator[Callable[[Any], None]]:
    """Replace what TRL logs for the passes inside this block by one value for them all. `mode` is "train" or "eval".

    Yields a function to call with each pass's batch. `weight_of` weighs a pass in the metrics that are no mean over
    tokens. For a trainer that is not TRL's, it does nothing.
    """
    is_trls = any(library_of(kind) == "trl" for kind in type(trainer).__mro__)
    if not (is_trls and hasattr(trainer, "_metrics")):
        yield lambda batch: None
        return
    logged: dict[str, list[float]] = trainer._metrics[mode]
    earlier = _value_counts(logged)
    passes: list[tuple[int, dict[str, int]]] = []

    yield lambda batch: passes.append((weight_of(batch), _tokens_in_means(trainer, batch)))

    for name, values in _logged_since(earlier, logged).items():
        if len(values) == len(passes):
            weights = [tokens.get(name, weight) for weight, tokens in passes]
            merged = _merged(name, values, weights)
            is_over_tokens = name in passes[0][1]
            count = sum(weights) if is_over_tokens else sum(map(_count_of, values))
            logged[name][-len(values) :] = [_mean_over(count, merged)]


@contextlib.contextmanager
def token_metrics_logged_apart(trainer: Any, rows: Sequence[tuple[int, int]], batch_count: int) -> Iterator[None]:
    """Have SFTTrainer log its means over labels for each micro-batch, although the passes in this block mix those.

    `rows` has each row's micro-batch and its number of labels, in the order in which the passes take them.
    """
    import torch

    scored = []

    def keep_scores(_model: Any, _inputs: Any, outputs: Any) -> None:
        if getattr(outputs, "label_mask", None) is not None:
            scores = torch.stack([outputs.entropy.detach().float(), outputs.is_top1.float()])
            scored.append(scores[:, outputs.label_mask.bool()].cpu())

    logged: dict[str, list[float]] = trainer._metrics["train"]
    earlier = _value_counts(logged)
    with trainer.model.register_forward_hook(keep_scores):
        yield
    sources, label_counts = torch.tensor(rows).T
    source_of_label = sources.repeat_interleave(label_counts)
    if not scored or sum(scores.shape[1] for scores in scored) != len(source_of_label):
        return  # Virtual tokens, say, let a row's first label count too.
    for name, scores in zip(("entropy", "mean_token_accuracy"), torch.cat(scored, dim=1), strict=True):
        by_batch = [scores[source_of_label == source] for source in range(batch_count)]
        means = [_mean_over(len(own), own.sum().item() / max(len(own), 1)) for own in by_batch]
        logged[name][earlier.get(name, 0) :] = means


class MetricsSoFar:
    """What a TRL trainer has noted for its next log, so that what a failed attempt adds can be taken back."""

    def __init__(self, trainer: Any, mode: str) -> None:
        self._trainer = trainer
        is_trls = any(library_of(kind) == "trl" for kind in type(trainer).__mro__) and hasattr(trainer, "_metrics")
        self._logged: dict[str, list[float]] = trainer._metrics[mode] if is_trls else {}
        self._counts = _value_counts(self._logged)
        self._token_count = list(self._logged.get(_TOKEN_COUNT, ()))
        self._tokens = getattr(trainer, "_total_train_tokens", None)

    def restore(self) -> None:
        for name in list(self._logged):
            if name in self._counts:
                del self._logged[name][self._counts[name] :]
            else:
                del self._logged[name]
        if self._token_count:
            self._logged[_TOKEN_COUNT] = list(self._token_count)
        if self._tokens is not None:
            self._trainer._total_train_tokens = self._tokens


class DeferredGathers:
    """Has TRL gather a step's metrics from the ranks once, so that ranks need not run the same number of passes.

    Gathers in the user's code, and in TRL's other trainers, stay collectives: a gradient may depend on them.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        names = _GATHERING_ONLY_METRICS.keys() & trl_class_names(type(trainer))
        self._modules = {_GATHERING_ONLY_METRICS[name] for name in names}
        self._is_needed = bool(names) and trainer.accelerator.num_processes > 1
        self._before_step: tuple[dict[str, int], int] | None = None
        """How many values each metric had before the step's first pass, and the count of tokens."""

    @contextlib.contextmanager
    def running(self, batch: Any) -> Iterator[None]:
        """Keep TRL's gathers within this rank while `training_step` runs on `batch`."""
        if not self._is_needed:
            yield
            return
        accelerator = self._trainer.accelerator
        logged = self._trainer._metrics["train"]
        self._before_step = self._before_step or self._progress()
        earlier = _value_counts(logged)
        tokens = _tokens_in_means(self._trainer, batch)
        sequences = len(batch["input_ids"]) if "input_ids" in batch else 1  # Ranks may run unlike numbers of rows.
        with (
            mock.patch.object(accelerator, "gather", self._kept_local(accelerator.gather)),
            mock.patch.object(accelerator, "gather_for_metrics", self._kept_local(accelerator.gather_for_metrics)),
        ):
            yield
        for name, values in _logged_since(earlier, logged).items():
            logged[name][-len(values) :] = [_mean_over(tokens.get(name, sequences), value) for value in values]

    def finish(self) -> None:
        """Replace this rank's values for the step by those over all ranks. Every rank calls this once a step."""
        if not self._is_needed:
            return
        from accelerate.utils import gather_object

        trainer = self._trainer
        logged = trainer._metrics["train"]
        earlier, tokens_before = self._before_step or self._progress()
        self._before_step = None
        ranks = gather_object([(_logged_since(earlier, logged), trainer._total_train_tokens - tokens_before)])

        trainer._total_train_tokens = tokens_before + sum(tokens for _, tokens in ranks)
        logged[_TOKEN_COUNT] = [trainer._total_train_tokens]
        for name in dict.fromkeys(name for metrics, _ in ranks for name in metrics):
            by_rank = [metrics[name] for metrics, _ in ranks if name in metrics]
            logged[name][earlier.get(name, 0) :] = _over_ranks(name, by_rank)

    def _progress(self) -> tuple[dict[str, int], int]:
        return _value_counts(self._trainer._metrics["train"]), self._trainer._total_train_tokens

    def _kept_local(self, gather: Callable[..., Any]) -> Callable[..., Any]:
        def gather_unless_for_trl(values: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__")
            return values if caller in self._modules else gather(values, *args, **kwargs)

        return gather_unless_for_trl


class _CountedMean(float):
    """A logged mean that knows how many tokens or sequences it is over, to be merged with another rank's."""

    count: int


def _mean_over(count: int, value: float) -> _CountedMean:
    mean = _CountedMean(value)
    mean.count = count
    return mean


def _count_of(value: float) -> int:
    return getattr(value, "count", 1)


def _tokens_in_means(trainer: Any, batch: Any) -> dict[str, int]:
    """Map each metric that is a mean over some of the batch's tokens to the number of those."""
    classes = trl_class_names(type(trainer))
    if "DPOTrainer" in classes and "completion_mask" in batch:
        chosen, rejected = (int(half.sum()) for half in batch["completion_mask"][:, 1:].tensor_split(2))
        by_side = {"logits/chosen": chosen, "logits/rejected": rejected}
        return by_side | {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
    if "SFTTrainer" in classes and "labels" in batch:
        labels = int(batch["labels"][..., 1:].ge(0).sum())
        return {"entropy": labels, "mean_token_accuracy": labels}
    return {}


def _value_counts(logged: dict[str, list[float]]) -> dict[str, int]:
    return {name: len(values) for name, values in logged.items()}


def _logged_since(earlier: dict[str, int], logged: dict[str, list[float]]) -> dict[str, list[float]]:
    new = {name: values[earlier.get(name, 0) :] for name, values in logged.items() if name != _TOKEN_COUNT}
    return {name: values for name, values in new.items() if values}


def _over_ranks(name: str, by_rank: list[list[float]]) -> list[float]:
    """Merge the ranks' values for each micro-batch, or all in one if the ranks do not have equally many."""
    if len({len(values) for values in by_rank}) == 1:
        groups = [list(values) for values in zip(*by_rank, strict=True)]
    else:
        groups = [[value for values in by_rank for value in values]]
    return [_merged(name, values, list(map(_count_of, values))) for values in groups]


def _merged(name: str, values: Sequence[float], weights: Sequence[int]) -> float:
    """Return a metric's value for a whole batch, from those for its parts."""
    if name == "min_reward":
        return min(values)
    if name == "max_reward":
        return max(values)
    return statistics.fmean(values, weights if any(weights) else None)
