"""The answer at the top of the report, as a few tiles."""

from typing import NamedTuple

from autofit.records.ranking import speed
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.trial_rows import Row, label_of
from autofit.report.wording.quantities import NEEDED, PEAK, RUN_COST, RUN_TIME, SPEED, speed_range_text
from autofit.values import format_bytes


class Tile(NamedTuple):
    name: str
    value: str
    remark: str


def tiles(run: Run, rows: list[Row]) -> list[Tile]:
    budget, best = format_bytes(run.budget_bytes), run.best
    if best is None:
        return _without_a_winner(run, rows)
    method, _, others = label_of(best.candidate, run.layers).partition(", ")
    pace = f"{SPEED.text(best) or 'no'} tokens/s"
    if band := best.prediction:
        span = speed_range_text(best)
        margin = (
            f"predicted, ±{band.memory_band:.0%}, of a budget of {budget}" + ": an uncertain fit" * band.is_uncertain
        )
        return [
            Tile(f"Predicted best on {band.card}", method, others),
            *_longest_context(run),
            Tile(
                "Speed",
                pace,
                f"predicted; {span}, by the machine's CPU" if span else f"predicted, ±{band.speed_band:.0%}",
            ),
            *_whole_run(best),
            Tile("Memory needed", NEEDED.text(best), margin),
        ]
    return [
        Tile("Winner", method, others),
        *_longest_context(run),
        Tile("Speed", pace, best.evidence + " and confirmed" * best.confirmed),
        *_over_the_baseline(run, best),
        *_whole_run(best),
        Tile("Peak memory", PEAK.text(best), f"{best.evidence}, of a budget of {budget}"),
    ]


def _longest_context(run: Run) -> list[Tile]:
    return [
        Tile("Longest context", f"{'~' * bool(run.cards)}{run.workload.seq:,} tokens", run.evidence)
    ] * run.finds_longest


def _over_the_baseline(run: Run, best: Trial) -> list[Tile]:
    baseline = run.baseline or run.before
    if not (baseline and baseline.fits and speed(baseline) and baseline.knobs != best.knobs):
        return []
    name = "Over your own settings" if run.before else "Over the baseline"
    remark = f"{baseline.evidence}, against {SPEED.text(baseline)} tokens/s"
    return [Tile(name, f"{speed(best) / speed(baseline):.2f} times", remark)]


def _whole_run(best: Trial) -> list[Tile]:
    answer = ", ".join(filter(None, (RUN_TIME.text(best), RUN_COST.text(best))))
    return [Tile("The whole run", answer, f"worked out from the {best.evidence} speed")] * bool(answer)


def _without_a_winner(run: Run, rows: list[Row]) -> list[Tile]:
    fitted, diagnosis = sum(row.stands for row in rows), run.diagnosis
    if run.cards:
        first = Tile("Predicted best", "None", "nothing is predicted to fit")
    else:
        why = "the search did not finish" if not (run.complete or run.gave_up) else "no trial was confirmed"
        first = Tile("Winner", "None", "nothing fits" if diagnosis else why)
    found = [first, Tile("Budget", format_bytes(run.budget_bytes), "memory less headroom")]
    if diagnosis:
        about, needed = "~" * (diagnosis.evidence != "measured"), format_bytes(diagnosis.needed_bytes)
        remark = f"{diagnosis.evidence}; the closest needs {about}{needed}"
        found.append(Tile("Short by", about + format_bytes(diagnosis.shortfall_bytes), remark))
    return [*found, Tile("Predictions" if run.cards else "Trials", f"{len(rows):,}", f"{fitted or 'none'} fitted")]
