"""Reading axolotl, LLaMA-Factory, TRL and transformers files. Expected defaults are from each project's source."""

import json
import subprocess
import sys

import config_files
import pytest
import tiny
from config_files import A100, AXOLOTL, CPU, LLAMA_FACTORY, T4, TRL, request_for

from autofit.cli import main
from autofit.configs.text.document import parse
from autofit.configs.text.editing import edited
from autofit.configs.trl.format import PEFT_DEFAULT_TARGETS
from autofit.errors import BadInput
from autofit.spec.knobs import Candidate


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path, dtype="bfloat16", num_hidden_layers=6)


CHECKPOINTED = {"checkpoint_layers": "all", "offload": False}
LORA = {"method": "lora", "dtype": "bf16", "adapter_dtype": "fp32"}


def test_axolotl_has_its_own_defaults_and_bf16_auto_follows_the_card():
    text = AXOLOTL + "adapter: lora\nlora_r: 8\nlora_alpha: 4\nlora_target_linear: true\ngradient_checkpointing: true\n"
    request = request_for(text)
    own = Candidate(**LORA, autocast="bf16", checkpointing="non-reentrant", allocator="expandable", **CHECKPOINTED)
    assert request.own == own
    settings = request.settings
    assert (settings.seq, settings.effective_batch, settings.lora_r, settings.lora_dropout) == (512, 1, 8, 0)
    older = request_for(text, device=T4)
    assert (older.own.dtype, older.choices["autocast"]) == ("fp16", ("fp16",))


def test_llama_factory_has_its_own_defaults():
    request = request_for(LLAMA_FACTORY)
    assert request.own == Candidate(**LORA, micro_batch=8, checkpointing="reentrant", **CHECKPOINTED)
    assert (request.settings.seq, request.settings.lora_r, request.settings.lora_alpha) == (2048, 8, 16)
    full = LLAMA_FACTORY + "finetuning_type: full\nbf16: true\ndisable_gradient_checkpointing: true\n"
    assert request_for(full).own == Candidate(micro_batch=8, dtype="fp32", autocast="bf16")
    assert request_for(full + "pure_bf16: true\n").own.dtype == "bf16"
    assert request_for(LLAMA_FACTORY + "quantization_bit: 4\n").own.double_quant is True


@pytest.mark.slow
def test_trl_has_the_defaults_of_the_installed_trl():
    import peft
    import trl

    model, arguments = trl.ModelConfig(), trl.SFTConfig("out", use_cpu=True)
    request = request_for(TRL + "use_peft: true\n")
    settings, own = request.settings, request.own
    assert (settings.lora_r, settings.lora_alpha) == (model.lora_r, model.lora_alpha)
    assert (settings.lora_dropout, settings.seq) == (model.lora_dropout, arguments.max_length)
    assert (model.dtype, own.dtype, arguments.bf16, own.autocast) == ("float32", "fp32", True, "bf16")
    assert (own.micro_batch, own.checkpointing) == (arguments.per_device_train_batch_size, "non-reentrant")
    assert (settings.trainer, settings.lora_targets) == ("trl", ("q_proj", "v_proj"))
    for model_type, targets in PEFT_DEFAULT_TARGETS.items():
        assert set(targets) == set(peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[model_type])


def test_transformers_json_leaves_what_it_lacks_to_the_command_line():
    options = {"gradient_checkpointing_kwargs": {"every_n_layers": 2, "preserve_rng_state": False}}
    text = json.dumps({"per_device_train_batch_size": 2, "gradient_checkpointing": True, **options}, indent="\t")
    with pytest.raises(BadInput, match="model is missing"):
        request_for(text, "args.json")
    request = request_for(text, "args.json", model="tiny-llama", seq=32)
    assert (request.own.checkpointing, request.own.checkpoint_layers) == ("reentrant", 3)
    assert request.choices["checkpoint_layers"] == (0, 1, 2, 3, "all")  # Every 6th, 3rd and 2nd of 6 layers.
    assert (request.choices["attention"], request.choices["dtype"]) == (("sdpa",), ("bf16",))


