"""Stand-ins, FSDP, overrides and adapters in configs, in and out. Expected keys are from each project's source."""

import dataclasses
import functools
import re

import config_files
import pytest
import tiny
import yaml
from config_files import A100, AXOLOTL, CPU, LLAMA_FACTORY, T4, TRL, notes_of, request_for

from autofit.api.requests import request_from
from autofit.configs.common import frozen
from autofit.configs.format import Context
from autofit.configs.formats import FORMATS, read_config
from autofit.configs.text.document import parse
from autofit.errors import BadInput
from autofit.spec.settings import resolve_workload

LORA = AXOLOTL + "adapter: lora\nlora_r: 8\nlora_alpha: 16\nlora_target_modules: [q_proj]\n"
QLORA = LORA.replace("adapter: lora", "adapter: qlora\nload_in_4bit: true")
CUT = "plugins:\n  - axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin\n"
LIGER = "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_fused_linear_cross_entropy: true\n"
FSDP = "fsdp_version: 2\nfsdp_config:\n  reshard_after_forward: true\n  activation_checkpointing: true\n"
SYNC = "accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}}\n"
NO_FLASH = dataclasses.replace(A100, packages=frozenset())


@pytest.fixture(autouse=True)
def in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path, dtype="bfloat16", num_hidden_layers=8)
    tiny.folder(tmp_path, "mixtral", dtype="bfloat16", num_hidden_layers=8)


@pytest.fixture
def export(capsys):
    return functools.partial(config_files.export, capsys)


def on_experts(text):
    return text.replace("tiny-llama", "tiny-mixtral")


@pytest.mark.parametrize(
    ("keys", "device", "knob", "value", "named"),
    [
        ("xformers_attention: true\n", A100, "attention", "flash_attention_2", "xformers"),
        ("attn_implementation: kernels-community/vllm-flash-attn3\n", NO_FLASH, "attention", "sdpa", "vllm-flash"),
        ("flash_attention: true\n", NO_FLASH, "attention", "sdpa", "flash attention"),
        ("optimizer: adamw_torch_4bit\n", A100, "optim", "adamw_bnb_8bit", "adamw_torch_4bit"),
        (CUT, A100, "loss", "chunked", "Cut Cross-Entropy"),
        (LIGER + "liger_rope: true\n", A100, "loss", "chunked", "Liger's rope"),
    ],
)
@pytest.mark.parametrize("start", [AXOLOTL, LORA], ids=["full", "lora"])
def test_a_stand_in_is_named_and_the_export_keeps_the_files_own_key(start, keys, device, knob, value, named, export):
    request = request_for(start + keys, device=device)
    assert (getattr(request.own, knob), request.choices[knob]) == (value, (value,))
    assert named in notes_of(request) and f"{knob}={value} stands in" in notes_of(request)
    assert export(request)[0] == start + keys


@pytest.mark.parametrize(
    ("keys", "given", "written"),
    [
        ("xformers_attention: true\n", {"attention": "sdpa"}, {"xformers_attention": False, "sdp_attention": True}),
        ("optimizer: adamw_torch_8bit\n", {"optim": "paged_adamw_8bit"}, {"optimizer": "paged_adamw_8bit"}),
        (CUT, {"loss": "standard"}, {"cut_cross_entropy": False}),
    ],
)
def test_another_value_that_the_user_named_is_no_stand_in(keys, given, written, export):
    assert yaml.safe_load(export(request_for(LORA + keys, **given))[0]) == yaml.safe_load(LORA + keys) | written


@pytest.mark.parametrize(("start", "given"), [(LORA, {}), (QLORA + FSDP, {"processes": 2})])
def test_a_search_that_names_every_predicted_knob_keeps_the_stand_ins(start, given, export):
    text = start + CUT + "sample_packing: true\noptimizer: adamw_torch_8bit\n"
    first = request_for(text, **given)
    knobs = ("method", "dtype", "autocast", "optim", "attention", "loss", "allocator", "parallel")
    again = request_for(text, **given, **{knob: getattr(first.own, knob) for knob in knobs})
    assert again.own == first.own and again.settings.packs_without_mask and export(again)[0] == text


@pytest.mark.parametrize("name", ["adafactor", "lion_8bit"])
def test_an_optimizer_of_trainers_is_measured_as_it_is(name, export):
    text = LORA + f"optimizer: {name}\n"
    request = request_for(text)
    assert (request.own.optim, request.choices["optim"]) == (name, (name,))
    assert "optim" not in request.origin.stand_ins and export(request)[0] == text
    assert export(request_for(LORA, optim=name))[0] == text


