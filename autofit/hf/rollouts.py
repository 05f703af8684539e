"""Reaching into TRL's GRPOTrainer and RLOOTrainer, which generate, score and buffer their own micro-batches.

A *micro-batch* here is TRL's: prompts padded on the left, completions padded on the right, and their advantages.
"""

import collections
import contextlib
import copy
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autofit.hf.origin import is_library_code, trl_class_names

if TYPE_CHECKING:
    from torch import Tensor

MicroBatch = dict[str, Any]
Scores = tuple["Tensor", "Tensor"]
"""The log-probability and the entropy of each token of some completions."""

_MODULES = {"GRPOTrainer": "trl.trainer.grpo_trainer", "RLOOTrainer": "trl.trainer.rloo_trainer"}
_SCORE = "_get_per_token_logps_and_entropies"
_ROLLOUT_METHODS = (
    *("_prepare_inputs", "_generate_and_score_completions", "_generate", "_generate_single_turn", _SCORE),
    *("_tool_call_loop", "get_train_dataloader"),
)
_OUTSIDE_TRIALS = (
    *("reward_funcs", "reward_processing_classes", "rollout_func", "tools", "_standalone_tools"),
    *("_sync_tool_dicts", "_async_tool_dicts", "async_loop", "async_loop_thread", "async_loop_ready_event"),
    *("vllm_generation", "commit_scheduler", "_logs", "_buffered_inputs"),
)
"""What calls the user's services or a server, or holds what they returned. No worker gets it."""


def _name_of(trainer: Any) -> str | None:
    return next((name for name in trl_class_names(type(trainer)) if name in _MODULES), None)


def _is_rloo(trainer: Any) -> bool:
    return _name_of(trainer) == "RLOOTrainer"


@contextlib.contextmanager
def _replaced(trainer: Any, **methods: Any) -> Iterator[None]:
    before = {name: vars(trainer)[name] for name in methods if name in vars(trainer)}
    vars(trainer).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(trainer)[name]
        vars(trainer).update(before)


# What a trainer is like


def scores_in_a_fused_head(trainer: Any) -> bool:
    return hasattr(sys.modules[_MODULES[str(_name_of(trainer))]], "add_fused_lm_head")


def has_router_loss(trainer: Any) -> bool:
    """Return whether it is one of these trainers, and its loss has a term for a whole micro-batch's routing."""
    return _name_of(trainer) is not None and bool(trainer.aux_loss_enabled)


def overridden_rollout_method(trainer: Any) -> str | None:
    """Name a method that makes the micro-batches, and that the user has replaced."""
    owners = [vars(trainer), *map(vars, type(trainer).__mro__)]
    for name in _ROLLOUT_METHODS:
        if not all(is_library_code(owner.get(name)) for owner in owners):
            return name
    return None


def has_wrapped_loss(trainer: Any) -> bool:
    """Return whether the user has set a loss on the trainer itself. It is quick enough to ask in every step."""
    return not all(is_library_code(vars(trainer).get(name)) for name in ("compute_loss", "_compute_loss"))


def learns_from_ties(trainer: Any) -> bool:
    """Return whether a completion with no advantage has a gradient. RLOO has its KL penalty in the reward."""
    return not _is_rloo(trainer) and (trainer.beta != 0 or trainer._entropy_bonus_enabled)


def samples_from_candidates(trainer: Any) -> bool:
    """Return whether vLLM hands back each token's candidates, over which the head then normalizes."""
    return not _is_rloo(trainer) and trainer.use_vllm and bool(trainer.vllm_generation.return_sampling_mask)


def longest_completion(trainer: Any) -> int | None:
    """Return the most tokens in a completion. `generation_kwargs` has the last word."""
    given = trainer.args.generation_kwargs or {}
    return given.get("max_tokens" if trainer.use_vllm else "max_new_tokens", trainer.max_completion_length)


def calls_tools(trainer: Any) -> bool:
    return bool(getattr(trainer, "tools", None))


def has_rollout_func(trainer: Any) -> bool:
    return getattr(trainer, "rollout_func", None) is not None


def tokenized_prompts(trainer: Any, prompts: list[Any]) -> list[list[int]] | None:
    """Return the prompts as the trainer tokenizes them, or None if they hold images. No tool is called."""
    ids, images = trainer._tokenize_prompts(prompts)
    return None if images else ids


