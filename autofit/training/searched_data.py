"""For `result.trainer()`: the data that the search read, tokenized as it was then, unless the user brings their own."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import datasets

from autofit.data.files import open_data
from autofit.data.pairs import tokenizing_for
from autofit.data.tokens import Row, load_tokenizer
from autofit.errors import BadInput
from autofit.training.data import PadToLongest
from autofit.training.sft import token_naming_tokenizer
from autofit.workload.lengths import DataFacts
from autofit.workload.workload import Workload


def searched_data(workload: Workload, config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for the trainer."""
    found: dict[str, Any] = {}
    if "train_dataset" not in given and workload.trains_on_its_data:
        for name, key in (("train_dataset", "data"), ("eval_dataset", "eval_data")):
            if (facts := getattr(workload, key)) and facts.source:
                found[name] = _tokenized(key, facts, workload)
    if not workload.in_trl:
        pads_by_itself = given.get("processing_class") is not None and not found
        return found | ({} if pads_by_itself else {"data_collator": PadToLongest.of(config)})
    if "processing_class" not in given:
        rows = given.get("train_dataset", found.get("train_dataset"))
        if rows is None:
            raise BadInput(
                f"{workload.objective_type.trl_name}Trainer needs its data from the start. Pass train_dataset=."
            )
        try:
            found["processing_class"] = load_tokenizer(workload)
        except BadInput:
            if not {"input_ids", "chosen_ids"} & next(iter(rows)).keys():
                raise
            found["processing_class"] = token_naming_tokenizer()
    return found


def _tokenized(key: str, facts: DataFacts, workload: Workload) -> Any:
    def rows() -> Iterator[Row]:
        yield from tokenizing_for(workload).rows(open_data(key, facts.source, facts.subset, facts.split).records)

    if facts.is_sampled:
        return datasets.IterableDataset.from_generator(rows)
    # Not `from_generator`, whose cache would outlive a change to the file.
    every_row = rows()
    chunks = iter(lambda: list(itertools.islice(every_row, 10_000)), [])
    return datasets.concatenate_datasets([datasets.Dataset.from_list(chunk) for chunk in chunks])
