"""The samples for tuning: from the user's own data sets, through whatever their trainer does to them."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import datasets
import transformers

from autofit.api.scanning import with_data
from autofit.data.sample import Sample
from autofit.data.scan import STREAM_ROWS, scan_datasets, with_the_longest_possible
from autofit.data.shapes import refuse_other_training
from autofit.errors import BadInput
from autofit.report.progress import Progress
from autofit.runner.local import LocalRunner
from autofit.runner.messages import TrialInputs
from autofit.training.data import PadToLongest
from autofit.tuning.script import Script
from autofit.workload.settings import Settings
from autofit.workload.workload import Workload

_KEYS = {"train_dataset": "data", "eval_dataset": "eval_data"}


class ScriptData:
    """It may give the script a collator, so it comes before the script is copied."""

    def __init__(self, script: Script, given: dict[str, Any], workload: Workload, settings: Settings) -> None:
        self._script, self._workload = script, workload
        self._given = {name: dataset for name, dataset in given.items() if dataset is not None}
        self._samples: dict[str, Sample] = {}
        self._is_stream: dict[str, bool] = {}
        self._check(settings)
        self._awaits_sft = script.is_sft and script.built is None
        if not script.is_sft and script.built is None and not script.parts.get("data_collator"):
            # Trainer could not take these as they are. The user will tokenize them, about as `data=` does.
            raw = [name for name, rows in self._given.items() if "input_ids" not in _first_row(name, rows)]
            settings = settings.changed(**{_KEYS[name]: self._given.pop(name) for name in raw})
        _, named = with_data(workload, settings, script.parts.get("processing_class"))
        if (named.sample or named.evaluation_sample) and not (script.is_sft or script.parts.get("data_collator")):
            script.parts["data_collator"] = PadToLongest.of(script.model.config)
        pairs = zip(_KEYS, (named.sample, named.evaluation_sample), strict=True)
        self._samples = {name: sample for name, sample in pairs if sample}
        if self._awaits_sft:
            self._given = {name: self._as_table(name, rows) for name, rows in self._given.items()}
        else:
            self._scan(self._given, script.parts.get("data_collator") or transformers.default_data_collator)

    def finish(self, runner: LocalRunner, file: Path) -> tuple[Workload, TrialInputs]:
        """SFTTrainer cannot be built here, as that would change the model and reseed the process."""
        if self._awaits_sft and self._given:
            with Progress().relaying("SFTTrainer is preparing the data") as relay:
                kind = self._script.args.device.type
                call = ("autofit.worker.inspection:prepare_for_sft", file, kind, cloudpickle.dumps(self._given))
                prepared, collator = cloudpickle.loads(runner.call(*call, relay=relay))
            self._scan(prepared, self._script.parts.get("data_collator") or collator)
        sample, evaluation = map(self._samples.get, _KEYS)
        workload = self._workload.model_copy(
            update={"data": sample and sample.facts, "eval_data": evaluation and evaluation.facts}
        )
        return workload.at_its_longest(), TrialInputs(sample=sample, evaluation_sample=evaluation, script=file)

    def _check(self, settings: Settings) -> None:
        for name, key in _KEYS.items():
            if name in self._given and getattr(settings, key) is not None:
                raise BadInput(f"{name} and {key} are both given. Keep one.")
        if "train_dataset" not in self._given and settings.data is None:
            if not settings.seq and getattr(self._script.args, "max_length", None) is None:
                raise BadInput("Tuning needs to know how long the rows are. Pass train_dataset=, or seq=2048.")
            if self._workload.task is None:
                kind = type(self._script.model).__name__
                raise BadInput(f"autofit cannot make up rows for a {kind}. Pass train_dataset=.")
        args, has_evaluation_set = self._script.args, "eval_dataset" in self._given or settings.eval_data is not None
        if self._script.parts.get("compute_metrics") and args.eval_strategy != "no" and not has_evaluation_set:
            raise BadInput("The predictions for compute_metrics grow with the evaluation set. Pass eval_dataset= too.")
        for name, rows in self._given.items():
            row = _first_row(name, rows)
            refuse_other_training([column for column in row if row[column] is not None], name)

    def _as_table(self, name: str, rows: Any) -> Any:
        if isinstance(rows, Mapping):
            return {key: self._as_table(name, each) for key, each in rows.items()}
        if isinstance(rows, datasets.Dataset):
            return rows
        start = list(itertools.islice(rows, len(rows) if hasattr(rows, "__len__") else STREAM_ROWS + 1))
        self._is_stream[name] = not hasattr(rows, "__len__") and len(start) > STREAM_ROWS
        return datasets.Dataset.from_list(start[:STREAM_ROWS] if self._is_stream[name] else start)

    def _scan(self, prepared: dict[str, Any], collator: Any) -> None:
        args, workload = self._script.args, self._workload
        flattens = getattr(collator, "padding_free", isinstance(collator, transformers.DataCollatorWithFlattening))
        for name, rows in prepared.items():
            with Progress().scanning(name) as on_rows:
                sampler, is_sampled = scan_datasets(name, rows, collator, workload.task_type.has_target, on_rows)
            sample = sampler.finish(
                workload.effective_batch,
                pads=not flattens,
                groups_by_length=args.train_sampling_strategy == "group_by_length",
                is_sampled=is_sampled or self._is_stream.get(name, False),
                truncated_rows=0 if workload.packing else sampler.rows_of_length(getattr(args, "max_length", None)),
            )
            self._samples[name] = with_the_longest_possible(sample, workload)


def _first_row(name: str, rows: Any) -> Mapping[str, Any]:
    rows = next(iter(rows.values()), []) if isinstance(rows, Mapping) else rows
    if isinstance(rows, str | Path):
        raise BadInput(f"{name} takes a data set. For a file or a hub id, use {_KEYS[name]}=.")
    if hasattr(rows, "__next__"):
        raise BadInput(f"{name} can be read only once, and tuning would use up its rows. Pass a data set.")
    row = next(iter(rows), None)
    if not isinstance(row, Mapping):
        raise BadInput(f"{name} has no rows." if row is None else f"{name} must have rows that are dicts.")
    return row
