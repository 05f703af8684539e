"""Where the trials run: one device, several side by side, or a cluster."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from autofit.measure.cards import choose_cards, count_devices
from autofit.measure.cluster import cluster_labs
from autofit.measure.lab import Lab
from autofit.measure.messages import Findings
from autofit.measure.pool import Laboratory, Pool
from autofit.space.machine import check_device_count
from autofit.workload.settings import Settings
from autofit.workload.workload import Workload


class _LabOnChosenCards(Lab):
    notes: tuple[str, ...] = ()

    def probe(self, workload: Workload, device: str | None = None) -> Findings:
        findings = super().probe(workload, device)
        return replace(findings, notes=(*self.notes, *findings.notes))


@contextlib.contextmanager
def open_labs(settings: Settings) -> Iterator[Laboratory]:
    with contextlib.ExitStack() as stack:
        if settings.cluster:
            yield stack.enter_context(Pool(stack.enter_context(cluster_labs(settings))))
            return
        if settings.workers * settings.processes > 1:
            check_device_count(settings, *count_devices(settings.device))
        device, notes = choose_cards(settings.device, settings.processes, settings.workers)

        def lab(number: int) -> Lab:
            threads = max(len(os.sched_getaffinity(0)) // settings.workers, 1) if settings.workers > 1 else None
            online, cards = settings.trust_remote_code, settings.processes
            opened = _LabOnChosenCards(device, online=online, cards=cards, number=number, threads=threads)
            opened.notes = notes
            return stack.enter_context(opened)

        yield lab(0) if settings.workers == 1 else stack.enter_context(Pool(list(map(lab, range(settings.workers)))))
