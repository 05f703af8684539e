"""Layers that run on a batch's distinct tokens give the stock model's gradient, for less work."""

import contextlib
import copy
import io
import itertools

import peft
import pytest
import tiny
import torch
from counting import Operations
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from autofit.errors import KnobHadNoEffect
from autofit.hf.attention import attention_replaced, force_attention
from autofit.models.layers import find_layers
from autofit.models.patching import patch
from autofit.step.distinct import attention, bounds
from autofit.step.distinct.tokens import DistinctTokens
from autofit.techniques.chunked_loss import chunked_forward

PROMPT = list(range(10, 34))
ROWS = [[*PROMPT, 40, 41, 42], [*PROMPT, 50, 51], PROMPT[:5] + list(range(60, 75)), [80, 81, 82], [*PROMPT, 50, 51]]


def batch_of(rows, side="right", positions=False, prompt=0):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    mask = ids.ne(0).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) * mask <= prompt, -100)}
    if positions:
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


def distinct_for(model, **options):
    usual = {"shares_prefixes": True, "keeps_batches": False, "runs_users_code": False}
    return DistinctTokens([model], **usual | {"is_causal_lm": True, "packs_head": True} | options)


def stock_loss(model, batch):
    return model(**batch, use_cache=False).loss


def gradient(model, batch, distinct=None, loss=stock_loss):
    model.train().zero_grad()
    with distinct.running() if distinct else contextlib.nullcontext():
        value = loss(model, batch)
        value.backward()
    return [value.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def assert_same_gradient(model, batch, loss=stock_loss, **options):
    distinct = distinct_for(model, **options)
    for found, expected in zip(gradient(model, batch, distinct, loss), gradient(model, batch, None, loss), strict=True):
        # A sum's rounding grows with its terms, and differs by CPU. Gemma 4's gradients reach 9, and a Llama's 0.3.
        rounding = max(2e-6, 5e-6 * expected.abs().max().item())
        torch.testing.assert_close(found, expected, atol=rounding, rtol=1e-4)
    distinct.verify()
    return distinct


@st.composite
def trees(draw):
    """Each row goes on from a part of an earlier one, so there are duplicates and rows that are another's prefix."""
    tokens = st.lists(st.integers(5, 8), max_size=14)
    rows = [[5, 6, *draw(tokens)]]
    for _ in range(draw(st.integers(0, 7))):
        parent = draw(st.sampled_from(rows))
        row = parent[: draw(st.sampled_from([len(parent), draw(st.integers(0, len(parent)))]))] + draw(tokens)
        rows.append(row or [7])
    return draw(st.permutations(rows))


MODELS = {
    "mistral": tiny.model("mistral", sliding_window=9, num_hidden_layers=2),
    "gpt2": tiny.model("gpt2", n_layer=2),
}


@settings(max_examples=60)
@given(trees(), st.sampled_from(list(MODELS)), st.sampled_from(["right", "left"]), st.booleans(), st.integers(0, 1))
def test_any_tree_of_beginnings_has_the_stock_gradient(rows, name, side, positions, prompt):
    batch = batch_of(rows, side, positions, prompt)
    distinct = distinct_for(MODELS[name])
    found, expected = (gradient(MODELS[name], batch, each) for each in (distinct, None))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    if side == "right":
        trie = {tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)}
        assert distinct.computed.total == len(trie)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "gemma4_text", "gemma4", "phi3", "gpt_neox", "opt"])
@pytest.mark.parametrize("checkpointing", [None, "non-reentrant", "reentrant"])
def test_a_decoder_shares_beginnings(name, checkpointing):
    changes = {"opt": {"dropout": 0.0, "ffn_dim": 128, "word_embed_proj_dim": 64}}.get(name, {})
    model = tiny.model(name, **changes)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    distinct = assert_same_gradient(model, batch_of(ROWS, prompt=18))
    assert distinct.computed.total == 27 + 2 + 15 + 3


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "llama"])
def test_a_classifier_drops_its_padding(name):
    changes = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "local_attention": 8}
    model = tiny.model(name, "AutoModelForSequenceClassification", cls_token_id=1, sep_token_id=2, **changes)
    batch = batch_of(ROWS) | {"labels": torch.tensor([0, 1, 1, 0, 1])}
    options = {"is_causal_lm": False, "runs_users_code": True}
    distinct = assert_same_gradient(model, batch, lambda model, batch: model(**batch).loss, **options)
    assert distinct.computed.total == (47 if name == "llama" else sum(map(len, ROWS)))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_users_loss_reads_the_hidden_states_of_every_layer(side):
    def loss(model, batch):
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True)
        terms = [(each * batch["attention_mask"][..., None]).sin().mean() for each in output.hidden_states]
        weights = torch.arange(320) % 3 + 1.0
        return sum(terms) + functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:], weights)

    assert_same_gradient(tiny.model(), batch_of(ROWS, side), loss, runs_users_code=True)


