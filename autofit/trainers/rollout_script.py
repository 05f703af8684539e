"""A user's GRPOTrainer or RLOOTrainer, as it travels to a worker: with its reward models, and no reward function."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from autofit.data.examples.shapes import IGNORED
from autofit.errors import BadInput
from autofit.hf import rollouts as trl
from autofit.spec.knobs import Choices
from autofit.spec.settings import Settings
from autofit.step.regrouping import pad_token_of
from autofit.step.rollouts.making import reward_models_of
from autofit.step.rollouts.mixin import ROLLOUT_STATE
from autofit.trainers.random_rows import PadToLongest
from autofit.trainers.script import BuiltScript, Placeholders

_REWARD_MODEL = "reward_model_"
_FOLLOWING_THE_TRAINER = ("effective_batch", "target_seq", "data", "eval_data")
_NO_IMAGES = "{} has images, and autofit measures {} on text alone. Leave out autofit.tune_trainer."
_SHORTEST_SHARE = 0.25
"""Made-up completions have from this share of the limit to all of it."""


@dataclasses.dataclass(kw_only=True)
class RolloutScript(BuiltScript):
    @classmethod
    def parts_of(cls, trainer: Trainer) -> dict[str, Any]:
        parts = {name: part for name, part in super().parts_of(trainer).items() if name not in ROLLOUT_STATE}
        models = {f"{_REWARD_MODEL}{number}": model for number, model in enumerate(reward_models_of(trainer))}
        return trl.attributes_for_trials(parts) | models | {"data_collator": PadToLongest(pad_token_of(trainer))}

    @property
    def columns(self) -> None:
        return None

    @property
    def generates_itself(self) -> bool:
        return not (self.args.use_vllm or trl.has_rollout_func(self.trainer))

    @property
    def workload_fields(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "target_seq": trl.longest_completion(trainer),
            "num_generations": trainer.num_generations,
            "num_iterations": trainer.num_iterations,
        }

    def refuse_unbuildable(self) -> None:
        super().refuse_unbuildable()
        if reason := self._why_unmeasurable():
            raise BadInput(reason)

    def _why_unmeasurable(self) -> str | None:
        trainer = self.trainer
        name = self.kind.trainer_class
        if not trl.scores_in_a_fused_head(trainer):
            return f"This TRL's {name} holds whole logits, which autofit does not measure. Use `pip install -U trl`."
        if trl.longest_completion(trainer) is None:
            return "With max_completion_length=None, no completion is the longest. Set it to a number."
        if self.parallel == "fsdp":
            return f"{name} is not measured under FSDP, where ranks must make the same passes. Use DDP."
        if getattr(trainer, "environment_factories", None):
            return (
                "An environment_factory adds to each prompt as it resets, and trials never call it, so they cannot "
                "know the longest. Put that text in the prompts and pass tools=, or leave out autofit.tune_trainer."
            )
        if self.args.use_transformers_continuous_batching:
            return "use_transformers_continuous_batching sizes its own cache, which is not measured. Turn it off."
        if trl.samples_from_candidates(trainer):
            return (
                "Under vLLM, top_k, top_p and min_p make the head score each token's candidates, which is not "
                "measured. Leave them out, or set vllm_importance_sampling_correction=False."
            )
        if method := trl.overridden_rollout_method(trainer):
            return (
                f"{type(trainer).__name__}.{method} makes its own rollouts, and trials replay TRL's in their place. "
                "Move that code to a reward function or to rollout_func, or leave out autofit.tune_trainer."
            )
        return None

    def refuse_keywords(self, settings: Settings, listed: Choices) -> None:
        """Trials would measure the split that was named, and the run would keep its own."""
        own_split = {
            "micro_batch": self.args.per_device_train_batch_size,
            "accumulation": self.args.gradient_accumulation_steps,
        }
        for key, own in own_split.items():
            if listed.get(key, (own,)) != (own,) and (code := self.users_code()):
                raise BadInput(
                    f"With {code}, {self.kind.trainer_class}'s micro-batches stay whole, so tuning takes no {key}. "
                    "Leave it out, and set per_device_train_batch_size."
                )

    def rows_for_trials(self, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
        for key in _FOLLOWING_THE_TRAINER:
            if key in settings.model_fields_set:
                kind = self.kind
                raise BadInput(f"Tuning keeps what {kind.trainer_class} generates, so it takes no {key}. Leave it out.")
        return {name: self._rollouts_of(name, rows) for name, rows in given.items() if rows is not None}

    def _rollouts_of(self, name: str, prompts: Any) -> Any:
        if isinstance(prompts, Mapping):
            return {key: self._rollouts_of(name, each) for key, each in prompts.items()}
        rollouts_class = _RolloutsOfTable if hasattr(prompts, "__len__") else _Rollouts
        return rollouts_class(self.trainer, name, prompts)

    @property
    def has_rows_in_steps(self) -> bool:
        return True

    def notes(self) -> list[str]:
        trainer = self.trainer
        notes = [
            "Trials replay made-up completions of up to the longest length, and call no reward function or tool. "
            "Speeds and times are for scoring and training alone, with no group tied."
        ]
        if trl.has_rollout_func(trainer):
            notes.append("Trials leave out rollout_func. Its own memory is not counted, nor what it adds to a prompt.")
        if self.args.use_vllm and self.args.vllm_mode == "server":
            notes.append("Trials do not contact the vLLM server. autofit has never been run with vLLM.")
        elif self.args.use_vllm:
            notes.append(
                "vLLM keeps its share of the card, and the rest is tuned. autofit has never been run with vLLM."
            )
        return notes

    def datasets_in_reach(self) -> dict[str, Any]:
        return super().datasets_in_reach() if self.users_code() else {}

    def new_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: list[TrainerCallback], placeholders: Placeholders
    ) -> Trainer:
        trainer = super().new_trainer(model, args, callbacks, placeholders)
        trainer.reward_funcs = [part for name, part in self.parts.items() if name.startswith(_REWARD_MODEL)]
        return trainer


class _Rollouts:
    """The rows of a run on these prompts, in the order of its steps, with completions of random tokens."""

    def __init__(self, trainer: Any, name: str, prompts: Iterable[Mapping[str, Any]]) -> None:
        self._trainer = trainer
        self._name = name
        self._prompts: Any = prompts

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        trainer = self._trainer
        generator = np.random.default_rng(0)
        examples = iter(self._prompts)
        count = trainer.args.generation_batch_size // trainer.num_generations
        while some := list(itertools.islice(examples, count)):
            rows = [row for prompt in self._tokenized(some) for row in self._group_of(prompt, generator)]
            yield from (rows[place] for place in self._order_of(len(rows), generator))

    def _tokenized(self, examples: list[Mapping[str, Any]]) -> list[list[int]]:
        if "prompt" not in examples[0]:
            raise BadInput(f"{self._name} has no column named prompt.")
        has_images = any(example.get("image") is not None or example.get("images") for example in examples)
        ids = None if has_images else trl.tokenized_prompts(self._trainer, [each["prompt"] for each in examples])
        if ids is None:
            raise BadInput(_NO_IMAGES.format(self._name, type(self._trainer).__name__))
        return ids

    def _group_of(self, prompt: list[int], generator: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
        """Yield the rows of one prompt. The first has the longest completion that there can be."""
        trainer = self._trainer
        longest = trl.longest_completion(trainer) or 1
        vocabulary = trainer.model.config.get_text_config().vocab_size
        others = generator.integers(math.ceil(_SHORTEST_SHARE * longest), longest + 1, trainer.num_generations - 1)
        prompt_ids = np.array(prompt, dtype=np.int64)
        for length in (longest, *others):
            # The upper half of the vocabulary, less its end: special tokens sit at either edge.
            ids = np.concatenate([prompt_ids, generator.integers(vocabulary // 2, vocabulary * 7 // 8, length)])
            labels = ids.copy()
            labels[: len(prompt)] = IGNORED
            yield {"input_ids": ids, "labels": labels}

    def _order_of(self, count: int, generator: np.random.Generator) -> list[int]:
        """Each rank shuffles its own part of a generation, and the ranks take micro-batches in turn."""
        args = self._trainer.args
        if count < args.generation_batch_size:
            return list(range(count))
        by_rank = generator.permuted(np.arange(count).reshape(args.world_size, -1), axis=1)
        in_turns = by_rank.reshape(args.world_size, -1, args.per_device_train_batch_size).swapaxes(0, 1)
        return list(in_turns.flatten().tolist())


class _RolloutsOfTable(_Rollouts):
    def __len__(self) -> int:
        return int(len(self._prompts) * self._trainer.num_generations)
