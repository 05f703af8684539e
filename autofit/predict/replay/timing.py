"""How long the traced operations take on a card: a roofline, plus what small kernels and the host's launches cost.

The constants describe kernels, not models. docs/plan.md says which measurements they were set by.
"""

from typing import Any

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.predict.optimizer import OptimizerCosts
from autofit.predict.trace import Array, Trace, Unit

BANDWIDTH_SHARE = 0.85
"""What a kernel that only streams reaches, of the data sheet's figure."""
SCATTERED_SHARE, SCATTERED_BYTES_PER_SECOND = 0.5, 800e9
"""A kernel that works out each entry's address keeps up with memory this fast, and with this share of faster memory."""
FP32_SHARE = 0.75
ATTENTION_SHARES = {Unit.FLASH_ATTENTION: 0.72, Unit.HALF_ATTENTION: 0.3, Unit.FP32_ATTENTION: 0.6}
"""Of the rate that a large matrix product reaches at the same precision."""
IDLE_OUTPUTS = 2**20
"""A product's last wave of tiles leaves part of the card idle: on average, enough for this many more outputs."""
KERNEL_SECONDS = 3e-6
HOST_COPY_BYTES_PER_SECOND = 20e9
HOST_SECONDS = {"kernel": 12e-6, "view": 3e-6, "micro-batch": 2e-3, "wait": 50e-6, "4-bit": 110e-6}
"""Python's and the dispatcher's time, on a fast host. The card waits whenever the host is the slower of the two."""
HOOKED_HOST_FACTOR = 1.4
"""Non-reentrant checkpointing passes every tensor that a layer saves through Python hooks."""
_KERNELS_IN_A_CHUNK = 12


def place_seconds(trace: Trace, gpu: Gpu, rows: int, share: float = 1) -> Array:
    """For each place of the trace. Rows of a `share` of its length give the card less to do, and the host the same."""
    moved, flops, depth = (trace.amounts @ np.array([1, rows])).T
    streaming = BANDWIDTH_SHARE * gpu.bytes_per_second
    bandwidths = np.full(len(Unit), streaming)
    bandwidths[Unit.SCATTERED_MEMORY] = min(streaming, max(SCATTERED_SHARE * streaming, SCATTERED_BYTES_PER_SECOND))
    bandwidths[Unit.HOST_COPY] = HOST_COPY_BYTES_PER_SECOND
    rates = np.full(len(Unit), gpu.sustained * gpu.half_flops)
    rates[[Unit.FP32_MATMUL, Unit.FP32_ATTENTION]] = min(FP32_SHARE, 1.2 * gpu.sustained) * gpu.fp32_flops
    for unit, reached in ATTENTION_SHARES.items():
        rates[unit] *= reached

    is_kernel = trace.units != Unit.VIEW
    arithmetic = (flops + np.minimum(flops, 2 * depth * IDLE_OUTPUTS)) / rates[trace.units]
    device = share * np.maximum(arithmetic, moved / bandwidths[trace.units]) + KERNEL_SECONDS * is_kernel
    host = np.where(is_kernel, HOST_SECONDS["kernel"], HOST_SECONDS["view"])
    device, host = (np.bincount(trace.work_places, each, len(trace.places)) for each in (device, host))
    for index, place in enumerate(trace.places):
        if place.layer is not None:
            is_checkpointed = trace.layers[place.layer].is_checkpointed
            host[index] *= HOOKED_HOST_FACTOR if is_checkpointed and trace.checkpointing == "non-reentrant" else 1
            # bitsandbytes prepares each 4-bit product in Python.
            products = sum(weight.is_quantized for weight in trace.layer_weights[place.layer])
            host[index] += products * (1 + (is_checkpointed and place.is_backward)) * HOST_SECONDS["4-bit"]
    return np.maximum(device, gpu.host_slowness * host)


def chunking_seconds(chunks: float, head_gradient_bytes: int, gpu: Gpu) -> float:
    """Roughly what the chunked loss adds, for a cost table, which traces only the standard one."""
    return chunks * (_KERNELS_IN_A_CHUNK * HOST_SECONDS["kernel"] + 4 * head_gradient_bytes / gpu.bytes_per_second)


def step_seconds(places: Any, gradient_sizes: Array, optimizer: OptimizerCosts, gpu: Gpu, accumulation: Any) -> Any:
    """One optimizer step, from the seconds of one micro-batch's places. Takes numbers, or arrays of them."""
    streaming, count = BANDWIDTH_SHARE * gpu.bytes_per_second, len(gradient_sizes)
    adding = 3 * gradient_sizes.sum() / streaming + count * KERNEL_SECONDS
    host = (count + optimizer.launches) * HOST_SECONDS["kernel"] + optimizer.waits * HOST_SECONDS["wait"]
    micro_batches = (
        accumulation * (places + gpu.host_slowness * HOST_SECONDS["micro-batch"]) + (accumulation - 1) * adding
    )
    updating = optimizer.moved_bytes / streaming + optimizer.flops / (gpu.sustained * gpu.half_flops)
    return micro_batches + updating + gpu.host_slowness * host
