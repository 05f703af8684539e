"""What is learned is what a file means: each layout is read rightly, or refused with the `columns=` that reads it."""

import json
import re
import shlex

import pandas
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from test_conversations import by_character, sharegpt, turns

from autofit.api.scanning import check_data, with_data, with_data_again
from autofit.data.files.sources import open_data
from autofit.data.row_shapes import tokenizing_for
from autofit.errors import BadInput
from autofit.spec.knobs.request import read_keys, read_request
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload
from autofit.trainers.searched_data import searched_data

TOKENIZER = by_character()
Q, A, B, P = "Who built the bridge?", "The town did.", "Nobody knows.", "The bridge was built by the town in 1911."
CHAT, CHAT_TEXT = turns(f"user:{Q}", f"assistant:{A}"), f"<user>{Q}</s><assistant>{A}"


def alpaca(instruction, more=None):
    middle = f"### Input:\n{more}\n\n" if more else ""
    return f"### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def read(source, columns=None, key="data", **settings):
    """Return each row as what is only seen and what is learned, or as a prompt and its two answers."""
    settings = {"task": "causal-lm"} | settings | read_keys({"columns": columns})
    workload = Workload(model="tiny", seq=4096, **settings)
    source = source if isinstance(source, list) else str(source)
    found = []
    for row in tokenizing_for(workload, TOKENIZER, key).rows(open_data(key, source, columns=workload.columns).records):
        if isinstance(row.get("labels"), list):
            labelled = list(zip(row["input_ids"], row["labels"], strict=True))
            pieces = [
                [token for token, label in labelled if label == -100],
                [label for _, label in labelled if label >= 0],
            ]
        else:
            pieces = [ids for ids in row.values() if isinstance(ids, list)]
        found.append(tuple(TOKENIZER.decode(ids).removesuffix("</s>") for ids in pieces))
    return found


def advice(source, **settings):
    """Return each `columns=` that the error offers, as a shell would pass it on."""
    with pytest.raises(BadInput) as raised:
        read(source, **settings)
    return [shlex.split(typed)[0] for typed in re.findall(r"columns=('[^']*'|\S+)", str(raised.value))]


def objective_of(row):
    return "dpo" if any("chosen" in name for name in row) else "sft"


NEED_NO_SETTING = [
    ({"question": Q, "answer": A}, (f"{Q}\n", A)),
    ({"Prompt": Q, "Response": f" {A}"}, (Q, f" {A}")),
    ({"input": Q, "output": A}, (f"{Q}\n", A)),
    ({"problem": Q, "level": "Level 5", "type": "Counting & Probability", "solution": A}, (f"{Q}\n", A)),
    ({"problem": "2+2?", "solution": "It is \\boxed{4}.", "answer": "4"}, ("2+2?\n", "It is \\boxed{4}.")),
    ({"id": "niv.1", "system_prompt": "Be brief.", "question": Q, "response": A}, (f"Be brief.\n\n{Q}\n", A)),
    ({"instruction": Q, "context": P, "response": A, "category": "closed_qa"}, (alpaca(Q, P), A)),
    ({"instruction": Q, "context": "", "response": A}, (alpaca(Q), A)),
    ({"instruction": "", "input": Q, "output": A}, (alpaca("", Q), A)),
    ({"instruction": Q, "input": P, "output": A, "text": f"Task. {Q} {P} {A}"}, ("", f"Task. {Q} {P} {A}")),
    ({"instruction": Q, "output": A, "prompt": f"Task. {Q} Reply: {A}"}, (alpaca(Q), A)),
    ({"prompt": Q, "response": A, "helpfulness": 0, "correctness": 4}, (f"{Q}\n", A)),
    ({"prompt": Q, "prompt_id": "9f2", "messages": CHAT}, ("", CHAT_TEXT)),
    ({"source": "aops", "problem": Q, "solution": A, "messages": CHAT}, ("", CHAT_TEXT)),
    ({"messages": CHAT, "text": f"[INST] {Q} [/INST] {A}"}, ("", CHAT_TEXT)),
    ({"id": 12, "url": "https://example.org/a b", "title": "The history of the old bridge", "text": P}, ("", P)),
    ({"text": P, "meta": {"set_name": "Common Crawl", "note": "From the second crawl of May."}}, ("", P)),
    ({"text": P, "label": 0}, ("", P)),
    ({"system": "Be brief.", "question": Q, "chosen": A, "rejected": B}, (f"Be brief.\n\n{Q}\n", A, B)),
    ({"input": Q, "chosen": A, "rejected": B, "generations": [B, A], "original_chosen": B}, (f"{Q}\n", A, B)),
    ({"input": Q, "chosen": A, "rejected": B, "chosen_score": 9.0, "rejected_model": "m"}, (f"{Q}\n", A, B)),
    (
        {"prompt": Q, "chosen": CHAT, "rejected": turns(f"user:{Q}", f"assistant:{B}"), "messages": CHAT}
        | {"score_chosen": 8.0, "score_rejected": 0.0},
        (f"<user>{Q}</s><assistant>", A, B),
    ),
]


