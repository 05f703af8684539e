"""Each saving inside a step gives the gradient of stock transformers and peft, and saves what it says."""

import copy
import functools
import gc
import pickle

import peft
import pytest
import tiny
import torch
from test_gradients import SEQ, build, error, gradients, uneven_batch
from torch.utils.flop_counter import FlopCounterMode

from autofit.errors import AutofitError
from autofit.models.layers import find_layers
from autofit.spec.knobs.candidate import Candidate
from autofit.techniques.recompute import COUNTS
from autofit.trainers.supervised import SupervisedBuilder

CURRENT = ["qwen3_5_text", "gemma4_text", "gpt_oss", "olmo3", "ministral", "glm4", "lfm2", "exaone4", "granitemoe"]
OLDER = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "phi3", "gemma", "gemma2"]
OLDER += ["gemma3_text", "olmo2", "smollm3", "gpt2", "gpt_neox", "cohere", "granite"]
FAMILIES = ["llama", "qwen3", "gemma3_text", "phi3", "gpt2", "gpt_neox", "qwen3_5_text"]
LORA = {"method": "lora", "adapter_dtype": "fp32"}
ALL = {"checkpointing": "non-reentrant", "checkpoint_layers": "all", "offload": False}


def change(builder, model, **knobs):
    """Gives a model the knobs, as the builder and Trainer would."""
    builder = SupervisedBuilder(**vars(builder) | {"candidate": builder.candidate.with_knobs(**knobs)})
    builder.set_up(model)
    if builder.candidate.checkpointing != "none":
        model._set_gradient_checkpointing(
            True, lambda *a, **k: torch.utils.checkpoint.checkpoint(*a, use_reentrant=False, **k)
        )
        for callback in builder.callbacks():
            callback.on_train_begin(None, None, None, model=model)
    return model


def step(model, batch=None, autocast=False):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model.train()(**batch or uneven_batch("causal-lm"), use_cache=False).loss
    (3 * loss).backward()
    return loss.item(), gradients(model).float()


def kept_bytes(model, autocast=False):
    """What forward leaves allocated, by torch's profiler."""
    gc.collect()  # Or the profiler may subtract what earlier tests left behind.
    with torch.profiler.profile(profile_memory=True) as profile, torch.autocast("cpu", enabled=autocast):
        _outputs = model.train()(**uneven_batch("causal-lm"), use_cache=False)
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


def operations(model, batch=None):
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        step(model, batch)
    return counter.get_total_flops()


@pytest.mark.parametrize("model_type", CURRENT + OLDER)
def test_the_chunked_loss_equals_the_models_own(model_type):
    # Large weights and a low cap, so that leaving out the cap, the scale or the router loss could not go unseen.
    changes = {"initializer_range": 0.2, "final_logit_softcapping": 2.0, "logits_scaling": 3.0, "logit_scale": 0.3}
    if "_moe" in model_type or model_type in ("mixtral", "gpt_oss"):
        changes |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    builder, model = build(model_type, "causal-lm", Candidate(attention="eager"), **changes)
    chunked = change(builder, copy.deepcopy(model), loss="chunked")
    for count in ({}, {"num_items_in_batch": torch.tensor(500)}):
        batch = uneven_batch("causal-lm") | count
        (own, wanted), (loss, got) = step(model, batch), step(chunked, batch)
        assert loss == pytest.approx(own, rel=1e-5)
        assert error(got, wanted) < 2e-5
    torch.testing.assert_close(chunked(**batch).logits + 0, model(**batch).logits)
    with torch.no_grad():
        stock, outputs = model.eval()(**batch), chunked.eval()(**batch)
    assert outputs.loss.item() == pytest.approx(stock.loss.item(), rel=1e-5)
    torch.testing.assert_close(outputs.logits.detach(), stock.logits)


def test_the_chunked_loss_holds_under_autocast():
    builder, model = build("llama", "causal-lm")
    wanted = step(model, autocast=True)[1]
    assert error(step(change(builder, model, loss="chunked"), autocast=True)[1], wanted) < 0.01


