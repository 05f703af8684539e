"""The host memory that offloaded checkpoints pin.

torch rounds each pinned block up to a power of two. It keeps a freed block, and reuses it only for that same size.
"""

from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.precision import BYTES

ALL_LENGTHS_FACTOR = 2
"""Shorter batches leave blocks of a half, a quarter and so on. Together those come to the longest batch's again."""


def pinned_block_bytes(tensor_bytes: int) -> int:
    """Return the size of the block that torch pins for a tensor."""
    if tensor_bytes == 0:
        return 0
    return 1 << (tensor_bytes - 1).bit_length()


def pinned_bytes(candidate: Candidate, context: SearchContext, tokens: int | None = None) -> int:
    """Estimate what one process pins for a micro-batch of full rows, or for one of so many `tokens`.

    It counts the hidden states that enter each checkpointed layer. Some older models save their mask there too.
    """
    if not candidate.offload:
        return 0
    model, workload = context.model, context.workload
    if tokens is None:
        tokens = candidate.micro_batch * workload.seq
    entry_bytes = 4 if candidate.upcast else BYTES[candidate.dtype]
    input_bytes = tokens * workload.trainer_kind.sequences * model.hidden * entry_bytes
    target_bytes = input_bytes * (workload.target_seq or workload.seq) // workload.seq

    checkpointed = model.layers[: candidate.checkpointed(len(model.layers))]
    # A decoder layer saves its own input beside the encoder's output.
    decoder_layers = sum(layer.reads_target for layer in checkpointed)
    return len(checkpointed) * pinned_block_bytes(input_bytes) + decoder_layers * pinned_block_bytes(target_bytes)
