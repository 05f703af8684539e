"""The trials hold what a config's framework holds, where that is more than the stock trainers do."""

import config_files
import pytest
import tiny
from config_files import AXOLOTL, LLAMA_FACTORY, request_for, saved_run

from autofit.cli import main
from autofit.spec.settings import resolve_workload

LORA = AXOLOTL + "adapter: lora\nlora_r: 4\nlora_alpha: 8\n"
LINEAR, DROPOUT = "lora_target_linear: true\n", "lora_dropout: 0.25\n"
DOWN = "lora_target_parameters: [mlp.experts.down_proj]\n"
BOTH = {"gate_up_proj", "down_proj"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def builder_from(text, model, **changes):
    """Of the file's own settings."""
    from autofit.probing.probe import probe_model
    from autofit.trainers.builder import builder_for

    request = request_for(text, device=config_files.CPU, model=model)
    workload, facts, _ = probe_model(resolve_workload(request.settings).model_copy(update=changes))
    return builder_for(workload=workload, candidate=request.own, device="cpu", layers=len(facts.layers))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys", "adapted"),
    [
        ("mixtral", LINEAR + DROPOUT, set()),  # No linear map has an expert's name.
        ("mixtral", LINEAR + "lora_target_modules: [w1, w2, w3]\n", BOTH),
        ("mixtral", DROPOUT + "lora_target_modules: [q_proj, w2]\n", {"down_proj"}),
        ("mixtral", DROPOUT + "lora_target_modules: all-linear\n", BOTH),
        ("qwen3_moe", LINEAR + DOWN, {"down_proj"}),
        ("qwen2_moe", LINEAR + DROPOUT, BOTH),  # The shared expert's maps have.
        ("qwen2_moe", LINEAR + DOWN, BOTH),
    ],
)
def test_fused_experts_get_the_adapters_that_axolotl_gives_them(model_type, keys, adapted, tmp_path):
    model = builder_from(LORA + keys, tiny.folder(tmp_path, model_type)).model("random")
    assert {getattr(module, "parameter_name", None) for module in model.modules()} & BOTH == adapted
    dropout = model.get_base_model().model.layers[0].self_attn.q_proj.lora_dropout["default"]
    assert getattr(dropout, "p", 0) == 0.25 * (DROPOUT in keys)


@pytest.mark.parametrize(
    ("workload", "target", "mirrored"),
    [
        ({"lora_dropout": 0.1}, "axolotl", {"targets_leaves": True, "adapts_experts": False}),
        ({"lora_dropout": 0.1, "lora_targets": ("q_proj",)}, "axolotl", None),
        ({"modules_to_save": ("lm_head",)}, "llama-factory", {"upcasts_trained": True}),
        ({}, "llama-factory", None),
    ],
)
def test_a_winner_that_held_less_than_the_framework_would_is_measured_again(workload, target, mirrored):
    knobs = {"method": "lora", "dtype": "bf16", "autocast": "bf16", "adapter_dtype": "fp32"}
    run = saved_run({"config": tiny.config("mixtral", dtype="bfloat16"), **workload}, **knobs)
    if mirrored:
        assert config_files.narrowed(run, target)[1].workload == mirrored
    else:
        assert main(["export", run, f"to={target}"]) == 0


@pytest.mark.slow
def test_a_head_that_trains_in_fp32_on_bf16_weights_can_be_asked_for_its_loss(tmp_path):
    from autofit.trainers.label_count import ignores_label_count

    builder = builder_from(
        LLAMA_FACTORY + "bf16: true\nadditional_target: lm_head\n", tiny.folder(tmp_path, dtype="bfloat16")
    )
    assert not ignores_label_count(builder.model("random"), builder.workload)


@pytest.mark.slow
def test_llama_factory_trains_everything_in_fp32_even_beside_4_bit_weights_in_dpo(tmp_path):
    import torch

    text = LLAMA_FACTORY + "stage: dpo\nbf16: true\nquantization_bit: 4\nadditional_target: embed_tokens\n"
    builder = builder_from(text, tiny.folder(tmp_path, dtype="bfloat16"))
    trainer = builder.trial_trainer(builder.model("random"), builder.arguments(output_dir="out"), [], False)
    assert {each.dtype for each in trainer.model.parameters() if each.requires_grad} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "logit_bytes"),
    [
        (LLAMA_FACTORY + "stage: dpo\nfinetuning_type: full\n", 20),
        (LLAMA_FACTORY + "stage: rm\n", 8),
        ("model: tiny-llama\ntrain_dataset: rows\n", 16),
    ],
)
def test_whole_logits_take_their_memory_and_leave_the_gradient(text, logit_bytes, tmp_path):
    """In fp32: DPO holds the policy's logits and log-softmax, and three copies in the reference's pass. The reward
    model makes two, and the v1 trainer holds the logits, two log-softmaxes and a shifted copy."""
    import torch
    from torch.profiler import profile

    vocabulary, ids = 2**16, [*range(3, 35)]
    folder = tiny.folder(tmp_path, vocab_size=vocabulary, hidden_size=4, num_hidden_layers=1)

    def step(**changes):
        torch.manual_seed(0)
        builder = builder_from(text, folder, **changes)
        trainer = builder.trial_trainer(builder.model("random"), builder.arguments(output_dir="out"), [], False)
        row = {"prompt_ids": ids[:2], "chosen_ids": ids[2:], "rejected_ids": ids[:3:-1]}
        batch = trainer.data_collator(
            [row if builder.workload.trainer_kind.row_format == "pairs" else {"input_ids": ids, "labels": ids}] * 2
        )
        with profile(profile_memory=True) as profiled:
            loss = trainer.compute_loss(trainer.model.train(), batch)
        loss.backward()
        events = (each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]")
        held = peak = 0
        for event in sorted(events, key=lambda each: each.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        gradient = torch.cat([each.grad.flatten() for each in trainer.model.parameters() if each.grad is not None])
        return peak / batch["input_ids"].numel() / vocabulary, gradient

    (whole, gradient), (stock, stock_gradient) = step(), step(whole_logits=False)
    assert whole >= 0.95 * logit_bytes and whole > stock and stock_gradient.any()
    torch.testing.assert_close(gradient, stock_gradient, atol=1e-6, rtol=1e-3)