def test_many_chunks_round_no_worse_than_the_models_own_loss_in_bf16(monkeypatch):
    monkeypatch.setattr("autofit.techniques.chunked_loss.chunk_tokens", lambda *_: 1)
    found = []
    for candidate in (Candidate(), Candidate(dtype="bf16"), Candidate(dtype="bf16", loss="chunked")):
        _, model = build("llama", "causal-lm", candidate)
        model.load_state_dict(build("llama", "causal-lm", Candidate(dtype="bf16"))[1].state_dict())
        model.train()(**uneven_batch("causal-lm")).loss.backward()
        found.append(model.lm_head.weight.grad.float())
    exact, own, chunked = found
    assert error(chunked, exact) < 1.3 * error(own, exact)


@pytest.mark.parametrize(("labelled", "computed"), [(0, [64]), (5, [64]), (40, [64, 64, 32])])
def test_only_labelled_tokens_get_logits_but_the_first_chunk_is_always_full(labelled, computed):
    _, model = build("llama", "causal-lm", Candidate(**LORA, loss="chunked"))
    ids, seen = uneven_batch("causal-lm")["input_ids"], []
    head = model.get_output_embeddings()  # A hook on it would turn the chunking off.
    head.forward = lambda hidden: seen.append(hidden.shape[-2]) or type(head).forward(head, hidden)
    labels = ids.masked_fill(torch.arange(SEQ) < SEQ - labelled, -100)
    loss, gradient = step(model, {"input_ids": ids, "labels": labels, "num_items_in_batch": 10})
    assert seen == [1, *computed]
    assert (loss == 0 and not gradient.any()) == (labelled == 0)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "knobs",
    [
        LORA | {"lora_forward": "lean"},
        ALL | {"recompute": "pointwise"},
        ALL | {"recompute": "except-attention", "checkpoint_layers": 2},
        ALL | {"mlp": "tiled"},
        LORA | ALL | {"lora_forward": "lean", "recompute": "pointwise", "loss": "chunked", "checkpoint_layers": 2},
        LORA | ALL | {"lora_forward": "lean", "recompute": "except-attention", "mlp": "tiled"},
    ],
    ids=lambda knobs: "-".join(map(str, knobs.values())),
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_each_saving_gives_the_stock_gradient(model_type, knobs):
    builder, model = build(model_type, "causal-lm", Candidate(**LORA if "method" in knobs else {}))
    wanted = step(model)[1]
    assert error(step(change(builder, model, **knobs))[1], wanted) < 1e-5


@pytest.mark.parametrize(
    ("loaded", "autocast"),
    [({"dtype": "bf16"}, False), ({"dtype": "bf16"}, True), ({}, True), ({"method": "qlora", "dtype": "bf16"}, True)],
)
def test_in_half_precision_the_savings_round_no_worse_than_stock_and_keep_less(loaded, autocast):
    builder, model = build("llama", "causal-lm", Candidate(**LORA | loaded, autocast="bf16" if autocast else "none"))
    wanted, kept = step(model, autocast=autocast)[1], [kept_bytes(model, autocast)]
    for knobs in ({"lora_forward": "lean"}, ALL | {"lora_forward": "lean", "recompute": "pointwise"}):
        assert error(step(change(builder, model, **knobs), autocast=autocast)[1], wanted) < 0.02
        kept.append(kept_bytes(model, autocast))
    assert kept[0] > kept[1] > 1.2 * kept[2]


def test_pointwise_keeps_more_than_a_whole_checkpoint_and_repeats_no_product():
    builder, model = build("llama", "causal-lm")
    plain, whole = kept_bytes(model), kept_bytes(change(builder, copy.deepcopy(model), **ALL))
    products = operations(model)
    change(builder, model, **ALL, recompute="pointwise")
    assert whole < kept_bytes(model) < 0.75 * plain
    assert operations(model) == products