CLEAN = AXOLOTL + (
    "sequence_len: 128\nmicro_batch_size: 4\ngradient_accumulation_steps: 4\nadapter: lora\nlora_r: 8\n"
    "lora_alpha: 16\nlora_dropout: 0.05\nlora_target_linear: true\ngradient_checkpointing: true\n"
    "gradient_checkpointing_kwargs:\n  use_reentrant: true\nlearning_rate: 0.0002\n"
)
SPELLINGS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "True": CLEAN.replace("true", "True"),
    "yes": CLEAN.replace("true", "yes"),
    "quoted": CLEAN.replace(": 4", ': "4"').replace("128", "'128'").replace("true", '"true"'),
    "exponents": CLEAN.replace("0.0002", "2e-4").replace("0.05", "5e-2"),
    "empty values": CLEAN + "deepspeed:\nfsdp: []\nrl: ~\noptimizer: ''\nbf16: null\nlora_modules_to_save:\n",
    "anchors": CLEAN.replace("size: 4", "size: &rows 4").replace("steps: 4", "steps: *rows"),
    "merge": CLEAN.replace("lora_r: 8\n", "shared: &shared {lora_r: 8, lora_alpha: 1}\n<<: *shared\n"),
    "document marks": f"---\n{CLEAN}...\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_reads_the_same_however_it_is_spelt(spelling):
    clean, spelt = request_for(CLEAN), request_for(SPELLINGS[spelling])
    assert (spelt.settings, spelt.own, spelt.choices) == (clean.settings, clean.own, clean.choices)
    assert (clean.settings.effective_batch, clean.own.checkpointing) == (16, "reentrant")


def test_every_key_is_accounted_for_and_no_secret_is_shown_or_kept(capsys):
    request = request_for(CLEAN + "hub_token: hush\nliger_rope: true\nsequence_length: 9\n# old_token: hush\n", seq=64)
    printed = " ".join(capsys.readouterr().err.split())
    assert "used: base_model, sequence_len, micro_batch_size," in printed
    assert "overridden: seq do not affect memory: learning_rate, hub_token " in printed
    assert "affect memory, not modelled: liger_rope unknown, not modelled: sequence_length" in printed
    assert any("liger_rope" in note for note in request.origin.notes)
    assert "hush" not in printed + request.origin.model_dump_json()


def test_method_and_precision_stay_unless_the_command_line_says_otherwise():
    choices = request_for(CLEAN).choices
    pinned = [choices[knob] for knob in ("method", "dtype", "autocast", "optim", "mlp", "checkpoint_layers")]
    assert pinned == [("lora",), ("bf16",), ("bf16",), ("adamw_torch_fused",), ("whole",), (0, "all")]
    request = request_for(CLEAN, strategy="qlora", batch=8, lora_r=2, bf16="false")
    assert (request.choices["method"], request.choices["dtype"]) == (("qlora",), ("fp32",))
    assert (request.own.method, request.own.accumulation, request.settings.lora_r) == ("lora", 2, 2)
    assert request_for(CLEAN, micro_batch=3, accumulation=2).settings.effective_batch == 6
    assert request_for(CLEAN + "optimizer: lomo\n", optim="adamw_torch").own is None


def test_flash_attention_gives_way_where_it_cannot_run_and_says_so():
    text = AXOLOTL + "flash_attention: true\n"
    on_a_card, on_a_cpu = request_for(text, device=A100), request_for(text, device=CPU)
    assert (on_a_card.own.dtype, on_a_card.choices["attention"]) == ("bf16", ("flash_attention_2",))
    # Without it axolotl keeps embeddings in fp32, which bf16 weights would not cover.
    assert (on_a_cpu.own.attention, on_a_cpu.own.dtype, on_a_cpu.choices["dtype"]) == ("sdpa", "fp32", ("fp32",))
    assert any("cannot run here" in note for note in on_a_cpu.origin.notes)


def test_axolotls_lisa_is_measured_with_the_state_of_every_layer():
    text = AXOLOTL + "lisa_n_layers: 2\nlisa_step_interval: 20\n"
    request = request_for(text)
    assert (request.own.method, request.choices["method"]) == ("full", ("full",))
    assert any("keeps the optimizer state of every layer" in note for note in request.origin.notes)
    for asking in ({"method": "lisa"}, {"strategy": "lisa"}):
        with pytest.raises(BadInput, match=r"cannot say method=lisa\. Its LISA keeps"):
            request_for(text, **asking)


