"""What a plan's predictions do and do not hold for."""

from autofit.api.plan_cards import ON_SEVERAL_CARDS
from autofit.data.prefixes import token_shares
from autofit.data.sample import Sample
from autofit.records.queries import best_of_plan, need_of
from autofit.records.ranking import card_of, is_sure_fit
from autofit.records.trial import Trial
from autofit.report.wording.data_scan import shares_text
from autofit.searching.refining.budgets import Budgets
from autofit.searching.refining.ways import wanted_ways
from autofit.searching.rules import rules_for
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import Request
from autofit.spec.workload import Workload
from autofit.values import format_bytes


def with_uncertainty(trial: Trial, workload: Workload) -> Trial:
    """Mark a prediction as uncertain if it rests on more than the trace, which is of a plain Trainer on one card."""
    if trial.prediction is None:
        return trial
    may_need_more = (
        trial.candidate.parallel == "fsdp"
        or workload.load_in_8bit
        or _evaluates_longer_rows(workload)
        or bool(workload.images or workload.image_size)
    )
    if workload.trainer_kind.trace_caveat or (may_need_more and trial.fits):
        return trial.model_copy(update={"prediction": trial.prediction.model_copy(update={"is_uncertain": True})})
    return trial


def _evaluates_longer_rows(workload: Workload) -> bool:
    if workload.eval_data is None:
        return False
    trained = workload.at_its_longest()
    evaluated = workload.model_copy(update={"data": workload.eval_data}).at_its_longest()
    return evaluated.seq > trained.seq or (evaluated.target_seq or 0) > (trained.target_seq or 0)


def limits_of_the_trace(workload: Workload) -> list[str]:
    notes = []
    if workload.processes > 1:
        notes.append(ON_SEVERAL_CARDS)
    if workload.data:
        longest = workload.at_its_longest().seq
        notes.append(
            f"Memory is for rows as long as the data's longest, {longest:,} tokens, and speed for typical ones."
        )
    if _evaluates_longer_rows(workload):
        notes.append("eval_data has longer rows than data, and evaluation is not traced, so no fit is sure.")
    if workload.load_in_8bit:
        notes.append("8-bit products were traced as 4-bit ones, which are faster and hold less, so no fit is sure.")
    if caveat := workload.trainer_kind.trace_caveat:
        notes.append(f"{caveat}, so no verdict is sure.")
    if workload.trainer_kind.generates:
        notes.append(
            "Generation and scoring are estimated, and no GPU run has checked that. The figures are for transformers' "
            "generate, with every completion at target_seq, and leave out your reward functions."
        )
    if workload.beta:
        notes.append("The reference is estimated too. It is the model with its adapters off, or else a second model.")
    if workload.trainer_kind.has_reference:
        notes.append(
            "The reference's memory and time are estimated. It is the model with its adapters off, or else a second "
            f"model. Precomputing it is spread over {workload.passes_over_data:.2g} epochs."
        )
    return notes


def on_dynamic_batching(settled: Request, space: Space, sample: Sample, best: Trial) -> list[str]:
    """Return notes on what the rows' positions hold, and on what dynamic batching is predicted to gain from that."""
    assert best.prediction
    notes = []
    rows = best.candidate.micro_batch
    if shares := token_shares(sample, space.context.workload.process_batch, rows):
        notes.append(f"At micro-batch {rows}, {shares_text(shares.padding, shares.shared)}.")

    gains = []
    for wanted in wanted_ways(settled, space, sample):
        for way in dict.fromkeys([wanted._replace(shares_prefixes=False), wanted]):
            gain = Budgets(space, best, sample, best.prediction.budget_bytes, way=way).predicted_gain()
            setting = "share_prefixes=true" if way.shares_prefixes else f"batching={way.batching}"
            gains.append(f"{gain:.1f} times as fast with {setting}")
    if gains:
        predicted = f"dynamic batching is predicted to be {', '.join(gains)}"
        if space.context.workload.trainer_kind.generates:
            predicted += ", in training alone"
        notes.append(f"Against fixed micro-batches, {predicted}. A search measures it.")
    return notes


def methods_ruled_out(space: Space) -> list[str]:
    """Say why each method that was asked for and has no prediction was ruled out."""
    missing = set(space.choices["method"]) - {recipe.method for recipe in space.workable}
    plain = [Candidate(method=str(method)) for method in missing]
    return [rule.reason for rule in rules_for(space.context, space.named) if any(map(rule.breaks, plain))]


def on_own_settings(trials: list[Trial]) -> list[str]:
    """Return a note on the smallest card for a config as it stands, given a trial for each card, the smallest first."""
    if not trials:
        return []
    trial = best_of_plan(trials, "speed") or trials[-1]
    if is_sure_fit(trial):
        verdict = "are predicted to fit"
    elif trial.fits:
        verdict = "may fit"
    else:
        verdict = "are predicted not to fit"
    need = format_bytes(need_of(trial))
    return [f"The file's own settings need ~{need} before any evaluation, and {verdict} on {card_of(trial)}."]