def test_a_stand_in_lapses_when_the_file_no_longer_has_its_key(export):
    request = request_for(LORA + "optimizer: adamw_torch_8bit\n")
    config_files.write(LORA + "optimizer: adamw_torch\n")
    assert export(request)[0] == LORA + "optimizer: adamw_bnb_8bit\n"


def test_a_winner_with_the_low_memory_loss_exports_as_ligers_where_that_is_applied(export, tmp_path):
    request = request_for(LORA)
    assert request.choices["loss"] == ("standard", "chunked") and export(request, loss="chunked")[0] == LORA + LIGER
    assert yaml.safe_load(export(request_for(LLAMA_FACTORY), loss="chunked")[0])["enable_liger_kernel"] is True
    for text in (LORA + "use_dft: true\n", LORA + "chunked_cross_entropy: true\n"):
        assert request_for(text).choices["loss"] == ("standard",)
    assert request_for(LORA, device=CPU).choices["loss"] == ("standard",)
    tiny.folder(tmp_path, "gpt_neox", dtype="bfloat16")
    for text in (LORA + LIGER, LLAMA_FACTORY + "enable_liger_kernel: true\n"):
        other = request_for(text, model="tiny-gpt_neox")
        assert other.choices["loss"] == ("standard",) and "may pass over Liger" in notes_of(other)
    _, target = config_files.narrowed(config_files.run_of(other, loss="chunked"), "llama-factory")
    assert target.choices["loss"] == ("standard",)


def test_expandable_segments_are_measured_where_the_launcher_turns_them_on():
    cases = [(LORA, {}), (LORA, {"device": CPU}), (LLAMA_FACTORY, {}), (LLAMA_FACTORY, {"processes": 2}), (TRL, {})]
    found = [request_for(text, **given).choices["allocator"] for text, given in cases]
    assert found == [("expandable",), ("default",), ("default",), ("expandable",), ("default",)]


def test_packed_rows_have_no_mask_only_where_axolotls_kernel_serves_them(tmp_path, export):
    def needs_mask(keys="", has_flash=True, **given):
        request = request_from({"from_config": config_files.write(text + keys), **given})
        return resolve_workload(request.settings).needs_mask(2, has_flash)

    text = LORA + "sample_packing: true\n"
    tiny.folder(tmp_path, "mistral", sliding_window=16)
    assert (
        not needs_mask() and request_for(text).own.attention == "sdpa-repeat" and export(request_for(text))[0] == text
    )
    assert needs_mask(method="full") and request_for(AXOLOTL + "sample_packing: true\n").own.attention == "sdpa"
    assert all(
        map(needs_mask, ["sdpa_varlen: false\n", "bf16: false\n", "val_set_size: 0.1\neval_sample_packing: no\n"])
    )
    assert needs_mask(device="cpu") and needs_mask(model="tiny-mistral") and needs_mask(attention="eager")
    assert needs_mask(has_flash=False) and request_for(text, device=T4).own.attention == "sdpa-repeat"
    assert request_for(text + "flash_attention: true\n", device=T4).own.attention == "sdpa"


@pytest.mark.parametrize(
    "keys", ["sequence_parallel_degree: N", "context_parallel: {size: N}", "parallelism_config: {tp_size: N}"]
)
def test_a_degree_of_one_is_off(keys):
    assert request_for(f"{LORA}dp_shard_size: 1\n{keys.replace('N', '1')}").own == request_for(LORA).own
    with pytest.raises(BadInput, match=f"{keys.partition(':')[0]} asks for a model that is split over devices"):
        request_for(LORA + keys.replace("N", "2"))


