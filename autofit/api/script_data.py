"""The samples for tuning: from the user's own data sets, through whatever their trainer does to them."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import datasets
import torch
import transformers

from autofit.api.scanning import with_data
from autofit.data.cutting import can_cut, last_tokens
from autofit.data.row_shapes import row_shape_of
from autofit.data.sample import Kept, Sample
from autofit.data.scan import STREAM_ROWS, rows_by_place, scan_dataset, with_the_longest_possible
from autofit.errors import BadInput
from autofit.report.terminal.progress import Progress
from autofit.runner.local import LocalRunner
from autofit.runner.messages import TrialInputs
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.trainers.isolation import isolated
from autofit.trainers.random_rows import PadToLongest
from autofit.trainers.script import Script
from autofit.tuning.digest import digest

_KEYS = {"train_dataset": "data", "eval_dataset": "eval_data"}
_SHORT_ROW_TOKENS = 512
_HASHED_ROWS = 1000


class ScriptData:
    """Create it before the script is copied for the workers, because it may give the script a collator."""

    def __init__(self, script: Script, given: dict[str, Any], workload: Workload, settings: Settings) -> None:
        """`given` holds the user's train_dataset and eval_dataset. `settings` may name data in their place."""
        self._script = script
        self._workload = workload
        self.train_dataset = given.get("train_dataset")
        given = script.rows_for_trials(given, settings)
        self._given = {name: _read_apart(dataset) for name, dataset in given.items() if dataset is not None}
        self._is_stream: dict[str, bool] = {}
        self._in_order = script.has_rows_in_steps or _trains_in_order(script.args, given.get("train_dataset"))
        self._main_input = getattr(script.model, "main_input_name", "input_ids")
        self._check_is_enough(settings)
        self._check_first_rows()

        if script.lacks_collator:
            # Trainer could not take these as they are. The user will tokenize them, about as `data=` does.
            raw = [name for name, rows in self._given.items() if self._is_raw(_first_row(name, rows))]
            settings = settings.changed(**{_KEYS[name]: self._given.pop(name) for name in raw})
        _, named = with_data(workload, settings, script.parts.get("processing_class"), self._in_order)
        if (named.sample or named.evaluation_samples) and script.lacks_collator:
            script.parts["data_collator"] = PadToLongest.of(script.model.config)
        self._samples: dict[str, list[Sample]] = {
            "train_dataset": [named.sample] if named.sample else [],
            "eval_dataset": list(named.evaluation_samples),
        }

        if script.has_rows_to_prepare:  # `finish` scans them, once a worker has prepared them.
            self._given = {name: self._as_table(name, rows) for name, rows in self._given.items()}
        else:
            self._scan(self._given, self._collator)

    @functools.cached_property
    def _collator(self) -> Any:
        return isolated(self._script.parts.get("data_collator") or transformers.default_data_collator)

    def key_parts(self) -> dict[str, str]:
        """Digest each set's lengths. Of rows that a worker has yet to tokenize, digest the text."""
        parts = {}
        for name, samples in self._samples.items():
            if self._script.has_rows_to_prepare and name in self._given:
                parts[f"the rows of {name}"] = digest(_contents_of(self._given[name]))
            elif samples:
                parts[f"the lengths of {name}"] = digest([_sizes_in(one) for each in samples for one in each.sets()])
        return parts

    def short_batch(self) -> dict[str, Any] | None:
        """Return a batch of the shortest row, on which a model runs at little cost, or None if there is none."""
        for sample in self._samples["train_dataset"]:
            row = sample.shortest.row
            if sample.shortest.size.length > _SHORT_ROW_TOKENS and not can_cut(row):
                continue
            with contextlib.suppress(Exception):  # If the collator is at fault, the first trial says so.
                if can_cut(row):
                    row = last_tokens(row, _SHORT_ROW_TOKENS)
                return dict(self._collator([row]))
        return None

    def finish(self, runner: LocalRunner, file: Path) -> tuple[Workload, TrialInputs]:
        """Return the workload with its data, and the trials' inputs. The script must have been copied to `file`."""
        if self._script.has_rows_to_prepare and self._given:
            # Building an SFTTrainer here would change the model and reseed the process, so a worker does it.
            with Progress().relaying("SFTTrainer is preparing the data") as relay:
                arguments = (file, self._script.args.device.type, cloudpickle.dumps(self._given))
                prepared, collator = cloudpickle.loads(
                    runner.call("autofit.worker.inspection:prepare_for_sft", *arguments, relay=relay)
                )
            self._scan(prepared, self._collator if self._script.parts.get("data_collator") else collator)
        self._file = file
        return self._inputs()

    def fullest_of_media(self) -> Kept | None:
        """Return the training row with the most images or audio, if rows have any."""
        for sample in self._samples["train_dataset"]:
            if sample.facts.has_media:
                return sample.front[-1]
        return None

    def in_positions(self, positions: int) -> tuple[Workload, TrialInputs] | None:
        """Size rows that have no text by their patches or frames, of which the fullest has `positions`.

        Until now they were sized by their elements. Return None for rows that have text.
        """
        fullest = self.fullest_of_media()
        if fullest is None or not positions or self._main_input == "input_ids":
            return None
        elements_per_position = fullest.size.length / positions
        for name, samples in self._samples.items():
            self._samples[name] = [sample.in_units_of(elements_per_position) for sample in samples]
        return self._inputs()

    def _inputs(self) -> tuple[Workload, TrialInputs]:
        training = next(iter(self._samples["train_dataset"]), None)
        evaluation = tuple(self._samples["eval_dataset"])
        evaluation_facts = [each.facts for each in evaluation]
        largest = max(evaluation_facts, key=lambda facts: facts.rows * facts.inputs.longest, default=None)
        facts = {"data": training.facts if training else None, "eval_data": largest}
        workload = self._workload.model_copy(update=facts).at_its_longest()
        return workload, TrialInputs(sample=training, evaluation_samples=evaluation, script=self._file)

    def _check_is_enough(self, settings: Settings) -> None:
        """Refuse a set that is given twice, or that is missing and cannot be made up."""
        args = self._script.args
        for name, key in _KEYS.items():
            if name in self._given and getattr(settings, key) is not None:
                raise BadInput(f"{name} and {key} are both given. Keep one.")
        if "train_dataset" not in self._given and settings.data is None:
            if not settings.seq and getattr(args, "max_length", None) is None:
                raise BadInput("Tuning needs to know how long the rows are. Pass train_dataset=, or seq=2048.")
            if self._workload.task is None or self._main_input != "input_ids":
                kind = type(self._script.model).__name__
                raise BadInput(f"autofit cannot make up rows for a {kind}. Pass train_dataset=.")
        has_evaluation_set = "eval_dataset" in self._given or settings.eval_data is not None
        if self._script.parts.get("compute_metrics") and args.eval_strategy != "no" and not has_evaluation_set:
            raise BadInput("The predictions for compute_metrics grow with the evaluation set. Pass eval_dataset= too.")

    def _check_first_rows(self) -> None:
        for name, rows in self._given.items():
            row = _first_row(name, rows)
            if isinstance(row, Mapping) and self._script.has_rows_to_prepare:
                filled = [column for column in row if row[column] is not None]
                row_shape_of(self._workload).refuse_other_training(filled, name)

    def _is_raw(self, row: Any) -> bool:
        return isinstance(row, Mapping) and self._main_input not in row

    def _as_table(self, name: str, rows: Any) -> Any:
        """Return the rows as a `datasets.Dataset`, which a worker can be sent. A stream gives only its start."""
        if isinstance(rows, Mapping):
            return {key: self._as_table(name, each) for key, each in rows.items()}
        if isinstance(rows, datasets.Dataset):
            return rows
        if hasattr(rows, "__len__"):
            self._is_stream[name] = False
            return datasets.Dataset.from_list(list(itertools.islice(rows, len(rows))))
        start = list(itertools.islice(rows, STREAM_ROWS + 1))
        self._is_stream[name] = len(start) > STREAM_ROWS
        return datasets.Dataset.from_list(start[:STREAM_ROWS])

    def _scan(self, prepared: dict[str, Any], collator: Any) -> None:
        scanner = self._script.scanner(self._workload.effective_batch)
        for name, given in prepared.items():
            sets = given.values() if isinstance(given, Mapping) else [given]
            if scanner:  # Training draws from all its sets, where each evaluation has one.
                with Progress().scanning(name) as on_rows:
                    wholes = [given] if name == "train_dataset" else sets
                    self._samples[name] = [scanner.sample_of(name, each, on_rows) for each in wholes]
                continue
            self._samples[name] = [self._sample_of(name, rows, collator) for rows in sets]

    def _sample_of(self, name: str, rows: Any, collator: Any) -> Sample:
        args = self._script.args
        workload = self._workload
        columns = self._script.columns
        flattens = getattr(collator, "padding_free", isinstance(collator, transformers.DataCollatorWithFlattening))
        has_target = workload.task_type.has_target
        ordered_step_rows = workload.effective_batch if self._in_order and name == "train_dataset" else None
        with Progress().scanning(name) as on_rows:
            sampler, is_sampled = scan_dataset(name, rows, collator, columns, has_target, on_rows, ordered_step_rows)
        sequences = workload.trainer_kind.sequences
        longest = sequences * (getattr(args, "max_length", None) or 0)
        sample = sampler.finish(
            workload.effective_batch,
            pads=not flattens,
            groups_by_length=args.train_sampling_strategy == "group_by_length",
            is_sampled=is_sampled or self._is_stream.get(name, False),
            truncated_rows=0 if workload.packing else sampler.rows_of_length(longest),
            sequences=sequences,
            shape=workload.trainer_kind.prepared_shape,
        )
        return with_the_longest_possible(sample, workload)