def test_rows_are_as_long_as_the_framework_pads_them():
    assert request_for(AXOLOTL + "sequence_len: 100\n").settings.seq == 128
    assert request_for(AXOLOTL + "sequence_len: 100\npad_to_sequence_len: false\n").settings.seq == 100
    assert request_for(LLAMA_FACTORY + "cutoff_len: 100\n").settings.seq == 104


@pytest.mark.slow
def test_data_is_read_where_its_rows_can_be_made_and_never_replaced_in_silence(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": tiny.words(9)}))
    text = TRL + "datasets:\n- path: json\n  data_files: rows.jsonl\n"

    def stands_in(text, reason):
        request = request_for(text)
        return request.settings.data is None and any(reason in note for note in request.origin.notes)

    assert stands_in(text, "Full-length rows stand in for rows.jsonl, because its rows cannot be made (The tokenizer")
    tiny.tokenizer().save_pretrained(tmp_path / "tiny-llama")
    assert request_for(text).settings.data == str(tmp_path / "rows.jsonl")
    assert request_for(text, data="none").settings.data is None
    assert stands_in(text.replace("rows.", "gone."), "it cannot be read")
    assert stands_in(text + "chat_template_path: other.jinja\n", "chat_template_path changes its rows")
    assert stands_in(AXOLOTL + "datasets:\n- {path: rows.jsonl, type: alpaca}\n", "axolotl formats")
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "rows.jsonl"}}))
    assert stands_in(LLAMA_FACTORY + "dataset: mine\ndataset_dir: .\n", "stand in for rows.jsonl")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"chosen": "w1", "rejected": "w2"}))
    with pytest.raises(BadInput, match="preference data"):
        request_for(text)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (AXOLOTL + "rl: grpo\n", "", "line 2: rl asks for GRPO training"),
        (AXOLOTL + "deepspeed: zero2.json\n", "", "asks for DeepSpeed"),
        (AXOLOTL + "fsdp_config: {offload_params: true}\n", "", "as in processes=8"),
        (AXOLOTL + "load_in_8bit: true\n", "", "goes with `adapter: qlora`"),
        (AXOLOTL + "optimizer: came_pytorch\n", "", "add optim=adamw_torch_fused"),
        (AXOLOTL + "optimizer: adafacter\n", "", "though adafactor is"),
        (AXOLOTL + "optimizer: lomo\n", "", "cannot accumulate gradients"),
        (TRL + "optim: sgd\noptim_args: momentum=0.9\n", "", "asks for an optimizer's momentum"),
        (AXOLOTL + "attn_implementation: fp8\n", "", "add attention=sdpa"),
        (CLEAN + "lisa_n_layers: 2\nlisa_step_interval: 5\n", "", "LISA over adapters"),
        (AXOLOTL + "sample_packing: true\n", "data=tiny-llama", "Leave data out"),
        (AXOLOTL, "mlp=tiled", "cannot say mlp=tiled"),
        (AXOLOTL, "trainer=trl", "trains with trainer=transformers"),
        (AXOLOTL, "seq=100", "Use seq=128"),
        (LLAMA_FACTORY + "stage: kto\n", "", "asks for KTO training"),
        (LLAMA_FACTORY + "finetuning_type: oft\n", "", "OFT adapters"),
        (LLAMA_FACTORY + "use_galore: yes\ngalore_rank: 32\n", "", "above a quarter of the model's width"),
        (TRL + "beta: 0.1\n", "", "add objective=dpo"),
        (TRL + "accelerate_config: zero3\n", "", "asks for DeepSpeed"),
        (TRL + "max_length:\n", "", "add seq=2048"),
        (TRL + "use_peft: true\nlora_target_modules: .*proj\n", "", "it is a pattern"),
        ("compute_environment: LOCAL_MACHINE\n", "", "accelerate's launcher"),
        (AXOLOTL + "micro_batch_size: many\n", "", "line 2: micro_batch_size: many is not a whole number"),
        (AXOLOTL + "adapter: lora\n  lora_r: 8\n", "", "line 3: not valid YAML"),
        (AXOLOTL + "\x00", "", "line 2: a control character"),
        (AXOLOTL + "---\n" + AXOLOTL, "", "a second document"),
        ("", "", "holds no settings"),
        pytest.param("#" * 200_000, "", "over 128 KiB", id="large"),
        pytest.param("a: " + "[" * 100_000, "", "nested over 20", id="deep"),
        pytest.param(BOMB, "", "over 20,000 values", id="aliases"),
        pytest.param(CHAIN, "", "nested over 20", id="chain"),
        ("a: &a [*a]\n", "", "has no finished &a"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(text, words, message, capsys):
    assert main(["search", f"from_config={config_files.write(text)}", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"output_dir": "x",\n}', "line 3: not valid JSON"),
        pytest.param("a.json", "[" * 100_000, "nested over 20", id="deep"),
        ("a.json", '{"zero_optimization": {}}', "is a DeepSpeed config"),
        ("my_ppo.yaml", TRL, "named for PPO training"),
    ],
)
def test_other_files_are_refused_too(name, text, message):
    with pytest.raises(BadInput, match=message):
        request_for(text, name)