def test_a_routers_loss_counts_a_shared_token_for_each_of_its_rows():
    model = tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    assert_same_gradient(model, batch_of(ROWS, prompt=18))


def test_rope_that_follows_the_longest_row_still_does():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 24, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    assert_same_gradient(tiny.model(rope_parameters=rope), batch_of(ROWS))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: tiny.model("lfm2", layer_types=["full_attention", "conv", "conv"]), "layers have no attention"),
        (lambda: tiny.model("qwen3_5_text"), "layers have no attention"),
        (lambda: tiny.model("t5", "AutoModelForSeq2SeqLM"), "no transformers backbone"),
    ],
)
def test_a_model_that_cannot_be_packed_runs_whole_and_says_why(model, reason):
    with pytest.raises(KnobHadNoEffect, match=reason):
        assert_same_gradient(model(), batch_of(ROWS))


def test_labels_on_the_padding_keep_the_padding():
    batch = batch_of(ROWS)
    with pytest.raises(KnobHadNoEffect, match="its padding has labels"):
        assert_same_gradient(tiny.model(), batch | {"labels": batch["input_ids"]})


def test_a_loss_that_begins_to_read_padding_gets_it_back():
    def loss(model, batch):
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits.square().mean()

    model, batch = tiny.model(), batch_of(ROWS)
    distinct = distinct_for(model, runs_users_code=True)
    with pytest.warns(UserWarning, match="read padded positions"):
        gradient(model, batch, distinct, loss)
    torch.testing.assert_close(gradient(model, batch, distinct, loss), gradient(model, batch, None, loss))


def test_a_hook_that_is_added_later_sees_the_whole_batch():
    model, batch, shapes = tiny.model(), batch_of(ROWS), []
    distinct = distinct_for(model)
    find_layers(model)[1].mlp.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    gradient(model, batch, distinct)
    assert shapes == [batch["input_ids"].shape]


def test_a_hook_that_is_added_later_above_the_layers_sees_every_tokens_logits():
    model, batch, seen = tiny.model(), batch_of(ROWS, prompt=20), []
    distinct = distinct_for(model)
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.detach()))
    gradient(model, batch, distinct)
    gradient(model, batch)
    torch.testing.assert_close(*seen)


def test_under_a_users_loss_a_frozen_backbone_keeps_its_padding():
    model = tiny.model(tie_word_embeddings=False)
    model.model.requires_grad_(False)
    with pytest.raises(KnobHadNoEffect, match="it is frozen"):
        assert_same_gradient(model, batch_of(ROWS), runs_users_code=True)


def test_a_copy_of_the_model_that_a_loss_makes_gives_stock_outputs_and_can_be_saved():
    model, batch = tiny.model(), batch_of(ROWS)
    expected = model(**batch).logits
    with distinct_for(model, runs_users_code=True).running():
        model(**batch, use_cache=False)
        teacher = copy.deepcopy(model)
    torch.testing.assert_close(teacher(**batch).logits, expected)
    torch.save(teacher, io.BytesIO())


def test_generating_inside_a_pass_is_left_alone():
    model, batch = tiny.model(), batch_of(ROWS, "left")
    del batch["labels"]
    expected = model.generate(**batch, max_new_tokens=4, do_sample=False)
    with distinct_for(model).running():
        assert torch.equal(model.generate(**batch, max_new_tokens=4, do_sample=False), expected)


def test_outside_a_pass_the_model_is_stock():
    model = tiny.model()
    before = [
        (type(each).forward, dict(each._forward_hooks), dict(each._forward_pre_hooks)) for each in model.modules()
    ]
    gradient(model, batch_of(ROWS), distinct_for(model))
    assert before == [(type(each).forward, each._forward_hooks, each._forward_pre_hooks) for each in model.modules()]


@pytest.mark.parametrize("prefix", [0, 40])
@pytest.mark.parametrize("seed", range(3))
def test_32_short_rows_take_at_most_8_calls_of_attention(prefix, seed, monkeypatch):
    lengths = torch.randint(4, 120, (32,), generator=torch.Generator().manual_seed(seed)).tolist()
    rows = [[9] * prefix + [10 + number] * length for number, length in enumerate(lengths)]
    model, calls, sdpa = tiny.model(num_hidden_layers=1), [], functional.scaled_dot_product_attention
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k))
    gradient(model, batch_of(rows), distinct_for(model))
    assert 1 <= len(calls) <= 8


def multiplications(model, batch):
    with torch.no_grad(), distinct_for(model).running(), FlopCounterMode(display=False) as counter:
        stock_loss(model, batch)
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm] // 2


def weights_in(*modules):
    return sum(part.weight.numel() for each in modules for part in each.modules() if isinstance(part, torch.nn.Linear))