@pytest.mark.parametrize(("recompute", "passes"), [("layer", 2), ("except-attention", 1)])
def test_attention_runs_once_when_it_is_kept(recompute, passes):
    builder, model = build("llama", "causal-lm")
    with torch.profiler.profile() as profile:
        step(change(builder, model, **ALL, recompute=recompute))
    kernels = [event for event in profile.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    leaves = [event for event in kernels if any(child.name == "aten::empty" for child in event.cpu_children)]
    assert len(leaves) == passes * len(find_layers(model))


def test_a_lean_layer_does_not_recompute_its_last_frozen_product():
    builder, model = build("llama", "causal-lm", Candidate(**LORA))
    stock, lean = (operations(change(builder, model, **ALL, lora_forward=each)) for each in ("stock", "lean"))
    # In each layer, stock stops before the adapter's product from rank 16, and lean before the one from 128.
    assert stock - lean == 3 * 2 * (4 * SEQ) * (128 - 16) * 64


def test_lean_adapters_are_saved_as_peft_saves_them_and_can_be_turned_off(tmp_path):
    _, model = build("llama", "causal-lm", Candidate(**LORA, lora_forward="lean"))
    model.save_pretrained(tmp_path)
    base, ids = build("llama", "causal-lm")[1].eval(), uneven_batch("causal-lm")["input_ids"]
    with model.eval().disable_adapter():
        torch.testing.assert_close(model(ids).logits, base(ids).logits)
    torch.testing.assert_close(model(ids).logits, peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits)


def test_lean_adapters_keep_their_dropout_and_leave_dora_to_peft():
    for options in ({"lora_dropout": 0.3}, {"lora_bias": True}, {"use_dora": True}):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=24, **options)
        model = peft.get_peft_model(tiny.model(attention_bias=True, mlp_bias=True), config)
        wanted = step(model)[1]
        builder, _ = build("llama", "causal-lm", Candidate(**LORA))
        assert error(step(change(builder, model, lora_forward="lean"))[1], wanted) < 1e-5


def test_attention_with_dropout_is_not_kept(monkeypatch):
    """CUDA's fused kernel draws its own. This runs a CPU's, which would be kept, in its place."""
    fused = torch.nn.functional.scaled_dot_product_attention

    def scaled_dot_product_attention(*tensors, **options):
        if torch.overrides.has_torch_function(tensors):
            return torch.overrides.handle_torch_function(scaled_dot_product_attention, tensors, *tensors, **options)
        return fused(*tensors, **options | {"dropout_p": 0.0})

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    for dropout, kept in ((0.0, 3), (0.1, 0)):
        builder, model = build("llama", "causal-lm", attention_dropout=dropout)
        before = COUNTS["except-attention"]
        step(change(builder, model, **ALL, recompute="except-attention"))
        assert COUNTS["except-attention"] - before == kept


def test_a_pickled_model_is_stock_and_a_copy_keeps_the_savings():
    builder, model = build("llama", "causal-lm", Candidate(**LORA))
    stock = kept_bytes(model)
    saving = kept_bytes(change(builder, model, lora_forward="lean", loss="chunked", mlp="tiled"))
    assert kept_bytes(copy.deepcopy(model)) == saving < stock
    pickled = pickle.dumps(change(builder, model, lora_forward="lean", loss="chunked", compile="regional"))
    assert b"autofit" not in pickled and kept_bytes(pickle.loads(pickled)) == stock


def test_logits_that_are_read_later_are_those_of_the_call_or_an_error():
    builder, model = build("llama", "causal-lm")
    batch = uneven_batch("causal-lm")
    wanted = model(**batch).logits.detach().numpy()
    change(builder, model, loss="chunked")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            outputs = model(**batch)
        assert outputs.logits.numpy() == pytest.approx(wanted, abs=1e-5)
    outputs = model(**batch)
    torch.nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(AutofitError, match="head has changed"):
        outputs.logits.sum()


@pytest.mark.parametrize("whole", [False, True], ids=["regional", "whole"])
@pytest.mark.slow
def test_compiling_goes_with_the_savings_and_a_layers_graph_serves_the_others(whole, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # No C++ to wait for.
    graphs = []
    for layers in (2, 5)[whole:]:
        builder, model = build("llama", "causal-lm", Candidate(**LORA), num_hidden_layers=layers)
        wanted = step(model)[1]
        torch.compiler.reset()
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        change(builder, model, lora_forward="lean", loss="chunked", compile=whole or "regional")
        assert error(step(torch.compile(model) if whole else model)[1], wanted) < 1e-5
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - before)
    assert graphs[0] == graphs[-1] > 0
