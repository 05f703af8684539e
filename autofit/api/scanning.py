"""Reading the data that the settings name, for a search, a plan or a check."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from autofit.data.files.folders import listed
from autofit.data.files.sources import open_data
from autofit.data.packing import packed
from autofit.data.row_shapes import tokenizing_for
from autofit.data.sample import Sample
from autofit.data.scan import scan_source
from autofit.data.tokenizing.tokenizer import why_no_tokenizer
from autofit.errors import BadInput
from autofit.quiet import quiet_libraries
from autofit.report.terminal.progress import Progress
from autofit.report.wording.data_scan import reading_lines
from autofit.runner.messages import TrialInputs
from autofit.safe_text import one_line
from autofit.spec.columns import columns_by_part
from autofit.spec.lengths import DataFacts
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload


class _Source(NamedTuple):
    key: str
    """The setting that names it: data or eval_data."""
    data: object
    subset: str | None
    split: str | None


def check_data(workload: Workload, settings: Settings) -> None:
    """Raise any error that a first row shows, before the seconds that a worker or a trace takes to start."""
    sources = _sources(settings)
    if not (sources or workload.tokenizer):
        return
    no_tokenizer = why_no_tokenizer(workload)
    if no_tokenizer and workload.tokenizer:
        raise no_tokenizer
    for source in sources:
        # Any other may be slow to open, which is worth it only to report a missing tokenizer.
        if not (_is_at_hand(source.data) or (no_tokenizer and _can_be_read_twice(source.data))):
            continue
        with quiet_libraries():
            records = open_data(source.key, source.data, source.subset, source.split, workload.columns).records
            for place, row in itertools.islice(records, 1):
                if tokenizing_for(workload).needs_tokenizer(row, place) and no_tokenizer:
                    raise no_tokenizer


def _is_at_hand(data: object) -> bool:
    if isinstance(data, str):
        return os.path.exists(data)
    return isinstance(data, Sequence)


def _can_be_read_twice(data: object) -> bool:
    """Whether it is a name or a set of the `datasets` library. Reading any other may use up a row."""
    return isinstance(data, str) or hasattr(data, "features")


def with_data(
    workload: Workload, settings: Settings, tokenizer: Any = None, in_order: bool = False
) -> tuple[Workload, TrialInputs]:
    """Scan the data, and return the workload with its facts, and the samples for trials. The task must be settled.

    `in_order` says that the trainer does not shuffle.
    """
    if workload.assistant_only and not workload.task_type.is_causal:
        raise BadInput(f"assistant_only=true is for a causal model's conversations, not {workload.task}. Leave it out.")
    samples = {source.key: _scan(source, workload, tokenizer, in_order) for source in _sources(settings)}
    training = samples.get("data")
    evaluation = samples.get("eval_data")
    if training and evaluation and "split" not in columns_by_part(workload.columns):
        _refuse_training_rows(training.facts, evaluation.facts)
    facts = {"data": training.facts if training else None, "eval_data": evaluation.facts if evaluation else None}
    inputs = TrialInputs(sample=training, evaluation_samples=(evaluation,) if evaluation else ())
    return workload.model_copy(update=facts), inputs


def with_data_again(workload: Workload) -> tuple[Workload, TrialInputs]:
    """Scan a saved run's data again. The run holds its lengths, and none of its rows."""
    data = workload.data
    eval_data = workload.eval_data
    if any(facts is not None and facts.source is None for facts in (data, eval_data)):
        raise BadInput("This run's data was handed over in Python, so it cannot be read again. Search again.")
    settings = Settings(
        data=data.source if data else None,
        subset=data.subset if data else None,
        split=data.split if data else None,
        eval_data=eval_data.source if eval_data else None,
    )
    return with_data(workload, settings)


def _sources(settings: Settings) -> list[_Source]:
    sources = []
    if settings.data is not None:
        sources.append(_Source("data", settings.data, subset=settings.subset, split=settings.split))
    if settings.eval_data is not None:
        is_same = isinstance(settings.data, str) and settings.data == settings.eval_data
        subset = settings.subset if is_same else None
        sources.append(_Source("eval_data", settings.eval_data, subset=subset, split=None))
    return sources


def _refuse_training_rows(data: DataFacts, evaluation: DataFacts) -> None:
    """Refuse a folder or a hub id that holds the other set's rows. One file for both is a choice, and is allowed."""
    if data.source is None or evaluation.source is None:
        return
    is_same_source = data.source == evaluation.source
    if is_same_source and os.path.isfile(data.source):
        return
    trained_on = _files_by_path(data)
    shared = [name for path, name in _files_by_path(evaluation).items() if path in trained_on]
    if is_same_source and data.split_read and data.split_read == evaluation.split_read:
        shared.append(f"its split {data.split_read}")
    if shared:
        raise BadInput(
            f"eval_data={evaluation.source} would be {listed(shared)}, which data= trains on. Name the training rows "
            "and the held-out rows apart, or leave eval_data out."
        )


def _files_by_path(facts: DataFacts) -> dict[str, str]:
    """Map the real path of each file that was read to its name."""
    source = facts.source or ""
    files = {}
    for name in facts.files:
        path = source if os.path.isfile(source) else os.path.join(source, name)
        files[os.path.realpath(path)] = name
    return files


def _scan(source: _Source, workload: Workload, tokenizer: Any, in_order: bool) -> Sample:
    progress = Progress()
    with quiet_libraries(), progress.scanning(source.key) as on_rows:
        sample = scan_source(
            source.key, source.data, workload, on_rows, tokenizer, in_order, subset=source.subset, split=source.split
        )
    for line in reading_lines(source.key, sample.facts):
        progress.console.print(one_line(line), soft_wrap=True)
    return packed(sample, workload) if workload.packing else sample
