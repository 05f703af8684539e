"""Running the backbone on a few rows at a time, so that a batch which must stay whole can fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from autofit import values
from autofit.errors import BadInput
from autofit.spec.keys import MAX_BATCH
from autofit.spec.knobs.knob import Candidate, Knob, Option, Rule, SearchContext, Value, always

EVERY_SIZE = "true"
"""The setting that searches `group_sizes`. It stays a word, because Python's True equals the size 1."""
_MOST_SIZES = 6


class GradientCaching(Knob):
    """rows that the backbone runs at once, twice, while the loss sees the whole micro-batch; true searches them"""

    name = "gradient_caching"
    is_extra = True
    is_tuned = True
    needs_trainer = True
    may_save_memory = True
    options = (
        Option(False),
        Option(
            EVERY_SIZE,
            label="gradient caching",
            meaning="the layers run on a few rows at a time, and again in backward; the loss sees all the rows",
            beyond_arguments="gradient caching",
            is_searched=False,
            is_traced=False,
        ),
    )

    def read(self, key: str, given: object) -> Any:
        if str(given).strip() == "1":  # One row, although other knobs read it as a yes.
            return 1
        try:
            return EVERY_SIZE if values.boolean(key, given) else False
        except BadInput:
            pass
        try:
            return values.whole_number(1, MAX_BATCH, 4)(key, given)
        except BadInput:
            raise BadInput(f"{key}={str(given)[:80]} is not false, true or a number of rows. Try {key}=4.") from None

    def option_for(self, value: Value) -> Option:
        off, on = self.options
        return replace(on, value=value) if value else off

    def label(self, candidate: Candidate) -> str:
        if not candidate.gradient_caching:
            return ""
        return f"gradient caching in groups of {candidate.gradient_caching}"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def rule(reason: str, breaks: Callable[[Candidate], object]) -> Rule:
            return Rule(f"gradient_caching {reason}", lambda c: c.gradient_caching and breaks(c), binds_tuning=True)

        if not context.model.has_backbone:
            yield rule("finds no transformers backbone whose rows can run apart", always)
        if context.model.has_code_in_backbone:
            yield rule("would show parts of the batch to your own code inside the backbone", always)
        yield rule("keeps a batch whole, which dynamic batching would regroup", lambda c: c.regroups)
        yield rule("needs compile=false", lambda c: c.compile)
        yield rule("is not measured under FSDP", lambda c: c.parallel == "fsdp")
        # A reentrant layer runs a backward of its own in each group, which DDP and hooks on its weights would see.
        yield rule("needs checkpointing=none or non-reentrant", lambda c: c.checkpointing == "reentrant")
        # These keep tensors by their own means, and so would keep those of every group.
        yield rule("needs recompute=layer", lambda c: c.recompute not in (None, "layer"))
        yield rule("needs offload=false", lambda c: c.offload)


def group_sizes(rows: int, most: int = _MOST_SIZES) -> tuple[int, ...]:
    """Return the sizes to search for a batch of `rows`: powers of two below it, the largest first, and 1 the last."""
    powers = [2**exponent for exponent in reversed(range((rows - 1).bit_length()))]
    if len(powers) > most:
        return (*powers[: most - 1], 1)
    return tuple(powers)


def caching_choices(given: tuple[Value, ...], rows: int) -> tuple[Value, ...]:
    """Return the values to search, with `true` replaced by the sizes for a micro-batch of `rows`."""
    expanded: list[Value] = []
    for value in given:
        expanded += group_sizes(rows) if value == EVERY_SIZE else [value]
    if not expanded:
        raise BadInput("gradient_caching=true has nothing to group in a micro-batch of one row. Leave it out.")
    return tuple(dict.fromkeys(expanded))


def rows_at_once(candidate: Candidate, rows: int) -> int:
    """Return how many of a pass's `rows` go through the candidate's layers together."""
    return min(candidate.gradient_caching or rows, rows)