@pytest.mark.parametrize(
    ("start", "keys", "word", "written"),
    [
        (LORA, "deepspeed: zero3.json\n", "processes=1", {"deepspeed": None}),
        (LORA, "tensor_parallel_size: 2\n", "processes=1", {"tensor_parallel_size": 1}),
        (LORA, "fp8: true\n", "autocast=bf16", {"fp8": False}),
        (LORA, "lora_rank_pattern: {q_proj: 4}\n", "lora_r=16", {"lora_rank_pattern": None, "lora_r": 16}),
        (LORA, "lora_model_dir: saved\n", "method=lora", {"lora_model_dir": None}),
        (AXOLOTL, "qat:\n  weight_dtype: int4\n", "method=full", {"qat": None}),
        (LLAMA_FACTORY, "use_galore: true\ngalore_rank: 32\n", "optim=adamw_torch_fused", {"use_galore": False}),
        (LLAMA_FACTORY, "finetuning_type: oft\n", "method=lora", {"finetuning_type": "lora"}),
        (LLAMA_FACTORY, "quantization_bit: 3\n", "method=qlora", {"quantization_bit": 4}),
        (TRL, "accelerate_config: zero3\n", "processes=1", {"accelerate_config": None}),
    ],
)
def test_the_key_that_a_refusal_offers_lifts_it_and_the_export_turns_the_files_off(start, keys, word, written, export):
    with pytest.raises(BadInput, match=f"add {word}"):
        request_for(start + keys)
    request = request_for(start + keys, **dict([word.split("=")]))
    assert request.own is None  # The file as it stands cannot be measured.
    assert written.items() <= yaml.safe_load(export(request)[0]).items()


def test_fsdp_is_measured_with_what_can_be_sharded_and_stays_in_the_export(export):
    text = AXOLOTL + "flash_attention: true\noptimizer: adamw_torch_8bit\n" + CUT + FSDP
    request = request_for(text, processes=4)
    own = request.own
    assert (own.parallel, own.checkpointing, request.settings.effective_batch) == ("fsdp", "non-reentrant", 4)
    assert (own.dtype, own.optim, own.loss) == ("fp32", "adamw_torch_fused", "standard")
    assert export(request)[0] == text + SYNC
    reentrant = yaml.safe_load(export(request, checkpointing="reentrant")[0])
    assert reentrant["gradient_checkpointing"] and not reentrant["fsdp_config"]["activation_checkpointing"]
    # Without sync_each_batch the file holds whole gradients, which no trial does.
    accumulating = text + "gradient_accumulation_steps: 2\n"
    assert request_for(accumulating, processes=4).own is None and request_for(accumulating + SYNC, processes=4).own
    assert request_for(text + "dp_shard_size: 8\n").settings.processes == 8


def test_ddp_stands_in_for_sharded_qlora_and_otherwise_replaces_fsdp_when_named(export):
    request = request_for(QLORA + FSDP, processes=2)
    assert request.choices["parallel"] == ("ddp",) and export(request)[0] == QLORA + FSDP
    for given in ({"processes": 2, "parallel": "ddp"}, {"processes": 1}):
        written = yaml.safe_load(export(request_for(LORA + FSDP, **given))[0])
        assert (written["fsdp_config"], written["gradient_checkpointing"]) == (None, True)


@pytest.mark.parametrize(
    ("text", "written"),
    [
        (LORA + FSDP.replace("forward: true", "forward: false"), "reshard_after_forward: true"),
        (TRL + "fsdp: shard_grad_op auto_wrap\n", "fsdp: [full_shard, auto_wrap]"),
        (LORA + FSDP + "dp_replicate_size: 2\n", "dp_replicate_size: 1"),
    ],
)
def test_fsdp_that_shards_less_than_the_trials_is_refused_until_full_sharding_is_named(text, written, export):
    with pytest.raises(BadInput, match="add parallel=fsdp"):
        request_for(text, processes=4)
    assert written in export(request_for(text, processes=4, parallel="fsdp"))[0]


@pytest.mark.parametrize(
    ("start", "keys"),
    [
        (LORA, {"load_in_8bit": True, "peft_use_dora": True}),
        (LLAMA_FACTORY, {"quantization_bit": 8, "use_dora": True}),
        (TRL + "use_peft: true\n", {"load_in_8bit": True, "use_dora": True}),
    ],
)
def test_dora_and_8_bit_weights_are_read_and_written(start, keys, export):
    request = request_for(start + yaml.safe_dump(keys))
    assert (request.own.method, request.own.double_quant) == ("qlora", False)
    assert request.settings.load_in_8bit and request.settings.use_dora
    written = yaml.safe_load(export(request_for(start, method="qlora", load_in_8bit=True, use_dora=True))[0])
    assert keys.items() <= written.items() and not written.get("load_in_4bit")


@pytest.mark.parametrize(("name", "text"), [("axolotl", LORA), ("llama-factory", LLAMA_FACTORY)])
def test_a_checkpoint_that_is_quantized_already_makes_lora_qlora(name, text):
    saved = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": False}
    context = Context(config={"quantization_config": saved})
    parsed, _ = read_config(FORMATS[name], parse("file", text, is_json=False), context, ())
    assert (parsed.own.method, parsed.own.double_quant) == ("qlora", False)


