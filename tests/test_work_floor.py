"""The benchmark's floor agrees with real steps that waste nothing, and its counter misses no product or read."""

import distinct_rows
import pytest
import tiny
import torch
from distinct_cases import Case, cases_for
from distinct_scripts import Script, Setting
from op_counts import OpCounter
from work_floor import Tokens, count_tokens


def test_tokens_with_the_same_beginning_are_one_token():
    rows = [
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]},
        {"input_ids": [1, 2, 5, 4], "labels": [-100, -100, 5, 4]},
        {"input_ids": [1, 2], "labels": [1, -100]},
    ]
    assert count_tokens(rows) == Tokens(real=10, distinct=6, read=3)


@pytest.mark.parametrize("changes", [{}, {"method": "full"}, {"top_layers": 1}])
def test_a_step_that_wastes_nothing_is_at_the_floor(changes, tmp_path):
    case = Case(group="counts", rows="equal", model="tiny", loss="tokens", **changes)
    script = Script(case, tiny.config(), "cpu", tmp_path)
    step = [[{"input_ids": ids, "labels": ids} for ids in (list(range(10, 30)), list(range(40, 60)))]]
    counter = OpCounter("cpu")
    script.take(Setting("script", 2), step, counter)
    # Rope's angles come from one small product, which is no linear map.
    assert counter.counts["matrix_work"] == pytest.approx(script.floor(step), rel=1e-4)
    assert counter.counts["attention_calls"] == script.layers


def test_products_in_place_and_reads_of_any_kind_are_counted():
    counter, total = OpCounter("cpu"), torch.zeros(2, 5)
    with counter.running():
        total.addmm_(torch.ones(2, 3), torch.ones(3, 5))
        total.sum().item()
        total[total > 0].tolist()
    assert (counter.counts["matrix_work"], counter.counts["reads"]) == (2 * 2 * 3 * 5, 3)


def test_scaling_rows_down_keeps_their_share_of_distinct_tokens():
    def distinct_share(device):
        case = cases_for(device, short=False)["documents"]
        tokens = count_tokens(distinct_rows.rows_for(case, None, None)[: case.batch])
        return tokens.distinct / tokens.real

    assert distinct_share("cpu") == pytest.approx(distinct_share("cuda"), rel=0.03)
