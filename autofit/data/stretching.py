"""A sample whose longest row is made as long as a row can be, for data that may hold longer rows than were seen."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from autofit.data.sample import Kept, Sample, Size, is_target, keep
from autofit.data.tokenizing.pairs import full_pair, size_of_pair
from autofit.spec.workload import Workload


def with_a_full_row(sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
    """Repeat the tokens of the longest row up to `seq`. One that is not a plain list of tokens stays as it is."""
    if not isinstance(row.get("input_ids"), list) or np.ndim(row["input_ids"][0]):
        return sample
    size = sample.longest[0].size
    seq = max(workload.seq, size.length)
    target = max(workload.target_seq or 0, size.target) if size.target else 0
    full = dict(row)
    for name, values in row.items():
        if not isinstance(values, list):
            continue
        if target and is_target(name):
            full[name] = repeated_to(target, values)
        elif len(values) == len(row["input_ids"]):
            full[name] = repeated_to(seq, values)
    return _judged_at(seq, keep(Size(seq, seq, target), full), sample)


def with_a_full_pair(sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
    full = {**row, **full_pair(row["chosen_ids"], workload)}
    return _judged_at(workload.seq, keep(size_of_pair(full), full), sample)


def with_a_full_prompt(sample: Sample, row: Mapping[str, Any], workload: Workload) -> Sample:
    """Repeat the start of the longest row, so that it has `seq` tokens and still ends in its completion."""
    missing = workload.seq - len(row["input_ids"])
    if missing < 0 or not workload.target_seq:
        return sample
    full = {name: repeated_to(missing, list(values[:1])) + list(values) for name, values in row.items()}
    return _judged_at(workload.seq, keep(Size(workload.seq, workload.seq), full), sample)


def repeated_to(length: int, values: list[Any]) -> list[Any]:
    return list(itertools.islice(itertools.cycle(values), length))


def _judged_at(seq: int, longest: Kept, sample: Sample) -> Sample:
    facts = sample.facts.model_copy(update={"judged_at": seq})
    return dataclasses.replace(sample, facts=facts, longest=[longest])
