"""Long rows, many rows, and the same rows again."""

import json
import os
import tracemalloc

import pytest
import tiny

from autofit.data.files.sources import open_data
from autofit.data.scan import scan_source
from autofit.errors import BadInput
from autofit.spec.workload import Workload

WORKLOAD = Workload(model="tiny", seq=32, effective_batch=8, task="causal-lm", config=tiny.config())


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Returns the process and the characters of each call of a tokenizer since it was last asked, in forks too."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    kind, log = type(tiny.tokenizer()), tmp_path / "calls"
    encode = kind.__call__

    def logged(self, texts, **options):
        with log.open("a") as file:
            print(os.getpid(), sum(map(len, texts)), file=file)
        return encode(self, texts, **options)

    def since():
        lines = log.read_text().splitlines()
        log.write_text("")
        return [tuple(map(int, line.split())) for line in lines]

    monkeypatch.setattr(kind, "__call__", logged)
    return since


def scan(source, tokenizer=None, **changes):
    source = source if isinstance(source, list) else str(source)
    workload = WORKLOAD.model_copy(update=changes)
    return scan_source("data", source, workload, lambda _: None, tokenizer or tiny.tokenizer())


def written(file, lengths):
    file.write_text("".join(json.dumps({"text": f"{tiny.words(length - 1)} "}) + "\n" for length in lengths))
    return file


LONG = f"{tiny.words(300)} " * 2000
ASKED = {"role": "user", "content": "w0"}


@pytest.mark.parametrize(
    ("row", "changes", "start"),
    [
        ({"text": LONG}, {}, []),
        ({"prompt": "w0 ", "completion": LONG}, {}, [7]),
        ({"messages": [ASKED, {"role": "assistant", "content": LONG}]}, {"assistant_only": True}, [4, 7, 2, 5]),
        ({"prompt": "w0 ", "chosen": LONG, "rejected": "w5"}, {"objective": "dpo"}, [7]),
    ],
    ids=["text", "completion", "chat", "pair"],
)
def test_only_the_start_of_a_long_row_is_tokenized(row, changes, start, calls):
    sample = scan([row], **changes)
    kept = sample.drawn[0].row
    assert (kept.get("input_ids") or kept["prompt_ids"] + kept["chosen_ids"]) == [*start, *range(7, 39)][:32]
    assert sum(characters for _, characters in calls()) < len(LONG) / 50
    assert sample.facts.estimated_rows == 1 and sample.facts.truncated_tokens == pytest.approx(600_000, rel=0.05)


def test_a_row_of_few_tokens_for_its_characters_is_read_until_it_fills_seq():
    assert scan([{"text": tiny.words(300).replace(" ", " " * 999)}]).drawn[0].row["input_ids"] == [*range(7, 39)]


def test_other_processes_share_a_scan_and_find_what_one_would(calls, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr("autofit.data.tokenizing.chunks.CHUNKS_BEFORE_FORKING", 1)
    lengths = [2 + number * 7 % 40 for number in range(1500)]
    file = written(tmp_path / "rows.jsonl", lengths)
    shared = scan(file)
    assert {process for process, _ in calls()} > {os.getpid()}
    assert shared.facts.tokens_per_row == sum(min(length, 32) for length in lengths) / 1500
    assert shared.facts.truncated_tokens == sum(max(length - 32, 0) for length in lengths)
    alone = scan(list(map(json.loads, file.read_text().splitlines())))
    assert (shared.drawn, shared.longest) == (alone.drawn, alone.longest)
    file.write_text(file.read_text() + '{"text": [1]}\n')
    with pytest.raises(BadInput, match="line 1501 has a list in text"):
        scan(file)


def test_a_scan_is_reused_until_anything_that_it_depends_on_changes(calls, tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.cache.SMALLEST_BYTES", 0)
    file = written(tmp_path / "rows.jsonl", [5, 9, 40])
    first = scan(file)
    calls()
    assert scan(file) == first and len(calls()) == 1  # The first row says whether a tokenizer matters.

    assert scan(file, seq=8).facts.inputs.longest == 8
    other = tiny.tokenizer()
    other.add_tokens(["w0 w1 w2 w3"])
    assert scan(file, other).shortest.size.length == 2
    for cached in (tmp_path / "cache").glob("*/*/*/*"):
        cached.write_text("{")
    assert scan(file) == first

    before = file.stat()
    file.write_text(file.read_text().replace("w0 w1", "w0,w1"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan(file).shortest.size.length == 4


def test_only_the_first_turns_of_an_endless_conversation_are_written():
    turns = [ASKED, {"role": "assistant", "content": "w1"}] * 1000
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "{{ raise_exception('all of it') if messages | length == 2000 }}"
    sample = scan([{"messages": turns}], tokenizer, assistant_only=True)
    assert sample.drawn[0].row["labels"] == ([-100, -100, -100, -100, 8, 2] * 6)[:32]
    assert sample.facts.estimated_rows == 1


@pytest.mark.usefixtures("calls")
def test_a_reused_scan_of_pairs_is_still_judged_at_the_full_length(tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.cache.SMALLEST_BYTES", 0)
    (file := tmp_path / "pairs.jsonl").write_text('{"prompt": "w1 ", "chosen": "w2", "rejected": "w3"}')
    assert [scan(file, objective="dpo", pads_rows=True).facts.judged_at for _ in range(2)] == [32, 32]


@pytest.mark.usefixtures("calls")
def test_a_scan_is_not_reused_under_other_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.cache.SMALLEST_BYTES", 0)
    (file := tmp_path / "rows.jsonl").write_text('{"one": "w1", "two": "w1 w2"}')
    assert [scan(file, columns=(f"text:{name}",)).facts.inputs.longest for name in ("one", "two")] == [2, 3]


def test_rows_that_divide_are_found_across_processes(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr("autofit.data.tokenizing.chunks.CHUNKS_BEFORE_FORKING", 1)
    (file := tmp_path / "rows.csv").write_text("text,fold\n" + "w1,train\n" * 512 + "NULL,dev\n" * 256)
    with pytest.raises(BadInput, match=r"fold has both training and held-out rows, such as .*line 514"):
        scan(file)


@pytest.mark.parametrize("block", [1, 7, 64])
def test_an_array_is_read_alike_wherever_its_blocks_end(block, tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.files.json_documents._BLOCK", block)
    rows = [{"text": '\u00e9\U0001f600 "]' * count, "n": -1.5e-7, "ok": False, "in": [None]} for count in range(9)]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    lines = [f"{file}, line {2 + 8 * at}" for at in range(9)]
    assert list(open_data("data", str(file)).records) == list(zip(lines, rows, strict=True))


@pytest.mark.parametrize("wrap", [list, lambda rows: {"data": rows}])
def test_a_row_over_the_limit_is_refused_within_a_document(wrap, tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.files.lines.MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr("autofit.data.files.json_documents._BLOCK", 16)
    (file := tmp_path / "rows.json").write_text(json.dumps(wrap([{"text": "w1"}] * 50), indent=1))
    assert scan(file).facts.rows == 50
    file.write_text(json.dumps(wrap([{"text": "w1"}, {"text": "w1 " * 40}]), indent=1))
    with pytest.raises(BadInput, match=r"(line 5|data\[1\]) is over 100 characters"):
        scan(file)


def test_an_array_over_the_limit_is_refused_before_it_is_held(tmp_path):
    with (file := tmp_path / "rows.json").open("wb") as opened:
        opened.write(b'[{"text": "w1"},')
        opened.truncate(2**30 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="over 1 GiB"):
            scan(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
