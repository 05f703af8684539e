"""How token budgets shrink when their confirmation needs more memory than their screens did, on an invented card."""

from types import SimpleNamespace

import pytest
import tiny
from tables import H100, context_for

from autofit.records.trial import Breakdown, Trial
from autofit.searching.refining.budgets import Budgets
from autofit.searching.refining.dynamic_batching import BatchingSearch
from autofit.searching.space import Space
from autofit.spec.dynamic_batching import Way
from autofit.spec.knobs.request import read_request

MIB = 2**20
BUDGET, WEIGHTS, A_TOKEN = 30_000 * MIB, 15_000 * MIB, 3 * MIB
ASKED = {"model": "mistral-7b", "seq": 2048, "strategy": "lora", "dtype": "bf16", "checkpointing": "none"}


def confirmations(extra_bytes, outcome_when_over):
    """Return the budgets of each confirmation, and the last trial. A confirmation takes `extra_bytes` more."""
    request = read_request(tiny.PLAIN | ASKED)
    space = Space(request, context_for(request, H100))
    knobs = space.sizes(space.recipes[0])[0].changed(micro_batch=1).knobs()
    parts = Breakdown(weights_bytes=WEIGHTS, activations_bytes=2048 * A_TOKEN)
    winner = Trial(knobs=knobs, outcome="fits", peak_bytes=WEIGHTS + 2048 * A_TOKEN, breakdown=parts)
    confirmed = []

    def measure(candidate, kind, batching):
        ((_, tokens),) = batching.budgets
        peak = WEIGHTS + tokens * A_TOKEN
        if kind == "confirmation":
            confirmed.append(batching)
            peak += extra_bytes
        outcome = "fits" if peak <= BUDGET else outcome_when_over
        return Trial(knobs=candidate.knobs(), outcome=outcome, peak_bytes=None if outcome == "oom" else peak)

    rows = SimpleNamespace(lengths_under=lambda batching: [2048])
    budgets = Budgets(space, winner, rows, BUDGET, way=Way("flat"), floor=10**6)
    search = BatchingSearch(request, space, rows, winner, measure, check=None)
    _, trial = search._confirm_budgets(budgets, most_tokens=10**6)
    return confirmed, trial


@pytest.mark.parametrize("extra_mib", [1500, 3000, 4500])
def test_a_peak_over_the_budget_costs_about_the_tokens_that_it_was_over_by(extra_mib):
    confirmed, trial = confirmations(extra_mib * MIB, "over_budget")
    most_that_fit = (BUDGET - WEIGHTS - extra_mib * MIB) / A_TOKEN
    assert trial.fits
    assert len(confirmed) > 1
    assert 0.88 * most_that_fit <= confirmed[-1].budgets[0][1] <= most_that_fit
    assert confirmed[-1].spare_sizes == confirmed[0].spare_sizes


def test_after_an_oom_spare_positions_count_for_more():
    confirmed, trial = confirmations(3000 * MIB, "oom")
    assert trial.fits
    assert confirmed[-1].budgets[0][1] < confirmed[0].budgets[0][1]
    assert confirmed[-1].spare_sizes[0] > confirmed[0].spare_sizes[0]


def test_the_last_budget_to_try_is_under_what_the_fixed_split_held():
    confirmed, trial = confirmations(9500 * MIB, "oom")
    assert trial.fits
    assert confirmed[-1].budgets[0][1] < 2048
    assert confirmed[-1].spare_size(0) == 1
