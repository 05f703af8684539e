"""sentence-transformers' trainers, for `tune_trainer`: an embedding model's, and a cross-encoder's.

Their losses learn from the other rows of a batch. So the loader, its samplers and the loss stay as they are, and all
savings are inside the backbone. For a loss that caches gradients itself, `gradient_caching` is its mini-batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments

from autofit.data.text_columns import ColumnScanner, PairScanner
from autofit.errors import BadInput
from autofit.hf import embedding
from autofit.hf.embedding import LOADER_METHODS
from autofit.hf.origin import library_class_names, users_classes
from autofit.models.backbones import find_backbones
from autofit.models.patching import patch
from autofit.spec.knobs import Candidate, Choices, Value
from autofit.spec.knobs.gradient_caching import group_sizes
from autofit.spec.settings import Settings
from autofit.spec.workload import ScriptFacts
from autofit.step.column_groups import group_columns
from autofit.trainers.builder import KeptSplit
from autofit.trainers.held_models import models_beside, models_of
from autofit.trainers.isolation import isolated
from autofit.trainers.own import OwnBuilder
from autofit.trainers.script import BuiltScript, Placeholders
from autofit.values import format_setting

_CHANGING_THE_BATCH = ("micro_batch", "accumulation", "effective_batch", "micro_tokens", "balance_ranks")
_CHANGING_THE_ROWS = ("data", "eval_data", "seq", "target_seq", "task", "columns", "share_prefixes")
_MOST_SIZES = 9


@dataclasses.dataclass(kw_only=True)
class EmbeddingScript(BuiltScript):
    scanner_class: ClassVar[type[ColumnScanner]] = ColumnScanner

    def __post_init__(self) -> None:
        self.parts = {name: part for name, part in self.parts.items() if name not in embedding.RUN_STATE}

    @property
    def other_models(self) -> list[nn.Module]:
        """A guide, a teacher or a head, which the loss holds."""
        return models_beside(self.model, self.parts.values())

    @property
    def makes_own_batches(self) -> bool:
        return any(map(self._overrides, LOADER_METHODS))

    def _overrides(self, method: str) -> bool:
        return method in vars(self.trainer) or any(method in vars(kind) for kind in users_classes(self.trainer_class))

    def scanner(self, batch: int) -> ColumnScanner:
        return self.scanner_class(self.model, isolated(self.parts["data_collator"]), batch)

    def losses(self) -> dict[str, list[nn.Module]]:
        losses = embedding.losses_in(self.parts["loss"])
        return {name: embedding.parts_of_losses(loss, self.model) for name, loss in losses.items()}

    # Refusals

    def refuse_unbuildable(self) -> None:
        super().refuse_unbuildable()
        name = library_class_names(self.trainer_class, "sentence_transformers")[0]
        if name != self.kind.trainer_class:
            raise BadInput(
                f"{name} is not measured. Of sentence-transformers' trainers, autofit tunes "
                "SentenceTransformerTrainer and CrossEncoderTrainer."
            )
        if not any(isinstance(module, PreTrainedModel) for module in self.model.modules()):
            raise BadInput(
                f"This model begins with a {type(self.model[0]).__name__}, and has no transformer in which autofit "
                "could save memory or time. Train it without tune_trainer."
            )
        if self.parallel == "fsdp":
            raise BadInput(f"{name} is not measured under FSDP. Leave fsdp out, and the job runs under DDP.")
        if self.trainer.train_dataset is None:
            raise BadInput(f"Tuning reads the lengths of the texts. Build the {name} with its train_dataset.")
        self._refuse_larger_batches()
        self._refuse_unlike_gathering()

    def _refuse_unlike_gathering(self) -> None:
        """Ranks may draw from different sets in one step, and a loss that caches exchanges once for each mini-batch."""
        caches = {
            name: bool(embedding.caching_parts(loss, self.model))
            for name, loss in embedding.losses_in(self.parts["loss"]).items()
            if embedding.gathers(loss)
        }
        if self.parallel and len(set(caches.values())) > 1:
            raise BadInput(
                f"The losses of {', '.join(caches)} have gather_across_devices, and only some of them cache gradients. "
                "At another mini-batch, their ranks would wait for each other. Use cached losses for all, or for none."
            )

    def _refuse_larger_batches(self) -> None:
        """A sampler of the user's may choose any rows, but trials measure only so many."""
        methods = [name for name in ("get_batch_sampler", "get_multi_dataset_batch_sampler") if self._overrides(name)]
        samplers = [*embedding.own_samplers(self.args), *methods]
        if not samplers or not hasattr(self.trainer.train_dataset, "__len__"):
            return
        largest = max(embedding.batch_sizes(self.trainer), default=0)
        if largest > self.args.train_batch_size:
            raise BadInput(
                f"Your {samplers[0]} makes a batch of {largest} rows, and trials would measure "
                f"{self.args.train_batch_size}. Keep its batches within per_device_train_batch_size."
            )

    def refuse_keywords(self, settings: Settings, listed: Choices) -> None:
        given = settings.model_fields_set | listed.keys()
        for key in given.intersection(_CHANGING_THE_BATCH):
            raise BadInput(
                f"{self.kind.trainer_class}'s loss may learn from the other rows of its batch, so tuning keeps the "
                f"batch whole, and takes no {key}. Leave it out, and set per_device_train_batch_size."
            )
        for key in given.intersection(_CHANGING_THE_ROWS):
            raise BadInput(
                f"{self.kind.trainer_class} is measured on its own data sets, as its model tokenizes them, so tuning "
                f"takes no {key}. Leave it out. To shorten the texts, set model.max_seq_length."
            )
        for (knob, value), reason in self.kind.ruled_out().items():
            if listed.get(knob) == (value,):
                raise BadInput(f"{format_setting(knob, value)} cannot run: {reason}. Leave {knob} out.")

    # What the search is told

    def own_knobs(self) -> dict[str, Value]:
        mini_batch = self._own_mini_batch()
        return {"gradient_caching": mini_batch} if mini_batch else {}

    def _own_mini_batch(self) -> int | None:
        """Return the rows that all the losses run at once, if they all cache, and agree."""
        sizes = set()
        for loss in embedding.losses_in(self.parts["loss"]).values():
            sizes |= set(map(embedding.mini_batch_of, embedding.caching_parts(loss, self.model))) or {None}
        return sizes.pop() if len(sizes) == 1 else None

    def facts(self, own: Candidate, process_batch: int, has_evaluation_set: bool) -> ScriptFacts:
        facts = super().facts(own, process_batch, has_evaluation_set)
        caching_losses = embedding.caching_parts(self.parts["loss"], self.model)
        # One group of all the rows still helps, since the columns then take turns.
        sizes = {own.micro_batch, *group_sizes(own.micro_batch, most=_MOST_SIZES), own.gradient_caching} - {False}
        choices = sorted(sizes, reverse=True)
        # A loss that counts tokens leaves padding out of its count, so no worst batch bounds its mini-batches.
        counts_tokens = not all(map(embedding.mini_batch_of, caching_losses))
        if not (own.gradient_caching or counts_tokens):
            choices.insert(0, False)
        return facts.model_copy(update={"caching_choices": tuple(choices), "caches_gradients": bool(caching_losses)})

    def notes(self) -> list[str]:
        rows = self.args.per_device_train_batch_size
        notes = [f"Each batch of {rows} rows stays whole, with its negatives, as your batch sampler draws it."]
        if embedding.caching_parts(self.parts["loss"], self.model):
            notes.append("Your loss caches gradients itself, so the size of a group is its mini_batch_size.")
        if self.trainer.evaluator is not None:
            name = type(self.trainer.evaluator).__name__
            notes.append(f"Trials do not run your {name}, so its memory is not counted. It has its own batch_size.")
        return notes

    # In a worker

    def arrive(self, device: str) -> None:
        super().arrive(device)
        embedding.keep_card_offline(self.model)
        for model in self.other_models:
            model.to(device)

    @functools.cached_property
    def _restore_losses(self) -> Callable[[], None]:
        return embedding.remember_losses(self.parts["loss"], self.model)

    def new_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: list[TrainerCallback], placeholders: Placeholders
    ) -> Trainer:
        self._restore_losses()
        args.learning_rate_mapping = dict.fromkeys(args.learning_rate_mapping, 0.0)  # Trials change no weight.
        trainer = super().new_trainer(model, args, callbacks, placeholders)
        embedding.load_as_trainer_does(trainer)
        return trainer

    def release_trainer(self) -> None:
        self._restore_losses()
        super().release_trainer()


