"""Whether the loss holds all the logits at once."""

import math
from collections.abc import Iterator

from autofit.spec.knobs.knob import Cost, Knob, Option, Rule, SearchContext

LOSS_CHUNKS = 8
_MAX_CHUNK_ENTRIES = 2**26


def chunk_tokens(tokens: int, vocabulary: int) -> int:
    """Return how many tokens' logits the chunked loss holds at once."""
    return max(min(math.ceil(tokens / LOSS_CHUNKS), _MAX_CHUNK_ENTRIES // vocabulary), 64)


class Loss(Knob):
    """chunked is the low-memory loss, which never holds all the logits"""

    name = "loss"
    is_tuned = True
    needs_trainer = True
    speed_spread = 0.05
    options = (
        Option("standard"),
        Option(
            "chunked",
            label="low-memory loss",
            meaning="the same loss, from a few tokens' logits at a time",
            beyond_arguments="the low-memory chunked loss",
            cost=Cost(chunks_loss=True),
        ),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        owner = context.workload.owner
        reason = None
        if owner.own_loss:
            reason = f"{owner.own_loss} may read the logits, which the chunked loss never holds"
        elif owner.fixed_knobs.get("compile"):
            reason = "the chunked loss cannot be compiled with the whole model"
        elif not context.model.can_chunk_loss:
            reason = "loss=chunked is for a causal language model's own loss, on a linear head with no hook of yours"
        if reason:
            yield Rule(reason, lambda c: c.loss == "chunked", binds_tuning=True)
        reason = "the chunked loss uses the head while FSDP has it sharded"
        yield Rule(reason, lambda c: c.loss == "chunked" and c.parallel == "fsdp", binds_tuning=True)
