"""Nothing of a row is dropped, and `assistant_only` learns what the assistant says."""

import json
import math
from pathlib import Path

import datasets
import pandas
import pytest
import tiny
import tokenizers
import transformers
import trl

from autofit.data.files.sources import open_data
from autofit.data.row_shapes import tokenizing_for
from autofit.errors import BadInput
from autofit.spec.knobs.request import read_request
from autofit.spec.workload import Workload

SIMPLE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def of_trl(name):
    """TRL ships the templates of real models, and copies of them with generation markers."""
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def by_character(template=SIMPLE):
    """Its tokens decode to the very text that they came from."""
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(sorted(letters))}, []))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    special = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|end|>"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", extra_special_tokens=special, chat_template=template
    )


def read(source, tokenizer, **settings):
    tokenizing = tokenizing_for(Workload(model="tiny", task="causal-lm", **{"seq": 4096} | settings), tokenizer)
    source = source if isinstance(source, list) else str(source)
    return list(tokenizing.rows(open_data("data", source).records)), tokenizing.tally


def text_of(row, template=SIMPLE):
    tokenizer = by_character(template)
    return tokenizer.decode(read([row], tokenizer)[0][0]["input_ids"])


def learned(row, template=SIMPLE, assistant_only=True, **settings):
    tokenizer = by_character(template)
    labels = read([row], tokenizer, assistant_only=assistant_only, **settings)[0][0]["labels"]
    return tokenizer.decode([label for label in labels if label != -100])


def turns(*said, keys=("role", "content")):
    return [dict(zip(keys, each.split(":", 1), strict=True)) for each in said]


def sharegpt(*said):
    return turns(*said, keys=("from", "value"))


WHOLE = "<system>S</s><user>Q1</s><assistant>A1</s><user>Q2</s><assistant>A2</s>"
EARLIER = {"system": "S", "history": [["Q1", "A1"]]}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "conversations": sharegpt("human:Q1", "gpt:A1", "human:Q2", "gpt:A2")},
        {"system_prompt": "S", "history": turns("user:Q1", "assistant:A1"), "messages": turns("user:Q2", "model:A2")},
        EARLIER | {"conversations": sharegpt("Human:Q2", "AI:A2")},
        EARLIER | {"messages": turns("system:S", "user:Q2", "assistant:A2")},
        EARLIER | {"prompt": turns("user:Q2"), "completion": turns("assistant:A2")},
        EARLIER | {"prompt": "Q2", "completion": turns("assistant:A2")},
        EARLIER | {"prompt": json.dumps(turns("user:Q2")), "completion": repr(turns("assistant:A2"))},
    ],
)
def test_a_system_prompt_and_history_are_part_of_a_conversation(row):
    assert text_of(row) == WHOLE


def test_a_system_prompt_history_and_tools_are_part_of_a_prompt_in_text():
    row = EARLIER | {"tools": '[{"name": "T"}]'}
    start = 'S\n\n### Tools:\n[{"type": "function", "function": {"name": "T"}}]\n\n'
    assert text_of(row | {"prompt": "Q2 ", "completion": "A2"}) == f"{start}Q1\n\nA1\n\nQ2 A2</s>"
    assert text_of(row | {"instruction": "Q2", "input": "I", "output": "A2"}) == (
        f"{start}### Instruction:\nQ1\n\n### Response:\nA1\n\n"
        "### Instruction:\nQ2\n\n### Input:\nI\n\n### Response:\nA2</s>"
    )


FUNCTION = {"name": "weather", "description": "Looks up", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED, ANSWERED = turns("system:S", "user:Q"), turns("tool:sleet", "assistant:A")
CALLING = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}]
QUOTED = CALL | {"arguments": json.dumps(CALL["arguments"])}
CALL_AS_A_PART = {"type": "tool_call", "value": json.dumps(CALL)}
WITH_TOOLS = [
    {"tools": TOOLS, "messages": CALLING + ANSWERED},
    {"system": "S", "tools": json.dumps([FUNCTION])}
    | {"conversations": sharegpt("human:Q", f"function_call:{json.dumps(CALL)}", "observation:sleet", "gpt:A")},
    {"tools": TOOLS} | {"messages": [*ASKED, {"role": "assistant", "content": [CALL_AS_A_PART]}, *ANSWERED]},
    {"functions": [FUNCTION]}
    | {"messages": [*ASKED, {"role": "assistant", "function_call": QUOTED}, *turns("function:sleet", "assistant:A")]},
]


