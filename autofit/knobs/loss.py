"""Whether the loss holds all the logits at once."""

import math
from collections.abc import Iterator

from autofit.knobs.knob import Cost, Knob, Option, Rule, SearchContext

LOSS_CHUNKS = 8
_MAX_CHUNK_ENTRIES = 2**26


def chunk_tokens(tokens: int, vocabulary: int) -> int:
    """How many tokens' logits the chunked loss holds at once."""
    return max(min(math.ceil(tokens / LOSS_CHUNKS), _MAX_CHUNK_ENTRIES // vocabulary), 64)


class Loss(Knob):
    """chunked is the low-memory loss, which never holds all the logits"""

    name, speed_spread = "loss", 0.05
    options = (
        Option("standard"),
        Option("chunked", "chunked", beyond_arguments="the chunked loss", cost=Cost(speed=0.97, chunks_loss=True)),
    )

    def rules(self, context: SearchContext) -> Iterator[Rule]:
        if not context.model.can_chunk_loss:
            yield Rule(f"loss=chunked is not verified for {context.model.architecture}", lambda c: c.loss == "chunked")
        if context.workload.is_sft:
            yield Rule("SFTTrainer brings its own chunked loss", lambda c: c.loss == "chunked")