@pytest.mark.parametrize(("row", "meant"), NEED_NO_SETTING, ids=lambda value: ",".join(value)[:40])
def test_a_common_layout_needs_no_setting(row, meant, tmp_path):
    pandas.DataFrame([row]).to_csv(tmp_path / "a.csv")
    pandas.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    for source in ([row], tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert read(source, objective=objective_of(row)) == [meant]


NEED_COLUMNS = [
    ({"instruction": "Summarise.", "text": P, "output": A}, (alpaca("Summarise.", P), A)),
    (
        {"instruction": "Translate.", "source": "Die Stadt baute sie.", "output": A},
        (alpaca("Translate.", "Die Stadt baute sie."), A),
    ),
    ({"context": P, "question": Q, "answer": "town"}, (f"{P}\n\n{Q}\n", "town")),
    ({"text": P, "answer": "town"}, (f"{P}\n", "town")),
    ({"text": P, "summary": A}, (f"{P}\n", A)),
    ({"text": P, "label": "positive"}, (f"{P}\n", "positive")),
    ({"article": P, "highlights": A, "id": "4e1"}, (f"{P}\n", A)),
    ({"dialogue": P, "summary": A, "topic": "old bridges"}, (f"{P}\n", A)),
    ({"query": Q, "response": A, "type": "rephrased"}, (f"{Q}\n", A)),
    ({"inputs": Q, "targets": A, "task_name": "qa"}, (f"{Q}\n", A)),
    ({"source": "Hallo", "target": "Hello"}, ("Hallo\n", "Hello")),
    ({"translation": {"de": "Hallo", "en": "Hello"}}, ("Hallo\n", "Hello")),
    ({"Frage, kurz": Q, "Antwort": A}, (f"{Q}\n", A)),
    ({"question": Q, "answer": {"aliases": ["village"], "value": "town"}}, (f"{Q}\n", "town")),
    ({"task_id": 1, "text": Q, "code": "def f(x): return x + 1"}, (f"{Q}\n", "def f(x): return x + 1")),
    ({"content": P, "lang": "en"}, ("", P)),
    ({"question": Q, "answer": True, "passage": P}, (f"{Q}\n\n{P}\n", "true")),
    ({"question": Q, "choices": ["town", "king"], "answer": 0}, (f"{Q}\n\ntown\nking\n", "0")),
    ({"question": Q, "A": "town", "B": "king", "answer": "A"}, (f"{Q}\n\ntown\n\nking\n", "A")),
    ({"question": Q, "Complex_CoT": P, "Response": A}, (f"{Q}\n", f"{P}\n\n{A}")),
    ({"prompt": Q, "completion": A, "background": P}, (f"{Q}\n\n{P}\n", A)),
    ({"prompt": Q, "completion": A, "beijing": "这座桥是镇上的人建的"}, (f"{Q}\n\n这座桥是镇上的人建的\n", A)),
    (
        {"id": "57", "title": "Old_Bridge", "context": P, "question": Q}
        | {"answers": {"text": ["the town"], "answer_start": [24]}},
        (f"{P}\n\n{Q}\n", "the town"),
    ),
    ({"messages": CHAT[:1], "completion": A}, (f"<user>{Q}</s><assistant>", A)),
    ({"messages": CHAT, "document": P}, ("", f"<system>{P}</s>{CHAT_TEXT}")),
    ({"conversation": CHAT, "model": "m", "turn": 1}, ("", CHAT_TEXT)),
    ({"chat": sharegpt(f"human:{Q}", f"gpt:{A}")}, ("", CHAT_TEXT)),
    ({"text": json.dumps(CHAT)}, ("", CHAT_TEXT)),
    ({"query": Q, "chosen": A, "rejected": B}, (f"{Q}\n", A, B)),
    ({"context": P, "prompt": Q, "chosen": A, "rejected": B}, (f"{P}\n\n{Q}\n", A, B)),
    ({"prompt": f"{Q} ", "rejected_response": B, "chosen_response": A}, (f"{Q} ", A, B)),
]


@pytest.mark.parametrize(("row", "meant"), NEED_COLUMNS, ids=lambda value: ",".join(value)[:40])
def test_another_layout_is_refused_with_the_columns_that_read_it(row, meant):
    typed = advice([row], objective=objective_of(row))[0]
    assert read([row], typed, objective=objective_of(row)) == [meant]


NAMES = "prompt question instruction input context text completion output answer response system source notes thought"


@given(st.lists(st.sampled_from(NAMES.split()), min_size=1, max_size=5, unique=True))
def test_no_sentence_is_dropped_unless_the_user_typed_that(names):
    row, typed = {name: f"This is what {name} holds." for name in names}, ""
    try:
        found = read([row])
    except BadInput:
        typed = advice([row])[0]
        found = read([row], typed)
    assert [name for name in names if row[name] not in "".join(found[0]) and f"ignore:{name}" not in typed] == []


def test_the_better_answers_of_pairs_can_be_learned_alone():
    row = {"prompt": Q, "chosen": CHAT, "rejected": turns(f"user:{Q}", f"assistant:{B}"), "messages": CHAT}
    assert read([row], advice([row])[0]) == [(f"<user>{Q}</s><assistant>", A)]


def test_the_error_shows_the_row_and_how_to_leave_a_column_out():
    row = {"question": Q, "answer": A, "notes": "Checked twice by the second reader."}
    with pytest.raises(BadInput, match=r'data, row 1 would be read without notes, .*"notes": "Checked twice'):
        read([row | {"notes": None}, row])
    assert read([row], advice([row])[-1]) == [(f"{Q}\n", A)]


def test_a_classifiers_texts_are_joined_and_its_labels_pass():
    rows = [{"premise": P, "hypothesis": A, "label": label} for label in (0, 1)]
    assert read(rows, advice(rows, task="classification")[0], task="classification") == [(f"{P}\n\n{A}",)] * 2
    assert (
        len(read([{"text": P, "label": "spam", "toxic": each} for each in (True, False)], task="classification")) == 2
    )


HARMLESS = {
    "id": [0, 1, 1],
    "uuid": ["0b9e-41", "77aa-02", "c3d1-9f"],
    "source": ["Stack Exchange (2023 dump)", "web", "train"],
    "score": [0, 1, 0],
    "quality": [0.2, 1, 0],
    "answer_id": [3, 4, 5],
    "question_type": ["open question", "yes", "why"],
    "category": ["training", "evaluation", "Science and Technology"],
    "department": ["Customer Support", "Sales", "R and D"],
    "createdAt": ["Mon, 01 Jan 2024 10:00:00 GMT", "2024-01-02 10:00", "3 January 2024"],
    "language": ["en", "no", "Brazilian Portuguese"],
    "tags": [["bridges", "civil engineering"], [], ["history"]],
    "license": ["Creative Commons Attribution 4.0 International"] * 3,
    "reviewed": [True] * 3,
    "redacted": [False] * 3,
    "weight": [1, 1.0, None],
    "split": ["train"] * 3,
    "source_document": ["manual.pdf", "https://example.org/faq", "notes.txt"],
    "scores": [{"answer": 4, "prompt": 2}] * 3,
    "num_tokens": [1, 0, 1],
}


@pytest.mark.parametrize("row", [{"text": P}, {"question": Q, "answer": A}, {"messages": CHAT}])
def test_columns_that_describe_a_row_pass(row, tmp_path):
    rows = [row | {name: values[at] for name, values in HARMLESS.items()} for at in range(3)]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv")
    assert read(rows) == read(tmp_path / "a.csv") == read([row] * 3)


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("label", 1, 0),
        ("kto_tag", "True", "False"),
        ("feedback", "positive", "negative"),
        ("is_correct", True, False),
        ("status", "approved", "rejected"),
        ("ok", "1", "0"),
        ("data_split", "train", "test"),
        ("fold", "Train", "dev"),
        ("subset", "train_sft", "test_sft"),
        ("meta", {"split": "train"}, {"split": "validation"}),
    ],
)
def test_a_verdict_or_a_split_is_refused_and_then_chooses_the_rows(name, wanted, unwanted):
    rows = [{"question": Q, "answer": A, name: wanted}, {"question": Q, "answer": B, name: unwanted}]
    choosing, *_, ignoring = advice(rows)
    assert [answer for _, answer in read(rows, choosing)] == [A]
    assert [answer for _, answer in read(rows, ignoring)] == [A, B]