@pytest.mark.parametrize("row", WITH_TOOLS)
def test_each_form_of_tool_use_is_written_as_the_template_writes_its_own(row):
    qwen = by_character(of_trl("qwen2_5"))
    assert text_of(row, qwen.chat_template) == qwen.apply_chat_template(CALLING + ANSWERED, TOOLS, tokenize=False)


@pytest.mark.parametrize(
    ("name", "rewritten"),
    [
        ("smollm2", {"tool definitions", "tool calls"}),
        ("phi3", {"tool definitions", "tool calls", "tool results"}),
        ("deepseekv3", {"tool definitions"}),
    ],
)
def test_what_a_template_would_leave_out_is_written_as_text(name, rewritten):
    assert all(part in text_of(WITH_TOOLS[0], of_trl(name)) for part in ("Looks up", "Oslo", "sleet"))
    assert read(WITH_TOOLS[:1], by_character(of_trl(name)))[1].rewritten == rewritten


def test_a_template_with_no_system_role_keeps_the_prompt_and_refuses_a_role_of_your_own():
    template = SIMPLE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    row = {"messages": turns("system:S", "user:Q", "assistant:A")}
    assert text_of(row, template) == "<user>S\n\nQ</s><assistant>A</s>"
    with pytest.raises(BadInput, match="row 0 has developer turns that the model's chat template leaves out"):
        text_of({"messages": turns("user:Q", "developer:C", "assistant:A")}, template)


def test_a_role_is_written_only_if_the_template_knows_it():
    with pytest.raises(BadInput, match="has turns of customer and agent"):
        text_of({"messages": turns("customer:Q", "agent:A")})
    row = {"messages": turns("user:Q", "assistant:A", "ipython:R", "assistant:B")}
    assert "<ipython>R" in text_of(row, SIMPLE + "{% if messages[0].role == 'ipython' %}{% endif %}")


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "A", "reasoning_content": "Hmm"},
        {"content": "A", "thinking": "Hmm"},
        {"content": [{"type": "reasoning", "value": "Hmm"}, {"type": "text", "value": "A"}]},
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_reasoning_is_learned_whether_or_not_the_template_has_a_place_for_it(reply, name):
    row = {"messages": [*turns("user:Q"), {"role": "assistant", **reply}]}
    assert learned(row, of_trl(name)) == "<think>\nHmm\n</think>\n\nA<|im_end|>\n"


def test_reasoning_is_left_out_only_when_asked():
    row = {"messages": [*turns("user:Q"), {"role": "assistant", "content": "A", "thinking": "Hmm"}]}
    assert learned(row, columns=("ignore:thinking",)) == "A</s>"
    with pytest.raises(BadInput, match="has reasoning that the model's chat template leaves out"):
        learned(row, SIMPLE.replace("m.content", "m.content.split('</think>')[-1]"))


def test_json_that_only_looks_like_a_message_stays_text():
    prompt = '{"from": "alice", "value": "5"}'
    assert text_of({"prompt": prompt, "completion": "A"}) == f"{prompt}A</s>"


def test_parquet_does_not_give_one_call_the_arguments_of_another(tmp_path):
    other = CALLING[-1] | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"day": 1}}}]}
    rows, qwen = [{"messages": CALLING}, {"messages": [*ASKED, other]}], by_character(of_trl("qwen2_5"))
    pandas.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet", qwen)[0] == read(rows, qwen)[0]


@pytest.mark.parametrize("mark", ["", "NaN", "NA", "NULL", "None", "\\N"])
def test_a_missing_value_is_empty_and_an_empty_column_hides_nothing(mark, tmp_path):
    empty = ("text", "messages", "input_ids", "prompt", "completion", "input", "system", "history", "tools", "image")
    frame = pandas.DataFrame([{"instruction": "Q", "output": "A"} | dict.fromkeys(empty, math.nan)])
    frame.to_csv(tmp_path / "a.csv", na_rep=mark)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    tokenizer = by_character()
    for source in (*tmp_path.iterdir(), frame.to_dict("records")):
        (row,), _ = read(source, tokenizer)
        assert tokenizer.decode(row["input_ids"]) == "### Instruction:\nQ\n\n### Response:\nA</s>"


def test_rows_with_nothing_in_them_are_counted_and_half_a_character_is_named():
    rows, tally = read([{"text": value} for value in (None, math.nan, "", " ", "a")], by_character())
    assert (len(rows), tally.unlabelled_rows) == (1, 4)
    with pytest.raises(BadInput, match="row 1 has half of a character"):
        read([{"text": "a"}, {"text": "\ud83d"}], by_character())


