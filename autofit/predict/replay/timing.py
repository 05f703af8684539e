"""How long the traced operations take on a card: a roofline, plus what small kernels and the host's launches cost.

The constants describe kernels, not models. docs/benchmarks.md says which measurements they were set by.
"""

from typing import Any

import numpy as np

from autofit.devices.gpus import Gpu
from autofit.predict.optimizer import OptimizerCosts
from autofit.predict.trace import Array, Trace, Unit

BANDWIDTH_SHARE = 0.85
"""The share of the data sheet's bandwidth that a kernel reaches if it only streams."""
SCATTERED_BYTES_PER_SECOND = 800e9
SCATTERED_SHARE = 0.5
"""A kernel that works out each entry's address keeps up with memory this fast, and with this share of faster memory."""
FP32_SHARE = 0.75
ATTENTION_SHARES = {Unit.FLASH_ATTENTION: 0.72, Unit.HALF_ATTENTION: 0.3, Unit.FP32_ATTENTION: 0.6}
"""Each kernel's share of the rate that a large matrix product reaches at the same precision."""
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
    """Return the seconds of each place of the trace: the card's or the host's, whichever is slower.

    Rows that have only a `share` of the traced length give the card less to do, and the host the same.
    """
    return np.maximum(_card_seconds(trace, gpu, rows, share), gpu.host_slowness * _host_seconds(trace))


def _card_seconds(trace: Trace, gpu: Gpu, rows: int, share: float) -> Array:
    moved, flops, depth = (trace.amounts @ np.array([1, rows])).T
    idle_flops = np.minimum(flops, 2 * depth * IDLE_OUTPUTS)
    computing = (flops + idle_flops) / _rates(gpu)[trace.units]
    moving = moved / _bandwidths(gpu)[trace.units]
    starting = np.where(trace.units == Unit.VIEW, 0, KERNEL_SECONDS)
    return _sum_by_place(trace, share * np.maximum(computing, moving) + starting)


def _host_seconds(trace: Trace) -> Array:
    """Return the seconds that a fast host takes to launch each place's operations."""
    seconds = _sum_by_place(trace, np.where(trace.units == Unit.VIEW, HOST_SECONDS["view"], HOST_SECONDS["kernel"]))
    for index, place in enumerate(trace.places):
        if place.layer is None:
            continue
        is_checkpointed = trace.layers[place.layer].is_checkpointed
        if is_checkpointed and trace.checkpointing == "non-reentrant":
            seconds[index] *= HOOKED_HOST_FACTOR
        # bitsandbytes prepares each 4-bit product in Python.
        products = sum(weight.is_quantized for weight in trace.layer_weights[place.layer])
        if is_checkpointed and place.is_backward:  # Forward's run again.
            products *= 2
        seconds[index] += products * HOST_SECONDS["4-bit"]
    return seconds


def _sum_by_place(trace: Trace, seconds: Array) -> Array:
    return np.bincount(trace.work_places, weights=seconds, minlength=len(trace.places))


def _bandwidths(gpu: Gpu) -> Array:
    """Return the bytes a second of each `Unit`."""
    streaming = BANDWIDTH_SHARE * gpu.bytes_per_second
    bandwidths = np.full(len(Unit), streaming)
    bandwidths[Unit.SCATTERED_MEMORY] = min(streaming, max(SCATTERED_SHARE * streaming, SCATTERED_BYTES_PER_SECOND))
    bandwidths[Unit.HOST_COPY] = HOST_COPY_BYTES_PER_SECOND
    return bandwidths


def _rates(gpu: Gpu) -> Array:
    """Return the operations a second of each `Unit`."""
    rates = np.full(len(Unit), gpu.sustained * gpu.half_flops)
    rates[[Unit.FP32_MATMUL, Unit.FP32_ATTENTION]] = min(FP32_SHARE, 1.2 * gpu.sustained) * gpu.fp32_flops
    for unit, share in ATTENTION_SHARES.items():
        rates[unit] *= share
    return rates


def chunking_seconds(chunks: float, head_gradient_bytes: int, gpu: Gpu) -> float:
    """Estimate what the chunked loss adds, for a cost table, which traces only the standard one."""
    return chunks * (_KERNELS_IN_A_CHUNK * HOST_SECONDS["kernel"] + 4 * head_gradient_bytes / gpu.bytes_per_second)


def step_seconds(places: Any, gradient_sizes: Array, optimizer: OptimizerCosts, gpu: Gpu, accumulation: Any) -> Any:
    """Return the seconds of an optimizer step, from those of one micro-batch's places. It takes numbers or arrays."""
    streaming = BANDWIDTH_SHARE * gpu.bytes_per_second
    count = len(gradient_sizes)
    micro_batch = places + gpu.host_slowness * HOST_SECONDS["micro-batch"]
    adding = 3 * gradient_sizes.sum() / streaming + count * KERNEL_SECONDS
    micro_batches = accumulation * micro_batch + (accumulation - 1) * adding
    updating = optimizer.moved_bytes / streaming + optimizer.flops / (gpu.sustained * gpu.half_flops)
    launching = (count + optimizer.launches) * HOST_SECONDS["kernel"] + optimizer.waits * HOST_SECONDS["wait"]
    return micro_batches + updating + gpu.host_slowness * launching
