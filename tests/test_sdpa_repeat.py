"""attention=sdpa-repeat computes what sdpa does, and spares the scores where CUDA has no flash kernel."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import config_files
import pytest
import tiny
import torch
from tables import H100, context_for

import autofit
from autofit.cli import main
from autofit.errors import BadInput, KnobHadNoEffect
from autofit.hf.attention import can_run_sdpa_under_another_name
from autofit.searching.space import Space
from autofit.spec.knobs import Candidate
from autofit.spec.knobs.request import read_request
from autofit.spec.workload import Workload
from autofit.techniques.attention import implementation
from autofit.trainers.supervised import SupervisedBuilder
from autofit.worker.trial.audit import auditing

T4 = replace(H100, name="Tesla T4", supports_bf16=False)
IDS = torch.randint(5, 300, (2, 24), generator=torch.Generator().manual_seed(0))


def builder(attention, model_type="llama", task="causal-lm", **changes):
    workload = Workload(model="tiny", seq=24, task=task, config=tiny.config(model_type, **changes))
    return SupervisedBuilder(workload=workload, candidate=Candidate(attention=attention), device="cpu", layers=3)


@pytest.mark.parametrize("lengths", [(24, 24), (24, 9)], ids=["full", "padded"])
@pytest.mark.parametrize(
    ("model_type", "task", "changes"),
    [("llama", "causal-lm", {}), ("mistral", "causal-lm", {"sliding_window": 5}), ("bert", "masked-lm", {})],
)
def test_the_gradient_is_sdpas(model_type, task, changes, lengths):
    # On the left, where a causal model too would see the padding if its mask were lost.
    mask = torch.arange(24).flip(0) < torch.tensor(lengths)[:, None]

    def gradient(attention):
        torch.manual_seed(0)
        model = builder(attention, model_type, task, **changes).model("random").eval()
        model(input_ids=IDS, attention_mask=mask.long(), labels=IDS.masked_fill(~mask, -100)).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    torch.testing.assert_close(gradient("sdpa-repeat"), gradient("sdpa"), rtol=1e-4, atol=1e-6)


def test_the_audit_catches_keys_that_reach_torch_still_grouped(monkeypatch):
    from transformers import AttentionInterface

    model, original = builder("sdpa-repeat").model("random").train(), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa-repeat", AttentionInterface()["sdpa"])
    audit = auditing(builder("sdpa-repeat"), SimpleNamespace(model=model))
    with pytest.raises(KnobHadNoEffect, match="repeated keys"), audit:
        model(input_ids=IDS, labels=IDS).loss.backward()
    assert torch.nn.functional.scaled_dot_product_attention is original


def test_a_model_whose_code_asks_for_sdpa_by_name_is_not_offered_it():
    import transformers

    class Particular(transformers.LlamaForCausalLM):
        def is_fused(self):
            return self.config._attn_implementation == "sdpa"

    assert can_run_sdpa_under_another_name(tiny.model())
    assert not can_run_sdpa_under_another_name(Particular(tiny.model().config))


@pytest.mark.slow
def test_what_it_trained_loads_without_autofit(tmp_path):
    model = tiny.model()
    model.set_attn_implementation(implementation("sdpa-repeat"))
    model.save_pretrained(tmp_path)
    load = "import sys, transformers as t; print(t.AutoModel.from_pretrained(sys.argv[1]).config._attn_implementation)"
    assert subprocess.check_output([sys.executable, "-c", load, tmp_path], text=True).split()[-1] == "sdpa"


@pytest.mark.slow
def test_its_winner_is_confirmed_and_a_file_says_that_it_gives_the_kernel_up(search, tmp_path, capsys):
    result = search(tiny.folder(tmp_path), seq=32, batch=2, **tiny.ONE_CANDIDATE | {"attention": "sdpa-repeat"})
    assert result.best.confirmed and result.model(weights="random").config._attn_implementation == "sdpa-repeat"
    capsys.readouterr()
    assert main(["export", str(result.folder), "to=json"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    # On rows this short, either stock kernel may be the faster.
    words = {"sdpa": "no sdpa with repeated KV heads", "eager": "eager attention"}
    [kernel] = [name for name in words if f'attn_implementation="{name}"' in said]
    assert f"Unlike the winner, this has: {words[kernel]}" in said


def space(device, model="mistral-7b", **given):
    request = read_request({"model": model, "seq": 8192, "strategy": "lora"} | given)
    context = context_for(request, device)
    config = context.workload.config
    width = (config["num_attention_heads"] - config["num_key_value_heads"]) * 128
    facts = replace(context.model, attention=("sdpa", "sdpa-repeat", "eager"), repeated_key_width=width)
    return Space(request, replace(context, model=facts))


def test_it_is_searched_only_where_it_can_differ_from_sdpa():
    def precisions(*where, **given):
        return {(c.dtype, c.autocast) for c in space(*where, **given).workable if c.attention == "sdpa-repeat"}

    assert ("fp16", "fp16") in precisions(T4)
    assert precisions(H100) == {("fp32", "none")}
    assert not precisions(replace(H100, kind="cpu")) and not precisions(T4, "llama-2-7b")
    assert ("bf16", "none") in precisions(H100, attention="sdpa-repeat")


@pytest.mark.parametrize(
    ("device", "dtype", "model", "tokens"),
    [(T4, "fp16", "mistral-7b", 8192), (H100, "fp32", "mistral-7b", 8192), (T4, "fp16", "mistral-7b-v0.1", 4096)],
)
def test_the_estimate_counts_the_scores_of_the_math_kernel(device, dtype, model, tokens):
    """Softmax's backward holds its output, two gradients and a product, in fp32. Past a window, a mask spares them."""
    candidate = Candidate(method="lora", dtype=dtype, checkpointing="non-reentrant", checkpoint_layers="all")
    memory = space(device, model).formula.memory
    saving = memory(candidate).total - memory(candidate.with_knobs(attention="sdpa-repeat")).total
    assert saving == pytest.approx(4 * 4 * 32 * tokens**2, rel=0.2)


def test_a_frameworks_file_cannot_say_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder(tmp_path)
    assert "sdpa-repeat" not in config_files.request_for(config_files.TRL, device=config_files.T4).choices["attention"]
    with pytest.raises(BadInput, match="cannot say attention=sdpa-repeat"):
        config_files.request_for(config_files.TRL, attention="sdpa-repeat")
    with pytest.raises(BadInput, match="add attention=sdpa"):
        config_files.request_for(config_files.TRL + "attn_implementation: sdpa-repeat\n")


@pytest.mark.slow
def test_mistral_qlora_at_8192_is_predicted_to_fit_a_t4_with_it_alone(tmp_path):
    """One layer's fp32 scores are 8 GiB of the card's 14.6."""
    given = {"seq": 8192, "method": "qlora", "gpu": "t4"}
    assert autofit.plan("mistral-7b", out=tmp_path / "any", **given).best.knobs["attention"] == "sdpa-repeat"
    with pytest.raises(autofit.NothingFits):
        autofit.plan("mistral-7b", attention="sdpa", out=tmp_path / "sdpa", **given)
