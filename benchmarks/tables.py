"""Tables of memory and speed for every candidate of a space, and a search replayed against one."""

import functools
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from invented_card import InventedCard, decoder_facts

from autofit.devices.types import DeviceFacts
from autofit.knobs import Candidate
from autofit.knobs.request import Request, read_request
from autofit.records.trial import Kind, Trial
from autofit.searching.history import History
from autofit.searching.loop import Ending, Search
from autofit.searching.space import Space
from autofit.values import GIB, MIB
from autofit.workload.facts import SearchContext
from autofit.workload.source import catalogue
from autofit.workload.workload import Workload

H100 = DeviceFacts(
    kind="cuda", name="H100", available_bytes=79 * GIB, context_bytes=770 * MIB, fp32_flops=47e12, half_flops=260e12
)
"""As a probe found one: see measured/sweep-h100.json."""
NOISE = 0.06
"""One candidate read 7,594, 8,289 and 8,472 tokens/s on that card."""
SECONDS = {"start": 25.0, "fresh worker": 8.0, "load": 1.5, "oom": 1.0, "save": 5.0, "compile a layer": 3.0}
SECONDS["gradient check"] = 2.0
"""What a search takes beside its micro-batches: about as for 1B to 7B models on that card. Compiling and the
gradient check are assumed."""
WHOLE_LAYERS = {"recompute": "layer", "lora_forward": "stock"}
"""Recorded grids and published sweeps have no other."""


class Row(NamedTuple):
    peak_bytes: float
    tokens_per_second: float
    timings: Sequence[float] = ()
    """Of a recorded grid. A replay draws from these, in place of inventing noise."""
    screen_speed: float | None = None
    """What a CPU's screen read, with its allocator fixed."""


@dataclass(frozen=True)
class Table:
    request: Request
    context: SearchContext
    look_up: Callable[[Candidate], Sequence]

    def space(self) -> Space:
        return Space(self.request, self.context)

    def row(self, candidate: Candidate) -> Row:
        return Row(*self.look_up(candidate))

    def with_sampler(self, sampler: str) -> "Table":
        return replace(self, request=replace(self.request, settings=self.request.settings.changed(sampler=sampler)))

    @functools.cached_property
    def best_speed(self) -> float | None:
        """By brute force."""
        rows = map(self.row, self.space().candidates())
        return max((r.tokens_per_second for r in rows if r.peak_bytes <= self.context.budget_bytes), default=None)


