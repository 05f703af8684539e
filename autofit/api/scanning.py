"""Reading the data that the settings name, for a search, a plan or a check."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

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


def check_data(workload: Workload, settings: Settings) -> None:
    """What a first row shows, before the seconds that a worker or a trace takes to start."""
    if workload.tokenizer and (error := why_no_tokenizer(workload)):
        raise error
    sources = list(_sources(settings))
    missing = why_no_tokenizer(workload) if sources and not workload.tokenizer else None
    for key, source, subset, split in sources:
        is_at_hand = os.path.exists(source) if isinstance(source, str) else isinstance(source, Sequence)
        if not (is_at_hand or (missing and (isinstance(source, str) or hasattr(source, "features")))):
            continue  # Opening it is slow, or would use up a row.
        with quiet_libraries():
            for place, row in itertools.islice(open_data(key, source, subset, split, workload.columns).records, 1):
                if tokenizing_for(workload).needs_tokenizer(row, place) and missing:
                    raise missing


def with_data(workload: Workload, settings: Settings, tokenizer: Any = None) -> tuple[Workload, TrialInputs]:
    """The workload's task must be settled."""
    if workload.assistant_only and not workload.task_type.is_causal:
        raise BadInput(f"assistant_only=true is for a causal model's conversations, not {workload.task}. Leave it out.")
    found = {key: _scan(key, source, workload, tokenizer, *part) for key, source, *part in _sources(settings)}
    sample, evaluation = found.get("data"), found.get("eval_data")
    if sample and evaluation and "split" not in columns_by_part(workload.columns):
        _refuse_training_rows(sample.facts, evaluation.facts)
    sets = (evaluation,) if evaluation else ()
    facts = {"data": sample and sample.facts, "eval_data": evaluation and evaluation.facts}
    return workload.model_copy(update=facts), TrialInputs(sample=sample, evaluation_samples=sets)


def with_data_again(workload: Workload) -> tuple[Workload, TrialInputs]:
    """A saved run holds the lengths of its data, and none of the rows."""
    data, eval_data = workload.data or _NONE, workload.eval_data or _NONE
    if any(facts is not _NONE and facts.source is None for facts in (data, eval_data)):
        raise BadInput("This run's data was handed over in Python, so it cannot be read again. Search again.")
    settings = Settings(data=data.source, eval_data=eval_data.source, subset=data.subset, split=data.split)
    return with_data(workload, settings)


_NONE = DataFacts.model_construct()


def _sources(settings: Settings) -> Iterator[tuple[str, object, str | None, str | None]]:
    """Each with its key, its subset and its split."""
    if settings.data is not None:
        yield "data", settings.data, settings.subset, settings.split
    if settings.eval_data is not None:
        is_same = isinstance(settings.data, str) and settings.data == settings.eval_data
        yield "eval_data", settings.eval_data, settings.subset if is_same else None, None


def _refuse_training_rows(data: DataFacts, evaluation: DataFacts) -> None:
    """One file for both is a choice. A folder or a hub id that holds the other's rows is a mistake."""
    if (
        data.source is None
        or evaluation.source is None
        or (data.source == evaluation.source and os.path.isfile(data.source))
    ):
        return
    shared = [name for path, name in _paths(evaluation).items() if path in _paths(data)]
    is_same_split = data.source == evaluation.source and data.split_read and data.split_read == evaluation.split_read
    if is_same_split:
        shared.append(f"its split {data.split_read}")
    if shared:
        raise BadInput(
            f"eval_data={evaluation.source} would be {listed(shared)}, which data= trains on. Name the training rows "
            "and the held-out rows apart, or leave eval_data out."
        )


def _paths(facts: DataFacts) -> dict[str, str]:
    source = facts.source or ""
    return {
        os.path.realpath(source if os.path.isfile(source) else os.path.join(source, name)): name for name in facts.files
    }


def _scan(
    key: str, source: object, workload: Workload, tokenizer: Any, subset: str | None, split: str | None
) -> Sample:
    progress = Progress()
    with quiet_libraries(), progress.scanning(key) as on_rows:
        sample = scan_source(key, source, workload, on_rows, tokenizer, subset=subset, split=split)
    for line in reading_lines(key, sample.facts):
        progress.console.print(one_line(line), soft_wrap=True)
    return packed(sample, workload) if workload.packing else sample
