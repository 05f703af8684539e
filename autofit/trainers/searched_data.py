"""For `result.trainer()`: the data that the search read, tokenized as it was then, unless the user brings their own."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import transformers

from autofit.data.files.folders import listed
from autofit.data.files.sources import open_data
from autofit.data.row_shapes import tokenizing_for
from autofit.data.sample import Size
from autofit.data.tokenizing.tokenizer import load_tokenizer
from autofit.data.tokenizing.tokens import Row
from autofit.errors import BadInput
from autofit.spec.lengths import DataFacts
from autofit.spec.workload import Workload
from autofit.trainers.random_rows import PadToLongest, token_naming_tokenizer

_ROWS_AT_ONCE = 10_000
_AGAIN = "Search again, or put the data back as it was."


def searched_data(
    workload: Workload, config: Any, given: Mapping[str, Any], stand_ins: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Return the trainer's keywords for its data, to go with those that the user has `given`.

    The trainer saves its `processing_class`, so that is the tokenizer that makes the rows.
    """
    reads_data = "train_dataset" not in given and workload.trains_on_its_data
    own_tokenizer = given.get("processing_class")
    tokenizer = own_tokenizer
    if tokenizer is None and (workload.tokenizer or (reads_data and _has_text(workload))):
        tokenizer = load_tokenizer(workload)
    keywords = _datasets(workload, tokenizer, given, stand_ins) if reads_data else {}

    if workload.trainer_kind.prepares_rows:
        rows = given.get("train_dataset", keywords.get("train_dataset"))
        if rows is None:
            raise BadInput(f"{workload.trainer_class} needs its data from the start. Pass train_dataset=.")
        if tokenizer is None:
            tokenizer = _tokenizer_for_trl(workload, rows)
    elif keywords or own_tokenizer is None:  # With the user's rows and tokenizer, Trainer makes its own collator.
        keywords["data_collator"] = PadToLongest.of(config)
    if tokenizer is not None:
        keywords["processing_class"] = tokenizer
    return keywords


def _has_text(workload: Workload) -> bool:
    sets = (workload.data, workload.eval_data)
    return any(facts and facts.shape not in ("input_ids", "pairs of ids") for facts in sets)


def _datasets(
    workload: Workload, tokenizer: Any, given: Mapping[str, Any], stand_ins: Mapping[str, Any]
) -> dict[str, Any]:
    """Read and tokenize each set that the search read and the user has not given, unless it has a stand-in."""
    if isinstance(tokenizer, transformers.ProcessorMixin):
        tokenizer = tokenizer.tokenizer
    sources = [("train_dataset", "data", workload.data), ("eval_dataset", "eval_data", workload.eval_data)]
    found = {}
    for keyword, key, facts in sources:
        if keyword not in given and facts and facts.source:
            found[keyword] = stand_ins.get(keyword) or _tokenized(key, facts, workload, tokenizer)
    return found


def _tokenizer_for_trl(workload: Workload, rows: Any) -> Any:
    try:
        return load_tokenizer(workload)
    except BadInput:
        first_row = next(iter(rows))
        is_tokenized = "input_ids" in first_row or "chosen_ids" in first_row
        if not is_tokenized:
            raise
        return token_naming_tokenizer()


def _tokenized(key: str, facts: DataFacts, workload: Workload, tokenizer: Any) -> Any:
    def rows() -> Iterator[Row]:
        opened = open_data(key, facts.source, facts.subset, facts.split, workload.columns)
        files = opened.facts.get("files", ())
        if facts.files and files != facts.files:
            raise BadInput(f"{key} is now {listed(files)}, and the search read {listed(facts.files)}. {_AGAIN}")
        tokenizing = tokenizing_for(workload, tokenizer, key)
        for row in tokenizing.rows(opened.records):
            _check_was_measured(tokenizing.size_of(row), facts)
            yield row

    if facts.is_sampled:
        return datasets.IterableDataset.from_generator(rows)
    # Not `from_generator`, whose cache would outlive a change to the file.
    every_row = rows()
    parts = []
    while part := list(itertools.islice(every_row, _ROWS_AT_ONCE)):
        parts.append(datasets.Dataset.from_list(part))
        del part  # Before the next is read, since this memory counts against a CPU's budget.
    if not parts:
        raise BadInput(f"{facts.source} no longer has rows to learn from. Put them back, or pass train_dataset=.")
    return datasets.concatenate_datasets(parts)


def _check_was_measured(size: Size, facts: DataFacts) -> None:
    """Refuse a row that is longer than the search's longest, since it may not fit."""
    if facts.judged_at or facts.is_packed or facts.is_sampled:  # Memory was judged at the length that rows are cut to.
        return
    for length, measured in ((size.length, facts.inputs), (size.target, facts.targets)):
        if measured and length > measured.longest:
            raise BadInput(
                f"{facts.source} now has a row of {length // facts.sequences:,} tokens, and the longest that the "
                f"search measured had {measured.longest // facts.sequences:,}, so it may not fit. {_AGAIN}"
            )
