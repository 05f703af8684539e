"""The GRPOTrainer that a search builds for `objective=grpo`, and what its measurement does not hold for."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments

from autofit.data.tokenizing.tokenizer import load_tokenizer
from autofit.errors import BadInput
from autofit.hf.grpo_reference import reference_given
from autofit.hf.rollouts import overridden_rollout_method
from autofit.records.trial import Trial
from autofit.trainers.builder import Callbacks
from autofit.trainers.rollouts import RolloutBuilder

_UNMEASURED_FIELDS = (
    *("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged", "cache_implementation"),
    "cast_lm_head_to_fp32",
)
_UNMEASURED_GENERATION = ("max_new_tokens", "max_length", "num_beams", "cache_implementation")
_UNMEASURED_PARTS = ("tools", "rollout_func", "environment_factory")
_TUNE = "Build your GRPOTrainer, and call autofit.tune_trainer."


class GrpoBuilder(RolloutBuilder):
    def measured_fields(self) -> dict[str, Any]:
        workload = self.workload
        return super().measured_fields() | {
            "beta": workload.beta or 0.0,
            "generation_batch_size": workload.generation_batch_size or workload.effective_batch,
            "per_device_eval_batch_size": workload.num_generations,  # TRL evaluates whole groups.
        }

    def arguments(self, **others: Any) -> TrainingArguments:
        if "steps_per_generation" in others:
            raise BadInput("steps_per_generation counts micro-batches. Search with generation_batch_size= instead.")
        _refuse_unmeasured(others)
        return super().arguments(**others)

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        with contextlib.ExitStack() as stack:
            if self.candidate.has_second_model(self.workload):
                stack.enter_context(reference_given(copy.deepcopy(model)))
            trainer = super().trainer(model, args, callbacks, weigh_labels=False, **others)
        # TRL copies adapters that an earlier trial has trained. A run's are new, so it turns them off instead.
        if "ref" in getattr(model, "peft_config", ()):
            model.delete_adapter("ref")
        return trainer

    def check_users_keywords(self, given: Mapping[str, Any]) -> None:
        if not given.get("reward_funcs"):
            raise BadInput(
                "GRPOTrainer learns from your rewards. Pass reward_funcs=, a function that takes `completions` and "
                "other keywords, and returns a number for each completion."
            )
        if given.get("train_dataset") is None:
            raise BadInput(
                "GRPOTrainer needs its prompts from the start. Pass train_dataset=, with a column named prompt and "
                "those that your reward functions read."
            )
        _refuse_other_parts(given)

    def data_keywords(self, config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("processing_class") is not None:
            return {}
        return {"processing_class": load_tokenizer(self.workload)}

    # `result.apply`

    def refuse_unmeasured_fields(self, args: TrainingArguments) -> None:
        super().refuse_unmeasured_fields(args)
        _refuse_unmeasured(vars(args))

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        _refuse_other_parts(vars(trainer) | {"environment_factory": getattr(trainer, "environment_factories", None)})
        if method := overridden_rollout_method(trainer):
            raise BadInput(f"{type(trainer).__name__}.{method} makes its own rollouts, and the trials had TRL's.")

        args: Any = trainer.args
        measured = self.measured_fields()
        # TRL has worked out from these how many micro-batches a generation serves, and whether it needs a reference.
        if args.per_device_train_batch_size * args.gradient_accumulation_steps != self.workload.process_batch:
            raise BadInput(
                f"This run measured a batch of {self.workload.effective_batch}. Build the trainer with "
                f"per_device_train_batch_size={self.candidate.micro_batch} and "
                f"gradient_accumulation_steps={self.candidate.accumulation}, or another split of it."
            )
        if args.generation_batch_size != measured["generation_batch_size"]:
            raise _built_otherwise("generation_batch_size", args, measured)
        if args.beta and not measured["beta"]:
            raise _built_otherwise("beta", args, measured)

    def give_settings(self, trainer: Trainer, trial: Trial) -> None:
        """Leave the user their own penalty, and an evaluation batch that holds whole groups of their own size."""
        kept = {name: getattr(trainer.args, name) for name in ("beta", "per_device_eval_batch_size")}
        super().give_settings(trainer, trial)
        vars(trainer.args).update(kept)


def _built_otherwise(key: str, args: TrainingArguments, measured: Mapping[str, Any]) -> BadInput:
    own = f"{key}={getattr(args, key)}"
    return BadInput(f"This trainer has {own}, and the run measured {key}={measured[key]}. Search again with {own}.")


def _refuse_unmeasured(fields: Mapping[str, Any]) -> None:
    names = [name for name in _UNMEASURED_FIELDS if fields.get(name)]
    options = fields.get("generation_kwargs") or {}
    names += [f"{name} in generation_kwargs" for name in _UNMEASURED_GENERATION if name in options]
    if names:
        raise BadInput(f"{names[0]} changes memory, and the search measured without it. Leave it out. Or: {_TUNE}")


def _refuse_other_parts(parts: Mapping[str, Any]) -> None:
    rewards = parts["reward_funcs"]
    if not isinstance(rewards, list):
        rewards = [rewards]
    if any(isinstance(reward, str | nn.Module) for reward in rewards):
        raise BadInput(f"reward_funcs has a reward model, whose memory the search did not count. {_TUNE}")
    for name in _UNMEASURED_PARTS:
        if parts.get(name):
            raise BadInput(f"{name} changes what is generated, and the search measured without it. {_TUNE}")
