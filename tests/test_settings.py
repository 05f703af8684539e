"""Reading what people type. None of this needs torch."""

import pytest

from autofit.errors import BadInput
from autofit.spec.knobs.request import read_request
from autofit.spec.knobs.strategy import BUILT_IN, read_strategy
from autofit.spec.source import find_model


def request(**given):
    return read_request({"model": "mistral-7b", "seq": 128} | given)


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("seq", "8k", 8192),
        ("seq", 512, 512),
        ("memory", "24GiB", 25_769_803_776),
        ("memory", "24 gb", 24_000_000_000),
        ("memory", "1.5GiB", 1_610_612_736),
        ("time", "5m", 300),
        ("lora_targets", "q_proj, v_proj", ("q_proj", "v_proj")),
        ("allow_spill", "True", True),
    ],
)
def test_values_are_read_as_people_type_them(key, typed, value):
    assert getattr(request(**{key: typed}).settings, key) == value


@pytest.mark.parametrize(
    ("given", "knob", "values"),
    [
        ({"per_device_train_batch_size": "4"}, "micro_batch", (4,)),
        ({"gradient_accumulation_steps": 4, "batch": 24}, "micro_batch", (6,)),
        ({"batch": 7}, "micro_batch", (1, 7)),
        ({"checkpointing": "off"}, "checkpointing", ("none",)),
        ({"checkpointing": False}, "checkpointing", ("none",)),
        ({"dtype": ["bfloat16", "fp32"]}, "dtype", ("bf16", "fp32")),
        ({"bf16": True, "fp16": False}, "autocast", ("bf16",)),
        ({"bfloat16": "true"}, "autocast", ("bf16",)),
        ({"bf16": "false"}, "autocast", ("none",)),
        ({"optim": "paged_adamw"}, "optim", ("paged_adamw_32bit",)),
        ({"strategy": "lora", "method": "full"}, "method", ("full",)),
    ],
)
def test_knobs_take_the_names_that_users_know(given, knob, values):
    assert request(**given).choices[knob] == values


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"sqe": 1}, "Did you mean seq"),
        ({"seq": 0}, "seq=0 is not a whole number"),
        ({"seq": "1.5"}, "not a whole number"),
        ({"seq": None}, "seq is missing"),
        ({"memory": "lots"}, "memory=24GiB"),
        ({"memory": 24}, "needs a full unit"),
        ({"memory": "1GiB", "headroom": "2GiB"}, "leaves nothing"),
        ({"headroom": "100%"}, "headroom=5%"),
        ({"batch": 30, "micro_batch": 4}, "Use micro_batch=3 or 5, or batch=32"),
        ({"batch": 8, "micro_batch": 2, "accumulation": 2}, "use batch=4"),
        ({"batch": 8, "effective_batch": 4}, "the same setting"),
        ({"optim": "adamw_bnb8bit"}, "Did you mean optim=adamw_bnb_8bit"),
        ({"optim": ""}, "has no value"),
        ({"strategy": "lroa"}, "Did you mean strategy=lora"),
        ({"data": "train.jsonl"}, "data=train.jsonl does not exist"),
        ({"packing": "true"}, "Add trainer=trl"),
        ({"split": "test"}, "Add data="),
    ],
)
def test_bad_settings_name_the_cause_and_what_to_type(given, advice):
    with pytest.raises(BadInput, match=advice):
        request(**given)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_strategy_reads_the_same_however_it_was_saved(encoding, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(
        "# mine\r\nMethod: LoRA\r\n\r\ncheckpointing: [off]\r\nmicro_batch:\r\n  - '2'\r\n  - 3\r\n".encode(encoding)
    )
    choices = request(strategy=path, batch=8).choices
    assert (choices["method"], choices["checkpointing"], choices["micro_batch"]) == (("lora",), ("none",), (2,))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("method: [lora\noptim: x", "line 2: not valid YAML"),
        ("method: lora\noptmi: adamw_torch", "line 2: optmi is not a knob. Did you mean optim"),
        ("dtype: bf61", "line 1: .*Did you mean dtype=bf16"),
        ("method: lora\nmethod: full", "given twice"),
        ("dtype: {a: b}", "flat list"),
        ("dtype: &a [*a]", "flat list"),
        ("dtype:", "has no value"),
        ("", "lists no knobs"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * 70_000, "over 64 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_strategy_is_named_by_its_line(content, advice, tmp_path):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(BadInput, match=advice):
        request(strategy=tmp_path / "mine.yaml")


def test_the_built_in_strategies_differ_only_in_their_methods():
    methods = {name: read_strategy(name)["method"] for name in BUILT_IN}
    assert methods["lisa"] == ("lisa", "lisa-lora") and len(methods["auto"]) == 5
    assert all(read_strategy(name) | {"method": ()} == read_strategy("auto") | {"method": ()} for name in BUILT_IN)


@pytest.mark.parametrize(
    ("content", "advice"),
    [("{", "cannot be read as JSON"), ("[]", "one JSON object"), ("{}", "model_type"), (None, "no config.json")],
)
def test_a_broken_model_folder_is_refused(content, advice, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(BadInput, match=advice):
        find_model(str(tmp_path), None)


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(BadInput, match=r"hf auth login.*model=llama-3\.2-1b needs no download"):
        find_model("meta-llama/Llama-3.2-1B-Chat", None)
    assert find_model("meta-llama/Llama-3.2-1B", None).config["num_hidden_layers"] == 16