def test_drop_leaves_out_the_true_rows_and_evaluation_takes_the_held_out_ones():
    rows = [{"text": A, "flagged": False, "set": "train"}, {"text": B, "flagged": True, "set": "test"}]
    assert read(rows, "drop:flagged,ignore:set") == [("", A)]
    assert read(rows, "split:set", key="eval_data") == read([{"text": B}], "split:set", key="eval_data") == [("", B)]


def test_answers_that_look_like_verdicts_or_splits_are_answers():
    answers = ["yes", "no", "train", "test", "0", "1"]
    assert [answer for _, answer in read([{"question": Q, "answer": each} for each in answers])] == answers


def test_a_word_that_differs_in_every_row_is_no_category():
    words = [first + second for first in "bcdfgh" for second in ("at", "et", "it", "ot", "ut", "yt")]
    rows = [{"instruction": "Rhyme.", "cue": word, "output": A, "team": word[0], "ref": f"{word}7"} for word in words]
    assert advice(rows) == ["ignore:cue"]
    assert read(rows, "input:cue")[0] == (alpaca("Rhyme.", "bat"), A)


def test_a_rows_weight_and_a_mask_of_its_turns_are_not_dropped():
    assert advice([{"messages": CHAT, "turn_mask": [0, 1]}]) == ["ignore:turn_mask"]
    assert advice([{"text": Q, "role": "user"}]) == ["ignore:role"]
    assert advice([{"text": P, "sample_weight": 0.5}]) == ["ignore:sample_weight"]