@pytest.mark.parametrize(
    "row",
    [
        EARLIER | {"prompt": turns("user:Q2"), "chosen": turns("assistant:A2"), "rejected": turns("assistant:B")},
        EARLIER | {"chosen": turns("user:Q2", "assistant:A2"), "rejected": turns("user:Q2", "assistant:B")},
        EARLIER | {"conversations": json.dumps(sharegpt("human:Q2")), "chosen": "A2", "rejected": "B"},
        {"prompt": turns("system:S", "user:Q1", "assistant:A1", "user:Q2")}
        | {"chosen": turns("user:Q2", "assistant:A2"), "rejected": turns("user:Q2", "assistant:B")},
    ],
)
def test_a_pair_keeps_its_system_prompt_and_history(row):
    (pair,), _ = read([row], tokenizer := by_character(), objective="dpo")
    assert list(map(tokenizer.decode, pair.values())) == [WHOLE.removesuffix("A2</s>"), "A2</s>", "B</s>"]


def test_a_pair_keeps_its_tools_and_a_prompt_before_answers_that_start_alike():
    answers = {"chosen": CALLING[2:] + ANSWERED, "rejected": CALLING[2:] + turns("tool:sleet", "assistant:B")}
    in_text = EARLIER | {"instruction": "Q", "chosen": "A", "rejected": "B"}
    tokenizer = by_character(of_trl("qwen2_5"))
    (chat, text), _ = read([{"tools": [FUNCTION], "prompt": ASKED} | answers, in_text], tokenizer, objective="dpo")
    whole = tokenizer.apply_chat_template(CALLING + ANSWERED, TOOLS, tokenize=False)
    assert tokenizer.decode(chat["prompt_ids"] + chat["chosen_ids"]) == whole
    assert tokenizer.decode(text["prompt_ids"]).startswith("S\n\n### Instruction:\nQ1\n\n### Response:\nA1")


CHAT = {"messages": turns("system:S", "user:Q1", "assistant:A1", "user:A1", "assistant:A2")}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "smollm2"])
@pytest.mark.parametrize("suffix", ["", "_training"])
def test_assistant_only_gives_the_labels_that_trl_gives_with_markers_or_without(name, suffix, tmp_path):
    args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, assistant_only_loss=True)
    tokenizer, rows = by_character(of_trl(name + suffix)), datasets.Dataset.from_list([CHAT])
    (ours,), _ = read([CHAT], tokenizer, assistant_only=True)
    theirs = trl.SFTTrainer(tiny.model(), args, None, rows, None, tokenizer).train_dataset[0]
    assert ours == {name: theirs[name] for name in ("input_ids", "labels")}


def test_assistant_only_follows_a_template_that_writes_the_last_turn_differently():
    assert learned(CHAT, of_trl("qwen3")) == "A1<|im_end|>\n<think>\n\n</think>\n\nA2<|im_end|>\n"
    assert learned(CHAT, of_trl("phi3")) == "A1<|end|>\nA2<|end|>\n</s>"


LONG_TALKS = {
    "chat": turns("system:S", *(f"{role}:{role} said {n}" for n in range(12) for role in ("user", "assistant"))),
    "calls": [*ASKED, *[CALLING[-1], ANSWERED[0]] * 12, *turns("assistant:A", "user:Q2", "assistant:A2")],
}