@dataclasses.dataclass(kw_only=True)
class CrossEncoderScript(EmbeddingScript):
    scanner_class = PairScanner


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingBuilder(OwnBuilder):
    def equip(self, trainer: Trainer) -> None:
        """Also give the groups' size to each loss that caches, and to each backbone that the losses call."""
        size = int(self.candidate.gradient_caching)
        caching_losses = embedding.caching_parts(trainer.loss, trainer.model)
        if size:
            for loss in caching_losses:
                embedding.set_mini_batch(loss, size)
        data = self.workload.data
        longest = (data and data.widest_sequence) or self.workload.seq
        for backbone in dict.fromkeys(
            each for model in models_of(trainer).children() for each in find_backbones(model)
        ):
            if size or caching_losses:
                group_columns(backbone, size, longest)
            else:
                patch(backbone, None)
        super().equip(trainer)

    def check_trainer(self, trainer: Trainer) -> None:
        super().check_trainer(trainer)
        if bool(embedding.caching_parts(trainer.loss, trainer.model)) != self.workload.owner.caches_gradients:
            raise BadInput("Only one of this trainer's loss and the measured one caches gradients. Tune it again.")

    def split_to_keep(self, trainer: Any, trial: Any) -> KeptSplit:
        rows = trainer.args.per_device_train_batch_size
        if (rows, trainer.args.gradient_accumulation_steps) != (
            self.candidate.micro_batch,
            self.candidate.accumulation,
        ):
            raise BadInput(
                f"This run measured batches of {self.candidate.micro_batch} x {self.candidate.accumulation}, and "
                f"another split of yours would change the negatives of its {rows} rows. Tune it again."
            )
        return KeptSplit(rows, self.candidate.accumulation)
