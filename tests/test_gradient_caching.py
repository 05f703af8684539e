"""Gradient caching gives the stock model's outputs and gradient, and holds the activations of one group."""

import copy
import gc
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from tables import H100, context_for
from test_gradient_check import Bench
from test_gradients import build, error, gradients, uneven_batch
from test_lean_step import ALL, LORA, change
from test_rope import SWITCHING, switching_model
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from transformers import DynamicCache, Trainer

from autofit.api.requests import without_untraced_knobs
from autofit.errors import BadInput, KnobHadNoEffect
from autofit.searching.space import Space
from autofit.spec.knobs import KNOBS, Candidate
from autofit.spec.knobs.gradient_caching import group_sizes
from autofit.spec.knobs.request import read_request
from autofit.techniques.gradient_caching import GradientCaching
from autofit.worker.check.repeatable import repeatable
from autofit.worker.trial.audit import auditing

ROWS = 7
IDS = torch.randint(6, 300, (ROWS, 24), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(24) < torch.tensor([24, 5, 9, 24, 24, 24, 13])[:, None]).long()
TEXT = {"input_ids": IDS, "attention_mask": MASK}
LABELS = IDS.masked_fill(MASK == 0, -100)
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}


def cached(model, size):
    GradientCaching().set_up(SimpleNamespace(candidate=Candidate(gradient_caching=size)), model)
    return model


def run(model, loss_of):
    model.train().zero_grad()
    torch.manual_seed(0)
    loss = loss_of(model)
    loss.backward()
    return loss.item(), gradients(model)


def assert_as_stock(model, loss_of, size=3):
    """The audit's own check makes sure that the rows did run in groups."""
    own, wanted = run(copy.deepcopy(model), loss_of)
    builder = SimpleNamespace(candidate=Candidate(gradient_caching=size))
    with GradientCaching().watch(builder, model):
        loss, got = run(cached(model, size), loss_of)
    assert loss == pytest.approx(own, rel=1e-5)
    assert error(got, wanted) < 2e-5


def own_loss(model):
    return model(**TEXT, labels=LABELS).loss


def weighted_classes(model):
    return cross_entropy(model(**TEXT).logits, torch.tensor([0, 0, 0, 1, 0, 0, 1]), torch.tensor([1.0, 9.0]))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = tiny.model("bert", "AutoModel", initializer_range=0.2)
        self.projection = nn.Linear(64, 16)

    def forward(self, ids):
        first = self.encoder(ids, MASK, output_hidden_states=True)
        assert first.hidden_states[-1] is first.last_hidden_state
        ids[:, 2:8] = 3  # The second view overwrites the first, which a frozen embedding allows.
        states, _ = self.encoder(ids, MASK, return_dict=False)
        queries = normalize(self.projection(first.pooler_output + first.hidden_states[1][:, 0]))
        keys = normalize(self.projection(states.mean(1)))
        return cross_entropy(queries @ keys.T / 0.1, torch.arange(ROWS))


def with_adapters(model, names=("default",)):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    return model


def test_a_classifier_with_class_weights_has_the_stock_gradient():
    assert_as_stock(tiny.model("bert", "AutoModelForSequenceClassification"), weighted_classes)


@pytest.mark.parametrize("size", [1, 4])
def test_a_contrastive_loss_over_two_calls_in_a_users_module_has_the_stock_gradient(size):
    model = Contrastive()
    model.encoder.get_input_embeddings().requires_grad_(False)
    assert_as_stock(model, lambda model: model(IDS.clone()), size)


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_adapters(tiny.model()),
        lambda: tiny.model("gpt2"),
        lambda: tiny.model("t5", "AutoModelForSeq2SeqLM"),
        lambda: tiny.model("bart", "AutoModelForSeq2SeqLM"),
        lambda: tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0, initializer_range=0.2),
        lambda: tiny.model("gemma3", "AutoModelForImageTextToText"),
        lambda: tiny.model("gemma4", "AutoModelForImageTextToText"),
        pytest.param(lambda: tiny.model("qwen3_5", "AutoModelForImageTextToText"), marks=pytest.mark.slow),
    ],
    ids=["lora", "gpt2", "t5", "bart", "mixtral", "gemma3", "gemma4", "qwen3_5"],
)
def test_a_models_own_loss_has_the_stock_gradient(make):
    assert_as_stock(make(), own_loss)