def test_only_tokens_that_a_label_reads_pass_the_last_mlp_and_the_head():
    model = tiny.model()
    read = 5  # The prompt's last two tokens, and those of the answers that have a next one: 40, 41 and 50.
    top = weights_in(find_layers(model)[-1].mlp, model.lm_head)
    assert multiplications(model, batch_of(ROWS, prompt=23)) == 47 * (weights_in(model) - top) + read * top


def test_only_those_tokens_pass_layers_that_make_no_keys():
    model = tiny.model("gemma4_text", **tiny.config("gemma4")["text_config"] | {"hidden_size_per_layer_input": 0})
    layers = find_layers(model)
    top = weights_in(layers[3].mlp, *layers[4:], model.lm_head)
    assert multiplications(model, batch_of(ROWS, prompt=23)) == 47 * (weights_in(model) - top) + 5 * top


@pytest.mark.parametrize("head", ["chunked", "fused"])
def test_a_shared_token_is_scored_once_for_each_of_its_targets(head):
    import trl.trainer.utils

    stock, batch = tiny.model(), batch_of(ROWS)
    model = copy.deepcopy(stock)
    options = {"fused_lm_head": True} if head == "fused" else {}
    if head == "fused":
        trl.trainer.utils.add_fused_lm_head(model)
    else:
        patch(model, chunked_forward(type(model).forward))
    found = gradient(model, batch | options, distinct_for(model, packs_head=False))
    torch.testing.assert_close(found, gradient(stock, batch), atol=2e-6, rtol=1e-4)

    with torch.no_grad(), distinct_for(model, packs_head=False).running(), Operations() as counter:
        stock_loss(model, batch | options)
    predicted = {tuple(row[:length]) for row in ROWS for length in range(2, len(row) + 1)}
    in_the_head = counter.multiplications - 47 * weights_in(*find_layers(model))
    scored = in_the_head // weights_in(model.lm_head)  # In transformers 5.17, the rope is a small product too.
    assert len(predicted) <= scored <= len(predicted) + len(ROWS)


def by_definition(query, key, value, query_bounds, key_bounds, *_, scale=None, window_size=(-1, 0), **__):
    """What a kernel that takes bounds is documented to compute. It is no evidence of what one does."""
    outputs = []
    for (first, last), (start, stop) in zip(*map(itertools.pairwise, (query_bounds, key_bounds)), strict=True):
        visible = torch.ones(last - first, stop - start, dtype=torch.bool)
        if window_size == (-1, 0):
            visible = visible.tril((stop - start) - (last - first))
        inputs = (each.transpose(0, 1).float() for each in (query[first:last], key[start:stop], value[start:stop]))
        output = functional.scaled_dot_product_attention(*inputs, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1).to(query.dtype))
    return torch.cat(outputs)


@pytest.fixture
def kernel(monkeypatch):
    attention.torchs_kernel_works.cache_clear()
    yield lambda function: monkeypatch.setattr(bounds.varlen, "varlen_attn", function)
    attention.torchs_kernel_works.cache_clear()


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_kernel_that_takes_bounds_is_called_once_a_layer(kernel, monkeypatch, side):
    calls = []
    kernel(lambda *args, **options: calls.append(1) or by_definition(*args, **options))
    monkeypatch.setattr(attention, "suits_torchs_kernel", lambda *_: True)
    assert_same_gradient(tiny.model(), batch_of(ROWS, side, positions=True))
    assert len(calls) == 1 + 3


def test_a_kernel_that_takes_the_queries_for_the_first_tokens_is_not_used(kernel):
    def from_the_top(query, key, value, query_bounds, key_bounds, *args, **options):
        starts_and_counts = zip(key_bounds[:-1], query_bounds.diff(), strict=True)
        first = torch.cat([start + torch.arange(count) for start, count in starts_and_counts])
        return by_definition(query, key[first], value[first], query_bounds, query_bounds, *args, **options)

    kernel(from_the_top)
    assert not attention.torchs_kernel_works(torch.device("cpu"))


def test_flash_attention_gets_the_bounds():
    def flash(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, scaling, **_):
        inputs = (each[0].transpose(0, 1) for each in (query, key, value))
        return by_definition(*inputs, cu_seq_lens_q, cu_seq_lens_k, scale=scaling)[None], mask

    stock, batch = tiny.model(), batch_of(ROWS)
    model = copy.deepcopy(stock)
    force_attention(model.config, "flash_attention_2")
    with attention_replaced("flash_attention_2", flash):
        found = gradient(model, batch, distinct_for(model))
    torch.testing.assert_close(found, gradient(stock, batch), atol=2e-6, rtol=1e-4)


def test_adapters_under_autocast_come_as_near_as_rounding_allows():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    batch = batch_of(ROWS, prompt=18)

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return stock_loss(model, batch)

    exact, stock, found = (
        torch.cat([each.flatten() for each in gradient(model, batch, *how)])
        for how in ((None, stock_loss), (None, loss), (distinct_for(model), loss))
    )
    assert (found - exact).norm() < 2 * (stock - exact).norm()
