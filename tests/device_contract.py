"""What every device must do. The suite holds the CPU to it, and benchmarks/gpu_check.py a card.

Each check runs in a process of its own, and takes the device's kind.
"""

import time

from autofit.runner.failures import read_error

MIB = 2**20


def _opened(kind):
    import torch

    from autofit.devices.opening import open_device

    device = open_device(kind)
    torch.ones(MIB, dtype=torch.uint8, device=kind).sum()
    device.start_counting()
    device.reset_peak()
    return device, lambda mib: torch.ones(mib * MIB, dtype=torch.uint8, device=kind)


def _fails_as_oom(allocate, mib, kind):
    try:
        allocate(mib)
    except RuntimeError as error:
        verdict = read_error(error, kind)
        return verdict.outcome == "oom" and not verdict.spoils_worker
    return False


def the_peak_is_the_most_that_was_held(kind):
    device, allocate = _opened(kind)
    allocate(96)
    kept = allocate(32)
    assert 95 <= device.peak().allocated / MIB <= 100
    assert device.peak().total >= device.peak().allocated >= device.peak_allocated() - MIB
    device.reset_peak()
    assert 31 <= device.peak().allocated / MIB <= 36
    del kept


def the_cap_refuses_what_is_over_it_and_allows_what_is_under(kind):
    device, allocate = _opened(kind)
    budget = device.peak().context + 400 * MIB
    device.cap(budget)
    assert not _fails_as_oom(allocate, 320, kind)
    assert _fails_as_oom(allocate, 410, kind)
    assert device.peak().total <= budget
    device.lift_cap()
    assert not _fails_as_oom(allocate, 410, kind)


def release_reports_what_is_still_held(kind):
    device, allocate = _opened(kind)
    idle = device.release()
    leak = [allocate(64)]
    assert 63 <= (device.release() - idle) / MIB <= 68
    leak.append(leak)  # Only the collector can free it now.
    del leak
    assert (device.release() - idle) / MIB <= 4


def fifty_ooms_leave_nothing_behind(kind):
    device, allocate = _opened(kind)
    idle = device.release()
    device.cap(device.peak().context + 200 * MIB)
    assert all(_fails_as_oom(lambda mib: [allocate(60), allocate(mib)], 160, kind) for _ in range(50))
    assert (device.release() - idle) / MIB <= 4
    assert not _fails_as_oom(allocate, 120, kind)


def synchronize_waits_for_the_work(kind):
    import torch

    device, _ = _opened(kind)
    matrix = torch.ones((8192, 8192) if kind == "cuda" else (1024, 1024), device=kind)
    (matrix @ matrix)[0, 0].item()
    started = time.perf_counter()
    product = matrix @ matrix @ matrix
    device.synchronize()
    waited = time.perf_counter()
    product[0, 0].item()
    assert time.perf_counter() - waited < waited - started


def the_free_memory_can_be_had(kind):
    device, allocate = _opened(kind)
    facts = device.describe()
    assert facts.kind == kind
    assert (facts.context_bytes > 0) == (kind == "cuda")
    assert facts.available_bytes > facts.context_bytes + 256 * MIB
    assert not _fails_as_oom(allocate, 256, kind)


CHECKS = (
    the_peak_is_the_most_that_was_held,
    the_cap_refuses_what_is_over_it_and_allows_what_is_under,
    release_reports_what_is_still_held,
    fifty_ooms_leave_nothing_behind,
    synchronize_waits_for_the_work,
    the_free_memory_can_be_had,
)