def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_computed():
    def loss_of(states):
        return cross_entropy(states[:, 0] @ states[:, 1].T / 64, torch.arange(ROWS))

    def groups_with_a_graph(model):
        groups = zip(IDS.split(3), MASK.split(3), strict=True)
        return loss_of(torch.cat([model(ids, mask).last_hidden_state for ids, mask in groups]))

    model = tiny.model("bert", "AutoModel", **DROPOUT)
    own, wanted = run(model, groups_with_a_graph)
    next_draw = torch.rand(1)
    loss, got = run(cached(model, 3), lambda model: loss_of(model(**TEXT).last_hidden_state))
    assert loss == own and error(got, wanted) < 1e-6
    assert torch.rand(1) == next_draw


def test_under_autocast_the_groups_gradients_are_summed_in_fp32():
    def loss_of(model, rows=slice(None)):
        with torch.autocast("cpu", torch.bfloat16):
            return model(IDS[rows]).last_hidden_state[..., 0].float().sum()

    model = tiny.model("llama", "AutoModel")
    wanted = sum(run(model, lambda model, row=row: loss_of(model, slice(row, row + 1)))[1] for row in range(ROWS))
    assert error(run(cached(model, 1), loss_of)[1], wanted) < 1e-5


def test_a_group_runs_again_under_the_adapters_of_its_first_pass():
    def loss_of(model):
        losses = []
        for name in ("student", "teacher"):
            model.set_adapter(name)
            losses.append(own_loss(model))
        model.set_requires_grad(["student", "teacher"])
        return losses[0] - 0.5 * losses[1]

    assert_as_stock(with_adapters(tiny.model(), ("student", "teacher")), loss_of)


@pytest.mark.parametrize("rope", SWITCHING)
def test_every_group_has_the_rope_of_its_whole_call_in_both_passes(rope):
    def loss_of(model):
        positions = torch.arange(24).repeat(ROWS, 1) // 2
        positions[-1] += 20  # One row passes the 16 positions at which the rope switches.
        return sum(model(**TEXT, labels=LABELS, position_ids=positions * scale).loss for scale in (1, 2))

    assert_as_stock(switching_model(rope), loss_of)


def peak_bytes(model):
    """The most that one step allocates, by torch's profiler."""
    gc.collect()
    ids = torch.randint(6, 300, (16, 64))
    with torch.profiler.profile(profile_memory=True) as profile:
        run(model, lambda model: model(ids, use_cache=True).last_hidden_state.square().mean())
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0))


@pytest.mark.slow
def test_backward_holds_the_activations_of_one_group_and_fewer_with_checkpointed_layers():
    model = tiny.model("llama", "AutoModel", num_hidden_layers=6)
    whole = peak_bytes(model)
    quarter = peak_bytes(cached(model, 4))
    assert 0.25 * whole < quarter < 0.35 * whole
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert peak_bytes(model) < 0.5 * quarter


def audit(claimed, built=None, **inputs):
    builder, model = build("llama", "causal-lm", Candidate(**LORA))
    trainer = Trainer(model=model, args=builder.arguments(output_dir=tempfile.gettempdir()))
    wanted = run(model, lambda model: model(**uneven_batch("causal-lm")).loss)[1]
    change(builder, model, **claimed if built is None else built)
    with auditing(replace(builder, candidate=builder.candidate.with_knobs(**claimed)), trainer):
        got = run(model, lambda model: model(**uneven_batch("causal-lm"), **inputs).loss)[1]
    assert error(got, wanted) < 1e-5


@pytest.mark.parametrize(
    "others", [{}, ALL | {"checkpoint_layers": 2}, ALL | {"mlp": "tiled", "loss": "chunked", "lora_forward": "lean"}]
)
def test_it_passes_the_audit_beside_the_other_savings(others):
    audit({"gradient_caching": 2} | others)


