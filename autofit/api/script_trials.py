"""Running a user's script in workers: for a search, or to check a saved winner's gradient again."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autofit.api.context import search_context
from autofit.api.following import AskForRoom, room_of, share_copy, smallest_of
from autofit.api.measuring import Measurer
from autofit.api.script_data import ScriptData
from autofit.api.search import search_with
from autofit.devices.to_host import moved_to_host
from autofit.hf.origin import library_of
from autofit.models.layers import has_frozen_bottom
from autofit.records.queries import fallbacks_of
from autofit.records.run import Run, TuningKey
from autofit.records.trial import Trial
from autofit.report.terminal.progress import Progress
from autofit.result import Result
from autofit.runner.local import LocalRunner
from autofit.runner.messages import Inspection, ProbeResult, TrialInputs
from autofit.runner.ranks import Ranks
from autofit.scratch import temporary_folder
from autofit.spec.knobs import Choices
from autofit.spec.knobs.request import Request
from autofit.spec.settings import Settings
from autofit.techniques.lisa import lisa_layers_in
from autofit.trainers.script import Script
from autofit.trainers.script_file import write_script
from autofit.tuning.caller import Caller
from autofit.tuning.request import tuning_request
from autofit.tuning.step_rows import other_rows


class _Prepared(NamedTuple):
    request: Request
    probed: ProbeResult
    inputs: TrialInputs


class ScriptTrials:
    """The model is copied, and leaves the card, only when a worker is first needed. That lasts until `held` closes."""

    def __init__(
        self,
        script: Script,
        caller: Caller,
        data: ScriptData,
        *,
        runner: LocalRunner,
        ranks: Ranks,
        held: contextlib.ExitStack,
        callbacks: Sequence[Any],
        asked: tuple[Settings, Choices],
    ) -> None:
        """`asked` holds the user's settings, and the values that they list for knobs."""
        self._script = script
        self._caller = caller
        self._data = data
        self._runner = runner
        self._ranks = ranks
        self._held = held
        self._callbacks = callbacks
        self._settings, self._named = asked

    def search(self, key: TuningKey, started: float, like: Trial | None = None) -> Result:
        """Search, or go on with a search of this key that was cut off. `like` is an earlier winner to try first."""
        request, probed, inputs = self._prepared
        request = dataclasses.replace(request, first=like.fixed_split if like else None)
        changed_rows = None
        if request.own:
            changed_rows = functools.partial(other_rows, self._script.args, self._data.train_dataset)
        return search_with(
            self._runner, request, probed, inputs=inputs, started=started, other_rows=changed_rows, key=key
        )

    def check_again(self, run: Run) -> bool:
        """Return whether a saved winner, and what it may fall back on, still pass the gradient check."""
        assert run.best is not None
        request, probed, inputs = self._prepared
        workload = probed.workload.with_splitting(run.workload.owner.splitting)
        context = search_context(dataclasses.replace(probed, workload=workload), run.budget_bytes, run.allow_spill)
        exactness = Measurer(self._runner, Progress(), own=request.own).exactness
        with self._runner.with_inputs(inputs):
            return exactness.still_holds(context, run.best, fallbacks_of(run, run.best))

    @functools.cached_property
    def _prepared(self) -> _Prepared:
        file = self._held.enter_context(temporary_folder()) / "script.pt"
        with Progress().working("copying the model for the trials"):
            tensors = write_script(self._script, file, self._data.short_batch())
            share_copy(self._ranks, file)
        self._held.enter_context(moved_to_host([*tensors, *self._caller.tensors()]))

        seen, inputs = self._inspect(file)
        own_room = room_of(self._caller, seen.probed.device, self._settings.memory)
        device, memory = smallest_of([own_room, *self._ranks.ask_all(AskForRoom())])
        request = self._request(seen, self._settings.changed(memory=memory))
        return _Prepared(request, dataclasses.replace(seen.probed, device=device), inputs)

    def _inspect(self, file: Path) -> tuple[Inspection, TrialInputs]:
        """Have a worker look at the copy in `file`. Return what it saw, with the workload complete, and the samples."""
        script = self._script
        data = self._data
        workload, inputs = data.finish(self._runner, file)
        with Progress().working("looking at the model"):
            lisa = lisa_layers_in(self._callbacks)
            arguments = (file, workload, script.args.device.type, lisa, data.fullest_of_media())
            seen: Inspection = self._runner.call("autofit.worker.inspection:inspect_script", *arguments)
        if resized := data.in_positions(seen.positions):
            workload, inputs = resized
        facts = script.facts(seen.own, workload.process_batch, has_evaluation_set=bool(inputs.evaluation_samples))
        workload = workload.model_copy(update={"script": facts})
        probed = dataclasses.replace(seen.probed, workload=workload, notes=self._notes(seen))
        return seen._replace(probed=probed), inputs

    def _request(self, seen: Inspection, settings: Settings) -> Request:
        script = self._script
        model = seen.probed.model
        workload = seen.probed.workload
        has_trained_tower = model.tower_trains and any(each.positions for each in model.tower_layers)
        sizes = {name: getattr(workload, name) for name in ("seq", "target_seq", "effective_batch", "processes")}
        return tuning_request(
            settings.changed(**sizes),
            self._named,
            seen.own,
            workload,
            layers=len(model.layers) if model.can_checkpoint_single_layers else 0,
            any_layers=script.takes_callbacks,
            checkpoints_anyway=seen.checkpoints_anyway,
            tower_layers=len(model.tower_layers) if script.takes_callbacks and has_trained_tower else 0,
            can_precompute=script.can_precompute and workload.processes == 1,
            generates=script.generates_itself,
            has_frozen_bottom=has_frozen_bottom(script.model),
        )

    def _notes(self, seen: Inspection) -> tuple[str, ...]:
        notes = [*seen.probed.notes]
        if seen.checkpoints_anyway:
            notes.append("Checkpointing is on in the model itself, where no argument can turn it off.")
        classes = [callback if isinstance(callback, type) else type(callback) for callback in self._callbacks]
        # Some of TRL's take memory too, to generate or to keep a copy of the weights.
        if own := ", ".join(kind.__name__ for kind in classes if library_of(kind) in (None, "trl")):
            notes.append(f"Trials leave out your callbacks, so whatever memory they take is not counted: {own}.")
        notes += self._script.notes()
        return tuple(notes)
