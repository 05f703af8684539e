"""TRL's GRPOTrainer and RLOOTrainer. Their trials replay a rollout, which is given as plain rows of tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

from autofit.data.examples.shapes import IGNORED
from autofit.data.sample import Sample
from autofit.data.scan import sample_of
from autofit.hf import rollouts as trl
from autofit.step.regrouping import Regrouper, pad_token_of
from autofit.step.rollouts.completions import CompletionRegrouper
from autofit.step.rollouts.making import RolloutMaker
from autofit.step.rollouts.mixin import RolloutMixin, with_rollout_mixin
from autofit.step.users_code import users_code_in
from autofit.trainers.builder import Builder, Callbacks
from autofit.trainers.random_rows import PadToLongest, random_lists, token_naming_tokenizer

_COLUMNS = ("input_ids", "attention_mask", "labels")


class RolloutBuilder(Builder):
    @property
    def arguments_class(self) -> type[TrainingArguments]:
        import trl

        return getattr(trl, self.workload.trainer_kind.arguments_class)

    @property
    def trainer_class(self) -> type[Trainer]:
        import trl

        return getattr(trl, self.workload.trainer_kind.trainer_class)

    @property
    def regrouper_class(self) -> type[Regrouper]:
        return CompletionRegrouper

    def install_step(self, trainer: Trainer) -> None:
        keeps_micro_batches = users_code_in(trainer) is not None
        named = self.candidate.generation_batch
        step = with_rollout_mixin(trainer)
        step.keeps_micro_batches = keeps_micro_batches
        step.maker = RolloutMaker(
            trainer,
            self.rollout,
            generation_batch=named if isinstance(named, int) else None,
            rows=self.candidate.micro_batch,
        )

    def adapt_to_trials(self, trainer: Trainer) -> None:
        step = with_rollout_mixin(trainer)
        step.data_collator = PadToLongest(pad_token_of(trainer))
        trl.keep_columns(trainer, _COLUMNS)
        step.make_micro_batches = functools.partial(_replay, is_off_policy=self._is_off_policy(trainer.args))
        # With nothing to regroup, the step is TRL's own. So the baseline and the gradient check's plain step are too.
        step.keeps_micro_batches |= step.splitter is None

    def _is_off_policy(self, args: Any) -> bool:
        """Return whether a generation serves several steps. A trial's own accumulation says nothing of that."""
        return self.workload.effective_batch % (args.generation_batch_size * args.num_iterations) != 0

    def placeholders(self, args: TrainingArguments) -> dict[str, Any]:
        rows = datasets.Dataset.from_dict({"prompt": ["<end>"]})
        return {"processing_class": token_naming_tokenizer(), "train_dataset": rows, "reward_funcs": _no_reward}

    def trial_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool
    ) -> Trainer:
        trainer = super().trial_trainer(model, args, callbacks, weigh_labels=False)
        self.adapt_to_trials(trainer)
        return trainer

    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        workload = self.workload
        prompt_tokens = max(workload.seq - (workload.target_seq or workload.seq), 1)
        rows = random_lists(workload, config, count)
        for row in rows:
            row["labels"][:prompt_tokens] = [IGNORED] * prompt_tokens
        return sample_of(rows, workload, rows=workload.effective_batch)

    def needs_padded_step(self, micro_batch: int, has_flash: bool) -> bool:
        """Every replayed batch has a full mask already."""
        return False


def _no_reward(completions: Sequence[Any], **_: Any) -> list[float]:
    """Let the trainer be built. Trials have their advantages already."""
    return [0.0] * len(completions)


def _replay(trainer: RolloutMixin, batches: Sequence[Any], *, is_off_policy: bool) -> list[trl.MicroBatch]:
    """Make a step's micro-batches of these rows, as if each had been generated from its first label on."""
    prompts, completions = [], []
    for batch in batches:
        for ids, mask, labels in zip(*(batch[name] for name in _COLUMNS), strict=True):
            ids, labels = ids[mask.bool()], labels[mask.bool()]
            start = max(int(labels.ne(IGNORED).int().argmax()), 1)
            prompts.append(ids[:start])
            completions.append(ids[start:])
    whole = _padded(trainer, "prompt", prompts, "left") | _padded(trainer, "completion", completions, "right")
    # They differ, are never zero, and stay with their rows in any order.
    whole["advantages"] = torch.stack([tokens.sum() % 4 - 1.5 for tokens in completions])

    ids, mask = (torch.cat([whole[f"prompt_{part}"], whole[f"completion_{part}"]], dim=1) for part in ("ids", "mask"))
    completion_mask = whole["completion_mask"]

    def scores_of(model: nn.Module) -> Tensor:
        logps, _ = trainer.maker.score(model, ids, mask, completion_mask.shape[1], has_entropy=False)
        return logps

    whole |= trl.recorded_scores(trainer, completion_mask, scores_of, is_off_policy)
    sizes = [len(batch["input_ids"]) for batch in batches]
    parts = zip(*(column.split(sizes) for column in whole.values()), strict=True)
    tokens = trainer.accelerator.gather(completion_mask.sum()).sum()
    return [dict(zip(whole, part, strict=True), num_items_in_batch=tokens) for part in parts]


def _padded(trainer: Any, name: str, rows: list[Tensor], side: str) -> dict[str, Tensor]:
    """Pad as TRL does. There is always some padding, since a real batch has some, and so a full mask."""
    multiple = trainer.pad_to_multiple_of or 1
    width = max(map(len, rows))
    if side == "left" and all(len(row) == width for row in rows):
        width += 1
    widest = rows[0].new_zeros(width + -width % multiple)
    masks = [torch.ones_like(row) for row in rows]
    return {
        f"{name}_ids": pad_sequence([*rows, widest], True, pad_token_of(trainer), side)[:-1],
        f"{name}_mask": pad_sequence([*masks, widest], True, 0, side)[:-1],
    }