def test_the_audit_tells_a_groups_second_pass_from_checkpointing():
    with pytest.raises(KnobHadNoEffect, match="0 layers were recomputed, not 3"):
        audit({"gradient_caching": 2} | ALL, built={"gradient_caching": 2})


def test_the_audit_reports_a_backbone_that_ran_whole():
    with pytest.raises(KnobHadNoEffect, match="no backbone was called"):
        audit({"gradient_caching": 2}, built={})
    with pytest.raises(KnobHadNoEffect, match=r"ran whole, as its input .* cannot be split"):
        audit({"gradient_caching": 2}, past_key_values=DynamicCache())


def test_in_the_gradient_check_groups_get_the_noise_of_the_whole_batch():
    model = tiny.model("bert", "AutoModelForSequenceClassification", **DROPOUT)
    with repeatable(SimpleNamespace(model=model), keeps_noise=True):
        wanted = run(model, weighted_classes)[1]
        assert error(run(cached(model, 2), weighted_classes)[1], wanted) < 2e-5


@pytest.mark.slow
def test_the_gradient_check_groups_its_few_rows_whatever_the_size(tmp_path, monkeypatch):
    bench = Bench(tmp_path, {"dtype": "bf16"}, layers=2)
    assert bench.check(gradient_caching=8).is_exact
    monkeypatch.setattr("autofit.models.row_groups._concatenate", lambda parts, _: torch.cat(parts[::-1]))
    assert not bench.check(gradient_caching=8).is_exact


def test_true_stays_apart_from_a_size_of_one():
    assert KNOBS["gradient_caching"].read_all("key", [True, 1, "no", "4"]) == ("true", 1, False, 4)
    assert [group_sizes(rows) for rows in (1, 8, 9)] == [(), (4, 2, 1), (8, 4, 2, 1)]
    assert group_sizes(1000) == (512, 256, 128, 64, 32, 1)
    with pytest.raises(BadInput, match="not false, true or a number of rows"):
        KNOBS["gradient_caching"].read("key", "-2")


def request_with(**given):
    return read_request({"model": "tinyllama-1.1b", "seq": 512, "batch": 16, "micro_batch": 16} | given)


def space(facts=None, **given):
    request = request_with(strategy="lora", **given)
    context = context_for(request, H100)
    return Space(request, replace(context, model=replace(context.model, **{"has_backbone": True} | (facts or {}))))


def test_the_search_reaches_every_size_and_smaller_groups_are_leaner_and_slower():
    found = space(gradient_caching=[False, True], checkpointing="none", loss="chunked")
    whole = found.recipes[0]
    forms = {form.gradient_caching: found.leanest(form) for form in found.variations(whole, "gradient_caching")}
    assert list(forms) == [8, 4, 2, 1]
    assert {form.gradient_caching for form in found.leaner_forms(whole)} >= set(forms)
    estimates = [found.formula.expect(each) for each in (found.leanest(whole), *forms.values())]
    memory, seconds = zip(*(estimate[:2] for estimate in estimates), strict=True)
    assert memory[0] > memory[1] > memory[2] > memory[3] >= memory[4]
    assert list(seconds) == sorted(set(seconds))


@pytest.mark.parametrize(
    ("facts", "given", "complaint"),
    [
        ({"has_backbone": False}, {}, "finds no transformers backbone"),
        ({"has_code_in_backbone": True}, {}, "your own code inside the backbone"),
        ({}, {"checkpointing": "reentrant"}, "needs checkpointing=none or non-reentrant"),
        ({}, {"compile": "regional"}, "needs compile=false"),
        ({}, {"micro_batch": 1}, "nothing to group"),
    ],
)
def test_where_it_cannot_work_the_search_says_why(facts, given, complaint):
    with pytest.raises(BadInput, match=complaint):
        space(facts, gradient_caching=True, **given)


def test_hooks_on_weights_rule_reentrant_checkpointing_out():
    modes = {recipe.checkpointing for recipe in space({"has_gradient_hooks": True}).recipes}
    assert modes == {"none", "non-reentrant"}


@pytest.mark.parametrize("value", [True, 4])
def test_plan_refuses_it(value):
    with pytest.raises(BadInput, match="Use gradient_caching=false"):
        without_untraced_knobs(request_with(gradient_caching=value))
