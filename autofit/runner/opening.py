"""Where the trials run: one device, several side by side, or a cluster."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from autofit.devices.choosing import choose_cards, count_devices
from autofit.errors import BadInput
from autofit.runner.cluster import cluster_runners
from autofit.runner.local import LocalRunner
from autofit.runner.pool import Pool, Runner
from autofit.spec.settings import Settings


@contextlib.contextmanager
def open_runners(settings: Settings) -> Iterator[Runner]:
    with contextlib.ExitStack() as stack:
        if settings.cluster:
            yield stack.enter_context(Pool(stack.enter_context(cluster_runners(settings))))
            return
        if settings.workers * settings.processes > 1:
            check_device_count(settings, *count_devices(settings.device))
        device, notes = choose_cards(settings.device, settings.processes, settings.workers)
        threads = max(len(os.sched_getaffinity(0)) // settings.workers, 1) if settings.workers > 1 else None
        start = partial(LocalRunner, device, online=settings.trust_remote_code, cards=settings.processes, notes=notes)
        runners = [stack.enter_context(start(number=number, threads=threads)) for number in range(settings.workers)]
        yield runners[0] if settings.workers == 1 else stack.enter_context(Pool(runners))


def check_device_count(settings: Settings, count: int, kind: str) -> None:
    processes, workers = settings.processes, settings.workers
    if processes * workers <= count:
        return
    asked = " with ".join(
        f"{key}={value}" for key, value in (("workers", workers), ("processes", processes)) if value > 1
    )
    batch = settings.effective_batch
    if processes <= count:
        advice = f"Use workers={count // processes}"
    else:
        fitting = [size for size in range(count, 0, -1) if batch % size == 0][:2]
        advice = f"Use processes={' or '.join(map(str, fitting))}" if fitting else "Check `nvidia-smi`"
    raise BadInput(f"{asked} needs {processes * workers} devices, and this machine has {count} ({kind}). {advice}.")
