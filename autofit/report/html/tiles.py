"""The answer at the top of the page, as a few tiles."""

from typing import NamedTuple

from autofit.records.options import options_of
from autofit.records.prediction import Prediction
from autofit.records.run import Run
from autofit.records.trial import Trial
from autofit.report.accounts.rivals import baseline_in_brief, baseline_name, gain_over_baseline
from autofit.report.html.escaping import tag
from autofit.report.speed_source import speed_source
from autofit.report.trial_rows import Row
from autofit.report.wording.quantities import NEEDED, PEAK, SPEED, marked, speed_range_text, time_and_cost
from autofit.report.wording.settings import winner_labels
from autofit.report.wording.workload import where_text
from autofit.safe_text import one_line
from autofit.values import format_bytes


class _Tile(NamedTuple):
    name: str
    value: str
    remark: str

    def html(self) -> str:
        return f"<div>{tag('small', self.name)}{tag('b', self.value)}{tag('span', self.remark)}</div>"


def tiles_html(run: Run, rows: list[Row]) -> str:
    """Return no tiles for a plan that compares methods or cards. Its answer is the table that then leads the page."""
    if run.best is None:
        tiles = _without_a_winner(run, rows)
    elif len(options_of(run)) > 1:
        tiles = []
    elif run.best.prediction:
        tiles = _predicted(run, run.best, run.best.prediction)
    else:
        tiles = _measured(run, run.best)
    return "".join(tile.html() for tile in tiles if tile)


def _predicted(run: Run, best: Trial, prediction: Prediction) -> list[_Tile | None]:
    if speed_range := speed_range_text(best):
        speed_margin = f"predicted; {speed_range}, by the machine's CPU"
    else:
        speed_margin = f"predicted, ±{prediction.speed_band:.0%}"
    memory_margin = f"predicted, ±{prediction.memory_band:.0%}, of a budget of {format_bytes(run.budget_bytes)}"
    if prediction.is_uncertain:
        memory_margin += ": an uncertain fit"
    return [
        _settings(f"Predicted best on {where_text(run, prediction.card)}", best, run.layers),
        _longest_context(run),
        _speed(best, speed_margin),
        _whole_run(best),
        _Tile("Memory needed", NEEDED.text(best), memory_margin),
    ]


def _measured(run: Run, best: Trial) -> list[_Tile | None]:
    is_unchanged = run.before is not None and run.before.knobs == best.knobs
    peak_source = "measured in a fresh process" if best.confirmed else best.evidence
    return [
        _settings("Nothing changed: your own settings won" if is_unchanged else "Winner", best, run.layers),
        _longest_context(run),
        _speed(best, speed_source(run, best)),
        _over_the_baseline(run, best),
        _whole_run(best),
        _Tile("Peak memory", PEAK.text(best), f"{peak_source}, of a budget of {format_bytes(run.budget_bytes)}"),
    ]


def _settings(name: str, best: Trial, layers: int) -> _Tile:
    method, *others = map(one_line, winner_labels(best, layers))
    return _Tile(name, method, ", ".join(others))


def _speed(best: Trial, remark: str) -> _Tile:
    return _Tile("Speed", f"{SPEED.text(best) or 'no'} tokens/s", remark)


def _longest_context(run: Run) -> _Tile | None:
    if not run.finds_longest:
        return None
    return _Tile("Longest context", marked(f"{run.workload.seq:,} tokens", run.evidence), run.evidence)


def _over_the_baseline(run: Run, best: Trial) -> _Tile | None:
    gain = gain_over_baseline(run, best)
    if run.baseline is None or gain is None:
        return None
    settings = baseline_in_brief(run.baseline, run.layers)
    if gain.is_a_tie:
        return _Tile("Gain", "A tie", f"within the noise, with {baseline_name(run)}: {settings}")
    return _Tile("Gain", str(gain), f"as fast as {baseline_name(run)}: {settings}")


def _whole_run(best: Trial) -> _Tile | None:
    answer = ", ".join(filter(None, time_and_cost(best)))
    if not answer:
        return None
    return _Tile("The whole run", answer, "worked out from the speed, without loading, evaluating or saving")


def _without_a_winner(run: Run, rows: list[Row]) -> list[_Tile | None]:
    fitted = sum(row.stands for row in rows)
    return [
        _Tile("Predicted best" if run.cards else "Winner", "None", _why_no_winner(run)),
        _Tile("Budget", format_bytes(run.budget_bytes), "memory less headroom"),
        _shortfall(run),
        _Tile("Predictions" if run.cards else "Trials", f"{len(rows):,}", f"{fitted or 'none'} fitted"),
    ]


def _why_no_winner(run: Run) -> str:
    if run.cards:
        return "nothing is predicted to fit"
    if run.diagnosis:
        return "nothing fits"
    if run.complete or run.gave_up:
        return "no trial was confirmed"
    return "the search did not finish"


def _shortfall(run: Run) -> _Tile | None:
    diagnosis = run.diagnosis
    if diagnosis is None:
        return None
    if diagnosis.evidence == "estimated":  # A trial that runs out shows only that the budget is too small.
        return _Tile("Short by", "Not measured", "no trial reached its peak; what is known is below")
    shortfall = marked(format_bytes(diagnosis.shortfall_bytes), diagnosis.evidence)
    needed = marked(format_bytes(diagnosis.needed_bytes), diagnosis.evidence)
    return _Tile("Short by", shortfall, f"{diagnosis.evidence}; the closest needs {needed}")
