"""The few optimizer steps that stand for a whole run."""

from typing import NamedTuple

from autofit.devices.types import DeviceType
from autofit.records.trial import Kind
from autofit.spec.facts import ModelFacts
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.method import extreme_draws

SHORTER_ROWS = (0.31, 0.83, 0.07, 0.49, 0.17, 0.67)
"""Shares of `seq`. Where there is no data, they stand for the user's rows in leaving a card's memory in pieces."""
SLOW_PASS_SECONDS = 0.5
"""A screen runs a pass that is predicted to take longer than this as few times as it can."""
_SHORT_PASS = 0.1
"""The time of a pass on short rows, as a share of a full one."""
_EVALUATION = 0.7
"""The time of an evaluation's two batches, as a share of a full pass."""


class Shape(NamedTuple):
    """The rows of one pass under dynamic batching, and how many layers it checkpoints."""

    lengths: tuple[int, ...]
    depth: int
    shared: int = 0
    """How many tokens all its rows begin with. After those, each is unlike the others."""


class Step(NamedTuple):
    accumulates: bool = False
    """Runs a second micro-batch, on top of the first one's gradients, if the candidate accumulates."""
    is_timed: bool = False
    draw: tuple[int, ...] = ()
    """The layers that LISA is made to train."""
    evaluates_and_saves: bool = False
    is_padded: bool = False
    worst: int | None = None
    """Which of the data's worst batches it runs, in place of a typical one."""
    varied: int | None = None
    """Which of the batches of other sizes it runs."""
    shapes: tuple[Shape, ...] = ()
    """The passes that a step with dynamic batching is made to run."""
    short_passes: int = 0
    """How many of its first micro-batches have rows of a few tokens."""
    is_timed_by_last_pass: bool = False
    """Its earlier micro-batch is short, or is the first of its size and so runs cold."""


def trial_steps(
    kind: Kind,
    candidate: Candidate,
    model: ModelFacts,
    checkpointed: list[int],
    batches: tuple[int, int] | None = None,
    *,
    device: DeviceType,
) -> list[Step]:
    """Return the steps of one trial.

    Optimizer state appears in the first step, so the peak is in the second, and higher still if it accumulates.
    `batches` counts the data's worst batches and its varied ones. It is None for full-length rows.
    """
    worst, *others = lisa_draws(candidate, model, checkpointed)
    steps = [Step(draw=worst)]
    if candidate.compile:  # The first step runs uncompiled, for the audit. This one compiles.
        steps.append(Step(accumulates=True, draw=worst))
    timed = Step(accumulates=True, is_timed=True, draw=worst)
    if kind == "retiming":
        return [*steps, timed]

    if others:  # LISA's peak may come as it switches from one draw to another.
        steps.insert(0, Step(draw=others[0]))
    padded = Step(accumulates=True, draw=worst, is_padded=True)
    if batches is not None:
        return [*steps, *_steps_on_data(kind, timed, others, *batches), padded]
    if kind != "confirmation":
        # A screen spends time on padding only if it might matter: see `MeasuringCallback`.
        return [*steps, timed, padded]

    if device.fragmentation:  # Rows of other lengths leave its memory in pieces.
        steps += [Step(draw=worst, varied=index) for index in range(len(SHORTER_ROWS))]
    # Training goes on after the save, because evaluation can leave the allocator in pieces.
    steps += [timed._replace(evaluates_and_saves=True), timed]
    for draw in others:
        steps += [Step(draw=draw), Step(accumulates=True, draw=draw)]
    if others:
        steps.append(Step(draw=worst))
    return [*steps, padded]


def with_short_passes(steps: list[Step], candidate: Candidate, *, speed_counts: bool) -> list[Step]:
    """Shorten the passes that are there only to make the optimizer's state or to leave gradients behind.

    The peak is the same, as a full pass still runs on top of both. Where the speed counts, so does one before it.
    """
    timed = next(step for step in steps if step.is_timed)
    accumulates = candidate.accumulation > 1
    shortened = []
    for step in steps:
        if step.accumulates and accumulates:
            is_warm_up = step.is_timed and speed_counts
            step = step._replace(short_passes=0 if is_warm_up else 1, is_timed_by_last_pass=True)
        elif not step.accumulates and step.draw == timed.draw and (accumulates or not speed_counts):
            step = step._replace(short_passes=1)
        shortened.append(step)
    return shortened


def full_passes(steps: list[Step], candidate: Candidate) -> float:
    """Return the work of steps on full-length rows, as a number of forward and backward passes."""
    passes = 0.0
    for step in steps:
        count = 2 if step.accumulates and candidate.accumulation > 1 else 1
        length = 1 if step.varied is None else SHORTER_ROWS[step.varied]
        passes += length * (count - step.short_passes) + _SHORT_PASS * step.short_passes
        if step.evaluates_and_saves:
            passes += _EVALUATION
    return passes


def _steps_on_data(
    kind: Kind, timed: Step, other_draws: list[tuple[int, ...]], worst_batches: int, varied_batches: int
) -> list[Step]:
    """Return steps that run the data's worst batches after batches of other sizes.

    Those leave freed heap behind on a CPU, and CUDA's segments in pieces. The worst batch, the evaluation and the save
    can all fail after them, although they fit a new process.
    """
    untimed = timed._replace(is_timed=False)
    worst = [untimed._replace(worst=index) for index in range(worst_batches)]
    varied = [untimed._replace(varied=index, accumulates=False) for index in range(varied_batches)]
    if kind != "confirmation":
        return [*varied, *worst, timed]
    steps = [*worst, *varied, *worst, timed._replace(evaluates_and_saves=True), *varied[::2], *worst, timed]
    for draw in other_draws:
        steps += [Step(draw=draw), *(step._replace(draw=draw) for step in worst or [untimed])]
    return steps


def lisa_draws(candidate: Candidate, model: ModelFacts, checkpointed: list[int]) -> list[tuple[int, ...]]:
    """Return the draws of layers that need the most memory, the worst first. Without LISA there is one, empty."""
    if not candidate.lisa_layers:
        return [()]
    sizes = [layer.adapter_parameters if candidate.has_adapters else layer.parameters for layer in model.layers]
    drawable = [index for index, size in enumerate(sizes) if size]
    draws = extreme_draws(sizes, checkpointed, candidate.lisa_layers)
    # LISA numbers only the layers that have something to train.
    return list(dict.fromkeys(tuple(sorted(drawable.index(index) for index in draw)) for draw in draws))
