"""What the report says of each trial, and of dynamic batching."""

import json
import re
from pathlib import Path

import pytest
from test_report import FAILED, FOLDER, MIB, REAL, WINNER, Page, run_of, trial

from autofit import Result
from autofit.records.run import Run
from autofit.report.accounts.run import run_account
from autofit.report.html.account import render_html
from autofit.report.html.page import render_page
from autofit.report.html.step_picture import step_picture
from autofit.report.trial_rows import rows_of
from autofit.report.won_or_lost import verdicts

SCREEN = trial(300, 100)
CONFIRMED = SCREEN | {"confirmed": True}
RECOMPUTING = {"checkpointing": "non-reentrant", "checkpoint_layers": 2}
EIGHT_BIT = {"optim": "adamw_bnb_8bit"}


def saved(name):
    return json.loads((Path(__file__).parent / f"fixtures/reports/{name}.json").read_text())


def said(run):
    return [verdict.text for verdict in verdicts(run, rows_of(run)).values()]


@pytest.mark.parametrize(
    ("loser", "expected"),
    [
        (trial(200, 75, knobs=EIGHT_BIT), "25% slower than the winner."),
        (trial(200, 102, knobs=EIGHT_BIT), "A tie: the winner is 2% slower.* 3% .* The winner changes learning less"),
        (trial(200, 110, knobs=RECOMPUTING), "10% faster.*it is the winner with more layers recomputed"),
        (trial(200, 120, knobs={"compile": True}, compile_seconds=40, run_tokens=900), "repay 40 s of compiling"),
        (trial(200, 50, knobs=EIGHT_BIT, provisional=True), "50% slower than the winner on a rough timing"),
        (FAILED, "Out of memory in the backward pass."),
        (trial(520, 200, knobs=EIGHT_BIT, outcome="over_budget"), "Peaked 30 MiB over the budget of 500 MiB"),
        (FAILED | {"outcome": "timeout", "phase": "load"}, "Timed out while loading the model."),
    ],
)
def test_a_loser_says_why_it_lost(loser, expected):
    assert re.search(expected, said(run_of(loser, SCREEN, CONFIRMED))[0])


def test_a_faster_trial_loses_to_quality_when_that_is_preferred():
    run = run_of(trial(200, 150, knobs=EIGHT_BIT), SCREEN, CONFIRMED, prefer="quality")
    assert said(run)[0] == "50% faster than the winner, but it changes learning more, and prefer=quality."


def test_a_trial_with_a_setting_that_another_showed_to_be_wrong_is_not_exact():
    blame = {"inexact": {"loss": "chunked"}, "reason": "loss=chunked changes this model's gradient by 40%"}
    wrong = trial(knobs={"loss": "chunked"}, outcome="unsupported", phase="comparison", **blame)
    sharing = trial(200, 150, knobs={"loss": "chunked", **EIGHT_BIT})
    first, second, *_ = said(run_of(sharing, wrong, SCREEN, CONFIRMED))
    assert second == "Not exact: loss=chunked changes this model's gradient by 40%."
    assert first == f"Fitted here, but trial 2 ruled it out. {second}"


def test_the_winners_faster_screen_is_named_as_its_own_and_is_not_drawn():
    run = run_of(SCREEN, WINNER)
    assert said(run)[0] == "The winner's own first trial. Trial 2 confirmed it."
    points = [y for trace in Result(run, FOLDER).plot().data if trace.mode == "markers" for y in trace.y]
    assert points == [90]


def test_a_plans_shortfall_is_the_need_that_it_shows_less_the_budget():
    plan, checked = saved("plan"), 0
    for each, text in zip(plan["trials"], said(Run.model_validate(plan)), strict=True):
        over = each["peak_allocated_bytes"] + each["context_bytes"] + each["paged_bytes"]
        if (over := (over - each["prediction"]["budget_bytes"]) / 2**30) > 2:
            checked += 1
            assert text.startswith(f"Needs ~{over:.1f} GiB more than the budget")
    assert checked


def test_every_figure_in_a_plans_table_is_marked_and_a_misfit_has_no_speed_or_peak():
    plan = saved("plan")
    page = render_page(Run.model_validate(plan), FOLDER)
    for number, each in enumerate(plan["trials"], start=1):
        row = re.search(f'<tr data-trial="{number}".*?</tr>', page)[0]
        figures = dict(re.findall(r'data-name="(.*?)".*?<span>(.*?)</span>', row))
        assert all(text.startswith("~") for text in figures.values())
        assert (
            {"tokens/s", "run time", "peak"} <= set(figures) if each["outcome"] == "fits" else set(figures) == {"needs"}
        )


def test_time_cost_and_range_reach_the_table_the_tooltip_and_the_frame():
    timed = trial(200, 70, evidence="predicted", run_seconds=5400, run_cost=4.5, speed_range=(40, 90))
    result = Result(run_of(timed), FOLDER)
    for text in (Page(result._repr_html_()).text, result.plot().data[-1].hovertext[0].replace("&#36;", "$")):
        assert "~1 h 30 min" in text and "~$4.50" in text and "40 to 90" in text
    assert list(result.to_pandas().loc[1, ["run_seconds", "run_cost", "speed_low", "speed_high"]]) == [
        5400,
        4.5,
        40,
        90,
    ]
    assert "run_cost" not in Result(REAL, FOLDER).to_pandas()


def test_the_notebooks_memory_chart_says_that_it_is_cut():
    assert "first 14 of 34" in Result(REAL, FOLDER).plot("memory").layout.title.subtitle.text  # 35, less a screen.


def test_a_far_budget_does_not_crowd_the_points():
    figure = Result(
        run_of(trial(10, 50), trial(20, 60, knobs=EIGHT_BIT, breakdown={"weights_bytes": MIB})), FOLDER
    ).plot()
    assert figure.layout.xaxis.range[1] < 25 and "budget 500 MiB" in figure.layout.annotations[0].text


def test_each_setting_of_the_winner_stays_a_line_of_its_own():
    prose = render_html(run_account(Run.model_validate(saved("measured")), FOLDER), may_fold=True).prose
    lines = re.findall(r"<li>(.*?)</li>", prose)
    assert lines[0] == "2 layers trained at a time" and "5 of 8 layers checkpointed" in lines
    assert any(re.fullmatch(r"low-memory loss: [^:]*at a time", line) for line in lines)
    assert "import autofit" not in prose and "Note:" not in prose


def test_padding_is_drawn_after_each_row_that_is_shorter_than_its_micro_batch():
    run = saved("measured")
    run["best"]["plan"]["before"]["example"] = [{"lengths": [100, 400], "tokens": 800, "depth": 4}]
    before = step_picture(Run.model_validate(run)).partition("After")[0]
    widths = [(kind, float(width)) for kind, width in re.findall(r'<i class="(\w+)"[^>]*width:([\d.]+)%', before)]
    assert widths == [("row", 12.5), ("padding", 37.5), ("row", 50)]
    assert "1 micro-batch, 38% padding, 50% recomputed" in Page(before).text


def test_an_older_run_shows_its_plans_means_and_one_with_no_plan_shows_nothing():
    run = saved("measured")
    for side in ("before", "after"):
        del run["best"]["plan"][side]["example"]
    picture = step_picture(Run.model_validate(run))
    assert "16 micro-batches, 0% padding" in Page(picture).text and "<ol" not in picture
    assert step_picture(REAL) == ""