def test_a_mask_beside_tokens_is_followed_or_asked_about():
    ids, mask = TOKENIZER("abcd")["input_ids"], [0, 0, 1, 1]
    others = {"text": "abcd efg hij klm.", "position_ids": [0, 1, 2, 3], "token_type_ids": [0] * 4}
    for row in ({"loss_mask": mask}, {"loss_mask": list(map(bool, mask)), "labels": ids}):
        assert read([{"input_ids": ids} | row | others]) == [("ab", "cd")]
    row = {"input_ids": ids, "trainable": mask}
    assert read([row], advice([row])[0]) == [("ab", "cd")]
    for name, values in (("position_ids", [0, 1, 2, 0]), ("response_ids", [9, 8])):
        assert advice([{"input_ids": ids, name: values}]) == [f"ignore:{name}"]
    with pytest.raises(BadInput, match="zeros and ones in loss_mask"):
        read([{"input_ids": ids, "loss_mask": [0, 0.5, 1, 1]}])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completion": None},
        {"question": Q, "answer": " "},
        {"question": "", "answer": A},
        {"instruction": Q, "input": P, "output": ""},
        {"messages": CHAT[:1]},
        {"messages": [{"role": "user", "content": None}, CHAT[1]]},
        {"messages": [*CHAT, CHAT[0], {"role": "assistant", "content": None}]},
        {"prompt": CHAT[:1], "completion": turns("assistant:")},
        {"prompt": CHAT[:1], "completion": []},
    ],
)
def test_a_row_with_no_answer_is_left_out_and_counted(row):
    workload = Workload(model="tiny", seq=256, task="causal-lm")
    facts = with_data(workload, Settings(data=[{"text": P}, row]), TOKENIZER)[0].data
    assert (facts.rows, facts.unlabelled_rows) == (1, 1)


