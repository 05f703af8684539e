"""The fastest confirmed setting of a saved run that a target can express. It is measured when first asked for."""

import hashlib
import os
import tempfile
from pathlib import Path

from autofit.errors import BadInput, explaining_a_full_disk
from autofit.records.file import folder_lock, read_run, write_run
from autofit.records.run import Run
from autofit.records.target import Target, confirmed_as_it_is
from autofit.records.trial import Trial
from autofit.runner.messages import TrialInputs
from autofit.values import format_bytes


class Alternatives:
    """Each question's trials are saved as a run of their own, beside result.json, which is never changed."""

    def __init__(self, run: Run, folder: Path, inputs: TrialInputs | None = None) -> None:
        """`inputs` are the search's own rows. Without them, its data is read again."""
        self._run = run
        self._folder = folder.absolute()
        self._inputs = inputs

    def best_for(self, target: Target, like: Trial | None = None) -> Run:
        """Return a copy of the run, with the setting as its `best`. `like` is a trial to use in the winner's place."""
        like = like or self._run.best
        if like is None:
            raise target.error("This run has no confirmed winner.")
        if found := confirmed_as_it_is(self._run, target, like):
            return self._run.model_copy(update={"best": found})
        if not self._run.workload.owner.can_be_rebuilt:
            raise target.error(
                f"This run has no confirmed {target.wanted}, and none can be measured now: "
                "it tuned a model that lived in a script."
            )
        question = self._question(target, like)
        answer = self._answer(question, target)
        if answer.best is None:
            budget = format_bytes(question.budget_bytes)
            why = "".join(f" {note}" for note in answer.notes)
            raise target.error(f"No {target.wanted} was found to fit in {budget}.{why}")
        return question.model_copy(update={"best": answer.best})

    def _question(self, target: Target, like: Trial) -> Run:
        """Return the run as the target would have it, with `like` as its winner."""
        run = self._run.model_copy(update={"best": like})
        if like.confirmed and like != self._run.best:  # It may have been chosen for a smaller card.
            run = run.model_copy(update={"budget_bytes": like.worst_peak_bytes})
        if target.changes_workload(run):
            run = run.model_copy(update={"workload": run.workload.model_copy(update=target.workload), "trials": ()})
        return run

    def _answer(self, question: Run, target: Target) -> Run:
        """Return the saved answer to the question, or measure one."""
        name = f"alternative-{_key(question, target)}.json"
        kept = _read(self._folder / name, target)
        if kept and kept.complete:
            return kept
        try:
            with explaining_a_full_disk(self._folder):
                file = self._writable_folder() / name
                # Every rank of a job asks at once. The first one measures, and the others then read its answer.
                with folder_lock(file.parent).acquire(timeout=-1):
                    return self._finish_answer(question, target, file)
        except OSError as error:
            raise BadInput(
                f"Cannot write to {error.filename or self._folder} ({error.strerror}). Copy the run to another folder."
            ) from None

    def _finish_answer(self, question: Run, target: Target, file: Path) -> Run:
        """Measure whatever the answer in this file still lacks."""
        kept = _read(file, target)
        if kept and kept.complete:
            return kept
        from autofit.api.alternative_search import search_for_target

        with tempfile.TemporaryDirectory(prefix=".scratch-", dir=file.parent) as scratch:
            return search_for_target(
                question,
                target,
                earlier=kept.trials if kept else (),
                inputs=None if target.changes_workload(self._run) else self._inputs,
                scratch=Path(scratch),
                save=lambda run: write_run(run, file),
            )

    def _writable_folder(self) -> Path:
        if os.access(self._folder, os.W_OK):
            return self._folder
        from huggingface_hub import cached_assets_path

        return cached_assets_path("autofit", "alternatives")


def _key(question: Run, target: Target) -> str:
    """Hash all that the answer follows from, since the folder may later hold another search."""
    assert question.best is not None
    about_the_run = question.model_dump_json(include={"workload", "environment", "budget_bytes", "choices", "prefer"})
    parts = about_the_run, sorted(question.best.knobs.items()), target.name, sorted(target.choices.items())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _read(file: Path, target: Target) -> Run | None:
    """Return a saved answer, or None if the file is missing, damaged or no answer to the question."""
    try:
        kept = read_run(file)
    except BadInput:
        return None
    if not kept.workload.owner.can_be_rebuilt:  # Its knobs were not checked on opening, as a search's are.
        return None
    if kept.best is not None and not (kept.best.confirmed and target.expresses(kept.best)):
        return None
    return kept