def test_experts_are_quantized_and_adapted_as_the_framework_does(export):
    targets = "lora_target_parameters: [mlp.experts.gate_up_proj, down_proj]\n"
    text = on_experts(QLORA) + "quantize_moe_experts: true\n" + targets
    request = request_for(text)
    assert request.settings.lora_targets == ("q_proj", "mlp.experts.gate_up_proj", "experts.down_proj")
    assert request.settings.quantize_experts and not request.own.upcast and export(request)[0] == text
    refusal = export(request, "to=llama-factory", status=2)[1]
    assert "quantize_experts=false" in refusal.partition("search again")[2]
    assert "lora_targets=q_proj " in refusal.partition("search again")[2]

    linear = on_experts(QLORA) + "lora_target_linear: true\n"
    plain = request_for(linear)
    assert (plain.settings.quantize_experts, plain.settings.adapts_experts, plain.own.upcast) == (False, False, True)
    with pytest.raises(BadInput, match="Use lora_targets=q_proj,k_proj,v_proj,o_proj"):  # axolotl refuses the pair.
        request_for(linear, quantize_experts=True)
    assert "quantize_moe_experts: true" in export(request_for(on_experts(QLORA), quantize_experts=True))[0]
    with pytest.raises(BadInput, match="Use quantize_experts=false"):
        request_for(on_experts(LLAMA_FACTORY), method="qlora", quantize_experts=True)


def test_a_pattern_of_modules_is_measured_as_the_names_that_it_ends_in(export):
    text = LORA.replace("[q_proj]", r"'model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'")
    request = request_for(text)
    assert request.settings.lora_targets == ("up_proj", "q_proj") and export(request)[0] == text


NAMES = ["model.embed_tokens.weight", "lm_head.weight"]
NAMES += [f"model.layers.{n}.{part}.weight" for n in range(8) for part in ("mlp.up_proj", "self_attn.q_proj")]


def matched(patterns):
    return [name for name in NAMES if any(re.search(pattern, name) for pattern in patterns)]


@pytest.mark.parametrize(
    ("text", "trained"),
    [
        # axolotl matches from the start, so that `mlp` is nothing, and a range of rows holds the whole state.
        (AXOLOTL + "unfrozen_parameters: ['^lm_head.weight$[:9]', mlp, 'model.layers.[67].mlp.*']\n", [1, 14, 16]),
        (LLAMA_FACTORY + "finetuning_type: freeze\n", [14, 15, 16, 17]),
        (
            LLAMA_FACTORY + "finetuning_type: freeze\nfreeze_trainable_layers: -1\nfreeze_extra_modules: lm_head\n",
            [1, 2, 3],
        ),
    ],
)
def test_a_partly_frozen_model_trains_what_the_framework_would(text, trained, export):
    request = request_for(text)
    assert matched(request.settings.unfrozen_parameters) == [NAMES[index] for index in trained]
    assert export(request)[0].startswith(text)


def test_an_export_takes_out_the_key_with_which_axolotl_would_train_nothing(export):
    request = request_for(LORA + "unfrozen_parameters: ['^lm_head.*']\n")
    assert request.own.method == "lora" and "axolotl would train nothing" in notes_of(request)
    assert yaml.safe_load(export(request)[0])["unfrozen_parameters"] is None


def test_a_file_is_searched_with_cudnns_attention_where_its_framework_would_use_that():
    h100 = dataclasses.replace(config_files.A100, has_cudnn_attention=True)
    request = request_for(LORA, device=h100)
    assert request.choices["cudnn_attention"] == request.named["cudnn_attention"] == (True,)
    assert "cudnn_attention" not in request_for(LORA).choices
    assert "cudnn_attention" not in request_for(LORA + "flash_attention: true\n", device=h100).named


def test_llama_pro_trains_every_nth_layer():
    text = LLAMA_FACTORY + "finetuning_type: freeze\nuse_llama_pro: true\nfreeze_trainable_layers: 2\n"
    assert matched(request_for(text).settings.unfrozen_parameters) == NAMES[8:10] + NAMES[16:]  # Layers 3 and 7.
    with pytest.raises(BadInput, match="must divide the model's 8 layers"):
        request_for(text.replace("layers: 2", "layers: 3"))


