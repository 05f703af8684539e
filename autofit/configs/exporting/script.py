"""A winner as a Python script. It calls the builder that the trials called, so it can say every candidate."""

import textwrap
from pathlib import Path

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.records.trust import needs_trust
from autofit.records.winner_code import NO_WEIGHTS_FOUND, lacks_weights, training_code
from autofit.spec.knobs import KNOBS
from autofit.spec.workload import Workload
from autofit.values import format_setting

REHEARSAL_STEPS = 3

_REHEARSAL = """\
import random

import datasets

import autofit


def random_row():
    ids = {random_ids}{last_token}
    return {{{columns}}}


# Put your own tokenized rows here, of up to {seq} tokens, and take out max_steps.
print("No data is given, so this is a rehearsal on random tokens.")
dataset = datasets.Dataset.from_list([random_row() for _ in range({count})])"""

_REHEARSAL_OF_PROMPTS = """\
import datasets

import autofit


def reward(completions, **columns):
    return [float(len(completion)) for completion in completions]


# Put your own reward above and your own prompts here, and take out max_steps.
print("No rewards are given, so this is a rehearsal that rewards length.")
dataset = datasets.Dataset.from_list([{{"prompt": "Hello"}}] * {count})"""


def script_for(run: Run, winner: Trial, folder: Path) -> tuple[str, list[str]]:
    """Return the script, and remarks on it. The only text of the user's in it is the folder, as a literal."""
    workload = run.workload
    has_data = workload.trains_on_its_data
    comments = ["Other TrainingArguments go here too."]
    fields: dict[str, object] = {}
    if has_data:
        comments.insert(0, "It reads the data that the search read.")
    else:
        fields["max_steps"] = REHEARSAL_STEPS
    if not run.origin:  # A config has its own.
        kind = workload.trainer_kind
        fields["learning_rate"] = 1e-6 if kind.has_reference or kind.generates else 5e-5
    training = training_code(
        workload,
        folder,
        comments=comments,
        needs_dataset=not has_data,
        why_random_weights=_why_random_weights(workload),
        fields=fields,
    )
    opening = "import autofit" if has_data else _rehearsal(workload)
    return f"{_docstring(winner)}\n\n{opening}\n\n{training}\ntrainer.save_model()\n", _remarks(run)


def _why_random_weights(workload: Workload) -> str | None:
    if lacks_weights(workload):
        return NO_WEIGHTS_FOUND
    if workload.weights == "random" and not workload.trains_on_its_data:
        return "A rehearsal needs no download. To fine-tune, remove this."
    return None


def _docstring(winner: Trial) -> str:
    # Each value is read again as if it were typed, so that none can end the docstring.
    knobs = {knob: KNOBS[knob].read(knob, value) for knob, value in winner.knobs.items() if knob in KNOBS}
    settings = " ".join(format_setting(knob, value) for knob, value in knobs.items())
    paragraphs = [
        "Trains with the settings that autofit measured:",
        textwrap.fill(settings, 100, break_on_hyphens=False),
    ]
    mode = winner.candidate.checkpointing
    if mode != "none":
        paragraphs.append(f"It checkpoints with use_reentrant={mode == 'reentrant'}.")
    return '"""' + "\n\n".join(paragraphs) + '\n"""'


def _remarks(run: Run) -> list[str]:
    workload = run.workload
    remarks = ["The script reads the run's folder, so keep that in place."]
    if workload.trainer_kind.generates:
        remarks.append(f"It has no prompts or rewards of yours yet, and takes {REHEARSAL_STEPS} steps on stand-ins.")
    elif not workload.trains_on_its_data:
        remarks.append(f"It has no data yet, and takes {REHEARSAL_STEPS} steps on random tokens.")
    if _why_random_weights(workload):
        remarks.append('It starts from random weights, as the trials did. To fine-tune, set weights="real".')
    if run.origin:
        remarks.append("It reads the learning rate and the like from your config, so keep that in place too.")
    if needs_trust(workload):
        remarks.append("This model runs its own code. Once you have read it, export with trust_remote_code=true.")
    return remarks


def _rehearsal(workload: Workload) -> str:
    """Return the imports, and the code that makes `dataset` of one step's random rows."""
    if workload.trainer_kind.generates:
        return _REHEARSAL_OF_PROMPTS.format(count=workload.generation_batch_size or workload.effective_batch)
    last_token = ""
    config = _text_config(workload)
    if workload.task_type.predicts_class and config.get("is_encoder_decoder"):  # These classify from the end token.
        end_token = config.get("eos_token_id")
        last_token = f"\n    ids[-1] = {end_token if isinstance(end_token, int) else 2}"
    return _REHEARSAL.format(
        random_ids=_random_ids(workload, workload.seq),
        last_token=last_token,
        columns=_columns(workload),
        seq=workload.seq,
        count=workload.effective_batch,
    )


def _random_ids(workload: Workload, length: int) -> str:
    # The middle of the vocabulary: special tokens sit at either edge.
    vocabulary = workload.vocabulary or 256
    return f"random.choices(range({vocabulary // 2}, {vocabulary * 7 // 8}), k={length})"


def _columns(workload: Workload) -> str:
    """Return the source of a row's entries, which are made from the tokens `ids`."""
    if source := workload.trainer_kind.random_row_source:
        return source
    return f'"input_ids": ids, "attention_mask": [1] * len(ids), "labels": {_labels(workload)}'


def _labels(workload: Workload) -> str:
    if workload.task_type.has_target:
        return _random_ids(workload, workload.target_seq or workload.seq)
    if not workload.task_type.predicts_class:
        return "ids"
    if _text_config(workload).get("problem_type") == "multi_label_classification":
        return f"[0.0] * {workload.num_labels}"
    return "0.0" if workload.num_labels == 1 else "0"


def _text_config(workload: Workload) -> dict[str, object]:
    return workload.config.get("text_config") or workload.config
