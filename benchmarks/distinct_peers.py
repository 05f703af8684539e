"""The peers of distinct_tokens.py: the steps that each takes, the budget, and the settings that fit it."""

import functools
import itertools
import math

import torch
from distinct_cases import Case
from distinct_rows import Row, cut_into, length_of
from distinct_scripts import Script, Setting, Step, Stopwatch
from harness import RanOut, in_child
from transformers.trainer_pt_utils import BatchRebalanceSampler, get_length_grouped_indices
from whole_steps import capped, warmed_device
from workloads import budget_between

from autofit.devices.opening import open_device
from autofit.devices.protocol import Device
from autofit.values import MIB

_ROOM_OVER_THE_BUDGET = 1.1
"""A peer is judged by its peak. Its cap is a little higher, so that untouched address space is not held against it."""
_MOST_UNTOUCHED_BYTES, _CAP_PRECISION_BYTES = 128 * MIB, 4 * MIB


def kinds_for(case: Case) -> tuple[str, ...]:
    if case.has_own_loss:
        return ("script",)
    if case.loss == "dpo":
        return ("TRL", "TRL, precomputed")
    if case.rows == "equal":  # Sorting them changes nothing.
        return ("tuners", "padding_free")
    return ("tuners", "group_by_length", "batch_rebalance", "padding_free")


def steps_of(setting: Setting, rows: list[Row], batch: int, count: int) -> list[Step]:
    size = setting.micro_batch
    accumulation = batch // size
    if setting.kind == "group_by_length":  # Its batches differ most, so these are spread evenly over all of them.
        lengths = list(map(length_of, rows))
        order = get_length_grouped_indices(lengths, batch, generator=torch.Generator().manual_seed(0))
        batches = sorted(cut_into([rows[index] for index in order], size), key=lambda each: sum(map(length_of, each)))
        wanted = count * accumulation
        taken = [batches[int((number + 0.5) * len(batches) / wanted)] for number in range(wanted)]
        return [taken[first::count] for first in range(count)]
    steps = cut_into(rows, batch)[:count]
    if setting.kind != "batch_rebalance":
        return [cut_into(step, size) for step in steps]
    sampler = functools.partial(BatchRebalanceSampler, effective_batch_size=batch, dp_size=1, grad_accum=accumulation)
    return [[[step[i] for i in each] for each in sampler(lengths=list(map(length_of, step)))] for step in steps]


def _worst_batch(setting: Setting, rows: list[Row], batch: int) -> list[Row]:
    if setting.kind == "batch_rebalance":
        batches = itertools.chain(*steps_of(setting, rows, batch, len(rows)))
        return max(batches, key=lambda each: len(each) * max(map(length_of, each)))
    worst = sorted(rows, key=length_of, reverse=True)[: setting.micro_batch]
    if len(worst) > 1 and len(set(map(length_of, rows))) > 1 and "input_ids" in worst[-1]:
        worst[-1] = {name: values[:-1] for name, values in worst[-1].items()}  # Padding brings a mask with it.
    return worst


def _warmed_device(script: Script, row: Row) -> Device:
    """What libraries import and load on first use is the idle process's, as it is in a search."""
    device = warmed_device(script.context) if script.case.starts_from_a_name else open_device(script.device)
    warm_up = Setting("warm-up", 2, checkpointed=2, precomputes=script.case.loss == "dpo")
    stub = {name: values[-32:] for name, values in row.items()}
    script.toy().take(warm_up, [[stub, stub]], Stopwatch(script.device))
    return device


def _peak_here(script: Script, setting: Setting, steps: list[Step], cap_bytes: int | None) -> int:
    device = _warmed_device(script, steps[0][0][0])
    with capped(device, cap_bytes or script.context.device.available_bytes):
        if setting.run:
            if not script.train_winner(setting, steps):
                raise MemoryError
        else:
            for step in steps:
                script.take(setting, step, Stopwatch(script.device))
    peak = device.peak()
    return peak.allocated + peak.context


def peak_of(script: Script, setting: Setting, steps: list[Step], cap_bytes: int | None) -> float:
    """Load and train in a new process under a real cap. The peak is infinite if that runs out."""
    try:
        return in_child(script.device, _peak_here, script, setting, steps, cap_bytes)
    except RanOut:
        return math.inf


class Peers:
    def __init__(self, script: Script, rows: list[Row]) -> None:
        self._script, self._rows, self._case = script, rows, script.case
        self._peaks: dict[object, float] = {}
        # TRL's head reserves a buffer for a far larger vocabulary. A CPU's cap counts all of it, and its peak does not.
        self._peak_misleads = self._case.loss == "dpo" and script.device == "cpu"
        first = kinds_for(self._case)[0]
        least = self._case.batch if self._case.has_own_loss else 1
        checkpointed, plain = (self._need(Setting(first, least, layers)) for layers in (script.layers, 0))
        self.budget_bytes = budget_between(checkpointed, plain, self._case.tightness)

    def that_fit(self) -> list[Setting]:
        case, layers = self._case, self._script.layers
        if case.has_own_loss:
            return [self._least_checkpointing()]
        settings = []
        for kind, checkpointed in itertools.product(kinds_for(case), (0, layers)):
            sizes = [2**power for power in range(case.batch.bit_length())]
            if kind in ("group_by_length", "batch_rebalance", "padding_free"):
                sizes.remove(1)  # At one row a batch, they are the tuners' pick.
            tried = (Setting(kind, size, checkpointed, kind == "TRL, precomputed") for size in sizes)
            settings += itertools.takewhile(self._fits, tried)
        return settings

    def _least_checkpointing(self) -> Setting:
        too_few, enough = -1, self._script.layers
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self._fits(Setting("script", self._case.batch, middle)):
                enough = middle
            else:
                too_few = middle
        return Setting("script", self._case.batch, enough)

    def _need(self, setting: Setting) -> int:
        """Return the setting's peak, or where that misleads, the least cap under which it trains."""
        peak = self._peak(setting, cap_bytes=None)
        if math.isinf(peak):
            raise RanOut("This case needs more free memory: its budget is set from runs with no cap.")
        if not self._peak_misleads:
            return int(peak)
        too_little, enough = int(peak), int(peak) + _MOST_UNTOUCHED_BYTES
        while enough - too_little > _CAP_PRECISION_BYTES:
            middle = (too_little + enough) // 2
            if math.isinf(self._peak(setting, middle)):
                too_little = middle
            else:
                enough = middle
        return enough

    def _fits(self, setting: Setting) -> bool:
        room = 1 if self._peak_misleads else _ROOM_OVER_THE_BUDGET
        return self._peak(setting, int(room * self.budget_bytes)) <= self.budget_bytes

    def _peak(self, setting: Setting, cap_bytes: int | None) -> float:
        worst = _worst_batch(setting, self._rows, self._case.batch)
        shortest = [min(self._rows, key=length_of)] * setting.micro_batch
        # The worst batch meets the optimizer's state from an earlier step, and the gradients of an earlier batch.
        earlier = [shortest] if setting.micro_batch < self._case.batch else []
        is_flattened = setting.kind == "padding_free"
        key = (cap_bytes, is_flattened, setting.checkpointed, setting.precomputes, *map(length_of, worst))
        if key not in self._peaks:
            self._peaks[key] = peak_of(self._script, setting, [[shortest], [*earlier, worst]], cap_bytes)
        return self._peaks[key]
