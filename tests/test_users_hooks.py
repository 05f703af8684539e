"""A user's hooks cannot tell that a saving is on. The reference is the same hook on the stock model."""

import pytest
import torch
from test_gradients import build
from test_lean_step import ALL, LORA, change, kept_bytes, step

from autofit.models.hooks import has_users_gradient_hooks
from autofit.probing.dimensions import measure_model
from autofit.spec.knobs import Candidate
from autofit.techniques.lean_lora import plain_lora_layers

LAYER = "model.layers.1"
ADAPTER = f"base_model.model.{LAYER}.mlp.up_proj"


def built(knobs):
    return build("llama", "causal-lm", Candidate(**LORA if "lora_forward" in knobs else {}), tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("knobs", "weight"),
    [
        ({"loss": "chunked"}, "model.embed_tokens.weight"),
        ({"lora_forward": "lean"}, f"{ADAPTER}.lora_A.default.weight"),
        (ALL | {"mlp": "tiled"}, f"{LAYER}.mlp.up_proj.weight"),
        (ALL | {"recompute": "layer"}, f"{LAYER}.mlp.up_proj.weight"),
        (ALL | {"recompute": "pointwise"}, f"{LAYER}.input_layernorm.weight"),
        (ALL | {"recompute": "except-attention"}, f"{LAYER}.self_attn.q_proj.weight"),
        ({"gradient_caching": 1}, f"{LAYER}.mlp.up_proj.weight"),
        ({"gradient_caching": 3, "loss": "chunked"}, "model.embed_tokens.weight"),
    ],
)
def test_a_hook_on_a_weight_runs_once_with_the_whole_gradient(knobs, weight):
    builder, model = built(knobs)
    seen = []
    accumulated = []
    hooked = model.get_parameter(weight)
    assert not has_users_gradient_hooks(model.parameters())
    hooked.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.sign())
    hooked.register_post_accumulate_grad_hook(accumulated.append)
    assert has_users_gradient_hooks(model.parameters())
    step(model)
    step(change(builder, model, **knobs))
    stock, saving = seen
    torch.testing.assert_close(saving, stock)
    assert len(accumulated) == 2 and torch.equal(hooked.grad, saving.sign())


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward"])
@pytest.mark.parametrize(
    ("knobs", "module"),
    [
        ({"loss": "chunked"}, "lm_head"),
        ({"lora_forward": "lean"}, f"{ADAPTER}.lora_A.default"),
        ({"lora_forward": "lean"}, f"{ADAPTER}.base_layer"),
        ({"mlp": "tiled"}, f"{LAYER}.mlp"),
        ({"mlp": "tiled"}, f"{LAYER}.mlp.up_proj"),
        ({"gradient_caching": 2}, LAYER),
        ({"gradient_caching": 2}, "model.norm"),
    ],
)
def test_a_hook_on_a_module_is_called_as_in_stock_even_if_it_is_added_later(knobs, module, kind):
    calls = []
    for is_saving in (False, True):
        builder, model = built(knobs)
        if is_saving:
            change(builder, model, **knobs)
        register = getattr(model.get_submodule(module), f"register_{kind}_hook")
        register(lambda _, *tensors: calls.append(tensors))
        step(model)
    stock, saving = calls
    torch.testing.assert_close(saving, stock)


@pytest.mark.slow
def test_a_hook_takes_the_saving_from_its_own_module_alone():
    builder, model = built({})
    stock = kept_bytes(model)
    tiled = kept_bytes(change(builder, model, mlp="tiled"))
    model.get_submodule(f"{LAYER}.mlp.up_proj").register_forward_hook(lambda *_: None)
    assert kept_bytes(model) - tiled == pytest.approx((stock - tiled) / 3, rel=0.05)


def test_the_search_learns_which_savings_the_hooks_leave():
    def facts(model):
        found = measure_model(model, builder.workload, quantized=(), optimizers=())
        return found.can_chunk_loss, found.can_tile_mlp, found.has_backbone and not found.has_code_in_backbone

    builder, model = built({})
    model.enable_input_require_grads()  # A hook of transformers' own.
    model.model.register_forward_hook(lambda *_: None)  # It sees the joined output.
    assert facts(model) == (True, True, True)
    for module in (model.lm_head, *(layer.mlp.act_fn for layer in model.model.layers)):
        module.register_forward_hook(lambda *_: None)
    assert facts(model) == (False, False, False)

    _, model = built({"lora_forward": "lean"})
    before = set(plain_lora_layers(model))
    model.get_submodule(f"{ADAPTER}.lora_B.default").register_forward_hook(lambda *_: None)
    assert before - set(plain_lora_layers(model)) == {model.get_submodule(ADAPTER)}
