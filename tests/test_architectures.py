"""Multimodal checkpoints trained on text, hybrids, DoRA and partly frozen models."""

import json
import math

import peft
import pytest
import tiny
import torch
import transformers
from tiny import LORA, QLORA

import autofit
from autofit import values
from autofit.errors import BadInput
from autofit.models.layers import find_layers

MULTIMODAL = {"gemma3": 3, "gemma4": 6, "mistral3": 3, "qwen3_5": 4, "llama4": 3}
IDS = torch.arange(7, 39).view(1, 32)


def untrained(model):
    """The trainable tensors that text gives no gradient."""
    model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_an_adapter_trained_on_text_loads_on_the_checkpoints_own_class(tmp_path, model_type):
    whole = tiny.model(model_type, "AutoModelForImageTextToText")
    whole.save_pretrained(tmp_path / "base")
    builder, _ = tiny.builder(tmp_path / "base", LORA)  # Its rows are longer than the tower has patches.
    model = builder.model("real")
    assert (builder.layers, untrained(model)) == (MULTIMODAL[model_type], [])
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        before, trained = whole.eval()(input_ids=IDS).logits, model.eval()(input_ids=IDS).logits
        loaded = peft.PeftModel.from_pretrained(type(whole).from_pretrained(tmp_path / "base"), tmp_path / "adapter")
        torch.testing.assert_close(loaded(input_ids=IDS).logits, trained)
    assert not torch.allclose(before, trained, atol=1e-3)


@pytest.mark.parametrize("knobs", [{"method": "full"}, QLORA], ids=["full", "qlora"])
def test_a_tower_is_neither_trained_nor_among_the_layers(tmp_path, knobs):
    model = tiny.builder(
        tiny.folder(tmp_path, "gemma3"), knobs, lora_targets=("q_proj",), modules_to_save=("post_layernorm",)
    )[0].model("random")
    assert untrained(model) == []
    assert [type(layer).__name__ for layer in find_layers(model)] == ["Gemma3DecoderLayer"] * 3


def test_a_wrapper_that_ties_by_default_keeps_its_language_models_own_head(tmp_path):
    model = tiny.builder(tiny.folder(tmp_path, "mistral3"), {"method": "full"})[0].model("random")
    assert model.get_output_embeddings().weight is not model.get_input_embeddings().weight


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "method"), [("gemma4", "lisa"), ("mistral3", "qlora"), ("bamba", "qlora")])
def test_it_is_planned_and_searched(search, tmp_path, model_type, method):
    given = {"seq": 32, "batch": 2, "method": method, **tiny.PLAIN}
    assert autofit.plan(tiny.folder(tmp_path, model_type), gpu="h100", out=tmp_path / "plan", **given).best.fits
    assert search(tiny.folder(tmp_path, model_type), trials=1, **given).best.gradient.is_exact


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, math.inf], ids=["tagged", "bare"])
def test_an_infinite_setting_survives_being_saved_with_a_run(tmp_path, infinity):
    builder, _ = tiny.builder(tiny.folder(tmp_path, "bamba", time_step_limit=[0.0, infinity]), LORA)
    workload = type(builder.workload)(**json.loads(builder.workload.model_dump_json()))
    model = type(builder)(**vars(builder) | {"workload": workload}).model("random")
    assert list(model.config.time_step_limit) == [0.0, math.inf]


@pytest.mark.parametrize(
    ("model_type", "packages"),
    [("bamba", "causal-conv1d mamba-ssm"), ("qwen3_5_text", "causal-conv1d flash-linear-attention"), ("llama", None)],
)
def test_a_slow_fallback_is_named_with_what_to_install(tmp_path, model_type, packages):
    _, notes = tiny.builder(tiny.folder(tmp_path, model_type), LORA)
    assert [note.split("`")[1] for note in notes if "much slower" in note] == [f"pip install {packages}"] * bool(
        packages
    )


def test_a_weight_that_mambas_kernel_reads_stays_a_plain_linear_map(tmp_path):
    mixer = find_layers(tiny.builder(tiny.folder(tmp_path, "bamba"), QLORA)[0].model("random"))[0].mamba
    assert type(mixer.out_proj) is torch.nn.Linear and mixer.in_proj.base_layer.weight.dtype == torch.uint8