def _sizes_in(sample: Sample) -> object:
    facts = sample.facts
    extremes = sorted(kept.size for kept in (*sample.longest, *sample.largest, *sample.front))
    return facts.rows, facts.inputs, facts.targets, facts.tokens_per_row, facts.padded_per_row, extremes


def _contents_of(rows: Any) -> object:
    if isinstance(rows, Mapping):
        return {name: _contents_of(each) for name, each in rows.items()}
    contents = hashlib.sha256()
    for table in rows.with_format("arrow").iter(batch_size=_HASHED_ROWS):
        for batch in table.to_batches():
            contents.update(batch.serialize())
    return rows.column_names, contents.hexdigest()


def _trains_in_order(args: transformers.TrainingArguments, dataset: Any) -> bool:
    """Say whether Trainer takes the rows as they come. A sampler of the user's is not run, since it may keep state."""
    if args.train_sampling_strategy == "sequential":
        return True
    if dataset is None:
        return False
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")


def _read_apart(dataset: Any) -> Any:
    """Return what to read in place of a data set. One of the user's class may draw numbers or count as it is read."""
    is_users_class = isinstance(dataset, torch.utils.data.Dataset) and not isinstance(dataset, datasets.IterableDataset)
    return isolated(dataset) if is_users_class else dataset


def _first_row(name: str, rows: Any) -> Any:
    if isinstance(rows, Mapping):  # Several evaluation sets, by name.
        rows = next(iter(rows.values()), [])
    if isinstance(rows, str | Path):
        raise BadInput(f"{name} takes a data set. For a file or a hub id, use {_KEYS[name]}=.")
    if hasattr(rows, "__next__"):
        raise BadInput(f"{name} can be read only once, and tuning would use up its rows. Pass a data set.")
    for _, row in rows_by_place(name, rows):
        return row
    raise BadInput(f"{name} has no rows.")
