"""One timed step, under the fixed split and under dynamic batching, as HTML."""

import statistics

from autofit.records.run import Run
from autofit.spec.dynamic_batching import DynamicBatching, MicroBatch, StepWork
from autofit.values import counted

_MOST_LINES = 64
_MOST_TALL_LINES = 20
_ROOM_FOR_A_NUMBER = 0.07
"""The share of a line that a row must fill to have its length written in it."""
_TYPICAL = 1.25
"""A step is drawn only if its gain is within this factor of the middle step's."""
_KEY = '<p class="key"><i class="row"></i> a row and its tokens <i class="padding"></i> padding</p>'
_COLUMN_NAMES = '<p class="columns"><span>tokens</span><span>layers checkpointed</span></p>'


def step_picture(run: Run) -> str:
    """Return the page's section on dynamic batching, or an empty string if the winner has a fixed split."""
    batching = run.best.plan if run.best else None
    if not (batching and batching.before and batching.after):
        return ""
    steps = counted(len(batching.gains), "step")
    title = f"Dynamic batching is {batching.gain:.2f} times as fast (the median of {steps})"
    # The largest micro-batch of either side fills a line.
    batches = (*batching.before.example, *batching.after.example)
    scale = max((max(batch.tokens, sum(batch.lengths)) for batch in batches), default=0)
    sides = {"Before: fixed micro-batches": batching.before, "After: dynamic batching": batching.after}
    if scale and _has_typical_example(batching):
        caption = _caption(batching, batching.before)
        panels = {name: _panel(work, scale, run.layers) for name, work in sides.items()}
        key = _KEY
    else:
        caption = "Below are the means of a few steps."
        panels = {name: _means(work) for name, work in sides.items()}
        key = ""
    if len(batching.gains) > 1:
        caption = f"Their gains were {min(batching.gains):.2f} to {max(batching.gains):.2f}. {caption}"
    figures = "".join(f"<figure><h3>{name}</h3>{panel}</figure>" for name, panel in panels.items())
    return f'<section id="step"><h2>{title}</h2><p class="note">{caption}</p><div>{figures}</div>{key}</section>'


def _has_typical_example(batching: DynamicBatching) -> bool:
    """Return whether the step that was kept gained about what the others did.

    Earlier releases kept the first step, whatever it gained, and dropping a saving changes every step's gain.
    """
    if batching.example_step >= len(batching.gains):
        return False
    ratio = batching.gains[batching.example_step] / statistics.median_low(batching.gains)
    return 1 / _TYPICAL <= ratio <= _TYPICAL


def _caption(batching: DynamicBatching, before: StepWork) -> str:
    lengths = [length for batch in before.example for length in batch.lengths]
    rows = f"{len(lengths)} rows of {min(lengths, default=0):,} to {max(lengths, default=0):,} tokens"
    gain = batching.gains[batching.example_step]
    caption = f"Below is a typical one, which gained {gain:.2f}: the same {rows}, both ways. A line is a micro-batch."
    if batching.sharing_gains:
        caption += " Rows are drawn whole, though a line computes their shared prefix once."
    return caption


def _means(work: StepWork) -> str:
    return _totals(micro_batches=work.micro_batches, padding=work.padding, recomputed=work.recomputed)


def _panel(work: StepWork, scale: int, layers: int) -> str:
    """Draw the example step under its own totals."""
    batches = work.example
    tokens = sum(batch.tokens for batch in batches)
    if not tokens:
        return _means(work)
    real_tokens = sum(sum(batch.lengths) for batch in batches)
    recomputed = sum(batch.tokens * batch.depth for batch in batches) / (tokens * max(layers, 1))
    totals = _totals(micro_batches=len(batches), padding=max(1 - real_tokens / tokens, 0), recomputed=recomputed)
    lines = "".join(_line(batch, scale, layers) for batch in batches[:_MOST_LINES])
    size = "thin" if len(batches) > _MOST_TALL_LINES else ""
    panel = f'{totals}{_COLUMN_NAMES}<ol class="{size}">{lines}</ol>'
    if len(batches) > _MOST_LINES:
        panel += f'<p class="note">and {len(batches) - _MOST_LINES:,} more</p>'
    return panel


def _totals(*, micro_batches: float, padding: float, recomputed: float) -> str:
    noun = "micro-batch" if micro_batches == 1 else "micro-batches"
    count = f"<b>{round(micro_batches, 1):g}</b> {noun}"
    return f'<p class="totals">{count}, <b>{padding:.0%}</b> padding, <b>{recomputed:.0%}</b> recomputed</p>'


def _line(batch: MicroBatch, scale: int, layers: int) -> str:
    """Draw a micro-batch. A padded one gives every row the same width, and a flat one has no padding."""
    is_padded = batch.tokens > sum(batch.lengths) > 0
    width = batch.tokens / len(batch.lengths) if is_padded else 0
    pieces = []
    for length in batch.lengths:
        share = length / scale
        number = f"{length:,}" if share >= _ROOM_FOR_A_NUMBER else ""
        pieces.append(f'<i class="row" title="{length:,} tokens" style="width:{share:.3%}">{number}</i>')
        if width > length:
            pieces.append(f'<i class="padding" style="width:{(width - length) / scale:.3%}"></i>')
    gauge = f'<span class="depth" style="--share:{batch.depth / max(layers, 1):.0%}">{batch.depth} of {layers}</span>'
    return f"<li><div>{''.join(pieces)}</div>{gauge}</li>"