def test_a_word_for_no_value_is_an_answer_only_when_the_user_says_so(tmp_path):
    (file := tmp_path / "a.csv").write_text("question,answer\na,\nb,\\N\nc,None\nd,NULL\ne,NaN\n")
    assert [answer for _, answer in read(file, advice(file)[0])] == ["None", "NULL", "NaN"]


def test_a_number_stays_as_it_was_written(tmp_path):
    written = ["1.50", "1e3", "10.0", "12345678901234567890"]
    lines = [f'{{"question": "q", "answer": {number}}}' for number in written]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "a.json").write_text(f"[{','.join(lines)}]")
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"q,{number}\n" for number in written))
    for file in tmp_path.iterdir():
        assert [answer for _, answer in read(file)] == written


def test_named_columns_win_over_usual_ones_and_a_wrong_name_is_told():
    row = {"prompt": P, "question": Q, "chosen": A, "rejected": B}
    assert read([row], "prompt:question,completion:chosen,ignore:rejected,prompt") == [(f"{Q}\n", A)]
    with pytest.raises(BadInput, match="would be read without prompt"):
        read([row], "prompt:question,completion:chosen,ignore:rejected")
    with pytest.raises(BadInput, match=r"has no column anwser\. It has question, answer"):
        read([{"question": Q, "answer": A}], "completion:anwser")


def test_the_setting_is_read_from_text_or_a_dict_and_again_as_it_is_saved():
    saved = ("prompt:context", "prompt:my question", "completion:answer")
    for typed in (
        "Prompt: context, My Question,output:answer",
        {"prompt": ["context", "my question"], "completion": "answer"},
        saved,
    ):
        assert read_keys({"columns": typed}) == {"columns": saved}
    for typed, message in (("question:prompt", "names no part"), ("question", "needs a part"), ("text:a", "Add data=")):
        with pytest.raises(BadInput, match=message):
            read_request({"model": "mistral-7b", "seq": 64, "columns": typed})


@pytest.fixture
def searched(tmp_path):
    """Return a workload as a run saves it, after a scan of a folder with `columns`."""
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.csv").write_text("q,a,set\nw1 w2,w3,train\nw4,w5,test\n")
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    keys = read_keys({"columns": "prompt:q,completion:a,split:set", "tokenizer": tmp_path / "words"})
    workload = Workload(model="tiny", seq=32, task="causal-lm", config=tiny.config(), **keys)
    workload, _ = with_data(workload, Settings(data=str(tmp_path / "rows"), eval_data=str(tmp_path / "rows")))
    return Workload.model_validate_json(workload.model_dump_json())


def test_a_saved_run_reads_its_columns_again_to_check_and_to_train(searched):
    assert (searched.data.columns, searched.data.unchosen_rows) == (("prompt:q", "completion:a"), 1)
    assert with_data_again(searched)[0] == searched
    found = searched_data(searched, tiny.model().config, {})
    assert found["train_dataset"].to_list() == [{"input_ids": [8, 9, 10, 2], "labels": [-100, -100, 10, 2]}]
    assert found["eval_dataset"].to_list() == [{"input_ids": [11, 12, 2], "labels": [-100, 12, 2]}]


def test_training_is_refused_on_other_files_or_longer_rows_than_were_searched(searched, tmp_path):
    (tmp_path / "rows/a.csv").write_text("q,a,set\nw1 w2 w3,w3,train\nw4,w5,test\n")
    with pytest.raises(BadInput, match="now has a row of 5 tokens, and the longest that the search measured had 4"):
        searched_data(searched, tiny.model().config, {})
    (tmp_path / "rows/b.csv").write_text("q,a,set\nw1,w3,train\n")
    with pytest.raises(BadInput, match=r"data is now a\.csv, b\.csv, and the search read a\.csv"):
        searched_data(searched, tiny.model().config, {})


def test_the_first_row_is_judged_before_a_worker_starts(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    workload = Workload(model="tiny", seq=32, location=str(tmp_path))
    with pytest.raises(BadInput, match="columns=prompt:text,completion:summary"):
        check_data(workload, Settings(data=[{"text": P, "summary": A}]))