@pytest.mark.parametrize(
    ("text", "knobs", "named"),
    [
        (LORA + "peft:\n  loftq_config: {loftq_bits: 4}\n", {"method": "lora"}, "LoftQ only sets"),
        (AXOLOTL + "float16: true\nbf16: false\nflash_attention: true\n", {"dtype": "bf16"}, "autocast=bf16 stands in"),
        (LLAMA_FACTORY + "finetuning_type: full\nuse_badam: true\n", {"optim": "adamw_torch_fused"}, "run badam"),
    ],
)
def test_a_bound_is_measured_for_what_autofit_does_not_run_and_the_export_keeps_it(text, knobs, named, export):
    request = request_for(text)
    assert knobs.items() <= request.own.knobs().items() and named in notes_of(request)
    assert yaml.safe_load(text).items() <= yaml.safe_load(export(request)[0]).items()


def test_what_has_no_such_bound_stays_refused():
    for text in (LORA + "unfrozen_parameters: ['.+lm_head']\n", LORA + "float16: true\nbf16: false\n"):
        with pytest.raises(BadInput, match=r"add (method|autocast)="):
            request_for(text)


def test_layerwise_galore_keeps_its_split():
    text = LLAMA_FACTORY + "finetuning_type: full\nuse_galore: true\n"
    assert request_for(text).choices["micro_batch"] == (1, 2, 4, 8)
    assert request_for(text + "galore_layerwise: true\n").choices["micro_batch"] == (8,)


V1 = "model: tiny-llama\ntrain_dataset: rows.yaml\nmicro_batch_size: 2\nglobal_batch_size: 8\n"
V1_FSDP = "dist_config:\n  name: fsdp2\n"


def test_the_v1_trainer_mixes_precisions_only_when_it_shards_and_its_batch_is_global(export):
    alone, sharded = request_for(V1 + V1_FSDP), request_for(V1 + V1_FSDP, processes=2)
    assert (alone.own.dtype, alone.own.autocast, alone.own.accumulation) == ("fp32", "none", 4)
    assert (sharded.own.parallel, sharded.own.autocast, sharded.own.accumulation) == ("ddp", "bf16", 2)
    assert alone.settings.effective_batch == sharded.settings.effective_batch == 8 and alone.settings.whole_logits
    assert (alone.choices["optim"], alone.choices["loss"]) == (("adamw_torch",), ("standard",))
    assert alone.choices["checkpointing"] == ("none", "non-reentrant")
    tuned = V1.replace("size: 2", "size: 4") + V1_FSDP + "enable_activation_checkpointing: false\n"
    assert export(sharded, micro_batch=4, checkpointing="none")[0] == tuned  # It refuses keys that it does not know.


def test_the_v1_trainers_adapters_are_read_and_written(export):
    own = request_for(V1 + "peft_config: {name: lora}\nquant_config: {name: bnb}\n")
    assert (own.own.method, own.own.double_quant, own.settings.lora_r) == ("qlora", True, 8)
    assert (own.settings.lora_alpha, own.settings.lora_dropout) == (16, 0.05)
    written = yaml.safe_load(export(request_for(V1, method="lora", lora_r=4))[0])["peft_config"]
    assert {"name": "lora", "r": 4, "lora_alpha": 32, "lora_dropout": 0}.items() <= written.items()
    frozen_layers = request_for(V1 + "peft_config: {name: freeze, freeze_trainable_layers: 1}\n")
    assert matched(frozen_layers.settings.unfrozen_parameters) == NAMES[16:]
    assert request_for(V1 + "batching_strategy: dynamic_batching\n").choices["micro_batch"] == (2,)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("dist_config: {name: fsdp2, cp_size: 2}\n", "split over devices"),
        ("""peft_config: '{"name": "lora"}'\n""", "not written as a mapping"),
        ("global_batch_size: 3\n", "no multiple of the 2 rows"),
        ("model_class: cls\n", "other than a language model"),
    ],
)
def test_what_the_v1_trainer_does_otherwise_is_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        request_for(V1 + keys)


def test_patterns_from_the_command_line_go_only_to_a_file_that_has_them(export):
    patterns = (r"layers\.7\..*proj", "^lm_head|embed.tokens")
    written = yaml.safe_load(export(request_for(AXOLOTL, unfrozen_parameters=patterns))[0])["unfrozen_parameters"]
    assert matched([*map(frozen.from_axolotl, written)]) == [*NAMES[:2], *NAMES[16:]]
    with pytest.raises(BadInput, match="Leave unfrozen_parameters out"):
        request_for(TRL, unfrozen_parameters=patterns)