@pytest.mark.parametrize("talk", LONG_TALKS)
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "phi3", "numbered"])
def test_late_turns_are_found_as_they_are_by_writing_all_before_them(name, talk, monkeypatch):
    template = SIMPLE.replace("<{{ m.role", "{{ loop.index }}<{{ m.role") if name == "numbered" else of_trl(name)
    template = template.replace("%}<assistant>", "%}{{ messages | length + 1 }}<assistant>")
    from_excerpts = learned({"messages": LONG_TALKS[talk]}, template)
    monkeypatch.setattr("autofit.data.tokenizing.assistant._REPLIES_WRITTEN_IN_FULL", 1000)
    assert from_excerpts == learned({"messages": LONG_TALKS[talk]}, template)


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_ten_times_the_turns_take_about_ten_times_the_writing(name, monkeypatch):
    tokenizer, written = by_character(of_trl(name)), []
    write = tokenizer.apply_chat_template

    def counting(messages, **options):
        written[-1] += len(messages)
        return write(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    for count in (40, 400):
        written.append(0)
        read([{"messages": turns("user:Q", "assistant:A") * (count // 2)}], tokenizer, assistant_only=True, seq=2**15)
    assert written[1] < 12 * written[0]


def test_assistant_only_learns_calls_but_not_results_and_stops_at_seq():
    assert learned(WITH_TOOLS[1]) == f"{json.dumps(CALL)}</s>A</s>"
    assert learned(CHAT, seq=len("<system>S.<user>Q1.<assistant>A")) == "A"


def test_assistant_only_is_refused_where_it_could_only_train_on_everything():
    backwards = SIMPLE.replace("in messages", "in messages | reverse")
    with pytest.raises(BadInput, match=r"no \{% generation %\} markers"):
        learned(CHAT, backwards)
    for row in ({"text": "a"}, {"input_ids": [1, 2], "attention_mask": [1, 1]}):
        with pytest.raises(BadInput, match="cannot tell what the assistant says"):
            learned(row)
    for given, advice in (({}, "Add data="), ({"data": [CHAT], "objective": "dpo"}, "not objective=dpo")):
        with pytest.raises(BadInput, match=advice):
            read_request({"model": "mistral-7b", "seq": 64, "assistant_only": True} | given)


def marked(at, **mark):
    said = turns("system:S", "user:Q1", "assistant:A1", "user:Q2", "assistant:A2")
    return [turn | mark if index == at else turn for index, turn in enumerate(said)]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"loss_weight": 0.0}, {"train": False}, {"loss": "false"}]
)
def test_a_turn_with_a_weight_of_0_is_seen_and_not_learned(mark):
    row = {"messages": marked(2, **mark)}
    assert (text_of(row), learned(row)) == (WHOLE, "A2</s>")
    assert learned(row, assistant_only=False) == WHOLE.replace("A1</s>", "")
    assert learned({"prompt": row["messages"][:2], "completion": row["messages"][2:]}, assistant_only=False) == (
        "<user>Q2</s><assistant>A2</s>"
    )


def test_a_weight_is_followed_on_any_turn_and_through_markers():
    assert learned({"messages": marked(1, weight=0)}, assistant_only=False) == "A1</s><user>Q2</s><assistant>A2</s>"
    assert learned({"messages": marked(2, weight=None, train=True)}) == "A1</s>A2</s>"
    in_two = "{% generation %}{{ m.content }}{% endgeneration %}{% generation %}</s>{% endgeneration %}"
    in_two = f"{{% if m.role == 'assistant' %}}{in_two}{{% else %}}{{{{ m.content }}}}</s>{{% endif %}}"
    in_two = SIMPLE.replace("{{ m.content }}</s>", in_two)
    assert learned({"messages": marked(2, weight=0)}, in_two) == "A2</s>"
    assert learned({"messages": marked(4, weight=0)}, of_trl("llama3_training")) == "A1<|eot_id|>"
    with pytest.raises(BadInput, match="markers do not tell its turns apart"):
        learned({"messages": marked(2, weight=0)}, in_two.replace("{% generation %}</s>", "|{% generation %}</s>"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": marked(2, weight=0.5)}, "weight is 0.5. Make it 0 or 1"),
        ({"messages": marked(2, masked=True)}, "a message with masked, .* columns=ignore:masked"),
        ({"messages": marked(1, context="It rained.")}, "a message with context"),
        ({"chosen": marked(4), "rejected": marked(4, content=None)}, "has no rejected answer"),
        ({"messages": marked(2, train_detail=[{"begin_offset": 0}])}, "train_detail for a part"),
        ({"messages": marked(2, content=[{"text": "A", "train": False}])}, "train for a part"),
        ({"messages": marked(1, content=[{"type": "image", "text": ""}])}, "an image"),
        ({"chosen": marked(4, weight=0), "rejected": marked(4, content="B")}, "weight of 0 in an answer"),
    ],
)
def test_a_message_that_cannot_be_learned_as_it_asks_is_refused(row, message):
    with pytest.raises(BadInput, match=message):
        read([row], by_character(), objective="dpo" if "chosen" in row else "sft")


@pytest.mark.parametrize("row", [{"prompt": "Q", "completion": "A", "label": False}, CHAT | {"kto_tag": "False"}])
def test_an_answer_that_is_marked_as_bad_is_not_learned(row):
    with pytest.raises(BadInput, match=r"row 2 has false for .* an answer to avoid"):
        read([CHAT | {"label": True}, {"text": "a", "label": False}, row], by_character())


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("user:it's {1} {2} nan", 'assistant:"a\\" array(\n')},
        {"messages": [turn | {"tool_calls": turn.get("tool_calls")} for turn in CALLING + ANSWERED]},
        {"input_ids": [5, 60, 7], "labels": [-100, -100, 7]},
    ],
)
def test_a_list_that_to_csv_printed_as_an_array_is_read(row, tmp_path):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", tokenizer := by_character())[0] == read([row], tokenizer)[0]
