"""What a search's winner is set against, on invented cards where brute force finds the best stock arguments."""

import math
from dataclasses import replace

import pytest
from samplers import NARROW, NO_EXTRAS
from tables import Devices, Row, invented_table, replay

from autofit.records.trial import Trial
from autofit.searching.history import History
from autofit.searching.loop import Search
from autofit.searching.timekeeper import Timekeeper
from autofit.values import GIB

LAYERS = 16
BATCH = 8
SEARCH = NO_EXTRAS | NARROW | {"model": "llama-3.2-1b", "seq": 2048, "batch": BATCH, "strategy": "lora"}


def stock_settings(like):
    """Each micro-batch, with no checkpointing and with Trainer's `every_n_layers` from 1 up."""
    plain = like.changed(loss="standard", lora_forward="stock", checkpointing="none")
    depths = ["all", *(len(range(0, LAYERS, n)) for n in range(2, LAYERS + 1))]
    for rows in (1, 2, 4, 8):
        split = plain.with_knobs(micro_batch=rows, accumulation=BATCH // rows)
        yield split
        yield from (split.with_knobs(checkpointing="non-reentrant", checkpoint_layers=depth) for depth in depths)


def best_stock_speed(table, like):
    rows = map(table.row, stock_settings(like))
    return max((row.tokens_per_second for row in rows if row.peak_bytes <= table.context.budget_bytes), default=None)


@pytest.mark.parametrize("pins", [{}, {"loss": "chunked", "micro_batch": 1}])
@pytest.mark.parametrize(("seed", "memory"), list(enumerate(["8GiB", "12GiB", "20GiB", "40GiB"])))
def test_the_baseline_is_the_fastest_that_stock_arguments_reach_whatever_is_pinned(seed, memory, pins):
    table = invented_table(seed, **SEARCH | pins, memory=memory)
    ending = replay(table).ending
    assert ending.baseline.knobs["loss"] == "standard" and ending.baseline in ending.stock_trials
    assert ending.baseline.tokens_per_second > 0.95 * best_stock_speed(table, ending.best.candidate)


@pytest.mark.parametrize(("seed", "memory"), [(0, "12GiB"), (10, "20GiB")])
def test_much_faster_stock_arguments_are_tried_though_they_are_predicted_not_to_fit(seed, memory):
    table = invented_table(seed, **SEARCH, checkpoint_layers="all", memory=memory)
    ending = replay(table).ending
    assert ending.baseline.tokens_per_second > 0.95 * best_stock_speed(table, ending.best.candidate)


def test_where_no_stock_arguments_fit_the_smallest_were_seen_to_run_out():
    table = invented_table(0, **SEARCH, memory="5GiB", loss="chunked")
    ending = replay(table).ending
    assert best_stock_speed(table, ending.best.candidate) is None
    assert ending.baseline.ran_out and ending.baseline.evidence == "measured"
    assert (ending.baseline.knobs["micro_batch"], ending.baseline.knobs["checkpoint_layers"]) == (1, "all")


def test_a_baseline_that_is_faster_than_the_leader_wins():
    """The search stops before it has tried the one fast setting."""
    table = invented_table(0, **SEARCH, memory="70GiB")
    table = replace(table, look_up=lambda each: Row(GIB, 1000 if each.loss == "chunked" else 2000))
    space = table.space()
    history = History(space)
    devices = Devices(table)
    history.record(devices.measure(space.leanest(space.recipes[0].with_knobs(loss="chunked")), "screen"))
    search = Search(space, table.request.settings, history, devices.measure, Timekeeper(0, math.inf, clock=lambda: 0.0))
    search._sampler.propose = lambda trials: None
    best = search.run().best
    assert best.confirmed and best.tokens_per_second == 2000


def test_the_stock_arguments_that_were_fastest_win_though_others_were_predicted_to_be():
    ending = replay(invented_table(15, **SEARCH, memory="30GiB", trials=1)).ending
    fastest = max(trial.tokens_per_second for trial in ending.stock_trials if trial.fits)
    assert ending.best.confirmed and ending.best.tokens_per_second >= 0.97 * fastest


def test_a_resumed_search_measures_none_of_the_baselines_trials_again():
    table = invented_table(1, **SEARCH, memory="12GiB", loss="chunked")
    space = table.space()
    history = History(space)

    def run(measure, **earlier):
        timekeeper = Timekeeper(0, math.inf, clock=lambda: 0.0)
        return Search(space, table.request.settings, history, measure, timekeeper).run(**earlier)

    first = run(Devices(table).measure)
    again = run(lambda *trial: pytest.fail(f"{trial} ran again"), stock_trials=first.stock_trials)
    assert first.baseline.fits and again.baseline == first.baseline

    lost = Trial(knobs=first.baseline.knobs, outcome="crashed", worker_lost=True)
    assert run(Devices(table).measure, stock_trials=[lost]).baseline.knobs == first.baseline.knobs
