"""Reading real data: every format and shape, as people really save it, and the rows that trials are given."""

import csv
import gzip
import io
import itertools
import json
import random
import statistics

import datasets
import pytest
import tiny
import trl
from hypothesis import given
from hypothesis import strategies as st

from autofit.data.files.sources import open_data
from autofit.data.row_shapes import tokenizing_for
from autofit.data.sample import Sampler, Size
from autofit.data.scan import scan_dataset, scan_source
from autofit.errors import BadInput
from autofit.spec.workload import Workload

WORKLOAD = Workload(model="tiny", seq=32, effective_batch=8, task="causal-lm", config=tiny.config())
TOKENIZER = tiny.tokenizer()
PAIRS = [{"prompt": tiny.words(count) + " ", "completion": tiny.words(3)} for count in (4, 40, 10, 30, 7)]


def scan(source, workload=WORKLOAD, **place):
    source = source if isinstance(source, list | datasets.IterableDataset) else str(source)
    return scan_source("data", source, workload, lambda _: None, TOKENIZER, **place)


def figures(source):
    return scan(source).facts.model_dump(exclude={"source", "files", "unread_files", "split_read"})


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def test_lengths_and_truncation_are_counted():
    facts = scan(PAIRS).facts
    # A prompt, three words and the end token: 8, 44, 14, 34 and 11. The cut leaves the second no completion.
    assert (facts.rows, facts.unlabelled_rows, facts.truncated_rows, facts.truncated_tokens) == (4, 1, 2, 12 + 2)
    assert (facts.inputs.longest, facts.tokens_per_row) == (32, (8 + 14 + 32 + 11) / 4)
    assert facts.padded_per_row[2] == statistics.mean(map(max, itertools.product([8, 14, 32, 11], repeat=2)))