class Devices:
    """Answers trials from a table, and keeps the time that they would take. An OOM reveals no figure."""

    def __init__(
        self, table: Table, noise: float = 0, seed: int = 0, speeds: Sequence[float] = (1,), bursts: float = 0
    ):
        """`bursts` is the share of the time in which a neighbour slows everything by a quarter."""
        self._table, self._noise, self._random, self._speeds = table, noise, random.Random(seed), speeds
        self._bursts, self._seed, self._loaded = bursts, seed, {}
        self.width, self.seconds = len(speeds), SECONDS["start"] + 4 * SECONDS["gradient check"]

    def measure(self, candidate: Candidate, kind: Kind, deadline: float | None = None) -> Trial:
        trial = self._on(0, candidate, kind)
        if deadline is not None and self.seconds + trial.seconds > deadline:
            self.seconds = max(deadline, self.seconds)
            raise TimeoutError
        self.seconds += trial.seconds
        return trial

    def screen_all(self, context: SearchContext, candidates: Sequence[Candidate], deadline: object) -> list[Trial]:
        trials = [self._on(device, candidate, "screen") for device, candidate in enumerate(candidates)]
        self.seconds += max(trial.seconds for trial in trials)
        return [trial.model_copy(update={"side_by_side": True}) for trial in trials]

    def _on(self, device: int, candidate: Candidate, kind: Kind) -> Trial:
        row, context = self._table.row(candidate), self._table.context
        is_alone = kind == "confirmation" or candidate.optimizer.is_paged
        is_alone |= any(option.needs_own_worker for option in candidate.options())
        loaded, self._loaded[device] = (
            None if is_alone else self._loaded.get(device),
            None if is_alone else candidate.loading,
        )
        waiting = SECONDS["fresh worker"] * (loaded is None) + SECONDS["load"] * (loaded != candidate.loading)
        waiting *= context.device.type.is_gpu
        about = {"knobs": candidate.knobs(), "kind": kind}
        if row.peak_bytes > context.budget_bytes:
            return Trial(**about, outcome="oom", phase="forward", seconds=waiting + SECONDS["oom"])
        speed = self._random.choice(row.timings or [row.tokens_per_second]) * self._speeds[device]
        speed *= math.exp(self._random.gauss(0, self._noise))
        speed *= 0.75 if random.Random(f"{self._seed}:{self.seconds // 6}").random() < self._bursts else 1
        if is_provisional := row.screen_speed is not None and kind != "retiming":
            speed *= row.screen_speed / row.tokens_per_second
        micro_batch = candidate.micro_batch * context.workload.seq / speed
        training = max(3 * micro_batch, 1) * (3 if kind == "confirmation" else 1)
        compiled = {"regional": 5, True: len(context.model.layers)}.get(candidate.compile, 0)  # As if so many layers.
        compiling = SECONDS["compile a layer"] * compiled
        if kind == "confirmation" and context.device.type.is_gpu:
            is_apart = any(option.needs_own_worker for option in candidate.options())
            waiting += SECONDS["gradient check"] + is_apart * (waiting + compiling)
        return Trial(
            **about,
            outcome="fits",
            confirmed=kind == "confirmation",
            peak_bytes=int(row.peak_bytes),
            tokens_per_second=speed,
            provisional=is_provisional,
            seconds=waiting + training + compiling + SECONDS["save"] * (kind == "confirmation"),
            training_seconds=training,
            compile_seconds=compiling,
        )


class Replay(NamedTuple):
    ending: Ending
    history: list[Trial]
    seconds: float

    @property
    def screens(self) -> int:
        return sum(trial.kind == "screen" for trial in self.history)


def replay(table: Table, devices: Devices | None = None, **options: object) -> Replay:
    """`options` are those of `Search`."""
    space, devices = table.space(), devices or Devices(table)
    history = History(space)
    options = {"clock": lambda: devices.seconds, "side_by_side": devices if devices.width > 1 else None} | options
    ending = Search(space, table.request.settings, history, devices.measure, **options).run(0.0)
    return Replay(ending, history.measurements, devices.seconds)


def context_for(request: Request, device: DeviceFacts = H100, config: dict | None = None) -> SearchContext:
    settings = request.settings
    config = config or catalogue()[settings.model]["config"]
    sizes = {"seq": settings.seq, "effective_batch": settings.effective_batch}
    workload = Workload(model=settings.model, **sizes, task="causal-lm", config=config)
    budget = settings.budget_within(settings.memory or device.available_bytes)
    return SearchContext(workload=workload, model=decoder_facts(config), device=device, budget_bytes=budget)


def invented_table(seed: int, device: DeviceFacts = H100, **settings: object) -> Table:
    request = read_request(settings)
    context = context_for(request, device)
    return Table(request, context, InventedCard(context, seed))


def recorded_tables(file: Path) -> list[Table]:
    """A grid that record_grid.py wrote, under a cap just above each of its peaks."""
    grid = json.loads(file.read_text())
    request = read_request(WHOLE_LAYERS | grid["settings"])
    context = context_for(request, DeviceFacts(**grid["device"]), grid["config"])
    rows = {Candidate.from_knobs(cell["knobs"]): Row(**cell["row"]) for cell in grid["cells"]}
    caps = sorted({round(1.02 * row.peak_bytes / MIB) * MIB for row in rows.values()})
    # A baseline may lie outside the grid.
    look_up = lambda candidate: rows.get(candidate, Row(math.inf, 0))  # noqa: E731
    return [Table(request, replace(context, budget_bytes=cap), look_up) for cap in caps]