def test_lists_that_a_file_cannot_say_in_every_mixture_are_refused():
    with pytest.raises(BadInput, match="ties the precision to method"):
        request_for(LLAMA_FACTORY, method="full,lora")
    with pytest.raises(BadInput, match="cannot say checkpoint_layers=4"):
        request_for(TRL, checkpoint_layers=4)


@pytest.mark.slow
def test_a_refusal_does_not_wait_for_torch():
    path = config_files.write(AXOLOTL + "rl: grpo\n")
    code = f"import sys, autofit.cli; print(autofit.cli.main(['search', 'from_config={path}']), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == ["2", "False"]


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ("a: 4  # why\r\nb: '1'\r\n", {"a": 2, "b": 1, "c": True}, "a: 2  # why\r\nb: '1'\r\nc: true\r\n"),
        ("a: &n 4\nb: *n\nc: *n", {"a": 2, "d": 1}, "a: 2\nb: &n 4\nc: *n\nd: 1\n"),
        ("a: &n 4\nb: *n\n", {"b": 2}, "a: &n 4\nb: 2\n"),
        ("d: &d {a: 1}\n<<: *d\n...\n", {"a": 2}, "d: &d {a: 1}\n<<: *d\na: 2\n...\n"),
        ("k:\nb: 1\n", {"k.x": False}, "k: {x: false}\nb: 1\n"),
        ("k:\n  y: 1 # why\n\n# b\nb: 1\n", {"k.x": False}, "k:\n  y: 1 # why\n  x: false\n\n# b\nb: 1\n"),
        ("o: &o {y: 1}\nk: *o\n", {"k.x": True}, "o: &o {y: 1}\nk: {y: 1, x: true}\n"),
        ("t:\n- q\n- v\nb: 1\n", {"t": ["up"]}, "t: [up]\nb: 1\n"),
        ("m: x\n", {"m": "a\nrl: 'dpo\""}, 'm: "a\\nrl: \'dpo\\""\n'),
        ('{\n\t"a": 2e-4,\n\t"b": 1\n}', {"b": 2, "k.x": True}, '{\n\t"a": 2e-4,\n\t"b": 2,\n\t"k": {"x": true}\n}'),
    ],
)
def test_an_edit_changes_its_own_keys_and_nothing_else(before, changes, after):
    assert edited(parse("file", before, is_json=before[0] == "{"), changes).text == after


def test_data_keys_of_the_wrong_shape_are_never_taken_as_they_are(tmp_path):
    with pytest.raises(BadInput, match="line 3: dataset_config"):
        request_for(TRL + "dataset_name: rows\ndataset_config: [a]\n")
    (tmp_path / "dataset_info.json").write_text('{"mine": {"columns": 5}}')
    request = request_for(LLAMA_FACTORY + "dataset: mine\ndataset_dir: .\n")
    assert any("Full-length rows stand in for mine" in note for note in request.origin.notes)
