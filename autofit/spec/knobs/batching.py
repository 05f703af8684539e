"""Dynamic batching: each step's own rows, regrouped by length. It is measured on top of a confirmed winner."""

from collections.abc import Callable, Iterator

from autofit.spec.keys import MAX_TOKENS
from autofit.spec.knobs.knob import ANY, Candidate, Knob, Option, Rule, SearchContext, Size, Workload, always

_ALIKE = 0.97
"""Rows whose mean is this near to the longest leave nothing to gain."""
_MOST_TIMES_THE_ROWS = 2
"""A rank may get this many times the rows that it drew."""


class Batching(Knob):
    """sorted regroups each step's rows by length, and flat lays them end to end inside the model, with no padding"""

    name = "batching"
    is_extra = True
    is_tuned = True
    follows_winner = True
    speed_spread = 0
    options = (
        Option("fixed"),
        Option("sorted", label="dynamic batching (sorted)", meaning="each step's own rows are regrouped by length"),
        Option(
            "flat", label="dynamic batching (flat)", meaning="each step's own rows are laid end to end, with no padding"
        ),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def dynamic_rule(reason: str, breaks: Callable[[Candidate], object]) -> Rule:
            return Rule(reason, lambda c: c.batching != "fixed" and breaks(c), binds_tuning=True)

        def flat_rule(reason: str, breaks: Callable[[Candidate], object]) -> Rule:
            return Rule(reason, lambda c: c.batching == "flat" and breaks(c), binds_tuning=True)

        workload = context.workload
        if not workload.data:
            yield dynamic_rule("dynamic batching is measured on real rows, so it needs data=", always)
        if workload.packing or workload.padding_free:
            yield dynamic_rule("packed or padding-free rows are not regrouped", always)
        if workload.data and workload.data.has_media:
            yield dynamic_rule("rows with images or audio are not regrouped", always)
        if not workload.has_several_sequences(workload.process_batch):
            yield dynamic_rule("a step of one row has nothing to regroup", always)
        yield dynamic_rule("dynamic batching is not measured under FSDP", lambda c: c.parallel == "fsdp")
        yield dynamic_rule(
            "dynamic batching would compile each shape anew, unless it has batching=flat and compile=regional",
            lambda c: c.compile and (c.batching, c.compile) != ("flat", "regional"),
        )
        if workload.task_type.has_target:
            yield flat_rule("batching=flat is not for an encoder with a decoder", always)
        if context.model.has_code_in_backbone:
            yield flat_rule("batching=flat would show other shapes to your own code inside the backbone", always)
        yield flat_rule("batching=flat needs sdpa or flash attention", lambda c: c.attention == "eager")

        # These begin after thousands of tokens, where the gradient check's short rows cannot show them.
        if workload.rope_switch:
            yield dynamic_rule("a long row changes this model's rope for all the rows beside it", lambda c: c.regroups)
        text_config = workload.config.get("text_config") or workload.config
        if text_config.get("attn_temperature_tuning"):
            yield flat_rule("this model scales attention by a token's place in the batch", always)


class SharePrefixes(Knob):
    """with batching=flat, rows of a step that begin alike compute that prefix once"""

    name = "share_prefixes"
    is_optional = True
    is_implied = True
    is_extra = True
    is_tuned = True
    needs_trainer = True
    follows_winner = True
    speed_spread = 0
    options = (
        Option(False),
        Option(
            True,
            label="shared prefixes",
            meaning="rows of a step that begin alike compute that prefix once, with one draw of any dropout",
        ),
    )

    def applies(self, candidate: Candidate) -> bool:
        return candidate.batching == "flat"


class MicroTokens(Size):
    """the most tokens in a micro-batch of several rows, when batching is not fixed"""

    name = "micro_tokens"
    count = (2, 16 * MAX_TOKENS, 4096)
    stock = ANY  # type: ignore[assignment]
    is_optional = True
    follows_winner = True
    speed_spread = 0

    def applies(self, candidate: Candidate) -> bool:
        return candidate.batching != "fixed"

    def label(self, candidate: Candidate) -> str:
        if not isinstance(candidate.micro_tokens, int):
            return ""
        return f"up to {candidate.micro_tokens:,} tokens per micro-batch"


class BalanceRanks(Knob):
    """with dynamic batching under DDP, the ranks exchange a step's rows so that each has about as much work"""

    name = "balance_ranks"
    is_optional = True
    is_implied = True
    is_extra = True
    is_tuned = True
    needs_trainer = True
    follows_winner = True
    speed_spread = 0
    options = (
        Option(False),
        Option(
            True,
            label="balanced ranks",
            meaning="the processes exchange a step's rows, so that none waits for the one that drew the long ones",
        ),
    )

    def applies(self, candidate: Candidate) -> bool:
        return candidate.regroups and candidate.parallel == "ddp"

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        def rule(reason: str) -> Rule:
            return Rule(reason, lambda c: c.balance_ranks, binds_tuning=True)

        owner = context.workload.owner
        if context.workload.processes == 1:
            yield rule("one process has no other to exchange rows with")
        if owner.users_code:
            yield rule(f"rows stay on their rank where the step runs your own code ({owner.users_code})")
        if owner.watches_micro_batches:
            yield rule("rows stay on their rank where a callback runs after each micro-batch")


def most_rows_on_a_rank(candidate: Candidate, workload: Workload) -> int:
    """Return the most rows of a step that one process may run, and so the most that a group may have."""
    if candidate.balance_ranks:
        return _MOST_TIMES_THE_ROWS * workload.process_batch
    return workload.process_batch


def rows_differ(workload: Workload) -> bool:
    """Return whether the data's rows differ enough in length for padding to matter."""
    data = workload.data
    if data is None:
        return False
    longest = data.inputs.longest
    if data.targets:
        longest += data.targets.longest
    return data.tokens_per_row < _ALIKE * longest


def rope_depends_on_the_split(workload: Workload) -> str | None:
    """Return why the split changes this model's rope, if it does. The gradient check's short rows cannot show it."""
    length = workload.at_its_longest().rope_switch
    if length and rows_differ(workload):
        return f"a row of over {length:,} tokens changes this model's rope for its whole micro-batch"
    return None