@pytest.mark.parametrize("model_type", ["falcon_mamba", "mamba2"])
def test_all_linear_passes_over_what_peft_refuses(tmp_path, model_type):
    folder = tiny.folder(tmp_path, model_type, num_heads=8, n_groups=1, state_size=8, chunk_size=16)
    assert untrained(tiny.builder(folder, LORA | {"attention": "eager"})[0].model("random")) == []


@pytest.mark.slow
def test_dora_is_what_is_measured_and_built(search, tmp_path):
    result = search(tiny.folder(tmp_path), seq=16, batch=2, strategy="lora", use_dora=True, trials=1, **tiny.PLAIN)
    trained = sum(weight.nbytes for weight in result.model(weights="random").parameters() if weight.requires_grad)
    inputs, outputs = 64 * 6 + 128, 64 + 32 + 32 + 64 + 128 + 128 + 64
    assert result.best.breakdown.gradients_bytes == trained == 4 * 3 * (16 * (inputs + outputs) + outputs)


@pytest.mark.slow
def test_only_the_unfrozen_parameters_train_in_trials_and_in_plans(search, tmp_path):
    given = {"seq": 16, "batch": 2, "micro_batch": 1, "unfrozen_parameters": r"lm_head,layers\.1\.mlp", **tiny.PLAIN}
    result = search(tiny.folder(tmp_path), trials=1, **given)
    planned = autofit.plan(tiny.folder(tmp_path), gpu="h100", out=tmp_path / "plan", **given)
    trained = 4 * (320 * 64 + 3 * 64 * 128)
    assert (result.best.knobs["method"], result.best.breakdown.gradients_bytes) == ("full", trained)
    assert planned.best.breakdown.optimizer_bytes == 2 * trained
    trainer = transformers.Trainer(tiny.model(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(BadInput, match="more or larger trainable weights"):
        result.apply(trainer)


def test_a_patterns_brackets_and_commas_are_its_own():
    assert values.patterns("key", r"[qv]_proj, layers\.\d{1,2}\.mlp,1[0-9]") == (
        "[qv]_proj",
        r"layers\.\d{1,2}\.mlp",
        "1[0-9]",
    )


@pytest.mark.slow
def test_dora_on_4bit_weights_is_planned_to_need_more_than_lora(tmp_path):
    given = tiny.PLAIN | {"seq": 64, "batch": 1, "strategy": "qlora", "gpu": "h100", "checkpointing": "none"}
    lora, dora = (autofit.plan(tiny.folder(tmp_path), use_dora=on, out=tmp_path / "p", **given) for on in (False, True))
    assert dora.best.breakdown.activations_bytes > lora.best.breakdown.activations_bytes


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_a_vision_towers_layers_come_first_as_the_migration_of_old_runs_assumes(model_type):
    model = tiny.model(model_type)
    marked = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
    marked = [module for module in marked if type(module).__name__.endswith("Layer")]
    assert marked[2:] == find_layers(model)


@pytest.mark.parametrize("model_type", ["openai-gpt", "data2vec-text"])
def test_random_weights_are_never_left_as_the_memory_was(tmp_path, model_type, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, 1e9, **options).clone())
    builder, _ = tiny.builder(tiny.folder(tmp_path, model_type), {"attention": "eager"}, task="causal-lm")
    assert max(weight.abs().max() for weight in builder.model("random").parameters()) <= 1


def test_a_pattern_that_unfreezes_nothing_is_an_error(tmp_path):
    with pytest.raises(BadInput, match=r"unfrozen_parameters=blocks matches no parameter.*like model\.layers\.2"):
        tiny.builder(tiny.folder(tmp_path), {"method": "full"}, unfrozen_parameters=("blocks",))


def test_random_weights_leave_no_saved_buffer_as_the_memory_was(tmp_path):
    """Apertus 1.5 does not initialise its activation's constants. In deterministic mode, new memory holds NaN."""
    if "apertus1p5_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers does not have it")
    builder, _ = tiny.builder(tiny.folder(tmp_path, "apertus1p5_text"), {"method": "full"})
    torch.use_deterministic_algorithms(True)
    try:
        model = builder.model("random")
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
