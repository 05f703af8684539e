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
from autofit.predict import Predictor
from autofit.predict.formula import Formula
from autofit.records.study import Study
from autofit.records.trial import Kind, Trial
from autofit.searching.history import History
from autofit.searching.loop import Ending, Search
from autofit.searching.pacing import seconds_to_announce
from autofit.searching.schedule import SLOW_PASS_SECONDS, full_passes, trial_steps, with_short_passes
from autofit.searching.space import Space
from autofit.searching.timekeeper import Timekeeper
from autofit.spec.facts import SearchContext
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.checkpointing import checkpointed_layers
from autofit.spec.knobs.request import Request, read_request
from autofit.spec.source import catalogue
from autofit.spec.workload import Workload
from autofit.values import GIB, MIB

H100 = DeviceFacts(
    kind="cuda", name="H100", available_bytes=79 * GIB, context_bytes=770 * MIB, fp32_flops=47e12, half_flops=260e12
)
"""As a probe found one: see measured/sweep-h100.json."""
RTX_4090 = DeviceFacts(
    kind="cuda",
    name="RTX 4090",
    available_bytes=int(23.5 * GIB),
    context_bytes=450 * MIB,
    fp32_flops=50e12,
    half_flops=110e12,
)
T4 = DeviceFacts(
    kind="cuda",
    name="T4",
    available_bytes=int(14.6 * GIB),
    context_bytes=400 * MIB,
    supports_bf16=False,
    fp32_flops=4e12,
    half_flops=20e12,
)
"""The rates of these two are assumed, well under their makers' peaks."""
NOISE = 0.06
"""One candidate read 7,594, 8,289 and 8,472 tokens/s on the H100."""
START_SECONDS, WORKER_SECONDS = 25.0, 8.0
"""For the imports and the probe, and for a fresh worker, as on that card."""
TRACE_SECONDS, CHOOSING_SECONDS = 20.0, 0.5
"""The host's time to trace a 7B model and to choose one trial, about as on a two-core CPU."""
LOAD_SECONDS_PER_BILLION, QUANTIZING_FACTOR = 0.65, 2.2
"""From a 1.2B model on that card."""
COMPILE_SECONDS_PER_LAYER, SAVE_BYTES_PER_SECOND, CHECK_SECONDS, CHECKS_AT_THE_START = 3.0, 1e9, 2.0, 3
"""These are assumed."""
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
        self.width, self.seconds = len(speeds), START_SECONDS

    def open(self, first: Candidate, *, traces: bool) -> None:
        """Spend the time of what precedes the trials: the gradient checks in a worker, and the trace."""
        if not self._table.context.device.type.is_fallback:
            self.seconds += WORKER_SECONDS + self._load_seconds(first)
        self.seconds += CHECKS_AT_THE_START * CHECK_SECONDS + (TRACE_SECONDS if traces else 0)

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
        compiled = {"regional": 5, True: len(context.model.layers)}.get(candidate.compile, 0)  # As if so many layers.
        compiling = COMPILE_SECONDS_PER_LAYER * compiled
        waiting = CHOOSING_SECONDS
        if kind == "confirmation" and not context.device.type.is_fallback:  # The gradient check comes first.
            waiting += sum(self._start(device, candidate, is_fresh=False)) + compiling + 2 * CHECK_SECONDS
        starting, loading = self._start(device, candidate, is_fresh=kind == "confirmation")
        waiting += starting + loading
        about = {"knobs": candidate.knobs(), "kind": kind, "load_seconds": loading}
        if row.peak_bytes > context.budget_bytes:
            half_a_pass = 0.5 * self._pass_seconds(candidate, row.tokens_per_second) if row.tokens_per_second else 0
            return Trial(**about, outcome="oom", phase="forward", seconds=waiting + max(half_a_pass, 1))
        speed = self._random.choice(row.timings or [row.tokens_per_second]) * self._speeds[device]
        speed *= math.exp(self._random.gauss(0, self._noise))
        speed *= 0.75 if random.Random(f"{self._seed}:{self.seconds // 6}").random() < self._bursts else 1
        if is_provisional := row.screen_speed is not None and kind != "retiming":
            speed *= row.screen_speed / row.tokens_per_second
        training = max(self._passes(candidate, kind) * self._pass_seconds(candidate, speed), 1)
        saved_bytes = 0.1e9 if candidate.has_adapters else 3 * context.model.parameters
        saving = 1 + saved_bytes / SAVE_BYTES_PER_SECOND if kind == "confirmation" else 0
        return Trial(
            **about,
            outcome="fits",
            confirmed=kind == "confirmation",
            peak_bytes=int(row.peak_bytes),
            tokens_per_second=speed,
            provisional=is_provisional,
            seconds=waiting + training + compiling + saving,
            training_seconds=training,
            compile_seconds=compiling,
        )

    def _start(self, device: int, candidate: Candidate, *, is_fresh: bool) -> tuple[float, float]:
        """Return the seconds to start a worker and to load the model, as far as either is needed."""
        if self._table.context.device.type.is_fallback:
            return 0, 0
        is_alone = is_fresh or candidate.optimizer.is_paged
        is_alone |= any(option.needs_own_worker for option in candidate.options())
        loaded = None if is_alone else self._loaded.get(device)
        self._loaded[device] = None if is_alone else candidate.loading
        starting = WORKER_SECONDS if loaded is None else 0
        return starting, 0 if loaded == candidate.loading else self._load_seconds(candidate)

    def _load_seconds(self, candidate: Candidate) -> float:
        seconds = LOAD_SECONDS_PER_BILLION * self._table.context.model.parameters / 1e9
        return seconds * (QUANTIZING_FACTOR if candidate.method == "qlora" else 1)

    def _pass_seconds(self, candidate: Candidate, speed: float) -> float:
        return candidate.micro_batch * self._table.context.workload.seq / speed

    def _passes(self, candidate: Candidate, kind: Kind) -> float:
        """Count the full passes of the steps that a worker would run."""
        context = self._table.context
        device_type = context.device.type
        layers = len(context.model.layers)
        checkpointed = checkpointed_layers(candidate.checkpointed(layers), layers, True)
        steps = trial_steps(kind, candidate, context.model, checkpointed, device=device_type)
        is_near_the_budget = self._table.row(candidate).peak_bytes > 0.9 * context.budget_bytes
        if kind != "confirmation" and not (candidate.micro_batch > 1 and is_near_the_budget):
            steps = [step for step in steps if not step.is_padded]
        predicted = Formula(context).seconds(candidate).total / candidate.accumulation
        if kind != "confirmation" and not candidate.compile and predicted > SLOW_PASS_SECONDS:
            steps = with_short_passes(steps, candidate, speed_counts=device_type.times_under_cap or kind == "retiming")
        return full_passes(steps, candidate)


class Replay(NamedTuple):
    ending: Ending
    history: list[Trial]
    seconds: float
    announced: float | None

    @property
    def screens(self) -> int:
        return sum(trial.kind == "screen" for trial in self.history)


def replay(
    table: Table, devices: Devices | None = None, predictor: Predictor | None = None, study: Path | None = None
) -> Replay:
    """One command, from its start. With a `study` that exists, it resumes."""
    space, devices, settings = table.space(), devices or Devices(table), table.request.settings
    timekeeper = Timekeeper(0.0, settings.time, clock=lambda: devices.seconds)
    if study and study.exists():
        timekeeper.resume()
    if settings.time is None:
        timekeeper.announced = seconds_to_announce(space, timekeeper.elapsed(), with_dynamic_batching=False)
    history = History(space, Study(study) if study else None)
    if space.recipes and not timekeeper.owes_progress:
        devices.open(space.recipes[0], traces=predictor is not None)
    side_by_side = devices if devices.width > 1 else None
    search = Search(
        space, settings, history, devices.measure, timekeeper, predictor=predictor, side_by_side=side_by_side
    )
    ending = search.run()
    return Replay(ending, history.measurements, devices.seconds, timekeeper.announced)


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
