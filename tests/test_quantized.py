"""Quantized weights: fused experts, 8 bits, and checkpoints that come quantized."""

import json

import bitsandbytes.functional as bnb
import cloudpickle
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from tiny import LORA, QLORA

import autofit
from autofit.errors import BadInput
from autofit.models.experts import fused_experts

IDS = torch.arange(7, 39).view(2, 16)


def saved(tmp_path, model_type="llama", **changes):
    tiny.model(model_type, **changes).save_pretrained(tmp_path / model_type)
    return tmp_path / model_type


def rounded_to_nf4(model):
    """Every matrix inside the layers but the router's."""
    for name, weight in model.named_parameters():
        is_router = name.endswith(("gate.weight", "router.weight"))
        if ".layers." in name and weight.dim() > 1 and not (is_router or "bias" in name):
            weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data, quant_type="nf4"))
    return model


def with_random_adapters(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.05)
    return model


def gradients(model):
    model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_4bit_experts_give_the_gradient_of_stock_peft_on_the_rounded_weights(tmp_path, checkpoints):
    folder = saved(tmp_path, "mixtral")
    model = with_random_adapters(tiny.builder(folder, QLORA)[0].model("real"))
    model.save_pretrained(tmp_path / "adapter")
    base = rounded_to_nf4(transformers.AutoModelForCausalLM.from_pretrained(folder))
    stock = gradients(peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True))
    assert any("experts" in name for name in stock)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):  # An adapter that stayed on its experts would count twice.
        model.zero_grad()
        torch.testing.assert_close(gradients(model), stock, atol=1e-5, rtol=1e-3)
        assert [weight.dtype for weight in fused_experts(model).values()] == [torch.uint8] * 6
    torch.testing.assert_close(
        cloudpickle.loads(cloudpickle.dumps(model.base_model.model.model))(IDS)[0], model.model.model(IDS)[0]
    )


@pytest.mark.parametrize("given", [{"lora_dropout": 0.05}, {"use_dora": True}, {"adapts_experts": False}])
def test_where_experts_get_no_adapters_the_shared_expert_beside_them_does(tmp_path, given):
    builder, notes = tiny.builder(tiny.folder(tmp_path, "qwen2_moe"), QLORA, **given)
    adapted = {name.split(".layers.")[1][2:].split(".lora_")[0] for name in gradients(builder.model("random"))}
    shared = {f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
    assert adapted == {f"self_attn.{name}_proj" for name in "qkvo"} | shared | {"mlp.shared_expert_gate"}
    assert any("get no adapters" in note for note in notes) == ("adapts_experts" not in given)


def test_experts_can_be_named_as_targets(tmp_path):
    targets = ("all-linear", "mlp.experts.down_proj")
    builder, _ = tiny.builder(tiny.folder(tmp_path, "gpt_oss"), QLORA | {"attention": "eager"}, lora_targets=targets)
    names = gradients(builder.model("random"))
    assert [sum(part in name for name in names) for part in ("experts", "self_attn")] == [3 * 2, 3 * 4 * 2]


def test_experts_are_quantized_by_default(tmp_path):
    assert tiny.builder(tiny.folder(tmp_path, "mixtral"), QLORA)[0].workload.has_4bit_experts


def mxfp4_checkpoint(tmp_path):
    """Each byte holds two 4-bit floats, and each 32 of those share a power of two. Returns the model that it means."""
    model, folder = tiny.model("gpt_oss"), tmp_path / "mxfp4"
    model.config.save_pretrained(folder)
    values, state = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]), model.state_dict()
    for name, weight in fused_experts(model).items():
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weight.data.copy_((values[codes] * 2.0**-7).flatten(2).transpose(1, 2))
        state[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        state[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 7, dtype=torch.uint8)
        del state[name]
    return model, with_quantization(folder, state, {"quant_method": "mxfp4"})


def fp8_checkpoint(tmp_path):
    model, folder = tiny.model("llama"), tmp_path / "fp8"
    model.config.save_pretrained(folder)
    state = model.state_dict()
    for name in [name for name in state if name.endswith("proj.weight")]:
        weight, state[name] = state[name], (state[name] * 64).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.full([size // 32 for size in weight.shape], 1 / 64)
        weight.copy_(state[name].float() / 64)
    return model, with_quantization(folder, state, {"quant_method": "fp8", "weight_block_size": [32, 32]})


def with_quantization(folder, state, quantization):
    safetensors.torch.save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


@pytest.mark.parametrize("checkpoint", [mxfp4_checkpoint, fp8_checkpoint])
@pytest.mark.parametrize("knobs", [LORA, QLORA], ids=["lora", "qlora"])
def test_weights_that_transformers_cannot_train_on_are_unpacked_as_they_load(tmp_path, checkpoint, knobs):
    meant, folder = checkpoint(tmp_path)
    builder, notes = tiny.builder(folder, knobs | {"attention": "eager", "dtype": "bf16"})
    assert any("unpacked as they load" in note for note in notes)
    meant = rounded_to_nf4(meant.bfloat16()) if knobs is QLORA else meant.bfloat16()
    for name, weight in builder.model("real").unload().named_parameters():
        state = getattr(weight, "quant_state", None)
        assert torch.equal(bnb.dequantize_4bit(weight, state) if state else weight, meant.get_parameter(name)), name


def saved_in_bits(tmp_path, **options):
    quantization = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path), quantization_config=quantization)
    model.save_pretrained(tmp_path / "bits")
    return tmp_path / "bits"


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["real", "random"])
def test_a_4bit_checkpoint_is_searched_and_trained_as_it_was_saved(search, tmp_path, weights):
    skipped = ["lm_head", "model.layers.1.mlp"]
    folder = saved_in_bits(tmp_path, load_in_4bit=True, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped)
    result = autofit.load(search(folder, seq=16, batch=2, trials=1, weights=weights, **tiny.PLAIN).folder)
    assert (result.best.knobs["method"], result.best.knobs["double_quant"]) == ("qlora", True)
    trainer = result.trainer(weights=weights, train_dataset=tiny.token_rows([16] * 2), output_dir=tmp_path, max_steps=1)
    trainer.train()
    kinds = [layer.mlp.up_proj.base_layer.weight.dtype for layer in trainer.model.model.model.layers]
    assert kinds == [torch.uint8, torch.float32, torch.uint8]
    with pytest.raises(BadInput, match=r"this checkpoint is quantized.*strategy=qlora"):
        search(folder, seq=16, strategy="full")


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [False, True])
def test_8bit_weights_are_searched_and_trained(search, tmp_path, is_stored):
    folder = saved_in_bits(tmp_path, load_in_8bit=True) if is_stored else saved(tmp_path)
    result = search(folder, seq=16, batch=1, trials=1, **tiny.PLAIN, **{} if is_stored else {"load_in_8bit": True})
    assert "8-bit weights" in str(result) and "4-bit" not in str(result) and "NF4" not in str(result)
    assert result.model().model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.int8


def test_another_kind_of_quantized_checkpoint_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match=r"quantized with gptq.*Name the unquantized model"):
        autofit.search(tiny.folder(tmp_path, quantization_config={"quant_method": "gptq"}), seq=16)
