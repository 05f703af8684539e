"""For the GPU check: what offload really pins, that it is freed, and whom a failed pinned allocation is blamed on."""

from autofit.predict.formula.pinned import pinned_bytes
from autofit.runner.failures import read_error
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate

_MORE_THAN_ANY_ADDRESS_SPACE = 2**60


def measure(context: SearchContext, candidate: Candidate) -> dict:
    """Run one offloaded micro-batch on the card. It needs a process of its own."""
    import torch

    from autofit.devices.opening import open_device
    from autofit.trainers.supervised import SupervisedBuilder

    def held_bytes() -> int:
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    device, workload = open_device("cuda"), context.workload
    builder = SupervisedBuilder(workload=workload, candidate=candidate, device="cuda", layers=len(context.model.layers))
    model = builder.model("random").train()
    model.gradient_checkpointing_enable({"use_reentrant": False}, offload=True)
    device.release()
    idle = held_bytes()

    tokens = torch.randint(5, 250, (candidate.micro_batch, workload.seq), device="cuda")
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    figures = {"estimated_bytes": pinned_bytes(candidate, context), "pinned_bytes": held_bytes() - idle}
    device.release()
    figures["left_after_release_bytes"] = held_bytes() - idle

    try:
        torch.empty(_MORE_THAN_ANY_ADDRESS_SPACE, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        figures["refusal"] = read_error(error, "cuda")._asdict()
    return figures
