"""Each figure of the HTML report says truly where it comes from."""

import json
import re
from pathlib import Path

import pytest
from test_report import FOLDER, MIB, REAL, WINNER, Page, run_of, trial

from autofit import Result
from autofit.records.run import Run
from autofit.report.html.page import render_page
from autofit.report.html.step_picture import step_picture
from autofit.report.html.tiles import tiles_html
from autofit.report.html.token_shares import token_shares
from autofit.report.trial_rows import rows_of


def saved(name):
    return json.loads((Path(__file__).parent / f"fixtures/reports/{name}.json").read_text())


def speed_tile(run):
    return re.search(r"<small>Speed</small>.*?<span>(.*?)</span>", tiles_html(run, rows_of(run)))[1]


def shares(run):
    return Page(token_shares(Run.model_validate(run))).text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "scaled up from micro-batches, 1 timing"),
        ({"timings": [80, 90, 1000]}, "scaled up from micro-batches, 3 timings (80 to 1,000)"),
        ({"provisional": True}, "a rough timing, and only a guide"),
    ],
)
def test_a_speed_that_was_scaled_up_is_not_called_measured(fields, expected):
    assert speed_tile(run_of(WINNER | fields)) == expected


def test_a_speed_on_whole_steps_is_called_measured():
    assert speed_tile(Run.model_validate(saved("measured"))) == "measured on 3 steps of your data (985 to 1,118)"
    backends = trial(300, 90, kind="backends", timings=[70, 71], other_backend_timings=[89, 91])
    run = run_of(WINNER | {"timings": [89, 91]}, plan_trials=[backends])
    assert speed_tile(run) == "measured on 2 steps of your data (89 to 91)"


def test_a_plan_that_compares_methods_leads_with_their_table_and_no_single_best():
    run = Run.model_validate(saved("plan"))
    assert tiles_html(run, rows_of(run)) == ""
    text = Page(render_page(run, FOLDER)).text
    assert "PREDICTED for" in text and "Predicted best" not in text
    assert "To confirm it" not in text and "other cards may be further off" in text

    card = next(card for card in run.cards if card.name == run.best.prediction.card)
    alone = run.model_copy(update={"cards": (card,), "trials": (run.best,)})
    assert f"Predicted best on {card.name}" in tiles_html(alone, rows_of(alone))


def test_a_row_with_dynamic_batching_names_no_fixed_split():
    rows = rows_of(Run.model_validate(saved("measured")))
    dynamic = [row.description for row in rows if row.trial.plan]
    assert dynamic and not any("accumulation" in each for each in dynamic)
    assert all("accumulation" in row.description for row in rows if not row.trial.plan)


def test_one_odd_timing_puts_no_spread_in_the_tiles_or_the_table():
    run = run_of(WINNER | {"timings": [80, 90, 1000]})
    text = Page(render_page(run, FOLDER)).text
    assert "±" not in text.partition("The answer")[0] + text.partition("Every trial")[2]


@pytest.mark.parametrize(("gains", "is_drawn"), [([15.5, 1.4, 1.9], False), ([1.5, 15.5, 1.4], True)])
def test_a_step_is_drawn_only_if_its_gain_is_typical(gains, is_drawn):
    run = saved("measured")  # Its release kept the first step.
    run["best"]["plan"]["gains"] = gains
    picture = step_picture(Run.model_validate(run))
    assert ("<ol" in picture) == is_drawn
    assert "1.40 to 15.50" in picture and "gained 15.50" not in picture


def test_the_shares_of_tokens_are_those_of_the_timed_steps():
    run = saved("tuned")
    run["best"]["plan"]["before"] |= {"padding": 0.4, "shared": 0.2}
    run["best"]["plan"]["after"] |= {"padding": 0, "shared": 0.2}
    text = shares(run)
    assert "40% distinct, 20% shared, 40% padding" in text and "80% distinct, 20% shared, 0% padding" in text
    assert "50% as many tokens" in text and "not over all the data" in text


def test_a_run_that_compared_no_prefixes_calls_no_token_distinct():
    text = shares(saved("measured"))
    assert "Shared prefixes were not counted" in text and "distinct" not in text


def test_a_winner_with_fixed_micro_batches_has_the_shares_of_the_dynamic_batching_that_lost():
    run = saved("tuned")
    run["best"] = next(each for each in run["trials"] if each["confirmed"] and not each["plan"])
    assert "43% padding" in shares(run) and "not chosen" in shares(run)


def test_with_no_timed_steps_the_padding_comes_from_the_scan_and_with_no_data_nothing_is_drawn():
    run = run_of(trial(300, 90, knobs={"micro_batch": 4}, confirmed=True)).model_dump()
    lengths = {"median": 6, "p95": 9, "longest": 9}
    run["workload"]["data"] = {"rows": 50, "inputs": lengths, "tokens_per_row": 6, "padded_per_row": {4: 8}}
    assert "75% real, 25% padding" in shares(run) and "all 50 rows" in shares(run)
    assert token_shares(REAL) == ""


def test_a_failures_rough_timing_does_not_stretch_the_speed_axis():
    rough = trial(510, 900, knobs={"micro_batch": 2}, outcome="over_budget", provisional=True)
    assert Result(run_of(rough, WINNER), FOLDER).plot().layout.yaxis.range[1] < 2 * WINNER["tokens_per_second"]


def test_small_trials_under_a_large_budget_are_drawn_in_mib():
    run = run_of(WINNER).model_copy(update={"budget_bytes": 80_000 * MIB})
    assert "MiB" in Result(run, FOLDER).plot().layout.xaxis.title.text


def test_the_effect_of_dynamic_batching_is_its_gain_on_the_same_steps():
    run = saved("measured")
    run["trials"][-1]["plan"]["gains"] = [2, 3, 5]
    effects = Result(Run.model_validate(run), FOLDER).knob_effects()
    assert list(effects[effects.knob == "batching"].speed_ratio) == [3]
