"""What the savings inside a step do to models that are too large to run here. These are predictions, from traces.

python benchmarks/lean_traces.py
"""

import bisect

import numpy as np
from harness import table

from autofit.devices.gpus import gpu_catalogue
from autofit.predict.cards import family_of
from autofit.predict.planning.predictor import predict
from autofit.predict.replay.timeline import extrapolate
from autofit.predict.trace import Unit
from autofit.predict.tracing.tracer import Tracer
from autofit.spec.knobs import Candidate
from autofit.spec.settings import Settings
from autofit.spec.source import catalogue
from autofit.spec.workload import Workload
from autofit.values import MIB

ALL = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}
LEAN = {"lora_forward": "lean"}
PRECISIONS = {
    "fp32 adapters, no autocast": {"adapter_dtype": "fp32"},
    "fp32 adapters, bf16 autocast": {"adapter_dtype": "fp32", "autocast": "bf16"},
    "bf16 adapters": {"adapter_dtype": "bf16"},
}
LENGTHS = range(2048, 131073, 2048)


def tracer_of(model: str, seq: int) -> Tracer:
    return Tracer(Workload(model=model, config=catalogue()[model]["config"], task="causal-lm", seq=seq))


def layer_costs(tracer: Tracer, candidate: Candidate) -> tuple[int, float]:
    """The bytes that a middle layer keeps for backward, and the whole model's operations in matrix products."""
    states = [each._replace(is_checkpointed=candidate.checkpointing != "none") for each in tracer.layers("sdpa")]
    trace = tracer.trace(candidate, states, family_of(gpu_catalogue()["h100"]))
    middle = next(index for index, place in enumerate(trace.places) if place.layer == trace.layers.index(states[1]))
    is_kept = (trace.born[:, 0] == middle) & (trace.died[:, 0] >= len(trace.places) // 2)
    products = np.isin(trace.units, [Unit.HALF_MATMUL, Unit.FP32_MATMUL]) * trace.amounts[:, 1, 0]
    return int(trace.sizes[is_kept, 0].sum()), float(products @ extrapolate(trace, states).repeats[trace.work_places])


def longest_context(candidate: Candidate) -> int:
    gpu = gpu_catalogue()["rtx-4090"]
    budget = Settings(model="", seq=2).budget_within(gpu.memory_bytes)

    def is_too_long(seq: int) -> bool:
        return not predict(tracer_of("llama-3.1-8b", seq), candidate, gpu, budget).fits

    return LENGTHS[bisect.bisect_left(LENGTHS, True, key=is_too_long) - 1]


def main() -> None:
    tracer, rows = tracer_of("mistral-7b", 8192), []
    for name, precision in PRECISIONS.items():
        stock = Candidate(method="lora", dtype="bf16", accumulation=32, **precision)
        changes = ({}, LEAN, LEAN | ALL | {"recompute": "pointwise"}, ALL, ALL | LEAN)
        kept, products = zip(*(layer_costs(tracer, stock.with_knobs(**each)) for each in changes), strict=True)
        less = (f"{each / MIB:,.0f} ({each / kept[0] - 1:+.0%})" for each in kept[1:3])
        rows.append((name, f"{kept[0] / MIB:,.0f}", *less, f"{products[4] / products[3] - 1:+.1%}"))
    heads = ("precision", "stock, MiB a layer", "lean", "lean and pointwise", "products, lean and checkpointed")
    print(table(heads, rows), end="\n\n", flush=True)

    qlora = {"method": "qlora", "dtype": "bf16", "adapter_dtype": "fp32", "autocast": "bf16", "double_quant": True}
    candidate, rows = Candidate(**qlora, upcast=False, accumulation=32, **ALL), []
    for knobs in ({}, {"loss": "chunked"}, LEAN, {"mlp": "tiled"}, {"allocator": "expandable"}, {"offload": True}):
        candidate = candidate.with_knobs(**knobs)
        name = "".join(f"and {knob}={str(value).lower()}" for knob, value in knobs.items())
        rows.append((name or "every layer checkpointed", f"{longest_context(candidate):,}"))
    print(table(("Llama-3.1-8B QLoRA on 24 GB", "longest context"), rows))


if __name__ == "__main__":
    main()
