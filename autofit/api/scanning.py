"""Reading the data that the settings name, for a search, a plan or a check."""

from typing import Any

from autofit.data.packing import packed
from autofit.data.sample import Sample
from autofit.data.scan import scan_source
from autofit.errors import BadInput
from autofit.quiet import quiet_libraries
from autofit.report.progress import Progress
from autofit.runner.messages import TrialInputs
from autofit.workload.lengths import DataFacts
from autofit.workload.settings import Settings
from autofit.workload.workload import Workload


def with_data(workload: Workload, settings: Settings, tokenizer: Any = None) -> tuple[Workload, TrialInputs]:
    """The workload's task must be settled."""
    same_source = isinstance(settings.data, str) and settings.data == settings.eval_data
    sample = _scan("data", settings.data, workload, tokenizer, settings.subset, settings.split)
    subset = settings.subset if same_source else None
    evaluation = _scan("eval_data", settings.eval_data, workload, tokenizer, subset, None)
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


def _scan(
    key: str, source: object, workload: Workload, tokenizer: Any, subset: str | None, split: str | None
) -> Sample | None:
    if source is None:
        return None
    with quiet_libraries(), Progress().scanning(key) as on_rows:
        sample = scan_source(key, source, workload, on_rows, tokenizer, subset=subset, split=split)
    return packed(sample, workload) if workload.packing else sample
