"""Whatever a field of a saved run holds, no code runs, nothing is written outside, and there is no traceback."""

import json
import random

import awkward
import pytest
import tiny

import autofit
from autofit.api.saved import check_in
from autofit.errors import AutofitError
from autofit.records.file import read_run

DRAWN = 100


@pytest.fixture
def runs(tmp_path):
    return awkward.saved_runs(tmp_path)


def test_the_unchanged_runs_open_show_and_export(runs, tmp_path):
    with awkward.surroundings(tmp_path) as run:
        assert all(awkward.check_run(run, saved) for saved in runs.values())


@pytest.mark.parametrize(("seed", "count"), [(0, DRAWN), pytest.param(1, 6 * DRAWN, marks=pytest.mark.slow)])
def test_a_field_with_an_awkward_value_is_shown_as_text_or_refused(seed, count, runs, tmp_path):
    opened = 0
    with awkward.surroundings(tmp_path) as run:
        for name, *change in random.Random(seed).sample(awkward.changes_of(runs), count):
            print(f"{name} {change!r:.200}")  # The last of these names a failure.
            opened += awkward.check_run(run, awkward.changed(runs[name], *change))
    assert count / 10 < opened < count  # Both outcomes were tried.


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("first", ("best", "knobs", "optim"), "other", "best.knobs.optim: optim=other is not known"),
        ("first", ("trials", 1, "knobs", "micro_batch"), 0, "trials.1.knobs.micro_batch"),
        ("first", ("workload", "objective"), "other", "workload.objective: it is not a known objective"),
        ("first", ("environment", "device"), "tpu", "environment.device"),
        ("first", ("budget_bytes",), 0, "budget_bytes: it must be above 0"),
        ("tuned", ("best", "knobs", "optim"), "sgd; reboot", "it is not a plain word"),
        ("config", ("launch", "command"), "torchrun train.py\nprint('live')", "it is not a torchrun command"),
        ("plan", ("cards", 0, "command"), "rm -r notes", "cards.0.command: it is not a search"),
    ],
)
def test_an_unknown_value_is_named_when_the_run_is_opened(name, place, value, message, runs, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(awkward.changed(runs[name], place, value, False)))
    with pytest.raises(AutofitError, match=message):
        autofit.load(tmp_path)


def test_a_card_that_is_named_like_a_command_is_not_offered_for_copying(runs, tmp_path):
    plan = json.dumps(runs["plan"]).replace('"h100"', json.dumps(f"autofit search x; {awkward.LIVE}"))
    with awkward.surroundings(tmp_path) as run:
        assert awkward.check_run(run, json.loads(plan))
        assert (run / "report.html").read_text(encoding="utf-8").count("<code>autofit search model=") == 1


def test_a_tuned_script_keeps_an_optimizer_that_autofit_does_not_search(runs, tmp_path):
    saved = awkward.changed(runs["tuned"], ("best", "knobs", "optim"), "adafactor", False)
    (tmp_path / "result.json").write_text(json.dumps(saved))
    assert "adafactor" in str(autofit.load(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("workload", "loads_as_multimodal"), True),
        (("workload", "weights"), "real"),
        (("workload", "config", "model_type"), "own"),
        (("workload", "config", "hidden_size"), "x\nlive_code()"),
        pytest.param(("workload", "config"), awkward.REMOVED, id="no config"),
        (("best", "knobs", "micro_batch"), 7),
    ],
    ids=str,
)
def test_real_workers_run_none_of_a_changed_runs_code(place, value, runs, runner, tmp_path):
    """The run does not say that it used its model's code, so `check` gets as far as the workers."""
    saved = runs["first"]
    saved["workload"] |= {name: runs["config"]["workload"][name] for name in ("location", "config")}
    saved["workload"] |= {"seq": 16, "effective_batch": 1}
    saved["best"]["knobs"] = tiny.ONE_CANDIDATE | {"accumulation": 1}
    with awkward.surroundings(tmp_path) as folder:
        (folder / "result.json").write_text(json.dumps(awkward.changed(saved, place, value, False)))
        run = read_run(folder)
        try:
            said = " ".join(check_in(runner, run, run.best).regressions)
        except AutofitError as error:
            said = str(error)
    assert "Traceback" not in said and not (tmp_path / "ran").exists()
