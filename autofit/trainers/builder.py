"""The base of every kind of trainer: it turns a candidate into a model, arguments, callbacks and a Trainer.

The same builder serves a trial, the predictor and the user's run, so what was measured is what runs.
"""

import abc
import dataclasses
import math
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from autofit.data.sample import Sample
from autofit.devices.ranks import is_in_a_group
from autofit.devices.types import DEVICE_TYPES, DeviceType
from autofit.hf.accelerator import allow_fsdp_on_cpus, renew_accelerator
from autofit.hf.arguments import HAS_RENAMED_CHECKPOINTING, set_fields
from autofit.hf.trainer import reread_batch_sizes
from autofit.models.noise import noise_rates
from autofit.models.weights import build_skeleton, load_base_model
from autofit.records.trial import Evaluation, RolloutSizes, Trial
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.spec.fallbacks import CHECKPOINTING, OFFLOAD, SPLIT
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.batching import most_rows_on_a_rank
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.workload import Workload
from autofit.step.balancing import RankBalancer
from autofit.step.distinct.tokens import DistinctTokens
from autofit.step.dynamic_batching import DynamicBatcher
from autofit.step.mixin import (
    install_balancer,
    install_label_weighting,
    install_savings,
    install_splitter,
    with_step_mixin,
)
from autofit.step.recovery.ladder import activation_shares, rungs_for
from autofit.step.recovery.rungs import RungSetter
from autofit.step.recovery.training import Recovery
from autofit.step.regrouping import Regrouper, pad_token_of
from autofit.step.savings import measured_savings
from autofit.step.splitting import Splitter
from autofit.step.weighting import trainer_shifts_labels
from autofit.techniques import APPLIERS
from autofit.techniques.applier import Applier, Call
from autofit.techniques.attention import WithoutCudnnAttention
from autofit.techniques.checkpointing import CheckpointLayers
from autofit.techniques.lisa import LisaCallback
from autofit.techniques.optimizer import install_optimizer
from autofit.techniques.tower import CheckpointTowerLayers
from autofit.trainers import field_checks, model_checks, trainer_checks
from autofit.trainers.held_models import models_of
from autofit.trainers.label_count import skips_first_label
from autofit.trainers.searched_data import searched_data

Callbacks = Sequence[TrainerCallback]
WINNERS_CALLBACKS = (CheckpointLayers, CheckpointTowerLayers, WithoutCudnnAttention)
"""An earlier winner may have left these on a trainer."""
USUAL_EVALUATION_BATCH = 8
_WIDER_BY_PADDING = 1.1
"""A collator may pad to a multiple, beyond the longest row that was measured."""


class TrialModel(NamedTuple):
    """A model that trials share."""

    builder: "Builder"
    """The one that loaded it. Trials use copies of it, each with its own candidate."""
    model: nn.Module


