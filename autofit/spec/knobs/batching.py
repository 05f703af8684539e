"""Dynamic batching: each step's own rows, regrouped by length. It is measured on top of a confirmed winner."""

from collections.abc import Callable, Iterator

from autofit.spec.keys import MAX_TOKENS
from autofit.spec.knobs.knob import ANY, Candidate, Knob, Option, Rule, SearchContext, Size, Workload

_ALIKE = 0.97
"""Rows whose mean is this near to the longest leave nothing to gain."""


class Batching(Knob):
    """sorted regroups each step's rows by length, and flat also lays them end to end"""

    name, is_extra, is_tuned, follows_winner, speed_spread = "batching", True, True, True, 0
    options = (
        Option("fixed"),
        Option("sorted", "dynamic batching (sorted)", meaning="each step's own rows are regrouped by length"),
        Option("flat", "dynamic batching (flat)", meaning="each step's own rows are laid end to end, with no padding"),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def rule(reason: str, breaks: Callable[[Candidate], object], *values: str) -> Rule:
            return Rule(reason, lambda c: c.batching in (values or ("sorted", "flat")) and breaks(c), binds_tuning=True)

        workload = context.workload
        yield rule("dynamic batching is measured on real rows, so it needs data=", lambda _: not workload.data)
        yield rule("packed or padding-free rows are not regrouped", lambda _: workload.packing or workload.padding_free)
        yield rule("rows with images or audio are not regrouped", lambda _: workload.data and workload.data.has_media)
        yield rule("a step of one row has nothing to regroup", lambda _: workload.process_batch == 1)
        yield rule("dynamic batching is not measured under FSDP", lambda c: c.parallel == "fsdp")
        yield rule("dynamic batching would compile each shape anew", lambda c: c.compile)
        yield rule("batching=flat is for causal language models", lambda _: not workload.task_type.is_causal, "flat")
        yield rule("batching=flat needs sdpa or flash attention", lambda c: c.attention == "eager", "flat")
        # These begin after thousands of tokens, where the gradient check's short rows cannot show them.
        yield rule("a long row changes this model's rope for all the rows beside it", lambda _: workload.rope_switch)
        counts_places = (workload.config.get("text_config") or workload.config).get("attn_temperature_tuning")
        yield rule("this model scales attention by a token's place in the batch", lambda _: counts_places, "flat")


class MicroTokens(Size):
    """the most tokens in a micro-batch of several rows, when batching is not fixed"""

    name, count, stock = "micro_tokens", (2, 16 * MAX_TOKENS, 4096), ANY  # type: ignore[assignment]
    is_optional, follows_winner, speed_spread = True, True, 0

    def applies(self, candidate: Candidate) -> bool:
        return candidate.batching != "fixed"

    def label(self, candidate: Candidate) -> str:
        return f"up to {tokens:,} tokens at once" if isinstance(tokens := candidate.micro_tokens, int) else ""


def rows_differ(workload: Workload) -> bool:
    if (data := workload.data) is None:
        return False
    return data.tokens_per_row < _ALIKE * (data.inputs.longest + (data.targets.longest if data.targets else 0))


def rope_depends_on_the_split(workload: Workload) -> str | None:
    """Say why, if it does. The gradient check's short rows cannot show it."""
    length = workload.at_its_longest().rope_switch
    if length and rows_differ(workload):
        return f"a row of over {length:,} tokens changes this model's rope for its whole micro-batch"
    return None
