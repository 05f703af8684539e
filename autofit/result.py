"""What a search hands back: its trials to explore, and the winner built exactly as it was measured."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from autofit.configs.reading.meaning import carried_over
from autofit.errors import AutofitError, BadInput
from autofit.records.bare_arguments import arguments_target, for_callbacks
from autofit.records.frontier import frontier
from autofit.records.queries import best_by_method, best_within, can_recover, confirmations, fallbacks_of
from autofit.records.ranking import runner_up, standing
from autofit.records.run import CardCount, Diagnosis, Environment, Launch, Run
from autofit.records.target import OneTrial, SettingFinder, Target, confirmed_as_it_is
from autofit.records.trial import Evaluation, Trial
from autofit.report.charts.views import VIEWS
from autofit.report.frames import effects_frame, trials_frame
from autofit.report.html.notebook import notebook_view
from autofit.report.terminal.console import plain_console
from autofit.report.terminal.ending import ending_text
from autofit.report.terminal.text import paragraph
from autofit.report.trial_rows import rows_of
from autofit.report.wording.trials import caveats, figures_text, given_up
from autofit.spec.knobs import KNOBS
from autofit.spec.workload import Workload
from autofit.values import one_of

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure
    from torch import nn
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from autofit.trainers.builder import Builder

Applicable = TypeVar("Applicable", bound="Trainer | TrainingArguments")


class Result:
    """The methods that build something take `trial=`, to use any trial that fitted in place of the winner."""

    def __init__(self, run: Run, folder: Path, finder: SettingFinder | None = None) -> None:
        self._run = run
        self._finder = finder
        self.folder = folder
        self.best: Trial | None = run.best
        self.baseline: Trial | None = run.baseline
        self.runner_up: Trial | None = None
        if run.best and not run.cards:
            self.runner_up = runner_up(run.trials, run.best, run.prefer)
        self.too_large: Trial | None = run.too_large
        self.trials: list[Trial] = list(run.trials)
        self.complete: bool = run.complete
        self.evidence: str = run.evidence
        self.budget_bytes: int = run.budget_bytes
        self.workload: Workload = run.workload
        self.environment: Environment = run.environment
        self.launch: Launch | None = run.launch
        self.diagnosis: Diagnosis | None = run.diagnosis
        self.card_counts: list[CardCount] = list(run.card_counts)

    def __str__(self) -> str:
        return ending_text(self._run, self.folder)

    def __repr__(self) -> str:
        best = figures_text(self.best) if self.best else "no winner"
        return f"<autofit.Result of {self.workload.model!r}: {len(self.trials)} trials, {best}>"

    def _repr_html_(self) -> str:
        return notebook_view(self._run)

    def to_json(self) -> str:
        """The text of result.json."""
        return self._run.model_dump_json(indent=1)

    def to_pandas(self) -> DataFrame:
        """A row for each trial, numbered as the search printed them, with its knobs and figures as columns."""
        return trials_frame(rows_of(self._run))

    def knob_effects(self) -> DataFrame:
        """A row for each pair of trials that differ in one knob alone, with the change in speed and in memory."""
        return effects_frame(rows_of(self._run))

    def plot(self, view: str = "frontier") -> Figure:
        """An interactive chart: `frontier` is speed against memory, `memory` what holds it, `knobs` their effects."""
        from plotly.graph_objects import Figure

        draw = VIEWS[one_of(*VIEWS)("view", view)]
        return Figure(draw(self._run, rows_of(self._run)))

    def frontier(self, method: str | None = None) -> list[Trial]:
        """The trials that no other beats on both memory and speed, from the least memory up; of one method if given."""
        return frontier(self.trials, None if method is None else KNOBS["method"].read("method", method))

    def best_by_method(self) -> dict[str, Trial]:
        """The best trial of each method that fitted."""
        return best_by_method(self._run)

    def best_for(self, **settings: object) -> Trial | None:
        """The best trial under a smaller `memory`, with knobs pinned, or by another `prefer`. It runs no new trial."""
        return best_within(self._run, settings)

    def training_arguments(self, *, trial: Trial | None = None, **others: Any) -> TrainingArguments:
        """The fastest confirmed arguments that train rightly by themselves, with your fields.

        If the winner needs more than arguments can carry, the first call measures another setting, or raises.
        """
        from autofit.trainers.field_checks import check_fields, checked_arguments, refuse_bare_fsdp_on_cpus

        trial = self._confirmed(trial)
        builder = self._builder_of_a_search(trial)
        refuse_bare_fsdp_on_cpus(builder)
        # A typo or a config that cannot be carried over should not wait for a measurement.
        check_fields(builder, others)
        carried = carried_over(self._run, others, builds_rows=False)
        builder = self._builder_of_a_search(self._for_arguments(trial), carried.workload)
        return checked_arguments(builder, others, carried.fields)

    def apply(self, args: Applicable, *, trial: Trial | None = None) -> Applicable:
        """Give a Trainer all of the winner, in place. For arguments, return a copy set as in `training_arguments`."""
        from transformers import Trainer

        from autofit.hf.arguments import with_fields
        from autofit.trainers.field_checks import check_own_arguments
        from autofit.tuning.changing import apply_to_trainer
        from autofit.tuning.own_batch import refuse_another_batch, refuse_another_split

        if isinstance(args, Trainer):
            trial = self._usable(trial, holds_trainer=True)
            checks = self._run.gradient_checks
            splits_exactly = any(check.is_exact and "micro_batch" in check.changes for check in checks)
            for note in apply_to_trainer(self._builder(trial), trial, args, splits_exactly=splits_exactly):
                plain_console(stderr=True).print(paragraph(note), soft_wrap=True)
            return args
        trial = self._confirmed(trial)
        check_own_arguments(self._builder(trial), args)
        refuse_another_batch(self.workload, args)
        builder = self._builder(self._for_arguments(trial))
        builder.refuse_unmeasured_fields(args)
        refuse_another_split(builder, args)
        return with_fields(args, builder.measured_fields())

    def model(self, *, weights: str = "real", trial: Trial | None = None) -> nn.Module:
        """The model with its weights, dtype, attention, adapters and loss. `weights="random"` needs no download."""
        from autofit.trainers.model_checks import warn_of_more_weights
        from autofit.trainers.user_run import users_model

        trial = self._usable(trial, holds_trainer=False)
        weights = one_of("real", "random")("weights", weights)
        carried = carried_over(self._run, {}, builds_rows=False)
        model = users_model(self._builder_of_a_search(trial, carried.workload), weights)
        warn_of_more_weights(trial, model)
        return model

    def callbacks(self, *, trial: Trial | None = None) -> list[TrainerCallback]:
        """The callbacks that go with `training_arguments`: LISA's, and one for a pinned number of layers."""
        builder = self._builder(self._confirmed(trial))
        return dataclasses.replace(builder, candidate=for_callbacks(self._run, builder.candidate)).callbacks()

    def trainer(self, *, weights: str = "real", trial: Trial | None = None, **others: Any) -> Trainer:
        """A Trainer ready to train. Takes Trainer's own keywords and TrainingArguments fields, side by side."""
        from autofit.trainers.model_checks import warn_of_more_weights
        from autofit.trainers.user_run import users_trainer

        trial = self._usable(trial, holds_trainer=True)
        weights = one_of("real", "random")("weights", weights)
        carried = carried_over(self._run, others, builds_rows="train_dataset" not in others)
        builder = self._builder_of_a_search(trial, carried.workload)
        trainer = users_trainer(builder, weights, trial.corrects_accumulation, others, carried.fields)
        warn_of_more_weights(trial, trainer.model)
        return trainer

    def _usable(self, trial: Trial | None, *, holds_trainer: bool) -> Trial:
        """Return the confirmed trial, and warn of whatever may keep it from holding. Only a trainer recovers."""
        trial = self._confirmed(trial)
        _warn_of_caveats(trial, recovers=holds_trainer and can_recover(self._run, trial))
        return trial

    def _confirmed(self, trial: Trial | None) -> Trial:
        """Return the winner, or the confirmation of the given trial, which is measured now if there is none."""
        trial = self.best if trial is None else trial
        if trial is None:
            raise AutofitError(f"This run has no confirmed winner. Pass trial=, or run its search again.\n{self}")
        if not isinstance(trial, Trial):
            raise BadInput(f"trial={trial!r:.80} is not a trial. Pass one of result.frontier() or result.trials.")
        if trial.evidence != "measured":
            raise BadInput("That trial is a prediction. Run `autofit search` to measure it.")
        if trial != self.best and trial not in standing(self.trials):
            raise BadInput("That trial did not fit, or is not of this run. Choose one from result.frontier().")
        trial = confirmations(self._run).get(trial.candidate, trial)
        if trial.confirmed:
            return trial
        confirmed = self._best_for(OneTrial.of(trial), trial)
        if confirmed.evaluation and confirmed.evaluation.batch > trial.candidate.micro_batch:
            # That batch fitted the run's whole budget, and the trial may have been chosen for less.
            return confirmed.model_copy(update={"evaluation": Evaluation(batch=trial.candidate.micro_batch)})
        return confirmed

    def _for_arguments(self, trial: Trial) -> Trial:
        """Return the fastest confirmed setting that arguments alone can carry, and print what it gives up."""
        if self.workload.trainer_kind.generates:
            raise BadInput(
                "Arguments alone cannot say how many completions are generated and scored at once. "
                "Use result.trainer(reward_funcs=..., train_dataset=...), or result.apply(trainer)."
            )
        setting = self._best_for(arguments_target(self._run, trial), trial)
        if lost := given_up(self._run, setting, trial):
            text = f"These are the fastest confirmed arguments that train by themselves. {lost} "
            text += "result.apply(trainer) gives a Trainer everything."
            plain_console(stderr=True).print(paragraph(text), soft_wrap=True)
        _warn_of_caveats(setting, recovers=False)
        return setting

    def _best_for(self, target: Target, like: Trial) -> Trial:
        found = confirmed_as_it_is(self._run, target, like)
        if found is None and self._finder is not None:
            found = self._finder.best_for(target, like).best
        if found is None:
            raise target.error(f"This result has no confirmed {target.wanted}. autofit.load(RUN) can measure one.")
        return found

    def _builder(self, trial: Trial) -> Builder:
        from autofit.trainers.builder import builder_for

        return builder_for(
            workload=self.workload,
            candidate=trial.candidate,
            device=self.environment.device,
            layers=self._run.layers,
            evaluation=trial.evaluation,
            precompute_batch=trial.precompute_batch,
            rollout=trial.rollout,
            dynamic_batching=trial.plan,
            fallbacks=fallbacks_of(self._run, trial),
            spare_memory=self._run.budget_bytes / (trial.peak_bytes or self._run.budget_bytes),
        )

    def _builder_of_a_search(self, trial: Trial, workload: Workload | None = None) -> Builder:
        """Return a builder that can load the model anew. `workload` is the run's, with what its config adds."""
        self.workload.owner.require_rebuilding("This run", "Use result.apply.")
        return dataclasses.replace(self._builder(trial), workload=workload or self.workload)


def _warn_of_caveats(trial: Trial, *, recovers: bool) -> None:
    for caveat in caveats(trial, recovers=recovers):
        warnings.warn(caveat, stacklevel=4)
