"""Where the trials run: one device, several side by side, or a cluster."""

import contextlib
import os
from collections.abc import Iterator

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
            remote = stack.enter_context(cluster_runners(settings))
            yield stack.enter_context(Pool(remote))
            return
        if settings.workers * settings.processes > 1:
            _check_device_count(settings)
        device, notes = choose_cards(settings.device, settings.processes, settings.workers)
        threads = None
        if settings.workers > 1:
            cores = len(os.sched_getaffinity(0))
            threads = max(cores // settings.workers, 1)
        runners = []
        for number in range(settings.workers):
            runner = LocalRunner(
                device,
                online=settings.trust_remote_code,
                cards=settings.processes,
                number=number,
                threads=threads,
                notes=notes,
            )
            runners.append(stack.enter_context(runner))
        if len(runners) == 1:
            yield runners[0]
        else:
            yield stack.enter_context(Pool(runners))


def _check_device_count(settings: Settings) -> None:
    count, kind = count_devices(settings.device)
    needed = settings.processes * settings.workers
    if needed <= count:
        return
    asked = []
    if settings.workers > 1:
        asked.append(f"workers={settings.workers}")
    if settings.processes > 1:
        asked.append(f"processes={settings.processes}")

    divisors = [size for size in range(count, 0, -1) if settings.effective_batch % size == 0]
    if settings.processes <= count:
        advice = f"Use workers={count // settings.processes}"
    elif divisors:
        advice = f"Use processes={' or '.join(map(str, divisors[:2]))}"
    else:
        advice = "Check `nvidia-smi`"
    raise BadInput(f"{' with '.join(asked)} needs {needed} devices, and this machine has {count} ({kind}). {advice}.")
