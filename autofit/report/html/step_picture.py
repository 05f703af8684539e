"""One timed step, under the fixed split and under its plan, as HTML."""

from autofit.records.run import Run
from autofit.spec.dynamic_batching import MicroBatch, StepWork

_MOST_LINES, _MOST_TALL_LINES = 64, 20
_ROOM_FOR_A_NUMBER = 0.07
"""The share of a line that a row must fill to have its length written in it."""


def step_picture(run: Run) -> str:
    """Empty with no plan. Older releases saved the means of all steps, and no step to draw."""
    plan = run.best and run.best.plan
    if not (plan and plan.before and plan.after):
        return ""
    count = len(plan.gains)
    title = f"Dynamic batching is {plan.gain:.2f} times as fast (measured on {count} step{'s' * (count != 1)})"
    scale = max((each.tokens for each in (*plan.before.example, *plan.after.example)), default=0)
    if scale:
        lengths = [length for each in plan.before.example for length in each.lengths]
        gain = f" It ran {plan.gains[0]:.2f} times as fast." if plan.gains else ""
        caption = (
            f"One of those steps: the same {len(lengths)} rows of {min(lengths, default=0):,} to "
            f"{max(lengths, default=0):,} tokens, both ways. A line is a micro-batch, drawn to scale.{gain}"
        )
        key = '<p class="key"><i class="row"></i> a row and its tokens <i class="padding"></i> padding</p>'
    else:
        caption, key = "The means over those steps. This run saved no single step to draw.", ""
    sides = (("Before: the fixed split", plan.before), ("After: dynamic batching", plan.after))
    panels = "".join(f"<figure><h3>{name}</h3>{_panel(work, scale, run.layers)}</figure>" for name, work in sides)
    return f'<section id="step"><h2>{title}</h2><p class="note">{caption}</p><div>{panels}</div>{key}</section>'


def _panel(work: StepWork, scale: int, layers: int) -> str:
    passes = work.example
    if not (tokens := sum(each.tokens for each in passes)):
        return _totals(work.micro_batches, work.padding, work.recomputed)
    padding = 1 - sum(sum(each.lengths) for each in passes) / tokens
    recomputed = sum(each.tokens * each.depth for each in passes) / (tokens * max(layers, 1))
    lines = "".join(_line(each, scale, layers) for each in passes[:_MOST_LINES])
    more = f'<p class="note">and {len(passes) - _MOST_LINES:,} more</p>' * (len(passes) > _MOST_LINES)
    size = "thin" * (len(passes) > _MOST_TALL_LINES)
    head = '<p class="columns"><span>tokens</span><span>layers checkpointed</span></p>'
    return f'{_totals(len(passes), padding, recomputed)}{head}<ol class="{size}">{lines}</ol>{more}'


def _totals(micro_batches: float, padding: float, recomputed: float) -> str:
    count = f"<b>{round(micro_batches, 1):g}</b> micro-batch{'es' * (micro_batches != 1)}"
    return f'<p class="totals">{count}, <b>{padding:.0%}</b> padding, <b>{recomputed:.0%}</b> recomputed</p>'


def _line(batch: MicroBatch, scale: int, layers: int) -> str:
    """A padded micro-batch gives every row the same width. A flat one has no padding."""
    width = batch.tokens / len(batch.lengths) if batch.tokens > sum(batch.lengths) > 0 else 0
    pieces = []
    for length in batch.lengths:
        number = f"{length:,}" * (length / scale >= _ROOM_FOR_A_NUMBER)
        pieces.append(f'<i class="row" title="{length:,} tokens" style="width:{length / scale:.3%}">{number}</i>')
        if width > length:
            pieces.append(f'<i class="padding" style="width:{(width - length) / scale:.3%}"></i>')
    gauge = f'<span class="depth" style="--share:{batch.depth / max(layers, 1):.0%}">{batch.depth} of {layers}</span>'
    return f"<li><div>{''.join(pieces)}</div>{gauge}</li>"