SHOUTED = [{f" {name.upper()}": value for name, value in row.items()} for row in PAIRS]
FILES = {
    "clean.jsonl": as_lines(PAIRS),
    "lines.json": as_lines(PAIRS),
    "array.json": json.dumps(PAIRS, indent=2),
    "shouted.JSONL": as_lines(SHOUTED),
    "clean.csv": as_table(PAIRS),
    "semicolons.csv": as_table(SHOUTED, ";") + ";\n",
    "tabs.tsv": as_table(PAIRS, "\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    windows = "\ufeff\r\n" + FILES[name].replace("\n", "\r\n\r\n")
    for content in (FILES[name], FILES[name].rstrip(), windows):
        (tmp_path / name).write_bytes(content.encode())
        assert figures(tmp_path / name) == figures(PAIRS)


def test_parquet_gzip_folders_and_saved_sets_read_alike(tmp_path):
    table = datasets.Dataset.from_list(PAIRS)
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(as_lines(PAIRS).encode()))
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name, rows in {"train-0": PAIRS[:2], "train-1": PAIRS[2:], "test": PAIRS[:1]}.items():
        (tmp_path / "files" / f"{name}.jsonl").write_text(as_lines(rows))
    for name in ("rows.parquet", "rows.jsonl.gz", "saved", "files"):
        assert figures(tmp_path / name) == figures(PAIRS)
    assert scan(tmp_path / "saved", split="test").facts.rows == scan(tmp_path / "files", split="test").facts.rows == 1
    with pytest.raises(BadInput, match="Use split=test or train"):
        scan(tmp_path / "saved", split="dev")


def test_a_text_file_has_a_row_on_each_line(tmp_path):
    (tmp_path / "rows.txt").write_bytes(b"\xef\xbb\xbfw1 w2\r\n\r\nw3 w4 w5 w6\r\n")
    assert sorted(kept.row["input_ids"] for kept in scan(tmp_path / "rows.txt").drawn) == [
        [8, 9, 2],
        [10, 11, 12, 13, 2],
    ]


USER, REPLY = {"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}


@pytest.mark.parametrize(
    "row",
    [
        {"text": "w1 w2 w3"},
        {"messages": [USER, REPLY]},
        {"conversations": [{"from": "user", "value": "w1 w2"}, {"from": "assistant", "value": "w3"}]},
        {"prompt": "w1 w2 ", "completion": "w3"},
        {"prompt": [USER], "completion": [REPLY]},
        {"input_ids": [8, 9, 10], "labels": [-100, 9, 10]},
    ],
)
def test_each_shape_gives_the_tokens_and_labels_that_trl_gives(row, tmp_path):
    args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False)
    theirs = trl.SFTTrainer(tiny.model(), args, None, datasets.Dataset.from_list([row]), None, TOKENIZER)
    assert scan([row]).drawn[0].row == {name: theirs.train_dataset[0][name] for name in ("input_ids", "labels")}


def test_sharegpt_speakers_and_alpaca_are_understood():
    turns = [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]
    assert scan([{"conversations": turns}]).drawn == scan([{"messages": [USER, REPLY]}]).drawn
    row = scan([{"instruction": "w1", "input": "w2", "output": "w3 w4"}]).drawn[0].row
    assert {8, 9} <= set(row["input_ids"]) and [label for label in row["labels"] if label != -100] == [10, 11, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "w1"}\n\n{"text": "w1"\n', r"a\.jsonl, line 3 is not JSON"),
        ("a.jsonl", '{"text": "w1"}\n{"txet": "w2", "id": 4}\n', "line 2 has values for txet, id"),
        ("a.jsonl", '{"text": ["w1"]}', "line 1 has a list in text"),
        ("a.jsonl", '{"text": "w1", "Text": "w2"}', "both 'text' and 'Text'"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1 has a message"),
        ("a.jsonl", '{"input_ids": [5, 320]}', "line 1 has the token 320"),
        ("a.jsonl", '{"text": "w1", "Chosen": "a", "rejected": "b"}', "preference data"),
        ("a.jsonl", '{"text": "w1", "images": ["a.png"]}', "image, video or audio"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "with an image"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "nested too deeply"),
        ("a.jsonl", "\n", "no rows"),
        ("a.json", '[\n{"text": "w1"},\n"w2"]', "line 3 is a str"),
        ("a.json", '[\n{"text": "w1"},\n{"text": ', "line 3 is not JSON"),
        ("a.csv", 'text\n"w1\nw2"\nw1, w2\n', "line 4 has 2 fields"),
        ("a.csv", 'text\nw1\n"w2\nw3\n', "line 3 is not CSV"),
        ("a.csv", "text\ncaf\xe9".encode("cp1252"), "not UTF-8"),
        ("a.parquet", "text", "cannot be read"),
        ("a.xlsx", "text", "cannot be read"),
        ("a.arrow", "text", "cannot be read"),
        ("a.xls", "text", "not a kind of file"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_row_is_named_by_file_and_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BadInput, match=message):
        scan(tmp_path / name)


def test_an_endless_stream_is_sampled(monkeypatch):
    monkeypatch.setattr("autofit.data.scan.STREAM_ROWS", 100)
    sample = scan(datasets.IterableDataset.from_generator(lambda: itertools.repeat({"text": "w1"})))
    assert (sample.facts.rows, sample.facts.is_sampled, sample.facts.inputs.longest) == (100, True, 2)
    assert len(sample.worst_batches(1)[0][0].row["input_ids"]) == WORKLOAD.seq


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_padding_in_tokenized_rows_is_neither_counted_nor_learned(form, tmp_path):
    rows = [{"input_ids": [8, 9, 10, 0], "attention_mask": [1, 1, 1, 0]}]
    datasets.Dataset.from_list(rows).with_format(form).save_to_disk(tmp_path / "saved")
    sample = scan(tmp_path / "saved")
    assert sample.drawn[0].row == rows[0] | {"labels": [8, 9, 10, -100]} and sample.facts.tokens_per_row == 3


def test_a_row_of_several_choices_counts_them_all_and_a_set_with_a_length_ends():
    class Endless:
        def __len__(self):
            return 3

        def __iter__(self):
            return itertools.repeat({"input_ids": [[5] * 7, [5] * 9], "attention_mask": [[1] * 7, [1] * 9]})

    facts = scan_dataset("rows", Endless(), None, None, False, lambda _: None)[0].finish(1).facts
    assert (facts.rows, facts.inputs.longest, facts.tokens_per_row) == (3, 18, 16)


def test_rows_are_read_as_they_are_needed(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines([{"text": "w1"}] * 1000) + "broken")
    rows = tokenizing_for(WORKLOAD, TOKENIZER).rows(open_data("data", str(tmp_path / "a.jsonl")).records)
    assert next(rows)["input_ids"] == [8, 2]


def test_a_table_and_a_list_of_padded_rows_scan_alike():
    rows = [{"input_ids": [5] * 8, "attention_mask": [1] * count + [0] * (8 - count)} for count in (3, 8, 1, 6)]
    table, plain = (
        scan_dataset("rows", each, None, None, False, lambda _: None)[0].finish(4).facts
        for each in (datasets.Dataset.from_list(rows).shuffle(0).with_format("torch"), rows)
    )
    assert table == plain and table.padding_share(1) == 1 - 18 / 32


@given(st.lists(st.integers(1, 40), min_size=1, max_size=400), st.integers(1, 8), st.booleans())
def test_no_batch_that_can_be_drawn_is_larger_than_the_worst_one(lengths, rows, pads):
    sampler = Sampler()
    for length in lengths:
        sampler.see(Size(length, length), dict)
    worst = [[kept.size.length for kept in batch] for batch in sampler.finish(8, pads=pads).worst_batches(rows)]
    largest = sorted(lengths)[-rows:]
    assert max(worst[0]) == max(lengths) and sum(worst[0]) >= sum(largest)
    if pads and rows > 1 and min(lengths) < max(lengths):
        assert any(min(batch) < max(batch) == max(lengths) for batch in worst)


def test_the_typical_batch_is_as_large_as_drawn_ones_are_on_average():
    draw = random.Random(1)
    lengths, sampler = [int(draw.lognormvariate(5, 0.7)) + 1 for _ in range(20_000)], Sampler()
    for length in lengths:
        sampler.see(Size(length, length), dict)
    sample = sampler.finish(8)
    for rows in (1, 2, 8):
        mean = statistics.mean(max(draw.choices(lengths, k=rows)) for _ in range(5000))
        assert max(kept.size.length for kept in sample.typical_batch(rows)) == pytest.approx(mean, rel=0.05)
