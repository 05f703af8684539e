"""Why a trial lost, in words. `Ranking.loss_of` names the rule, and the figures are those that the rule compared."""

from autofit.records.ranking import Loss, Ranking, speed
from autofit.records.trial import Trial
from autofit.report.wording.quantities import marked
from autofit.spec.knobs import Candidate
from autofit.spec.source import MAX_LAYERS

_SAME_SPEED = 0.005
"""A smaller difference would be shown as 0%."""
_TIE_BREAKS = {
    Loss.TIE_ON_LEARNING: "changes learning less",
    Loss.TIE_ON_MICRO_BATCHES: "runs fewer micro-batches",
    Loss.TIE_ON_DEFAULTS: "is nearer to the defaults",
    Loss.TIE_ON_ORDER: "comes first in a fixed order of the settings",
}


def compared_speed(trial: Trial, other: Trial, others_name: str) -> str:
    """Return the beginning of a sentence, such as "12% slower than the winner"."""
    ratio = speed(trial) / (speed(other) or 1)
    if ratio >= 2:
        return marked(f"{ratio:.1f} times as fast as {others_name}", trial.evidence)
    if abs(ratio - 1) < _SAME_SPEED:
        return f"As fast as {others_name}"
    direction = "faster" if ratio > 1 else "slower"
    return marked(f"{abs(ratio - 1):.0%} {direction} than {others_name}", trial.evidence)


def loss_text(ranking: Ranking, trial: Trial, winner: Trial, winners_name: str = "the winner") -> str:
    """Say how the trial's speed compares with the winner's, and why it lost if that does not say it."""
    pace = compared_speed(trial, winner, winners_name)
    if trial.provisional and not winner.provisional:
        return f"{pace} on a rough timing. The search ended before it was timed properly."
    if ranking.winner is not winner:  # It was picked by more than this ranking, so no rule of it can be cited.
        return f"{pace}."

    match ranking.loss_of(trial):
        case Loss.SLOWER:
            return f"{pace}."
        case Loss.UNCONFIRMED:
            return f"{pace}, and the search ended before it was confirmed."
        case Loss.CHANGES_LEARNING:
            return f"{pace}, but it changes learning more, and prefer=quality."
        case Loss.EXTRA_WORK:
            leaner = _title(winner) if winner.candidate.is_less_work_than(trial.candidate) else "another trial"
            return f"{pace}, but it is {leaner} with more layers recomputed, and extra work never wins."
        case Loss.COMPILING:
            return f"{pace}, which does not repay {trial.compile_seconds:.0f} s of compiling."
        case Loss.BEHIND_THE_FASTEST:
            return f"{pace}. Only speeds within {ranking.tie:.0%} of the fastest count as a tie, and this one is not."
        case _:
            return _tie_text(ranking, trial, winner, winners_name)


def _title(winner: Trial) -> str:
    """A plan has a best on each card, and only one of them is its winner."""
    return "the best" if winner.prediction else "the winner"


def _tie_text(ranking: Ranking, trial: Trial, winner: Trial, winners_name: str) -> str:
    """The gap is a share of the faster speed, as the width of a tie is, so it never reads as the wider of the two."""
    ours = ranking.speed_of(winner)
    theirs = ranking.speed_of(trial)
    gap = abs(ours - theirs) / (max(ours, theirs) or 1)
    shown = marked(f"{gap:.0%}", trial.evidence)
    if gap < _SAME_SPEED:
        figures = f"it is as fast as {winners_name}"
    elif theirs < ours:
        figures = f"it is {shown} slower than {winners_name}"
    else:
        figures = f"{winners_name} is {shown} slower"
    if (ours, theirs) != (speed(winner), speed(trial)):
        figures = f"counting the time to compile, {figures}"

    loss = ranking.loss_of(trial)
    if loss is Loss.TIE_ON_RECOMPUTING:
        reason = _less_recomputing(winner.candidate, trial.candidate)
    else:
        reason = _TIE_BREAKS[loss]
    tie = f"A tie: {figures}, and speeds within {ranking.tie:.0%} count as equal."
    return f"{tie} {_title(winner).capitalize()} {reason}."


def _less_recomputing(winner: Candidate, loser: Candidate) -> str:
    """Name the setting by which the winner recomputes less. It may checkpoint more layers, and less of each."""
    if loser.gradient_caching and not winner.gradient_caching:
        return "needs no gradient caching"
    if winner.checkpointed(MAX_LAYERS) < loser.checkpointed(MAX_LAYERS):
        return "checkpoints fewer layers"
    return "recomputes less of each checkpointed layer"
