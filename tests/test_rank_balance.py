"""Dealing a step's rows out to DDP's ranks anew."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autofit
from autofit.data.sample import Sample, Size, keep
from autofit.spec.dynamic_batching import DynamicBatching
from autofit.step.balancing import RankBalancer
from autofit.step.grouping import Grouper
from autofit.step.row_sizes import RowSizes
from autofit.worker.trial import step_timing

BATCHING = DynamicBatching(budgets=[(0, 4096)], safest_depth=4, longest=200, floor_tokens=10)


def deals_for(sequences, ranks, kind):
    sizes = RowSizes(
        list(map(len, sequences)), [[np.array(own)] for own in sequences], shares_prefixes=kind == "shared"
    )
    drawn = len(sequences) // ranks
    balancer = RankBalancer(2 * drawn, torch.device("cpu"))
    return balancer.deals(sizes, np.repeat(np.arange(ranks), drawn), Grouper(BATCHING, kind != "sorted", 4096))


@st.composite
def steps(draw, most_ranks, most_drawn):
    ranks = draw(st.integers(2, most_ranks))
    count = ranks * draw(st.integers(1, most_drawn))
    rows = draw(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 200)), min_size=count, max_size=count))
    return ranks, [[token] * length for token, length in rows]


@given(steps(most_ranks=5, most_drawn=6), st.sampled_from(["sorted", "flat", "shared"]))
def test_each_rank_gets_a_row_and_none_gets_over_twice_what_it_drew(step, kind):
    ranks, sequences = step
    for deal in deals_for(sequences, ranks, kind):
        counts = np.bincount(deal)
        assert len(deal) == len(sequences) and len(counts) == ranks
        assert counts.min() >= 1 and counts.max() <= 2 * len(sequences) // ranks


@settings(max_examples=40)
@given(steps(most_ranks=3, most_drawn=2))
def test_the_busiest_rank_has_at_most_a_third_more_tokens_than_brute_force_gives_it(step):
    ranks, sequences = step
    lengths = list(map(len, sequences))

    def busiest(deal):
        return np.bincount(deal, lengths).max()

    least = min(map(busiest, itertools.product(range(ranks), repeat=len(lengths))))
    assert min(map(busiest, deals_for(sequences, ranks, "flat"))) <= 4 / 3 * least


def test_rows_that_begin_alike_can_go_to_one_rank():
    sequences = [[place % 3] * 90 + [place + 3] * 10 for place in range(12)]
    documents = [
        len({(rank, place % 3) for place, rank in enumerate(deal)}) for deal in deals_for(sequences, 3, "shared")
    ]
    assert documents[0] == 9 and min(documents) == 3


def test_each_rank_is_timed_on_its_own_rows_of_the_same_step(monkeypatch):
    monkeypatch.setattr(step_timing, "collator_of", lambda trainer: lambda rows: [len(row["labels"]) for row in rows])
    rows = [keep(Size(length, length), tiny.token_rows([length])[0]) for length in range(5, 13)]
    job = mock.Mock()
    job.inputs.sample = Sample(facts=None, drawn=rows, longest=rows[-1:], shortest=rows[0], odd_ones=[])
    job.context.workload = mock.Mock(effective_batch=8, processes=2)
    steps = []
    for rank in (0, 1):
        trainer = mock.Mock(args=mock.Mock(per_device_train_batch_size=2, process_index=rank))
        steps.append(step_timing.StepTiming(job, trainer, mock.Mock(), print).real_steps()[0][0])
    assert sorted(np.ravel([step.batches for step in steps])) == list(range(5, 13))
    assert [step.tokens for step in steps] == [sum(range(5, 13))] * 2


@pytest.mark.slow
def test_it_is_refused_on_one_process(search, tmp_path):
    rows = tiny.token_rows([5, 30, 7, 3])
    with pytest.raises(autofit.AutofitError, match=r"no other to exchange rows with\. Leave balance_ranks out"):
        search(tiny.folder(tmp_path), seq=32, batch=4, data=rows, balance_ranks=True, **tiny.ONE_CANDIDATE)


def on_two_ranks(folder, *cases):
    """Return each case's reports by the two ranks. The job fails unless it has the untuned weights and logs."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command += [Path(__file__).with_name("job_with_balanced_ranks.py"), ",".join(cases), folder]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-5000:]
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    return {case: [rank[case] for rank in ranks] for case in cases}


def balanced_steps(ranks):
    """Return whether each step's tokens were dealt out evenly. Otherwise they must have stayed, far from even."""
    drawn, run = (np.array([rank[name] for rank in ranks]) for name in ("drawn", "run"))
    assert (drawn.sum(0) == run.sum(0)).all() and (drawn.max(0) > 1.3 * drawn.mean(0)).all()
    is_balanced = run.max(0) < 1.2 * run.mean(0)
    assert (drawn == run)[:, ~is_balanced].all(), (drawn, run)
    return is_balanced.tolist()


@pytest.mark.slow
def test_balanced_ranks_train_to_the_untuned_weights_and_logs(tmp_path):
    expected_steps = {
        "sft": [True, True],
        "reward": [True, True],
        "dpo": [True, True],
        "a_rank_gets_no_label": [True],
        "one_batch_cannot_be_taken_apart": [True, False, True],
        "a_hook_comes_after_the_exchange": [True, True, False],
        "each_rank_divides_by_its_own_labels": [False] * 3,
    }
    reports = on_two_ranks(tmp_path, "one_rank_runs_out", "resumed", "shared_beginnings", *expected_steps)
    assert {case: balanced_steps(reports[case]) for case in expected_steps} == expected_steps
    assert reports["a_rank_gets_no_label"][0]["run"] == [128]
    assert reports["shared_beginnings"] == [60 + 8 * 10] * 2  # Unbalanced, each rank would compute both documents.

    squeezed, other = reports["one_rank_runs_out"]
    assert squeezed["recoveries"] == other["recoveries"] == 1
    step_tokens = [one + another for one, another in zip(squeezed["drawn"], other["drawn"], strict=True)]
    assert other["run"] == pytest.approx([tokens / 2 for tokens in step_tokens], rel=0.05)
    assert squeezed["run"][1] > step_tokens[1] - other["run"][1]  # It alone began that step again.


@pytest.mark.slow
def test_a_search_times_it_on_unlike_rows_and_checks_it_on_the_real_group(search, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    rows = tiny.token_rows([40 if place % 5 == 0 else 4 + place % 6 for place in range(64)])
    pins = tiny.ONE_CANDIDATE | {"micro_batch": 2, "batching": "flat", "balance_ranks": True}
    result = search(tmp_path / "model", seq=40, processes=2, batch=16, data=rows, **pins)
    best = result.best
    assert best.gradient.is_exact and best.gradient.changes["balance_ranks"]
    assert len(best.plan.balancing_gains) == len(best.plan.gains) > 0
    assert "from balancing the ranks" in " ".join(str(result).split())
    reports = on_two_ranks(result.folder, "searched", "searched_with_a_hook_on_one_rank")
    assert list(map(balanced_steps, reports.values())) == [[True] * 3, [False] * 3]