class KeptSplit(NamedTuple):
    """The user's own split, which Trainer keeps. The step's mixin runs it as passes of the candidate's size."""

    micro_batch: int
    accumulation: int
    weighs_by_labels: bool = False
    shifts_labels: bool | None = None
    """None leaves it to Trainer's guess."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builder(abc.ABC):
    """Get one from `builder_for`. A kind implements the abstract methods, and overrides what differs for it."""

    workload: Workload
    candidate: Candidate
    device: str
    """cpu or cuda."""
    layers: int
    evaluation: Evaluation | None = None
    precompute_batch: int | None = None
    rollout: RolloutSizes | None = None
    dynamic_batching: DynamicBatching | None = None
    fallbacks: tuple[str, ...] = ()
    """The savings that the user's run may turn to after an OOM."""
    spare_memory: float = 1
    """The run's budget over the candidate's peak."""
    kept_split: KeptSplit | None = None
    """None gives the loader the candidate's own micro-batch."""

    has_own_collator: ClassVar[bool] = True
    """Whether the trainer brings a collator, which trials must feed with rows as a data set has them."""
    uncounted_fields: ClassVar[tuple[str, ...]] = ("predict_with_generate", "load_best_model_at_end")
    """Fields of the user's arguments that take memory that no trial saw."""

    @property
    def device_type(self) -> DeviceType:
        return DEVICE_TYPES[self.device]

    # The model

    def model(self, weights: str) -> nn.Module:
        model = self.load(weights)
        self.set_up(model)
        return model

    def load(self, weights: str) -> nn.Module:
        """Do the slow part of `model`, which candidates with the same `loading` can share."""
        options = {key: value for applier in APPLIERS for key, value in applier.before_loading(self).items()}
        return self.after_loading(load_base_model(self.workload, self.candidate, options, weights))

    def after_loading(self, model: nn.Module) -> nn.Module:
        for applier in APPLIERS:
            model = applier.after_loading(self, model)
        return model

    def set_up(self, model: nn.Module) -> None:
        for applier in APPLIERS:
            applier.set_up(self, model)

    def checkpointed_layers(self) -> list[int]:
        count = self.candidate.checkpointed(self.layers)
        return checkpointed_layers(count, self.layers, self.workload.has_uniform_layers)

    # The trainer

    @property
    @abc.abstractmethod
    def arguments_class(self) -> type[TrainingArguments]: ...

    @property
    @abc.abstractmethod
    def trainer_class(self) -> type[Trainer]: ...

    @property
    def regrouper_class(self) -> type[Regrouper]:
        """What takes this trainer's batches apart into rows, for dynamic batching."""
        return Regrouper

    def candidate_fields(self) -> dict[str, Any]:
        """Return the fields of the arguments that the candidate and its trial decide."""
        fields = self.candidate.arguments(self.workload, self.layers, renamed=HAS_RENAMED_CHECKPOINTING)
        if self.kept_split:
            fields["per_device_train_batch_size"] = self.kept_split.micro_batch
            fields["gradient_accumulation_steps"] = self.kept_split.accumulation
        if self.evaluation:
            fields |= self.evaluation.fields()
        if self.precompute_batch:
            fields["precompute_ref_batch_size"] = self.precompute_batch
        return fields

    def measured_fields(self) -> dict[str, Any]:
        """Return every field of the arguments that the measurement rests on."""
        workload_fields = self.workload.trainer_kind.fields(self.workload)
        return self.candidate_fields() | dict(self.device_type.trainer_arguments) | workload_fields

    def arguments(self, **others: Any) -> TrainingArguments:
        pinning = {} if self.device_type.has_own_memory else {"dataloader_pin_memory": False}
        fields = pinning | self.measured_fields() | others
        return self.arguments_class(**fields)

    def callbacks(self) -> list[TrainerCallback]:
        return [callback for applier in APPLIERS for callback in applier.callbacks(self)]

    def trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool, **others: Any
    ) -> Trainer:
        shifts_labels = weigh_labels and skips_first_label(model, self.workload)
        self._allow_sharding()
        trainer = self.trainer_class(model=model, args=args, callbacks=list(callbacks), **others)
        if weigh_labels:
            install_label_weighting(trainer, shifts_labels)
        self.equip(trainer)
        return trainer

    def _allow_sharding(self) -> None:
        """Call it before a trainer is built."""
        if self.candidate.parallel == "fsdp" and is_in_a_group() and not self.device_type.supports("fsdp"):
            allow_fsdp_on_cpus()

    def install_step(self, trainer: Trainer) -> None:  # noqa: B027
        """Give the trainer a mixin of this kind's own, if `StepMixin` is not enough."""

    def equip(self, trainer: Trainer) -> None:
        """Give a trainer that is built, which may be the user's own, the candidate's step and optimizer."""
        self.install_step(trainer)
        install_optimizer(trainer, self.candidate.optimizer)
        if self.workload.trainer_kind.has_reference:
            with_step_mixin(trainer).has_reference = True
        install_splitter(trainer, self._splitter_for(trainer))
        install_balancer(trainer, self._balancer_for(trainer))
        install_savings(trainer, measured_savings(trainer, self.candidate, self.workload.owner.users_code))

    def recovery_for(self, trainer: Trainer, users_code: str | None) -> Recovery:
        """Return what a user's trainer, which has its step already, may do after an OOM. A trial must not recover."""
        candidate = self.candidate
        fallbacks = self.fallbacks
        if users_code and users_code != self.workload.owner.users_code:
            # Only torch's own checkpointing is exact under any code.
            fallbacks = tuple(name for name in fallbacks if name in (CHECKPOINTING, OFFLOAD))
        if users_code and trainer.args.world_size > 1:
            # Each call of it may exchange tensors with the other ranks, which would not make the further calls.
            fallbacks = tuple(name for name in fallbacks if name != SPLIT)
        sizes = {"layers": self.layers, "sequences": self.workload.trainer_kind.sequences}
        has_noise = bool(noise_rates(trainer.model.modules()) or trainer.neftune_noise_alpha)
        rungs = rungs_for(candidate, fallbacks, has_noise=has_noise, **sizes)
        longest = math.inf  # Dynamic batching runs a longer row alone, at its deepest checkpointing.
        if not candidate.regroups:
            longest = self.workload.seq * max(self.spare_memory, _WIDER_BY_PADDING)
        models = list(models_of(trainer).children())
        return Recovery(
            rungs=rungs,
            widest=[longest / share for share in activation_shares(rungs, candidate, **sizes)],
            setter=RungSetter(models, trainer.model, offloads=bool(candidate.offload)),
            splitter=self._new_splitter(trainer),
            models=models,
            fallbacks=fallbacks,
            runs_users_code=users_code is not None,
        )

    def _splitter_for(self, trainer: Trainer) -> Splitter | None:
        """Return None if Trainer's micro-batches are the candidate's passes already."""
        candidate = self.candidate
        batcher = None
        if self.dynamic_batching and candidate.regroups:
            regrouper = self._regrouper_for(trainer)
            batcher = DynamicBatcher(
                self.dynamic_batching, regrouper, candidate=candidate, workload=self.workload, model=trainer.model
            )
        distinct = self._distinct_tokens_for(trainer)
        is_loaders_split = self.kept_split is None or self.kept_split.micro_batch == candidate.micro_batch
        if is_loaders_split and not (batcher or distinct):
            return None
        return self._new_splitter(trainer, batcher, distinct)

    def _new_splitter(
        self, trainer: Trainer, batcher: DynamicBatcher | None = None, distinct: DistinctTokens | None = None
    ) -> Splitter:
        kept = self.kept_split or KeptSplit(self.candidate.micro_batch, self.candidate.accumulation)
        return Splitter(
            trainer,
            self.workload,
            batcher.regrouper if batcher else self._regrouper_for(trainer),
            micro_batch=self.candidate.micro_batch,
            batcher=batcher,
            distinct=distinct,
            weighs_by_labels=kept.weighs_by_labels,
            shifts_labels=trainer_shifts_labels(trainer) if kept.shifts_labels is None else kept.shifts_labels,
        )

    def _balancer_for(self, trainer: Trainer) -> RankBalancer | None:
        if not self.candidate.balance_ranks:
            return None
        return RankBalancer(most_rows_on_a_rank(self.candidate, self.workload), trainer.args.device)

    def _regrouper_for(self, trainer: Trainer) -> Regrouper:
        return self.regrouper_class(self.workload.task_type, pad_token_of(trainer))

    def _distinct_tokens_for(self, trainer: Trainer) -> DistinctTokens | None:
        candidate = self.candidate
        if not (self.dynamic_batching and candidate.batching == "flat"):
            return None
        return DistinctTokens(
            list(models_of(trainer).children()),
            shares_prefixes=bool(candidate.share_prefixes),
            keeps_batches=not candidate.regroups,
            runs_users_code=self.workload.owner.users_code is not None,
            is_causal_lm=self.workload.task_type.is_causal,
            packs_head=candidate.loss != "chunked",
            uses_cudnn=self.dynamic_batching.cudnn_attention,
        )

    def with_owners_split(self) -> "Builder":
        """Return a builder whose loader keeps the user's own split, if this run tunes a trainer."""
        owner = self.workload.owner
        if owner.kept_micro_batch is None:
            return self
        accumulation = self.workload.process_batch // owner.kept_micro_batch
        kept = KeptSplit(owner.kept_micro_batch, accumulation, owner.weighs_by_labels)
        return dataclasses.replace(self, kept_split=kept)

    # Trials

    def import_ahead(self, script_file: Path | None) -> None:
        """Import the model's code before memory is counted, since that belongs to the idle process."""
        build_skeleton(self.workload)

    def load_for_trials(self, script_file: Path | None) -> TrialModel:
        return TrialModel(self, self.load(self.workload.weights))

    def needs_label_weighting(self, model: nn.Module) -> bool:
        """Whether a step's micro-batches must be weighed by their labels to add up to the whole batch's gradient."""
        return False

    def placeholders(self, args: TrainingArguments) -> dict[str, Any]:
        """Return the keywords that let the trainer be built before it has data. This may change `args`."""
        return {}

    def trial_trainer(
        self, model: nn.Module, args: TrainingArguments, callbacks: Callbacks, weigh_labels: bool
    ) -> Trainer:
        """Build the trainer with no data yet: a trial supplies its own rows."""
        return self.trainer(model, args, callbacks, weigh_labels, **self.placeholders(args))

    def adapt_to_trials(self, trainer: Trainer) -> None:  # noqa: B027
        """Make a trainer that is equipped take a trial's rows, if those are unlike its own."""

    def release_trainer(self) -> None:  # noqa: B027
        """Drop whatever still refers to the last trial's trainer."""

    @abc.abstractmethod
    def full_length_sample(self, config: Any, count: int = 1) -> Sample:
        """Return random rows of the greatest length, as the trainer's collator takes them."""

    def row_of(self, ids: list[int]) -> dict[str, Any]:
        """Return a row of a data set for this trainer, in which each sequence is these tokens."""
        return {"input_ids": ids, "labels": ids}

    def needs_padded_step(self, micro_batch: int, has_flash: bool) -> bool:
        """Whether a trial must also fit a batch that ends in padding, for which attention takes a full mask."""
        return self.workload.needs_mask(micro_batch, has_flash)

    def evaluation_batch(self) -> int | None:
        """Return the largest batch at which a trial tries the evaluation, or None if it has none."""
        if self.workload.eval_data and self.workload.processes == 1:
            return max(self.candidate.micro_batch, USUAL_EVALUATION_BATCH)
        return self.candidate.micro_batch

    def check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss} at this precision")

    def audited_appliers(self) -> list[Applier]:
        """Return the appliers whose knobs a trial checks for their effect."""
        return list(APPLIERS)

    def verify(self, trainer: Trainer, calls: list[Call]) -> None:
        """Raise if the calls of a trial's first micro-batch show that a knob did not take effect."""
        for applier in self.audited_appliers():
            applier.verify(self, trainer, calls)
            applier.verify_strictly(self, trainer, calls)

    # `result.trainer`

    def check_users_keywords(self, given: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse keywords for the trainer that lack what it needs, or bring what was not measured."""

    def data_keywords(self, config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the trainer's keywords for its data, to go with those that the user has `given`."""
        return searched_data(self.workload, config, given)

    # `result.apply`

    def refuse_unmeasured_fields(self, args: TrainingArguments) -> None:
        field_checks.refuse_unmeasured_fields(self, args)

    def check_model(self, trainer: Trainer, trial: Trial) -> None:
        """Refuse a user's trainer whose model is not the one that was measured."""
        # `set_up` changes the attention, where the model lets it.
        problems = model_checks.loading_differences(self, trial, trainer, ignored={"attention"})
        problems = problems or list(model_checks.hidden_differences(self, trainer.model))
        if problems:
            raise model_checks.refusal(problems, f"Use result.model(){model_checks.loading_code(self)}")

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuse a user's trainer that the measurement does not hold for."""
        trainer_checks.refuse_own_optimizer(self, trainer)
        trainer_checks.refuse_other_sharding(self, trainer)
        trainer_checks.check_use_of_logits(self, self.readers_of_logits(trainer))
        trainer_checks.refuse_other_depth(self, trainer)
        for key, measured in self.workload.trainer_kind.fields(self.workload).items():
            trainer_checks.refuse_other_field(key, self.field_as_built(trainer, key), measured)

    def readers_of_logits(self, trainer: Trainer) -> list[str]:
        """Name the parts that the user has given this trainer, and that read the logits."""
        return trainer_checks.readers_of_logits(trainer)

    def field_as_built(self, trainer: Trainer, key: str) -> Any:
        """Return the value of a field by which the trainer has prepared its rows."""
        return getattr(trainer.args, key)

    def split_to_keep(self, trainer: Trainer, trial: Trial) -> KeptSplit | None:
        """Return the split that a user's trainer has, if it comes to the measured batch."""
        rows = trainer.args.per_device_train_batch_size
        accumulation = trainer.args.gradient_accumulation_steps
        if rows * accumulation != self.workload.process_batch:
            return None
        if self.candidate.parallel == "fsdp" and rows != self.candidate.micro_batch:
            return None  # Its ranks must make the same passes, which only their loaders ensure.
        if trial.corrects_accumulation and not trainer.compute_loss_func:
            shifts_labels = skips_first_label(trainer.model, self.workload)
            return KeptSplit(rows, accumulation, weighs_by_labels=True, shifts_labels=shifts_labels)
        return KeptSplit(rows, accumulation)

    def give_settings(self, trainer: Trainer, trial: Trial) -> None:
        """Change a user's trainer in place to the candidate's arguments, model, callbacks and weighting."""
        set_fields(trainer.args, self.measured_fields())
        reread_batch_sizes(trainer)
        renew_accelerator(trainer)
        self.set_up(trainer.model)
        for replaced in (*WINNERS_CALLBACKS, LisaCallback):
            trainer.pop_callback(replaced)
        for callback in self.callbacks():
            trainer.add_callback(callback)
        if self.kept_split is None and trial.corrects_accumulation and not trainer.compute_loss_func:
            install_label_weighting(trainer, skips_first_label(trainer.model, self.workload))


def builder_for(*, workload: Workload, **fields: Any) -> Builder:
    """Return the builder for a workload. The keywords are `Builder`'s fields."""
    kind = workload.trainer_kind
    builder_class: type[Builder] = pkgutil.resolve_name(kind.own_builder or workload.owner.builder or kind.builder)
    return builder_class(workload=workload, **fields)
