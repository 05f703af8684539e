"""The shares of padding, shared and distinct tokens in what a step computes, as bars in HTML."""

from typing import NamedTuple

from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.html.escaping import tag
from autofit.spec.dynamic_batching import DynamicBatching, StepWork
from autofit.spec.lengths import DataFacts

_MEANINGS = {
    "distinct": "distinct tokens",
    "real": "real tokens",
    "shared": "shared: repeats of another row's prefix",
    "padding": "padding",
}
_SHARED_NOT_COUNTED = "Shared prefixes were not counted."


class _Bar(NamedTuple):
    title: str
    shares: dict[str, float]
    """Each kind of token's share of the bar, by its key in `_MEANINGS`."""
    length: float = 1
    """The positions that are computed, over those of the first bar."""


def token_shares(run: Run) -> str:
    """Return the page's section on the winner's tokens, or an empty string if the run has no figures for it."""
    best = run.best
    if best is None:
        return ""
    batching = best.plan or _batching_not_chosen(run, best)
    facts = run.workload.data
    if batching and batching.before and batching.after:
        return _on_typical_steps(best, batching, batching.before, batching.after)
    if facts and best.candidate.micro_batch in facts.padded_per_row:
        return _over_the_data(facts, best.candidate.micro_batch)
    return ""


def _batching_not_chosen(run: Run, best: Trial) -> DynamicBatching | None:
    """Return dynamic batching that was timed against this winner, and lost. It counted the winner's tokens too."""
    return next((trial.plan for trial in run.trials if trial.plan and trial.fixed_split == best.candidate), None)


def _on_typical_steps(best: Trial, batching: DynamicBatching, before: StepWork, after: StepWork) -> str:
    # Prefixes are compared only if sharing them is tried, and never in the runs of early releases.
    knows_shared = batching.after_unshared is not None or before.shared > 0
    # Both ways compute the same distinct tokens, which puts the two bars on one scale.
    length = before.distinct / after.distinct if min(before.distinct, after.distinct) > 0 else 1
    dynamic = "Dynamic batching" if best.plan else "Dynamic batching, which was not chosen"
    if round(length, 2) != 1:
        dynamic += f": {length:.0%} as many tokens"
    bars = [
        _Bar(f"Fixed micro-batches of {best.candidate.micro_batch}", _shares(before, knows_shared)),
        _Bar(dynamic, _shares(after, knows_shared), length),
    ]
    note = "Counted over a few typical steps of your rows, not over all the data."
    if not knows_shared:
        note += f" {_SHARED_NOT_COUNTED}"
    return _section(bars, note)


def _shares(work: StepWork, knows_shared: bool) -> dict[str, float]:
    if knows_shared:
        return {"distinct": work.distinct, "shared": work.shared, "padding": work.padding}
    return {"real": 1 - work.padding, "padding": work.padding}


def _over_the_data(facts: DataFacts, micro_batch: int) -> str:
    padding = facts.padding_share(micro_batch)
    if facts.is_packed:
        rows = "a packed sample of the rows"
    elif facts.is_sampled:
        rows = f"the first {facts.rows:,} rows of the stream"
    else:
        rows = f"all {facts.rows:,} rows"
    note = f"Worked out from the lengths of {rows}, for batches drawn at random. {_SHARED_NOT_COUNTED}"
    return _section([_Bar(f"Micro-batches of {micro_batch}", {"real": 1 - padding, "padding": padding})], note)


def _section(bars: list[_Bar], note: str) -> str:
    longest = max(bar.length for bar in bars)
    figures = "".join(_figure(bar, longest) for bar in bars)
    key = "".join(f'<span><i class="{kind}"></i> {_MEANINGS[kind]}</span>' for kind in bars[0].shares)
    title = "<h2>The tokens that a step computes</h2>"
    return f'<section id="shares">{title}{tag("p", note, "note")}{figures}<p class="key">{key}</p></section>'


def _figure(bar: _Bar, longest: float) -> str:
    scale = bar.length / longest
    pieces = "".join(f'<i class="{kind}" style="width:{share * scale:.3%}"></i>' for kind, share in bar.shares.items())
    figures = ", ".join(f"<b>{share:.0%}</b> {kind}" for kind, share in bar.shares.items())
    return f"<figure>{tag('h3', bar.title)}<div>{pieces}</div><figcaption>{figures}</figcaption></figure>"
