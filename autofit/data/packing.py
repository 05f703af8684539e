"""A sample as TRL packs it: several rows to one of `seq` tokens."""

import dataclasses

from autofit.data.sample import Sample, Size, keep
from autofit.data.scan import sample_of
from autofit.data.stretching import repeated_to
from autofit.spec.workload import Workload

_PACKED_ROWS = 16


def packed(sample: Sample, workload: Workload) -> Sample:
    import datasets
    import trl

    seq = workload.seq
    facts = sample.facts
    needed = min(max(len(sample.drawn), int(_PACKED_ROWS * seq / facts.tokens_per_row)), facts.rows)
    rows = [kept.row for kept in repeated_to(needed, sample.drawn)]
    found = sample_of(trl.pack_dataset(datasets.Dataset.from_list(rows), seq).to_list(), workload)

    # The whole set may pack more tightly than its sample: the worst row is full, and holds the longest sequence.
    longest = sample.longest[0].row
    length = min(seq, round(facts.rows * facts.tokens_per_row))
    full = {name: repeated_to(length, values) for name, values in longest.items()}
    first = min(len(longest["input_ids"]), length - 1)
    full["seq_lengths"] = [first, length - first]

    per_row = {name: getattr(found.facts, name) for name in ("tokens_per_row", "padded_per_row")}
    packing = {"is_packed": True, "unpacked_per_row": facts.tokens_per_row}
    facts = facts.model_copy(update=per_row | packing)
    return dataclasses.replace(found, facts=facts, longest=[keep(Size(length, length), full)], pads=False)
