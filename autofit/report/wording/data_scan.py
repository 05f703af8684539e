"""What the scan of the data found, in words."""

from autofit.data.files.folders import listed
from autofit.spec.lengths import DataFacts, Lengths
from autofit.spec.workload import Workload


def reading_lines(key: str, facts: DataFacts) -> list[str]:
    """Say which part of the source was read, and what of it is not trained on as it was given."""
    lines = []
    if facts.files:
        lines.append(f"read {listed(facts.files)}")
    if facts.split_read:
        subset = f" of the subset {facts.subset}" if facts.subset else ""
        lines.append(f"read the split {facts.split_read}{subset}")
    if facts.unread_files:
        lines.append(f"files not read: {listed(facts.unread_files)}")
    if any(map(_is_renamed, facts.columns)):
        lines.append(f"columns read: {','.join(facts.columns)}")
    if facts.unread_columns:
        lines.append(f"columns not read: {listed(facts.unread_columns)}")
    if facts.rewritten:
        lines.append(f"written as plain text, since the chat template leaves them out: {', '.join(facts.rewritten)}")
    return [f"{key}: {line}" for line in lines]


def _is_renamed(pair: str) -> bool:
    """Return whether, in `part:column`, the column has another name than the part that it plays."""
    part, _, column = pair.partition(":")
    return part != column


def data_lines(facts: DataFacts) -> list[str]:
    """Say how many rows there are and how long, and how many were cut or left out."""
    count = f"the first {facts.rows:,} rows of a stream" if facts.is_sampled else f"{facts.rows:,} rows"
    unit = "tokens" if facts.sequences == 1 else "tokens with the longer answer"
    lines = [f"{count} ({facts.shape}); {unit}: {_lengths(facts.inputs, facts.sequences)}"]
    if facts.targets:
        lines.append(f"target tokens: {_lengths(facts.targets)}")
    if facts.truncated_rows:
        share = facts.truncated_rows / (facts.rows + facts.unlabelled_rows)
        lost = f"about {facts.truncated_tokens:,}" if facts.estimated_rows else f"{facts.truncated_tokens:,}"
        loss = f"truncated, losing {lost} tokens" if facts.truncated_tokens else "at max_length"
        lines.append(f"{facts.truncated_rows:,} ({share:.1%}) {loss}")
    if facts.unlabelled_rows:
        why = "as too long" if facts.sequences > 1 else "having no answer, or no token to learn"
        lines.append(f"{facts.unlabelled_rows:,} more left out, {why}")
    if facts.unchosen_rows:
        lines.append(f"{facts.unchosen_rows:,} more left out by columns=")
    if facts.is_packed:
        lines.append(f"packed into sequences of {facts.tokens_per_row:,.0f} tokens on average")
    return lines


def data_notes(workload: Workload, micro_batch: int | None, *, recovers: bool) -> list[str]:
    """Return the notes on streams, padding and too few rows. A run that `recovers` has a safer setting for a step."""
    notes = []
    for name, facts in (("data", workload.data), ("evaluation data", workload.eval_data)):
        if facts and facts.judged_at and facts.is_sampled:
            notes.append(
                f"The {name} is a stream, and could only be sampled. Memory was judged on rows of the full "
                f"{facts.judged_at:,} tokens, and speed on the first {facts.rows:,} rows."
            )
        elif facts and facts.is_sampled:
            later = "A later row that is longer may not fit, so truncate to that, or give the limit as seq=."
            if recovers and facts is workload.data:
                later = "A step with a longer row runs at a safer setting."
            notes.append(
                f"The {name} is a stream, and could only be sampled. Its first {facts.rows:,} rows have up to "
                f"{facts.inputs.longest // facts.sequences:,} tokens. {later}"
            )
    if workload.data and micro_batch and (share := workload.data.padding_share(micro_batch)) >= 0.01:
        notes.append(f"Padding takes {share:.0%} of a typical batch of {micro_batch}. Speeds count real tokens only.")
    if workload.data and workload.data.rows < workload.effective_batch:
        notes.append(f"The data has {workload.data.rows} rows, so a step holds fewer than {workload.effective_batch}.")
    return notes


def _lengths(lengths: Lengths, sequences: int = 1) -> str:
    median, p95, longest = (count // sequences for count in (lengths.median, lengths.p95, lengths.longest))
    return f"median {median:,}, 95% within {p95:,}, longest {longest:,}"


def shares_text(padding: float, shared: float) -> str:
    """Say what the positions of a fixed split's batches hold."""
    distinct = 1 - padding - shared
    return f"a step's tokens are {padding:.0%} padding, {shared:.0%} shared beginnings and {distinct:.0%} distinct"