def attributes_for_trials(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a trainer's attributes that a worker may have."""
    kept = dict(attributes) | {name: None for name in _OUTSIDE_TRIALS if name in attributes}
    if attributes.get("tools"):
        kept["tools"] = ["a tool"]  # Only that there are some.
    return kept


def keep_columns(trainer: Any, columns: Sequence[str]) -> None:
    """Have `remove_unused_columns` keep these, in place of the prompt."""
    trainer._signature_columns = list(columns)


# Making a step's micro-batches


def micro_batches_of(trainer: Any, loaded: Sequence[Any]) -> list[MicroBatch]:
    """Return the micro-batches for all of a step's loaded batches. TRL generates whenever its buffer runs out."""
    micro_batches: list[MicroBatch] = []
    try:
        for batch in loaded:
            micro_batches.append(trainer._prepare_inputs(batch))
            trainer._step += 1
    finally:
        trainer._step -= len(micro_batches)
    return micro_batches


def micro_batches_so_far(trainer: Any) -> int:
    return int(trainer._step)


def generate(trainer: Any, prompts: list[list[int]]) -> list[list[int]]:
    """Have the trainer's own model complete these prompts."""
    generated = type(trainer)._generate_single_turn(trainer, prompts, None, trainer.num_generations)
    return list(generated if _is_rloo(trainer) else generated[0])


def generation_replaced(
    trainer: Any, replacement: Callable[[list[list[int]]], list[list[int]]]
) -> contextlib.AbstractContextManager[None]:
    """Inside this block, `replacement` completes the prompts of text. What vLLM generates is left alone."""

    def single_turn(prompts: list[list[int]], images: Any, num_generations: int) -> Any:
        if trainer.use_vllm or images is not None:
            return type(trainer)._generate_single_turn(trainer, prompts, images, num_generations)
        completions = replacement(prompts)
        return completions if _is_rloo(trainer) else (completions, None, None)

    return _replaced(trainer, _generate_single_turn=single_turn)


def score(trainer: Any, model: Any, ids: "Tensor", mask: "Tensor", width: int, has_entropy: bool) -> Scores:
    """Score the last `width` columns in one pass. Without `has_entropy`, the second result only has the shape."""
    logps, entropies, _ = getattr(type(trainer), _SCORE)(trainer, model, ids, mask, width, compute_entropy=has_entropy)
    return logps, entropies if has_entropy else logps


def scoring_replaced(trainer: Any, replacement: Callable[..., Scores]) -> contextlib.AbstractContextManager[None]:
    """Inside this block, `replacement` scores plain rows of text. It takes the arguments of `score` but the trainer."""

    def scores(model: Any, ids: Any, mask: Any, width: int, batch_size: int | None = None, **options: Any) -> Any:
        has_more = options.get("images") is not None or options.get("sampling_mask") is not None
        if has_more or options.get("compute_aux_loss"):
            return getattr(type(trainer), _SCORE)(trainer, model, ids, mask, width, batch_size, **options)
        has_entropy = bool(options.get("compute_entropy"))
        logps, entropies = replacement(model, ids, mask, width, has_entropy)
        return logps, entropies if has_entropy else None, None

    return _replaced(trainer, **{_SCORE: scores})


def recorded_scores(
    trainer: Any, mask: "Tensor", scores_of: Callable[[Any], "Tensor"], is_off_policy: bool
) -> dict[str, "Tensor"]:
    """Return what a trainer adds to its completions before it trains on them. `scores_of` runs a model on them."""
    reference = scores_of(trainer.ref_model or trainer.model) if trainer.beta != 0 else None
    if _is_rloo(trainer):
        return {"old_logps": (scores_of(trainer.model) * mask).sum(1)}
    recorded = {} if reference is None else {"ref_per_token_logps": reference}
    corrects_for_vllm = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    if is_off_policy or corrects_for_vllm:
        recorded["old_per_token_logps"] = scores_of(trainer.model)
    if corrects_for_vllm:
        recorded["sampling_per_token_logps"] = recorded["old_per_token_logps"]
    return recorded


# Training on them


def score_labels(model: Any, batch: Mapping[str, Any]) -> Scores:
    """Score each labelled token of a batch of input_ids, attention_mask and labels, in the order of the rows."""
    labels = batch["labels"]
    outputs = model(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels, fused_lm_head=True
    )
    is_labelled = labels[:, 1:] >= 0
    return outputs.log_probs[is_labelled], outputs.entropy[is_labelled]


class SilentLoss:
    """The trainer's own loss on given scores. It logs nothing, changes nothing and calls no other rank."""

    def __init__(self, trainer: Any) -> None:
        self._copy = copy.copy(trainer)
        self._copy._metrics = {"train": collections.defaultdict(list)}
        self._copy.accelerator = types.SimpleNamespace(
            gather=lambda tensor: tensor,
            reduce=lambda tensor, reduction: tensor,
            device=trainer.accelerator.device,
            num_processes=trainer.accelerator.num_processes,
            sync_gradients=False,
        )
        self._divisor = 1 if trainer.loss_is_scaled_for_ga else trainer.current_gradient_accumulation_steps

    def __call__(self, micro_batch: MicroBatch, scores: Scores) -> "Tensor":
        """Return what Trainer would call backward on."""
        with _scores_given(self._copy, scores):
            return self._copy._compute_loss(None, micro_batch) / self._divisor


def _scores_given(trainer: Any, scores: Scores) -> contextlib.AbstractContextManager[None]:
    return _replaced(trainer, **{_SCORE: lambda *_, **__: (*scores, None)})


@contextlib.contextmanager
def training_on(trainer: Any, micro_batch: MicroBatch, *, number: int, scores: Scores | None) -> Iterator[None]:
    """Inside this block, `training_step` takes this micro-batch as the run's `number`, however often it is tried.

    With `scores`, it does not run the model.
    """
    trainer._step = number
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(trainer, _prepare_inputs=lambda _: dict(micro_batch)))
        if scores is not None:
            stack.enter_context(_scores_given(trainer, scores))
        yield


def forget_entropy_of_step(trainer: Any) -> None:
    """Take back what a failed attempt at a step has added up for an adaptive entropy bonus."""
    if not _is_rloo(trainer):
        trainer._entropy_window_stats = None


def add_to_step_time(trainer: Any, seconds: float) -> None:
    """Count work that ran outside TRL's `training_step` in its `step_time`."""
    trainer._current_train_step_time += seconds
