"""Realistic steps from a sample, and how much their rows share."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers

from autofit.api.script_data import ScriptData
from autofit.data.prefixes import begin_alike, common_length, distinct_tokens, sequences_of, token_shares
from autofit.data.sample import Sampler, Size
from autofit.data.scan import sample_of, scan_dataset, scan_source
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.trainers.script import Script

WORKLOAD = Workload(model="tiny", seq=32, effective_batch=4, task="causal-lm", config=tiny.config())


def trie_nodes(sequences):
    return len({repr(each[: end + 1].tolist()) for each in sequences for end in range(len(each))})


def sample_from(rows, ordered_step_rows=None, collate=None, **options):
    return scan_dataset("rows", rows, collate, None, False, lambda _: None, ordered_step_rows)[0].finish(4, **options)


def numbered(count):
    return [{"input_ids": [index, 1, 2]} for index in range(count)]


def numbers_in(step):
    return [kept.row["input_ids"][0] for kept in step]


def questions(documents):
    """Four rows in turn on each document, of 8 tokens that they share and 2 that they do not."""
    return [
        {"input_ids": [1 + document] * 8 + [question] * 2} for document in range(documents) for question in range(4)
    ]


def scan(source, **options):
    return scan_source("data", source, WORKLOAD, lambda _: None, None, **options)


def test_the_common_length_ends_at_the_first_difference_in_any_column():
    assert common_length(np.array([1, 2, 3, 4]), np.array([1, 2, 9, 4])) == 2
    assert common_length(np.array([1, 2, 3]), np.array([1, 2])) == 2
    assert common_length(np.array([1]), np.array([])) == 0
    assert common_length(np.array([[1, 0], [2, 0], [3, 0]]), np.array([[1, 0], [2, 1], [3, 0]])) == 1


@pytest.mark.parametrize("columns", [(), (2,)])
def test_distinct_tokens_are_the_nodes_of_a_trie(columns):
    draw = np.random.default_rng(0)
    for _ in range(100):
        sequences = [np.zeros((0, *columns), dtype=np.int64)]
        for _ in range(draw.integers(10)):  # Some are duplicates, and some are the beginning of another.
            stem = sequences[draw.integers(len(sequences))][: draw.integers(8)]
            ending = draw.choice([0, 1, 255, 256, 65_536], size=(draw.integers(4), *columns))
            sequences.append(np.concatenate([stem, ending]))
        assert distinct_tokens(sequences) == trie_nodes(sequences)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6], "labels": [5, 6]}, [[5, 6]]),
        ({"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, [[5, 6]]),
        ({"input_ids": torch.tensor([5, 6, 0]), "attention_mask": torch.tensor([1, 1, 0])}, [[5, 6]]),
        ({"input_ids": [[5, 6], [5, 7, 0]], "attention_mask": [[1, 1], [1, 1, 0]]}, [[5, 6], [5, 7]]),
        ({"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7, 8]}, [[5, 6], [5, 7, 8]]),
        ({"chosen_ids": [5, 6], "rejected_ids": [5, 7]}, [[5, 6], [5, 7]]),
        ({"prompt_ids": [5], "completion_ids": [6], "KL_completion_ids": [7], "label": True}, [[5, 6]]),
        ({"text": "w1"}, []),
        ("w1", []),
    ],
)
def test_a_row_gives_its_sequences_without_padding(row, expected):
    assert [each.tolist() for each in sequences_of(row)] == expected


def test_shuffled_steps_repeat_a_row_only_when_they_must():
    sample = sample_from(numbered(10))
    steps = sample.steps(8, 20)
    assert not sample.runs and steps == sample.steps(8, 20)
    assert {len(set(numbers_in(step))) for step in steps} == {8} and len(set(map(tuple, steps))) == 20
    assert sorted(Counter(numbers_in(sample.steps(25, 1)[0])).values()) == [2] * 5 + [3] * 5


@pytest.mark.parametrize("rows", [3, 6, 12])
def test_steps_in_order_are_those_of_training_from_all_over_the_data(rows):
    sample = sample_from(numbered(1001), ordered_step_rows=12)
    steps = [numbers_in(step) for step in sample.steps(rows, 16)]
    firsts = {step[0] for step in steps}
    assert all(step == [*range(step[0], step[0] + rows)] and step[0] % rows == 0 for step in steps)
    assert len(firsts) == 16 and min(firsts) < 500 < max(firsts)
    assert sample.drawn == sample_from(numbered(1001)).drawn


def test_data_shorter_than_a_step_keeps_its_order():
    assert numbers_in(sample_from(numbered(3), ordered_step_rows=8).steps(5, 1)[0]) == [0, 1, 2, 0, 1]


def test_large_rows_shorten_the_runs_and_other_rows_fill_the_step(monkeypatch):
    monkeypatch.setattr("autofit.data.sample._RUNS_BYTES", 5000)
    sampler = Sampler(ordered_step_rows=8)
    for row in numbered(100):
        sampler.see(Size(3, 3), (row | {"blob": bytes(1000)}).copy)
    sample = sampler.finish(8)
    assert [len(run) for run in sample.runs] == [4]
    step = numbers_in(sample.steps(8, 1)[0])
    assert step[:4] == [*range(step[0], step[0] + 4)] and len(set(step)) == 8


def test_questions_on_one_document_share_it_only_if_they_stay_together():
    in_order = sample_from(questions(300), ordered_step_rows=4)
    assert token_shares(in_order, 4, 2) == pytest.approx((0, 24 / 40, 16 / 40))
    assert begin_alike(in_order, 4) and not begin_alike(sample_from(questions(300)), 4)


def test_shares_are_those_of_padded_micro_batches_and_a_trie():
    draw = random.Random(0)
    for micro_batch in (1, 2, 3, 6):
        rows = [draw.choices([1, 2], k=draw.randint(1, 9)) for _ in range(6)]
        sample = sample_from([{"input_ids": row} for row in rows], ordered_step_rows=6)
        batches = [rows[start : start + micro_batch] for start in range(0, 6, micro_batch)]
        positions = sum(micro_batch * max(map(len, batch)) for batch in batches)
        real = sum(map(len, rows))
        nodes = trie_nodes(map(np.array, rows))
        expected = np.array([positions - real, real - nodes, nodes]) / positions
        assert token_shares(sample, 6, micro_batch) == pytest.approx(expected)
        assert token_shares(replace(sample, pads=False), 6, micro_batch).padding == 0


def test_a_rows_own_padding_is_computed_but_not_shared():
    rows = [{"input_ids": [0, 0, 0, token], "attention_mask": [0, 0, 0, 1]} for token in (5, 6)]
    assert token_shares(sample_from(rows), 2, 1) == (0.75, 0, 0.25)


def test_a_pair_shares_its_prompt_as_far_as_the_collator_keeps_it():
    def cut_to_four(rows):
        return {"input_ids": np.zeros((2 * len(rows), 4))}

    pair = {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 8, 8], "rejected_ids": [9]}
    whole = sample_of([pair], WORKLOAD.model_copy(update={"objective": "dpo"}))
    assert token_shares(whole, 1, 1) == pytest.approx((2 / 12, 3 / 12, 7 / 12))
    assert token_shares(sample_from([pair], collate=cut_to_four), 1, 1) == (0, 3 / 8, 5 / 8)


def test_a_start_token_or_a_step_larger_than_the_sample_is_no_shared_beginning():
    sample = sample_from([{"input_ids": [1] + [index] * 29} for index in range(2, 12)])
    assert not begin_alike(sample, 8) and not begin_alike(sample, 64)


@pytest.mark.parametrize("fact", ["is_packed", "has_media"])
def test_equal_tokens_that_may_stand_for_different_rows_are_not_shared(fact):
    assert token_shares(sample_from(questions(1), **{fact: True}), 4, 1) == (0, 0, 1)


def test_rows_of_text_have_no_shares():
    sample = sample_from([{"text": "w1"}] * 4, collate=lambda rows: {"input_ids": np.ones((len(rows), 3))})
    assert token_shares(sample, 4, 2) is None and not begin_alike(sample, 4)


def test_a_named_stream_is_in_order_only_if_it_is_too_long_to_read_whole(monkeypatch):
    monkeypatch.setattr("autofit.data.scan.STREAM_ROWS", 20)
    assert len(scan(iter(questions(6))).runs) == 5
    assert not scan(iter(questions(4))).runs


def test_a_cached_scan_keeps_its_runs_and_is_not_used_for_another_order(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("autofit.data.cache.SMALLEST_BYTES", 0)
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, questions(5))))
    shuffled = scan(str(file))
    in_order = scan(str(file), in_order=True)
    assert (len(shuffled.runs), len(in_order.runs)) == (0, 5)
    monkeypatch.setattr("autofit.data.scan._sample", None)  # A second scan would fail.
    assert (scan(str(file)), scan(str(file), in_order=True)) == (shuffled, in_order)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(questions(5))


@pytest.mark.parametrize(
    ("strategy", "is_stream", "is_named", "runs"),
    [
        ("random", False, False, 0),
        ("random", True, False, 5),
        ("sequential", False, False, 5),
        ("sequential", False, True, 5),
    ],
)
def test_a_script_keeps_runs_of_its_training_rows_unless_it_shuffles(strategy, is_stream, is_named, runs, tmp_path):
    args = transformers.TrainingArguments(tmp_path, train_sampling_strategy=strategy, remove_unused_columns=False)
    parts = {"data_collator": transformers.default_data_collator}
    script = Script(model=torch.nn.Identity(), args=args, trainer_class=transformers.Trainer, parts=parts)
    given = {"train_dataset": Stream() if is_stream else questions(5), "eval_dataset": questions(2)}
    settings = Settings(data=given.pop("train_dataset")) if is_named else Settings()
    _, inputs = ScriptData(script, given, WORKLOAD, settings).finish(None, tmp_path)
    assert len(inputs.sample.runs) == runs and not inputs.evaluation_samples[0].runs
